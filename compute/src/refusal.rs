//! What a pod may ask for that an instance cannot give.

use k8s_openapi::api::core::v1::{AppArmorProfile, Container, Pod, PodSpec, SELinuxOptions, Volume};
use provider_core::pod::Cause;
use serde_json::Value;
use vm_agent_proto::MAX_CONTAINERS;

use crate::volumes::{is_persistent, used_by};

/// Fields that came after Kubernetes 1.34, each with the key of the object or list that holds it. They go by name, as
/// a program may be built with types that lack them.
const NEWER_FIELDS: [(&str, &str); 10] = [
    ("configMap", "defaultUser"),
    ("downwardAPI", "defaultUser"),
    ("emptyDir", "mode"),
    ("grpc", "mode"),
    ("httpGet", "protocol"),
    ("items", "user"),
    ("projected", "defaultUser"),
    ("secret", "defaultUser"),
    ("serviceAccountToken", "user"),
    ("volumeMounts", "bindMountOptions"),
];

/// Why the pod cannot run here, if it cannot.
pub(crate) fn refusal(pod: &Pod, has_persistent_volumes: bool) -> Option<Cause> {
    let spec = pod.spec.as_ref()?;
    let mut containers = spec.init_containers.iter().flatten().chain(&spec.containers);
    let persistent = used_by(spec).next().filter(|_| !has_persistent_volumes);
    (of_pod(spec))
        .or_else(|| persistent.map(|volume| unsupported(format!("volume {:?}: a persistent volume", volume.name))))
        .or_else(|| containers.find_map(|container| of_container(spec, container)))
}

/// EKS's webhook points a pod at an agent that only ordinary nodes have. The pod may do without, so it runs.
pub(crate) fn lacks_credentials(pod: &Pod) -> Option<Cause> {
    let spec = pod.spec.as_ref()?;
    let mut variables =
        spec.init_containers.iter().flatten().chain(&spec.containers).flat_map(|it| it.env.iter().flatten());
    let uri = variables.find(|it| it.name == "AWS_CONTAINER_CREDENTIALS_FULL_URI")?.value.as_deref()?;
    let message = "The pod will have no AWS credentials: an instance has no EKS Pod Identity agent. Delete its service \
        account's association, which overrides IRSA, and use IRSA or its class's instanceProfile";
    (uri.contains("169.254.170.23") || uri.contains("fd00:ec2::23"))
        .then(|| Cause::new("PodIdentityUnsupported", message))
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
    if spec.containers.len() + spec.init_containers.as_ref().map_or(0, Vec::len) > MAX_CONTAINERS {
        return Some(unsupported(format!("a pod of more than {MAX_CONTAINERS} containers")));
    }
    let feature = first_used([
        (spec.os.as_ref().is_some_and(|os| os.name == "windows"), "spec.os windows"),
        (
            spec.runtime_class_name.as_ref().is_some_and(|name| name != "solopod"),
            "a spec.runtimeClassName other than solopod",
        ),
        (spec.host_users == Some(false), "spec.hostUsers false"),
        (spec.resource_claims.iter().flatten().next().is_some(), "spec.resourceClaims"),
        (security.is_some_and(|own| labels(&own.se_linux_options)), "spec.securityContext.seLinuxOptions"),
        (security.is_some_and(|own| confines(&own.app_armor_profile)), "spec.securityContext.appArmorProfile"),
    ])?;
    Some(unsupported(feature.to_owned()))
}

fn of_volume(volume: &Volume) -> Option<Cause> {
    let sources = || volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten());
    let source = first_used([
        (sources().any(|source| source.cluster_trust_bundle.is_some()), "a projected clusterTrustBundle"),
        (sources().any(|source| source.pod_certificate.is_some()), "a projected podCertificate"),
    ]);
    let what = of_volume_kind(volume)
        .or_else(|| source.map(str::to_owned))
        .or_else(|| newer_field("", &serde_json::to_value(volume).ok()?))?;
    Some(unsupported(format!("volume {:?}: {what}", volume.name)))
}

pub(crate) fn of_volume_kind(volume: &Volume) -> Option<String> {
    match volume {
        Volume { empty_dir: Some(empty), .. } => {
            let medium = empty.medium.as_deref().filter(|medium| !["", "Memory"].contains(medium))?;
            Some(format!("emptyDir medium {medium}"))
        }
        Volume { config_map: Some(_), .. }
        | Volume { secret: Some(_), .. }
        | Volume { downward_api: Some(_), .. }
        | Volume { projected: Some(_), .. }
        | Volume { host_path: Some(_), .. }
        | Volume { image: Some(_), .. } => None,
        _ if is_persistent(volume) => None,
        // By its field's name, so that a kind that Kubernetes adds is named too.
        _ => {
            let fields = serde_json::to_value(volume).unwrap_or_default();
            let kind = fields.as_object().and_then(|fields| fields.keys().find(|key| *key != "name"));
            Some(kind.map_or("its kind", String::as_str).to_owned())
        }
    }
}

/// A volume counts only where it is mounted, or a variable is read from it.
pub(crate) fn of_container(pod: &PodSpec, container: &Container) -> Option<Cause> {
    let mounted = container.volume_mounts.iter().flatten().map(|mount| &mount.name);
    let files = container.env.iter().flatten().filter_map(|it| it.value_from.as_ref()?.file_key_ref.as_ref());
    let devices = container.volume_devices.iter().flatten().map(|device| &device.name);
    let used: Vec<_> = mounted.chain(devices).chain(files.map(|file| &file.volume_name)).collect();
    let mut volumes = pod.volumes.iter().flatten().filter(|volume| used.contains(&&volume.name));
    // The instance was chosen for those that the pod had at its start.
    let if_late = |volume: &Volume| {
        let is_late = is_persistent(volume) && used_by(pod).all(|known| known.name != volume.name);
        is_late
            .then(|| unsupported(format!("volume {:?}: a persistent volume that no other container uses", volume.name)))
    };
    volumes
        .find_map(|volume| of_volume(volume).or_else(|| if_late(volume)))
        .or_else(|| Some(unsupported(format!("container {:?}: {}", container.name, of_fields(container)?))))
}

fn of_fields(container: &Container) -> Option<String> {
    let other_action = container.restart_policy_rules.iter().flatten().find(|rule| rule.action != "Restart");
    let security = container.security_context.as_ref();
    let mut limits = container.resources.iter().flat_map(|resources| resources.limits.iter().flatten());
    let feature = first_used([
        (limits.any(|(name, _)| name.starts_with("hugepages-")), "a hugepages resource"),
        (security.is_some_and(|own| labels(&own.se_linux_options)), "securityContext.seLinuxOptions"),
        (security.is_some_and(|own| confines(&own.app_armor_profile)), "securityContext.appArmorProfile"),
    ]);
    (feature.map(str::to_owned))
        .or_else(|| other_action.map(|rule| format!("the restartPolicyRules action {}", rule.action)))
        .or_else(|| newer_field("", &serde_json::to_value(container).ok()?))
}

/// Charts often write an empty `seLinuxOptions`.
fn labels(options: &Option<SELinuxOptions>) -> bool {
    options.as_ref().is_some_and(|options| *options != SELinuxOptions::default())
}

fn confines(profile: &Option<AppArmorProfile>) -> bool {
    profile.as_ref().is_some_and(|profile| profile.type_ != "Unconfined")
}
