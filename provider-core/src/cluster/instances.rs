//! The EC2 instances behind nodes.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use crate::provider_id::{ProviderId, ProviderIdError};
use crate::{InstanceId, error_chain};

/// Nodes whose provider ids name no EC2 instance.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .nodes.iter().map(|(node, error)| format!("node {node}: {}", error_chain(error))).collect::<Vec<_>>().join("; "))]
#[non_exhaustive]
pub struct BadProviderIds {
    /// Each one's name, and what is wrong.
    pub nodes: Vec<(String, ProviderIdError)>,
}

/// The instance of each node, in the same order; or all the nodes that have none.
pub fn instance_ids<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Result<Vec<InstanceId>, BadProviderIds> {
    let (mut ids, mut bad) = (Vec::new(), Vec::new());
    for node in nodes {
        match ProviderId::of(node) {
            Ok(id) => ids.push(id.instance),
            Err(error) => bad.push((node.name_any(), error)),
        }
    }
    if bad.is_empty() { Ok(ids) } else { Err(BadProviderIds { nodes: bad }) }
}
