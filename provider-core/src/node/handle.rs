//! A node manager's state, health and metrics.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio::time::Instant;

use super::entry::{NodeEntry, NodeState};
use super::error::ResourceError;
use super::metrics::OperationMetrics;
use super::pods::RequestingPods;
use super::providers::Providers;

/// Reads a [`NodeManager`](super::NodeManager)'s state while it runs.
#[derive(Clone)]
pub struct NodeManagerHandle(pub(super) Arc<ManagerState>);

#[derive(Default)]
pub(super) struct ManagerState {
    pub(super) entries: Mutex<BTreeMap<String, Arc<NodeEntry>>>,
    pub(super) providers: Mutex<Providers>,
    pub(super) pods: RequestingPods,
    pub(super) stuck_after: Duration,
    pub(super) synced: watch::Sender<bool>,
    pub(super) queue_depth: Gauge,
}

impl ManagerState {
    pub(super) fn entry(&self, name: &str) -> Option<Arc<NodeEntry>> {
        self.entries.lock().get(name).cloned()
    }
}

impl NodeManagerHandle {
    /// Whether pods, nodes and the selector's objects have all been listed.
    pub fn is_synced(&self) -> bool {
        *self.0.synced.borrow()
    }

    /// The pods that request a provider's resource. This waits until all have been listed.
    pub async fn pods(&self) -> RequestingPods {
        let _ = self.0.synced.subscribe().wait_for(|is_synced| *is_synced).await;
        self.0.pods.clone()
    }

    /// The state of a node, managed or not. `None` if the manager knows no node of this name.
    pub fn node_state(&self, name: &str) -> Option<NodeState> {
        self.0.entry(name).map(|entry| entry.state())
    }

    /// Moves a node's next reconciliation to `time`. Returns `false`, and does nothing, if the node is not ready.
    pub fn set_next_reconciliation(&self, name: &str, time: Instant) -> bool {
        let Some(entry) = self.0.entry(name).filter(|entry| entry.initialised().is_some()) else { return false };
        *entry.reconcile_at.lock() = Some(time);
        // Wakes the node's task.
        entry.desired.send_modify(|_| {});
        true
    }

    /// The liveness check.
    ///
    /// # Errors
    ///
    /// If the queue of pods, a node's lock or a provider is stuck.
    pub fn health(&self) -> Result<(), ResourceError> {
        let limit = self.0.stuck_after;
        if self.0.pods.queue().longest_running() > limit {
            return Err(ResourceError::other(format!("work on a pod has taken over {limit:?}")));
        }
        let is_stuck = |entry: &NodeEntry| entry.locking_since.lock().is_some_and(|since| since.elapsed() > limit);
        if let Some((name, _)) = self.0.entries.lock().iter().find(|(_, entry)| is_stuck(entry)) {
            return Err(ResourceError::other(format!("the lock of node {name} has been awaited for over {limit:?}")));
        }
        self.0.providers.lock().list.iter().try_for_each(|provider| provider.health())
    }

    /// The figures that [`register_metrics`](Self::register_metrics) shows.
    #[doc(hidden)]
    pub fn operations(&self) -> OperationMetrics {
        self.0.providers.lock().metrics.clone()
    }

    /// Adds the manager's metrics to `registry`.
    pub fn register_metrics(&self, registry: &mut Registry) {
        self.operations().register(registry);
        let help = "Pods that waited for an allocation or a release when work on one last began";
        registry.register("resource_queue_depth", help, self.0.queue_depth.clone());
    }
}
