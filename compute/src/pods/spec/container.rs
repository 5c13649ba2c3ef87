//! One container of the agent's spec.

use k8s_openapi::api::core::v1::{
    Container, ContainerRestartRule, FileKeySelector, PodSecurityContext, PodSpec, VolumeDevice, VolumeMount,
};
use provider_core::pod::{ContainerKind, ResolvedContainer, ServiceLinks};
use vm_agent_proto::v1;

use super::{cause, image, parse_restart_policy, probes, unsigned, variable};
use crate::refusal;

pub(super) fn build(
    resolved: &ResolvedContainer,
    pod: &PodSpec,
    resources: v1::Resources,
    links: &ServiceLinks,
) -> v1::Container {
    let spec = &resolved.spec;
    let (kind, target) = match &resolved.kind {
        ContainerKind::Init => (v1::ContainerKind::Init, None),
        ContainerKind::Sidecar => (v1::ContainerKind::Sidecar, None),
        ContainerKind::Ephemeral { target } => (v1::ContainerKind::Ephemeral, target.clone()),
        _ => (v1::ContainerKind::App, None),
    };
    let hooks = spec.lifecycle.as_ref();
    // Only an ephemeral container comes after the pod was admitted.
    let refused = (kind == v1::ContainerKind::Ephemeral).then(|| refusal::of_container(pod, spec)).flatten();
    let restarts_for = |resource: &str| {
        let mut policies = spec.resize_policy.iter().flatten();
        policies.any(|policy| policy.resource_name == resource && policy.restart_policy == "RestartContainer")
    };
    let own_env = spec.env.iter().flatten().map(|env| (env.name.as_str(), env.value.as_deref().unwrap_or("")));
    let tcp = spec.ports.iter().flatten().filter(|port| matches!(port.protocol.as_deref(), None | Some("TCP")));
    v1::Container {
        name: spec.name.clone(),
        kind: kind.into(),
        blocked: refused.as_ref().or(resolved.blocked.as_ref()).map(cause),
        image: Some(image::build(&spec.image, &spec.image_pull_policy, &resolved.credentials)),
        command: spec.command.clone().unwrap_or_default(),
        args: spec.args.clone().unwrap_or_default(),
        env: links.iter().chain(own_env).map(|(name, value)| variable(name, value)).collect(),
        working_dir: spec.working_dir.clone().unwrap_or_default(),
        mounts: spec
            .volume_mounts
            .iter()
            .flatten()
            .map(mount)
            .chain(spec.volume_devices.iter().flatten().map(device))
            .collect(),
        resources: Some(resources),
        security: Some(security(spec, &pod.security_context.clone().unwrap_or_default())),
        startup_probe: spec.startup_probe.as_ref().map(|probe| probes::probe(probe, spec)),
        readiness_probe: spec.readiness_probe.as_ref().map(|probe| probes::probe(probe, spec)),
        liveness_probe: spec.liveness_probe.as_ref().map(|probe| probes::probe(probe, spec)),
        post_start: hooks.and_then(|hooks| hooks.post_start.as_ref()).map(|hook| probes::hook(hook, spec)),
        pre_stop: hooks.and_then(|hooks| hooks.pre_stop.as_ref()).map(|hook| probes::hook(hook, spec)),
        stdin: spec.stdin.unwrap_or_default(),
        stdin_once: spec.stdin_once.unwrap_or_default(),
        tty: spec.tty.unwrap_or_default(),
        termination_message_path: spec.termination_message_path.clone().unwrap_or_default(),
        termination_message_from_log: spec.termination_message_policy.as_deref() == Some("FallbackToLogsOnError"),
        target: target.unwrap_or_default(),
        first_restart_count: 0,
        restart_policy: spec.restart_policy.as_deref().map(|policy| parse_restart_policy(policy).into()),
        restart_rules: spec.restart_policy_rules.iter().flatten().filter_map(restart_rule).collect(),
        stop_signal: hooks.and_then(|hooks| hooks.stop_signal.clone()).unwrap_or_default(),
        restart_on_cpu_resize: restarts_for("cpu"),
        restart_on_memory_resize: restarts_for("memory"),
        has_mutable_env: resolved.has_mutable_env,
        has_service_links: pod.enable_service_links != Some(false),
        tcp_ports: tcp.flat_map(|port| [Some(port.container_port), port.host_port]).flatten().map(unsigned).collect(),
        env_file_keys: resolved.env_file_keys.iter().map(env_file_key).collect(),
        env_request: resolved.env_request.unwrap_or_default(),
    }
}

fn restart_rule(rule: &ContainerRestartRule) -> Option<v1::RestartRule> {
    let codes = rule.exit_codes.as_ref()?;
    Some(v1::RestartRule { exit_codes: codes.values.clone().unwrap_or_default(), not_in: codes.operator == "NotIn" })
}

fn env_file_key(selector: &FileKeySelector) -> v1::EnvFileKey {
    v1::EnvFileKey { volume: selector.volume_name.clone(), path: selector.path.clone(), key: selector.key.clone() }
}

fn mount(mount: &VolumeMount) -> v1::Mount {
    let propagation = match mount.mount_propagation.as_deref() {
        Some("HostToContainer") => v1::Propagation::HostToContainer,
        Some("Bidirectional") => v1::Propagation::Bidirectional,
        _ => v1::Propagation::None,
    };
    v1::Mount {
        volume: mount.name.clone(),
        path: mount.mount_path.clone(),
        sub_path: mount.sub_path.clone().unwrap_or_default(),
        read_only: mount.read_only.unwrap_or_default(),
        propagation: propagation.into(),
        recursive_read_only: matches!(mount.recursive_read_only.as_deref(), Some("Enabled" | "IfPossible")),
        device: false,
    }
}

fn device(device: &VolumeDevice) -> v1::Mount {
    v1::Mount { volume: device.name.clone(), path: device.device_path.clone(), device: true, ..Default::default() }
}

fn security(container: &Container, pod: &PodSecurityContext) -> v1::Security {
    let own = container.security_context.clone().unwrap_or_default();
    let capabilities = own.capabilities.unwrap_or_default();
    let profile = own.seccomp_profile.or_else(|| pod.seccomp_profile.clone()).unwrap_or_default();
    let seccomp = match profile.type_.as_str() {
        "RuntimeDefault" => v1::Seccomp::RuntimeDefault,
        "Localhost" => v1::Seccomp::Localhost,
        _ => v1::Seccomp::Unconfined,
    };
    v1::Security {
        run_as_user: own.run_as_user.or(pod.run_as_user).map(unsigned),
        run_as_group: own.run_as_group.or(pod.run_as_group).map(unsigned),
        run_as_non_root: own.run_as_non_root.or(pod.run_as_non_root).unwrap_or_default(),
        supplemental_groups: pod
            .fs_group
            .iter()
            .chain(pod.supplemental_groups.iter().flatten())
            .copied()
            .map(unsigned)
            .collect(),
        strict_groups: pod.supplemental_groups_policy.as_deref() == Some("Strict"),
        privileged: own.privileged.unwrap_or_default(),
        add_capabilities: capabilities.add.unwrap_or_default(),
        drop_capabilities: capabilities.drop.unwrap_or_default(),
        read_only_root: own.read_only_root_filesystem.unwrap_or_default(),
        no_new_privileges: own.allow_privilege_escalation == Some(false),
        seccomp: seccomp.into(),
        seccomp_profile: profile.localhost_profile.unwrap_or_default(),
        unmasked_proc: own.proc_mount.as_deref() == Some("Unmasked"),
    }
}

/// The pod and its host have one address. Where a number is both kinds of port, the container port counts.
pub(super) fn port_mappings(containers: &[&Container]) -> Vec<v1::PortMapping> {
    let ports = || containers.iter().flat_map(|container| container.ports.iter().flatten());
    let mappings = ports().filter_map(|port| {
        let is_declared = |number| ports().any(|it| it.container_port == number && it.protocol == port.protocol);
        let host_port = port.host_port.filter(|&host_port| host_port != 0 && !is_declared(host_port))?;
        let protocol = match port.protocol.as_deref() {
            Some("UDP") => v1::Protocol::Udp,
            Some("SCTP") => v1::Protocol::Sctp,
            _ => v1::Protocol::Tcp,
        };
        Some(v1::PortMapping {
            protocol: protocol.into(),
            host_port: unsigned(host_port),
            container_port: unsigned(port.container_port),
        })
    });
    mappings.collect()
}
