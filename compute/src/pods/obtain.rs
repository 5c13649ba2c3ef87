//! A pod's wait for an instance. One that could not use it does not ask.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use provider_core::cloud::Backoff;
use provider_core::pod::{Cause, PodEvent};
use provider_core::{Instance, Progress, error_chain};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use tracing::{Instrument, Span};

use super::entry::PodEntry;
use super::volumes::PodVolumes;
use super::{blockers, placement};
use crate::class::Requests;
use crate::class::annotations::CLASS;
use crate::refusal::{lacks_credentials, refusal};

const AWAIT_INPUTS: Duration = Duration::from_secs(10);
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));

/// Gets an instance for a pod that can run, asking again whenever it is edited. Also returns the version that counted.
pub(super) async fn obtain(entry: &Arc<PodEntry>, span: &Span) -> (Instance, Arc<Pod>) {
    let parts = &entry.context.parts;
    if let Some(cause) = refusal(&entry.pod(), parts.volumes.is_some()) {
        entry.event(PodEvent::warning(cause.clone()));
        entry.edit_report(|report| placement::wait(report, cause));
        // None of the fields that are refused can be edited.
        return std::future::pending().await;
    }
    if let Some(cause) = lacks_credentials(&entry.pod()) {
        entry.event(PodEvent::warning(cause));
    }
    let (for_waiting, for_events, volumes_lost) =
        (Arc::downgrade(entry), Arc::downgrade(entry), Arc::new(Notify::new()));
    let tell_lost = volumes_lost.clone();
    let progress = Progress::new(
        move |cause| {
            let Some(entry) = for_waiting.upgrade() else { return };
            entry.edit_report(|report| placement::wait(report, cause));
            if PodVolumes::of(&entry).is_some_and(|volumes| !volumes.hold_while_queued(entry.report().is_queued)) {
                tell_lost.notify_one();
            }
        },
        move |event| for_events.upgrade().map_or((), |entry| entry.event(event)),
    );
    let requests = |pod: &Pod| pod.spec.as_ref().and_then(|spec| Requests::of(spec).ok());
    let mut backoff = RETRY;
    loop {
        await_replacement_turn(entry).await;
        await_startable(entry).await;
        let of_volumes = match PodVolumes::of(entry) {
            Some(volumes) => volumes.acquire().await,
            None => Default::default(),
        };
        let pod = entry.pod();
        let edited = entry.until(|desired| {
            let (now, before) = (&desired.spec.pod.metadata, &pod.metadata);
            now.annotations != before.annotations
                || now.labels != before.labels
                || requests(&desired.spec.pod) != requests(&pod)
                || blockers::find(&desired.spec.inputs).is_some()
        });
        let mut annotated = entry.context.image_sizes.annotate(&pod);
        let inherited = entry.context.originals.class_for(&pod).map(|class| (CLASS.to_owned(), class));
        entry.edit_report(|report| report.annotations.extend(inherited.clone()));
        if !of_volumes.is_empty() || inherited.is_some() {
            Arc::make_mut(&mut annotated).annotations_mut().extend(of_volumes.into_iter().chain(inherited));
        }
        let obtaining = parts.compute.obtain(annotated.clone(), progress.clone());
        tokio::select! {
            biased;
            obtained = obtaining.instrument(tracing::info_span!(parent: span, "obtain_instance")) => match obtained {
                Ok(instance) => {
                    entry.labels_synced(&pod);
                    entry.edit_report(|report| report.waiting = None);
                    return (instance, annotated);
                }
                Err(error) => {
                    progress.waiting(Cause::new("InstanceUnavailable", error_chain(&error)));
                    backoff.wait().await;
                }
            },
            () = edited => {}
            () = volumes_lost.notified() => {}
        }
    }
}

async fn await_replacement_turn(entry: &PodEntry) {
    let Some(time) = entry.context.replacements.next_start(&entry.pod(), Instant::now()) else { return };
    let message = format!("Its owner's pods keep failing, so it waits {} s", (time - Instant::now()).as_secs());
    let cause = Cause::new("ReplacementBackOff", message);
    entry.event(PodEvent::warning(cause.clone()));
    entry.edit_report(|report| placement::wait(report, cause));
    sleep_until(time).await;
    entry.edit_report(|report| report.waiting = None);
}

async fn await_startable(entry: &PodEntry) {
    // Or a launch could be made, and billed, a moment before a Secret turns out to be missing.
    let is_known = entry.until(|desired| !blockers::may_yet_be_found(&desired.spec.inputs));
    let _ = tokio::time::timeout(AWAIT_INPUTS, is_known).await;
    let mut shown = None;
    loop {
        let now = |desired: &super::entry::DesiredState| blockers::find(&desired.spec.inputs);
        let found = match &shown {
            None => now(&entry.desired.borrow()),
            Some(_) => entry.when(|desired| Some(now(desired)).filter(|now| *now != shown)).await,
        };
        entry.edit_report(|report| {
            let is_shown =
                |name: &str| shown.iter().chain(&found).flat_map(|it| &it.containers).any(|it| it.name == name);
            // A pod that has moved keeps its history.
            report.containers.retain(|status| status.restart_count > 0 || !is_shown(&status.name));
            if let Some(blocked) = &found {
                let new =
                    blocked.containers.iter().filter(|new| report.containers.iter().all(|old| old.name != new.name));
                report.containers.extend(new.cloned().collect::<Vec<_>>());
                (report.is_queued, report.sandbox_ready) = (false, Some(blocked.volume.is_none()));
                report.waiting = blocked.volume.clone();
            }
        });
        let Some(blocked) = found else { return };
        entry.volumes.iter().for_each(|state| state.drop_hold());
        blocked.events.iter().for_each(|event| entry.event(event.clone()));
        shown = Some(blocked);
    }
}
