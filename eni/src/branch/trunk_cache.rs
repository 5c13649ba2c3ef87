//! The state of every node's trunk.

use dashmap::DashMap;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use provider_core::InstanceId;
use provider_core::node::{ManagedNode, ResourceError};

use super::trunk_state::TrunkState;

/// Trunks by their node's instance. The map's order differs between runs, so nothing may depend on it.
///
/// Closures run under the lock of a shard, and must not use the cache again.
#[derive(Default)]
pub(super) struct TrunkCache {
    trunks: DashMap<InstanceId, TrunkState>,
    pub(super) missing_branches: Gauge,
    /// Keeps an older count from overwriting a newer one.
    counting: Mutex<()>,
}

impl TrunkCache {
    /// Keeps the branches that are known from an earlier initialisation.
    pub(super) fn initialise(&self, new: TrunkState) -> Result<(), ResourceError> {
        let (node, trunk) = (new.node().clone(), new.trunk().clone());
        self.trunks.entry(node.instance.id.clone()).or_insert(new).initialise(&node, trunk)
    }

    pub(super) fn with_instance<T>(&self, id: &InstanceId, work: impl FnOnce(&mut TrunkState) -> T) -> Option<T> {
        self.trunks.get_mut(id).map(|mut trunk| work(&mut trunk))
    }

    pub(super) fn with<T>(
        &self,
        node: &ManagedNode,
        work: impl FnOnce(&mut TrunkState) -> T,
    ) -> Result<T, ResourceError> {
        self.with_instance(&node.instance.id, work).ok_or_else(|| ResourceError::other("the node has no trunk"))
    }

    pub(super) fn remove_if_finished(&self, id: &InstanceId) {
        self.trunks.remove_if(id, |_, trunk| trunk.is_finished());
    }

    pub(super) fn count_missing_branches(&self) {
        let _counting = self.counting.lock();
        self.missing_branches.set(self.trunks.iter().map(|trunk| trunk.pods_missing_branch()).sum::<usize>() as i64);
    }
}
