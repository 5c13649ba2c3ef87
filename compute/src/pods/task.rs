//! One pod's way from instance to instance, and to its end.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use provider_core::cloud::Backoff;
use provider_core::pod::{Cause, Placement, PodEvent, is_terminal};
use provider_core::{ComputeError, Instance, InstanceId, Presence, Progress, error_chain};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::fate::{self, Record};
use super::link::{Link, Loss};
use super::slot::{Slot, Source, Wish};
use super::{spec, status, wind_up};
use crate::class::annotations;

/// After the grace period, an agent has this long to kill what is left and say so.
const STOP_MARGIN: Duration = Duration::from_secs(15);
const CLOUD_RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
const PANIC_RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(1));
/// Only the latest few can still be in the pod's status.
const MAX_ENDED: usize = 8;

pub(super) async fn run(slot: Arc<Slot>) {
    let mut task = Task { slot: slot.clone(), held: None, ended: Vec::new() };
    tokio::select! {
        biased;
        () = slot.until(|wish| wish.forgotten) => {}
        () = task.live_through_panics() => slot.until(|wish| wish.forgotten).await,
    }
    task.release().boxed().await;
    if let Err(error) = slot.archive_entry().remove().boxed().await {
        tracing::warn!(pod = %slot.uid, error = error_chain(&error), "archived logs not removed");
    }
}

struct Task {
    slot: Arc<Slot>,
    /// The instance that must be released, whenever the pod goes.
    held: Option<InstanceId>,
    ended: Vec<InstanceId>,
}

/// How the stay on one instance came to its end.
enum Outcome {
    /// The pod's status is terminal.
    Concluded,
    /// The pod is to stop, and no agent will say that it has.
    Abandoned,
    /// The pod's status names another instance.
    Outraced,
    Lost(Loss),
}

// The rarer steps are boxed: thousands of these tasks would each be the size of the largest.
impl Task {
    /// After a panic the pod is picked up from its record, as after a restart. Left alone, it would hang and be billed.
    async fn live_through_panics(&mut self) {
        let mut backoff = PANIC_RETRY;
        while AssertUnwindSafe(self.live()).catch_unwind().await.is_err() {
            tracing::error!(pod = %self.slot.uid, "the pod's task panicked, and starts over");
            self.slot
                .event(PodEvent::warning(Cause::new("ProviderFailed", "The pod's task panicked, and starts over")));
            backoff.wait().await;
        }
    }

    async fn live(&mut self) {
        loop {
            let slot = self.slot.clone();
            let outcome = tokio::select! {
                biased;
                outcome = self.stay() => outcome,
                () = stop_overdue(&slot) => Outcome::Abandoned,
            };
            match outcome {
                Outcome::Outraced => self.release().boxed().await,
                Outcome::Lost(loss) => {
                    if !self.survive(loss).boxed().await {
                        break;
                    }
                }
                Outcome::Abandoned => break self.release().boxed().await,
                Outcome::Concluded => {
                    wind_up::archive_logs(&slot).boxed().await;
                    break self.release().boxed().await;
                }
            }
        }
        self.slot.source.send_replace(Source::Archive);
        self.slot.edit_report(|report| {
            report.finished = true;
            report.unreachable = None;
        });
    }

    async fn stay(&mut self) -> Outcome {
        let (pod, slot) = (self.slot.pod(), self.slot.clone());
        let link = match fate::record(&pod, &self.ended) {
            Record::On(id) => match self.adopt(&id).boxed().await {
                Ok(instance) => Link::adopted(slot.clone(), instance),
                Err(_) if is_terminal(&slot.pod()) => return Outcome::Concluded,
                Err(message) => return Outcome::Lost(Loss::ended(&message, true)),
            },
            Record::Open { .. } => {
                slot.source.send_replace(Source::Nowhere);
                let span = tracing::info_span!(parent: None, "pod_start", pod = %slot.uid);
                let moved_on = |wish: &Wish| matches!(fate::record(&wish.desired.pod, &self.ended), Record::On(_));
                let instance = tokio::select! {
                    biased;
                    () = slot.until(moved_on) => return Outcome::Outraced,
                    () = slot.until(Wish::is_ending) => return Outcome::Abandoned,
                    instance = obtain(&slot, &span).boxed() => instance,
                };
                self.held = Some(instance.id.clone());
                Link::claimed(slot.clone(), instance, span)
            }
        };
        let instance = link.instance().clone();
        tokio::select! {
            biased;
            outcome = self.follow_record(&instance) => outcome,
            loss = link.follow() => Outcome::Lost(loss),
        }
    }

    /// Finds the recorded instance, or says how it ended.
    async fn adopt(&mut self, id: &InstanceId) -> Result<Instance, String> {
        self.held = Some(id.clone());
        let (slot, began, mut backoff, mut told) = (&self.slot, Instant::now(), CLOUD_RETRY, None);
        loop {
            let found = slot.shared.parts.compute.find(slot.pod(), id, false).await;
            // The instance of a pod that has just finished may be too new to be listed, and still hold its logs.
            let is_wanted = async || {
                began.elapsed() < slot.shared.parts.settings.archive_time_limit.0 && !wind_up::is_archived(slot).await
            };
            let why = match found {
                Ok(Presence::Running(instance)) => return Ok(instance),
                Ok(Presence::Ended(message)) => return Err(message),
                Ok(Presence::Uncertain) if is_terminal(&slot.pod()) && !is_wanted().await => return Err(String::new()),
                Ok(Presence::Uncertain) => {
                    Some(Cause::new("InstanceUnreachable", format!("Instance {id} is not running")))
                }
                Err(ComputeError::Unverified(cause)) => {
                    if told.replace(cause.clone()).is_none() {
                        tracing::warn!(pod = %slot.uid, "{}", cause.message);
                        slot.event(PodEvent::warning(cause.clone()));
                    }
                    Some(cause)
                }
                Err(error) => {
                    tracing::warn!(instance = %id, error = error_chain(&error), "cannot look up the pod's instance");
                    None
                }
            };
            slot.edit_report(|report| report.unreachable = why);
            backoff.wait().await;
        }
    }

    /// Asks for `instance` to be recorded, and returns when the record says that its time is over.
    async fn follow_record(&self, instance: &Instance) -> Outcome {
        let mut labels = self.slot.pod().metadata.labels.clone();
        loop {
            let step = self.slot.when(|wish| {
                let pod = &wish.desired.pod;
                let replaces = match fate::record(pod, &self.ended) {
                    Record::On(id) if id != instance.id => return Some(Err(Outcome::Outraced)),
                    Record::On(_) if is_terminal(pod) => return Some(Err(Outcome::Concluded)),
                    Record::On(_) => None,
                    Record::Open { .. } if wish.is_ending() => return Some(Err(Outcome::Abandoned)),
                    Record::Open { replaces } => replaces,
                };
                self.slot.edit_report(|report| {
                    report.placement = Some(Placement { id: instance.id.to_string(), replaces });
                    report.ip = Some(instance.ip);
                    report.annotations.insert(annotations::INSTANCE_ID.to_owned(), instance.id.to_string());
                });
                (pod.metadata.labels != labels).then(|| Ok(pod.clone()))
            });
            let relabelled = match step.await {
                Ok(pod) => pod,
                Err(outcome) => return outcome,
            };
            labels.clone_from(&relabelled.metadata.labels);
            // This only brings the instance's tags and groups up to date.
            let _ = self.slot.shared.parts.compute.find(relabelled, &instance.id, false).await;
        }
    }

    /// Makes sure that the lost instance has ended, and returns whether the pod goes on.
    async fn survive(&mut self, loss: Loss) -> bool {
        let slot = self.slot.clone();
        tracing::warn!(pod = %slot.uid, "{}", loss.cause.message);
        slot.shared.lost_instances.inc();
        slot.event(PodEvent::warning(loss.cause.clone()));
        if let Some(id) = self.held.clone() {
            if !loss.has_ended {
                self.release().await;
                self.held = Some(id.clone());
                tokio::select! {
                    () = await_end(&slot, &id) => {}
                    () = stop_overdue(&slot) => {}
                }
            }
            self.ended.truncate(MAX_ENDED - 1);
            self.ended.insert(0, id);
        }
        let (pod, is_ending) = (slot.pod(), slot.wish.borrow().is_ending());
        // If the agent said how the pod ended, that stands.
        let has_outcome = is_ending || slot.report().finished;
        let goes_on = !has_outcome && (fate::moves(&pod) || !loss.may_have_run);
        slot.edit_report(|report| {
            (report.unreachable, report.waiting, report.sandbox_ready) = (None, None, Some(false));
            if goes_on {
                report.containers = status::after_move(&pod, &report.containers);
                (report.placement, report.disruption) = (None, None);
            } else if !has_outcome {
                fate::mark_disrupted(report, &loss.cause);
                report.failure.get_or_insert(loss.cause);
                report.finished = true;
            }
        });
        if goes_on {
            slot.event(PodEvent::normal(Cause::new("Moving", "Starting the pod on a fresh instance")));
        }
        self.release().await;
        goes_on
    }

    async fn release(&mut self) {
        let Some(id) = self.held.clone() else { return };
        wind_up::drain_readers(&self.slot).await;
        let mut backoff = CLOUD_RETRY;
        // The manager goes on trying by itself, but a pod must not be called finished while it may still run.
        while let Err(error) = self.slot.shared.parts.compute.release(&self.slot.uid, &id).await {
            tracing::debug!(instance = %id, error = error_chain(&error), "instance not terminated yet");
            if self.slot.wish.borrow().forgotten || is_terminal(&self.slot.pod()) {
                break;
            }
            backoff.wait().await;
        }
        self.held = None;
        self.slot.edit_report(|report| (report.placement, report.ip) = (None, None));
    }
}

/// Gets an instance for a pod that can run, asking again whenever what decides its shape is edited.
async fn obtain(slot: &Arc<Slot>, span: &Span) -> Instance {
    let parts = &slot.shared.parts;
    if let Some(cause) = spec::refusal(&slot.pod(), parts.agent_port) {
        slot.event(PodEvent::warning(cause.clone()));
        slot.edit_report(|report| report.waiting = Some(cause));
        // None of the fields that are refused can be edited.
        return std::future::pending().await;
    }
    let (for_waiting, for_events) = (Arc::downgrade(slot), Arc::downgrade(slot));
    let progress = Progress::new(
        move |cause| for_waiting.upgrade().map_or((), |slot| slot.edit_report(|report| report.waiting = Some(cause))),
        move |event| for_events.upgrade().map_or((), |slot| slot.event(event)),
    );
    let mut backoff = CLOUD_RETRY;
    loop {
        let pod = slot.pod();
        let edited = slot.until(|wish| {
            let (now, before) = (&wish.desired.pod.metadata, &pod.metadata);
            now.annotations != before.annotations || now.labels != before.labels
        });
        let obtaining = parts.compute.obtain(pod.clone(), progress.clone());
        tokio::select! {
            biased;
            obtained = obtaining.instrument(tracing::info_span!(parent: span, "obtain_instance")) => match obtained {
                Ok(instance) => {
                    slot.edit_report(|report| report.waiting = None);
                    return instance;
                }
                Err(error) => {
                    progress.waiting(Cause::new("InstanceUnavailable", error_chain(&error)));
                    backoff.wait().await;
                }
            },
            () = edited => {}
        }
    }
}

async fn await_end(slot: &Slot, id: &InstanceId) {
    let mut backoff = CLOUD_RETRY;
    while !matches!(slot.shared.parts.compute.find(slot.pod(), id, true).await, Ok(Presence::Ended(_))) {
        backoff.wait().await;
    }
}

/// Returns when the pod should have stopped, and its agent has not said that it has.
async fn stop_overdue(slot: &Slot) {
    let mut stop_by: Instant = slot.when(|wish| wish.stop_by).await;
    while let Ok(sooner) =
        tokio::time::timeout_at(stop_by + STOP_MARGIN, slot.when(|wish| wish.stop_by.filter(|new| *new < stop_by)))
            .await
    {
        stop_by = sooner;
    }
    if slot.report().finished {
        // The instance holds the exit codes until the API server has them.
        std::future::pending::<()>().await;
    }
}
