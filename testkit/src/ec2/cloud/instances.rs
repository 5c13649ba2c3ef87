//! The life of an instance after its launch.

use std::net::Ipv4Addr;
use std::time::Duration;

use super::limits::Room;
use super::{Cloud, Event, LISTED_AFTER_END, Placement};
use crate::ec2::InstanceState::{Pending, Running, ShuttingDown, Stopped, Stopping, Terminated};
use crate::ec2::wire::{ApiError, ApiResult};
use crate::ec2::{EventCode, Instance, InstanceState, Market, ScheduledEvent, StateReason, catalog};

const SPOT_NOTICE: Duration = Duration::from_mins(2);

pub(super) fn require_state(instance: &Instance, allowed: &[InstanceState], verb: &str) -> ApiResult {
    if allowed.contains(&instance.state) {
        return Ok(());
    }
    let message = format!("The instance '{}' is {} and cannot be {verb}.", instance.id, instance.state.name());
    Err(ApiError::new("IncorrectInstanceState", message))
}

impl Cloud {
    pub fn instance_at(&self, address: Ipv4Addr) -> Option<&Instance> {
        self.all.instances.get(self.instance_by_address.get(&address)?)
    }

    /// Starts all of the instances or none.
    pub fn start(&mut self, ids: &[&str]) -> ApiResult {
        let mut claimed = Vec::new();
        for &id in ids {
            match self.claim_room(id) {
                Ok(true) => claimed.push(id),
                Ok(false) => {}
                Err(error) => {
                    claimed.into_iter().for_each(|id| drop(self.vacate(id)));
                    return Err(error);
                }
            }
        }
        let launch_time = self.stamp();
        for id in claimed {
            self.get_mut::<Instance>(id)?.launch_time = launch_time;
            self.enter(id, Pending, None, self.settings.delays.boot);
        }
        Ok(())
    }

    /// Takes the capacity that a stopped instance needs to start. False if it is up already.
    fn claim_room(&mut self, id: &str) -> ApiResult<bool> {
        let instance: &Instance = self.get(id)?;
        require_state(instance, &[Pending, Running, Stopped], "started")?;
        if instance.state != Stopped {
            return Ok(false);
        }
        let placement = instance.host_id.clone().map_or(Placement::Shared, Placement::Host);
        let sized = catalog::find(&instance.instance_type)?;
        self.fit_placement(&mut Room::between(1, 1), &placement, sized, &instance.zone, instance.market)?;
        self.occupy(id);
        Ok(true)
    }

    /// Stops all of the instances or none.
    pub fn stop(&mut self, ids: &[&str]) -> ApiResult {
        for id in ids {
            let instance: &Instance = self.get(id)?;
            if instance.market == Market::Spot {
                let message = format!("You can't stop the Spot Instance '{id}': its request is a one-time request.");
                return Err(ApiError::new("UnsupportedOperation", message));
            }
            require_state(instance, &[Running, Stopping, Stopped], "stopped")?;
        }
        ids.iter().for_each(|id| self.begin_stop(id, StateReason::ApiCall));
        Ok(())
    }

    fn begin_stop(&mut self, id: &str, reason: StateReason) {
        if self.state(id) == Some(Running) {
            self.enter(id, Stopping, Some(reason), self.settings.delays.stop);
            self.power_off_machine(id);
        }
    }

    pub fn terminate(&mut self, id: &str, reason: StateReason) {
        if self.state(id).is_some_and(InstanceState::is_live) {
            self.doomed.remove(id);
            self.enter(id, ShuttingDown, Some(reason), self.settings.delays.terminate);
            self.terminate_machine(id, reason != StateReason::InternalError);
        }
    }

    pub fn kill(&mut self, id: &str) -> ApiResult {
        self.get::<Instance>(id)?;
        self.terminate(id, StateReason::InternalError);
        Ok(())
    }

    pub fn reboot(&mut self, id: &str) -> ApiResult {
        require_state(self.get(id)?, &[Running], "rebooted")?;
        self.reboot_machine(id);
        Ok(())
    }

    pub fn shut_down(&mut self, id: &str) -> ApiResult {
        let instance: &Instance = self.get(id)?;
        require_state(instance, &[Running], "shut down")?;
        if instance.terminate_on_shutdown || instance.market == Market::Spot {
            self.terminate(id, StateReason::InstanceShutdown);
        } else {
            self.begin_stop(id, StateReason::InstanceShutdown);
        }
        Ok(())
    }

    pub fn interrupt_spot(&mut self, id: &str) -> ApiResult {
        let time = self.stamp() + SPOT_NOTICE;
        let instance = self.spot_instance(id)?;
        if instance.interruption_time.is_none() {
            instance.interruption_time = Some(time);
            self.schedule(SPOT_NOTICE, Event::Interruption(id.to_owned()));
        }
        Ok(())
    }

    pub fn recommend_rebalance(&mut self, id: &str) -> ApiResult {
        let now = self.stamp();
        self.spot_instance(id)?.rebalance_time.get_or_insert(now);
        Ok(())
    }

    fn spot_instance(&mut self, id: &str) -> ApiResult<&mut Instance> {
        let instance: &mut Instance = self.get_mut(id)?;
        require_state(instance, &[Pending, Running], "interrupted")?;
        if instance.market != Market::Spot {
            return Err(ApiError::new("UnsupportedOperation", format!("'{id}' is not a Spot Instance.")));
        }
        Ok(instance)
    }

    pub fn schedule_event(&mut self, id: &str, code: EventCode, after: Duration) -> ApiResult {
        let not_before = self.stamp().saturating_add(after).unwrap_or(jiff::Timestamp::MAX);
        self.get_mut::<Instance>(id)?.scheduled_event = Some(ScheduledEvent { code, not_before });
        self.schedule(after, Event::Maintenance(id.to_owned()));
        Ok(())
    }

    pub(super) fn begin_maintenance(&mut self, id: &str) {
        let event = self.all.instances.get_mut(id).and_then(|instance| instance.scheduled_event.take());
        match event.map(|event| event.code) {
            Some(EventCode::InstanceRetirement) => self.terminate(id, StateReason::InternalError),
            Some(EventCode::SystemReboot) => drop(self.reboot(id)),
            None => {}
        }
    }

    pub(super) fn end_interrupted(&mut self, id: &str) {
        self.terminate(id, StateReason::SpotInterruption);
    }

    /// Moves an instance on from a state whose time is up.
    pub(super) fn settle_instance(&mut self, id: &str) {
        match self.state(id) {
            Some(Pending) if self.doomed.contains(id) => self.terminate(id, StateReason::InternalError),
            Some(Pending) => {
                self.set_state(id, Running);
                self.boot_machine(id);
            }
            Some(Stopping | ShuttingDown) if self.is_machine_busy(id) => {}
            Some(Stopping) => {
                self.set_state(id, Stopped);
                self.leave_hardware(id);
            }
            Some(ShuttingDown) => {
                self.set_state(id, Terminated);
                self.leave_hardware(id);
                self.release_parts(id);
                self.schedule(LISTED_AFTER_END, Event::Instance(id.to_owned()));
            }
            Some(Terminated) => drop(self.all.instances.remove(id)),
            Some(Running | Stopped) | None => {}
        }
    }

    fn state(&self, id: &str) -> Option<InstanceState> {
        self.all.instances.get(id).map(|instance| instance.state)
    }

    fn set_state(&mut self, id: &str, state: InstanceState) {
        if let Some(instance) = self.all.instances.get_mut(id) {
            instance.state = state;
        }
    }

    /// Puts an instance in a state that it will leave after `delay`.
    fn enter(&mut self, id: &str, state: InstanceState, reason: Option<StateReason>, delay: Duration) {
        let now = self.stamp();
        if let Some(instance) = self.all.instances.get_mut(id) {
            (instance.state, instance.state_reason, instance.transition_time) = (state, reason, reason.map(|_| now));
            self.schedule(delay, Event::Instance(id.to_owned()));
            self.bill_instance(id);
        }
    }

    /// Counts an instance against capacity and quota, or against its host.
    pub(super) fn occupy(&mut self, id: &str) {
        let Some(instance) = self.all.instances.get(id) else { return };
        self.usage.add(instance);
        if let Some(host) = instance.host_id.as_ref().and_then(|host_id| self.all.hosts.get_mut(host_id)) {
            host.instances.insert(id.to_owned());
        }
    }

    /// Undoes [`occupy`](Self::occupy), and gives the host that the instance left.
    fn vacate(&mut self, id: &str) -> Option<String> {
        let instance = self.all.instances.get(id)?;
        self.usage.remove(instance);
        let host = self.all.hosts.get_mut(instance.host_id.as_ref()?)?;
        host.instances.remove(id).then(|| host.id.clone())
    }

    fn leave_hardware(&mut self, id: &str) {
        if let Some(host_id) = self.vacate(id) {
            self.scrub(&host_id);
        }
    }

    fn release_parts(&mut self, id: &str) {
        let Some(instance) = self.all.instances.get_mut(id) else { return };
        self.instance_by_address.remove(&instance.private_ip);
        let interfaces = std::mem::take(&mut instance.interfaces);
        for volume_id in std::mem::take(&mut instance.volumes).values() {
            match self.all.volumes.get_mut(volume_id) {
                Some(volume) if !volume.spec.delete_on_termination => volume.instance_id = None,
                _ => {
                    let lost = self.all.volumes.remove(volume_id).filter(|volume| volume.standalone);
                    self.all.lost_volumes.extend(lost.map(|volume| volume.id));
                }
            }
        }
        for interface_id in interfaces.values() {
            if self.unlink(interface_id).is_some_and(|attachment| attachment.delete_on_termination) {
                self.remove_interface(interface_id);
            }
        }
    }
}
