//! What the cluster's objects ask of each node.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, ObjectReference};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::de::DeserializeOwned;

use super::{CniFeature, CniNodeSpec, EniConfigSpec, ProviderId, ProviderIdError};
use crate::events::{self, Cause};
use crate::{IdError, InstanceId, SecurityGroupId, SubnetId, error_chain};

const MANAGED_LABEL: &str = "vpc.amazonaws.com/has-trunk-attached";
const ENI_CONFIG_LABEL: &str = "vpc.amazonaws.com/eniConfig";
const MANAGED_FEATURE: &str = "SecurityGroupsForPods";
const ENI_CONFIG_FEATURE: &str = "CustomNetworking";

/// What matters of a Node.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct NodeFacts {
    pub(super) reference: ObjectReference,
    pub(super) is_ready: bool,
    /// The capacity in extended resources.
    pub(super) capacity: BTreeMap<String, String>,
    instance: Result<InstanceId, ProviderIdError>,
    is_labelled: bool,
    eni_config: Option<String>,
}

impl NodeFacts {
    pub(super) fn of(node: Node) -> (String, Self) {
        let status = node.status.as_ref();
        let capacity = status.and_then(|status| status.capacity.as_ref()).into_iter().flatten();
        let extended = capacity.filter(|(name, _)| name.contains('/'));
        let facts = Self {
            reference: ObjectReference { resource_version: None, ..events::reference(&node) },
            is_ready: crate::ready_condition(&node).is_some(),
            capacity: extended.map(|(name, amount)| (name.clone(), amount.0.clone())).collect(),
            instance: ProviderId::of(&node).map(|id| id.instance),
            is_labelled: node.labels().contains_key(MANAGED_LABEL),
            eni_config: node.labels().get(ENI_CONFIG_LABEL).cloned(),
        };
        (node.name_any(), facts)
    }
}

/// A custom resource's spec, or why it cannot be read. One bad object must not fail the list of all.
pub(super) type Parsed<T> = Result<T, String>;

pub(super) fn parse<T: DeserializeOwned + Default>(mut object: DynamicObject) -> (String, Parsed<T>) {
    let spec = object.data.get_mut("spec").map(serde_json::Value::take).unwrap_or_default();
    let spec = serde_json::from_value::<Option<T>>(spec).map(Option::unwrap_or_default);
    (object.name_any(), spec.map_err(|error| error.to_string()))
}

/// The subnet and groups of an `ENIConfig`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct CustomNetwork {
    pub(super) subnet: SubnetId,
    pub(super) groups: Vec<SecurityGroupId>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Role {
    Unmanaged,
    Managed(InstanceId, Option<CustomNetwork>),
    /// Some object is malformed, so the node stays as it is.
    Unclear(Cause),
}

/// What is asked of one node.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Wish {
    pub(super) facts: NodeFacts,
    pub(super) role: Role,
    /// The VPC CNI edits a node's `CNINode`, but leaves it to the controller to make one.
    pub(super) lacks_cni_node: bool,
}

/// The objects by name. A kind is `None` until it has been listed.
#[derive(Default)]
pub(super) struct View {
    pub(super) nodes: Option<BTreeMap<String, NodeFacts>>,
    pub(super) cni_nodes: Option<BTreeMap<String, Parsed<CniNodeSpec>>>,
    pub(super) eni_configs: Option<BTreeMap<String, Parsed<EniConfigSpec>>>,
    pub(super) has_cni_node_kind: bool,
}

impl View {
    pub(super) fn is_synced(&self) -> bool {
        self.nodes.is_some() && self.cni_nodes.is_some() && self.eni_configs.is_some()
    }

    /// `None` if there is no such node.
    pub(super) fn wish(&self, name: &str) -> Option<Wish> {
        let facts = self.nodes.as_ref()?.get(name)?;
        let cni_node = self.cni_nodes.as_ref().and_then(|all| all.get(name));
        let role = self.role(facts, cni_node).unwrap_or_else(Role::Unclear);
        let lacks_cni_node = self.has_cni_node_kind && cni_node.is_none() && facts.instance.is_ok();
        Some(Wish { facts: facts.clone(), role, lacks_cni_node })
    }

    fn role(&self, facts: &NodeFacts, cni_node: Option<&Parsed<CniNodeSpec>>) -> Result<Role, Cause> {
        let features: &[CniFeature] = match cni_node {
            Some(Ok(spec)) => &spec.features,
            Some(Err(error)) => return Err(Cause::new("InvalidCNINode", format!("The CNINode is malformed: {error}"))),
            None => &[],
        };
        let feature = |name: &str| features.iter().find(|feature| feature.name == name);
        if !facts.is_labelled && feature(MANAGED_FEATURE).is_none() {
            return Ok(Role::Unmanaged);
        }
        let instance = facts.instance.clone().map_err(|error| Cause::new("InvalidProviderID", error_chain(&error)))?;
        let config = facts.eni_config.as_ref().or(feature(ENI_CONFIG_FEATURE).map(|feature| &feature.value));
        let network = config.filter(|name| !name.is_empty()).map(|name| {
            let unusable = |why| Cause::new("InvalidENIConfig", format!("The ENIConfig {name} cannot be used: {why}"));
            self.network(name).map_err(unusable)
        });
        Ok(Role::Managed(instance, network.transpose()?))
    }

    fn network(&self, name: &str) -> Result<CustomNetwork, String> {
        let spec = self.eni_configs.as_ref().and_then(|all| all.get(name)).ok_or("it does not exist")?.as_ref()?;
        let checked = || -> Result<_, IdError> {
            let groups = spec.security_groups.iter().map(|id| id.parse()).collect::<Result<_, _>>()?;
            Ok(CustomNetwork { subnet: spec.subnet.parse()?, groups })
        };
        checked().map_err(|error| error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const GOOD_ID: &str = "aws:///us-east-1a/i-1";

    fn named<T: DeserializeOwned + Default>(name: &str, spec: Value) -> Option<BTreeMap<String, Parsed<T>>> {
        Some([parse(serde_json::from_value(json!({ "metadata": { "name": name }, "spec": spec })).unwrap())].into())
    }

    fn role(provider_id: &str, labels: Value, features: Value, config: Value) -> Role {
        let node = json!({ "metadata": { "name": "n", "labels": labels }, "spec": { "providerID": provider_id } });
        let view = View {
            nodes: Some([NodeFacts::of(serde_json::from_value(node).unwrap())].into()),
            cni_nodes: named("n", json!({ "features": features })),
            eni_configs: named("c", config),
            has_cni_node_kind: true,
        };
        view.wish("n").unwrap().role
    }

    #[test]
    fn the_label_or_the_feature_makes_a_node_managed() {
        let managed = Role::Managed("i-1".parse().unwrap(), None);
        assert_eq!(role(GOOD_ID, json!({}), json!([]), json!({})), Role::Unmanaged);
        assert_eq!(role(GOOD_ID, json!({ MANAGED_LABEL: "false" }), json!([]), json!({})), managed);
        assert_eq!(role(GOOD_ID, json!({}), json!([{ "name": MANAGED_FEATURE }]), json!({})), managed);
    }

    #[test]
    fn the_label_names_the_eni_config_before_the_feature_does() {
        let network = CustomNetwork { subnet: "subnet-2".parse().unwrap(), groups: vec!["sg-2".parse().unwrap()] };
        let expected = Role::Managed("i-1".parse().unwrap(), Some(network));
        let config = json!({ "subnet": "subnet-2", "securityGroups": ["sg-2"] });
        let features = |name| json!([{ "name": MANAGED_FEATURE }, { "name": ENI_CONFIG_FEATURE, "value": name }]);
        assert_eq!(role(GOOD_ID, json!({}), features("c"), config.clone()), expected);
        assert_eq!(role(GOOD_ID, json!({ ENI_CONFIG_LABEL: "c" }), features("other"), config), expected);
    }

    #[test]
    fn a_malformed_object_leaves_the_role_unclear() {
        let uses = |name| json!({ MANAGED_LABEL: "true", ENI_CONFIG_LABEL: name });
        for (found, reason, part) in [
            (role("aws:///i-1", uses(""), json!([]), json!({})), "InvalidProviderID", "1 parts"),
            (role(GOOD_ID, uses(""), json!(7), json!({})), "InvalidCNINode", "invalid type"),
            (role(GOOD_ID, uses("other"), json!([]), json!({})), "InvalidENIConfig", "does not exist"),
            (role(GOOD_ID, uses("c"), json!([]), json!({ "subnet": 7 })), "InvalidENIConfig", "invalid type"),
            (role(GOOD_ID, uses("c"), json!([]), json!({ "subnet": "sg-1" })), "InvalidENIConfig", "not a subnet id"),
        ] {
            assert!(
                matches!(&found, Role::Unclear(it) if it.reason == reason && it.message.contains(part)),
                "{found:?}"
            );
        }
    }
}
