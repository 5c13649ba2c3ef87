//! Which zone suits pods that start together.

use std::cmp::Reverse;

use provider_core::SubnetId;
use provider_core::pod::Cause;

use super::types::{Demand, Snapshot, Stage, Unclaimed};
use crate::class::Requirements;
use crate::fleet::model::offerings::{Unavailable, UnavailableOfferings, zone_of};

impl Unclaimed {
    /// Whether it is stopped, and EC2 has just lacked the capacity for its like.
    pub fn cannot_start(&self, unavailable: &UnavailableOfferings, zone: &str) -> bool {
        self.stage == Stage::Stopped
            && unavailable.get(&Unavailable::insufficient_capacity(&self.offering, zone)).is_some()
    }
}

impl Snapshot<'_> {
    /// Lower is better: reserved capacity and hosts, then instances that wait for them, the Node's zone, and the least load.
    pub fn rank_zone(&self, demands: &[Demand], zone: &str) -> impl Ord + use<> {
        let is_here = |subnet: &SubnetId| zone_of(self.zones, subnet) == zone;
        let all = || demands.iter().map(|demand| &demand.requirements);
        let here =
            self.unclaimed.iter().filter(|it| is_here(&it.offering.subnet) && !it.cannot_start(self.unavailable, zone));
        let waiting = here.filter(|it| all().any(|wanted| wanted.accepts(&it.spec_hash, &it.offering))).count();
        let reserved = all().flat_map(|it| &it.reservations).filter_map(|id| self.reservations.get(id)?.as_ref());
        let reserved: u32 = reserved.filter(|it| it.zone == zone).map(|it| it.available).sum();
        let hosted = all().map(|it| self.room_on_hosts(it, zone)).max().unwrap_or(0);
        let is_preferred = all().any(|it| it.preferred_subnets.iter().any(is_here));
        let load: u32 = self.load.iter().filter(|(subnet, _)| is_here(subnet)).map(|(_, count)| count).sum();
        (Reverse((reserved + hosted, waiting, is_preferred)), load)
    }

    /// Counts `count` such instances against their budget, or says why they cannot all be had.
    pub fn reserve(&mut self, requirements: &Requirements, count: u32) -> Result<(), Cause> {
        let offerings = self.offerings(requirements, &self.load)?;
        match offerings.iter().find(|offering| self.affordable(requirements, offering) >= count) {
            Some(offering) => self.spend(requirements, offering, count),
            None => {
                let mut cause = self.over_budget(requirements, &offerings);
                cause.iter_mut().for_each(|cause| cause.message = format!("for its whole group: {}", cause.message));
                return cause.map_or(Ok(()), Err);
            }
        }
        Ok(())
    }
}
