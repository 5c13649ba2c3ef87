//! The settings of a node manager.

use std::time::Duration;

/// The concurrency and intervals of a [`NodeManager`](super::NodeManager).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeManagerSettings {
    /// How many pods are worked on at a time.
    pub workers: usize,
    /// How long a deleted node stays initialised, so that its pods are released first.
    pub deleted_node_delay: Duration,
    /// The time between two reconciliations of a node at first, and after one that was not clean. It doubles up to
    /// fifteen times this.
    pub reconcile_interval: Duration,
    /// How long work on a pod, or a wait for a node's lock, may take before the health check fails.
    pub stuck_after: Duration,
}

impl Default for NodeManagerSettings {
    fn default() -> Self {
        let minute = Duration::from_mins(1);
        Self { workers: 30, deleted_node_delay: minute, reconcile_interval: minute, stuck_after: 15 * minute }
    }
}
