//! Our instances, and what each is for. Every change goes through [`Instances`], which keeps the counts right.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use provider_core::{InstanceId, PodUid, SecurityGroupId, SubnetId};
use tokio::time::Instant;

use super::effects::Effect;
use super::offerings::Offering;
use super::planner::{Stage, Unclaimed};
use crate::class::GroupKey;
use crate::ec2::{CapacityType, Instance, InstanceState, VISIBLE_WITHIN};
use crate::settings::FleetSettings;
use crate::tags::OwnerTags;

const MAX_TOMBSTONES: usize = 20_000;

pub struct ManagedInstance {
    /// As EC2 last said, with the tags and groups that we have set since.
    pub observed: Instance,
    pub owner: OwnerTags,
    pub role: Role,
    /// The groups that EC2 gave it, if this process launched it.
    pub launch_groups: Option<Vec<SecurityGroupId>>,
    /// A change of its groups has not been answered.
    pub are_groups_unconfirmed: bool,
    /// When we last changed its tags or groups.
    pub changed_at: Option<Instant>,
    /// When we launched or found it.
    pub known_since: Instant,
    /// When we last started or stopped it.
    pub switched_at: Option<Instant>,
    /// When its agent first answered after that.
    pub ready_since: Option<Instant>,
    /// That of the pod which has it or had it, if the pod is known.
    pub namespace: Option<String>,
    pub is_interrupted: bool,
    /// That of its pod, until the pod has ended.
    pub group: Option<GroupKey>,
}

pub enum Role {
    Unclaimed(Unclaimed),
    Claimed(Claim),
    Terminating,
}

/// A pod's claim on an instance.
pub struct Claim {
    /// Unknown if the agent only said that it is taken.
    pub pod: Option<PodUid>,
    pub state: ClaimState,
    /// As much of the pod as its tags and groups depend on.
    pub details: Option<Arc<Pod>>,
    pub orphaned_since: Option<Instant>,
    /// Its pod has failed, and it is kept until then.
    pub kept_until: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaimState {
    /// The planner gave it to a waiting pod. Its agent has not been asked yet.
    Assigned,
    /// Its agent has accepted the pod, and a caller in this process will release it.
    Accepted,
    /// Only a tag or its agent says that a pod has it.
    Reported,
    /// A pod's status names it, but no caller in this process has asked for it.
    Recorded,
    /// A pod's status names it, and a caller in this process will release it.
    Adopted,
}

impl Claim {
    pub fn new(pod: Option<PodUid>, state: ClaimState) -> Self {
        Self { pod, state, details: None, orphaned_since: None, kept_until: None }
    }

    pub fn has_caller(&self) -> bool {
        !matches!(self.state, ClaimState::Reported | ClaimState::Recorded)
    }

    pub fn is_recorded(&self) -> bool {
        matches!(self.state, ClaimState::Recorded | ClaimState::Adopted)
    }
}

impl ManagedInstance {
    pub fn new(observed: Instance, owner: OwnerTags, role: Role, now: Instant) -> Self {
        let (launch_groups, changed_at, switched_at, ready_since) = (None, None, None, None);
        let (are_groups_unconfirmed, known_since) = (false, now);
        Self {
            observed,
            owner,
            role,
            launch_groups,
            are_groups_unconfirmed,
            changed_at,
            known_since,
            switched_at,
            ready_since,
            namespace: None,
            is_interrupted: false,
            group: None,
        }
    }

    /// Where its agent listens. One whose port is not recorded is taken to have the port of the settings.
    pub fn agent_address(&self, settings: &FleetSettings) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.observed.ip?, self.owner.agent_port.unwrap_or(settings.agent.port)))
    }

    pub fn unclaimed(&self) -> Option<&Unclaimed> {
        if let Role::Unclaimed(unclaimed) = &self.role { Some(unclaimed) } else { None }
    }

    pub fn claim(&self) -> Option<&Claim> {
        if let Role::Claimed(claim) = &self.role { Some(claim) } else { None }
    }

    pub fn pod(&self) -> Option<&Arc<Pod>> {
        self.claim()?.details.as_ref()
    }

    pub fn spot_offering(&self) -> Option<Offering> {
        let Instance { instance_type, market, subnet, .. } = &self.observed;
        let subnet = subnet.as_ref().filter(|_| *market == CapacityType::Spot)?.clone();
        Some(Offering { instance_type: instance_type.clone(), market: *market, subnet })
    }

    pub fn is_kept(&self) -> bool {
        self.claim().is_some_and(|claim| claim.kept_until.is_some())
    }

    pub fn is_terminating(&self) -> bool {
        matches!(self.role, Role::Terminating)
    }

    /// Whether EC2 may not know of it yet.
    pub fn is_new(&self, now: Instant) -> bool {
        now < self.known_since + VISIBLE_WITHIN
    }

    /// As its pod gets it, if it is up and has an address.
    pub fn running(&self) -> Option<provider_core::Instance> {
        let is_up = matches!(self.observed.state, InstanceState::Pending | InstanceState::Running);
        self.for_pod().filter(|_| is_up)
    }

    pub fn for_pod(&self) -> Option<provider_core::Instance> {
        let mut instance = provider_core::Instance::new(self.observed.id.clone(), self.observed.ip?);
        (instance.has_profile, instance.agent_port) = (self.owner.pod_has_profile, self.owner.agent_port);
        instance.is_claimed = true;
        Some(instance)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub all: u32,
    pub claimed: u32,
    pub terminating: u32,
}

#[derive(Default)]
pub struct Instances {
    all: BTreeMap<InstanceId, ManagedInstance>,
    unclaimed: BTreeSet<InstanceId>,
    kept: BTreeSet<InstanceId>,
    by_pod: BTreeMap<PodUid, BTreeSet<InstanceId>>,
    by_class: BTreeMap<String, Counts>,
    by_subnet: BTreeMap<SubnetId, u32>,
    by_spot_offering: BTreeMap<Offering, u32>,
    /// Since the ledger last looked.
    changed: BTreeSet<InstanceId>,
    /// Why instances have ended. A stale listing must not bring them back.
    tombstones: BTreeMap<InstanceId, String>,
    oldest_tombstones: VecDeque<InstanceId>,
    effects: Vec<Effect>,
}

impl Instances {
    pub fn get(&self, id: &InstanceId) -> Option<&ManagedInstance> {
        self.all.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &ManagedInstance> {
        self.all.values()
    }

    pub fn unclaimed(&self) -> impl Iterator<Item = &Unclaimed> {
        self.unclaimed.iter().filter_map(|id| self.all.get(id)?.unclaimed())
    }

    pub fn kept(&self) -> impl Iterator<Item = &ManagedInstance> {
        self.kept.iter().filter_map(|id| self.all.get(id))
    }

    pub fn of_pod(&self, pod: &PodUid) -> impl Iterator<Item = &ManagedInstance> {
        self.by_pod.get(pod).into_iter().flatten().filter_map(|id| self.all.get(id))
    }

    pub fn by_class(&self) -> &BTreeMap<String, Counts> {
        &self.by_class
    }

    pub fn by_subnet(&self) -> &BTreeMap<SubnetId, u32> {
        &self.by_subnet
    }

    pub fn by_spot_offering(&self) -> &BTreeMap<Offering, u32> {
        &self.by_spot_offering
    }

    pub fn take_changed(&mut self) -> BTreeSet<InstanceId> {
        std::mem::take(&mut self.changed)
    }

    pub fn mark_all_changed(&mut self) {
        self.changed.extend(self.all.keys().cloned());
    }

    pub fn tombstone(&self, id: &InstanceId) -> Option<&str> {
        self.tombstones.get(id).map(String::as_str)
    }

    pub fn is_known(&self, id: &InstanceId) -> bool {
        self.all.contains_key(id) || self.tombstones.contains_key(id)
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// Adds an instance, unless it is known.
    pub fn add(&mut self, instance: ManagedInstance) {
        if !self.is_known(&instance.observed.id) {
            self.effects.push(worker_for(&instance.observed.id, &instance.role));
            self.put(instance);
        }
    }

    /// Changes an instance, and leaves its worker running.
    pub fn edit<T>(&mut self, id: &InstanceId, change: impl FnOnce(&mut ManagedInstance) -> T) -> Option<T> {
        let mut instance = self.take(id)?;
        let result = change(&mut instance);
        self.put(instance);
        Some(result)
    }

    pub fn edit_claim<T>(&mut self, id: &InstanceId, change: impl FnOnce(&mut Claim) -> T) -> Option<T> {
        self.edit(
            id,
            |instance| if let Role::Claimed(claim) = &mut instance.role { Some(change(claim)) } else { None },
        )?
    }

    pub fn set_role(&mut self, id: &InstanceId, role: Role) {
        self.effects.extend(self.all.contains_key(id).then(|| worker_for(id, &role)));
        self.effects.extend(self.kept.contains(id).then_some(Effect::WakeKept));
        self.edit(id, |instance| instance.role = role);
    }

    /// Moves an instance that no pod has to another stage.
    pub fn set_stage(&mut self, id: &InstanceId, stage: Stage, change: impl FnOnce(&mut Unclaimed)) {
        if let Some(mut unclaimed) = self.get(id).and_then(ManagedInstance::unclaimed).cloned() {
            unclaimed.stage = stage;
            change(&mut unclaimed);
            self.set_role(id, Role::Unclaimed(unclaimed));
        }
    }

    /// Has the tags and groups of a pod's instance brought up to date.
    pub fn sync(&mut self, id: &InstanceId) {
        self.effects.extend(self.all.get(id).and_then(ManagedInstance::pod).map(|_| Effect::Sync(id.clone())));
    }

    pub fn sync_all(&mut self) {
        let of_pods = self.all.iter().filter(|(_, instance)| instance.pod().is_some());
        self.effects.extend(of_pods.map(|(id, _)| Effect::Sync(id.clone())));
    }

    /// Leaves a tombstone in place of an instance that will never run again.
    pub fn remove(&mut self, id: &InstanceId, why: String) -> Option<ManagedInstance> {
        if self.tombstones.insert(id.clone(), why).is_none() {
            self.oldest_tombstones.push_back(id.clone());
        }
        if self.oldest_tombstones.len() > MAX_TOMBSTONES {
            self.oldest_tombstones.pop_front().map(|oldest| self.tombstones.remove(&oldest));
        }
        self.effects.push(Effect::StopWorker(id.clone()));
        self.effects.extend(self.kept.contains(id).then_some(Effect::WakeKept));
        self.changed.insert(id.clone());
        self.take(id)
    }

    fn put(&mut self, instance: ManagedInstance) {
        let id = instance.observed.id.clone();
        self.count(&instance, 1);
        self.changed.insert(id.clone());
        self.kept.extend(instance.is_kept().then(|| id.clone()));
        if instance.unclaimed().is_some() {
            self.unclaimed.insert(id.clone());
        }
        if let Some(pod) = instance.claim().and_then(|claim| claim.pod.clone()) {
            self.by_pod.entry(pod).or_default().insert(id.clone());
        }
        self.all.insert(id, instance);
    }

    fn take(&mut self, id: &InstanceId) -> Option<ManagedInstance> {
        let instance = self.all.remove(id)?;
        self.count(&instance, -1);
        self.unclaimed.remove(id);
        self.kept.remove(id);
        if let Some(pod) = instance.claim().and_then(|claim| claim.pod.as_ref())
            && let Some(ids) = self.by_pod.get_mut(pod)
            && ids.remove(id)
            && ids.is_empty()
        {
            self.by_pod.remove(pod);
        }
        Some(instance)
    }

    fn count(&mut self, instance: &ManagedInstance, change: i32) {
        let add = |count: &mut u32| {
            *count = count.saturating_add_signed(change);
            *count
        };
        let counts = self.by_class.entry(instance.owner.class.clone()).or_default();
        match instance.role {
            Role::Unclaimed(_) => 0,
            Role::Claimed(_) => add(&mut counts.claimed),
            Role::Terminating => add(&mut counts.terminating),
        };
        if add(&mut counts.all) == 0 {
            self.by_class.remove(&instance.owner.class);
        }
        if let Some(offering) = instance.spot_offering()
            && add(self.by_spot_offering.entry(offering.clone()).or_default()) == 0
        {
            self.by_spot_offering.remove(&offering);
        }
        if let Some(subnet) = &instance.observed.subnet
            && add(self.by_subnet.entry(subnet.clone()).or_default()) == 0
        {
            self.by_subnet.remove(subnet);
        }
    }
}

fn worker_for(id: &InstanceId, role: &Role) -> Effect {
    match role {
        Role::Unclaimed(Unclaimed { stage: Stage::Stopped, .. }) | Role::Claimed(_) => Effect::StopWorker(id.clone()),
        Role::Unclaimed(_) | Role::Terminating => Effect::StartWorker(id.clone()),
    }
}
