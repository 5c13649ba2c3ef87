//! The instance types on offer.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::wire::{ApiError, ApiResult};

pub(super) struct InstanceType {
    pub name: String,
    pub family: &'static Family,
    pub vcpus: u32,
    pub memory_mib: u32,
    /// Its GPUs or Neuron devices.
    pub accelerators: u32,
    pub interfaces: u32,
    pub addresses_per_interface: u32,
    /// How many branches its trunk carries; 0 if it cannot have one.
    pub branches: u32,
}

impl InstanceType {
    /// The most EBS volumes, the root volume included.
    pub fn max_volumes(&self) -> u32 {
        if self.has_nvme() { 27 } else { 40 }
    }

    pub fn has_nvme(&self) -> bool {
        self.family.hypervisor != Some("xen")
    }
}

pub(super) struct Family {
    pub name: &'static str,
    pub architecture: &'static str,
    /// `None` on bare metal.
    pub hypervisor: Option<&'static str>,
    /// The GPU's name and its memory in MiB.
    pub gpu: Option<(&'static str, u32)>,
    /// The name of its Neuron devices.
    pub neuron: Option<&'static str>,
    /// The vCPUs of a dedicated host; 0 if there are none.
    pub host_vcpus: u32,
    pub mib_per_vcpu: u32,
    sizes: &'static [&'static [Size]],
}

/// Name, vCPUs, interfaces, addresses per interface, branches.
type Size = (&'static str, u32, u32, u32, u32);

const BURSTABLE: &[Size] = &[
    ("nano", 2, 2, 2, 0),
    ("micro", 2, 2, 2, 0),
    ("small", 2, 3, 4, 0),
    ("medium", 2, 3, 6, 0),
    ("large", 2, 3, 12, 0),
    ("xlarge", 4, 4, 15, 0),
    ("2xlarge", 8, 4, 15, 0),
];
const MEDIUM: &[Size] = &[("medium", 1, 2, 4, 4)];
const COMMON: &[Size] =
    &[("large", 2, 3, 10, 9), ("xlarge", 4, 4, 15, 18), ("2xlarge", 8, 4, 15, 38), ("4xlarge", 16, 8, 30, 54)];
const G4DN: &[Size] = &[("xlarge", 4, 3, 10, 39), ("2xlarge", 8, 3, 10, 39), ("12xlarge", 48, 8, 30, 54)];
const G5: &[Size] = &[("xlarge", 4, 4, 15, 4), ("2xlarge", 8, 4, 15, 17), ("12xlarge", 48, 15, 50, 107)];
const INF2: &[Size] = &[("xlarge", 4, 4, 15, 18), ("24xlarge", 96, 15, 50, 107)];

const fn nitro(
    name: &'static str,
    architecture: &'static str,
    mib_per_vcpu: u32,
    host_vcpus: u32,
    sizes: &'static [&'static [Size]],
) -> Family {
    Family { name, architecture, hypervisor: Some("nitro"), gpu: None, neuron: None, host_vcpus, mib_per_vcpu, sizes }
}

static FAMILIES: [Family; 16] = [
    nitro("t3", "x86_64", 4096, 96, &[BURSTABLE]),
    nitro("t4g", "arm64", 4096, 0, &[BURSTABLE]),
    nitro("m5", "x86_64", 4096, 96, &[COMMON, &[("24xlarge", 96, 15, 50, 107)]]),
    nitro("c5", "x86_64", 2048, 72, &[COMMON]),
    nitro("r5", "x86_64", 8192, 96, &[COMMON]),
    nitro("m6i", "x86_64", 4096, 128, &[COMMON]),
    nitro("m6g", "arm64", 4096, 64, &[MEDIUM, COMMON]),
    nitro("c6i", "x86_64", 2048, 128, &[COMMON]),
    nitro("c7g", "arm64", 2048, 64, &[MEDIUM, COMMON]),
    nitro("m7i", "x86_64", 4096, 192, &[COMMON]),
    Family { gpu: Some(("T4", 16384)), ..nitro("g4dn", "x86_64", 4096, 96, &[G4DN]) },
    Family { gpu: Some(("A10G", 24576)), ..nitro("g5", "x86_64", 4096, 192, &[G5]) },
    Family { neuron: Some("Inferentia2"), ..nitro("inf2", "x86_64", 4096, 0, &[INF2]) },
    Family { hypervisor: Some("xen"), ..nitro("m4", "x86_64", 4096, 44, &[&[("large", 2, 2, 10, 0)]]) },
    Family { hypervisor: None, ..nitro("mac1", "x86_64_mac", 0, 12, &[&[("metal", 12, 8, 30, 0)]]) },
    Family { hypervisor: None, ..nitro("mac2", "arm64_mac", 2048, 8, &[&[("metal", 8, 8, 30, 0)]]) },
];

pub(super) static TYPES: LazyLock<BTreeMap<String, InstanceType>> = LazyLock::new(|| {
    let sizes = |family: &'static Family| family.sizes.iter().copied().flatten().map(|size| family.sized(size));
    FAMILIES.iter().flat_map(sizes).map(|sized| (sized.name.clone(), sized)).collect()
});

pub(super) fn find(name: &str) -> ApiResult<&'static InstanceType> {
    TYPES.get(name).ok_or_else(|| ApiError::invalid(format!("Invalid value '{name}' for InstanceType.")))
}

impl Family {
    fn sized(&'static self, &(size, vcpus, interfaces, addresses_per_interface, branches): &Size) -> InstanceType {
        let memory_mib = match size {
            "nano" => 512,
            "micro" => 1024,
            "small" => 2048,
            "medium" if self.is_burstable() => 4096,
            _ if self.name == "mac1" => 32768,
            _ => vcpus * self.mib_per_vcpu,
        };
        let accelerators = match size {
            _ if self.gpu.is_none() && self.neuron.is_none() => 0,
            "12xlarge" => 4,
            "24xlarge" => 6,
            _ => 1,
        };
        let name = format!("{}.{size}", self.name);
        InstanceType {
            name,
            family: self,
            vcpus,
            memory_mib,
            accelerators,
            interfaces,
            addresses_per_interface,
            branches,
        }
    }

    pub fn is_burstable(&self) -> bool {
        self.name.starts_with('t')
    }

    pub fn is_mac(&self) -> bool {
        self.architecture.ends_with("_mac")
    }

    pub fn is_current(&self) -> bool {
        self.hypervisor != Some("xen")
    }

    pub fn threads_per_core(&self) -> u32 {
        if self.architecture.starts_with("arm64") { 1 } else { 2 }
    }

    pub fn usage_classes(&self) -> &'static [&'static str] {
        if self.is_mac() { &["on-demand"] } else { &["on-demand", "spot"] }
    }
}
