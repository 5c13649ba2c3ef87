//! How much a pod needs, and which types have that.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::api::core::v1::{PodSpec, ResourceRequirements};
use provider_core::pod::requests::{effective, limit, requested};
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
    /// What it may come to use. There is no node to burst into.
    pub peak_memory_mib: u64,
    pub disk_bytes: u64,
}

impl Requests {
    pub fn of(spec: &PodSpec) -> Result<Self, QuantityError> {
        let mut gpus = BTreeMap::new();
        for (resource, maker) in GPU_RESOURCES {
            gpus.insert(maker, effective(spec, resource, requested)?.units());
        }
        gpus.retain(|_, count| *count > 0);
        let memory_mib = effective(spec, "memory", requested)?.units().div_ceil(MIB);
        let peak_memory_mib = peak(spec, "memory", |medium| medium == "Memory")?.div_ceil(MIB).max(memory_mib);
        let disk_bytes = peak(spec, "ephemeral-storage", str::is_empty)?;
        Ok(Self {
            cpu_millis: effective(spec, "cpu", requested)?.millis(),
            memory_mib,
            gpus,
            peak_memory_mib,
            disk_bytes,
        })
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

/// The containers' limits, or else their requests, and the `emptyDir` volumes that no limit of the whole pod covers.
fn peak(spec: &PodSpec, resource: &str, is_of_medium: fn(&str) -> bool) -> Result<u64, QuantityError> {
    if let Some(limit) = pod_limit(spec, resource) {
        return Ok(limit.units());
    }
    let mut total = effective(spec, resource, |resources, name| limit(resources, name).or(requested(resources, name)))?;
    let volumes = spec.volumes.iter().flatten().filter_map(|volume| volume.empty_dir.as_ref());
    for volume in volumes.filter(|volume| is_of_medium(volume.medium.as_deref().unwrap_or_default())) {
        total = total + volume.size_limit.as_ref().map(ParsedQuantity::try_from).transpose()?.unwrap_or_default();
    }
    Ok(total.units())
}

/// What is left of a type for its pod.
pub(crate) fn allocatable(candidate: &InstanceType, overhead: Overhead) -> Option<Allocatable> {
    let usable_mib = candidate.memory_mib * u64::from(100u32.saturating_sub(overhead.memory_percent)) / 100;
    Some(Allocatable {
        cpu_millis: (u64::from(candidate.vcpus) * 1000).checked_sub(overhead.cpu_millis.into())?,
        memory_mib: usable_mib.checked_sub(overhead.memory_mib.into())?,
        disk_gib: None,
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
