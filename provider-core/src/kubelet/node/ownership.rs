//! Which release owns a group. Annotations on its first Node record that, and the settings to drain the node with once it is removed.

use std::fmt;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::plan::PROVIDER_SCHEME;
use crate::VirtualNode;

pub(super) const RELEASE: &str = "solopod.io/release";
/// The [`VirtualNode`], as JSON. A later format will have another key.
const SETTINGS: &str = "solopod.io/node-settings-v1";
/// Marks a cordon of our own, which ends if the Node is needed again.
const DRAINING: &str = "solopod.io/draining";

/// What runs a Node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    /// A real kubelet, on this machine.
    Machine(String),
    Release(String),
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Machine(machine) => write!(f, "the machine {machine}"),
            Self::Release(release) => write!(f, "the release {release}"),
        }
    }
}

/// What runs the Node, if that is neither `release` nor a virtual kubelet without a name.
pub(super) fn other_owner(current: &Node, release: Option<&str>) -> Option<Owner> {
    let provider = current.spec.as_ref().and_then(|spec| spec.provider_id.as_deref()).filter(|id| !id.is_empty());
    let machine = match provider {
        Some(id) => Some(id).filter(|id| !id.starts_with(PROVIDER_SCHEME)),
        None => current.status.as_ref().and_then(|status| Some(status.node_info.as_ref()?.machine_id.as_str())),
    };
    let named = current.annotations().get(RELEASE).filter(|named| Some(named.as_str()) != release);
    machine.filter(|id| !id.is_empty()).map(|id| Owner::Machine(id.into())).or(named.cloned().map(Owner::Release))
}

/// The settings with which `release` last served a Node, if it is that release's.
pub(super) fn recorded_settings(current: &impl ResourceExt, release: &str) -> Option<VirtualNode> {
    let annotations = Some(current.annotations()).filter(|all| all.get(RELEASE).is_some_and(|it| it == release))?;
    let recorded = annotations.get(SETTINGS).and_then(|text| serde_json::from_str(text).ok());
    // Defaults will do for unreadable settings, as pods that already run need none.
    Some(VirtualNode { name: current.name_any(), ..recorded.unwrap_or_else(|| VirtualNode::new("")) })
}

pub(super) fn is_cordoned(node: &Node) -> bool {
    node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true))
}

pub(super) fn is_cordoned_by_others(node: &Node) -> bool {
    is_cordoned(node) && !node.annotations().contains_key(DRAINING)
}

/// A merge patch that records the release and the settings, and cordons a Node that `is_leaving`.
pub(super) fn patch(node: &VirtualNode, release: Option<&str>, is_leaving: bool, current: &Node) -> Option<Value> {
    let is_cordoned = is_cordoned(current);
    let was_draining = current.annotations().contains_key(DRAINING);
    let wanted = [
        (RELEASE, release.map(str::to_owned)),
        (SETTINGS, release.map(|_| json!(node).to_string())),
        (DRAINING, (is_leaving && (was_draining || !is_cordoned)).then(|| "true".to_owned())),
    ];
    let changed = wanted.into_iter().filter(|(key, value)| current.annotations().get(*key) != value.as_ref());
    let annotations: Map<_, _> = changed.map(|(key, value)| (key.to_owned(), json!(value))).collect();
    let cordons = is_leaving || (is_cordoned && !was_draining);
    (!annotations.is_empty() || cordons != is_cordoned).then(|| {
        json!({
            "metadata": { "resourceVersion": current.metadata.resource_version, "annotations": annotations },
            "spec": { "unschedulable": cordons.then_some(true) },
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(fields: Value) -> Node {
        serde_json::from_value(fields).unwrap()
    }

    fn served(current: &Node, settings: &VirtualNode) -> Node {
        let mut current = json!(current);
        let change = patch(settings, Some("ns/blue"), settings.is_draining, &node(current.clone()));
        change.iter().for_each(|change| json_patch::merge(&mut current, change));
        let current = node(current);
        assert_eq!(patch(settings, Some("ns/blue"), settings.is_draining, &current), None);
        current
    }

    #[test]
    fn a_real_node_and_another_releases_are_recognised() {
        let owner = |fields| other_owner(&node(fields), Some("ns/blue")).map(|owner| owner.to_string());
        let of = |release| json!({ "metadata": { "annotations": { RELEASE: release } } });
        assert_eq!((owner(json!({ "spec": { "providerID": "solopod://n" } })), owner(of("ns/blue"))), (None, None));
        assert_eq!(owner(of("ns/green")).unwrap(), "the release ns/green");
        assert_eq!(owner(json!({ "spec": { "providerID": "aws:///a/i-1" } })).unwrap(), "the machine aws:///a/i-1");
        assert_eq!(owner(json!({ "status": { "nodeInfo": { "machineID": "abc" } } })).unwrap(), "the machine abc");
    }

    #[test]
    fn version_1_of_the_settings_is_read_by_their_release_alone() {
        let text = r#"{"name":"n","subnets":["subnet-1"],"architecture":"arm64","os":"linux","port":10251,"labels":{},"capacity":{}}"#;
        let current =
            node(json!({ "metadata": { "name": "n", "annotations": { RELEASE: "ns/blue", SETTINGS: text } } }));
        let settings = recorded_settings(&current, "ns/blue").unwrap();
        assert_eq!((settings.port, settings.subnets.len()), (10251, 1));
        assert_eq!(recorded_settings(&served(&current, &settings), "ns/blue"), Some(settings));
        assert_eq!(recorded_settings(&current, "ns/green"), None);
    }

    #[test]
    fn a_node_that_returns_to_the_settings_loses_only_our_own_cordon() {
        let (active, draining) = (VirtualNode::new("n"), VirtualNode { is_draining: true, ..VirtualNode::new("n") });
        for by_operator in [false, true] {
            let drained = served(&node(json!({ "spec": { "unschedulable": by_operator } })), &draining);
            assert_eq!((is_cordoned(&drained), is_cordoned(&served(&drained, &active))), (true, by_operator));
        }
    }
}
