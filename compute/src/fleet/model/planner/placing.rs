//! Chooses the type, market, subnet and host of launches.

use provider_core::pod::{Cause, PodEvent};

use super::ranking::Load;
use super::state::Planner;
use super::types::{Allocation, KnownHost, Launch, Snapshot, Step};
use crate::class::{DedicatedHosts, Requirements};
use crate::ec2::{CapacityType, HostState};
use crate::fleet::model::offerings::{Offering, Unavailable, zone_of};

impl Snapshot<'_> {
    fn suits(&self, known: &KnownHost, wanted: &DedicatedHosts, offering: &Offering) -> bool {
        let matches = || wanted.match_tags.iter().all(|(key, value)| known.host.tags.get(key) == Some(value));
        known.host.zone == zone_of(self.zones, &offering.subnet)
            && known.host.is_for(&offering.instance_type)
            && (known.class.is_some() || matches())
    }

    fn is_usable(&self, known: &KnownHost) -> bool {
        known.host.state == HostState::Available
            && self.unavailable.get(&Unavailable::Host(known.host.id.clone())).is_none()
    }

    pub(super) fn room_on_hosts(&self, requirements: &Requirements, zone: &str) -> u32 {
        let Some(wanted) = &requirements.launch_spec.hosts else { return 0 };
        let offerings = self.offerings(requirements, &self.load).unwrap_or_default();
        let room = |known: &KnownHost| {
            let suited = offerings.iter().filter(|offering| self.suits(known, wanted, offering));
            suited.filter_map(|offering| known.host.room.get(&offering.instance_type).copied()).max()
        };
        self.hosts.iter().filter(|known| known.host.zone == zone && self.is_usable(known)).filter_map(room).sum()
    }

    fn occupy(&mut self, launch: &Launch) {
        *self.load.entry(launch.offering.subnet.clone()).or_default() += launch.count;
        if launch.offering.market == CapacityType::Spot {
            *self.spot_load.entry(launch.offering.clone()).or_default() += launch.count;
        }
        if let Some(Some(reservation)) = launch.reservation.as_ref().and_then(|it| self.reservations.get_mut(&it.id)) {
            reservation.available = reservation.available.saturating_sub(launch.count);
        }
        if let Some(known) = self.hosts.iter_mut().find(|known| Some(&known.host.id) == launch.host.as_ref()) {
            known.host.occupy(&launch.offering.instance_type, launch.count);
        }
    }
}

impl Planner<'_> {
    /// Enters the calls that are under way.
    pub fn count_launches(&mut self) {
        for launch in self.snapshot.launches.clone() {
            self.snapshot.occupy(launch);
        }
        // A new host may still be pending, or refuse a launch as EC2 does not know it everywhere yet.
        let new = self.snapshot.hosts.iter().filter(|known| known.is_new && !known.host.is_occupied);
        let new = new.filter(|known| known.host.state != HostState::Impaired && !self.snapshot.is_usable(known));
        let allocating = self.snapshot.allocations.iter().map(|allocation| &allocation.launch_spec.owner.class);
        for class in new.filter_map(|known| known.class.as_ref()).chain(allocating) {
            *self.coming_hosts.entry(class.clone()).or_default() += 1;
        }
    }

    /// How many of `count` are worth launching after recent failures, and why not the others.
    pub fn launchable(&self, requirements: &Requirements, count: u32) -> (u32, Option<Cause>) {
        if let Err(cause) = self.snapshot.offerings(requirements, &self.snapshot.load) {
            return (0, Some(cause));
        }
        let spec_hash = requirements.launch_spec.spec_hash();
        let is_unasked = |id| !self.snapshot.reservations.contains_key(id);
        if self.snapshot.unavailable.pauses(spec_hash) || requirements.reservations.iter().any(is_unasked) {
            return (0, None);
        }
        let Some(failure) = self.snapshot.unavailable.boot_failure(spec_hash) else { return (count, None) };
        // One instance at a time tries a launch spec that has failed to boot.
        let allowed = u32::from(failure.allows_try(self.snapshot.now) && !self.booting.contains(spec_hash)).min(count);
        (allowed, (allowed < count).then(|| failure.cause.clone()))
    }

    /// Launches `count` instances, for pods or for a pool with this load. Returns how many are on their way, and why
    /// not the others.
    pub fn place(
        &mut self,
        requirements: &Requirements,
        count: u32,
        mut pool: Option<Load>,
    ) -> (u32, Option<PodEvent>) {
        let for_pods = pool.is_none();
        let mut left = count;
        let mut cause = None;
        while left > 0 {
            let all =
                self.snapshot.offerings(requirements, pool.as_ref().unwrap_or(&self.snapshot.load)).unwrap_or_default();
            let mut offerings = all.clone();
            offerings.retain(|offering| self.snapshot.affordable(requirements, offering) > 0);
            let launch =
                self.in_reservation(requirements, left).or_else(|| self.choose(requirements, &offerings, left));
            let Some(mut launch) = launch else {
                let over_budget = self.snapshot.over_budget(requirements, &all).filter(|_| offerings.is_empty());
                cause = over_budget.map(PodEvent::warning).or_else(|| {
                    let wanted = requirements.launch_spec.hosts.as_ref()?;
                    let affordable = offerings.first().map_or(left, |it| self.snapshot.affordable(requirements, it));
                    self.take_headroom(requirements, left);
                    Some(self.get_hosts(requirements, wanted, &offerings, left.min(affordable)))
                });
                break;
            };
            launch.for_pods = for_pods;
            launch.count = launch.count.min(self.snapshot.affordable(requirements, &launch.offering));
            if let Some(load) = pool.as_mut().filter(|_| launch.reservation.is_none()) {
                let open = offerings.iter().filter(|offering| offering.instance_type == launch.offering.instance_type);
                let open: Vec<_> = open.filter(|offering| offering.market == launch.offering.market).collect();
                let members: u32 = open.iter().filter_map(|offering| load.get(&offering.subnet)).sum();
                let share = (members + left).div_ceil(open.len().max(1) as u32);
                let here = load.entry(launch.offering.subnet.clone()).or_default();
                launch.count = launch.count.min(share.saturating_sub(*here).max(1));
                *here += launch.count;
            }
            left -= launch.count;
            self.take_headroom(requirements, launch.count);
            self.snapshot.spend(requirements, &launch.offering, launch.count);
            self.snapshot.occupy(&launch);
            self.booting.insert(requirements.launch_spec.spec_hash().into());
            // Pools leave one call, so that a lone pod need not wait for one.
            if self.snapshot.calls > u32::from(!for_pods) {
                self.snapshot.calls -= 1;
                self.plan.steps.push(Step::Launch(launch));
            } else {
                self.plan.wants_calls = true;
                if launch.host.is_none() && requirements.budget.is_none() {
                    self.take_headroom(requirements, std::mem::take(&mut left));
                }
            }
        }
        (count - left, cause)
    }

    fn take_headroom(&mut self, requirements: &Requirements, count: u32) {
        self.change_headroom(requirements.class(), |room| {
            room.now -= i64::from(count);
            room.soon -= i64::from(count);
        });
    }

    fn in_reservation(&self, requirements: &Requirements, count: u32) -> Option<Launch> {
        let (snapshot, launch_spec) = (&self.snapshot, &requirements.launch_spec);
        let listed = requirements.reservations.iter().filter_map(|id| snapshot.reservations.get(id)?.as_ref());
        let usable = listed.filter(|it| snapshot.unavailable.get(&Unavailable::Reservation(it.id.clone())).is_none());
        usable.filter(|reservation| reservation.available > 0).find_map(|reservation| {
            let subnet =
                requirements.subnets.iter().find(|it| zone_of(snapshot.zones, it) == reservation.zone)?.clone();
            let instance_type = reservation.instance_type.clone();
            let offering = Offering { instance_type, market: CapacityType::OnDemand, subnet };
            let will_do = requirements.accepts(launch_spec.spec_hash(), &offering)
                && snapshot.affordable(requirements, &offering) > 0;
            let launch = Launch::new(launch_spec.clone(), offering, count.min(reservation.available));
            will_do.then(|| Launch { reservation: Some(reservation.clone()), ..launch })
        })
    }

    fn choose(&self, requirements: &Requirements, offerings: &[Offering], count: u32) -> Option<Launch> {
        let count = count.min(self.snapshot.batch_size.max(1));
        let launch =
            |offering: &Offering, count| Launch::new(requirements.launch_spec.clone(), offering.clone(), count);
        let Some(wanted) = &requirements.launch_spec.hosts else {
            let (first, spread) = (offerings.first()?, self.snapshot.spread(offerings));
            let all: u32 = spread.iter().map(|offering| self.snapshot.spot_count(offering)).sum();
            let share = (all + count).div_ceil(spread.len() as u32).saturating_sub(self.snapshot.spot_count(first));
            return Some(launch(first, share.clamp(1, count)));
        };
        offerings.iter().find_map(|offering| {
            let hosts = self.snapshot.hosts.iter().filter(|known| self.snapshot.is_usable(known));
            hosts.filter(|known| self.snapshot.suits(known, wanted, offering)).find_map(|known| {
                let room = known.host.room.get(&offering.instance_type).filter(|room| **room > 0)?;
                Some(Launch { host: Some(known.host.id.clone()), ..launch(offering, count.min(*room)) })
            })
        })
    }

    /// Allocates hosts for `count` instances as far as the class allows, and says what they wait for.
    fn get_hosts(
        &mut self,
        requirements: &Requirements,
        wanted: &DedicatedHosts,
        offerings: &[Offering],
        count: u32,
    ) -> PodEvent {
        self.plan.wants_hosts = true;
        let class = requirements.class();
        if let Some(cause) = self.snapshot.unavailable.get(&Unavailable::HostListing) {
            return PodEvent::warning(cause.clone());
        }
        if !self.snapshot.hosts_are_fresh {
            return PodEvent::normal(Cause::new("WaitingForHost", "looking for a dedicated host"));
        }
        let coming = self.coming_hosts.entry(class.into()).or_default();
        let counted_on = count.min(*coming);
        *coming -= counted_on;

        let planned = self.plan.steps.iter().filter_map(|step| match step {
            Step::Allocate(allocation) => Some(allocation),
            _ => None,
        });
        let allocating = planned.chain(self.snapshot.allocations.iter().copied());
        let allocating = allocating.filter(|allocation| allocation.launch_spec.owner.class == class).count();
        let owned = self.snapshot.hosts.iter().filter(|known| known.class.as_deref() == Some(class)).count();
        let mut more = (count - counted_on).min(wanted.max_allocated.saturating_sub((owned + allocating) as u32));
        // A host that is not for a Mac takes several instances, so see how far one gets.
        if requirements.types.iter().any(|candidate| candidate.os != provider_core::OperatingSystem::Darwin) {
            more = more.min(u32::from(allocating == 0 && counted_on == 0));
        }
        let mut refusal = None;
        let allocation = offerings.iter().find_map(|offering| {
            let (instance_type, zone) =
                (offering.instance_type.clone(), self.snapshot.zones.get(&offering.subnet)?.clone());
            let cause = self
                .snapshot
                .unavailable
                .get(&Unavailable::InsufficientHostCapacity(instance_type.clone(), zone.clone()));
            refusal = refusal.or(cause);
            cause.is_none().then(|| Allocation { launch_spec: requirements.launch_spec.clone(), instance_type, zone })
        });
        let more = if allocation.is_some() { more } else { 0 };
        self.plan.steps.extend(allocation.into_iter().cycle().take(more as usize).map(Step::Allocate));

        let is_scrubbed = |known: &&KnownHost| {
            known.host.state == HostState::Pending
                && offerings.iter().any(|offering| self.snapshot.suits(known, wanted, offering))
        };
        if counted_on + more > 0 {
            PodEvent::normal(Cause::new("WaitingForHost", "a dedicated host is being allocated"))
        } else if let Some(known) = self.snapshot.hosts.iter().find(is_scrubbed) {
            let id = &known.host.id;
            PodEvent::normal(Cause::new(
                "HostScrubbing",
                format!("EC2 is scrubbing dedicated host {id}, which can take up to 3 hours"),
            ))
        } else {
            PodEvent::warning(refusal.cloned().unwrap_or_else(|| {
                let setting = format!("spec.dedicatedHosts.maxAllocated of InstanceClass {class}");
                Cause::new("NoFreeHost", format!("no dedicated host is free; allocate one, or raise {setting}"))
            }))
        }
    }

    pub fn release_hosts(&mut self) {
        let snapshot = &self.snapshot;
        // A pod that waits for something else, such as room under a cap, will still want a host.
        let is_wanted = |known: &KnownHost| {
            let is_near = |subnet| known.host.zone == zone_of(snapshot.zones, subnet);
            let all_requirements = snapshot.demands.iter().map(|demand| &demand.requirements);
            all_requirements
                .filter(|requirements| requirements.subnets.iter().any(is_near))
                .flat_map(|requirements| requirements.all_types())
                .any(|candidate| known.host.is_for(&candidate.name))
        };
        let idle = snapshot.hosts.iter().filter(|known| known.may_release && !known.host.is_occupied);
        let idle = idle.filter(|known| known.host.state != HostState::Pending && !is_wanted(known));
        let idle = idle.filter(|known| snapshot.unavailable.get(&Unavailable::Host(known.host.id.clone())).is_none());
        self.plan.steps.extend(idle.map(|known| Step::Release(known.host.id.clone())));
    }
}
