//! The EC2 instances behind nodes.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use crate::{InstanceId, error_chain};
use crate::{ProviderId, ProviderIdError};

/// Nodes whose provider ids name no EC2 instance.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .nodes.iter().map(|(node, error)| format!("node {node}: {}", error_chain(error))).collect::<Vec<_>>().join("; "))]
#[non_exhaustive]
pub struct BadProviderIds {
    /// Each one's name, and what is wrong.
    pub nodes: Vec<(String, ProviderIdError)>,
}

/// The instance of each node, in the same order.
///
/// # Errors
/// If any node's provider id names no EC2 instance. The error lists all such nodes.
pub fn instance_ids<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Result<Vec<InstanceId>, BadProviderIds> {
    let (instances, bad) = partition_by_instance(nodes);
    bad.map_or_else(|| Ok(instances.into_iter().map(|(_, id)| id).collect()), Err)
}

/// The nodes that are EC2 instances, each with its instance id; and the other nodes, if there are any.
pub fn partition_by_instance<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
) -> (Vec<(&'a Node, InstanceId)>, Option<BadProviderIds>) {
    let (mut instances, mut bad) = (Vec::new(), Vec::new());
    for node in nodes {
        match ProviderId::of(node) {
            Ok(id) => instances.push((node, id.instance)),
            Err(error) => bad.push((node.name_any(), error)),
        }
    }
    (instances, (!bad.is_empty()).then_some(BadProviderIds { nodes: bad }))
}
