//! From a Kubernetes pod to the agent's spec. Pure.

mod container;
mod image;
mod probes;
pub(super) mod resources;
#[cfg(test)]
mod tests;
mod volumes;

use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodSpec, Volume};
use provider_core::Instance;
use provider_core::pod::{Cause, ContainerKind, DesiredPod, ResolvedContainer, recorded_containers};
use vm_agent_proto::v1;

use crate::untrusted::nanos;
use crate::volumes::PodVolume;

const DEFAULT_GRACE_SECONDS: u64 = 30;

/// The spec for `instance`, without what [`continue_from`] adds and without a generation. Requests and limits
/// are those of `allocated`, as a resize may have been turned down.
pub(super) fn build(
    desired: &DesiredPod,
    allocated: &PodSpec,
    instance: &Instance,
    persistent: &[PodVolume],
) -> v1::PodSpec {
    let (pod, inputs, none) = (&desired.pod, &desired.inputs, PodSpec::default());
    let spec = pod.spec.as_ref().unwrap_or(&none);
    let security = spec.security_context.clone().unwrap_or_default();
    let dns = inputs.dns.clone();
    let long_lived = inputs.containers.iter().filter(|c| matches!(c.kind, ContainerKind::App | ContainerKind::Sidecar));
    let sized = |resolved: &ResolvedContainer| {
        container::build(resolved, spec, resources::of_container(allocated, &resolved.spec.name), &inputs.service_links)
    };
    let containers: Vec<_> = inputs.containers.iter().map(sized).collect();
    // As on a kubelet, a volume that nothing uses is not set up.
    let is_used = |volume: &&Volume| containers.iter().any(|container| volumes::is_used_by(container, &volume.name));
    let volumes =
        spec.volumes.iter().flatten().filter(is_used).filter_map(|it| volumes::build(it, inputs, persistent)).collect();
    v1::PodSpec {
        generation: 0,
        uid: desired.uid.to_string(),
        namespace: pod.metadata.namespace.clone().unwrap_or_default(),
        name: pod.metadata.name.clone().unwrap_or_default(),
        hostname: inputs.hostname.clone(),
        restart_policy: restart_policy(pod).into(),
        termination_grace_seconds: spec.termination_grace_period_seconds.map_or(DEFAULT_GRACE_SECONDS, unsigned),
        deadline: deadline(pod).unwrap_or_default(),
        lifetime_ends: 0,
        start_timeout_seconds: 0,
        keeps_failed: false,
        containers,
        volumes,
        hosts_file: inputs.hosts_file.clone(),
        dns: Some(v1::Dns {
            inherit_servers: dns.inherit_servers,
            inherit_searches: dns.inherit_searches,
            servers: dns.servers,
            searches: dns.searches,
            extra_searches: dns.extra_searches,
            options: dns.options,
        }),
        share_process_namespace: spec.share_process_namespace.unwrap_or_default(),
        host_network: spec.host_network.unwrap_or_default(),
        host_pid: spec.host_pid.unwrap_or_default(),
        host_ipc: spec.host_ipc.unwrap_or_default(),
        fs_group: security.fs_group.map(unsigned),
        sysctls: security.sysctls.iter().flatten().map(|sysctl| variable(&sysctl.name, &sysctl.value)).collect(),
        allow_metadata: instance.has_profile,
        ip: instance.ip.to_string(),
        resources: Some(resources::of_pod(allocated)),
        port_mappings: container::port_mappings(&Vec::from_iter(long_lived.map(|resolved| &resolved.spec))),
    }
}

pub(super) fn set_cache(spec: &mut v1::PodSpec, name: &str, cache: &v1::Cache) {
    let volume = spec.volumes.iter_mut().find(|volume| volume.name == name);
    if let Some(v1::volume::Source::EmptyDir(empty)) = volume.and_then(|volume| volume.source.as_mut()) {
        empty.cache = Some(cache.clone());
    }
}

/// Carries the history in the pod's status over to an agent that does not know it, as after a move.
pub(super) fn continue_from(spec: &mut v1::PodSpec, pod: &Pod, agent_knows: impl Fn(&str) -> bool) {
    let has_ended = |status: &ContainerStatus| status.state.as_ref().is_some_and(|state| state.terminated.is_some());
    spec.containers.retain_mut(|container| {
        let Some(recorded) = recorded_containers(pod).find(|status| status.name == container.name) else { return true };
        container.first_restart_count = unsigned(recorded.restart_count);
        container.kind() != v1::ContainerKind::Ephemeral || !has_ended(recorded) || agent_knows(&container.name)
    });
}

pub(super) fn restart_policy(pod: &Pod) -> v1::RestartPolicy {
    parse_restart_policy(pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref()).unwrap_or_default())
}

fn parse_restart_policy(name: &str) -> v1::RestartPolicy {
    match name {
        "Never" => v1::RestartPolicy::Never,
        "OnFailure" => v1::RestartPolicy::OnFailure,
        _ => v1::RestartPolicy::Always,
    }
}

fn deadline(pod: &Pod) -> Option<i64> {
    after_start(pod, Duration::from_secs(unsigned(pod.spec.as_ref()?.active_deadline_seconds?)))
}

pub(super) fn after_start(pod: &Pod, time: Duration) -> Option<i64> {
    pod.status.as_ref()?.start_time.as_ref()?.0.checked_add(time).ok().map(nanos)
}

/// The API server has checked that these are in range.
fn unsigned<T: TryInto<U>, U: Default>(number: T) -> U {
    number.try_into().unwrap_or_default()
}

fn variable(name: &str, value: &str) -> v1::Variable {
    v1::Variable { name: name.to_owned(), value: value.to_owned() }
}

fn cause(cause: &Cause) -> v1::Cause {
    v1::Cause { reason: cause.reason.clone(), message: cause.message.clone() }
}
