//! The desired state of each node.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, ObjectReference};
use kube::ResourceExt;

use super::selector::{NodeSelector, Selection};
use crate::events::{self, Cause};
use crate::{InstanceId, error_chain};
use crate::{ProviderId, ProviderIdError};

/// The parts of a Node that the manager reads.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct NodeSnapshot {
    pub(super) reference: ObjectReference,
    pub(super) is_ready: bool,
    /// The capacity in extended resources.
    pub(super) capacity: BTreeMap<String, String>,
    pub(super) instance: Result<InstanceId, ProviderIdError>,
    pub(super) labels: BTreeMap<String, String>,
}

impl NodeSnapshot {
    pub(super) fn of(mut node: Node) -> (String, Arc<Self>) {
        let capacity = node.status.as_ref().and_then(|status| status.capacity.as_ref()).into_iter().flatten();
        let extended = capacity.filter(|(name, _)| name.contains('/'));
        let snapshot = Self {
            reference: ObjectReference { resource_version: None, ..events::reference(&node) },
            is_ready: crate::ready_condition(&node).is_some(),
            capacity: extended.map(|(name, amount)| (name.clone(), amount.0.clone())).collect(),
            instance: ProviderId::of(&node).map(|id| id.instance),
            labels: node.metadata.labels.take().unwrap_or_default(),
        };
        (node.name_any(), Arc::new(snapshot))
    }
}

/// A Node, and what the selector decided for it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct DesiredNode {
    pub(super) node: Arc<NodeSnapshot>,
    /// `Managed` only if the node names its instance.
    pub(super) selection: Selection,
    pub(super) needs_set_up: bool,
}

impl DesiredNode {
    pub(super) fn new(name: &str, node: Arc<NodeSnapshot>, selector: &dyn NodeSelector) -> Self {
        let selection = match (selector.select(name, &node.labels), &node.instance) {
            (Selection::Managed(_), Err(error)) => {
                Selection::Invalid(Cause::new("InvalidProviderID", error_chain(error)))
            }
            (selection, _) => selection,
        };
        Self { needs_set_up: node.instance.is_ok() && selector.needs_set_up(name), node, selection }
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Selector;
    use serde_json::json;

    use super::*;

    fn selection(provider_id: &str, tier: &str) -> Selection {
        let node = json!({ "metadata": { "labels": { "tier": tier } }, "spec": { "providerID": provider_id } });
        let (name, node) = NodeSnapshot::of(serde_json::from_value(node).unwrap());
        DesiredNode::new(&name, node, &Selector::from_iter([("tier", "web")])).selection
    }

    #[test]
    fn a_selected_node_is_managed_only_if_it_names_its_instance() {
        assert_eq!(selection("aws:///us-east-1a/i-1", "web"), Selection::Managed(None));
        assert_eq!(selection("aws:///i-1", "database"), Selection::Unmanaged);
        let Selection::Invalid(cause) = selection("aws:///i-1", "web") else { panic!("the id was accepted") };
        assert!(cause.reason == "InvalidProviderID" && cause.message.contains("1 parts"), "{cause:?}");
    }
}
