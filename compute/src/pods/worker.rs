//! One pod's worker: gets it an instance, replaces a lost one, and releases the last.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::api::core::v1::Pod;
use provider_core::cloud::Backoff;
use provider_core::pod::{Cause, Placement, PodEvent, PodReport, is_terminal};
use provider_core::{Allocatable, ComputeError, Instance, InstanceId, Presence, error_chain};
use tokio::time::Instant;

use super::cache::PodCache;
use super::claim::claim;
use super::connection::{AgentConnection, Loss};
use super::entry::{DesiredState, PodEntry, Source};
use super::obtain::obtain;
use super::placement::{self, Binding};
use super::volumes::PodVolumes;
use super::{blockers, daemon_sets, ending, kept, network, status, teardown};
use crate::class::annotations;
use crate::cost::Ending;

/// After the grace period, an agent has this long to kill what is left and say so.
const STOP_MARGIN: Duration = Duration::from_secs(15);
const CLOUD_RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
const PANIC_RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(1));
/// How long a pod that could not start stays without an instance.
const START_RETRY: Backoff = Backoff::new(Duration::from_mins(2), Duration::from_mins(30));
/// Only the latest few can still be in the pod's status.
const MAX_ENDED: usize = 8;

pub(super) async fn run(entry: Arc<PodEntry>) {
    let mut worker = PodWorker {
        entry: entry.clone(),
        held: None,
        ended: Vec::new(),
        daemon_sets: None,
        cache: None,
        is_recorded: false,
        start_pauses: START_RETRY,
    };
    tokio::select! {
        biased;
        () = entry.until(|desired| desired.forgotten) => {}
        never = network::follow_policy(&entry) => match never {},
        () = worker.reconcile_despite_panics() => entry.until(|desired| desired.forgotten).await,
    }
    worker.release().boxed().await;
    worker.record_without_instance();
    entry.volumes.iter().for_each(|state| state.drop_hold());
    if let Err(error) = entry.archive_entry().remove().boxed().await {
        tracing::warn!(pod = %entry.uid, error = error_chain(&error), "archived logs not removed");
    }
}

struct PodWorker {
    entry: Arc<PodEntry>,
    /// The instance that must be released, whenever the pod goes.
    held: Option<InstanceId>,
    ended: Vec<InstanceId>,
    /// Those on that instance.
    daemon_sets: Option<daemon_sets::Running>,
    cache: Option<Arc<PodCache>>,
    /// Whether any record tells of the pod.
    is_recorded: bool,
    start_pauses: Backoff,
}

/// How the pod's time on one instance ended.
enum Outcome {
    /// The pod's status is terminal.
    Finished,
    /// The pod is to stop, and no agent will say that it has.
    Abandoned,
    /// The pod's status names another instance, or this one did not accept the pod.
    Superseded,
    Lost(Loss),
}

// The rarer steps are boxed: thousands of these tasks would each be the size of the largest.
impl PodWorker {
    /// After a panic the pod is picked up from its status, as after a restart. Left alone, it would hang and be billed.
    async fn reconcile_despite_panics(&mut self) {
        let mut backoff = PANIC_RETRY;
        while AssertUnwindSafe(self.reconcile()).catch_unwind().await.is_err() {
            tracing::error!(pod = %self.entry.uid, "the pod's task panicked, and starts over");
            self.entry
                .event(PodEvent::warning(Cause::new("ProviderFailed", "The pod's task panicked, and starts over")));
            backoff.wait().await;
        }
    }

    async fn reconcile(&mut self) {
        loop {
            let entry = self.entry.clone();
            let outcome = tokio::select! {
                biased;
                outcome = self.run_on_instance() => outcome,
                () = stop_overdue(&entry) => Outcome::Abandoned,
            };
            match outcome {
                Outcome::Superseded => self.release().boxed().await,
                Outcome::Lost(loss) => {
                    if !self.handle_instance_loss(loss).boxed().await {
                        break;
                    }
                }
                Outcome::Abandoned => break self.release().boxed().await,
                Outcome::Finished => {
                    // First, as the pod's successor may be waiting for them.
                    self.release_volumes().boxed().await;
                    entry.volumes.iter().for_each(|state| state.drop_hold());
                    // Its group need not wait for this either.
                    self.held.is_some().then(|| self.record_ending(None));
                    tokio::join!(teardown::archive_logs(&entry).boxed(), self.save_cache().boxed());
                    kept::keep_if_failed(&entry, self.held.as_ref()).boxed().await;
                    teardown::await_slow_readers(&entry).boxed().await;
                    break self.release().boxed().await;
                }
            }
        }
        self.entry.volumes.iter().for_each(|state| state.drop_hold());
        self.record_without_instance();
        self.entry.source.send_replace(Source::Archive);
        let inputs = self.entry.desired.borrow().spec.inputs.clone();
        self.entry.edit_report(|report| {
            blockers::give_up(&inputs, &mut report.containers);
            report.finished = true;
            report.unreachable = None;
        });
    }

    async fn run_on_instance(&mut self) -> Outcome {
        let (entry, mut allocatable) = (self.entry.clone(), None);
        // A statement of its own, or this version of the pod would be held for as long as the instance.
        let binding = placement::binding(&entry.pod(), &self.ended);
        let connection = match binding {
            Binding::Bound(id) => match self.adopt(&id).boxed().await {
                Ok(instance) => AgentConnection::adopted(entry.clone(), instance),
                Err(_) if is_terminal(&entry.pod()) => return Outcome::Finished,
                Err(message) => return Outcome::Lost(Loss::ended(&message, true)),
            },
            Binding::Unbound { .. } => {
                entry.source.send_replace(Source::Nowhere);
                let span = tracing::info_span!(parent: None, "pod_start", pod = %entry.uid);
                let moved_on = |desired: &DesiredState| {
                    matches!(placement::binding(&desired.spec.pod, &self.ended), Binding::Bound(_))
                };
                let (instance, obtained_for) = tokio::select! {
                    biased;
                    () = entry.until(moved_on) => return Outcome::Superseded,
                    () = entry.until(DesiredState::is_ending) => return Outcome::Abandoned,
                    obtained = obtain(&entry, &span).boxed() => obtained,
                };
                self.held = Some(instance.id.clone());
                allocatable = entry.context.parts.compute.allocatable(entry.pod(), &instance.id).await.ok().flatten();
                if !instance.is_claimed {
                    tokio::select! {
                        biased;
                        () = entry.until(DesiredState::is_ending) => return Outcome::Abandoned,
                        is_claimed = claim(&entry, &instance).boxed() => if !is_claimed { return Outcome::Superseded },
                    }
                }
                AgentConnection::claimed(entry.clone(), instance, obtained_for, span)
            }
        };
        let instance = connection.instance().clone();
        self.daemon_sets = daemon_sets::Running::start(&entry, &instance);
        self.cache = PodCache::begin(&entry, &instance.id);
        let follow_cache = async {
            let Some(cache) = &self.cache else { return std::future::pending().await };
            cache.follow().boxed().await
        };
        let follow_volumes = async {
            let Some(volumes) = PodVolumes::of(&entry) else { return std::future::pending().await };
            volumes.follow(&instance.id).boxed().await
        };
        tokio::select! {
            biased;
            never = follow_terms(&entry, &instance.id) => match never {},
            outcome = self.await_binding_end(&instance, allocatable) => outcome,
            never = follow_volumes => match never {},
            never = follow_cache => match never {},
            loss = connection.follow() => Outcome::Lost(loss),
        }
    }

    /// Finds the recorded instance, or says how it ended.
    async fn adopt(&mut self, id: &InstanceId) -> Result<Instance, String> {
        self.held = Some(id.clone());
        let (entry, began, mut backoff, mut told) = (&self.entry, Instant::now(), CLOUD_RETRY, None);
        loop {
            let found = entry.find_instance(id, false).await;
            // The instance of a pod that has just finished may be too new to be listed, and still hold its logs.
            let is_wanted = async || {
                began.elapsed() < entry.context.parts.settings.archive_time_limit.0
                    && !teardown::is_archived(entry).await
            };
            let why = match found {
                Ok(Presence::Running(instance)) => return Ok(instance),
                Ok(Presence::Ended(message)) => return Err(message),
                Ok(Presence::Uncertain) if is_terminal(&entry.pod()) && !is_wanted().await => return Err(String::new()),
                Ok(Presence::Uncertain) => {
                    Some(Cause::new("InstanceUnreachable", format!("Instance {id} is not running")))
                }
                Err(ComputeError::Unverified(cause)) => {
                    if told.replace(cause.clone()).is_none() {
                        tracing::warn!(pod = %entry.uid, "{}", cause.message);
                        entry.event(PodEvent::warning(cause.clone()));
                    }
                    Some(cause)
                }
                Err(error) => {
                    tracing::warn!(instance = %id, error = error_chain(&error), "cannot look up the pod's instance");
                    None
                }
            };
            entry.edit_report(|report| report.unreachable = why);
            backoff.wait().await;
        }
    }

    /// Asks for `instance` to be recorded, and returns when the pod's status says that its time is over.
    async fn await_binding_end(&self, instance: &Instance, allocatable: Option<Allocatable>) -> Outcome {
        let mut backoff = CLOUD_RETRY;
        loop {
            let step = self.entry.when(|desired| {
                let pod = &desired.spec.pod;
                let replaces = match placement::binding(pod, &self.ended) {
                    Binding::Bound(id) if id != instance.id => return Some(Err(Outcome::Superseded)),
                    Binding::Bound(_) if is_terminal(pod) => return Some(Err(Outcome::Finished)),
                    Binding::Bound(_) => None,
                    Binding::Unbound { .. } if desired.is_ending() => return Some(Err(Outcome::Abandoned)),
                    Binding::Unbound { replaces } => replaces,
                };
                self.entry.edit_report(|report| {
                    report.placement = Some(Placement { id: instance.id.to_string(), replaces });
                    report.ip = Some(instance.ip);
                    report.annotations.insert(annotations::INSTANCE_ID.to_owned(), instance.id.to_string());
                    report.annotations.extend(allocatable.map(placement::allocatable_annotation));
                    report.is_queued = false;
                });
                (pod.metadata.labels != *desired.synced_labels).then_some(Ok(()))
            });
            if let Err(outcome) = step.await {
                return outcome;
            }
            // The pod was relabelled, and this brings the instance's tags and groups up to date.
            if self.entry.find_instance(&instance.id, false).await.is_err() {
                backoff.wait().await;
            }
        }
    }

    /// Makes sure that the lost instance has ended, and returns whether the pod goes on.
    async fn handle_instance_loss(&mut self, loss: Loss) -> bool {
        let entry = self.entry.clone();
        tracing::warn!(pod = %entry.uid, "{}", loss.cause.message);
        self.daemon_sets = None;
        let has_timed_out = loss.cause.reason == vm_agent_proto::START_TIMEOUT;
        entry.context.lost_instances.inc_by((!has_timed_out).into());
        self.record_ending(Some(loss.cause.clone()));
        entry.event(PodEvent::warning(loss.cause.clone()));
        if let Some(id) = self.held.clone() {
            if loss.has_ended {
                entry.volumes.iter().for_each(|state| state.forget_instance());
            } else {
                self.release().await;
                self.held = Some(id.clone());
                tokio::select! {
                    () = await_end(&entry, &id) => {}
                    () = stop_overdue(&entry) => {}
                }
            }
            self.ended.truncate(MAX_ENDED - 1);
            self.ended.insert(0, id);
        }
        let (pod, is_ending) = (entry.pod(), entry.desired.borrow().is_ending());
        // If the agent said how the pod ended, that stands.
        let has_outcome = is_ending || entry.report().finished;
        let Binding::Unbound { replaces: lost } = placement::binding(&pod, &self.ended) else {
            return self.follow_move().await;
        };
        let goes_on = !has_outcome && (placement::moves(&pod) || !loss.may_have_run);
        entry.edit_report(|report| {
            (report.unreachable, report.waiting, report.sandbox_ready) = (None, None, Some(false));
            if goes_on {
                if !has_timed_out {
                    report.containers = status::after_move(&pod, &report.containers);
                }
                (report.placement, report.disruption) = (None, None);
            } else if !has_outcome {
                placement::mark_disrupted(report, &loss.cause);
                report.failure.get_or_insert(loss.cause.clone());
                // So the failure is written only while the pod's status names that instance.
                report.placement = lost.map(|id| Placement { id, replaces: None });
                report.finished = true;
            }
        });
        if goes_on && has_timed_out {
            self.release().await;
            self.pause_after_timeout(&loss.cause).await;
        } else if goes_on {
            entry.event(PodEvent::normal(Cause::new("Moving", "Starting the pod on a fresh instance")));
        } else if !has_outcome {
            let has_moved = |pod: &Pod| matches!(placement::binding(pod, &self.ended), Binding::Bound(_));
            entry.until(|desired| is_terminal(&desired.spec.pod) || has_moved(&desired.spec.pod)).await;
            if has_moved(&entry.pod()) {
                return self.follow_move().await;
            }
        }
        self.release().await;
        goes_on
    }

    /// A new image ends the pause.
    async fn pause_after_timeout(&mut self, cause: &Cause) {
        let (entry, pause, before) = (&self.entry, self.start_pauses.step(), self.entry.pod());
        let message = format!("{}. It has no instance until its next try, in {} s", cause.message, pause.as_secs());
        entry.source.send_replace(Source::Nowhere);
        entry.edit_report(|report| placement::wait(report, Cause::new(&cause.reason, message)));
        let _ = tokio::time::timeout(pause, entry.until(|it| it.is_ending() || it.spec.pod.spec != before.spec)).await;
    }

    /// Tells the meter why the pod leaves the instance that it holds, or has ended without one.
    fn record_ending(&mut self, loss: Option<Cause>) {
        let (entry, Some(meter)) = (&self.entry, &self.entry.context.parts.meter) else { return };
        let (pod, is_deleted) = (entry.pod(), entry.desired.borrow().forgotten);
        let moved = || Cause::new("Moved", "The pod goes on elsewhere");
        let Cause { reason, message } =
            loss.or_else(|| ending::cause(&pod, &entry.report(), is_deleted)).unwrap_or_else(moved);
        let peak_memory_bytes = Some(entry.peak_memory_bytes.swap(0, Ordering::Relaxed)).filter(|bytes| *bytes > 0);
        meter.pod_ended(&pod, self.held.as_ref(), Ending { reason, message, peak_memory_bytes });
        self.is_recorded = true;
    }

    fn record_without_instance(&mut self) {
        let has_cause = ending::cause(&self.entry.pod(), &self.entry.report(), self.entry.desired.borrow().forgotten);
        if !self.is_recorded && !self.entry.was_adopted_finished && has_cause.is_some() {
            self.record_ending(None);
        }
    }

    /// Another controller has given the pod a new instance, so nothing that was heard of the lost one counts.
    async fn follow_move(&mut self) -> bool {
        self.entry.edit_report(|report| *report = PodReport::default());
        self.release().await;
        true
    }

    async fn release_volumes(&self) {
        if let Some((volumes, id)) = PodVolumes::of(&self.entry).zip(self.held.as_ref()) {
            volumes.release(id).await;
        }
    }

    async fn save_cache(&self) {
        if let Some(cache) = &self.cache {
            cache.save().await;
        }
    }

    async fn release(&mut self) {
        let Some(id) = self.held.clone() else { return };
        self.record_ending(None);
        self.release_volumes().boxed().await;
        self.save_cache().boxed().await;
        teardown::drain_readers(&self.entry).await;
        let has_ended = self.entry.report().finished || is_terminal(&self.entry.pod());
        if let Some(daemon_sets) = self.daemon_sets.take().filter(|_| has_ended) {
            daemon_sets.await_end().await;
        }
        let mut backoff = CLOUD_RETRY;
        // The manager goes on trying by itself, but a pod must not be called finished while it may still run.
        while let Err(error) = self.entry.context.parts.compute.release(&self.entry.uid, &id).await {
            tracing::debug!(instance = %id, error = error_chain(&error), "instance not terminated yet");
            if self.entry.desired.borrow().forgotten || is_terminal(&self.entry.pod()) {
                break;
            }
            backoff.wait().await;
        }
        self.held = None;
        self.cache.take().iter().for_each(|cache| cache.instance_released());
        self.entry.edit_report(|report| (report.placement, report.ip) = (None, None));
    }
}

/// Keeps the pod's price, and what its class says of its life, current.
async fn follow_terms(entry: &PodEntry, id: &InstanceId) -> std::convert::Infallible {
    let Some(meter) = &entry.context.parts.meter else { return std::future::pending().await };
    let mut changes = meter.watch();
    loop {
        let terms = meter.terms(id);
        entry.edit_report(|report| {
            report.annotations.extend(terms.annotations);
            report.is_kept = terms.keeps_failed;
        });
        entry.desired.send_if_modified(|it| {
            let before = (it.max_lifetime, it.keeps_failed);
            (it.max_lifetime, it.keeps_failed) = (terms.max_lifetime, terms.keeps_failed);
            before != (it.max_lifetime, it.keeps_failed)
        });
        // The sender lives as long as the meter.
        let _ = changes.changed().await;
    }
}

async fn await_end(entry: &PodEntry, id: &InstanceId) {
    let mut backoff = CLOUD_RETRY;
    while !matches!(entry.find_instance(id, true).await, Ok(Presence::Ended(_))) {
        backoff.wait().await;
    }
}

/// Returns when the pod should have stopped, and its agent has not said that it has.
async fn stop_overdue(entry: &PodEntry) {
    let mut stop_by: Instant = entry.when(|desired| desired.stop_by).await;
    while let Ok(sooner) = tokio::time::timeout_at(
        stop_by + STOP_MARGIN,
        entry.when(|desired| desired.stop_by.filter(|new| *new < stop_by)),
    )
    .await
    {
        stop_by = sooner;
    }
    if entry.report().finished {
        // The instance holds the exit codes until the API server has them.
        std::future::pending::<()>().await;
    }
}
