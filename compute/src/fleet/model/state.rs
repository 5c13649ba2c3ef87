//! The model's fields, which only its transitions change.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use provider_core::pod::Cause;
use provider_core::{CapacityReservationId, ImageId, InstanceId};
use tokio::time::Instant;

use super::catalog::Catalog;
use super::effects::Effect;
use super::hosts::Hosts;
use super::instances::{Instances, ManagedInstance};
use super::offerings::{Offering, UNAVAILABLE_FOR, Unavailable, UnavailableOfferings, zone_of};
use super::pending::PendingPods;
use super::planner::Launch;
use super::pod_groups::PodGroups;
use super::recent_images::RecentImages;
use super::restart::Restart;
use crate::cost::{Ledger, Prices};
use crate::ec2::{CapacityReservation, MAX_BATCH};
use crate::settings::FleetSettings;

/// Instances that a launch may have made without telling us. They count against caps until a listing can be trusted.
pub struct UnconfirmedLaunch {
    pub class: String,
    pub count: u32,
    pub since: Instant,
}

pub struct Model {
    pub(super) settings: Arc<FleetSettings>,
    pub(super) now: Instant,
    pub(super) wall_time: Timestamp,
    pub(super) catalog: Catalog,
    pub(super) instances: Instances,
    pub(super) pending: PendingPods,
    pub(super) groups: PodGroups,
    /// Kept instances give way to a quota or a lack of hosts no sooner than this.
    pub(super) next_giving_way: Instant,
    pub(super) unavailable: UnavailableOfferings,
    pub(super) hosts: Hosts,
    /// By client token.
    pub(super) launches: BTreeMap<String, Launch>,
    pub(super) unconfirmed: BTreeMap<String, UnconfirmedLaunch>,
    pub(super) restart: Restart,
    /// Shrinks while EC2 throttles launches, as it also counts their instances.
    pub(super) batch_size: u32,
    /// Since the last launch that succeeded.
    pub(super) was_throttled: bool,
    /// After a large launch, the next waits for more pods.
    pub(super) next_launch: Instant,
    /// By class, as of the last plan.
    pub(super) problems: BTreeMap<String, Cause>,
    /// When EC2 and the pods were first listed in full.
    pub(super) listed_at: Option<Instant>,
    /// Why that has not happened yet.
    pub(super) listing_error: Option<Cause>,
    /// The agents that were found then have been asked, so a pod's earlier claim is known.
    pub(super) is_synced: bool,
    /// When any agent last answered.
    pub(super) last_answer: Option<Instant>,
    pub(super) prices: Prices,
    pub(super) price_error: Option<Cause>,
    /// The size of each image's root volume in GiB.
    pub(super) image_sizes: BTreeMap<ImageId, u32>,
    pub(super) recent_images: RecentImages,
    pub(super) ledger: Ledger,
    /// `None` for one that is not active.
    pub(super) reservations: BTreeMap<CapacityReservationId, Option<CapacityReservation>>,
    /// Makes client tokens unique.
    pub(super) serial: u64,
    pub(super) effects: Vec<Effect>,
}

impl Model {
    /// `serial` must be random, so that no other process makes the same client tokens.
    pub fn new(settings: Arc<FleetSettings>, ca_pem: String, serial: u64, now: Instant) -> Self {
        Self {
            catalog: Catalog::new(settings.clone(), ca_pem),
            settings,
            now,
            wall_time: Timestamp::UNIX_EPOCH,
            instances: Instances::default(),
            pending: PendingPods::default(),
            groups: PodGroups::default(),
            next_giving_way: now,
            unavailable: UnavailableOfferings::default(),
            hosts: Hosts::default(),
            launches: BTreeMap::new(),
            unconfirmed: BTreeMap::new(),
            restart: Restart::default(),
            batch_size: MAX_BATCH as u32,
            was_throttled: false,
            next_launch: now,
            problems: BTreeMap::new(),
            listed_at: None,
            listing_error: None,
            is_synced: false,
            last_answer: None,
            prices: Prices::default(),
            price_error: None,
            image_sizes: BTreeMap::new(),
            recent_images: RecentImages::new(),
            ledger: Ledger::default(),
            reservations: BTreeMap::new(),
            serial,
            effects: Vec::new(),
        }
    }

    pub fn set_time(&mut self, now: Instant, wall_time: Timestamp) {
        (self.now, self.wall_time) = (now, wall_time);
    }

    pub fn take_effects(&mut self) -> impl Iterator<Item = Effect> + use<> {
        self.meter_changes();
        self.instances.take_effects().into_iter().chain(std::mem::take(&mut self.effects))
    }

    pub fn instance(&self, id: &InstanceId) -> Option<&ManagedInstance> {
        self.instances.get(id)
    }

    pub fn is_known(&self, id: &InstanceId) -> bool {
        self.instances.is_known(id)
    }

    pub fn has_listed(&self) -> bool {
        self.listed_at.is_some()
    }

    pub fn listing_error(&self) -> Option<&Cause> {
        self.listing_error.as_ref()
    }

    pub fn is_synced(&self) -> bool {
        self.is_synced
    }

    pub fn last_answer(&self) -> Option<Instant> {
        self.last_answer
    }

    pub(super) fn mark_unavailable(&mut self, key: Unavailable, length: Duration, cause: Cause) {
        self.effects.push(Effect::Warn(cause.clone()));
        self.unavailable.mark(key, self.now + length, cause);
    }

    pub(super) fn mark_insufficient_capacity(&mut self, offering: &Offering, detail: &str) {
        let (Offering { instance_type, market, .. }, zone) = (offering, zone_of(&self.catalog.zones, &offering.subnet));
        let message = format!("EC2 has no {market} {instance_type} in {zone} ({detail})");
        let key = Unavailable::insufficient_capacity(offering, zone);
        self.mark_unavailable(key, UNAVAILABLE_FOR, Cause::new("InsufficientCapacity", message));
    }
}
