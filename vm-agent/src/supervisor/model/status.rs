//! The pod as the controller sees it.

use vm_agent_proto::v1::container_state::State;
use vm_agent_proto::v1::{self, Container, ContainerKind, RestartPolicy};

use super::disruption::shutting_down;
use super::eviction::disk_full;
use super::messages::NetworkState;
use super::order::succeeded;
use super::pod::{PodModel, container, reference};
use crate::state::record::{Cause, End, Event, Run};

/// All termination messages of a pod share this much.
const POD_MESSAGE_BYTES: usize = 12 << 10;

/// A container's state, and the run that is shown as the one before.
type Shown<'a> = (State, Option<&'a Run>);

impl PodModel {
    /// The status, with no sequence number.
    pub fn status(&self) -> v1::PodStatus {
        let record = &self.record;
        let containers = if self.spec.generation == 0 {
            record.containers.keys().map(|name| self.container_status(name)).collect()
        } else {
            self.spec.containers.iter().map(|container| self.container_status(&container.name)).collect()
        };
        v1::PodStatus {
            sequence: 0,
            generation: self.spec.generation,
            pod_uid: record.pod_uid.clone().unwrap_or_default(),
            sandbox_ready: self.sandbox.ready && !record.finished,
            containers,
            finished: record.finished,
            failure: record.failure.clone().map(Into::into),
            interruption: record.interruption.clone().map(Into::into),
            eviction: self.eviction().cloned().map(Into::into),
            policy: match self.sandbox.network {
                NetworkState::Unenforceable => v1::PolicyState::Unenforceable.into(),
                _ => v1::PolicyState::Enforced.into(),
            },
            unfitting_image_bytes: record
                .failure
                .as_ref()
                .map_or(0, |it| it.image_bytes)
                .max(self.sandbox.unfitting_image_bytes),
            volume_sizes: (self.sandbox.volume_sizes.iter())
                .filter_map(|(name, size)| Some(v1::VolumeSize { name: name.clone(), bytes: *size.as_ref().ok()? }))
                .collect(),
            peak_memory_bytes: (record.containers.values().flat_map(|it| it.latest.iter().chain(&it.previous)))
                .filter_map(|run| run.end.as_ref()?.pod_peak_memory_bytes)
                .max()
                .unwrap_or(0),
            events: record.events.iter().map(event).collect(),
            problem: self.problem().filter(|_| !record.finished).map(Into::into),
        }
    }

    /// The run that `ContainerStatus.last` describes.
    pub fn last_run(&self, name: &str) -> Option<&Run> {
        self.shown(name).1
    }

    pub(super) fn problem(&self) -> Option<Cause> {
        if self.disruption.shutdown_by.is_some() {
            return Some(shutting_down());
        }
        let waits = self.work.values().filter_map(|work| work.preparation.waiting.as_ref());
        let no_space = waits.chain(&self.sandbox.problem).any(|cause| cause.disk_full);
        if no_space || self.sandbox.disk_full {
            Some(disk_full())
        } else {
            self.sandbox.problem.clone().or_else(|| self.network_problem())
        }
    }

    fn container_status(&self, name: &str) -> v1::ContainerStatus {
        let container = container(&self.spec, name);
        let history = self.history(name);
        let (latest, live) = (history.latest.as_ref(), history.live());
        let (state, last) = self.shown(name);
        let ready = match container.map(Container::kind) {
            Some(ContainerKind::Init) => matches!(&state, State::Terminated(end) if end.exit_code == 0),
            Some(ContainerKind::Ephemeral) => false,
            _ => live.is_some_and(|run| run.ready && !run.stopped_by_shutdown),
        };
        v1::ContainerStatus {
            name: name.to_owned(),
            state: Some(v1::ContainerState { state: Some(state) }),
            last: last.and_then(|run| self.terminated(run)),
            ready,
            started: live.is_some_and(|run| run.started),
            restart_count: latest.map_or(container.map_or(0, |new| new.first_restart_count), |run| run.launch.attempt),
            image: latest.map_or(container.map_or("", reference), |run| &run.launch.image).to_owned(),
            image_id: latest.map(|run| run.launch.image_id.clone()).unwrap_or_default(),
            container_id: latest.map(|run| run.container_id.clone()).unwrap_or_default(),
            env_request: container.and_then(|container| self.open_env_request(container)).cloned(),
            resources: container.map(|container| self.applied_resources(container)),
            resize_error: self.resize_error(name).unwrap_or_default().to_owned(),
        }
    }

    fn shown(&self, name: &str) -> Shown<'_> {
        let index = self.spec.containers.iter().position(|container| container.name == name);
        let container = index.map(|index| &self.spec.containers[index]);
        let history = self.history(name);
        let Some(run) = &history.latest else { return (self.before_first_run(index), None) };
        let previous = history.previous.as_ref();
        let on_failure = container.is_some_and(|container| self.restart_policy(container) == RestartPolicy::OnFailure);
        let is_init = container.is_some_and(|container| container.kind() == ContainerKind::Init);

        // Under OnFailure the API server refuses to see a completed init container run again, as after a reboot.
        if on_failure
            && is_init
            && run.end.is_none()
            && let Some(completed) = previous.filter(|run| succeeded(run)).and_then(|run| self.terminated(run))
        {
            return (State::Terminated(completed), None);
        }
        let Some(terminated) = self.terminated(run) else {
            let running = State::Running(v1::Running { started_at: run.started_at });
            let failure = self.work.get(name).and_then(|work| work.hook_failure.clone());
            return (if run.hooked { running } else { self.waiting(failure) }, previous);
        };
        let goes_on = |container| self.record.stop_by.is_none() && (history.is_active() || self.wants_run(container));
        let Some(container) = container.filter(|&container| goes_on(container)) else {
            return (State::Terminated(terminated), previous);
        };
        // The API server also takes an end as final if the restart policy says so, whatever else brings a restart.
        let seems_final = !self.exit_brings_restart(container, run) && !is_init;
        match self.waiting_cause(container).cloned() {
            Some(_) if on_failure && is_init && succeeded(run) => (State::Terminated(terminated), previous),
            None if !seems_final => (State::Terminated(terminated), previous),
            cause => (self.waiting(cause), Some(run)),
        }
    }

    fn before_first_run(&self, index: Option<usize>) -> State {
        let Some(index) = index.filter(|&index| self.is_released(index)) else { return self.waiting(None) };
        let container = &self.spec.containers[index];
        if self.record.finished && container.kind() != ContainerKind::Ephemeral {
            // Of the init containers that never ran, a kubelet gives up only the first of the list.
            if index > 0 && matches!(container.kind(), ContainerKind::Init | ContainerKind::Sidecar) {
                return self.waiting(None);
            }
            let End { exit_code, reason, message, .. } = End::lost(0);
            return State::Terminated(v1::Terminated { exit_code, reason, message, ..Default::default() });
        }
        let for_good = self.network_problem().filter(|_| self.sandbox.network == NetworkState::Unenforceable);
        self.waiting(for_good.or(self.waiting_cause(container).filter(|_| self.sandbox.ready).cloned()))
    }

    /// With no cause, a container only waits for its turn.
    fn waiting(&self, cause: Option<Cause>) -> State {
        let is_early = |container: &Container| matches!(container.kind(), ContainerKind::Init | ContainerKind::Sidecar);
        let reason = if self.spec.containers.iter().any(is_early) { "PodInitializing" } else { "ContainerCreating" };
        State::Waiting(cause.unwrap_or_else(|| Cause::new(reason, "")).into())
    }

    fn terminated(&self, run: &Run) -> Option<v1::Terminated> {
        let end = run.end.as_ref()?;
        let share = POD_MESSAGE_BYTES / self.spec.containers.len().max(self.record.containers.len()).max(1);
        Some(v1::Terminated {
            exit_code: end.exit_code,
            reason: end.reason.clone(),
            message: end.message[..end.message.floor_char_boundary(share)].to_owned(),
            started_at: run.started_at,
            finished_at: end.finished_at,
            container_id: run.container_id.clone(),
        })
    }
}

fn event(event: &Event) -> v1::Event {
    let Event { sequence, warning, cause: Cause { reason, message, .. }, container, time } = event.clone();
    v1::Event { sequence, warning, reason, message, container, time }
}
