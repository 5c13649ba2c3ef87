//! What a pod's spec refers to.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Container, EnvVarSource, EphemeralContainer, FileKeySelector, PodSpec, Volume};

use super::sources::{Kind, ObjectKey, TokenKey};
use super::volumes::{Part, parts};
use crate::pod::ContainerKind;

/// Kubernetes puts it into every namespace, and mounts it in every pod.
const ROOT_CA: &str = "kube-root-ca.crt";

/// All that must be fetched for a pod.
pub(super) struct References {
    pub(super) objects: BTreeSet<ObjectKey>,
    pub(super) tokens: BTreeSet<TokenKey>,
    pub(super) has_service_links: bool,
    /// See [`PodInputs::names_objects`](crate::pod::PodInputs::names_objects).
    pub(super) names_objects: bool,
}

impl References {
    pub(super) fn of(spec: &PodSpec) -> Self {
        let mut objects = BTreeSet::new();
        let mut tokens = BTreeSet::new();
        let containers = containers(spec);
        for (_, container) in &containers {
            objects.extend(env_objects(container));
        }
        for part in mounted_volumes(spec, &containers).filter_map(parts).flat_map(|(parts, _)| parts) {
            match part {
                Part::Object { key, .. } => drop(objects.insert(key)),
                Part::Token(projection) => drop(tokens.insert(projection.into())),
                Part::Downward(_) | Part::Unsupported => {}
            }
        }
        let names_objects = objects.iter().any(|key| *key != Kind::ConfigMap.named(ROOT_CA));
        objects.extend(pull_secrets(spec));
        Self { objects, tokens, names_objects, has_service_links: spec.enable_service_links != Some(false) }
    }
}

/// The ConfigMaps and Secrets from which a container takes variables.
pub(super) fn env_objects(container: &Container) -> BTreeSet<ObjectKey> {
    let mut objects = BTreeSet::new();
    for source in container.env_from.iter().flatten() {
        objects.extend(source.config_map_ref.as_ref().map(|map| Kind::ConfigMap.named(&map.name)));
        objects.extend(source.secret_ref.as_ref().map(|secret| Kind::Secret.named(&secret.name)));
    }
    for source in env_sources(container) {
        objects.extend(source.config_map_key_ref.as_ref().map(|map| Kind::ConfigMap.named(&map.name)));
        objects.extend(source.secret_key_ref.as_ref().map(|secret| Kind::Secret.named(&secret.name)));
    }
    objects
}

pub(super) fn has_mutable_env(container: &Container) -> bool {
    let mut fields = env_sources(container).filter_map(|source| source.field_ref.as_ref());
    // Only a label or an annotation has a subscript.
    fields.any(|field| field.field_path.ends_with(']')) || !env_objects(container).is_empty()
}

pub(super) fn env_file_keys(container: &Container) -> Vec<FileKeySelector> {
    env_sources(container).filter_map(|source| source.file_key_ref.clone()).collect()
}

fn env_sources(container: &Container) -> impl Iterator<Item = &EnvVarSource> {
    container.env.iter().flatten().filter_map(|variable| variable.value_from.as_ref())
}

pub(super) fn pull_secrets(spec: &PodSpec) -> impl Iterator<Item = ObjectKey> {
    let named = spec.image_pull_secrets.iter().flatten().filter(|secret| !secret.name.is_empty());
    named.map(|secret| Kind::Secret.named(&secret.name))
}

/// As on a kubelet, a volume that no container mounts is not looked up and holds nothing up.
pub(super) fn mounted_volumes<'a>(
    spec: &'a PodSpec,
    containers: &[(ContainerKind, Container)],
) -> impl Iterator<Item = &'a Volume> + use<'a> {
    let mounts = containers.iter().flat_map(|(_, container)| container.volume_mounts.iter().flatten());
    let names: BTreeSet<_> = mounts.map(|mount| mount.name.clone()).collect();
    spec.volumes.iter().flatten().filter(move |volume| names.contains(&volume.name))
}

/// Every container, in the order of [`PodInputs::containers`](crate::pod::PodInputs::containers).
pub(super) fn containers(spec: &PodSpec) -> Vec<(ContainerKind, Container)> {
    let inits = spec.init_containers.iter().flatten().map(|init| {
        let is_sidecar = init.restart_policy.as_deref() == Some("Always");
        (if is_sidecar { ContainerKind::Sidecar } else { ContainerKind::Init }, init.clone())
    });
    let apps = spec.containers.iter().map(|app| (ContainerKind::App, app.clone()));
    let ephemeral = spec.ephemeral_containers.iter().flatten().filter_map(|container| {
        Some((ContainerKind::Ephemeral { target: container.target_container_name.clone() }, as_container(container)?))
    });
    inits.chain(apps).chain(ephemeral).collect()
}

/// The two types have the same fields but one, in every version of Kubernetes.
fn as_container(container: &EphemeralContainer) -> Option<Container> {
    serde_json::to_value(container).and_then(serde_json::from_value).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_names_objects_only_in_what_its_containers_read() {
        let names_objects = |source| {
            let container = json!({"name": "c", "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
            let volume = json!({"name": "v", "projected": {"sources": [source]}});
            let spec = json!({"containers": [container], "volumes": [volume], "imagePullSecrets": [{"name": "login"}]});
            References::of(&serde_json::from_value(spec).unwrap()).names_objects
        };
        assert!(!names_objects(json!({"configMap": {"name": ROOT_CA}})));
        assert!(names_objects(json!({"secret": {"name": "login"}})));
    }
}
