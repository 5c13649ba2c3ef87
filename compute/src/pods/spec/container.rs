//! One container of the agent's spec.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, PodSecurityContext, ResourceRequirements, VolumeMount};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use provider_core::ParsedQuantity;
use provider_core::pod::{ContainerKind, ResolvedContainer};
use vm_agent_proto::v1;

use super::{cause, probes, refusal, unsigned, variable};
use crate::class::GPU_RESOURCES;

pub(super) fn build(resolved: &ResolvedContainer, pod_security: &PodSecurityContext) -> v1::Container {
    let spec = &resolved.spec;
    let (kind, target) = match &resolved.kind {
        ContainerKind::Init => (v1::ContainerKind::Init, None),
        ContainerKind::Sidecar => (v1::ContainerKind::Sidecar, None),
        ContainerKind::Ephemeral { target } => (v1::ContainerKind::Ephemeral, target.clone()),
        _ => (v1::ContainerKind::App, None),
    };
    let hooks = spec.lifecycle.as_ref();
    v1::Container {
        name: spec.name.clone(),
        kind: kind.into(),
        // An ephemeral container comes after the pod was admitted.
        blocked: refusal::of_container(spec).as_ref().or(resolved.blocked.as_ref()).map(cause),
        image: Some(image(resolved)),
        command: spec.command.clone().unwrap_or_default(),
        args: spec.args.clone().unwrap_or_default(),
        env: spec.env.iter().flatten().map(|env| variable(&env.name, env.value.as_deref().unwrap_or(""))).collect(),
        working_dir: spec.working_dir.clone().unwrap_or_default(),
        mounts: spec.volume_mounts.iter().flatten().map(mount).collect(),
        resources: Some(spec.resources.as_ref().map(resources).unwrap_or_default()),
        security: Some(security(spec, pod_security)),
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
    }
}

fn image(resolved: &ResolvedContainer) -> v1::Image {
    let policy = match resolved.spec.image_pull_policy.as_deref() {
        Some("Always") => v1::PullPolicy::Always,
        Some("Never") => v1::PullPolicy::Never,
        _ => v1::PullPolicy::IfNotPresent,
    };
    let logins = resolved.credentials.iter().cloned();
    v1::Image {
        reference: resolved.spec.image.clone().unwrap_or_default(),
        pull_policy: policy.into(),
        resolved: None,
        credentials: logins
            .map(|login| v1::Credential {
                username: login.username,
                password: login.password,
                mirror: login.mirror.unwrap_or_default(),
            })
            .collect(),
    }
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
    }
}

pub(super) fn resources(resources: &ResourceRequirements) -> v1::Resources {
    let amount = |list: &Option<BTreeMap<String, Quantity>>, name: &str| {
        list.as_ref().and_then(|list| ParsedQuantity::try_from(list.get(name)?).ok()).unwrap_or_default()
    };
    v1::Resources {
        cpu_request_millis: amount(&resources.requests, "cpu").millis(),
        cpu_limit_millis: amount(&resources.limits, "cpu").millis(),
        memory_request_bytes: amount(&resources.requests, "memory").units(),
        memory_limit_bytes: amount(&resources.limits, "memory").units(),
        // An instance has one kind at most.
        gpus: GPU_RESOURCES
            .map(|(name, _)| unsigned(amount(&resources.limits, name).units()))
            .into_iter()
            .max()
            .unwrap_or(0),
        storage_limit_bytes: amount(&resources.limits, "ephemeral-storage").units(),
    }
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

pub(super) fn port_mappings(container: &Container) -> impl Iterator<Item = v1::PortMapping> {
    container.ports.iter().flatten().filter_map(|port| {
        let host_port = port.host_port.filter(|&host_port| host_port != 0 && host_port != port.container_port)?;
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
    })
}
