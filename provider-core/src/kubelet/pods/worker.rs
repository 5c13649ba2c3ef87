//! The one task that acts for a pod. Each pass reads the present state anew.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::OptionFuture;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::ResourceExt;
use tokio::time::{Instant, sleep_until};

use super::context::WorkerContext;
use super::store::PodEntry;
use super::writer::Writer;
use crate::kubelet::inputs::{Environment, InputResolver};
use crate::kubelet::observed::UnknownFields;
use crate::kubelet::status::{self, Phase};
use crate::pod::{Cause, DesiredPod, LifecycleError, PodEvent, PodReport, Removal, is_terminal, recorded_placement};
use crate::requests::{RETRY, RequestError};
use crate::{GaugeGuard, error_chain};

/// For this long, a new pod's status is written only if the start depends on it or it has left Pending. Writes are
/// made one at a time, so one that says "still starting" would hold up the one that says Ready.
const STATUS_DELAY: Duration = Duration::from_millis(400);
/// The same, while other pods' writes are queued.
const STATUS_DELAY_IN_BURST: Duration = Duration::from_secs(10);
/// How long past its grace period a pod that the API server no longer has may take to stop.
const STOP_MARGIN: Duration = Duration::from_secs(30);
const REREAD_INTERVAL: Duration = Duration::from_secs(5);
const REMOVAL_RETRY: Duration = Duration::from_secs(10);
const DEFAULT_GRACE_SECONDS: i64 = 30;
/// Longer grace periods would overflow when they are added to a time.
const LONGEST_GRACE_SECONDS: i64 = 10 * 365 * 24 * 3600;

#[derive(Debug, thiserror::Error)]
enum SyncError {
    #[error("a request to the API server failed")]
    Request(#[from] RequestError),
    #[error("the provider failed")]
    Provider(#[from] LifecycleError),
    #[error("the pass panicked")]
    Panicked,
}

enum Next {
    /// Wait for a change, or until this time.
    Wait(Option<Instant>),
    Exit,
}

pub(super) struct Worker {
    context: Arc<WorkerContext>,
    entry: Arc<PodEntry>,
    writer: Writer,
    inputs: InputResolver,
    /// What the provider last accepted.
    accepted: Option<DesiredPod>,
    /// The shortest grace period that the provider has been given.
    stop_grace: Option<Duration>,
    /// What was last asked of the API server, and when to ask again.
    removal: Option<(Removal, Instant)>,
    forget_at: Option<Instant>,
    /// When a pod that is new to the node, and not yet Running, was first seen.
    starting_since: Option<Instant>,
    phase_gauge: Option<GaugeGuard>,
}

impl Worker {
    pub(super) fn new(context: Arc<WorkerContext>, environment: Arc<Environment>, entry: Arc<PodEntry>) -> Self {
        let is_new = !has_started(&entry.read().pod);
        Self {
            writer: Writer::new(context.clone(), entry.clone()),
            inputs: InputResolver::new(environment),
            context,
            entry,
            accepted: None,
            stop_grace: None,
            removal: None,
            forget_at: None,
            starting_since: is_new.then(Instant::now),
            phase_gauge: None,
        }
    }

    pub(super) async fn run(mut self) {
        let mut backoff = RETRY;
        loop {
            // Boxed, so that an idle worker does not hold the memory of a pass.
            let outcome = AssertUnwindSafe(Box::pin(self.sync())).catch_unwind().await;
            let wake_at = match outcome.unwrap_or(Err(SyncError::Panicked)) {
                Ok(Next::Exit) => break,
                Ok(Next::Wait(time)) => {
                    backoff = RETRY;
                    time
                }
                Err(error) => {
                    let pod = self.entry.read().pod;
                    let (namespace, error) = (pod.namespace(), error_chain(&error));
                    tracing::warn!(namespace, pod = pod.name_any(), error, "cannot sync the pod; will try again");
                    self.context.metrics.sync_failures.inc();
                    Some(Instant::now() + backoff.step())
                }
            };
            tokio::select! {
                biased;
                () = self.entry.wake.notified() => {}
                () = self.inputs.changed() => {}
                Some(()) = OptionFuture::from(wake_at.map(sleep_until)) => {}
            }
            tokio::task::consume_budget().await;
        }
        self.context.store.remove(&self.entry.uid);
    }

    async fn sync(&mut self) -> Result<Next, SyncError> {
        let mut state = self.entry.read();
        if state.is_stale && !state.is_gone {
            // Only the watch may declare a pod gone: a proxy in front of the API server can answer 404 too.
            if !self.writer.reread(&state.pod).await? {
                return Ok(Next::Wait(Some(Instant::now() + REREAD_INTERVAL)));
            }
            state = self.entry.read();
        }
        let pod = state.pod;
        if state.is_gone {
            return self.teardown(&pod).await;
        }
        self.update_metrics(&pod);
        if let Some(cause) = refusal(&pod, &state.unknown).filter(|_| self.accepted.is_none()) {
            return self.refuse(&pod, cause).await;
        }

        let synced = self.sync_to_provider(&pod, &state.unknown).await;
        if let (Err(error), None) = (&synced, &self.accepted) {
            self.report_rejection(&pod, error).await?;
        } else {
            let next = self.sync_status(&pod).await?;
            if synced.is_ok() {
                return Ok(next);
            }
        }
        synced?;
        Ok(Next::Wait(None))
    }

    fn update_metrics(&mut self, pod: &Pod) {
        let phase = Phase::of(pod.status.as_ref());
        self.phase_gauge = Some(GaugeGuard::new(self.context.metrics.pods_in(phase)));
        let since = self.starting_since.take_if(|_| phase != Phase::Pending);
        if let (Some(since), Phase::Running) = (since, phase) {
            self.context.metrics.start_seconds.observe(since.elapsed().as_secs_f64());
        }
    }

    /// Gives the provider the pod and its inputs, if either has changed.
    async fn sync_to_provider(&mut self, pod: &Arc<Pod>, unknown: &UnknownFields) -> Result<(), LifecycleError> {
        let (inputs, warnings) = self.inputs.resolve(&self.context.inputs, pod, unknown);
        warnings.into_iter().for_each(|warning| self.context.record(pod, warning));
        let desired = DesiredPod::new(self.entry.uid.clone(), pod.clone(), inputs);
        let outcome = match &self.accepted {
            Some(old) if Arc::ptr_eq(&old.pod, pod) && Arc::ptr_eq(&old.inputs, &desired.inputs) => return Ok(()),
            Some(_) => self.context.provider.update_pod(desired.clone()).await,
            None => self.context.provider.create_pod(desired.clone()).await,
        };
        self.reset_if_not_found(outcome)?;
        self.accepted = Some(desired);
        Ok(())
    }

    /// A provider that has lost the pod is given it anew.
    fn reset_if_not_found<T>(&mut self, outcome: Result<T, LifecycleError>) -> Result<T, LifecycleError> {
        if matches!(outcome, Err(LifecycleError::NotFound(_))) {
            (self.accepted, self.stop_grace) = (None, None);
        }
        outcome
    }

    /// Stops the pod if it is due, and records what the provider reports.
    async fn sync_status(&mut self, pod: &Pod) -> Result<Next, SyncError> {
        let mut report = self.report().await?;
        let now = self.context.clock.now();
        let deadline = status::deadline(pod).filter(|_| !is_terminal(pod));
        let is_overdue = deadline.is_some_and(|deadline| now >= deadline);
        let is_deleted = pod.metadata.deletion_timestamp.is_some();
        // The pod garbage collector, too, writes terminal phases.
        if !report.finished && (is_deleted || is_overdue || is_terminal(pod)) {
            if is_overdue && self.stop_grace.is_none() {
                self.context.record(pod, PodEvent::normal(status::deadline_exceeded()));
            }
            self.stop(pod).await?;
            report = self.report().await?;
        }
        if !status::is_about_recorded_machine(pod, &report) {
            report = PodReport::default();
        }
        if self.inputs.begin_answering(&self.context.inputs, pod, &report.env_requests) {
            // Its own labels and annotations are sources too.
            self.entry.mark_stale();
        }

        let next = status::next_status(pod, &report, now);
        let delayed_until =
            self.starting_since.and_then(|since| delay_end(since, Instant::now(), self.context.requests.is_full()));
        if delayed_until.is_some() && can_wait(pod, &report, &next) {
            return Ok(Next::Wait(delayed_until));
        }
        self.store(pod, &next, &report.annotations).await?;
        let time_left = deadline.filter(|_| !is_overdue).map(|deadline| self.context.clock.until(deadline));
        let removal_due = match report.removal.filter(|_| !is_deleted && !is_terminal(pod)) {
            Some(removal) => Some(self.remove(pod, removal).await),
            None => None,
        };
        Ok(Next::Wait(time_left.map(|left| Instant::now() + left).into_iter().chain(removal_due).min()))
    }

    /// Returns when to ask again, if the pod is not being deleted by then.
    async fn remove(&mut self, pod: &Pod, removal: Removal) -> Instant {
        if let Some((_, due)) = self.removal.filter(|(asked, due)| *asked == removal && Instant::now() < *due) {
            return due;
        }
        if let Err(error) = self.writer.remove(pod, removal).await {
            self.context.record(pod, PodEvent::warning(Cause::new("FailedEviction", error_chain(&error))));
        }
        self.removal.insert((removal, Instant::now() + REMOVAL_RETRY)).1
    }

    async fn report(&mut self) -> Result<PodReport, LifecycleError> {
        let outcome = self.context.provider.pod_status(&self.entry.uid).await;
        self.reset_if_not_found(outcome)
    }

    async fn stop(&mut self, pod: &Pod) -> Result<(), LifecycleError> {
        let grace = grace_period(pod);
        if self.stop_grace.is_none_or(|given| grace < given) {
            let outcome = self.context.provider.delete_pod(&self.entry.uid, grace).await;
            self.reset_if_not_found(outcome)?;
            self.stop_grace = Some(grace);
        }
        Ok(())
    }

    /// Writes the status, and lets a deleted pod go once its terminal phase is stored.
    async fn store(
        &mut self,
        pod: &Pod,
        status: &PodStatus,
        annotations: &BTreeMap<String, String>,
    ) -> Result<(), RequestError> {
        let is_stored = self.writer.write(pod, status, annotations).await?;
        if is_stored && is_terminal(pod) && pod.metadata.deletion_timestamp.is_some() {
            self.writer.delete(pod).await?;
        }
        Ok(())
    }

    async fn refuse(&mut self, pod: &Pod, cause: Cause) -> Result<Next, SyncError> {
        let status = match is_of_daemon_set(pod) {
            true => status::daemon_set_status(pod, cause.clone(), self.context.clock.now()),
            false => status::refused_status(pod, cause.clone()),
        };
        self.store(pod, &status, &BTreeMap::new()).await?;
        let reason = |pod: &Pod| pod.status.as_ref().and_then(|status| status.reason.clone());
        if reason(pod) != reason(&self.entry.read().pod) {
            self.context.record(pod, PodEvent::warning(cause));
        }
        Ok(Next::Wait(None))
    }

    /// Tells the pod's owner why the provider has not accepted it. One that has never run can still be ended.
    async fn report_rejection(&mut self, pod: &Pod, error: &LifecycleError) -> Result<(), RequestError> {
        let cause = Cause::new("ProviderFailed", error_chain(error));
        self.context.record(pod, PodEvent::warning(cause.clone()));
        let may_be_running = recorded_placement(pod).is_some() || Phase::of(pod.status.as_ref()) == Phase::Running;
        if may_be_running && !is_terminal(pod) {
            return Ok(());
        }
        let now = self.context.clock.now();
        let finished = pod.metadata.deletion_timestamp.is_some() || status::deadline(pod).is_some_and(|end| now >= end);
        // Each write wakes the worker, so a message that differs every time would defeat the back-off.
        if !finished && pod.status.as_ref().is_some_and(|status| status.reason.as_ref() == Some(&cause.reason)) {
            return Ok(());
        }
        let report = PodReport { finished, waiting: Some(cause), ..PodReport::default() };
        self.store(pod, &status::next_status(pod, &report, now), &BTreeMap::new()).await
    }

    /// Ends a pod that the API server no longer has.
    async fn teardown(&mut self, pod: &Pod) -> Result<Next, SyncError> {
        self.phase_gauge = None;
        self.inputs.release();
        if is_of_daemon_set(pod) {
            return Ok(Next::Exit);
        }
        let forget_at = *self.forget_at.get_or_insert_with(|| Instant::now() + grace_period(pod) + STOP_MARGIN);
        if Instant::now() < forget_at {
            match self.has_stopped(pod).await {
                Ok(false) => return Ok(Next::Wait(Some(forget_at))),
                Ok(true) | Err(LifecycleError::NotFound(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        match self.context.provider.forget_pod(&self.entry.uid).await {
            Ok(()) | Err(LifecycleError::NotFound(_)) => Ok(Next::Exit),
            Err(error) => Err(error.into()),
        }
    }

    async fn has_stopped(&mut self, pod: &Pod) -> Result<bool, LifecycleError> {
        if self.report().await.is_ok_and(|report| report.finished) {
            return Ok(true);
        }
        self.stop(pod).await?;
        Ok(self.report().await?.finished)
    }
}

/// When to look again at a status that can wait; none if it has waited long enough.
fn delay_end(since: Instant, now: Instant, is_busy: bool) -> Option<Instant> {
    if now < since + STATUS_DELAY {
        return Some(since + STATUS_DELAY);
    }
    (is_busy && now < since + STATUS_DELAY_IN_BURST).then(|| now + STATUS_DELAY)
}

/// Whether writing `next` can be put off without delaying the pod's start.
fn can_wait(pod: &Pod, report: &PodReport, next: &PodStatus) -> bool {
    Phase::of(Some(next)) == Phase::Pending
        && next.pod_ip.as_ref() == pod.status.as_ref().and_then(|status| status.pod_ip.as_ref())
        && report.placement.as_ref().is_none_or(|placement| recorded_placement(pod) == Some(&placement.id))
}

/// Why the pod is not given to the provider. One that has started belongs to the provider whatever it has become.
fn refusal(pod: &Pod, unknown: &UnknownFields) -> Option<Cause> {
    let message = "nothing runs for this pod, as a virtual node has no machine; it is Ready only so that rollouts go on. \
                   To run the DaemonSet beside each pod, name it in an InstanceClass";
    let of_daemon_set = is_of_daemon_set(pod).then(|| Cause::new("DaemonSetNotSupported", message));
    of_daemon_set.or_else(|| unknown.refusal().filter(|_| !has_started(pod)))
}

fn has_started(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| status.start_time.is_some())
}

pub(in crate::kubelet) fn is_of_daemon_set(pod: &Pod) -> bool {
    !has_started(pod)
        && pod.owner_references().iter().any(|owner| owner.kind == "DaemonSet" && owner.controller == Some(true))
}

fn grace_period(pod: &Pod) -> Duration {
    let usual = pod.spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds);
    let seconds = pod.metadata.deletion_grace_period_seconds.or(usual).unwrap_or(DEFAULT_GRACE_SECONDS);
    Duration::from_secs(seconds.clamp(0, LONGEST_GRACE_SECONDS).unsigned_abs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_that_can_wait_does_so_for_longer_in_a_burst() {
        let since = Instant::now();
        let at = |millis| since + Duration::from_millis(millis);
        for (now, is_busy, end) in
            [(100, false, Some(400)), (400, false, None), (900, true, Some(1300)), (10_000, true, None)]
        {
            assert_eq!(delay_end(since, at(now), is_busy), end.map(at), "{now} ms");
        }
    }

    #[test]
    fn an_unknown_field_refuses_only_a_pod_that_has_not_started() {
        let is_refused = |status| {
            let pod = serde_json::json!({"spec": {"novel": true}, "status": status});
            let crate::kubelet::observed::ObservedPod { pod, unknown } = serde_json::from_value(pod).unwrap();
            refusal(&pod, &unknown).is_some()
        };
        assert!(
            is_refused(serde_json::json!({})) && !is_refused(serde_json::json!({"startTime": "2026-01-01T00:00:00Z"}))
        );
    }
}
