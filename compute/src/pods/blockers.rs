//! What keeps every container of a pod from starting, as far as that is known without an instance. Pure.

use image_reference::Reference;
use k8s_openapi::api::core::v1::{ContainerState, ContainerStateTerminated, ContainerStatus};
use provider_core::pod::{Cause, ContainerKind, PodEvent, PodInputs, ResolvedContainer};

use super::status::waiting;
use crate::untrusted::clip_name;

/// The pod as a kubelet would show it.
#[derive(PartialEq)]
pub(super) struct Blocked {
    pub containers: Vec<ContainerStatus>,
    /// Those that the kubelet has not recorded already.
    pub events: Vec<PodEvent>,
    pub volume: Option<Cause>,
}

pub(super) fn find(inputs: &PodInputs) -> Option<Blocked> {
    // A source that is still being read has no message.
    let mut errors = inputs.volumes.values().filter_map(|content| content.as_ref().err());
    if let Some(cause) = errors.find(|cause| !cause.message.is_empty()) {
        return Some(Blocked { containers: Vec::new(), events: Vec::new(), volume: Some(cause.clone()) });
    }
    let first = inputs.containers.first()?;
    let starting = inputs.containers.iter().filter(|it| it.kind == ContainerKind::App);
    let starting: Vec<_> = if first.kind == ContainerKind::App { starting.collect() } else { vec![first] };
    let mut blocked = Blocked { containers: Vec::new(), events: Vec::new(), volume: None };
    for container in starting {
        let (name, bad_name) = (container.spec.name.clone(), bad_image_name(container));
        let bad_config = container.blocked.clone().filter(|cause| cause.reason == "CreateContainerConfigError");
        if let Some(cause) = &bad_name {
            let mut event = PodEvent::warning(Cause::new("InspectFailed", &cause.message));
            event.container = Some(name.clone());
            blocked.events.push(event);
        }
        let Cause { reason, message } = bad_name.or(bad_config)?;
        let (state, image) = (Some(waiting(&reason, &message)), container.spec.image.clone().unwrap_or_default());
        blocked.containers.push(ContainerStatus { name, image, state, started: Some(false), ..Default::default() });
    }
    Some(blocked)
}

/// Whether it is too early to tell: the pod names ConfigMaps or Secrets, and not all its inputs have been read.
pub(super) fn may_yet_be_found(inputs: &PodInputs) -> bool {
    inputs.names_objects && inputs.containers.iter().flat_map(|it| &it.blocked).any(|cause| cause.message.is_empty())
}

/// For a pod that has ended while it was blocked. Of its init containers, a kubelet gives up the first.
pub(super) fn give_up(inputs: &PodInputs, containers: &mut [ContainerStatus]) {
    let first = inputs.containers.first().filter(|it| it.kind != ContainerKind::App && find(inputs).is_some());
    let status = containers.iter_mut().find(|it| first.is_some_and(|first| first.spec.name == it.name));
    if let Some(status) = status.filter(|it| it.container_id.is_none() && it.restart_count == 0) {
        let (reason, message) =
            ("ContainerStatusUnknown", "The container could not be located when the pod was terminated");
        let (reason, message) = (Some(reason.into()), Some(message.into()));
        let terminated = Some(ContainerStateTerminated { exit_code: 137, reason, message, ..Default::default() });
        status.state = Some(ContainerState { terminated, ..ContainerState::default() });
    }
}

fn bad_image_name(container: &ResolvedContainer) -> Option<Cause> {
    let image = container.spec.image.as_deref()?;
    let (why, shown) = (image.parse::<Reference>().err()?, clip_name(image));
    Some(Cause::new(
        "InvalidImageName",
        format!("couldn't parse image name {shown:?}: invalid reference format: {why}"),
    ))
}
