//! The trait for one extended resource.

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use super::error::ResourceError;
use super::managed::{InstanceDetails, ManagedNode};
use crate::PodUid;

/// Gives pods on ordinary nodes one extended resource.
///
/// For one node, `initialise`, `update`, `reconcile` and `deinitialise` never overlap. Calls for different pods may
/// overlap each other and `reconcile`, but none of the other three. Any call can be repeated, or cut short by a crash.
/// No call is made before all pods have been listed.
///
/// # Errors
///
/// A call that fails is repeated after a growing pause, except as [`ResourceError::Full`] says.
#[cfg_attr(any(test, feature = "mock"), mockall::automock)]
#[async_trait]
pub trait ResourceProvider: Send + Sync {
    /// The resource's name, such as `example.com/widget`.
    fn resource(&self) -> &'static str;

    /// Whether the resource can be had on this instance.
    fn supports(&self, instance: &InstanceDetails) -> Support;

    /// Prepares a node. It may already have pods that hold the resource: see [`ManagedNode::pods`].
    async fn initialise(&self, node: &ManagedNode) -> Result<(), ResourceError>;

    /// Called when the node's subnet or groups have changed.
    async fn update(&self, _node: &ManagedNode) -> Result<(), ResourceError> {
        Ok(())
    }

    /// Releases a node that was deleted, is no longer managed, or could not be initialised by another provider.
    /// Pods may still run on it.
    async fn deinitialise(&self, node: &ManagedNode) -> Result<(), ResourceError>;

    /// How much of the resource the node is to advertise.
    fn capacity(&self, node: &ManagedNode) -> u32;

    /// Ensures that `pod` has `count` of the resource. This is called again whenever the pod changes.
    async fn allocate(&self, node: &ManagedNode, pod: &Pod, count: u32) -> Result<(), ResourceError>;

    /// Takes back what a pod held, if anything, now that it has finished or is gone.
    async fn release(&self, node: &ManagedNode, pod: &PodUid) -> Result<(), ResourceError>;

    /// Looks for leaks on the node, and repairs them.
    async fn reconcile(&self, _node: &ManagedNode) -> Result<Reconciled, ResourceError> {
        Ok(Reconciled::Clean)
    }

    /// What the provider knows of the node, for people.
    fn introspect(&self, _node: &ManagedNode, _detail: Detail) -> Value {
        Value::Null
    }

    /// The provider's part of the liveness check.
    ///
    /// # Errors
    ///
    /// If only a restart would help.
    fn health(&self) -> Result<(), ResourceError> {
        Ok(())
    }
}

/// Whether a provider serves an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Support {
    /// It does.
    Yes,
    /// It does not, and the node gets no event.
    No,
    /// The instance's type cannot have the resource. The node gets an `UnsupportedInstanceType` event.
    UnsupportedType,
    /// It does not know the instance's type. The node gets an `UnsupportedInstanceType` event.
    UnknownType,
}

/// What [`ResourceProvider::reconcile`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Reconciled {
    /// Nothing is wrong.
    Clean,
    /// A leak, so the next reconciliation comes soon.
    Leaked,
    /// What `initialise` set up is gone, so the node is initialised again.
    Lost,
}

/// How much [`ResourceProvider::introspect`] tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// Counts.
    Summary,
    /// Everything.
    Full,
}
