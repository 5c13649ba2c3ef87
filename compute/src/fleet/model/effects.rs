//! What the model asks its owner to do.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::{Cause, PodEvent};
use provider_core::{HostId, InstanceId};

use super::planner::{Allocation, Launch, Ticket};
use crate::cost::Record;

pub enum Effect {
    /// Replaces an instance's worker with one for its present role.
    StartWorker(InstanceId),
    StopWorker(InstanceId),
    /// Has the tags and security groups of a pod's instance brought up to date.
    Sync(InstanceId),
    Run(Job),
    /// A waiting pod's status has changed.
    WakePod(Ticket),
    /// Any waiting pod may need something else now.
    WakeAllPods,
    /// A failed pod's instance is no longer kept.
    WakeKept,
    /// A class's recent images have changed.
    WakePools,
    CollectGarbage,
    CorrectTags,
    Event(Arc<Pod>, PodEvent),
    Warn(Cause),
    Terminating(InstanceId, String),
    OrphanFound,
    PodEnded(Box<Record>),
    WriteRecords,
    /// EC2 has interrupted a Spot instance of this class.
    Interrupted(String),
}

/// A call to EC2 that is about no one instance. A string is its client token.
pub enum Job {
    Launch(String, Launch),
    AllocateHost(String, Allocation),
    ReleaseHost(HostId),
    ListHosts,
}
