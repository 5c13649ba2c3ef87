//! What a pod may ask for that an instance cannot give.

use k8s_openapi::api::core::v1::{AppArmorProfile, Container, Pod, PodSpec, SELinuxOptions, Volume};
use provider_core::pod::Cause;
use serde_json::Value;

const SUPPORTED_VOLUMES: [&str; 6] = ["emptyDir", "configMap", "secret", "downwardAPI", "projected", "hostPath"];
/// Fields that came after Kubernetes 1.34, each with the key of the object or list that holds it. They go by name, as
/// a program may be built with types that lack them.
const NEWER_FIELDS: [(&str, &str); 12] = [
    ("clusterTrustBundle", "user"),
    ("configMap", "defaultUser"),
    ("downwardAPI", "defaultUser"),
    ("emptyDir", "mode"),
    ("grpc", "mode"),
    ("httpGet", "protocol"),
    ("items", "user"),
    ("podCertificate", "user"),
    ("projected", "defaultUser"),
    ("secret", "defaultUser"),
    ("serviceAccountToken", "user"),
    ("volumeMounts", "bindMountOptions"),
];

/// Why the pod cannot run here, if it cannot.
pub(in crate::pods) fn refusal(pod: &Pod, agent_port: u16) -> Option<Cause> {
    let spec = pod.spec.as_ref()?;
    let containers = || spec.init_containers.iter().flatten().chain(&spec.containers);
    (of_pod(spec))
        .or_else(|| spec.volumes.iter().flatten().find_map(of_volume))
        .or_else(|| containers().find_map(of_container))
        .or_else(|| containers().find_map(|container| of_ports(container, agent_port)))
        .or_else(|| newer_field("spec", &serde_json::to_value(spec).ok()?).map(unsupported))
}

/// The first of [`NEWER_FIELDS`] below `value` that asks for more than was done before the field existed.
fn newer_field(key: &str, value: &Value) -> Option<String> {
    match value {
        Value::Array(items) => items.iter().find_map(|item| newer_field(key, item)),
        Value::Object(fields) => fields.iter().find_map(|(field, value)| {
            let is_as_before = matches!(value.as_str(), Some("HTTP1" | "Plaintext"));
            let is_asked = NEWER_FIELDS.contains(&(key, field)) && !is_as_before;
            if is_asked { Some(format!("{key}.{field}")) } else { newer_field(field, value) }
        }),
        _ => None,
    }
}

fn unsupported(what: String) -> Cause {
    Cause::new("Unsupported", format!("{what} is not supported on this node"))
}

fn first_used<const N: usize>(features: [(bool, &'static str); N]) -> Option<&'static str> {
    features.into_iter().find_map(|(used, name)| used.then_some(name))
}

fn of_pod(spec: &PodSpec) -> Option<Cause> {
    let security = spec.security_context.as_ref();
    let feature = first_used([
        (spec.os.as_ref().is_some_and(|os| os.name == "windows"), "spec.os windows"),
        (spec.runtime_class_name.is_some(), "spec.runtimeClassName"),
        (spec.host_users == Some(false), "spec.hostUsers false"),
        (spec.resource_claims.iter().flatten().next().is_some(), "spec.resourceClaims"),
        (security.is_some_and(|own| labels(&own.se_linux_options)), "spec.securityContext.seLinuxOptions"),
        (security.is_some_and(|own| confines(&own.app_armor_profile)), "spec.securityContext.appArmorProfile"),
    ])?;
    Some(unsupported(feature.to_owned()))
}

fn of_volume(volume: &Volume) -> Option<Cause> {
    let medium = volume.empty_dir.as_ref().and_then(|empty| empty.medium.as_deref());
    if let Some(medium) = medium.filter(|medium| !["", "Memory"].contains(medium)) {
        return Some(unsupported(format!("volume {:?}: emptyDir medium {medium}", volume.name)));
    }
    // By its field's name, so that a kind that Kubernetes adds is refused too.
    let Value::Object(fields) = serde_json::to_value(volume).ok()? else { return None };
    let kind = fields.keys().map(String::as_str).find(|key| *key != "name").unwrap_or("its kind");
    (!SUPPORTED_VOLUMES.contains(&kind)).then(|| unsupported(format!("volume {:?}: {kind}", volume.name)))
}

pub(super) fn of_container(container: &Container) -> Option<Cause> {
    let security = container.security_context.as_ref();
    let mut limits = container.resources.iter().flat_map(|resources| resources.limits.iter().flatten());
    let feature = first_used([
        (container.volume_devices.iter().flatten().next().is_some(), "volumeDevices"),
        (container.restart_policy_rules.iter().flatten().next().is_some(), "restartPolicyRules"),
        (container.restart_policy.as_ref().is_some_and(|policy| policy != "Always"), "a restartPolicy of its own"),
        (container.lifecycle.as_ref().is_some_and(|hooks| hooks.stop_signal.is_some()), "lifecycle.stopSignal"),
        (limits.any(|(name, _)| name.starts_with("hugepages-")), "a hugepages resource"),
        (security.is_some_and(|own| labels(&own.se_linux_options)), "securityContext.seLinuxOptions"),
        (security.is_some_and(|own| confines(&own.app_armor_profile)), "securityContext.appArmorProfile"),
    ])?;
    Some(unsupported(format!("container {:?}: {feature}", container.name)))
}

fn of_ports(container: &Container, agent_port: u16) -> Option<Cause> {
    let reserved = i32::from(agent_port);
    let mut tcp =
        container.ports.iter().flatten().filter(|port| matches!(port.protocol.as_deref(), None | Some("TCP")));
    tcp.any(|port| port.container_port == reserved || port.host_port == Some(reserved)).then(|| {
        let message =
            format!("container {:?}: TCP port {reserved} is the agent's; see the setting agent.port", container.name);
        Cause::new("Unsupported", message)
    })
}

/// Charts often write an empty `seLinuxOptions`.
fn labels(options: &Option<SELinuxOptions>) -> bool {
    options.as_ref().is_some_and(|options| *options != SELinuxOptions::default())
}

fn confines(profile: &Option<AppArmorProfile>) -> bool {
    profile.as_ref().is_some_and(|profile| profile.type_ != "Unconfined")
}
