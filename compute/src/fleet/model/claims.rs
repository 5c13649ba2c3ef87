//! The steps of a pod that waits for an instance.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::{Cause, PROVISIONING, node_name, recorded_placement};
use provider_core::{Allocatable, Instance, InstanceId, PodUid, node_group};

use super::catalog::InstanceTypes;
use super::drift::pod_details;
use super::effects::Effect;
use super::instances::{Claim, ClaimState, ManagedInstance, Role};
use super::pending::{WaitStatus, Waiter};
use super::planner::Ticket;
use super::state::Model;
use super::termination::Trigger;
use crate::class::{GroupKey, Requirements, ResolvedClass};
use crate::ec2::StateReason;
use crate::fleet::status::PendingPod;

impl Model {
    pub fn add_pending(&mut self, pod: &Pod, uid: &PodUid) -> Ticket {
        let shown = PendingPod {
            namespace: pod.metadata.namespace.clone().unwrap_or_default(),
            name: pod.metadata.name.clone().unwrap_or_default(),
            node: node_name(pod).into(),
            class: self.catalog.class_of(pod).chars().take(253).collect(),
            since: self.wall_time,
            reason: PROVISIONING.into(),
            message: String::new(),
        };
        let priority = pod.spec.as_ref().and_then(|spec| spec.priority).unwrap_or(0);
        let created = pod.metadata.creation_timestamp.as_ref().map_or(self.wall_time, |time| time.0);
        let (pod, since, status) = (uid.clone(), self.now, WaitStatus::Queued);
        self.pending.add(Waiter { pod, priority, since, status, place: None, shown_place: None, shown }, created)
    }

    pub fn remove_pending(&mut self, ticket: Ticket) {
        self.withdraw(ticket);
        self.pending.all.remove(&ticket);
    }

    /// A pod's class on its node. The error is why there is none, or nothing while the fleet is starting.
    pub fn class_for(&self, pod: &Pod) -> Result<(Arc<ResolvedClass>, InstanceTypes), Option<Cause>> {
        let Some(types) = self.catalog.types.clone().filter(|_| self.is_synced) else {
            let errors = [&self.listing_error, &self.catalog.type_error, &self.catalog.class_error];
            return Err(errors.into_iter().find_map(Clone::clone));
        };
        if !self.catalog.knows_class_of(pod) {
            return Err(self.catalog.namespace_error.clone());
        }
        let resolved = self.catalog.resolved(self.catalog.class_of(pod), node_group(node_name(pod)));
        Ok((resolved.map_err(|cause| Some(cause).filter(|it| it.reason != PROVISIONING))?.clone(), types))
    }

    /// The pod can have no instance for now, so none from before a restart is kept for it.
    pub fn pod_refused(&mut self, uid: &PodUid) {
        if self.is_synced {
            self.restart.has_asked(uid);
        }
    }

    /// The instances that have accepted the pod, other than one that it has lost.
    fn earlier_claims(&self, pod: &Pod, uid: &PodUid) -> impl Iterator<Item = (&ManagedInstance, &Claim)> {
        let lost = recorded_placement(pod);
        let usable = self
            .instances
            .of_pod(uid)
            .filter(move |it| it.running().is_some() && lost != Some(it.observed.id.as_str()));
        usable.filter_map(|it| Some((it, it.claim().filter(|claim| claim.state != ClaimState::Assigned)?)))
    }

    pub fn resume(&mut self, ticket: Ticket, pod: &Pod, requirements: Option<&Requirements>) -> Option<InstanceId> {
        let uid = &self.pending.all.get(&ticket)?.pod;
        // On an agent's word alone, a pod gets only the kind of instance that it would get anyway.
        let credible = self.earlier_claims(pod, uid).filter(|(instance, claim)| {
            claim.state != ClaimState::Reported
                || instance.owner.pod.as_ref() == Some(uid)
                || requirements.is_some_and(|it| it.launch_spec.spec_hash() == instance.owner.spec_hash)
        });
        let (instance, claim) = credible.max_by_key(|(_, claim)| claim.is_recorded())?;
        let id = instance.observed.id.clone();
        if !claim.has_caller() {
            let state = if claim.is_recorded() { ClaimState::Adopted } else { ClaimState::Accepted };
            self.instances.edit_claim(&id, |claim| claim.state = state);
            self.pending.set_status(ticket, WaitStatus::Resumed(id.clone()));
        }
        Some(id)
    }

    pub fn enqueue(&mut self, ticket: Ticket, uid: &PodUid, requirements: &Arc<Requirements>) {
        if let Some(waiter) = self.pending.all.get_mut(&ticket) {
            waiter.shown.class = requirements.class().to_owned();
        }
        self.pending.enqueue(ticket, requirements);
        self.restart.has_asked(uid);
    }

    pub fn wait_status(&self, ticket: Ticket) -> Option<WaitStatus> {
        Some(self.pending.all.get(&ticket)?.status.clone())
    }

    /// `None` if the pod has left the queue: it needs something else, or an earlier claim of its own has turned up.
    pub fn keep_place(&mut self, ticket: Ticket, pod: &Pod, has_same_requirements: bool) -> Option<()> {
        let waiter = self.pending.all.get(&ticket)?;
        let has_claim = self.earlier_claims(pod, &waiter.pod).next().is_some();
        let stays = has_same_requirements && !has_claim && self.pending.is_queued(ticket);
        if stays || matches!(waiter.status, WaitStatus::Assigned(..)) {
            return Some(());
        }
        self.pending.dequeue(ticket);
        None
    }

    /// What the pod's status should say now, if that is news, and whether more than its place has changed.
    pub fn show_wait(&mut self, ticket: Ticket, mut cause: Cause) -> Option<(Cause, bool)> {
        let Waiter { shown, place, shown_place, status, .. } = self.pending.all.get_mut(&ticket)?;
        let place = place.filter(|_| matches!(status, WaitStatus::Blocked(_)));
        let is_new_cause = (&shown.reason, &shown.message) != (&cause.reason, &cause.message);
        let has_moved = std::mem::replace(shown_place, place) != place;
        (shown.reason, shown.message) = (cause.reason.clone(), cause.message.clone());
        if let Some(place) = place {
            cause.message = format!("{}. It is {place} in the queue of its class", cause.message.trim_end_matches('.'));
        }
        (is_new_cause || has_moved).then_some((cause, is_new_cause))
    }

    /// Returns whether the instance is still there for the pod.
    pub fn claim_accepted(&mut self, id: &InstanceId, spec_hash: &str) -> bool {
        self.agent_answered();
        self.unavailable.claimed(spec_hash);
        let accept = |claim: &mut Claim| {
            if claim.state == ClaimState::Assigned {
                claim.state = ClaimState::Accepted;
            }
        };
        self.instances.edit_claim(id, accept).is_some()
    }

    /// The agent has another pod, which may be running. So garbage collection decides.
    pub fn claim_taken(&mut self, ticket: Ticket, id: &InstanceId) {
        self.pending.set_status(ticket, WaitStatus::Queued);
        self.instances.set_role(id, Role::Claimed(Claim::new(None, ClaimState::Reported)));
        self.effects.push(Effect::CollectGarbage);
    }

    pub fn claim_failed(&mut self, ticket: Ticket, id: &InstanceId, spec_hash: &str, why: &str) {
        let Some((uid, since)) = self.pending.all.get(&ticket).map(|it| (it.pod.clone(), it.since)) else { return };
        self.terminate(id, Trigger::Abandoned(&uid, "it did not accept the pod"));
        // A pool member may have died while it waited, but one that fails straight after its boot has a bad launch spec.
        if self.instances.get(id).is_some_and(|instance| instance.is_terminating() && instance.known_since >= since) {
            self.count_boot_failure(id, &format!("did not accept the pod ({why})"), StateReason::Other);
            self.unavailable.failed_at_claim(spec_hash);
        }
    }

    /// The instance and what it is, in words; `None` if it has ended meanwhile.
    pub fn hand_over(&mut self, ticket: Ticket, id: &InstanceId, pod: &Pod) -> Option<(Instance, String)> {
        self.instances.edit_claim(id, |claim| claim.details = Some(pod_details(pod)))?;
        self.instances.edit(id, |instance| instance.group = GroupKey::of(pod).ok().flatten());
        self.instances.sync(id);
        self.restart.has_asked(&self.pending.all.get(&ticket)?.pod);
        let managed = self.instances.get(id)?;
        let instance = managed.for_pod()?;
        self.pending.set_status(ticket, WaitStatus::Queued);
        Some((instance, format!("{} {}", managed.observed.market, managed.observed.instance_type)))
    }

    /// What the instance can give its pod. If the pod's class has gone, the default overhead is left for the system.
    pub fn allocatable(&self, pod: &Pod, id: &InstanceId) -> Option<Allocatable> {
        let name = &self.instances.get(id)?.observed.instance_type;
        let instance_type = self.catalog.types.as_ref()?.iter().find(|known| known.name == *name)?;
        let class = self.catalog.classes.get(self.catalog.class_of(pod)).and_then(|class| class.spec.as_ref().ok());
        let resolved = self.catalog.resolved(self.catalog.class_of(pod), node_group(node_name(pod)));
        let overhead = resolved.ok().map(|it| it.overhead()).or(class.map(|spec| spec.overhead));
        crate::class::allocatable(instance_type, overhead.unwrap_or_default())
    }

    /// Gives up the pod's place, and an instance that was not handed over.
    pub fn withdraw(&mut self, ticket: Ticket) -> Option<()> {
        self.pending.dequeue(ticket);
        let uid = self.pending.all.get(&ticket)?.pod.clone();
        match self.pending.set_status(ticket, WaitStatus::Queued)? {
            WaitStatus::Assigned(id, _) => {
                _ = self.terminate(&id, Trigger::Abandoned(&uid, "its pod no longer waits for it"))
            }
            // An earlier process may have recorded it, so garbage collection decides.
            WaitStatus::Resumed(id) => {
                let without_caller =
                    |claim: &Claim| if claim.is_recorded() { ClaimState::Recorded } else { ClaimState::Reported };
                self.instances.edit_claim(&id, |claim| claim.state = without_caller(claim));
                self.effects.push(Effect::CollectGarbage);
            }
            WaitStatus::Queued | WaitStatus::Provisioning | WaitStatus::Blocked(_) => {}
        }
        Some(())
    }
}
