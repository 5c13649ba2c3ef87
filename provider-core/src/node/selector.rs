//! Which nodes are managed.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::core::{Selector, SelectorExt};

use crate::events::Cause;
use crate::{BoxError, SecurityGroupId, SubnetId};

/// Chooses the nodes that a [`NodeManager`](super::NodeManager) manages.
///
/// A label [`Selector`] is one. Implement it to choose by other objects too.
#[async_trait]
pub trait NodeSelector: Send + Sync {
    /// Decides for one node, from memory.
    fn select(&self, name: &str, labels: &BTreeMap<String, String>) -> Selection;

    /// Watches the other objects that `select` reads. The manager calls it once, and polls it for as long as it runs.
    fn watch(&self) -> BoxStream<'_, AffectedNodes> {
        stream::pending().boxed()
    }

    /// Whether `watch` has listed those objects. No node is worked on until then.
    fn is_synced(&self) -> bool {
        true
    }

    /// Whether `set_up` is to be called for an EC2 node, managed or not.
    fn needs_set_up(&self, _name: &str) -> bool {
        false
    }

    /// Creates the objects that `select` reads for a node. It may be repeated.
    ///
    /// # Errors
    ///
    /// If they cannot be created. It is then called again after a pause.
    async fn set_up(&self, _node: &ObjectReference) -> Result<(), BoxError> {
        Ok(())
    }
}

impl NodeSelector for Selector {
    fn select(&self, _: &str, labels: &BTreeMap<String, String>) -> Selection {
        if self.matches(labels) { Selection::Managed(None) } else { Selection::Unmanaged }
    }
}

/// What a [`NodeSelector`] decides for a node.
#[derive(Clone, Debug, PartialEq)]
pub enum Selection {
    /// The providers leave it alone.
    Unmanaged,
    /// The providers serve it, in its instance's subnet and groups unless others are given.
    Managed(Option<CustomNetwork>),
    /// An object is malformed. The node stays as it is, and gets this Warning event.
    Invalid(Cause),
}

/// Where a node's new interfaces go, in place of its instance's subnet and groups.
#[derive(Clone, Debug, PartialEq)]
pub struct CustomNetwork {
    /// The subnet.
    pub subnet: SubnetId,
    /// The groups. With none, the instance's apply.
    pub groups: Vec<SecurityGroupId>,
}

/// The nodes for which a [`NodeSelector`] may now decide otherwise.
#[derive(Clone, Debug, PartialEq)]
pub enum AffectedNodes {
    /// Any of them.
    All,
    /// Those with these names.
    Named(BTreeSet<String>),
}
