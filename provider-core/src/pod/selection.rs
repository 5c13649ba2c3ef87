//! What a pod says about the labels of its Node.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PodSpec};

/// A Node's zone, by the present label and by older ones that volumes and charts still use.
pub const ZONE_LABELS: [&str; 3] =
    ["topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone", "topology.ebs.csi.aws.com/zone"];

/// A pod's `nodeSelector` and required node affinity.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeSelection {
    selector: BTreeMap<String, String>,
    /// One must match, unless there are none.
    terms: Vec<NodeSelectorTerm>,
}

impl NodeSelection {
    /// That of a pod.
    pub fn of(spec: &PodSpec) -> Self {
        let affinity = spec.affinity.as_ref().and_then(|it| it.node_affinity.as_ref());
        let required = affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
        let terms = required.map(|it| it.node_selector_terms.clone()).unwrap_or_default();
        Self { selector: spec.node_selector.clone().unwrap_or_default(), terms }
    }

    /// Whether the `nodeSelector` has this label.
    pub fn selects(&self, key: &str, value: &str) -> bool {
        self.selector.get(key).is_some_and(|selected| selected == value)
    }

    /// Whether it says anything about this label.
    pub fn names(&self, key: &str) -> bool {
        self.selector.contains_key(key) || self.terms.iter().flat_map(expressions).any(|it| it.key == key)
    }

    /// Whether a machine with this value would do, whatever its other labels.
    pub fn allows(&self, key: &str, value: &str) -> bool {
        let is_about_value = |it: &&NodeSelectorRequirement| it.key == key && it.operator != "DoesNotExist";
        let allows = |term| expressions(term).filter(is_about_value).all(|it| holds(it, Some(value)));
        self.selector.get(key).is_none_or(|selected| selected == value)
            && (self.terms.is_empty() || self.terms.iter().any(allows))
    }

    /// The first label that keeps the pod off a Node; `None` if it may go there.
    pub fn mismatch(&self, node: &str, labels: &BTreeMap<String, String>) -> Option<&str> {
        if let Some((key, _)) = self.selector.iter().find(|(key, value)| labels.get(*key) != Some(value)) {
            return Some(key);
        }
        let mut first = None;
        for term in &self.terms {
            let labelled = expressions(term).map(|it| (it, labels.get(&it.key).map(String::as_str)));
            let mut all = labelled.chain(term.match_fields.iter().flatten().map(|it| (it, Some(node)))).peekable();
            let failed = match all.peek() {
                Some(_) => all.find(|(it, value)| !holds(it, *value))?.0.key.as_str(),
                None => "an empty term",
            };
            first.get_or_insert(failed);
        }
        first
    }
}

/// Whether a selector, an affinity or a spread rule of the pod names the zone.
pub fn names_zone(spec: &PodSpec) -> bool {
    // Affinities have such a key in eight places, and nothing else in them is likely to equal one.
    let rules = serde_json::json!([spec.node_selector, spec.affinity, spec.topology_spread_constraints]).to_string();
    ZONE_LABELS.iter().any(|key| rules.contains(&format!("{key:?}")))
}

fn expressions(term: &NodeSelectorTerm) -> impl Iterator<Item = &NodeSelectorRequirement> {
    term.match_expressions.iter().flatten()
}

fn holds(requirement: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = values.iter().any(|listed| Some(listed.as_str()) == value);
    let order = || Some(value?.parse::<i64>().ok()?.cmp(&values.first()?.parse().ok()?));
    match requirement.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => order().is_some_and(|order| order.is_gt()),
        "Lt" => order().is_some_and(|order| order.is_lt()),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn requiring(terms: Value) -> NodeSelection {
        let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
        NodeSelection::of(&serde_json::from_value(json!({"affinity": {"nodeAffinity": required}})).unwrap())
    }

    fn term(key: &str, operator: &str, values: &[&str]) -> Value {
        json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]})
    }

    #[test]
    fn one_term_must_match_and_an_empty_one_matches_nothing() {
        let labels = BTreeMap::from([("size".to_owned(), "5".to_owned())]);
        for (terms, mismatch) in [
            (json!([term("size", "Gt", &["4"])]), None),
            (json!([term("size", "Lt", &["5"])]), Some("size")),
            (json!([term("team", "Exists", &[]), term("team", "NotIn", &["a"])]), None),
            (json!([term("team", "In", &["a"]), term("size", "DoesNotExist", &[])]), Some("team")),
            (json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}]), None),
            (json!([{}]), Some("an empty term")),
        ] {
            assert_eq!(requiring(terms.clone()).mismatch("n", &labels), mismatch, "{terms}");
        }
    }

    #[test]
    fn the_zone_is_named_by_a_preference_or_a_spread_rule_too() {
        let names = |spec| names_zone(&serde_json::from_value(spec).unwrap());
        let spread = |key| json!({"topologySpreadConstraints": [{"topologyKey": key}]});
        let preferred = json!([{"weight": 1, "podAffinityTerm": {"topologyKey": ZONE_LABELS[0]}}]);
        assert!(names(
            json!({"affinity": {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}})
        ));
        assert!(names(spread(ZONE_LABELS[0])) && !names(spread("kubernetes.io/hostname")));
    }
}
