//! The statuses of a pod's containers.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    Container, ContainerState, ContainerStateRunning, ContainerStateTerminated, ContainerStateWaiting, ContainerStatus,
    PodSpec, PodStatus, VolumeMount, VolumeMountStatus,
};

use crate::pod::{PROVISIONING, PodReport};

pub(in crate::kubelet) const CREATING: &str = "ContainerCreating";
const INITIALIZING: &str = "PodInitializing";

pub(in crate::kubelet) fn running(status: &ContainerStatus) -> Option<&ContainerStateRunning> {
    status.state.as_ref()?.running.as_ref()
}

pub(in crate::kubelet) fn terminated(status: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    status.state.as_ref()?.terminated.as_ref()
}

pub(in crate::kubelet) fn has_run(status: &ContainerStatus) -> bool {
    running(status).is_some() || terminated(status).is_some() || last_end(status).is_some()
}

fn last_end(status: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    status.last_state.as_ref()?.terminated.as_ref()
}

pub(super) fn exit_code(status: &ContainerStatus) -> Option<i32> {
    terminated(status).map(|end| end.exit_code)
}

pub(super) fn is_sidecar(spec: &PodSpec, name: &str) -> bool {
    let mut inits = spec.init_containers.iter().flatten();
    inits.any(|init| init.name == name && init.restart_policy.as_deref() == Some("Always"))
}

/// Whether another run may follow this exit: by the container's rules, its own policy or else the pod's.
pub(super) fn may_restart(spec: &PodSpec, name: &str, exit_code: i32) -> bool {
    // An ephemeral container is in neither list.
    let Some(container) = spec.init_containers.iter().flatten().chain(&spec.containers).find(|it| it.name == name)
    else {
        return false;
    };
    let mut rules = container.restart_policy_rules.iter().flatten().filter_map(|rule| rule.exit_codes.as_ref());
    let has_rule =
        rules.any(|codes| codes.values.iter().flatten().any(|code| *code == exit_code) == (codes.operator == "In"));
    has_rule
        || match container.restart_policy.as_deref().or(spec.restart_policy.as_deref()) {
            Some("Never") => false,
            Some("OnFailure") => exit_code != 0,
            _ => true,
        }
}

/// The init containers that the app containers still wait for.
pub(super) fn incomplete_inits<'a>(spec: &PodSpec, status: &'a PodStatus) -> Vec<&'a str> {
    if status.container_statuses.iter().flatten().any(has_run) {
        return Vec::new();
    }
    let is_complete = |init: &ContainerStatus| match is_sidecar(spec, &init.name) {
        true => init.started == Some(true),
        false => exit_code(init) == Some(0),
    };
    status.init_container_statuses.iter().flatten().filter(|init| !is_complete(init)).map(|init| &*init.name).collect()
}

/// Lays the report over the recorded statuses, and gives each container of the spec one.
pub(super) fn merge(status: &mut PodStatus, spec: &PodSpec, report: &PodReport, is_moving: bool) {
    let inits = spec.init_containers.as_deref().unwrap_or_default();
    let first_reason = if inits.is_empty() { CREATING } else { INITIALIZING };
    let merger = Merger { spec, report, is_moving, first_reason, recorded_reason: status.reason.clone() };
    let merge_list = |containers: &[Container], recorded: &mut Option<Vec<ContainerStatus>>, are_inits: bool| {
        let mut list = Vec::with_capacity(containers.len());
        for container in containers {
            let recorded = find(recorded.as_deref(), &container.name);
            let mut next = merger.next(&container.name, &container.image, recorded);
            if are_inits && !is_sidecar(spec, &container.name) {
                next.ready = exit_code(&next) == Some(0);
            }
            // `resources` is left to the provider: without it the API server refuses to resize a running container.
            if next.allocated_resources.is_none() {
                next.allocated_resources = container.resources.as_ref().and_then(|wanted| wanted.requests.clone());
            }
            next.stop_signal = container.lifecycle.as_ref().and_then(|lifecycle| lifecycle.stop_signal.clone());
            add_mounts(&mut next, &container.volume_mounts);
            list.push(next);
        }
        *recorded = (!list.is_empty()).then_some(list);
    };
    merge_list(inits, &mut status.init_container_statuses, true);
    merge_list(&spec.containers, &mut status.container_statuses, false);

    let merger = Merger { first_reason: CREATING, ..merger };
    let ephemeral = spec.ephemeral_containers.iter().flatten().map(|container| {
        let recorded = find(status.ephemeral_container_statuses.as_deref(), &container.name);
        let mut next = merger.next(&container.name, &container.image, recorded);
        next.ready = false;
        add_mounts(&mut next, &container.volume_mounts);
        next
    });
    status.ephemeral_container_statuses = Some(ephemeral.collect::<Vec<_>>()).filter(|list| !list.is_empty());
}

/// Makes the statuses of a finished pod final.
pub(super) fn finalize(status: &mut PodStatus, spec: &PodSpec) {
    // Sidecars that have been stopped no longer show it.
    let was_initialized = status.conditions.iter().flatten().any(|it| it.type_ == "Initialized" && it.status == "True");
    let is_initialized = was_initialized || incomplete_inits(spec, status).is_empty();
    let lists =
        [&mut status.init_container_statuses, &mut status.container_statuses, &mut status.ephemeral_container_statuses];
    for container in lists.into_iter().flatten().flatten().filter(|container| terminated(container).is_none()) {
        if running(container).is_none() && last_end(container).is_some() {
            container.state.clone_from(&container.last_state);
        } else if running(container).is_some() || is_initialized {
            container.state = Some(lost(container));
        }
        (container.ready, container.started) = (false, Some(false));
    }
}

struct Merger<'a> {
    spec: &'a PodSpec,
    report: &'a PodReport,
    is_moving: bool,
    first_reason: &'static str,
    /// The pod's own.
    recorded_reason: Option<String>,
}

impl Merger<'_> {
    fn next(&self, name: &str, image: &Option<String>, recorded: Option<&ContainerStatus>) -> ContainerStatus {
        let reported = find(Some(&self.report.containers), name);
        let is_final = recorded.and_then(exit_code).is_some_and(|code| !may_restart(self.spec, name, code));
        let mut next = match (reported, recorded) {
            // The API server would refuse the whole status.
            (Some(reported), Some(recorded)) if is_final && terminated(reported).is_none() => recorded.clone(),
            (Some(reported), _) => reported.clone(),
            (None, Some(recorded)) if self.is_moving && running(recorded).is_some() => {
                ContainerStatus { state: None, last_state: Some(lost(recorded)), ..recorded.clone() }
            }
            (None, Some(recorded)) => recorded.clone(),
            (None, None) => ContainerStatus { name: name.into(), ..ContainerStatus::default() },
        };
        // `kubectl get pods` shows a container's reason in place of the pod's.
        let cause =
            self.report.waiting.as_ref().filter(|it| self.report.placement.is_none() && it.reason != PROVISIONING);
        let shows_pods_reason = |recorded: &ContainerStatus| {
            let waiting = recorded.state.as_ref().and_then(|state| state.waiting.as_ref());
            waiting.is_some_and(|waiting| cause.is_some() || waiting.reason == self.recorded_reason)
        };
        if reported.is_none() && recorded.is_some_and(shows_pods_reason) {
            next.state = None;
        }
        if next.state.as_ref().is_none_or(|state| *state == ContainerState::default()) {
            let reason = cause.map_or(self.first_reason, |cause| &cause.reason);
            let waiting = ContainerStateWaiting { reason: Some(reason.into()), message: None };
            next.state = Some(ContainerState { waiting: Some(waiting), ..ContainerState::default() });
        }
        if next.image.is_empty() {
            next.image = image.clone().unwrap_or_default();
        }
        let is_running = running(&next).is_some();
        next.ready &= is_running;
        next.started = Some(is_running && next.started.unwrap_or(true));
        next.restart_count = next.restart_count.max(recorded.map_or(0, |recorded| recorded.restart_count));
        next.container_id.take_if(|id| id.is_empty());
        normalize(next.state.get_or_insert_default());
        normalize(next.last_state.get_or_insert_default());
        next
    }
}

fn find<'a>(list: Option<&'a [ContainerStatus]>, name: &str) -> Option<&'a ContainerStatus> {
    list?.iter().find(|status| status.name == name)
}

fn lost(container: &ContainerStatus) -> ContainerState {
    let end = ContainerStateTerminated {
        exit_code: 137,
        reason: Some("ContainerStatusUnknown".into()),
        message: Some("The container could not be located when the pod was terminated".into()),
        container_id: container.container_id.clone(),
        started_at: running(container).and_then(|run| run.started_at.clone()),
        ..ContainerStateTerminated::default()
    };
    ContainerState { terminated: Some(end), ..ContainerState::default() }
}

fn add_mounts(next: &mut ContainerStatus, mounts: &Option<Vec<VolumeMount>>) {
    let describe = |mount: &VolumeMount| {
        let read_only = mount.read_only.filter(|read_only| *read_only);
        let is_recursive = matches!(mount.recursive_read_only.as_deref(), Some("Enabled" | "IfPossible"));
        VolumeMountStatus {
            name: mount.name.clone(),
            mount_path: mount.mount_path.clone(),
            read_only,
            recursive_read_only: read_only.map(|_| if is_recursive { "Enabled" } else { "Disabled" }.into()),
            ..VolumeMountStatus::default()
        }
    };
    if next.volume_mounts.is_none() {
        next.volume_mounts = mounts.as_ref().map(|mounts| mounts.iter().map(describe).collect());
    }
}

/// Gives the state the form in which the API server returns it.
fn normalize(state: &mut ContainerState) {
    let (mut times, mut texts) = (Vec::new(), Vec::new());
    if let Some(waiting) = &mut state.waiting {
        texts.extend([&mut waiting.reason, &mut waiting.message]);
    }
    if let Some(run) = &mut state.running {
        times.push(&mut run.started_at);
    }
    if let Some(end) = &mut state.terminated {
        end.signal.take_if(|signal| *signal == 0);
        times.extend([&mut end.started_at, &mut end.finished_at]);
        texts.extend([&mut end.reason, &mut end.message, &mut end.container_id]);
    }
    for time in times.into_iter().flatten() {
        time.0 = whole_seconds(time.0);
    }
    for text in texts {
        text.take_if(|text| text.is_empty());
    }
}

/// The API server drops fractions of a second, and what is written must read back the same.
pub(super) fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
