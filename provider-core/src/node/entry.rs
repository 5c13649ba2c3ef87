//! What a node's task shares with the rest of the manager.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{RwLock, RwLockWriteGuard, watch};
use tokio::time::Instant;

use super::desired::DesiredNode;
use super::error::NodeError;
use super::managed::ManagedNode;
use super::providers::Providers;
use super::selector::{CustomNetwork, Selection};
use crate::InstanceId;

/// A node as its manager sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeState {
    /// Whether the selector chooses it. While an object is malformed, whether it is still served.
    pub is_managed: bool,
    /// The instance in its provider id, if that is well-formed.
    pub instance_id: Option<InstanceId>,
    /// The node as its providers know it, once they have all initialised it.
    pub initialised: Option<ManagedNode>,
    /// When it is next reconciled. `None` unless it is ready, and during a reconciliation.
    pub next_reconciliation: Option<Instant>,
    /// Why the latest work on it failed. `None` if that succeeded.
    pub error: Option<Arc<NodeError>>,
}

impl NodeState {
    /// Whether its pods are served, which is not the same as the Node's condition `Ready`.
    pub fn is_ready(&self) -> bool {
        self.initialised.is_some()
    }

    /// Whether its instance is built on Nitro. `None` until it is ready.
    pub fn is_nitro(&self) -> Option<bool> {
        self.initialised.as_ref().map(|node| node.instance.is_nitro)
    }
}

/// An initialised node, and the providers that serve it.
pub(super) struct InitialisedNode {
    pub(super) node: ManagedNode,
    pub(super) providers: Providers,
    pub(super) network: Option<CustomNetwork>,
}

#[derive(Default)]
pub(super) struct NodeEntry {
    /// `None` once the Node is deleted.
    pub(super) desired: watch::Sender<Option<DesiredNode>>,
    /// Work on pods reads it; a change to an initialised node writes it.
    pub(super) lock: RwLock<()>,
    pub(super) locking_since: Mutex<Option<Instant>>,
    pub(super) initialised: Mutex<Option<Arc<InitialisedNode>>>,
    pub(super) reconcile_at: Mutex<Option<Instant>>,
    pub(super) error: Mutex<Option<Arc<NodeError>>>,
}

impl NodeEntry {
    pub(super) fn initialised(&self) -> Option<Arc<InitialisedNode>> {
        self.initialised.lock().clone()
    }

    pub(super) fn next_reconciliation(&self) -> Option<Instant> {
        self.initialised().and_then(|_| *self.reconcile_at.lock())
    }

    pub(super) async fn exclude_pods(&self) -> RwLockWriteGuard<'_, ()> {
        *self.locking_since.lock() = Some(Instant::now());
        let guard = self.lock.write().await;
        *self.locking_since.lock() = None;
        guard
    }

    pub(super) fn state(&self) -> NodeState {
        let (desired, initialised) = (self.desired.borrow().clone(), self.initialised());
        NodeState {
            is_managed: desired.as_ref().is_some_and(|desired| match desired.selection {
                Selection::Unmanaged => false,
                Selection::Managed(_) => true,
                Selection::Invalid(_) => initialised.is_some(),
            }),
            instance_id: desired.and_then(|desired| desired.node.instance.clone().ok()),
            initialised: initialised.map(|initialised| initialised.node.clone()),
            next_reconciliation: self.next_reconciliation(),
            error: self.error.lock().clone(),
        }
    }
}
