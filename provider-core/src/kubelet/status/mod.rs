//! A pod's status, as a pure function of the pod, its provider's report and the time.

mod conditions;
mod containers;
mod phase;
#[cfg(test)]
mod tests;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerStatus, HostIP, Pod, PodIP, PodSpec, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Map, Value, json};

pub(super) use self::conditions::RESIZE_PENDING;
use self::conditions::{is_moving, split};
pub(super) use self::containers::{CREATING, has_run, running, terminated};
use self::containers::{exit_code, is_sidecar, whole_seconds};
pub(super) use self::phase::Phase;
use crate::pod::{Cause, PodReport, is_terminal, recorded_placement};

/// The status that `pod` should have.
pub(super) fn next_status(pod: &Pod, report: &PodReport, now: Timestamp) -> PodStatus {
    let recorded = pod.status.clone().unwrap_or_default();
    let Some(spec) = &pod.spec else { return recorded };
    let says_nothing = *report == PodReport { annotations: report.annotations.clone(), ..PodReport::default() };
    if is_terminal(pod) || !is_about_recorded_machine(pod, report) || (says_nothing && recorded.start_time.is_some()) {
        return recorded;
    }

    let now = whole_seconds(now);
    let mut status = recorded;
    status.observed_generation = pod.metadata.generation;
    if !report.is_queued || report.finished {
        status.start_time.get_or_insert(Time(now));
    }
    if let Some(ip) = report.ip.map(|ip| ip.to_string()) {
        status.pod_ips = Some(vec![PodIP { ip: ip.clone() }]);
        status.host_ips = Some(vec![HostIP { ip: ip.clone() }]);
        status.pod_ip = Some(ip.clone());
        status.host_ip = Some(ip);
    }
    containers::merge(&mut status, spec, report, is_moving(pod, report));

    let is_overdue = deadline(pod).is_some_and(|deadline| {
        now >= deadline && !(report.finished && ended_by_itself_before(deadline, spec, &status))
    });
    let failure = report.failure.clone().or_else(|| is_overdue.then(deadline_exceeded));
    if report.finished {
        containers::finalize(&mut status, spec);
    }
    let phase = phase(spec, &status, report.finished, failure.is_some());
    status.phase = Some(phase.as_str().into());
    let cause = if report.finished { failure } else { report.waiting.clone() };
    (status.reason, status.message) = split(cause);
    conditions::update(&mut status, pod, spec, report, now);
    status
}

/// The status of a pod that will never be started. It lists no containers, so that kubectl shows the reason.
pub(super) fn refused_status(pod: &Pod, cause: Cause) -> PodStatus {
    let mut status = pod.status.clone().unwrap_or_default();
    if !is_terminal(pod) {
        let phase = if pod.metadata.deletion_timestamp.is_some() { Phase::Failed } else { Phase::Pending };
        status.phase = Some(phase.as_str().into());
        status.observed_generation = pod.metadata.generation;
        (status.reason, status.message) = split(Some(cause));
    }
    status
}

/// The status of the pod that a DaemonSet makes for a virtual node. Nothing runs, but a rollout waits until it is Ready.
/// It has no address, so no Service sends to it.
pub(super) fn daemon_set_status(pod: &Pod, cause: Cause, now: Timestamp) -> PodStatus {
    let mut status = refused_status(pod, cause.clone());
    let is_live = !is_terminal(pod) && pod.metadata.deletion_timestamp.is_none();
    if is_live {
        status.phase = Some(Phase::Running.as_str().into());
    }
    conditions::set_ready(&mut status, pod, is_live, cause, whole_seconds(now));
    status
}

/// False for a report about a machine that lost the race to be recorded, which must be ignored.
pub(super) fn is_about_recorded_machine(pod: &Pod, report: &PodReport) -> bool {
    match (recorded_placement(pod), &report.placement) {
        (Some(recorded), Some(placement)) => {
            placement.id == recorded || placement.replaces.as_deref() == Some(recorded)
        }
        _ => true,
    }
}

/// When `activeDeadlineSeconds` runs out.
pub(super) fn deadline(pod: &Pod) -> Option<Timestamp> {
    let seconds = pod.spec.as_ref()?.active_deadline_seconds?;
    pod.status.as_ref()?.start_time.as_ref()?.0.checked_add(SignedDuration::from_secs(seconds)).ok()
}

pub(super) fn deadline_exceeded() -> Cause {
    Cause::new("DeadlineExceeded", "Pod was active on the node longer than the specified deadline")
}

/// The fields in which `next` differs from `recorded`, as the body of a merge patch.
pub(super) fn difference(recorded: Option<&PodStatus>, next: &PodStatus) -> Map<String, Value> {
    if recorded == Some(next) {
        return Map::new();
    }
    let fields = |status: Value| if let Value::Object(fields) = status { fields } else { Map::new() };
    let mut changed = fields(json!(next));
    for (name, old) in fields(json!(recorded)) {
        if *changed.entry(&name).or_insert(Value::Null) == old {
            changed.remove(&name);
        }
    }
    changed
}

fn phase(spec: &PodSpec, status: &PodStatus, is_finished: bool, has_failed: bool) -> Phase {
    let mut apps = status.container_statuses.iter().flatten();
    if is_finished {
        let has_succeeded = !has_failed && apps.all(|app| exit_code(app) == Some(0));
        return if has_succeeded { Phase::Succeeded } else { Phase::Failed };
    }
    let has_started = Phase::of(Some(status)) == Phase::Running
        || (containers::incomplete_inits(spec, status).is_empty() && apps.all(has_run));
    if has_started { Phase::Running } else { Phase::Pending }
}

/// Whether the pod finished before its deadline, even if that is seen only after it.
fn ended_by_itself_before(deadline: Timestamp, spec: &PodSpec, status: &PodStatus) -> bool {
    let is_done = |container: &ContainerStatus| {
        terminated(container).is_some_and(|end| {
            !containers::may_restart(spec, &container.name, end.exit_code)
                && end.finished_at.as_ref().is_some_and(|time| time.0 < deadline)
        })
    };
    let mut inits = status.init_container_statuses.iter().flatten().filter(|init| !is_sidecar(spec, &init.name));
    inits.any(|init| is_done(init) && exit_code(init) != Some(0))
        || status.container_statuses.iter().flatten().all(is_done)
}
