//! What a virtual node is.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ParsedQuantity, SubnetId};

/// A processor architecture, by its Kubernetes name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Architecture {
    /// x86-64.
    #[default]
    Amd64,
    /// 64-bit Arm.
    Arm64,
}

impl Architecture {
    /// The value of the label `kubernetes.io/arch`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }
}

/// An operating system, by its Kubernetes name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OperatingSystem {
    /// Linux.
    #[default]
    Linux,
    /// macOS.
    Darwin,
}

impl OperatingSystem {
    /// The value of the label `kubernetes.io/os`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Linux => "linux",
            Self::Darwin => "darwin",
        }
    }
}

/// A group of Nodes with no machine behind them: one for each zone, and more while pods need them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct VirtualNode {
    /// The name of the group, and of its first Node.
    pub name: String,
    /// The subnets that its pods' instances may be in.
    #[serde(default)]
    pub subnets: Vec<SubnetId>,
    /// The architecture of its pods.
    #[serde(default)]
    pub architecture: Architecture,
    /// The operating system of its pods.
    #[serde(default)]
    pub os: OperatingSystem,
    /// The port of its kubelet API. Each entry needs its own.
    #[serde(default = "default_port")]
    pub port: u16,
    /// More labels for its Nodes.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// The most that the scheduler may place on all its Nodes together, by resource name. The rest grows with use.
    #[serde(default)]
    pub capacity: BTreeMap<String, Quantity>,
    /// It has left the settings. Its Nodes are cordoned, served until they are empty, and then deleted.
    #[serde(skip)]
    pub is_draining: bool,
}

/// Where and on what a provider can run the pods of a [`VirtualNode`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeTopology {
    /// The value of the region label.
    pub region: Option<String>,
    /// Each gets a Node, and the first the one with the group's name. They must be DNS labels that begin with a letter.
    pub zones: Vec<String>,
    /// The labels by which a pod may choose its machine, with their values. A pod that selects one gets a Node that has it.
    pub selectable_labels: BTreeMap<String, BTreeSet<String>>,
    /// The most of a resource that any machine has. No Node grows for a pod that requests more.
    pub largest: BTreeMap<String, ParsedQuantity>,
    /// The CSI drivers whose volumes the provider attaches by itself, each with its topology keys. A driver provisions
    /// only for a Node whose CSINode lists it.
    pub csi_drivers: BTreeMap<String, Vec<String>>,
}

fn default_port() -> u16 {
    10250
}

impl VirtualNode {
    /// A Linux node for x86-64 on port 10250.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            subnets: Vec::new(),
            architecture: Architecture::default(),
            os: OperatingSystem::default(),
            port: default_port(),
            labels: BTreeMap::new(),
            capacity: BTreeMap::new(),
            is_draining: false,
        }
    }
}
