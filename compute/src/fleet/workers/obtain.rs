//! One pod's wait for an instance.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::{Cause, PROVISIONING, PodEvent};
use provider_core::{Instance, InstanceId, PodUid, Progress, error_chain};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::context::{Context, RETRY};
use super::groups;
use crate::agent::AgentError;
use crate::class::Requirements;
use crate::fleet::metrics::Source;
use crate::fleet::model::{Ticket, WaitStatus, pod_details};

const CLAIM_TRIES: u32 = 2;
const CLAIM_TIME_LIMIT: Duration = Duration::from_secs(10);
const REFRESH_TIME_LIMIT: Duration = Duration::from_secs(5);

/// Dropping it gives up the pod's place, and terminates an instance that was assigned but not handed over.
pub struct WaitingPod<'a> {
    context: &'a Context,
    pod: &'a Pod,
    uid: PodUid,
    progress: Progress,
    ticket: Ticket,
}

impl<'a> WaitingPod<'a> {
    pub fn new(context: &'a Context, pod: &'a Pod, uid: PodUid, progress: Progress) -> Self {
        Self { ticket: context.controller.update(|model| model.add_pending(pod, &uid)), context, pod, uid, progress }
    }

    pub async fn obtain(self) -> Instance {
        let (controller, since) = (&self.context.controller, Instant::now());
        let (mut changes, mut backoff) = (controller.watch_all_pods(), RETRY);
        loop {
            controller.update(|model| model.withdraw(self.ticket));
            changes.mark_unchanged();
            let requirements = self.context.requirements(self.pod).map(Arc::new);
            if let Some(id) =
                controller.update(|model| model.resume(self.ticket, self.pod, requirements.as_deref().ok()))
            {
                // The process that claimed it may have sent its termination too, after this one had listed it.
                if matches!(controller.read(|model| model.wait_status(self.ticket)), Some(WaitStatus::Resumed(_))) {
                    let _ = timeout(REFRESH_TIME_LIMIT, self.context.refresh(&id)).await;
                }
                match self.hand_over(&id, requirements.as_deref().ok()).await {
                    Some(instance) => return instance,
                    None => continue,
                }
            }
            let requirements = match requirements {
                Ok(requirements) => requirements,
                Err(cause) => {
                    controller.update(|model| model.pod_refused(&self.uid));
                    self.report(cause.map(PodEvent::warning));
                    let _ = changes.changed().await;
                    continue;
                }
            };
            // A pod whose groups are unknown could not use an instance. The answer that counts comes at the hand-over.
            if let Err(cause) = groups::of_policies(self.context, &pod_details(self.pod)).await {
                self.report(Some(PodEvent::warning(cause)));
                let _ = timeout(backoff.step(), changes.changed()).await;
                continue;
            }
            let Some((id, source)) = self.queue(&requirements, &mut changes).await else { continue };
            let assigned_at = Instant::now();
            if self.claim(&id, requirements.launch_spec.spec_hash()).await
                && let Some(instance) = self.hand_over(&id, Some(&requirements)).await
            {
                controller.metrics.started(source, assigned_at - since, assigned_at.elapsed());
                return instance;
            }
        }
    }

    /// `None` if the pod has come to need something else. It has then left the queue.
    async fn queue(
        &self,
        requirements: &Arc<Requirements>,
        changes: &mut watch::Receiver<()>,
    ) -> Option<(InstanceId, Source)> {
        let (controller, ticket) = (&self.context.controller, self.ticket);
        let status_changed = controller.watch_pod(ticket);
        controller.update(|model| model.enqueue(ticket, &self.uid, requirements));
        loop {
            tokio::select! {
                biased;
                () = status_changed.notified() => {}
                _ = changes.changed() => {
                    let is_same = self.context.requirements(self.pod).is_ok_and(|now| now == **requirements);
                    controller.update(|model| model.keep_place(ticket, self.pod, is_same))?;
                }
            }
            match controller.read(|model| model.wait_status(ticket))? {
                WaitStatus::Queued | WaitStatus::Resumed(_) => {}
                WaitStatus::Provisioning => self.report(None),
                WaitStatus::Blocked(event) => self.report(Some(event)),
                WaitStatus::Assigned(id, source) => return Some((id, source)),
            }
        }
    }

    async fn claim(&self, id: &InstanceId, spec_hash: &str) -> bool {
        let Context { controller, settings, agents, claim_pacer, .. } = self.context;
        let Some(Some(address)) = self.context.instance(id, |it| it.agent_address(settings)) else { return false };
        let (agent, mut why) = (agents.agent(id, address), String::new());
        for _ in 0..CLAIM_TRIES {
            claim_pacer.wait().await;
            let result = timeout(CLAIM_TIME_LIMIT, agent.claim(&self.uid)).await;
            match result.unwrap_or_else(|late| Err(AgentError::Unreachable(late.into()))) {
                Ok(()) => return controller.update(|model| model.claim_accepted(id, spec_hash)),
                Err(AgentError::Taken) => {
                    controller.update(|model| model.claim_taken(self.ticket, id));
                    return false;
                }
                Err(error) => why = error_chain(&error),
            }
        }
        let message = format!("instance {id} did not accept the pod, and is replaced: {why}");
        self.progress.event(PodEvent::warning(Cause::new("ClaimFailed", message)));
        controller.update(|model| model.claim_failed(self.ticket, id, spec_hash, &why));
        false
    }

    /// `None` if the instance has ended meanwhile.
    async fn hand_over(&self, id: &InstanceId, requirements: Option<&Requirements>) -> Option<Instance> {
        let mut backoff = RETRY;
        loop {
            let mut changes = self.context.controller.watch_all_pods();
            let Err(cause) = groups::apply(self.context, id, self.pod).await else { break };
            self.report(Some(PodEvent::warning(cause)));
            let _ = timeout(backoff.step(), changes.changed()).await;
        }
        let (instance, kind) = self.context.controller.update(|model| model.hand_over(self.ticket, id, self.pod))?;
        self.progress.event(PodEvent::normal(Cause::new("InstanceClaimed", format!("claimed instance {id} ({kind})"))));
        if let Some(shortfall) = requirements.and_then(|it| it.shortfall.clone()) {
            self.progress.event(PodEvent::warning(shortfall));
        }
        Some(instance)
    }

    /// Says why the pod waits: for the reason of an event, or just for its instance.
    fn report(&self, event: Option<PodEvent>) {
        let starting = || Cause::new(PROVISIONING, "waiting for an instance to start");
        let cause = event.as_ref().map_or_else(starting, |event| event.cause.clone());
        let Some((shown, is_new_cause)) = self.context.controller.update(|model| model.show_wait(self.ticket, cause))
        else {
            return;
        };
        event.into_iter().filter(|_| is_new_cause).for_each(|event| self.progress.event(event));
        self.progress.waiting(shown);
    }
}

impl Drop for WaitingPod<'_> {
    fn drop(&mut self) {
        self.context.controller.remove_pending(self.ticket);
    }
}
