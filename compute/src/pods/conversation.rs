//! Sending an agent what is wanted and passing on what it says, over one connection.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use futures::{FutureExt, StreamExt};
use prost::Message;
use provider_core::pod::{Cause, PodEvent, is_terminal, recorded_placement};
use provider_core::{Instance, error_chain};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::Span;
use vm_agent_proto::v1::{self, container_state::State};

use super::slot::{Slot, Wish};
use super::{ecr, fate, routes, spec, status};
use crate::agent::{Agent, AgentError, Replies};
use crate::untrusted::nanos;

const FIRST_STATUS_LIMIT: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_secs(10);
/// An agent is heard this often, after a burst; it merges what it could not send.
const STATUS_GAP: Duration = Duration::from_millis(200);
const STATUS_BURST: u32 = 50;

/// Why a conversation is over.
pub(super) enum Hangup {
    Broken(AgentError),
    /// EC2 is taking the instance back, and a pod that will move has stopped.
    Reclaimed(Cause),
}

/// An agent's first status, and those to come.
pub(super) struct Opening(v1::PodStatus, Replies<v1::PodStatus>);

pub(super) struct Conversation {
    slot: Arc<Slot>,
    instance: Instance,
    agent: Arc<dyn Agent>,
    /// Open until the first container runs on a freshly claimed instance.
    start: Option<(Instant, Span)>,
    may_have_run: bool,
    last_event: u64,
    /// An earlier process has recorded the events before this time.
    events_since: i64,
    heard: Heard,
    sent: Sent,
}

#[derive(Default)]
struct Heard {
    generation: u64,
    containers: Vec<String>,
}

/// What the agent has accepted on this connection.
#[derive(Default)]
struct Sent {
    spec_digest: Vec<u8>,
    stop_by: Option<Instant>,
    resend_at: Option<Instant>,
    is_ecr_due: bool,
    /// When its images in ECR were last looked at, and are next.
    ecr_refresh: Option<(Instant, Instant)>,
}

impl Conversation {
    pub fn new(slot: Arc<Slot>, instance: Instance, agent: Arc<dyn Agent>, start: Option<Span>) -> Self {
        let adopted = start.is_none();
        Self {
            events_since: if adopted { nanos(slot.shared.parts.clock.now()) } else { 0 },
            start: start.map(|span| (Instant::now(), tracing::info_span!(parent: &span, "start_containers"))),
            may_have_run: adopted,
            last_event: 0,
            heard: Heard::default(),
            sent: Sent::default(),
            slot,
            instance,
            agent,
        }
    }

    pub fn instance(&self) -> &Instance {
        &self.instance
    }

    pub fn may_have_run(&self) -> bool {
        self.may_have_run
    }

    pub async fn open(&self) -> Result<Box<Opening>, AgentError> {
        let mut statuses = self.agent.watch_status().await?;
        let first =
            tokio::time::timeout(FIRST_STATUS_LIMIT, statuses.next()).await.ok().flatten().ok_or_else(ended)??;
        if first.pod_uid != self.slot.uid.as_str() {
            return Err(AgentError::Taken);
        }
        Ok(Box::new(Opening(first, statuses)))
    }

    pub async fn hold(&mut self, opening: Box<Opening>) -> Hangup {
        let (slot, agent) = (self.slot.clone(), self.agent.clone());
        tokio::select! {
            biased;
            never = sync_services(&slot, &*agent) => match never {},
            hangup = self.exchange(opening) => hangup,
        }
    }

    async fn exchange(&mut self, opening: Box<Opening>) -> Hangup {
        let Opening(first, statuses) = *opening;
        let mut statuses = futures::stream::iter(vec![Ok(first)]).chain(statuses);
        let mut wishes = self.slot.wish.subscribe();
        wishes.mark_changed();
        self.sent = Sent::default();
        let (mut paid_until, mut is_first) = (Instant::now(), true);
        loop {
            let may_listen_at = paid_until.checked_sub(STATUS_GAP * STATUS_BURST).filter(|at| *at > Instant::now());
            let resend_at = self.sent.resend_at.into_iter().chain(self.sent.ecr_refresh.map(|(_, next)| next)).min();
            tokio::select! {
                biased;
                Ok(()) = wishes.changed(), if !is_first => {}
                () = sleep_until(resend_at.unwrap_or(paid_until)), if resend_at.is_some() => match self.sent.resend_at {
                    Some(_) => self.sent = Sent::default(),
                    None => (self.sent.ecr_refresh, self.sent.is_ecr_due) = (None, true),
                },
                () = sleep_until(may_listen_at.unwrap_or(paid_until)), if may_listen_at.is_some() => continue,
                status = statuses.next(), if may_listen_at.is_none() => {
                    (paid_until, is_first) = (paid_until.max(Instant::now()) + STATUS_GAP, false);
                    match status.unwrap_or_else(|| Err(ended())).map(|status| self.hear(&status)) {
                        Ok(None) => continue,
                        Ok(Some(cause)) => return Hangup::Reclaimed(cause),
                        Err(error) => return Hangup::Broken(error),
                    }
                }
            }
            match self.send().boxed().await {
                Ok(()) => {}
                Err(error @ AgentError::Unreachable(_)) => return Hangup::Broken(error),
                Err(error) => {
                    let cause = Cause::new("FailedSync", format!("The agent refused the pod: {}", error_chain(&error)));
                    self.slot.event(PodEvent::warning(cause.clone()));
                    self.slot.edit_report(|report| report.waiting = Some(cause));
                    (self.sent.resend_at, self.sent.ecr_refresh) = (Some(Instant::now() + RETRY), None);
                }
            }
        }
    }

    /// Passes a status on. Returns the interruption if the pod now has to move.
    fn hear(&mut self, said: &v1::PodStatus) -> Option<Cause> {
        let wish = self.slot.wish.borrow().clone();
        let pod = &wish.desired.pod;
        let containers = status::containers(pod, said);
        self.heard.generation = self.heard.generation.max(said.generation);
        self.heard.containers = containers.iter().map(|container| container.name.clone()).collect();
        self.may_have_run |= said.generation > 0 || !said.containers.is_empty();
        self.pass_on_events(said);
        let has_run = |c: &v1::ContainerStatus| {
            matches!(c.state.as_ref().and_then(|s| s.state.as_ref()), Some(State::Running(_) | State::Terminated(_)))
        };
        if let Some((claimed_at, _span)) = self.start.take_if(|_| said.containers.iter().any(has_run)) {
            self.slot.shared.start_seconds.observe(claimed_at.elapsed().as_secs_f64());
        }
        let interruption = said.interruption.as_ref().map(status::cause);
        let will_move = interruption.is_some() && (fate::moves(pod) || !self.may_have_run) && !wish.is_ending();
        self.slot.edit_report(|report| {
            report.unreachable = None;
            report.sandbox_ready = Some(said.sandbox_ready);
            report.waiting = said.problem.as_ref().map(status::cause);
            report.failure = said.failure.as_ref().map(status::cause);
            report.finished = said.finished && !will_move;
            // Before the first spec, the report may hold the history of a pod that has moved.
            report.containers.retain(|old| !self.heard.containers.contains(&old.name));
            report.containers.splice(..0, containers);
            report.containers.shrink_to_fit();
            if let Some(cause) = &interruption {
                fate::mark_disrupted(report, cause);
                if !will_move {
                    report.failure.get_or_insert_with(|| cause.clone());
                }
            }
        });
        if let Some((last, next)) = self.sent.ecr_refresh.as_mut().filter(|_| ecr::has_failed_pull(&self.slot.report()))
        {
            *next = *last + ecr::RETRY;
        }
        interruption.filter(|_| will_move && said.finished)
    }

    fn pass_on_events(&mut self, said: &v1::PodStatus) {
        let pod = self.slot.pod();
        for event in said.events.iter().take(vm_agent_proto::MAX_EVENTS) {
            if event.sequence > self.last_event && event.time >= self.events_since {
                self.slot.event(status::event(&pod, event));
            }
            self.last_event = self.last_event.max(event.sequence);
        }
    }

    async fn send(&mut self) -> Result<(), AgentError> {
        let wish = self.slot.wish.borrow().clone();
        if let Some(stop_by) = wish.stop_by.filter(|&stop_by| self.sent.stop_by != Some(stop_by)) {
            self.agent.stop(&self.slot.uid, stop_by - Instant::now()).await?;
            self.sent.stop_by = Some(stop_by);
        }
        let pod = &wish.desired.pod;
        // Nothing may start until the API server has stored whose instance this is.
        let is_recorded = recorded_placement(pod) == Some(self.instance.id.as_str());
        let would_start_in_vain = wish.is_ending() && self.heard.generation == 0;
        if is_recorded && !would_start_in_vain && !is_terminal(pod) {
            self.apply(&wish).await?;
        }
        Ok(())
    }

    async fn apply(&mut self, wish: &Wish) -> Result<(), AgentError> {
        let mut spec = spec::build(&wish.desired, &self.instance);
        let spec_digest = digest(&SHA256, &spec.encode_to_vec());
        let is_sent = spec_digest.as_ref() == self.sent.spec_digest;
        if is_sent && !self.sent.is_ecr_due {
            return Ok(());
        }
        if !self.resolve_images(&mut spec).await && is_sent {
            return Ok(());
        }
        spec::continue_from(&mut spec, &wish.desired.pod, |name| {
            self.heard.containers.iter().any(|known| known == name)
        });
        self.sent.resend_at = None;
        self.heard.generation = self.heard.generation.saturating_add(1);
        spec.generation = self.heard.generation;
        self.may_have_run = true;
        self.agent.apply(spec).await?;
        self.sent.spec_digest = spec_digest.as_ref().to_vec();
        Ok(())
    }

    /// Adds the images in ECR that the agent may need, and returns whether there is one.
    async fn resolve_images(&mut self, spec: &mut v1::PodSpec) -> bool {
        self.sent.is_ecr_due = false;
        let Some((images, pause)) = self.slot.shared.parts.ecr.as_ref().zip(ecr::next_refresh(spec)) else {
            return false;
        };
        let report = self.slot.report();
        let pause = if ecr::has_failed_pull(&report) { ecr::RETRY } else { pause };
        self.sent.ecr_refresh = Some((Instant::now(), Instant::now() + pause));
        ecr::resolve(images, spec, &report).await
    }
}

fn ended() -> AgentError {
    AgentError::Unreachable("its status stream ended".into())
}

async fn sync_services(slot: &Slot, agent: &dyn Agent) -> Infallible {
    loop {
        if let Err(AgentError::Failed(why)) =
            agent.sync_services(routes::changes(slot.shared.parts.routes.clone())).await
        {
            slot.event(PodEvent::warning(Cause::new("FailedServiceRules", why)));
        }
        sleep(RETRY).await;
    }
}
