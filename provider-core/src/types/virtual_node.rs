//! What a virtual node is.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::SubnetId;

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

/// A Node with no machine behind it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct VirtualNode {
    /// The Node's name.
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
    /// The port of its kubelet API. Each node needs its own.
    #[serde(default = "default_port")]
    pub port: u16,
    /// More labels for the Node.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// What the scheduler may place on it in all, by resource name, laid over generous defaults.
    #[serde(default)]
    pub capacity: BTreeMap<String, Quantity>,
    /// It has left the settings. Its Node is cordoned, served until it is empty, and then deleted.
    #[serde(skip)]
    pub is_draining: bool,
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
