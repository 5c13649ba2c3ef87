//! Chooses the type, market, subnet and host of launches.

use std::collections::BTreeMap;

use provider_core::SubnetId;
use provider_core::pod::Cause;

use super::planner::Planner;
use super::{Allocation, KnownHost, Launch, Offer, Snapshot, Step};
use crate::class::{DedicatedHosts, Need};
use crate::ec2::{HostState, InstanceType};
use crate::fleet::shortages::Shortage;
use crate::fleet::state::zone_of;

/// Instances by subnet.
pub(super) type Load = BTreeMap<SubnetId, u32>;

impl Snapshot<'_> {
    pub(super) fn shortage(&self, offer: &Offer) -> Option<&Cause> {
        self.shortages.get(&Shortage::sold_out(offer, zone_of(self.zones, &offer.subnet)))
    }

    /// The offers that are not known to fail, best first; or why there is none.
    pub(super) fn offers(&self, need: &Need, load: &Load) -> Result<Vec<Offer>, Cause> {
        let usual = self.offers_among(&need.types, need, load);
        // A policy may deny a whole family, and a shortage passes. So only a refusal is worth a much larger type.
        let is_refused = |candidate: &InstanceType| {
            let refused = |market, subnet| Shortage::refused(&need.template, &candidate.name, market, Some(subnet));
            let mut all =
                need.markets.iter().flat_map(|&market| need.subnets.iter().map(move |it| refused(market, it)));
            all.any(|shortage| self.shortages.get(&shortage).is_some())
        };
        match usual {
            Err(cause) if !need.other_families.is_empty() && need.types.iter().all(is_refused) => {
                self.offers_among(&need.other_families, need, load).or(Err(cause))
            }
            usual => usual,
        }
    }

    fn offers_among(&self, types: &[InstanceType], need: &Need, load: &Load) -> Result<Vec<Offer>, Cause> {
        let mut subnets: Vec<_> = need.subnets.iter().collect();
        subnets.sort_by_key(|subnet| load.get(*subnet).copied().unwrap_or(0));
        let (mut offers, mut cause) = (Vec::new(), None);
        for &market in need.markets {
            let mut first_cause = None;
            for candidate in types {
                let refusal =
                    |subnet| self.shortages.get(&Shortage::refused(&need.template, &candidate.name, market, subnet));
                if let Some(refusal) = refusal(None) {
                    first_cause = Some(refusal);
                    break;
                }
                for &subnet in &subnets {
                    let offer = Offer { instance_type: candidate.name.clone(), market, subnet: subnet.clone() };
                    let mendable = self.shortages.get(&Shortage::Subnet(subnet.clone())).or(refusal(Some(subnet)));
                    match (mendable, self.shortage(&offer)) {
                        // The operator can mend a subnet or a refusal, so that is the cause to tell.
                        (Some(mendable), _) => first_cause = Some(mendable),
                        (None, Some(sold_out)) => first_cause = first_cause.or(Some(sold_out)),
                        (None, None) => offers.push(offer),
                    }
                }
            }
            cause = first_cause.or(cause);
        }
        match cause {
            Some(cause) if offers.is_empty() => Err(cause.clone()),
            _ => Ok(offers),
        }
    }

    fn suits(&self, known: &KnownHost, wanted: &DedicatedHosts, offer: &Offer) -> bool {
        let matches = || wanted.match_tags.iter().all(|(key, value)| known.host.tags.get(key) == Some(value));
        known.host.zone == zone_of(self.zones, &offer.subnet)
            && known.host.is_for(&offer.instance_type)
            && (known.class.is_some() || matches())
    }

    fn is_usable(&self, known: &KnownHost) -> bool {
        known.host.state == HostState::Available && self.shortages.get(&Shortage::Host(known.host.id.clone())).is_none()
    }

    fn occupy(&mut self, launch: &Launch) {
        *self.load.entry(launch.offer.subnet.clone()).or_default() += launch.count;
        if let Some(known) = self.hosts.iter_mut().find(|known| Some(&known.host.id) == launch.host.as_ref()) {
            known.host.occupy(&launch.offer.instance_type, launch.count);
        }
    }
}

impl Planner<'_> {
    /// Enters the calls that are under way.
    pub fn count_launches(&mut self) {
        for launch in self.world.launches.clone() {
            self.world.occupy(launch);
        }
        // A new host may still be pending, or refuse a launch as EC2 does not know it everywhere yet.
        let new = self.world.hosts.iter().filter(|known| known.is_new && !known.host.is_occupied);
        let new = new.filter(|known| known.host.state != HostState::Impaired && !self.world.is_usable(known));
        let allocating = self.world.allocations.iter().map(|allocation| &allocation.template.marks.class);
        for class in new.filter_map(|known| known.class.as_ref()).chain(allocating) {
            *self.coming_hosts.entry(class.clone()).or_default() += 1;
        }
    }

    /// How many of `count` are worth launching after recent failures, and why not the others.
    pub fn launchable(&self, need: &Need, count: u32) -> (u32, Option<Cause>) {
        if let Err(cause) = self.world.offers(need, &self.world.load) {
            return (0, Some(cause));
        }
        let shape = need.template.shape();
        if self.world.shortages.pauses(shape) {
            return (0, None);
        }
        let Some(failure) = self.world.shortages.boot_failure(shape) else { return (count, None) };
        // One instance at a time tries a shape that has failed to boot.
        let allowed = u32::from(failure.allows_try(self.world.now) && !self.booting.contains_key(shape)).min(count);
        (allowed, (allowed < count).then(|| failure.cause.clone()))
    }

    /// Launches `count` instances, for pods or for a pool with this load. Returns how many are on their way, and why
    /// not the others.
    pub fn place(&mut self, need: &Need, count: u32, mut pool: Option<Load>) -> (u32, Option<Cause>) {
        self.change_room(need.class(), |room| {
            room.now -= i64::from(count);
            room.soon -= i64::from(count);
        });
        let for_pods = pool.is_none();
        let mut left = count;
        while left > 0 {
            let offers = self.world.offers(need, pool.as_ref().unwrap_or(&self.world.load)).unwrap_or_default();
            let Some(mut launch) = self.choose(need, &offers, left) else {
                let cause = need.template.hosts.as_ref().map(|wanted| self.get_hosts(need, wanted, &offers, left));
                return (count - left, cause);
            };
            launch.for_pods = for_pods;
            if let Some(load) = &mut pool {
                let open = offers.iter().filter(|offer| offer.instance_type == launch.offer.instance_type);
                let open: Vec<_> = open.filter(|offer| offer.market == launch.offer.market).collect();
                let members: u32 = open.iter().filter_map(|offer| load.get(&offer.subnet)).sum();
                let share = (members + left).div_ceil(open.len().max(1) as u32);
                let here = load.entry(launch.offer.subnet.clone()).or_default();
                launch.count = launch.count.min(share.saturating_sub(*here).max(1));
                *here += launch.count;
            }
            left -= launch.count;
            self.world.occupy(&launch);
            *self.booting.entry(need.template.shape().into()).or_default() += launch.count;
            // Pools leave one call, so that a lone pod need not wait for one.
            if self.world.calls > u32::from(!for_pods) {
                self.world.calls -= 1;
                self.plan.steps.push(Step::Launch(launch));
            } else {
                self.plan.wants_calls = true;
                if launch.host.is_none() {
                    break;
                }
            }
        }
        (count, None)
    }

    fn choose(&self, need: &Need, offers: &[Offer], count: u32) -> Option<Launch> {
        let launch = |offer: &Offer, host, room: u32| Launch {
            template: need.template.clone(),
            offer: offer.clone(),
            host,
            count: count.min(room).min(self.world.batch_size.max(1)),
            for_pods: true,
            trouble: None,
        };
        let Some(wanted) = &need.template.hosts else { return Some(launch(offers.first()?, None, count)) };
        offers.iter().find_map(|offer| {
            let hosts = self.world.hosts.iter().filter(|known| self.world.is_usable(known));
            hosts.filter(|known| self.world.suits(known, wanted, offer)).find_map(|known| {
                let room = known.host.room.get(&offer.instance_type).filter(|room| **room > 0)?;
                Some(launch(offer, Some(known.host.id.clone()), *room))
            })
        })
    }

    /// Allocates hosts for `count` instances as far as the class allows, and says what they wait for.
    fn get_hosts(&mut self, need: &Need, wanted: &DedicatedHosts, offers: &[Offer], count: u32) -> Cause {
        self.plan.wants_hosts = true;
        let class = need.class();
        if let Some(cause) = self.world.shortages.get(&Shortage::HostListing) {
            return cause.clone();
        }
        if !self.world.hosts_are_fresh {
            return Cause::new("WaitingForHost", "looking for a dedicated host");
        }
        let coming = self.coming_hosts.entry(class.into()).or_default();
        let counted_on = count.min(*coming);
        *coming -= counted_on;

        let planned = self.plan.steps.iter().filter_map(|step| match step {
            Step::Allocate(allocation) => Some(allocation),
            _ => None,
        });
        let allocating = planned.chain(self.world.allocations.iter().copied());
        let allocating = allocating.filter(|allocation| allocation.template.marks.class == class).count();
        let owned = self.world.hosts.iter().filter(|known| known.class.as_deref() == Some(class)).count();
        let mut more = (count - counted_on).min(wanted.max_allocated.saturating_sub((owned + allocating) as u32));
        // A host that is not for a Mac takes several instances, so see how far one gets.
        if need.types.iter().any(|candidate| candidate.os != provider_core::OperatingSystem::Darwin) {
            more = more.min(u32::from(allocating == 0 && counted_on == 0));
        }
        let mut refusal = None;
        let allocation = offers.iter().find_map(|offer| {
            let (instance_type, zone) = (offer.instance_type.clone(), self.world.zones.get(&offer.subnet)?.clone());
            let shortage = self.world.shortages.get(&Shortage::HostsSoldOut(instance_type.clone(), zone.clone()));
            refusal = refusal.or(shortage);
            shortage.is_none().then(|| Allocation { template: need.template.clone(), instance_type, zone })
        });
        let more = if allocation.is_some() { more } else { 0 };
        self.plan.steps.extend(allocation.into_iter().cycle().take(more as usize).map(Step::Allocate));

        let is_scrubbed = |known: &&KnownHost| {
            known.host.state == HostState::Pending && offers.iter().any(|offer| self.world.suits(known, wanted, offer))
        };
        if counted_on + more > 0 {
            Cause::new("WaitingForHost", "a dedicated host is being allocated")
        } else if let Some(known) = self.world.hosts.iter().find(is_scrubbed) {
            let id = &known.host.id;
            Cause::new("HostScrubbing", format!("EC2 is scrubbing dedicated host {id}, which can take up to 3 hours"))
        } else {
            refusal.cloned().unwrap_or_else(|| {
                let setting = format!("spec.dedicatedHosts.maxAllocated of InstanceClass {class}");
                Cause::new("NoFreeHost", format!("no dedicated host is free; allocate one, or raise {setting}"))
            })
        }
    }

    pub fn release_hosts(&mut self) {
        let world = &self.world;
        // A pod that waits for something else, such as room under a cap, will still want a host.
        let is_wanted = |known: &KnownHost| {
            let needs = world.demands.iter().map(|demand| &demand.need);
            needs.flat_map(|need| &need.types).any(|candidate| known.host.is_for(&candidate.name))
        };
        let idle = world.hosts.iter().filter(|known| known.may_release && !known.host.is_occupied);
        let idle = idle.filter(|known| known.host.state != HostState::Pending && !is_wanted(known));
        let idle = idle.filter(|known| world.shortages.get(&Shortage::Host(known.host.id.clone())).is_none());
        self.plan.steps.extend(idle.map(|known| Step::Release(known.host.id.clone())));
    }
}
