//! What the tasks of the Nodes share.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// How far the registration has come.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(in crate::kubelet) struct Registered {
    /// The UID of each Node that is ours.
    pub uids: BTreeMap<String, String>,
    /// The groups whose name is someone else's, or that have been drained and deleted.
    pub absent_groups: BTreeSet<String>,
}
