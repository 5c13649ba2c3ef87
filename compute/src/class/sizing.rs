//! How much a pod needs, and which types have that.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::api::core::v1::{Container, PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use provider_core::{Allocatable, ParsedQuantity, QuantityError};

use super::spec::Overhead;
use crate::ec2::InstanceType;

const MIB: u64 = 1 << 20;
/// Each resource that stands for devices, with their maker.
pub(crate) const GPU_RESOURCES: [(&str, &str); 3] =
    [("nvidia.com/gpu", "nvidia"), ("amd.com/gpu", "amd"), ("aws.amazon.com/neuron", "neuron")];

/// A pod's effective requests.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Requests {
    pub cpu_millis: u64,
    pub memory_mib: u64,
    /// By maker.
    pub gpus: BTreeMap<&'static str, u64>,
}

impl Requests {
    pub fn of(spec: &PodSpec) -> Result<Self, QuantityError> {
        let mut gpus = BTreeMap::new();
        for (resource, maker) in GPU_RESOURCES {
            gpus.insert(maker, effective(spec, resource, requested)?.units());
        }
        gpus.retain(|_, count| *count > 0);
        let memory_mib = effective(spec, "memory", requested)?.units().div_ceil(MIB);
        Ok(Self { cpu_millis: effective(spec, "cpu", requested)?.millis(), memory_mib, gpus })
    }

    pub fn fit(&self, candidate: &InstanceType, overhead: Overhead) -> bool {
        allocatable(candidate, overhead)
            .is_some_and(|it| self.cpu_millis <= it.cpu_millis && self.memory_mib <= it.memory_mib)
            && self.gpus.iter().all(|(maker, count)| candidate.gpu_maker == *maker && *count <= candidate.gpus.into())
    }
}

impl fmt::Display for Requests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}m CPU, {}Mi memory", self.cpu_millis, self.memory_mib)?;
        self.gpus.iter().try_for_each(|(maker, count)| write!(f, ", {count} {maker} GPU"))
    }
}

/// What is left of a type for its pod.
pub(crate) fn allocatable(candidate: &InstanceType, overhead: Overhead) -> Option<Allocatable> {
    let usable_mib = candidate.memory_mib * u64::from(100u32.saturating_sub(overhead.memory_percent)) / 100;
    Some(Allocatable {
        cpu_millis: (u64::from(candidate.vcpus) * 1000).checked_sub(overhead.cpu_millis.into())?,
        memory_mib: usable_mib.checked_sub(overhead.memory_mib.into())?,
    })
}

/// The pod's own limit, or else that of its containers together if each has one.
pub(crate) fn pod_limit(spec: &PodSpec, resource: &str) -> Option<ParsedQuantity> {
    let is_set = |resources: &Option<ResourceRequirements>| {
        limit(resources.as_ref(), resource)
            .is_some_and(|it| ParsedQuantity::try_from(it) != Ok(ParsedQuantity::default()))
    };
    // For a kubelet, a sidecar's limit counts for the init containers after it too.
    let inits = spec.init_containers.iter().flatten();
    let inits = inits.take_while(|it| !(it.restart_policy.as_deref() == Some("Always") && is_set(&it.resources)));
    let mut containers = inits.chain(&spec.containers);
    let is_limited = is_set(&spec.resources) || containers.all(|container| is_set(&container.resources));
    is_limited.then(|| effective(spec, resource, limit).ok())?
}

/// Stands in for the price, which EC2's API does not give: GPUs, then vCPUs and memory, a vCPU counting as 8 GiB.
pub(super) fn size(candidate: &InstanceType) -> (u32, u64) {
    (candidate.gpus, u64::from(candidate.vcpus) * 8192 + candidate.memory_mib)
}

/// Finds a resource's request or its limit.
type Pick = for<'a> fn(Option<&'a ResourceRequirements>, &str) -> Option<&'a Quantity>;

/// Counts one resource as the scheduler does.
fn effective(spec: &PodSpec, resource: &str, pick: Pick) -> Result<ParsedQuantity, QuantityError> {
    let amount = |quantity: Option<&Quantity>| quantity.map_or(Ok(ParsedQuantity::default()), ParsedQuantity::try_from);
    let of = |container: &Container| amount(pick(container.resources.as_ref(), resource));
    let (mut steady, mut peak) = (ParsedQuantity::default(), ParsedQuantity::default());
    for container in spec.init_containers.iter().flatten() {
        let with_sidecars = steady + of(container)?;
        peak = peak.max(with_sidecars);
        if container.restart_policy.as_deref() == Some("Always") {
            steady = with_sidecars;
        }
    }
    for container in &spec.containers {
        steady = steady + of(container)?;
    }
    let whole_pod = pick(spec.resources.as_ref(), resource).map_or(Ok(peak.max(steady)), ParsedQuantity::try_from)?;
    Ok(whole_pod + amount(spec.overhead.as_ref().and_then(|overhead| overhead.get(resource)))?)
}

fn requested<'a>(resources: Option<&'a ResourceRequirements>, resource: &str) -> Option<&'a Quantity> {
    let resources = resources?;
    [&resources.requests, &resources.limits].into_iter().flatten().find_map(|amounts| amounts.get(resource))
}

fn limit<'a>(resources: Option<&'a ResourceRequirements>, resource: &str) -> Option<&'a Quantity> {
    resources?.limits.as_ref()?.get(resource)
}
