//! Keeps a failed pod's instance for `node-agent debug`.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use provider_core::InstanceId;
use provider_core::pod::{Cause, PodEvent, has_succeeded, is_terminal};
use tokio::time::sleep;

use super::ending::finished_at;
use super::entry::{PodEntry, Source};
use super::network;
use super::restarting::patiently;
use crate::agent::Agent;
use crate::class::annotations::{self, KEPT_UNTIL};
use crate::fleet::Meter;

/// It follows from the pod alone, and so is the same after a restart. Neither an agent's clock nor an edit of the
/// annotation can make it later.
fn end_of_keeping(pod: &Pod, length: Duration, failed_by: Timestamp) -> Option<Timestamp> {
    let has_failed = is_terminal(pod) && !has_succeeded(pod) && pod.metadata.deletion_timestamp.is_none();
    let end = finished_at(pod).filter(|_| has_failed)?.min(failed_by).checked_add(length).ok()?;
    Some(annotations::get(pod, KEPT_UNTIL).and_then(|it| it.parse().ok()).map_or(end, |shown| end.min(shown)))
}

/// Returns when the instance of a finished pod may go. Until then, its logs are read from the archive.
pub(super) async fn keep_if_failed(entry: &PodEntry, id: Option<&InstanceId>) {
    let source = entry.source.borrow().clone();
    if let (Source::Agent(agent), Some(meter), Some(id)) = (source, &entry.context.parts.meter, id)
        && !has_succeeded(&entry.pod())
    {
        entry.source.send_replace(Source::Kept(agent.clone()));
        tokio::select! {
            biased;
            () = entry.until(|desired| desired.spec.pod.metadata.deletion_timestamp.is_some()) => {}
            () = keep(entry, &*agent, meter, id) => {}
        }
    }
    entry.source.send_replace(Source::Archive);
    entry.edit_report(|report| report.is_kept = false);
}

async fn keep(entry: &PodEntry, agent: &dyn Agent, meter: &Meter, id: &InstanceId) {
    let (clock, mut classes, mut updates) = (entry.context.parts.clock, meter.watch(), entry.desired.subscribe());
    let failed_by = clock.now();
    let find_end = async || {
        let length = meter.context_of(id).await?.spec.keep_failed_for?.0;
        end_of_keeping(&entry.pod(), length, failed_by).filter(|end| clock.now() < *end)
    };
    let Some(first_end) = find_end().await else { return };
    // Something other than its agent may have failed the pod.
    if patiently(|| agent.stop(&entry.uid, Duration::ZERO)).await.is_err() {
        return;
    }
    let show = |end: Timestamp| {
        entry.edit_report(|report| {
            (report.is_kept, report.finished) = (true, true);
            report.annotations.insert(KEPT_UNTIL.to_owned(), format!("{end:.0}"));
        });
    };
    show(first_end);
    if !entry.was_adopted_finished {
        let message = format!("Instance {id} is kept until {first_end:.0}, for node-agent debug");
        entry.event(PodEvent::normal(Cause::new("InstanceKept", message)));
    }
    let follow_end = async {
        while let Some(end) = find_end().await {
            show(end);
            tokio::select! {
                biased;
                _ = classes.changed() => {}
                _ = updates.changed() => {}
                () = sleep(clock.until(end)) => return,
            }
        }
    };
    tokio::select! {
        biased;
        () = meter.keep(id, clock.until(first_end)) => {
            let message = format!("Instance {id} has given way to a waiting pod, or was ended");
            entry.event(PodEvent::normal(Cause::new("InstanceNotKept", message)));
            show(clock.now());
        }
        () = follow_end => {}
        // A command among the pod's files is under its NetworkPolicy.
        never = network::sync(entry, agent) => match never {},
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pods::fixtures::pod;

    #[test]
    fn neither_the_agent_nor_an_annotation_makes_the_end_later() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let end = |phase: &str, finished: i64, shown: Option<i64>| {
            let state = json!({"terminated": {"exitCode": 1, "finishedAt": at(finished)}});
            let status =
                json!({"name": "c", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state});
            let annotations = shown.map(|shown| json!({KEPT_UNTIL: at(shown)}));
            let pod = pod(
                json!({"metadata": {"annotations": annotations}, "status": {"phase": phase, "containerStatuses": [status]}}),
            );
            end_of_keeping(&pod, Duration::from_secs(60), at(100)).map(Timestamp::as_second)
        };
        assert_eq!([end("Failed", 90, None), end("Failed", 9000, None)], [Some(150), Some(160)]);
        assert_eq!([end("Failed", 90, Some(120)), end("Failed", 90, Some(9000))], [Some(120), Some(150)]);
        assert_eq!([end("Succeeded", 90, None), end("Running", 90, None)], [None, None]);
    }
}
