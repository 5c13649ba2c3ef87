//! A pod's inputs, as a pure function of the pod and what is known of its sources.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};

use super::pull_secrets::Keyring;
use super::references::{containers, env_file_keys, has_mutable_env, mounted_volumes, pull_secrets};
use super::scope::{Environment, Scope};
use super::sources::{Budget, ResolveError, Sources};
use super::{env, network, volumes};
use crate::kubelet::status::{CREATING, has_run, running, terminated};
use crate::pod::{Cause, PodEvent, PodInputs, ResolvedContainer, recorded_containers};

/// The inputs, and a Warning event for each thing that is wrong with them.
pub(super) fn resolve(
    pod: &Pod,
    spec: &PodSpec,
    sources: &Sources,
    environment: &Environment,
) -> (PodInputs, Vec<PodEvent>) {
    let scope = Scope { pod, spec, sources, environment, budget: Budget::default() };
    let mut warnings = Vec::new();
    let containers = containers(spec);
    let has_started = recorded_containers(pod).any(has_run);

    let mut volumes = BTreeMap::new();
    for volume in mounted_volumes(spec, &containers) {
        let Some(content) = volumes::volume_files(&scope, volume) else { continue };
        let prefix = format!("MountVolume.SetUp failed for volume {:?} : ", volume.name);
        volumes.insert(
            volume.name.clone(),
            content.map_err(|error| block_pod(error, "FailedMount", &prefix, &mut warnings)),
        );
    }
    let hostname =
        network::hostname(&scope).map_err(|error| block_pod(error, "FailedCreatePodSandBox", "", &mut warnings));
    let keyring = build_keyring(&scope, &mut warnings).map_err(|_| creating(""));
    // Once a container has run, the volumes are in place, and a restart uses their last content.
    let volume_blocker = volumes.values().find_map(|content| content.as_ref().err()).filter(|_| !has_started);
    let pod_blocker = hostname.as_ref().err().or(volume_blocker).or(keyring.as_ref().err());

    let logins = |image: &Option<String>| match (&keyring, image) {
        (Ok(keyring), Some(image)) => keyring.matching(image, &environment.registry_mirrors),
        _ => Vec::new(),
    };
    let image_volume_credentials = mounted_volumes(spec, &containers)
        .filter_map(|volume| Some((volume.name.clone(), logins(&volume.image.as_ref()?.reference))))
        .collect();
    let mut resolved = Vec::with_capacity(containers.len());
    for (kind, mut spec) in containers {
        let (has_mutable_env, env_file_keys) = (has_mutable_env(&spec), env_file_keys(&spec));
        let env_request = sources.env_requests.get(&spec.name).map(|request| request.id);
        let blocked = resolve_container(&scope, &mut spec, pod_blocker, &mut warnings).err();
        let credentials = logins(&spec.image);
        resolved.push(ResolvedContainer {
            kind,
            spec,
            blocked,
            credentials,
            has_mutable_env,
            env_file_keys,
            env_request,
        });
    }

    let (dns, dns_warning) = network::dns(&scope);
    warnings.extend(dns_warning.filter(|_| !has_started).map(PodEvent::warning));
    let (hostname, hosts_file) = (hostname.unwrap_or_default(), network::hosts_file(&scope));
    let service_links = sources.service_env().map(|services| services.links.clone()).unwrap_or_default();
    (
        PodInputs {
            containers: resolved,
            volumes,
            image_volume_credentials,
            service_links,
            hostname,
            hosts_file,
            dns,
            names_objects: false,
        },
        warnings,
    )
}

fn creating(message: &str) -> Cause {
    Cause::new(CREATING, message)
}

/// The waiting reason of every container while `error` blocks the pod.
fn block_pod(error: ResolveError, event_reason: &str, prefix: &str, warnings: &mut Vec<PodEvent>) -> Cause {
    let ResolveError::Failed(message) = error else { return creating("") };
    let message = format!("{prefix}{message}");
    warnings.push(PodEvent::warning(Cause::new(event_reason, &message)));
    creating(&message)
}

fn resolve_container(
    scope: &Scope,
    container: &mut Container,
    pod_blocker: Option<&Cause>,
    warnings: &mut Vec<PodEvent>,
) -> Result<(), Cause> {
    // A container that is blocked may be running, and is then still probed.
    let probes = env::substitute_in_probes(scope, container);
    pod_blocker.cloned().map_or(Ok(()), Err)?;
    if !env_file_keys(container).is_empty() && !scope.sources.env_requests.contains_key(&container.name) {
        return Err(creating("the node has not read the files that its fileKeyRef names"));
    }
    probes.and_then(|()| env::substitute(scope, container)).map_err(|error| {
        let ResolveError::Failed(message) = error else { return creating("") };
        let status = recorded_containers(scope.pod).find(|status| status.name == container.name);
        if status.is_none_or(|status| running(status).is_none() && terminated(status).is_none()) {
            let warning = PodEvent::warning(Cause::new("Failed", format!("Error: {message}")));
            warnings.push(PodEvent { container: Some(container.name.clone()), ..warning });
        }
        Cause::new("CreateContainerConfigError", message)
    })
}

/// Fails only while a secret is loading: a pull may succeed without a secret that is unusable.
fn build_keyring(scope: &Scope, warnings: &mut Vec<PodEvent>) -> Result<Keyring, ResolveError> {
    let mut keyring = Keyring::default();
    let mut unusable = Vec::new();
    for key in pull_secrets(scope.spec) {
        match scope.sources.object(&key, None) {
            Err(ResolveError::Loading) => return Err(ResolveError::Loading),
            Ok(Some(secret)) if keyring.add(secret) => {}
            _ => unusable.push(key.name),
        }
    }
    if !unusable.is_empty() {
        let names = unusable.join(", ");
        let message = format!(
            "Unable to retrieve some image pull secrets ({names}); attempting to pull the image may not succeed."
        );
        warnings.push(PodEvent::warning(Cause::new("FailedToRetrieveImagePullSecret", message)));
    }
    Ok(keyring)
}
