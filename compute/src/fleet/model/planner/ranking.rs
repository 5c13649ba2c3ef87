//! Puts the offerings in order: by market, then by price, and for Spot by how safe they are.

use std::collections::BTreeMap;

use provider_core::SubnetId;
use provider_core::pod::Cause;

use super::types::Snapshot;
use crate::class::{MAX_TYPES, Requirements, USUAL_ROOT_GIB};
use crate::cost::Dollars;
use crate::ec2::{CapacityType, InstanceType};
use crate::fleet::model::offerings::{Offering, Unavailable, zone_of};

/// Spot launches spread over offerings that cost up to this much more than the cheapest, in percent.
pub const SPOT_SPREAD_PERCENT: u128 = 25;
/// Each takes a call of its own.
const MAX_SPOT_SPREAD: usize = 6;

/// Instances by subnet.
pub type Load = BTreeMap<SubnetId, u32>;

impl Snapshot<'_> {
    pub fn insufficient_capacity(&self, offering: &Offering) -> Option<&Cause> {
        self.unavailable.get(&Unavailable::insufficient_capacity(offering, zone_of(self.zones, &offering.subnet)))
    }

    pub fn was_interrupted(&self, offering: &Offering) -> bool {
        self.unavailable.get(&Unavailable::interrupted(offering, zone_of(self.zones, &offering.subnet))).is_some()
    }

    /// Of the instance alone.
    pub fn price(&self, offering: &Offering) -> Option<Dollars> {
        self.prices.instance(&offering.instance_type, offering.market, zone_of(self.zones, &offering.subnet))
    }

    pub fn price_with_disks(&self, requirements: &Requirements, offering: &Offering) -> Option<Dollars> {
        let (launch_spec, cache) = (&requirements.launch_spec, self.prices.cache_volume(requirements.cache_gib));
        let image_gib = self.image_sizes.get(&launch_spec.image).copied().unwrap_or(USUAL_ROOT_GIB);
        Some(self.price(offering)? + self.prices.disk(&launch_spec.disk(image_gib)) + cache)
    }

    /// The offerings that are not known to fail, best first; or why there is none.
    pub fn offerings(&self, requirements: &Requirements, load: &Load) -> Result<Vec<Offering>, Cause> {
        let usual = self.offerings_among(requirements.all_types().collect(), requirements, load);
        // A policy may deny a whole family, and capacity comes back. So only a refusal is worth a much larger type.
        let is_refused = |market, candidate: &InstanceType| {
            let refused =
                |subnet| Unavailable::refused(&requirements.launch_spec, &candidate.name, market, Some(subnet));
            requirements.subnets.iter().any(|subnet| self.unavailable.get(&refused(subnet)).is_some())
        };
        let are_refused = |market: &CapacityType| {
            let tried = self.cheapest(requirements.all_types().collect(), requirements, *market);
            tried.into_iter().all(|candidate| is_refused(*market, candidate))
        };
        match usual {
            Err(cause) if !requirements.other_families.is_empty() && requirements.markets.iter().any(are_refused) => {
                self.offerings_among(requirements.other_families.iter().collect(), requirements, load).or(Err(cause))
            }
            usual => usual,
        }
    }

    /// The first offerings, among which a launch is shared.
    pub fn spread<'a>(&self, offerings: &'a [Offering]) -> &'a [Offering] {
        let is_spot = |offering: &&Offering| offering.market == CapacityType::Spot;
        let most = self.dearest_for_spread(offerings);
        let count = offerings.iter().take_while(|it| is_spot(it) && self.is_for_spread(it, most)).count();
        &offerings[..count.clamp(1, MAX_SPOT_SPREAD).min(offerings.len())]
    }

    pub fn spot_count(&self, offering: &Offering) -> u32 {
        self.spot_load.get(offering).copied().unwrap_or(0)
    }

    fn dearest_for_spread(&self, offerings: &[Offering]) -> Option<Dollars> {
        let safe = offerings.iter().filter(|it| it.market == CapacityType::Spot && !self.was_interrupted(it));
        Some(safe.filter_map(|it| self.price(it)).min()?.scaled(100 + SPOT_SPREAD_PERCENT, 100))
    }

    fn is_for_spread(&self, offering: &Offering, most: Option<Dollars>) -> bool {
        !self.was_interrupted(offering) && self.price(offering).zip(most).is_some_and(|(price, most)| price <= most)
    }

    /// Types with no price keep their order, behind the others.
    fn cheapest<'a>(
        &self,
        mut types: Vec<&'a InstanceType>,
        requirements: &Requirements,
        market: CapacityType,
    ) -> Vec<&'a InstanceType> {
        types.sort_by_cached_key(|candidate| {
            let zones = requirements.subnets.iter().map(|subnet| zone_of(self.zones, subnet));
            let least = zones.filter_map(|zone| self.prices.instance(&candidate.name, market, zone)).min();
            (least.is_none(), least)
        });
        types.truncate(MAX_TYPES);
        types
    }

    fn offerings_among(
        &self,
        types: Vec<&InstanceType>,
        requirements: &Requirements,
        load: &Load,
    ) -> Result<Vec<Offering>, Cause> {
        let mut subnets: Vec<_> = requirements.subnets.iter().collect();
        subnets.sort_by_key(|subnet| (!requirements.is_preferred(subnet), load.get(*subnet).copied().unwrap_or(0)));
        let (mut all, mut cause) = (Vec::new(), None);
        for &market in requirements.markets {
            let (mut offerings, mut first_cause) = (Vec::new(), None);
            for candidate in self.cheapest(types.clone(), requirements, market) {
                let refusal = |subnet| {
                    self.unavailable.get(&Unavailable::refused(
                        &requirements.launch_spec,
                        &candidate.name,
                        market,
                        subnet,
                    ))
                };
                if let Some(refusal) = refusal(None) {
                    first_cause = Some(refusal);
                    break;
                }
                for &subnet in &subnets {
                    let offering = Offering { instance_type: candidate.name.clone(), market, subnet: subnet.clone() };
                    let misconfigured =
                        self.unavailable.get(&Unavailable::Subnet(subnet.clone())).or(refusal(Some(subnet)));
                    match (misconfigured, self.insufficient_capacity(&offering)) {
                        // The operator can fix a subnet or a refusal, so that is the cause to tell.
                        (Some(misconfigured), _) => first_cause = Some(misconfigured),
                        (None, Some(insufficient_capacity)) => {
                            first_cause = first_cause.or(Some(insufficient_capacity))
                        }
                        (None, None) => offerings.push(offering),
                    }
                }
            }
            if market == CapacityType::Spot {
                let most = self.dearest_for_spread(&offerings);
                offerings.sort_by_cached_key(|it| {
                    let (price, count) = (self.price(it), self.is_for_spread(it, most).then(|| self.spot_count(it)));
                    (self.was_interrupted(it), count.unwrap_or(u32::MAX), price.is_none(), price)
                });
            }
            all.append(&mut offerings);
            cause = first_cause.or(cause);
        }
        match cause {
            Some(cause) if all.is_empty() => Err(cause.clone()),
            _ => Ok(all),
        }
    }
}
