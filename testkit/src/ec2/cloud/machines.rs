//! The work that waits for a hypervisor.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Cloud, Event};
use crate::ec2::{Instance, InstanceState, Machine, StateReason, Volume, catalog};

#[derive(Clone)]
pub(crate) enum Step {
    Boot(Machine),
    Reboot(Machine),
    PowerOff,
    Terminate { orderly: bool },
    AttachVolume(Box<Volume>),
    DetachVolume(String),
}

#[derive(Default)]
pub(super) struct Machines {
    /// Instances that the hypervisor was told to boot and not yet to terminate.
    known: BTreeSet<String>,
    /// Each instance's steps. The first is under way unless the instance is in `ready`.
    steps: BTreeMap<String, VecDeque<Step>>,
    ready: VecDeque<String>,
}

impl Machines {
    fn push(&mut self, id: &str, step: Step) {
        if !self.known.contains(id) {
            return;
        }
        let steps = self.steps.entry(id.to_owned()).or_default();
        match (&step, steps.back()) {
            (_, None) => self.ready.push_back(id.to_owned()),
            // One reboot that has not begun is enough, which bounds the queue.
            (Step::Reboot(_), Some(Step::Reboot(_))) if steps.len() > 1 => return,
            _ => {}
        }
        steps.push_back(step);
    }
}

fn machine(instance: &Instance, first_boot: bool) -> Machine {
    Machine {
        instance_id: instance.id.clone(),
        private_ip: instance.private_ip,
        image_id: instance.image_id.clone(),
        instance_type: instance.instance_type.clone(),
        memory_mib: catalog::find(&instance.instance_type).map_or(0, |found| found.memory_mib),
        user_data: instance.user_data.clone(),
        first_boot,
    }
}

impl Cloud {
    pub fn connect_hypervisor(&mut self) {
        self.machines.get_or_insert_default();
    }

    pub fn disconnect_hypervisor(&mut self) {
        let unfinished = self.machines.take().unwrap_or_default().steps;
        unfinished.keys().for_each(|id| self.resume(id));
    }

    pub fn take_step(&mut self) -> Option<(String, Step)> {
        let machines = self.machines.as_mut()?;
        let id = machines.ready.pop_front()?;
        let step = machines.steps.get(&id)?.front()?.clone();
        Some((id, step))
    }

    pub fn finish_step(&mut self, id: &str, succeeded: bool) {
        match self.machines.as_ref().and_then(|machines| machines.steps.get(id)?.front()).cloned() {
            Some(Step::DetachVolume(volume)) => self.finish_detach(&volume, id, succeeded),
            _ if !succeeded => self.terminate(id, StateReason::InternalError),
            _ => {}
        }
        let Some(machines) = &mut self.machines else { return };
        let Some(steps) = machines.steps.get_mut(id) else { return };
        steps.pop_front();
        if steps.is_empty() {
            machines.steps.remove(id);
            self.resume(id);
        } else {
            machines.ready.push_back(id.to_owned());
        }
    }

    /// Ends a stop or a termination that waited only for the hypervisor.
    fn resume(&mut self, id: &str) {
        let state = self.all.instances.get(id).map(|instance| instance.state);
        let going_down = matches!(state, Some(InstanceState::Stopping | InstanceState::ShuttingDown));
        if going_down && !self.timers.is_set(&Event::Instance(id.to_owned())) {
            self.settle_instance(id);
        }
    }

    pub(super) fn is_machine_busy(&self, id: &str) -> bool {
        self.machines.as_ref().is_some_and(|machines| machines.steps.contains_key(id))
    }

    pub(super) fn boot_machine(&mut self, id: &str) {
        if let (Some(machines), Some(instance)) = (&mut self.machines, self.all.instances.get(id))
            && !instance.seeded
        {
            let first_boot = machines.known.insert(id.to_owned());
            machines.push(id, Step::Boot(machine(instance, first_boot)));
        }
        self.show_volumes(id);
    }

    fn show_volumes(&mut self, id: &str) {
        let volumes = self.all.instances.get(id).map(|instance| instance.volumes.clone()).unwrap_or_default();
        volumes.values().for_each(|volume| self.show_volume(volume));
    }

    /// Returns whether a hypervisor has the instance.
    pub(super) fn push_step(&mut self, id: &str, step: Step) -> bool {
        let machines = self.machines.as_mut().filter(|machines| machines.known.contains(id));
        machines.map(|machines| machines.push(id, step)).is_some()
    }

    pub(super) fn reboot_machine(&mut self, id: &str) {
        if let (Some(machines), Some(instance)) = (&mut self.machines, self.all.instances.get(id)) {
            machines.push(id, Step::Reboot(machine(instance, false)));
        }
        self.show_volumes(id);
    }

    pub(super) fn power_off_machine(&mut self, id: &str) {
        if let Some(machines) = &mut self.machines {
            machines.push(id, Step::PowerOff);
        }
    }

    pub(super) fn terminate_machine(&mut self, id: &str, orderly: bool) {
        if let Some(machines) = &mut self.machines {
            machines.push(id, Step::Terminate { orderly });
            machines.known.remove(id);
        }
    }
}
