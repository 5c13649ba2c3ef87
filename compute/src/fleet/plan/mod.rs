//! Decides, without I/O, which instance goes to which pod, and what is launched, stopped or ended.

mod placing;
mod planner;
mod pools;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use provider_core::pod::Cause;
use provider_core::{HostId, InstanceId, SubnetId};
use tokio::time::Instant;

pub(super) use planner::plan;

use super::shortages::Shortages;
use super::tags::Marks;
use crate::class::{Need, Pool, Template};
use crate::ec2::{CapacityType, Host};

/// Where and how an instance is bought.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Offer {
    pub instance_type: String,
    pub market: CapacityType,
    pub subnet: SubnetId,
}

/// How far along an instance is that no pod has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// Found in EC2. Its agent has not yet been asked whether a pod has it.
    Asking,
    Starting,
    Booting,
    /// Enrolled, and pulling its pool's images.
    Preparing,
    Ready,
    /// It was ready, but has missed a health check.
    Silent,
    Stopping,
    Stopped,
}

/// An instance that no pod has.
#[derive(Clone, Debug)]
pub(super) struct Spare {
    pub id: InstanceId,
    pub class: String,
    pub shape: String,
    pub offer: Offer,
    pub stage: Stage,
    /// It was launched or started for a waiting pod, not for a pool.
    pub for_pods: bool,
    /// It was found in EC2, not launched by this process.
    pub is_adopted: bool,
    /// The images that it has pulled, or has given up on.
    pub images: Vec<String>,
    /// How old it was at `seen_at`.
    pub age: Duration,
    pub seen_at: Instant,
    /// Until then it is kept although nothing needs it, as its pod may not have asked yet.
    pub kept_until: Instant,
}

impl Spare {
    pub fn expires_at(&self, pool: &Pool) -> Instant {
        self.seen_at + pool.max_age.saturating_sub(self.age)
    }
}

/// One `RunInstances` call.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Launch {
    pub template: Arc<Template>,
    pub offer: Offer,
    pub host: Option<HostId>,
    pub count: u32,
    pub for_pods: bool,
    /// Why it is being tried again.
    pub trouble: Option<Cause>,
}

/// One `AllocateHosts` call.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Allocation {
    pub template: Arc<Template>,
    pub instance_type: String,
    pub zone: String,
}

impl Allocation {
    pub fn marks(&self) -> Marks {
        let Marks { node, class, .. } = self.template.marks.clone();
        Marks { node, class, ..Marks::default() }
    }
}

/// A dedicated host that is ours, or nobody's.
#[derive(Clone, Debug)]
pub(super) struct KnownHost {
    pub host: Host,
    /// The class that we allocated it for.
    pub class: Option<String>,
    /// We allocated it a moment ago, so it is being set up, not scrubbed.
    pub is_new: bool,
    /// It is ours, and has been paid for.
    pub may_release: bool,
}

/// Pods that wait for the same thing.
#[derive(Clone, Debug)]
pub(super) struct Demand {
    pub need: Arc<Need>,
    pub pods: u32,
}

/// What a cap leaves. It is negative after the cap was lowered.
#[derive(Clone, Copy, Debug)]
pub(super) struct Room {
    pub now: i64,
    /// Once the terminations under way are done.
    pub soon: i64,
}

#[derive(Clone)]
pub(super) struct Snapshot<'a> {
    pub now: Instant,
    /// Longest waiting first.
    pub demands: Vec<Demand>,
    pub pools: Vec<&'a Pool>,
    pub spares: Vec<&'a Spare>,
    pub launches: Vec<&'a Launch>,
    pub room: Room,
    /// Only for classes that have a cap.
    pub class_room: BTreeMap<&'a str, Room>,
    /// How many launch calls may be made now, and for how many instances each.
    pub calls: u32,
    pub batch_size: u32,
    pub shortages: &'a Shortages,
    pub zones: &'a BTreeMap<SubnetId, String>,
    /// Our instances in each subnet.
    pub load: BTreeMap<SubnetId, u32>,
    pub hosts: Vec<KnownHost>,
    /// Whether `hosts` is recent enough to spend money on.
    pub hosts_are_fresh: bool,
    pub allocations: Vec<&'a Allocation>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Step {
    /// Gives an instance to the longest waiting pod of the demand with this index.
    Assign(usize, InstanceId),
    Start(InstanceId),
    Prepare(InstanceId, Vec<String>),
    Stop(InstanceId),
    Terminate(InstanceId, &'static str),
    Launch(Launch),
    Allocate(Allocation),
    Release(HostId),
}

/// Why the pods of a demand that get no instance go on waiting.
#[derive(Clone, Debug, Default)]
pub(super) struct Wait {
    /// For this many, an instance is on its way.
    pub served: u32,
    /// What delays those.
    pub trouble: Option<Cause>,
    /// What stops the others.
    pub blocked: Option<Cause>,
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    pub steps: Vec<Step>,
    /// One for each demand.
    pub waits: Vec<Wait>,
    /// Why a class cannot launch what its pods or pools need.
    pub problems: BTreeMap<String, Cause>,
    /// A launch waits for a call to be allowed.
    pub wants_calls: bool,
    /// A launch waits for a dedicated host.
    pub wants_hosts: bool,
}

impl Need {
    fn accepts(&self, shape: &str, offer: &Offer) -> bool {
        self.template.shape() == shape
            && self.markets.contains(&offer.market)
            && self.subnets.contains(&offer.subnet)
            && (self.pooled_types.contains(&offer.instance_type)
                || self.types.iter().chain(&self.other_families).any(|candidate| candidate.name == offer.instance_type))
    }

    fn class(&self) -> &str {
        &self.template.marks.class
    }
}
