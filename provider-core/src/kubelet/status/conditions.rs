//! The conditions that a kubelet owns. All others are left as they are.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodCondition, PodSpec, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::containers::{has_run, incomplete_inits, is_sidecar};
use super::phase::Phase;
use crate::pod::{Cause, PLACED_CONDITION, PodReport, Resize, recorded_placement};

const SANDBOX_READY: &str = "PodReadyToStartContainers";
const READY: &str = "Ready";
const DISRUPTED: &str = "DisruptionTarget";
pub(in crate::kubelet) const RESIZE_PENDING: &str = "PodResizePending";
const RESIZE_IN_PROGRESS: &str = "PodResizeInProgress";

/// Brings the conditions in line with the rest of `status`, whose phase and containers are already up to date.
pub(super) fn update(status: &mut PodStatus, pod: &Pod, spec: &PodSpec, report: &PodReport, now: Timestamp) {
    let list = status.conditions.take().unwrap_or_default();
    let mut conditions = Conditions { list, generation: pod.metadata.generation, now };
    let phase = Phase::of(Some(status));
    let ending = match phase {
        Phase::Succeeded => Some(Cause::new("PodCompleted", "")),
        Phase::Failed => Some(Cause::new("PodFailed", "")),
        Phase::Pending | Phase::Running => None,
    };

    let has_sandbox = report.sandbox_ready.unwrap_or_else(|| {
        !is_moving(pod, report) && (conditions.is_true(SANDBOX_READY) || report.containers.iter().any(has_run))
    });
    conditions.set(SANDBOX_READY, has_sandbox && ending.is_none(), None);

    let incomplete = incomplete_inits(spec, status);
    if incomplete.is_empty() || conditions.is_true("Initialized") {
        conditions.set("Initialized", true, ending.clone().filter(|_| phase == Phase::Succeeded));
    } else {
        let message = format!("containers with incomplete status: [{}]", incomplete.join(" "));
        conditions.set("Initialized", false, Some(Cause::new("ContainersNotInitialized", message)));
    }

    let containers_unready = ending.clone().or_else(|| unready_containers(spec, status));
    let unready = ending
        .or_else(|| report.unreachable.clone())
        .or_else(|| report.disruption.clone())
        .or_else(|| containers_unready.clone())
        .or_else(|| conditions.unmet_readiness_gates(spec));
    // Recorded statuses are no proof that a pod that was marked not Ready has come back.
    if unready.is_some() || !report.containers.is_empty() || conditions.is_true(READY) {
        conditions.set(READY, unready.is_none(), unready);
    }
    conditions.set("ContainersReady", containers_unready.is_none(), containers_unready);
    conditions.set("PodScheduled", true, None);

    if let Some(placement) = &report.placement {
        conditions.set(PLACED_CONDITION, true, Some(Cause::new("Placed", &placement.id)));
        if recorded_placement(pod) != Some(placement.id.as_str()) && report.disruption.is_none() {
            conditions.end_own_disruption();
        }
    }
    if let Some(cause) = &report.disruption {
        conditions.set(DISRUPTED, true, Some(cause.clone()));
    }
    if !report.containers.is_empty() {
        conditions.set_resize(report.resize.as_ref().filter(|_| !report.finished));
    }
    status.conditions = Some(conditions.list);
}

pub(super) fn set_ready(status: &mut PodStatus, pod: &Pod, is_ready: bool, cause: Cause, now: Timestamp) {
    let list = status.conditions.take().unwrap_or_default();
    let mut conditions = Conditions { list, generation: pod.metadata.generation, now };
    conditions.set(READY, is_ready, Some(cause));
    status.conditions = Some(conditions.list);
}

fn unready_containers(spec: &PodSpec, status: &PodStatus) -> Option<Cause> {
    let sidecars = status.init_container_statuses.iter().flatten().filter(|init| is_sidecar(spec, &init.name));
    let all = sidecars.chain(status.container_statuses.iter().flatten());
    let names: Vec<_> = all.filter(|container| !container.ready).map(|container| &*container.name).collect();
    let message = format!("containers with unready status: [{}]", names.join(" "));
    (!names.is_empty()).then(|| Cause::new("ContainersNotReady", message))
}

struct Conditions {
    list: Vec<PodCondition>,
    generation: Option<i64>,
    now: Timestamp,
}

impl Conditions {
    fn status(&self, type_: &str) -> Option<&str> {
        self.list.iter().find(|condition| condition.type_ == type_).map(|condition| &*condition.status)
    }

    fn is_true(&self, type_: &str) -> bool {
        self.status(type_) == Some("True")
    }

    fn set(&mut self, type_: &str, holds: bool, cause: Option<Cause>) {
        let (reason, message) = split(cause);
        let mut next = PodCondition {
            type_: type_.into(),
            status: if holds { "True" } else { "False" }.into(),
            reason,
            message,
            observed_generation: self.generation,
            last_transition_time: Some(Time(self.now)),
            last_probe_time: None,
        };
        match self.list.iter_mut().find(|condition| condition.type_ == type_) {
            Some(condition) => {
                if condition.status == next.status && condition.last_transition_time.is_some() {
                    next.last_transition_time = condition.last_transition_time.take();
                }
                *condition = next;
            }
            None => self.list.push(next),
        }
    }

    /// These two conditions are never false: they are there or not.
    fn set_resize(&mut self, resize: Option<&Resize>) {
        let shown = resize.map(|resize| match resize {
            Resize::Infeasible(message) => (RESIZE_PENDING, Some(Cause::new("Infeasible", message))),
            Resize::Deferred(message) => (RESIZE_PENDING, Some(Cause::new("Deferred", message))),
            Resize::InProgress => (RESIZE_IN_PROGRESS, None),
            Resize::Failing(message) => (RESIZE_IN_PROGRESS, Some(Cause::new("Error", message))),
        });
        let is_shown = |type_: &str| shown.as_ref().is_some_and(|(shown, _)| *shown == type_);
        self.list.retain(|it| is_shown(&it.type_) || ![RESIZE_PENDING, RESIZE_IN_PROGRESS].contains(&&*it.type_));
        if let Some((type_, cause)) = shown {
            self.set(type_, true, cause);
        }
    }

    /// The control plane resets a stale `DisruptionTarget`, unless it has this reason.
    fn end_own_disruption(&mut self) {
        let mut disruptions = self.list.iter().filter(|condition| condition.type_ == DISRUPTED);
        if disruptions.any(|condition| condition.reason.as_deref() == Some("TerminationByKubelet")) {
            self.set(DISRUPTED, false, None);
        }
    }

    fn unmet_readiness_gates(&self, spec: &PodSpec) -> Option<Cause> {
        let gates = spec.readiness_gates.iter().flatten().map(|gate| &gate.condition_type);
        let problems: Vec<_> = gates
            .filter_map(|gate| match self.status(gate) {
                Some("True") => None,
                Some(other) => Some(format!("the status of pod readiness gate {gate:?} is not \"True\", but {other}")),
                None => Some(format!("corresponding condition of pod readiness gate {gate:?} does not exist.")),
            })
            .collect();
        (!problems.is_empty()).then(|| Cause::new("ReadinessGatesNotReady", problems.join(", ")))
    }
}

/// The reason and the message. The API server drops empty text, and what is written must read back the same.
pub(super) fn split(cause: Option<Cause>) -> (Option<String>, Option<String>) {
    let (reason, message) = cause.map(|cause| (cause.reason, cause.message)).unzip();
    (reason.filter(|text| !text.is_empty()), message.filter(|text| !text.is_empty()))
}

/// Whether the report places the pod on another machine than the recorded one.
pub(super) fn is_moving(pod: &Pod, report: &PodReport) -> bool {
    recorded_placement(pod).zip(report.placement.as_ref()).is_some_and(|(recorded, placement)| placement.id != recorded)
}
