//! Our instances, and what each is for. Every change goes through here, which keeps the counts right.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::cloud::CloudError;
use provider_core::{InstanceId, PodUid, SecurityGroupId, SubnetId};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::FleetSettings;
use super::cloud::VISIBLE_WITHIN;
use super::plan::{Spare, Stage};
use super::tags::Marks;
use crate::ec2::{Instance, InstanceState};

/// For this long after a start or a stop, EC2 may still report the state before it.
const STALE_FOR: Duration = Duration::from_mins(1);
const MAX_TOMBSTONES: usize = 20_000;

pub(super) struct Machine {
    /// As EC2 last said, with the tags and groups that we have set since.
    pub facts: Instance,
    pub marks: Marks,
    /// The groups that EC2 gave it, if this process launched it.
    pub launch_groups: Option<Vec<SecurityGroupId>>,
    /// A change of its groups has not been answered.
    pub are_groups_in_doubt: bool,
    /// When we last changed its tags or groups.
    pub changed_at: Option<Instant>,
    pub role: Role,
    /// When we launched or found it.
    pub known_since: Instant,
    /// When we last started or stopped it.
    pub switched_at: Option<Instant>,
    /// When its agent first answered after that.
    pub ready_since: Option<Instant>,
    /// Ends the task that serves its present role.
    task: Option<DropGuard>,
}

pub(super) enum Role {
    Spare(Spare),
    Held(Hold),
    /// Its receivers get each failure to terminate, and are closed on success.
    Ending(watch::Sender<Option<CloudError>>),
}

/// A pod's hold on an instance.
#[derive(Default)]
pub(super) struct Hold {
    /// Unknown if the agent only said that it is taken.
    pub pod: Option<PodUid>,
    /// The agent has accepted the pod.
    pub is_claimed: bool,
    /// The pod's status was seen to name the instance.
    pub is_recorded: bool,
    /// A caller in this process has the instance, and will release it.
    pub is_attended: bool,
    /// As much of the pod as its tags and groups depend on.
    pub details: Option<Arc<Pod>>,
    /// Tags or groups may be out of date.
    pub needs_tending: bool,
    /// Cuts short the pause after a failure to update them.
    pub tending_wanted: Arc<Notify>,
    pub ownerless_since: Option<Instant>,
}

impl Hold {
    pub fn claimed(pod: Option<PodUid>) -> Self {
        Self { pod, is_claimed: true, ..Self::default() }
    }
}

impl Machine {
    pub fn new(facts: Instance, marks: Marks, role: Role) -> Self {
        Self {
            facts,
            marks,
            launch_groups: None,
            are_groups_in_doubt: false,
            changed_at: None,
            role,
            known_since: Instant::now(),
            switched_at: None,
            ready_since: None,
            task: None,
        }
    }

    /// Where its agent listens. One whose port is not recorded is taken to have the port of the settings.
    pub fn agent_address(&self, settings: &FleetSettings) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.facts.ip?, self.marks.agent_port.unwrap_or(settings.agent.port)))
    }

    pub fn spare(&self) -> Option<&Spare> {
        if let Role::Spare(spare) = &self.role { Some(spare) } else { None }
    }

    pub fn hold(&self) -> Option<&Hold> {
        if let Role::Held(hold) = &self.role { Some(hold) } else { None }
    }

    pub fn is_ending(&self) -> bool {
        matches!(self.role, Role::Ending(_))
    }

    /// Whether EC2 may not know of it yet.
    pub fn is_new(&self) -> bool {
        self.known_since.elapsed() < VISIBLE_WITHIN
    }

    pub fn was_just_switched(&self) -> bool {
        self.switched_at.is_some_and(|time| time.elapsed() < STALE_FOR)
    }

    pub fn is_up(&self) -> bool {
        matches!(self.facts.state, InstanceState::Pending | InstanceState::Running)
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub all: u32,
    pub held: u32,
    pub ending: u32,
}

#[derive(Default)]
pub(super) struct Machines {
    all: BTreeMap<InstanceId, Machine>,
    spares: BTreeSet<InstanceId>,
    by_pod: BTreeMap<PodUid, BTreeSet<InstanceId>>,
    by_class: BTreeMap<String, Counts>,
    by_subnet: BTreeMap<SubnetId, u32>,
    /// Why instances have ended. A stale listing must not bring them back.
    tombstones: BTreeMap<InstanceId, String>,
    burials: VecDeque<InstanceId>,
    /// Tasks to spawn.
    due: Vec<(InstanceId, CancellationToken)>,
}

impl Machines {
    pub fn get(&self, id: &InstanceId) -> Option<&Machine> {
        self.all.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Machine> {
        self.all.values()
    }

    pub fn spares(&self) -> impl Iterator<Item = &Spare> {
        self.spares.iter().filter_map(|id| self.all.get(id)?.spare())
    }

    pub fn of_pod(&self, pod: &PodUid) -> impl Iterator<Item = &Machine> {
        self.by_pod.get(pod).into_iter().flatten().filter_map(|id| self.all.get(id))
    }

    pub fn by_class(&self) -> &BTreeMap<String, Counts> {
        &self.by_class
    }

    pub fn by_subnet(&self) -> &BTreeMap<SubnetId, u32> {
        &self.by_subnet
    }

    pub fn tombstone(&self, id: &InstanceId) -> Option<&str> {
        self.tombstones.get(id).map(String::as_str)
    }

    pub fn is_known(&self, id: &InstanceId) -> bool {
        self.all.contains_key(id) || self.tombstones.contains_key(id)
    }

    pub fn take_due(&mut self) -> Vec<(InstanceId, CancellationToken)> {
        std::mem::take(&mut self.due)
    }

    /// Adds an instance, unless it is known.
    pub fn add(&mut self, machine: Machine) {
        let id = machine.facts.id.clone();
        if !self.is_known(&id) {
            self.put(machine);
            self.restart_task(&id);
        }
    }

    /// Changes an instance, and leaves its task running.
    pub fn edit<T>(&mut self, id: &InstanceId, change: impl FnOnce(&mut Machine) -> T) -> Option<T> {
        let mut machine = self.take(id)?;
        let result = change(&mut machine);
        self.put(machine);
        Some(result)
    }

    pub fn edit_hold<T>(&mut self, id: &InstanceId, change: impl FnOnce(&mut Hold) -> T) -> Option<T> {
        self.edit(id, |machine| if let Role::Held(hold) = &mut machine.role { Some(change(hold)) } else { None })?
    }

    pub fn set_role(&mut self, id: &InstanceId, role: Role) {
        self.edit(id, |machine| machine.role = role);
        self.restart_task(id);
    }

    /// Moves an instance that no pod has to another stage.
    pub fn set_stage(&mut self, id: &InstanceId, stage: Stage, change: impl FnOnce(&mut Spare)) {
        if let Some(mut spare) = self.get(id).and_then(Machine::spare).cloned() {
            spare.stage = stage;
            change(&mut spare);
            self.set_role(id, Role::Spare(spare));
        }
    }

    /// Has an instance terminated, and keeps trying.
    pub fn end(&mut self, id: &InstanceId, why: &str) {
        if self.get(id).is_some_and(|machine| !machine.is_ending()) {
            tracing::info!(instance = %id, "terminating: {why}");
            self.set_role(id, Role::Ending(watch::Sender::new(None)));
        }
    }

    /// Has the tags and groups of a pod's instance brought up to date.
    pub fn tend(&mut self, id: &InstanceId) {
        let is_due = self.edit_hold(id, |hold| {
            hold.needs_tending = hold.details.is_some();
            hold.needs_tending
        });
        match self.get(id).filter(|_| is_due == Some(true)) {
            Some(Machine { task: Some(_), role: Role::Held(hold), .. }) => hold.tending_wanted.notify_one(),
            Some(_) => self.restart_task(id),
            None => {}
        }
    }

    pub fn end_task(&mut self, id: &InstanceId) {
        self.all.get_mut(id).map(|machine| machine.task.take());
    }

    /// Forgets an instance that will never run again.
    pub fn bury(&mut self, id: &InstanceId, why: String) -> Option<Machine> {
        if self.tombstones.insert(id.clone(), why).is_none() {
            self.burials.push_back(id.clone());
        }
        if self.burials.len() > MAX_TOMBSTONES {
            self.burials.pop_front().map(|oldest| self.tombstones.remove(&oldest));
        }
        self.take(id)
    }

    fn restart_task(&mut self, id: &InstanceId) {
        let Some(machine) = self.all.get_mut(id) else { return };
        let has_work = match &machine.role {
            Role::Spare(spare) => spare.stage != Stage::Stopped,
            Role::Held(hold) => hold.needs_tending,
            Role::Ending(_) => true,
        };
        let token = has_work.then(CancellationToken::new);
        machine.task = token.clone().map(CancellationToken::drop_guard);
        self.due.extend(token.map(|token| (id.clone(), token)));
    }

    fn put(&mut self, machine: Machine) {
        let id = machine.facts.id.clone();
        self.count(&machine, 1);
        if machine.spare().is_some() {
            self.spares.insert(id.clone());
        }
        if let Some(pod) = machine.hold().and_then(|hold| hold.pod.clone()) {
            self.by_pod.entry(pod).or_default().insert(id.clone());
        }
        self.all.insert(id, machine);
    }

    fn take(&mut self, id: &InstanceId) -> Option<Machine> {
        let machine = self.all.remove(id)?;
        self.count(&machine, -1);
        self.spares.remove(id);
        if let Some(pod) = machine.hold().and_then(|hold| hold.pod.as_ref())
            && let Some(ids) = self.by_pod.get_mut(pod)
            && ids.remove(id)
            && ids.is_empty()
        {
            self.by_pod.remove(pod);
        }
        Some(machine)
    }

    fn count(&mut self, machine: &Machine, change: i32) {
        let add = |count: &mut u32| {
            *count = count.saturating_add_signed(change);
            *count
        };
        let counts = self.by_class.entry(machine.marks.class.clone()).or_default();
        match machine.role {
            Role::Spare(_) => 0,
            Role::Held(_) => add(&mut counts.held),
            Role::Ending(_) => add(&mut counts.ending),
        };
        if add(&mut counts.all) == 0 {
            self.by_class.remove(&machine.marks.class);
        }
        if let Some(subnet) = &machine.facts.subnet
            && add(self.by_subnet.entry(subnet.clone()).or_default()) == 0
        {
            self.by_subnet.remove(subnet);
        }
    }
}
