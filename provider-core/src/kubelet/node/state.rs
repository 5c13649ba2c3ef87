//! What the tasks of one node share.

use std::time::Duration;

pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// How far a node's registration has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::kubelet) enum NodeState {
    Unknown,
    /// With this UID.
    Registered(String),
    /// Its name is someone else's, or it has been drained and deleted.
    Absent,
}

impl NodeState {
    pub(in crate::kubelet) fn is_registered(&self) -> bool {
        matches!(self, Self::Registered(_))
    }

    pub(super) fn uid(&self) -> Option<String> {
        if let Self::Registered(uid) = self { Some(uid.clone()) } else { None }
    }
}

/// The zone that all of a node's pods are in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::kubelet) enum Zone {
    Unknown,
    One(String),
    None,
}
