//! Requests and limits of the agent's spec, with those that follow from others.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use provider_core::ParsedQuantity;
use vm_agent_proto::v1;

use crate::class::{GPU_RESOURCES, pod_limit};

/// What the container of this name asks for.
pub(in crate::pods) fn requirements<'a>(spec: &'a PodSpec, name: &str) -> Option<&'a ResourceRequirements> {
    spec.init_containers.iter().flatten().chain(&spec.containers).find(|it| it.name == name)?.resources.as_ref()
}

/// As on a kubelet, a container without a limit gets the pod's own, so that a program can size itself by its cgroup.
pub(in crate::pods) fn of_container(spec: &PodSpec, name: &str) -> v1::Resources {
    let own = requirements(spec, name);
    let (requests, limits) = (own.and_then(|it| it.requests.as_ref()), own.and_then(|it| it.limits.as_ref()));
    let of_pod = spec.resources.as_ref().and_then(|it| it.limits.as_ref());
    let is_set = |amount: &ParsedQuantity| *amount != ParsedQuantity::default();
    let limit = |name| amount(limits, name).filter(is_set).or_else(|| amount(of_pod, name)).unwrap_or_default();
    let units = |list, name| amount(list, name).unwrap_or_default().units();
    v1::Resources {
        cpu_request_millis: amount(requests, "cpu").unwrap_or_else(|| limit("cpu")).millis(),
        cpu_limit_millis: limit("cpu").millis(),
        memory_request_bytes: units(requests, "memory"),
        memory_limit_bytes: limit("memory").units(),
        // An instance has one kind at most.
        gpus: GPU_RESOURCES.iter().filter_map(|(name, _)| units(limits, name).try_into().ok()).max().unwrap_or(0),
        storage_limit_bytes: units(limits, "ephemeral-storage"),
    }
}

/// The bounds on all containers together, which are also those of a volume in memory.
pub(super) fn of_pod(spec: &PodSpec) -> v1::Resources {
    let [cpu, memory] = ["cpu", "memory"].map(|name| pod_limit(spec, name).unwrap_or_default());
    v1::Resources { cpu_limit_millis: cpu.millis(), memory_limit_bytes: memory.units(), ..v1::Resources::default() }
}

/// Only the limits that the pod itself states. To add a limit to a pod that has run without it could kill its containers.
pub(in crate::pods) fn stated_by_pod(spec: &PodSpec) -> v1::Resources {
    let limits = spec.resources.as_ref().and_then(|it| it.limits.as_ref());
    let [cpu, memory] = ["cpu", "memory"].map(|name| amount(limits, name).unwrap_or_default());
    v1::Resources { cpu_limit_millis: cpu.millis(), memory_limit_bytes: memory.units(), ..v1::Resources::default() }
}

fn amount(list: Option<&BTreeMap<String, Quantity>>, name: &str) -> Option<ParsedQuantity> {
    ParsedQuantity::try_from(list?.get(name)?).ok()
}
