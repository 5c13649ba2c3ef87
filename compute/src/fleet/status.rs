//! What the fleet shows of itself.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use jiff::Timestamp;
use provider_core::{InstanceId, PodUid};
use serde::{Deserialize, Serialize};

use crate::class::ClassUsage;
use crate::ec2::CapacityType;

/// A picture of a fleet. As text it is one line for the log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct FleetStatus {
    /// Whether it has listed EC2, the pods and the classes, and is at work.
    pub is_ready: bool,
    /// The classes, by name.
    pub classes: BTreeMap<String, ClassUsage>,
    /// Its instances.
    pub instances: Vec<InstanceStatus>,
    /// The pods that wait for one, longest first.
    pub pending: Vec<PendingPod>,
}

/// One instance of a fleet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct InstanceStatus {
    /// Its id.
    pub id: InstanceId,
    /// What it is doing.
    pub state: InstancePhase,
    /// Its class.
    pub class: String,
    /// Its virtual node.
    pub node: String,
    /// Its type.
    pub instance_type: String,
    /// How it was bought.
    pub market: CapacityType,
    /// Its address.
    pub ip: Option<IpAddr>,
    /// When it was launched.
    pub launched_at: Option<Timestamp>,
    /// Its pod's UID.
    pub pod_uid: Option<PodUid>,
    /// Its pod, as `namespace/name`.
    pub pod: Option<String>,
}

/// What an instance is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum InstancePhase {
    /// It has no pod, and is not ready for one.
    Starting,
    /// It runs, and is ready for a pod.
    Warm,
    /// It is stopped, and is ready for a pod.
    Stopped,
    /// A pod has it.
    InUse,
    /// It is being terminated.
    Ending,
}

/// A pod that waits for an instance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PendingPod {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its virtual node.
    pub node: String,
    /// The class that it asks for.
    pub class: String,
    /// When it began to wait.
    pub since: Timestamp,
    /// Why it waits, in one word.
    pub reason: String,
    /// Why it waits, in full.
    pub message: String,
}

impl fmt::Display for FleetStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use InstancePhase::{Ending, InUse, Starting, Stopped, Warm};

        let [in_use, warm, stopped, starting, ending] = [InUse, Warm, Stopped, Starting, Ending]
            .map(|state| self.instances.iter().filter(|instance| instance.state == state).count());
        write!(
            f,
            "instances: {in_use} in use, {warm} warm, {stopped} stopped, {starting} starting, {ending} ending; "
        )?;
        write!(f, "pods waiting: {}", self.pending.len())
    }
}
