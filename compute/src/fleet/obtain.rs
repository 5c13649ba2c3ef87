//! One pod's wait for an instance.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::{Cause, PodEvent, recorded_placement};
use provider_core::{Instance, InstanceId, PodUid, Progress, error_chain};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::classes::{class_of, node_of};
use super::machines::{Hold, Machine, Role};
use super::metrics::Source;
use super::queue::{Turn, Waiter};
use super::status::PendingPod;
use super::{Shared, patience, tending};
use crate::agent::AgentError;
use crate::class::Need;

pub(super) const PROVISIONING: &str = "Provisioning";
const CLAIM_TRIES: u32 = 2;
const CLAIM_TIME_LIMIT: Duration = Duration::from_secs(10);

/// Dropping it gives up the pod's place, and ends an instance that was assigned but not handed over.
pub(super) struct Obtaining<'a> {
    shared: &'a Shared,
    pod: &'a Pod,
    uid: PodUid,
    progress: Progress,
    ticket: u64,
    since: Instant,
    turn: watch::Sender<Turn>,
    /// An earlier claim that is being picked up.
    resumed: Option<InstanceId>,
}

impl<'a> Obtaining<'a> {
    pub fn new(shared: &'a Shared, pod: &'a Pod, uid: PodUid, progress: Progress) -> Self {
        let pending = PendingPod {
            namespace: pod.metadata.namespace.clone().unwrap_or_default(),
            name: pod.metadata.name.clone().unwrap_or_default(),
            node: node_of(pod).into(),
            class: class_of(pod, &shared.settings).chars().take(253).collect(),
            since: shared.clock.now(),
            reason: PROVISIONING.into(),
            message: String::new(),
        };
        let ticket = shared.update(|state| {
            let ticket = state.next_serial();
            state.pending.insert(ticket, pending);
            ticket
        });
        let turn = watch::Sender::new(Turn::Queued);
        Self { shared, pod, uid, progress, ticket, since: Instant::now(), turn, resumed: None }
    }

    pub async fn run(mut self) -> Instance {
        let mut revisions = self.shared.revision.subscribe();
        let mut backoff = patience();
        loop {
            self.give_up();
            revisions.mark_unchanged();
            let need = self.shared.resolve(self.pod).map(Arc::new);
            if let Some(id) = self.resume(need.as_deref().ok()) {
                match self.hand_over(&id).await {
                    Some(instance) => return instance,
                    None => continue,
                }
            }
            let need = match need {
                Ok(need) => need,
                Err(cause) => {
                    self.shared.update(|state| state.is_settled.then(|| state.restart.has_asked(&self.uid)));
                    self.tell(cause);
                    let _ = revisions.changed().await;
                    continue;
                }
            };
            // A pod whose groups are unknown could not use an instance. The answer that counts comes at the hand-over.
            if let Err(cause) = self.shared.policy_groups(&tending::details(self.pod)).await {
                self.tell(Some(cause));
                let _ = timeout(backoff.step(), revisions.changed()).await;
                continue;
            }
            let Some((id, source)) = self.queue(&need, &mut revisions).await else { continue };
            let assigned_at = Instant::now();
            if self.claim(&id, need.template.shape()).await
                && let Some(instance) = self.hand_over(&id).await
            {
                self.shared.metrics.started(source, assigned_at - self.since, assigned_at.elapsed());
                return instance;
            }
        }
    }

    /// An instance that the pod has claimed, other than one that it has lost.
    fn earlier_claim(&self, machine: &Machine) -> bool {
        machine.hold().is_some_and(|hold| hold.is_claimed)
            && machine.is_up()
            && machine.facts.ip.is_some()
            && recorded_placement(self.pod) != Some(machine.facts.id.as_str())
    }

    fn resume(&mut self, need: Option<&Need>) -> Option<InstanceId> {
        let mut state = self.shared.state.lock();
        // On an agent's word alone, a pod gets only the kind of instance that it would get anyway.
        let is_credible = |machine: &Machine| {
            machine.hold().is_some_and(|hold| hold.is_recorded || hold.is_attended)
                || machine.marks.pod.as_ref() == Some(&self.uid)
                || need.is_some_and(|need| need.template.shape() == machine.marks.shape)
        };
        let claims = state.machines.of_pod(&self.uid).filter(|it| self.earlier_claim(it) && is_credible(it));
        let id = claims.max_by_key(|machine| machine.hold().map(|hold| hold.is_recorded))?.facts.id.clone();
        let was_attended = state.machines.edit_hold(&id, |hold| std::mem::replace(&mut hold.is_attended, true))?;
        self.resumed = (!was_attended).then(|| id.clone());
        Some(id)
    }

    /// `None` if the pod has come to need something else.
    async fn queue(&self, need: &Arc<Need>, revisions: &mut watch::Receiver<()>) -> Option<(InstanceId, Source)> {
        let mut turns = self.turn.subscribe();
        let waiter = Waiter { pod: self.uid.clone(), since: self.since, turn: self.turn.clone() };
        self.shared.update(|state| {
            state.queue.join(need, self.ticket, waiter);
            state.restart.has_asked(&self.uid);
        });
        loop {
            tokio::select! {
                biased;
                _ = turns.changed() => {}
                _ = revisions.changed() => {
                    let is_same = self.shared.resolve(self.pod).is_ok_and(|now| now == **need);
                    let mut state = self.shared.state.lock();
                    let has_claim = state.machines.of_pod(&self.uid).any(|machine| self.earlier_claim(machine));
                    let stays = is_same && !has_claim && state.queue.contains(self.ticket);
                    if !stays && !matches!(*turns.borrow(), Turn::Assigned(..)) {
                        state.leave_queue(self.ticket);
                        return None;
                    }
                }
            }
            let turn = turns.borrow_and_update().clone();
            match turn {
                Turn::Queued => {}
                Turn::Served => self.tell(None),
                Turn::Blocked(cause) => self.tell(Some(cause)),
                Turn::Assigned(id, source) => return Some((id, source)),
            }
        }
    }

    async fn claim(&self, id: &InstanceId, shape: &str) -> bool {
        let address = self.shared.state.lock().machines.get(id).and_then(|it| it.agent_address(&self.shared.settings));
        let Some(agent) = address.map(|address| self.shared.agents.agent(id, address)) else { return false };
        let mut why = String::new();
        for _ in 0..CLAIM_TRIES {
            self.shared.claim_pacer.wait().await;
            let result = timeout(CLAIM_TIME_LIMIT, agent.claim(&self.uid)).await;
            match result.unwrap_or_else(|late| Err(AgentError::Unreachable(late.into()))) {
                Ok(()) => {
                    let mut state = self.shared.state.lock();
                    state.last_answer = Some(Instant::now());
                    state.shortages.claimed(shape);
                    return state.machines.edit_hold(id, |hold| hold.is_claimed = true).is_some();
                }
                // Its pod may be running, so the sweep decides.
                Err(AgentError::Taken) => {
                    self.turn.send_replace(Turn::Queued);
                    self.shared.update(|state| state.machines.set_role(id, Role::Held(Hold::claimed(None))));
                    self.shared.sweep_wanted.notify_one();
                    return false;
                }
                Err(error) => why = error_chain(&error),
            }
        }
        let message = format!("instance {id} did not accept the pod, and is replaced: {why}");
        self.progress.event(PodEvent::warning(Cause::new("ClaimFailed", message)));
        self.shared.update(|state| {
            // A member may have died while it waited, but one that fails straight after its boot is a bad shape.
            match state.machines.get(id).is_some_and(|machine| machine.known_since >= self.since) {
                true => {
                    state.boot_failed(id, &format!("did not accept the pod ({why})"));
                    state.shortages.failed_at_claim(shape);
                }
                false => state.machines.end(id, "it did not accept the pod"),
            }
        });
        false
    }

    /// `None` if the instance has ended meanwhile.
    async fn hand_over(&mut self, id: &InstanceId) -> Option<Instance> {
        let mut backoff = patience();
        loop {
            let mut revisions = self.shared.revision.subscribe();
            let Err(cause) = self.shared.apply_groups(id, self.pod).await else { break };
            self.tell(Some(cause));
            let _ = timeout(backoff.step(), revisions.changed()).await;
        }
        let (instance, facts) = self.shared.update(|state| {
            state.machines.edit_hold(id, |hold| hold.details = Some(tending::details(self.pod)))?;
            state.machines.tend(id);
            state.restart.has_asked(&self.uid);
            let machine = state.machines.get(id)?;
            Some((machine.for_pod()?, format!("{} {}", machine.facts.market, machine.facts.instance_type)))
        })?;
        self.turn.send_replace(Turn::Queued);
        self.resumed = None;
        self.progress
            .event(PodEvent::normal(Cause::new("InstanceClaimed", format!("claimed instance {id} ({facts})"))));
        Some(instance)
    }

    /// Says why the pod waits: for something that is wrong, or just for its instance.
    fn tell(&self, trouble: Option<Cause>) {
        let cause = trouble.unwrap_or_else(|| Cause::new(PROVISIONING, "waiting for an instance to start"));
        let is_news = self.shared.state.lock().pending.get_mut(&self.ticket).is_some_and(|pending| {
            let is_news = (&pending.reason, &pending.message) != (&cause.reason, &cause.message);
            (pending.reason, pending.message) = (cause.reason.clone(), cause.message.clone());
            is_news
        });
        if !is_news {
            return;
        }
        match cause.reason.as_str() {
            PROVISIONING => {}
            "WaitingForHost" | "HostScrubbing" => self.progress.event(PodEvent::normal(cause.clone())),
            _ => self.progress.event(PodEvent::warning(cause.clone())),
        }
        self.progress.waiting(cause);
    }

    fn give_up(&mut self) {
        self.shared.update(|state| {
            state.leave_queue(self.ticket);
            if let Turn::Assigned(id, _) = self.turn.send_replace(Turn::Queued) {
                state.machines.end(&id, "its pod no longer waits for it");
            }
            // An earlier process may have recorded it, so the sweep decides.
            if let Some(id) = self.resumed.take() {
                state.machines.edit_hold(&id, |hold| hold.is_attended = false);
                self.shared.sweep_wanted.notify_one();
            }
        });
    }
}

impl Drop for Obtaining<'_> {
    fn drop(&mut self) {
        self.give_up();
        self.shared.update(|state| state.pending.remove(&self.ticket));
    }
}

impl Machine {
    pub fn for_pod(&self) -> Option<Instance> {
        let mut instance = Instance::new(self.facts.id.clone(), self.facts.ip?);
        (instance.has_profile, instance.agent_port) = (self.marks.pod_has_profile, self.marks.agent_port);
        Some(instance)
    }
}
