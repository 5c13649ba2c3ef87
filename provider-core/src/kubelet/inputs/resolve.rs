//! A pod's inputs, as a pure function of the pod and what is known of its sources.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};

use super::Environment;
use super::pull_secrets::Keyring;
use super::sources::{Budget, Problem, Sources, containers, mounted_volumes, pull_secrets};
use crate::kubelet::status::{CREATING, has_run, running, terminated};
use crate::pod::{Cause, PodEvent, PodInputs, ResolvedContainer, recorded_containers};

/// All that one resolution may read.
pub(super) struct Scope<'a> {
    pub(super) pod: &'a Pod,
    pub(super) spec: &'a PodSpec,
    pub(super) sources: &'a Sources,
    pub(super) environment: &'a Environment,
    pub(super) budget: Budget,
}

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
        let Some(content) = scope.volume(volume) else { continue };
        let prefix = format!("MountVolume.SetUp failed for volume {:?} : ", volume.name);
        volumes.insert(
            volume.name.clone(),
            content.map_err(|problem| hold(problem, "FailedMount", &prefix, &mut warnings)),
        );
    }
    let hostname = scope.hostname().map_err(|problem| hold(problem, "FailedCreatePodSandBox", "", &mut warnings));
    let keyring = scope.keyring(&mut warnings).map_err(|_| creating(""));
    // Once a container has run, the volumes are in place, and a restart makes do with what they last held.
    let volume_hold = volumes.values().find_map(|content| content.as_ref().err()).filter(|_| !has_started);
    let pod_hold = hostname.as_ref().err().or(volume_hold).or(keyring.as_ref().err());

    let mut resolved = Vec::with_capacity(containers.len());
    for (kind, mut spec) in containers {
        let blocked = pod_hold.cloned().or_else(|| scope.resolve_container(&mut spec, &mut warnings).err());
        let image = spec.image.as_deref().unwrap_or_default();
        let credentials =
            keyring.as_ref().map(|it| it.matching(image, &environment.registry_mirrors)).unwrap_or_default();
        resolved.push(ResolvedContainer { kind, spec, blocked, credentials });
    }

    let (dns, dns_warning) = scope.dns();
    warnings.extend(dns_warning.filter(|_| !has_started).map(PodEvent::warning));
    let (hostname, hosts_file) = (hostname.unwrap_or_default(), scope.hosts_file());
    (PodInputs { containers: resolved, volumes, hostname, hosts_file, dns }, warnings)
}

fn creating(message: &str) -> Cause {
    Cause::new(CREATING, message)
}

/// What containers show while `problem` holds the whole pod up.
fn hold(problem: Problem, event_reason: &str, prefix: &str, warnings: &mut Vec<PodEvent>) -> Cause {
    let Problem::Broken(message) = problem else { return creating("") };
    let message = format!("{prefix}{message}");
    warnings.push(PodEvent::warning(Cause::new(event_reason, &message)));
    creating(&message)
}

impl Scope<'_> {
    pub(super) fn ip(&self) -> Option<&str> {
        self.pod.status.as_ref()?.pod_ip.as_deref()
    }

    fn resolve_container(&self, container: &mut Container, warnings: &mut Vec<PodEvent>) -> Result<(), Cause> {
        self.substitute(container).map_err(|problem| {
            let Problem::Broken(message) = problem else { return creating("") };
            let status = recorded_containers(self.pod).find(|status| status.name == container.name);
            if status.is_none_or(|status| running(status).is_none() && terminated(status).is_none()) {
                let warning = PodEvent::warning(Cause::new("Failed", format!("Error: {message}")));
                warnings.push(PodEvent { container: Some(container.name.clone()), ..warning });
            }
            Cause::new("CreateContainerConfigError", message)
        })
    }

    /// Fails only while a secret is loading: the pull is worth a try without one that cannot be had.
    fn keyring(&self, warnings: &mut Vec<PodEvent>) -> Result<Keyring, Problem> {
        let mut keyring = Keyring::default();
        let mut unusable = Vec::new();
        for key in pull_secrets(self.spec) {
            match self.sources.object(&key, None) {
                Err(Problem::Loading) => return Err(Problem::Loading),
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
}
