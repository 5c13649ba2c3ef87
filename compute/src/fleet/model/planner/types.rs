//! What the planner is given, and what it returns.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use provider_core::pod::{Cause, PodEvent};
use provider_core::{CapacityReservationId, HostId, ImageId, InstanceId, SecurityGroupId, SubnetId};
use tokio::time::Instant;

use crate::class::{LaunchSpec, Pool, Requirements};
use crate::cost::{Dollars, Prices};
use crate::ec2::{CapacityReservation, Host, ImageVolumes, LaunchRequest};
use crate::fleet::model::offerings::{Offering, UnavailableOfferings};
use crate::settings::FleetSettings;
use crate::tags::OwnerTags;

/// How far along an instance is that no pod has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Found in EC2. Its agent has not yet been asked whether a pod has it.
    Adopting,
    Starting,
    Booting,
    /// Its agent answers, and is pulling its pool's images.
    Preparing,
    Ready,
    /// It was ready, but has missed a health check.
    Unreachable,
    Stopping,
    Stopped,
}

/// An instance that no pod has.
#[derive(Clone, Debug)]
pub struct Unclaimed {
    pub id: InstanceId,
    pub class: String,
    pub spec_hash: String,
    pub image: Option<ImageId>,
    pub offering: Offering,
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

impl Unclaimed {
    pub fn expires_at(&self, pool: &Pool) -> Instant {
        self.seen_at + pool.spec.max_age.0.saturating_sub(self.age)
    }
}

/// One `RunInstances` call.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub launch_spec: Arc<LaunchSpec>,
    pub offering: Offering,
    pub host: Option<HostId>,
    pub reservation: Option<CapacityReservation>,
    pub count: u32,
    pub for_pods: bool,
    /// Why it is being tried again.
    pub last_error: Option<Cause>,
}

impl Launch {
    /// For pods, and on no dedicated host.
    pub fn new(launch_spec: Arc<LaunchSpec>, offering: Offering, count: u32) -> Self {
        Self { launch_spec, offering, host: None, reservation: None, count, for_pods: true, last_error: None }
    }

    pub fn request(
        &self,
        settings: &FleetSettings,
        client_token: &str,
        volumes: ImageVolumes,
        groups: Vec<SecurityGroupId>,
    ) -> LaunchRequest {
        let Self { launch_spec, offering, .. } = self;
        let mut tags = launch_spec.tags.clone();
        tags.extend(launch_spec.owner.write(settings));
        LaunchRequest {
            client_token: client_token.into(),
            count: self.count,
            image: launch_spec.image.clone(),
            instance_type: offering.instance_type.clone(),
            market: offering.market,
            subnet: offering.subnet.clone(),
            groups,
            profile: launch_spec.profile.clone(),
            key_pair: launch_spec.key_pair.clone(),
            root_volume: launch_spec.root_volume(volumes.root_gib).map(|volume| (volumes.root_device, volume)),
            deleted_devices: volumes.lasting_devices,
            user_data: launch_spec.user_data.to_string(),
            host: self.host.clone(),
            placement_group: launch_spec.placement_group.clone(),
            reservation: self.reservation.clone(),
            tags,
        }
    }
}

/// One `AllocateHosts` call.
#[derive(Clone, Debug, PartialEq)]
pub struct Allocation {
    pub launch_spec: Arc<LaunchSpec>,
    pub instance_type: String,
    pub zone: String,
}

impl Allocation {
    pub fn owner(&self) -> OwnerTags {
        let OwnerTags { node, class, .. } = self.launch_spec.owner.clone();
        OwnerTags { node, class, ..OwnerTags::default() }
    }
}

/// A dedicated host that is ours, or nobody's.
#[derive(Clone, Debug)]
pub struct KnownHost {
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
pub struct Demand {
    pub requirements: Arc<Requirements>,
    pub priority: i32,
    pub pods: u32,
    /// Oldest first.
    pub tickets: Arc<[Ticket]>,
    /// The demands with one number get their instances all at once. A lower number comes first.
    pub group: Option<u64>,
}

/// One call of `obtain`, in the order of the pods' creation, which a restart keeps, and then of arrival.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub Timestamp, pub u64);

/// What a cap leaves. It is negative after the cap was lowered.
#[derive(Clone, Copy, Debug)]
pub struct Headroom {
    pub now: i64,
    /// Once the terminations under way are done.
    pub soon: i64,
}

#[derive(Clone)]
pub struct Snapshot<'a> {
    pub now: Instant,
    /// Groups, then by priority, and then longest waiting first.
    pub demands: Vec<Demand>,
    pub pools: Vec<&'a Pool>,
    pub unclaimed: Vec<&'a Unclaimed>,
    /// Those of failed pods, each with its class, in the order in which they give way.
    pub kept: Vec<(&'a InstanceId, &'a str)>,
    pub launches: Vec<&'a Launch>,
    pub headroom: Headroom,
    /// Only for classes that have a cap.
    pub class_headroom: BTreeMap<&'a str, Headroom>,
    /// How many launch calls may be made now, and for how many instances each.
    pub calls: u32,
    pub batch_size: u32,
    pub unavailable: &'a UnavailableOfferings,
    pub zones: &'a BTreeMap<SubnetId, String>,
    /// Our instances in each subnet.
    pub load: BTreeMap<SubnetId, u32>,
    pub hosts: Vec<KnownHost>,
    /// Whether `hosts` is recent enough to spend money on.
    pub hosts_are_fresh: bool,
    pub allocations: Vec<&'a Allocation>,
    pub prices: &'a Prices,
    pub price_error: Option<&'a Cause>,
    /// The size of each image's root volume in GiB, as far as that is known.
    pub image_sizes: &'a BTreeMap<ImageId, u32>,
    /// Our instances of each Spot offering.
    pub spot_load: BTreeMap<Offering, u32>,
    /// By class and namespace, for each demand that has a budget: the hourly price of its pods, if that is known.
    pub spent: BTreeMap<(String, String), Option<Dollars>>,
    /// Those that EC2 has been asked about. `None` for one that cannot be used.
    pub reservations: BTreeMap<CapacityReservationId, Option<CapacityReservation>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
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
pub struct Wait {
    /// For this many, an instance is on its way.
    pub served: u32,
    /// What delays those.
    pub last_error: Option<Cause>,
    /// What stops the others.
    pub blocked: Option<PodEvent>,
    /// Whether the budget would allow one, if the namespace had nothing else.
    pub fits_budget_alone: bool,
}

#[derive(Debug, Default)]
pub struct Plan {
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

impl Requirements {
    pub fn accepts(&self, spec_hash: &str, offering: &Offering) -> bool {
        self.launch_spec.spec_hash() == spec_hash
            && self.markets.contains(&offering.market)
            && self.subnets.contains(&offering.subnet)
            && (self.pooled_types.contains(&offering.instance_type)
                || self
                    .all_types()
                    .chain(&self.other_families)
                    .any(|candidate| candidate.name == offering.instance_type))
    }
}
