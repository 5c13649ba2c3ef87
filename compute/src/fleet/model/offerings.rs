//! Remembers what has just failed, so that it is not tried again at once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use provider_core::cloud::Backoff;
use provider_core::pod::Cause;
use provider_core::{CapacityReservationId, HostId, HumanDuration, InstanceId, SubnetId};
use tokio::time::Instant;

use crate::class::LaunchSpec;
use crate::ec2::CapacityType;
use crate::tags::OwnerTags;

pub const UNAVAILABLE_FOR: Duration = Duration::from_mins(3);
pub const REFUSED_FOR: Duration = Duration::from_mins(1);

/// The pause before a refused launch spec's next offering, which leaves other classes their share of the launch calls.
const AFTER_REFUSAL: Duration = Duration::from_secs(1);

/// The pauses between tries of a launch spec that does not boot.
const BOOT_PAUSES: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_mins(5));
const MAX_BOOT_FAILURES: usize = 1000;

/// Where and how an instance is bought.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Offering {
    pub instance_type: String,
    pub market: CapacityType,
    pub subnet: SubnetId,
}

/// A subnet that only an annotation names counts as an availability zone of its own.
pub fn zone_of<'a>(zones: &'a BTreeMap<SubnetId, String>, subnet: &'a SubnetId) -> &'a str {
    zones.get(subnet).map_or(subnet.as_str(), String::as_str)
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unavailable {
    InsufficientCapacity {
        instance_type: String,
        zone: String,
        market: CapacityType,
    },
    /// It can be had, but comes after all other Spot.
    Interrupted {
        instance_type: String,
        zone: String,
        market: CapacityType,
    },
    Reservation(CapacityReservationId),
    Subnet(SubnetId),
    /// A quota, a permission or a wrong parameter.
    Refused {
        class: String,
        spec_hash: String,
        instance_type: String,
        market: CapacityType,
        /// Without one, the refusal holds in every subnet and for larger types too.
        subnet: Option<SubnetId>,
    },
    Host(HostId),
    /// No host of this type can be allocated in this zone.
    InsufficientHostCapacity(String, String),
    HostListing,
}

impl Unavailable {
    pub fn insufficient_capacity(offering: &Offering, zone: &str) -> Self {
        Self::InsufficientCapacity {
            instance_type: offering.instance_type.clone(),
            zone: zone.into(),
            market: offering.market,
        }
    }

    pub fn interrupted(offering: &Offering, zone: &str) -> Self {
        Self::Interrupted { instance_type: offering.instance_type.clone(), zone: zone.into(), market: offering.market }
    }

    pub fn refused(
        launch_spec: &LaunchSpec,
        instance_type: &str,
        market: CapacityType,
        subnet: Option<&SubnetId>,
    ) -> Self {
        let (class, spec_hash) = (launch_spec.owner.class.clone(), launch_spec.spec_hash().into());
        Self::Refused { class, spec_hash, instance_type: instance_type.into(), market, subnet: subnet.cloned() }
    }
}

/// A launch spec whose last instances did not boot.
#[derive(Clone, Debug)]
pub struct BootFailure {
    pub cause: Cause,
    class: String,
    pauses: Backoff,
    /// The agent answered but took no pod, so only a claim shows that the launch spec is sound.
    is_at_claim: bool,
    last: Instant,
    next_try: Instant,
    /// Failed instances that EC2 has not yet agreed to terminate.
    ending: BTreeSet<InstanceId>,
}

impl BootFailure {
    /// Whether a boot that began then belongs to the round that has failed already.
    pub fn covers(&self, began: Instant) -> bool {
        began < self.last
    }

    pub fn allows_try(&self, now: Instant) -> bool {
        self.next_try <= now && self.ending.is_empty()
    }
}

#[derive(Clone, Debug, Default)]
pub struct UnavailableOfferings {
    current: BTreeMap<Unavailable, (Instant, Cause)>,
    boots: BTreeMap<String, BootFailure>,
    /// When each launch spec that was just refused may be launched again.
    paused: BTreeMap<String, Instant>,
}

impl UnavailableOfferings {
    pub fn get(&self, key: &Unavailable) -> Option<&Cause> {
        self.current.get(key).map(|(_, cause)| cause)
    }

    pub fn mark(&mut self, key: Unavailable, until: Instant, cause: Cause) {
        self.current.insert(key, (until, cause));
    }

    /// After one offering was refused. The spec's earlier refusals last as long, so that each offering gets its turn.
    pub fn pause(&mut self, refused: &str, now: Instant) {
        self.paused.insert(refused.into(), now + AFTER_REFUSAL);
        for (key, (until, _)) in &mut self.current {
            if matches!(key, Unavailable::Refused { spec_hash, .. } if spec_hash == refused) {
                *until = now + REFUSED_FOR;
            }
        }
    }

    pub fn pauses(&self, spec_hash: &str) -> bool {
        self.paused.contains_key(spec_hash)
    }

    pub fn remove(&mut self, key: &Unavailable) {
        self.current.remove(key);
    }

    pub fn expire(&mut self, now: Instant) {
        self.current.retain(|_, (until, _)| *until > now);
        self.paused.retain(|_, until| *until > now);
    }

    /// When something may be tried again.
    pub fn deadlines(&self) -> impl Iterator<Item = Instant> {
        let ends = self.current.values().map(|(until, _)| until).chain(self.paused.values()).copied();
        ends.chain(self.boots.values().map(|failure| failure.next_try))
    }

    /// Gives a class that was edited a new chance.
    pub fn reset_backoff(&mut self, edited: &str) {
        self.current.retain(|key, _| !matches!(key, Unavailable::Refused { class, .. } if class == edited));
        self.boots.retain(|_, failure| failure.class != edited);
    }

    pub fn boot_failure(&self, spec_hash: &str) -> Option<&BootFailure> {
        self.boots.get(spec_hash)
    }

    /// Instances that were launched together and fail together count as one round. Returns the cause of a new round.
    pub fn boot_failed(
        &mut self,
        owner: &OwnerTags,
        id: &InstanceId,
        began: Instant,
        why: &str,
        now: Instant,
    ) -> Option<Cause> {
        let failure = self.boots.entry(owner.spec_hash.clone()).or_insert_with(|| BootFailure {
            cause: Cause::new("InstanceBootFailed", ""),
            class: owner.class.clone(),
            pauses: BOOT_PAUSES,
            is_at_claim: false,
            last: began,
            next_try: now,
            ending: BTreeSet::new(),
        });
        failure.ending.insert(id.clone());
        if failure.covers(began) {
            return None;
        }
        let pause = HumanDuration::from_secs(failure.pauses.step().as_secs());
        (failure.last, failure.next_try) = (now, now + pause.0);
        failure.cause.message = format!("instance {id} {why}; the next try is in {pause}");
        let cause = failure.cause.clone();
        if self.boots.len() > MAX_BOOT_FAILURES {
            let oldest = self.boots.values().map(|failure| failure.last).min();
            self.boots.retain(|_, failure| Some(failure.last) != oldest);
        }
        Some(cause)
    }

    pub fn failed_at_claim(&mut self, spec_hash: &str) {
        if let Some(failure) = self.boots.get_mut(spec_hash) {
            failure.is_at_claim = true;
        }
    }

    pub fn booted(&mut self, spec_hash: &str) {
        if self.boots.get(spec_hash).is_some_and(|failure| !failure.is_at_claim) {
            self.boots.remove(spec_hash);
        }
    }

    pub fn claimed(&mut self, spec_hash: &str) {
        self.boots.remove(spec_hash);
    }

    pub fn ended(&mut self, spec_hash: &str, id: &InstanceId) {
        self.boots.get_mut(spec_hash).map(|failure| failure.ending.remove(id));
    }
}
