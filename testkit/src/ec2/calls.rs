//! The record of API calls.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// How many calls each log keeps.
const KEPT: usize = 10_000;

/// One API call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// When it arrived.
    pub time: Timestamp,
    /// Its action, such as `RunInstances`.
    pub action: String,
    /// Its parameters as sent, such as `InstanceId.1`, without `UserData`.
    pub params: BTreeMap<String, String>,
    /// The error code it was answered with, or `Disconnected`.
    pub error: Option<String>,
}

/// One question that a call puts to IAM.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Access {
    /// Such as `ec2:RunInstances`.
    pub action: String,
    /// An ARN, or `*`.
    pub resource: String,
    /// The condition keys, such as `aws:ResourceTag/Name`.
    pub context: BTreeMap<String, String>,
}

#[derive(Default)]
pub(super) struct CallLog {
    pub recent: VecDeque<Call>,
    pub counts: BTreeMap<String, u64>,
    pub foreign_writes: Vec<Call>,
    pub accesses: BTreeSet<Access>,
}

impl CallLog {
    pub fn record(&mut self, call: Call, writes_foreign: bool, accesses: Vec<Access>) {
        self.accesses.extend(accesses.into_iter().take(KEPT.saturating_sub(self.accesses.len())));
        *self.counts.entry(call.action.clone()).or_default() += 1;
        if writes_foreign && self.foreign_writes.len() < KEPT {
            self.foreign_writes.push(call.clone());
        }
        if self.recent.len() == KEPT {
            self.recent.pop_front();
        }
        self.recent.push_back(call);
    }
}
