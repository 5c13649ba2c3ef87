//! Sending an agent what is wanted and passing on what it says, over one connection.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use prost::Message;
use provider_core::pod::{Cause, PodEvent, is_terminal, recorded_placement};
use provider_core::{Instance, error_chain};
use tokio::time::{Instant, sleep_until};
use tracing::Span;
use vm_agent_proto::v1::{self, container_state::State};

use super::entry::{DesiredState, PodEntry, Source};
use super::resize::Allocation;
use super::{ecr, network, placement, recent_images, spec, status};
use crate::agent::{Agent, AgentError, Replies};
use crate::class::{Requests, annotations};
use crate::untrusted::{clip, nanos};

const FIRST_STATUS_LIMIT: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_secs(10);
/// A status is read this often, after a burst; it merges what it could not send.
const STATUS_GAP: Duration = Duration::from_millis(200);
const STATUS_BURST: u32 = 50;

/// Why a session has ended.
pub(super) enum Disconnect {
    Broken(AgentError),
    /// The instance is about to end, is too small or is of no use yet, and a pod that will move has stopped.
    Reclaimed(Cause),
}

pub(super) struct SyncSession {
    entry: Arc<PodEntry>,
    pub instance: Instance,
    agent: Arc<dyn Agent>,
    allocation: Allocation,
    /// What the instance's disk was sized for.
    image_bytes: u64,
    /// Open until the first container runs on a freshly claimed instance.
    start: Option<(Instant, Span)>,
    began: Instant,
    pub may_have_run: bool,
    has_told_images: bool,
    last_event: u64,
    /// An earlier process has recorded the events before this time.
    events_since: i64,
    observed: Observed,
    sent: Sent,
}

#[derive(Default)]
struct Observed {
    generation: u64,
    /// Only each container's name and what is about its resources.
    containers: Vec<v1::ContainerStatus>,
    /// Such an agent reports no resources, even when it has a spec.
    is_of_revision_1: bool,
    threats: placement::Threats,
}

impl Observed {
    fn has(&self, container: &str) -> bool {
        self.containers.iter().any(|known| known.name == container)
    }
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

impl SyncSession {
    pub fn new(entry: Arc<PodEntry>, instance: Instance, allocation: Allocation, start: Option<Span>) -> Self {
        let port = instance.agent_port.unwrap_or(entry.context.parts.agent_port);
        let agent = entry.context.parts.agents.agent(&instance.id, (instance.ip, port).into());
        entry.source.send_replace(Source::Agent(agent.clone()));
        entry.volumes.iter().for_each(|state| *state.agent.lock() = Some(agent.clone()));
        let adopted = start.is_none();
        Self {
            events_since: if adopted { nanos(entry.context.parts.clock.now()) } else { 0 },
            start: start.map(|span| (Instant::now(), tracing::info_span!(parent: &span, "start_containers"))),
            began: Instant::now(),
            may_have_run: adopted,
            image_bytes: annotations::image_size(allocation.pod()).unwrap_or(0),
            has_told_images: false,
            last_event: 0,
            observed: Observed::default(),
            sent: Sent::default(),
            entry,
            instance,
            agent,
            allocation,
        }
    }

    /// The agent's statuses, once the first has come and shows that it has our pod.
    pub async fn open(&self) -> Result<Replies<v1::PodStatus>, AgentError> {
        let mut statuses = self.agent.watch_status().await?;
        let first =
            tokio::time::timeout(FIRST_STATUS_LIMIT, statuses.next()).await.ok().flatten().ok_or_else(ended)??;
        if first.pod_uid != self.entry.uid.as_str() {
            return Err(AgentError::Taken);
        }
        Ok(futures::stream::iter([Ok(first)]).chain(statuses).boxed())
    }

    pub async fn run(&mut self, statuses: Replies<v1::PodStatus>) -> Disconnect {
        let (entry, agent) = (self.entry.clone(), self.agent.clone());
        tokio::select! {
            biased;
            never = network::sync(&entry, &*agent) => match never {},
            disconnect = self.exchange(statuses) => disconnect,
        }
    }

    async fn exchange(&mut self, mut statuses: Replies<v1::PodStatus>) -> Disconnect {
        let mut updates = self.entry.desired.subscribe();
        let mut policy = self.entry.policy.subscribe();
        updates.mark_changed();
        self.sent = Sent::default();
        let (mut paid_until, mut is_first) = (Instant::now(), true);
        loop {
            let may_listen_at = paid_until.checked_sub(STATUS_GAP * STATUS_BURST).filter(|at| *at > Instant::now());
            let resend_at = self.sent.resend_at.into_iter().chain(self.sent.ecr_refresh.map(|(_, next)| next)).min();
            tokio::select! {
                biased;
                Ok(()) = updates.changed(), if !is_first => {}
                Ok(()) = policy.changed(), if !is_first => {
                    self.ask_for_removal();
                    continue;
                }
                () = sleep_until(resend_at.unwrap_or(paid_until)), if resend_at.is_some() => match self.sent.resend_at {
                    Some(_) => self.sent = Sent::default(),
                    None => (self.sent.ecr_refresh, self.sent.is_ecr_due) = (None, true),
                },
                () = sleep_until(may_listen_at.unwrap_or(paid_until)), if may_listen_at.is_some() => continue,
                status = statuses.next(), if may_listen_at.is_none() => {
                    (paid_until, is_first) = (paid_until.max(Instant::now()) + STATUS_GAP, false);
                    match status.unwrap_or_else(|| Err(ended())).map(|status| self.on_status(&status)) {
                        Ok(None) => continue,
                        Ok(Some(cause)) => return Disconnect::Reclaimed(cause),
                        Err(error) => return Disconnect::Broken(error),
                    }
                }
            }
            match self.send().boxed().await {
                Ok(()) => {}
                Err(error @ AgentError::Unreachable(_)) => return Disconnect::Broken(error),
                Err(error) => {
                    let cause = Cause::new("FailedSync", format!("The agent refused the pod: {}", error_chain(&error)));
                    self.entry.event(PodEvent::warning(cause.clone()));
                    self.entry.edit_report(|report| report.waiting = Some(cause));
                    (self.sent.resend_at, self.sent.ecr_refresh) = (Some(Instant::now() + RETRY), None);
                }
            }
        }
    }

    /// Passes a status on. Returns the cause if the pod now has to move.
    fn on_status(&mut self, reported: &v1::PodStatus) -> Option<Cause> {
        let desired = self.entry.desired.borrow().clone();
        let pod = &desired.spec.pod;
        let containers = status::containers(pod, reported);
        self.observed.generation = self.observed.generation.max(reported.generation);
        let is_declared = |reported: &&v1::ContainerStatus| containers.iter().any(|it| it.name == reported.name);
        let about_resources = |reported: &v1::ContainerStatus| v1::ContainerStatus {
            name: reported.name.clone(),
            resources: reported.resources,
            resize_error: clip(&reported.resize_error),
            ..Default::default()
        };
        self.observed.containers =
            reported.containers.iter().filter(is_declared).take(containers.len()).map(about_resources).collect();
        self.observed.is_of_revision_1 =
            reported.generation > 0 && reported.containers.iter().all(|it| it.resources.is_none());
        self.may_have_run |= reported.generation > 0 || !reported.containers.is_empty();
        self.pass_on_events(reported);
        self.entry.volumes.iter().for_each(|state| state.observe(reported));
        let has_run = |c: &v1::ContainerStatus| {
            matches!(c.state.as_ref().and_then(|s| s.state.as_ref()), Some(State::Running(_) | State::Terminated(_)))
        };
        if let Some((claimed_at, _span)) = self.start.take_if(|_| reported.containers.iter().any(has_run)) {
            self.entry.context.start_seconds.observe(claimed_at.elapsed().as_secs_f64());
        }
        self.observed.threats = placement::Threats::of(reported);
        let interruption = reported.interruption.as_ref().map(status::cause);
        let will_move = interruption.is_some() && (placement::moves(pod) || !self.may_have_run) && !desired.is_ending();
        let timed_out = reported.failure.as_ref().filter(|failure| failure.reason == vm_agent_proto::START_TIMEOUT);
        if let Some(cause) =
            self.lack_of_disk(reported).or(timed_out.map(status::cause)).filter(|_| !desired.is_ending())
        {
            self.may_have_run = false;
            return Some(cause);
        }
        self.account_for(pod, reported);
        if let Some(meter) = self.entry.context.parts.meter.as_ref().filter(|_| !self.has_told_images)
            && let Some(images) = recent_images::pulled(pod, &containers)
        {
            self.has_told_images = true;
            meter.images_used(&self.instance.id, images);
        }
        self.entry.edit_report(|report| {
            report.unreachable = None;
            report.sandbox_ready = Some(reported.sandbox_ready);
            report.waiting = reported.problem.as_ref().map(status::cause);
            report.failure = reported.failure.as_ref().map(status::cause);
            report.finished = reported.finished && !will_move;
            // Before the first spec, the report may hold the history of a pod that has moved.
            report.containers.retain(|old| !self.observed.has(&old.name));
            report.containers.splice(..0, containers);
            report.containers.shrink_to_fit();
            report.resize = self.allocation.describe(pod, &self.observed.containers, &mut report.containers);
            report.env_requests = status::env_requests(pod, reported);
            if let Some(cause) = &interruption {
                placement::mark_disrupted(report, cause);
                if !will_move {
                    report.failure.get_or_insert_with(|| cause.clone());
                }
            }
        });
        self.ask_for_removal();
        if let Some((last, next)) =
            self.sent.ecr_refresh.as_mut().filter(|_| ecr::has_failed_pull(&self.entry.report()))
        {
            *next = *last + ecr::RETRY;
        }
        interruption.filter(|_| will_move && reported.finished)
    }

    fn account_for(&self, pod: &Pod, reported: &v1::PodStatus) {
        let context = &self.entry.context;
        self.entry.peak_memory_bytes.fetch_max(reported.peak_memory_bytes, Ordering::Relaxed);
        match (&reported.interruption, &context.parts.meter) {
            (Some(cause), Some(meter)) if cause.reason == "SpotInterruption" => {
                meter.spot_interrupted(&self.instance.id)
            }
            (None, _) if reported.failure.is_some() => context.replacements.failed(pod, self.began, Instant::now()),
            _ => {}
        }
    }

    /// The agent's cause, if it has ended a pod that never ran and a larger disk may help.
    fn lack_of_disk(&self, reported: &v1::PodStatus) -> Option<Cause> {
        let bytes = Some(reported.unfitting_image_bytes).filter(|bytes| *bytes > 0)?;
        let is_worth_a_try = self.entry.context.image_sizes.learn(&self.entry.pod(), self.image_bytes, bytes);
        let failure = reported.failure.as_ref().filter(|failure| failure.reason == vm_agent_proto::IMAGE_TOO_LARGE);
        failure.filter(|_| is_worth_a_try).map(status::cause)
    }

    fn ask_for_removal(&self) {
        let is_isolated = self.entry.policy.borrow().as_ref().is_some_and(|policy| policy.is_isolated());
        let removal = self.observed.threats.removal(&self.entry.pod(), is_isolated);
        let mut is_new = false;
        self.entry.edit_report(|report| is_new = std::mem::replace(&mut report.removal, removal) != removal);
        if is_new && is_isolated && self.observed.threats.escapes_policy {
            let message = "Evicting the pod: a NetworkPolicy selects it, and its agent or runtime cannot enforce that";
            self.entry.event(PodEvent::warning(Cause::new("NetworkPolicyUnsupported", message)));
        }
    }

    fn pass_on_events(&mut self, reported: &v1::PodStatus) {
        let pod = self.entry.pod();
        for event in reported.events.iter().take(vm_agent_proto::MAX_EVENTS) {
            if event.sequence > self.last_event && event.time >= self.events_since {
                self.entry.event(status::event(&pod, event));
            }
            self.last_event = self.last_event.max(event.sequence);
        }
    }

    async fn send(&mut self) -> Result<(), AgentError> {
        let desired = self.entry.desired.borrow().clone();
        if let Some(stop_by) = desired.stop_by.filter(|&stop_by| self.sent.stop_by != Some(stop_by)) {
            self.entry.context.parts.meter.iter().for_each(|meter| meter.pod_is_stopping(&self.instance.id));
            self.agent.stop(&self.entry.uid, stop_by - Instant::now()).await?;
            self.sent.stop_by = Some(stop_by);
        }
        let pod = &desired.spec.pod;
        // Nothing may start until the API server has stored whose instance this is.
        let is_recorded = recorded_placement(pod) == Some(self.instance.id.as_str());
        let would_start_in_vain = desired.is_ending() && self.observed.generation == 0;
        if is_recorded && !would_start_in_vain && !is_terminal(pod) {
            self.apply(&desired).await?;
        }
        Ok(())
    }

    async fn apply(&mut self, desired: &DesiredState) -> Result<(), AgentError> {
        self.allocate(&desired.spec.pod).await;
        let Some(allocated) = self.allocation.spec() else { return Ok(()) };
        let Some(volumes) = self.entry.volumes.as_ref().map_or(Some(Vec::new()), |state| state.known()) else {
            return Ok(());
        };
        let mut spec = spec::build(&desired.spec, allocated, &self.instance, &volumes);
        spec.lifetime_ends =
            desired.max_lifetime.and_then(|time| spec::after_start(&desired.spec.pod, time)).unwrap_or(0);
        spec.keeps_failed = desired.keeps_failed;
        desired.cache.iter().for_each(|cache| spec::set_cache(&mut spec, &cache.0, &cache.1));
        spec.start_timeout_seconds = self.entry.context.parts.settings.start_timeout.0.as_secs();
        if self.observed.is_of_revision_1 {
            spec.resources = Some(spec::resources::stated_by_pod(allocated));
        }
        let spec_digest = digest(&SHA256, &spec.encode_to_vec());
        let is_sent = spec_digest.as_ref() == self.sent.spec_digest;
        if is_sent && !self.sent.is_ecr_due {
            return Ok(());
        }
        if !self.resolve_images(&mut spec).await && is_sent {
            return Ok(());
        }
        spec::continue_from(&mut spec, &desired.spec.pod, |name| self.observed.has(name));
        self.observed.generation = self.observed.generation.saturating_add(1);
        spec.generation = self.observed.generation;
        self.may_have_run = true;
        self.entry.context.large_specs.send(spec.encoded_len(), self.agent.apply(spec)).await?;
        self.sent.spec_digest = spec_digest.as_ref().to_vec();
        Ok(())
    }

    /// Takes up the pod's requests and limits, if the instance has room for them.
    async fn allocate(&mut self, pod: &Arc<Pod>) {
        self.sent.resend_at = None;
        let peak =
            |pod: &Pod| pod.spec.as_ref().and_then(|it| Requests::of(it).ok()).map_or(0, |it| it.peak_memory_mib);
        let earlier = self.allocation.pod().clone();
        if !self.allocation.update(pod) {
            match self.entry.context.parts.compute.allocatable(pod.clone(), &self.instance.id).await {
                Ok(room) => {
                    self.allocation.learn_room(room.unwrap_or_default());
                    self.allocation.update(pod);
                }
                Err(error) => {
                    self.allocation.defer(&error_chain(&error));
                    self.sent.resend_at = Some(Instant::now() + RETRY);
                }
            }
        }
        self.entry.edit_report(|report| {
            report.resize = self.allocation.describe(pod, &self.observed.containers, &mut report.containers);
        });
        let wanted = peak(self.allocation.pod());
        if wanted > peak(&earlier)
            && let Ok(Some(room)) = self.entry.context.parts.compute.allocatable(pod.clone(), &self.instance.id).await
            && wanted > room.memory_mib
        {
            let message =
                format!("The pod may use {wanted}Mi of memory, and its instance gives it {}Mi", room.memory_mib);
            self.entry.event(PodEvent::warning(Cause::new("LimitExceedsInstance", message)));
        }
    }

    /// Adds the images in ECR that the agent may need, and returns whether there is one.
    async fn resolve_images(&mut self, spec: &mut v1::PodSpec) -> bool {
        self.sent.is_ecr_due = false;
        let Some(images) = self.entry.context.parts.ecr.as_ref().filter(|images| ecr::is_needed(images, spec)) else {
            return false;
        };
        let report = self.entry.report();
        let pause = if ecr::has_failed_pull(&report) { ecr::RETRY } else { ecr::REFRESH };
        self.sent.ecr_refresh = Some((Instant::now(), Instant::now() + pause));
        ecr::resolve(images, spec, &report).await
    }
}

fn ended() -> AgentError {
    AgentError::Unreachable("its status stream ended".into())
}
