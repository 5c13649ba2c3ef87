//! Takes in what became of the calls that launch instances and that manage dedicated hosts.

use std::time::Duration;

use provider_core::HostId;
use provider_core::cloud::{CloudError, ErrorClass};
use provider_core::pod::Cause;
use tokio::time::Instant;

use super::effects::Effect;
use super::instances::{ManagedInstance, Role};
use super::offerings::{REFUSED_FOR, UNAVAILABLE_FOR, Unavailable};
use super::planner::{Launch, Stage, Unclaimed};
use super::state::{Model, UnconfirmedLaunch};
use crate::ec2::{Host, HostRequest, Instance, MAX_BATCH, action, explain};

/// Long enough for the hosts to be listed again.
const HOST_REFUSED_FOR: Duration = Duration::from_secs(30);

impl Model {
    pub fn launch_delayed(&mut self, token: &str, error: &CloudError) {
        self.launches.get_mut(token).map(|launch| launch.last_error.get_or_insert_with(|| explain(error)));
    }

    pub fn launched(&mut self, token: &str, instances: Vec<Instance>) {
        let Some(launch) = self.launches.remove(token) else { return };
        let (owner, now) = (&launch.launch_spec.owner, self.now);
        self.was_throttled = false;
        self.batch_size = (self.batch_size + self.batch_size.div_ceil(2)).min(MAX_BATCH as u32);
        self.hosts.occupy(&launch, instances.len() as u32, now);
        if let Some(Some(reservation)) = launch.reservation.as_ref().and_then(|it| self.reservations.get_mut(&it.id)) {
            reservation.available = reservation.available.saturating_sub(instances.len() as u32);
        }
        for instance in instances {
            let unclaimed = Unclaimed {
                id: instance.id.clone(),
                class: owner.class.clone(),
                spec_hash: owner.spec_hash.clone(),
                image: Some(launch.launch_spec.image.clone()),
                offering: launch.offering.clone(),
                stage: Stage::Booting,
                for_pods: launch.for_pods,
                is_adopted: false,
                images: Vec::new(),
                age: Duration::ZERO,
                seen_at: now,
                kept_until: now,
            };
            let managed = ManagedInstance::new(instance.clone(), owner.clone(), Role::Unclaimed(unclaimed), now);
            self.instances.add(ManagedInstance { launch_groups: Some(instance.groups.clone()), ..managed });
            self.meter(&instance.id, Some(self.disk_of(&launch.launch_spec)));
            // The reply to a repeated call may tell of instances that have ended since.
            self.observe(&instance.id, Some(&instance));
        }
    }

    pub fn launch_failed(&mut self, token: String, error: &CloudError, was_unanswered: bool) {
        let Some(Launch { launch_spec, offering, host, reservation, count, .. }) = self.launches.remove(&token) else {
            return;
        };
        // A lack of capacity shows that the token was unused; any other error may hide an earlier success.
        if was_unanswered && !matches!(error.class, ErrorClass::NoCapacity | ErrorClass::SubnetFull | ErrorClass::Quota)
        {
            self.unconfirmed
                .insert(token, UnconfirmedLaunch { class: launch_spec.owner.class.clone(), count, since: self.now });
            self.effects.push(Effect::CollectGarbage);
        }
        let subnet = Unavailable::Subnet(offering.subnet.clone());
        let refused = |subnet| Unavailable::refused(&launch_spec, &offering.instance_type, offering.market, subnet);
        let is_throttled = error.class == ErrorClass::Throttled && error.action == action::RUN_INSTANCES;
        // EC2 limits the instances of one call, and does not publish the limit. It may refuse a whole call that passes a quota.
        let is_too_large = count > 1 && (error.code == "ResourceCountExceeded" || error.class == ErrorClass::Quota);
        match (error.class, host) {
            // One error stands for too many calls and for too many instances. Smaller launches make the first worse, so they
            // follow only if a pause has not helped.
            _ if is_throttled && !self.was_throttled => (self.was_throttled, self.next_launch) = (true, self.now),
            _ if is_throttled || is_too_large => self.batch_size = (self.batch_size.min(count) / 2).max(1),
            _ if error.code == "IdempotentInstanceTerminated" => {}
            _ if let Some(reservation) = reservation => {
                self.mark_unavailable(Unavailable::Reservation(reservation.id), REFUSED_FOR, explain(error));
            }
            (class, Some(host)) if class == ErrorClass::NoCapacity || error.code.contains("Host") => {
                self.mark_unavailable(Unavailable::Host(host), HOST_REFUSED_FOR, explain(error));
            }
            // EC2 also says that of a request that will never work, and then only its message tells.
            (ErrorClass::NoCapacity, _) if error.code == "Unsupported" => {
                self.mark_insufficient_capacity(&offering, &format!("{}: {}", error.code, error.message));
            }
            (ErrorClass::NoCapacity, _) => self.mark_insufficient_capacity(&offering, &error.code),
            (ErrorClass::SubnetFull, _) => {
                let message = format!("subnet {} has no free address", offering.subnet);
                self.mark_unavailable(subnet, UNAVAILABLE_FOR, Cause::new("SubnetFull", message));
            }
            _ if error.code.starts_with("InvalidSubnet") => {
                self.mark_unavailable(subnet, UNAVAILABLE_FOR, explain(error))
            }
            // A policy can deny one type or one subnet, and an image can be unfit for one family.
            _ if error.action == action::RUN_INSTANCES
                && (error.class == ErrorClass::Invalid || error.code == "UnauthorizedOperation") =>
            {
                self.mark_unavailable(refused(Some(&offering.subnet)), REFUSED_FOR, explain(error));
                self.unavailable.pause(launch_spec.spec_hash(), self.now);
                self.next_launch = self.now;
            }
            _ => self.mark_unavailable(refused(None), REFUSED_FOR, explain(error)),
        }
    }

    pub fn hosts_listed(&mut self, result: Result<Vec<Host>, CloudError>, began: Instant) {
        self.hosts.end_listing(result.as_ref().is_err_and(|error| error.class == ErrorClass::Denied));
        match result {
            Ok(listed) => {
                self.unavailable.remove(&Unavailable::HostListing);
                self.hosts.replace(listed, &self.settings, began, self.now);
                self.meter_hosts();
                self.end_unlisted_hosts();
            }
            Err(error) => self.mark_unavailable(Unavailable::HostListing, REFUSED_FOR, explain(&error)),
        }
    }

    pub fn host_allocated(&mut self, request: HostRequest, result: Result<HostId, CloudError>) {
        let HostRequest { client_token, instance_type, zone, tags } = request;
        let class = self.hosts.allocations.remove(&client_token).map(|allocation| allocation.owner().class);
        match result {
            Ok(id) => {
                let host = Host { allocated_at: Some(self.wall_time), tags, ..Host::new(id, &instance_type, &zone) };
                self.hosts.add(host, class, self.now);
                self.meter_hosts();
            }
            Err(error) => {
                self.mark_unavailable(
                    Unavailable::InsufficientHostCapacity(instance_type, zone),
                    UNAVAILABLE_FOR,
                    explain(&error),
                );
            }
        }
    }

    pub fn host_released(&mut self, id: &HostId) {
        self.hosts.mark_released(id, self.now);
        self.meter_hosts();
    }
}
