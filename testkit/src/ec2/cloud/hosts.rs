//! Dedicated hosts.

use std::collections::BTreeSet;
use std::time::Duration;

use super::limits::Room;
use super::{Cloud, Event, LISTED_AFTER_END, Resource};
use crate::ec2::catalog::{self, InstanceType};
use crate::ec2::wire::{ApiError, ApiResult};
use crate::ec2::{Host, HostState, Tags, account, prices};

const MAC_MINIMUM_ALLOCATION: Duration = Duration::from_hours(24);

pub(crate) struct HostSpec {
    pub instance_type: &'static InstanceType,
    pub zone: String,
    pub auto_placement: bool,
    pub client_token: Option<String>,
    pub tags: Tags,
}

impl Host {
    pub(crate) fn free_slots(&self) -> u32 {
        if self.state == HostState::Available { self.slots - self.instances.len() as u32 } else { 0 }
    }

    fn is_mac(&self) -> bool {
        catalog::TYPES[&self.instance_type].family.is_mac()
    }

    fn require_available(&self) -> ApiResult {
        if self.state == HostState::Available {
            return Ok(());
        }
        Err(ApiError::new("InvalidHostState", format!("Dedicated host '{}' is not available.", self.id)))
    }

    fn slot_ids(&self) -> impl Iterator<Item = String> {
        std::iter::repeat_n(self.id.clone(), self.free_slots() as usize)
    }
}

impl Cloud {
    pub fn allocate_hosts(&mut self, spec: &HostSpec, quantity: u32) -> ApiResult<Vec<String>> {
        self.check_host(spec)?;
        self.fit_hosts(&mut Room::between(quantity, quantity), spec.instance_type, &spec.zone)?;
        let ids: Vec<String> = (0..quantity).map(|_| self.create_host(spec).id.clone()).collect();
        for id in &ids {
            self.hide(id);
            self.billing.start(id, prices::host(spec.instance_type), 0.0, self.now);
        }
        Ok(ids)
    }

    pub(super) fn check_host(&self, HostSpec { instance_type, zone, .. }: &HostSpec) -> ApiResult {
        if !account::ZONES.contains(&zone.as_str()) {
            return Err(ApiError::invalid_value("AvailabilityZone", zone));
        }
        if instance_type.family.host_vcpus == 0 || !self.is_offered(&instance_type.name, zone) {
            let message = format!("There are no Dedicated Hosts for {} in {zone}.", instance_type.name);
            return Err(ApiError::new("UnsupportedHostConfiguration", message));
        }
        Ok(())
    }

    pub(super) fn create_host(&mut self, spec: &HostSpec) -> &Host {
        let id = self.new_id(Host::PREFIX);
        let host = Host {
            id: id.clone(),
            state: HostState::Available,
            zone: spec.zone.clone(),
            instance_type: spec.instance_type.name.clone(),
            auto_placement: spec.auto_placement,
            client_token: spec.client_token.clone(),
            allocation_time: self.stamp(),
            release_time: None,
            slots: spec.instance_type.family.host_vcpus / spec.instance_type.vcpus,
            instances: BTreeSet::new(),
            tags: spec.tags.clone(),
        };
        self.all.hosts.entry(id).or_insert(host)
    }

    pub fn release_host(&mut self, id: &str) -> ApiResult {
        let now = self.stamp();
        let host: &Host = self.visible(id)?;
        if host.state == HostState::Released {
            return Err(Host::unknown(&[id]));
        }
        if !host.instances.is_empty() {
            let message = format!("Dedicated host '{id}' cannot be released as it is occupied.");
            return Err(ApiError::new("InvalidHost.Occupied", message));
        }
        let earliest = host.allocation_time + MAC_MINIMUM_ALLOCATION;
        if host.is_mac() && now < earliest {
            let message = format!("Dedicated host '{id}' cannot be released before {earliest}.");
            return Err(ApiError::new("HostMinAllocationPeriodUnexpired", message));
        }
        host.require_available()?;
        let host: &mut Host = self.get_mut(id)?;
        (host.state, host.release_time) = (HostState::Released, Some(now));
        self.billing.stop(id, self.now);
        self.schedule(LISTED_AFTER_END, Event::Host(id.to_owned()));
        Ok(())
    }

    pub(super) fn fit_on_host(
        &self,
        room: &mut Room,
        id: &str,
        sized: &InstanceType,
        zone: &str,
    ) -> ApiResult<Vec<String>> {
        let host: &Host = self.visible(id)?;
        host.require_available()?;
        if host.instance_type != sized.name || host.zone != zone {
            return Err(ApiError::invalid(format!("Host '{id}' runs {} in {}.", host.instance_type, host.zone)));
        }
        room.at_most(Some(host.free_slots()), || {
            ApiError::new("InsufficientCapacityOnHost", format!("Dedicated host '{id}' has insufficient capacity."))
        })?;
        Ok(host.slot_ids().collect())
    }

    pub(super) fn fit_on_any_host(&self, room: &mut Room, sized: &InstanceType, zone: &str) -> ApiResult<Vec<String>> {
        let suits = |host: &&Host| host.auto_placement && host.instance_type == sized.name && host.zone == zone;
        let slots: Vec<String> = self.all.hosts.values().filter(suits).flat_map(Host::slot_ids).collect();
        room.at_most(Some(slots.len() as u32), || {
            ApiError::new("InsufficientHostCapacity", "No Dedicated Host with auto-placement on has room.")
        })?;
        Ok(slots)
    }

    /// Takes a Mac host out of service after its instance has left.
    pub(super) fn scrub(&mut self, id: &str) {
        if let Some(host) = self.all.hosts.get_mut(id).filter(|host| host.is_mac()) {
            host.state = HostState::Pending;
            self.schedule(self.settings.delays.host_scrub, Event::Host(id.to_owned()));
        }
    }

    pub(super) fn settle_host(&mut self, id: &str) {
        match self.all.hosts.get_mut(id) {
            Some(host) if host.state == HostState::Released => drop(self.all.hosts.remove(id)),
            Some(host) => host.state = HostState::Available,
            None => {}
        }
    }
}
