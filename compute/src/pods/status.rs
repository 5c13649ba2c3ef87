//! From what an agent says to what the kubelet is told. Pure.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateRunning, ContainerStateTerminated, ContainerStateWaiting, ContainerStatus, Pod,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use provider_core::pod::{Cause, EnvRequest, PodEvent, declared_containers, recorded_containers};
use vm_agent_proto::v1::{self, container_state::State, env_file_value::Outcome};

use crate::untrusted::{clip, clip_name, timestamp};

/// The statuses of those containers that the pod really has.
pub(super) fn containers(pod: &Pod, status: &v1::PodStatus) -> Vec<ContainerStatus> {
    let convert = |(name, image): (&str, &str)| {
        let reported = status.containers.iter().find(|container| container.name == name)?;
        let ended = |run| ContainerState { terminated: Some(terminated(run)), ..ContainerState::default() };
        // After a move, the run before is known only to the API server.
        let earlier =
            || recorded_containers(pod).find(|old| old.name == name && old.restart_count > 0)?.last_state.clone();
        Some(ContainerStatus {
            name: name.to_owned(),
            state: Some(match reported.state.as_ref()?.state.as_ref()? {
                State::Waiting(why) => waiting(&why.reason, &why.message),
                State::Running(run) => ContainerState {
                    running: Some(ContainerStateRunning { started_at: time(run.started_at) }),
                    ..ContainerState::default()
                },
                State::Terminated(run) => ended(run),
            }),
            last_state: reported.last.as_ref().map(ended).or_else(earlier),
            ready: reported.ready,
            started: Some(reported.started),
            restart_count: reported.restart_count.try_into().unwrap_or(i32::MAX),
            image: some(clip_name(&reported.image)).unwrap_or_else(|| image.to_owned()),
            image_id: clip_name(&reported.image_id),
            container_id: some(clip_name(&reported.container_id)),
            ..ContainerStatus::default()
        })
    };
    let mut statuses: Vec<_> = declared_containers(pod).filter_map(convert).collect();
    statuses.shrink_to_fit();
    statuses
}

/// The statuses of a pod whose instance is gone, and which will start again on another.
pub(super) fn after_move(pod: &Pod, reported: &[ContainerStatus]) -> Vec<ContainerStatus> {
    let ephemeral = pod.spec.iter().flat_map(|spec| spec.ephemeral_containers.iter().flatten());
    let ephemeral: Vec<_> = ephemeral.map(|container| container.name.as_str()).collect();
    let moved = |(name, _): (&str, &str)| {
        let old = reported.iter().chain(recorded_containers(pod)).find(|status| status.name == name)?;
        let mut new = ContainerStatus { ready: false, started: Some(false), ..old.clone() };
        let state = old.state.clone().unwrap_or_default();
        let last_run = state.terminated.or_else(|| state.running.map(|run| lost_run(old, run)));
        let last_run = last_run.map(|run| ContainerState { terminated: Some(run), ..ContainerState::default() });
        if ephemeral.contains(&name) {
            new.state = last_run.or(new.state);
            return Some(new);
        }
        // Each run is counted once, however often the move is begun.
        if last_run.is_some() || old.container_id.is_some() {
            new.restart_count = old.restart_count.saturating_add(1);
        }
        new.last_state = last_run.or(new.last_state);
        new.state = Some(waiting("ContainerCreating", ""));
        new.container_id = None;
        Some(new)
    };
    declared_containers(pod).filter_map(moved).collect()
}

fn lost_run(status: &ContainerStatus, run: ContainerStateRunning) -> ContainerStateTerminated {
    ContainerStateTerminated {
        exit_code: 137,
        reason: Some("ContainerStatusUnknown".to_owned()),
        message: Some("The container's instance was lost".to_owned()),
        started_at: run.started_at,
        container_id: status.container_id.clone(),
        ..ContainerStateTerminated::default()
    }
}

/// What the pod's own containers ask for. The values are bounded by the size of a status.
pub(super) fn env_requests(pod: &Pod, status: &v1::PodStatus) -> BTreeMap<String, EnvRequest> {
    let value = |reported: &v1::EnvFileValue| match &reported.outcome {
        Some(Outcome::Value(value)) => Ok(Some(value.clone())),
        Some(Outcome::Error(why)) => Err(clip(why)),
        None => Ok(None),
    };
    let of = |(name, _): (&str, &str)| {
        let request = status.containers.iter().find(|container| container.name == name)?.env_request.as_ref()?;
        Some((name.to_owned(), EnvRequest { id: request.id, file_values: request.values.iter().map(value).collect() }))
    };
    declared_containers(pod).filter_map(of).collect()
}

pub(super) fn event(pod: &Pod, reported: &v1::Event) -> PodEvent {
    let cause = Cause::new(clip_name(&reported.reason), clip(&reported.message));
    let mut event = if reported.warning { PodEvent::warning(cause) } else { PodEvent::normal(cause) };
    event.container =
        declared_containers(pod).find(|(name, _)| *name == reported.container).map(|(name, _)| name.to_owned());
    event
}

pub(super) fn cause(reported: &v1::Cause) -> Cause {
    Cause::new(clip_name(&reported.reason), clip(&reported.message))
}

pub(super) fn waiting(reason: &str, message: &str) -> ContainerState {
    let waiting = ContainerStateWaiting { reason: some(clip_name(reason)), message: some(clip(message)) };
    ContainerState { waiting: Some(waiting), ..ContainerState::default() }
}

fn terminated(run: &v1::Terminated) -> ContainerStateTerminated {
    ContainerStateTerminated {
        exit_code: run.exit_code,
        reason: some(clip_name(&run.reason)),
        message: some(clip(&run.message)),
        started_at: time(run.started_at),
        finished_at: time(run.finished_at),
        container_id: some(clip_name(&run.container_id)),
        signal: None,
    }
}

fn time(nanos: i64) -> Option<Time> {
    (nanos > 0).then(|| Time(timestamp(nanos - nanos % 1_000_000_000)))
}

fn some(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pods::fixtures::pod;

    fn reported(name: &str, state: State) -> v1::ContainerStatus {
        let state = Some(v1::ContainerState { state: Some(state) });
        v1::ContainerStatus { name: name.into(), state, container_id: "runc://1".into(), ..Default::default() }
    }

    #[test]
    fn an_agent_cannot_add_containers_or_long_texts() {
        let long = State::Waiting(v1::Cause { reason: "R".into(), message: "x".repeat(100_000) });
        let list = vec![reported("other", long.clone()), reported("c", long.clone()), reported("c", long)];
        let statuses = containers(&pod(json!({})), &v1::PodStatus { containers: list, ..Default::default() });
        let [only] = &statuses[..] else { panic!("{statuses:?}") };
        assert_eq!((only.name.as_str(), only.image.as_str()), ("c", "busybox"));
        assert_eq!(only.state.clone().unwrap().waiting.unwrap().message.unwrap().len(), 4096);
    }

    #[test]
    fn a_move_counts_one_restart_even_if_it_is_begun_twice() {
        let pod = pod(json!({}));
        let running = vec![reported("c", State::Running(v1::Running { started_at: 5_500_000_000 }))];
        let before = containers(&pod, &v1::PodStatus { containers: running, ..Default::default() });

        let after = after_move(&pod, &before);

        assert_eq!(after[0].restart_count, 1);
        let last = after[0].last_state.clone().unwrap().terminated.unwrap();
        assert_eq!((last.exit_code, last.started_at.unwrap().0.as_millisecond()), (137, 5_000));
        assert_eq!(after_move(&pod, &after), after);
    }
}
