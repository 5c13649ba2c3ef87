//! The custom resource, as operators write it.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use provider_core::{Architecture, CapacityReservationId, HumanDuration, ImageId, SecurityGroupId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::daemon_sets::DaemonSetName;
use super::images::{ImageSource, Images};
use crate::boot_script::Runtime;
use crate::cost::Dollars;
use crate::ec2::RootVolume;

/// What kind of instance a pod gets.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "solopod.io",
    version = "v1alpha1",
    kind = "InstanceClass",
    plural = "instanceclasses",
    doc = "A kind of EC2 instance that pods can ask for.",
    status = "InstanceClassStatus",
    derive = "PartialEq",
    printcolumn = r#"{"name":"Warm","type":"integer","jsonPath":".status.warm"}"#,
    printcolumn = r#"{"name":"Stopped","type":"integer","jsonPath":".status.stopped"}"#,
    printcolumn = r#"{"name":"In-Use","type":"integer","jsonPath":".status.inUse"}"#,
    printcolumn = r#"{"name":"Pending","type":"integer","jsonPath":".status.pending"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[x_kube(
    validation = Rule::new("self.market == 'OnDemand' || !has(self.dedicatedHosts)")
        .message("dedicatedHosts needs market OnDemand"),
    validation = Rule::new("self.warmPool.stopped == 0 || (self.market == 'OnDemand' && !has(self.dedicatedHosts))")
        .message("warmPool.stopped needs market OnDemand and no dedicatedHosts")
)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct InstanceClassSpec {
    /// The machine image for each architecture. The default is the EKS-optimized Amazon Linux 2023.
    #[serde(default)]
    pub images: Images,
    /// The allowed instance types; `*` and `?` are wildcards. A pod gets the cheapest that fits. Without prices it gets
    /// the smallest, and of equal ones the earliest.
    #[schemars(length(min = 1, max = 64))]
    pub instance_types: Vec<String>,
    /// The instances' security groups. A security group policy that matches a pod replaces them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10))]
    pub security_groups: Vec<SecurityGroupId>,
    /// An IAM instance profile, by name or ARN.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_profile: Option<String>,
    /// Keeps `instanceProfile` from the pod's containers: only the boot script and the agent can use it.
    #[serde(default)]
    pub agent_only_profile: bool,
    /// The name of an EC2 key pair.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_pair: Option<String>,
    /// Tags for each instance, its volumes and its network interface.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tags: BTreeMap<String, String>,
    /// Keys of pod labels that are copied to tags of the pod's instance and volumes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10))]
    pub label_tags: Vec<String>,
    /// The root volume, where the image's own will not do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root_volume: Option<RootVolume>,
    /// A script that runs as root on the first boot, before the agent starts. If it fails, the agent does not start.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16384))]
    pub user_data: Option<String>,
    /// How instances are bought.
    #[serde(default)]
    pub market: MarketPolicy,
    /// How pods are run. The default is `Container` on Linux and `Process` on macOS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Runtime>,
    /// How long the agent may take to answer after a launch. The default is 5m on Linux and 30m on macOS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot_timeout: Option<HumanDuration>,
    /// What the operating system and the agent need, on top of a pod's requests.
    #[serde(default)]
    pub overhead: Overhead,
    /// DaemonSets whose pod templates run on each instance, beside its pod. They count in the instance's size.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub daemon_sets: Vec<DaemonSetName>,
    /// Instances that are kept ready for pods.
    #[serde(default)]
    pub warm_pool: WarmPool,
    /// Runs the instances on dedicated hosts, which Mac instances need.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dedicated_hosts: Option<DedicatedHosts>,
    /// The most instances of this class at one time, pools included.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_instances: Option<u32>,
    /// Limits on what the pods of a namespace may cost in this class. Of several that match, the lowest holds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub budgets: Vec<Budget>,
    /// How long a pod may run. Then it is stopped gracefully, and fails with `MaxLifetimeExceeded`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_lifetime: Option<HumanDuration>,
    /// Lets pods keep an `emptyDir` from one job to the next, in EBS snapshots.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<Cache>,
    /// How long a failed pod's instance is kept for `node-agent debug`, unless the pod is deleted or another needs the room.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_failed_for: Option<HumanDuration>,
    /// How long pods that start together may hold instances, or room for them, while they lack some. The default is
    /// twice `bootTimeout`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_together_timeout: Option<HumanDuration>,
    /// The name of a placement group that the instances are launched into.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 255))]
    pub placement_group: Option<String>,
    /// Capacity Reservations and Capacity Blocks that are used before any other capacity.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub capacity_reservations: Vec<CapacityReservationId>,
    /// The namespaces that may use the class, with wildcards.
    #[serde(default = "all_namespaces")]
    pub namespaces: Vec<String>,
    /// What pods may change with annotations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overrides: Vec<OverrideRule>,
}

fn all_namespaces() -> Vec<String> {
    vec!["*".into()]
}

impl InstanceClassSpec {
    /// An on-demand class for all namespaces, with one image and no pool.
    pub fn new(
        architecture: Architecture,
        image: ImageId,
        instance_types: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let image = ImageSource::Id(image);
        let images = match architecture {
            Architecture::Arm64 => Images { amd64: None, arm64: Some(image) },
            _ => Images { amd64: Some(image), arm64: None },
        };
        let instance_types: Vec<String> = instance_types.into_iter().map(Into::into).collect();
        let spec = serde_json::json!({ "images": images, "instanceTypes": instance_types });
        serde_json::from_value(spec).expect("every other field has a default")
    }
}

/// The caches of a class's pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Cache {
    /// The size of each pod's cache volume in GiB.
    #[serde(rename = "sizeGiB")]
    #[schemars(range(min = 1, max = 16384))]
    pub size_gib: u32,
    /// How long a snapshot is kept after its pod has succeeded.
    #[serde(default = "a_week")]
    pub keep_for: HumanDuration,
}

fn a_week() -> HumanDuration {
    HumanDuration::from_secs(7 * 24 * 3600)
}

/// A limit on the hourly price of a namespace's pods.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Budget {
    /// The namespaces, with wildcards. Each has a budget of its own.
    #[schemars(length(min = 1))]
    pub namespaces: Vec<String>,
    /// In dollars, such as "1.50".
    pub max_hourly: Dollars,
}

/// How a class buys its instances.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum MarketPolicy {
    /// On demand.
    #[default]
    OnDemand,
    /// Spot only: pods wait while there is none.
    Spot,
    /// Spot, and on demand while there is none.
    SpotThenOnDemand,
}

/// What an instance needs for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Overhead {
    /// Thousandths of a vCPU.
    pub cpu_millis: u32,
    /// MiB of memory.
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u32,
    /// The share of a type's nominal memory that the hypervisor and the kernel keep.
    #[schemars(range(max = 90))]
    pub memory_percent: u32,
}

impl Default for Overhead {
    fn default() -> Self {
        Self { cpu_millis: 50, memory_mib: 192, memory_percent: 7 }
    }
}

/// Instances that wait for pods. Each virtual node that the class can serve has a pool of this size.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct WarmPool {
    /// How many are kept running.
    #[schemars(range(max = 10000))]
    pub running: u32,
    /// How many are prepared and then stopped.
    #[schemars(range(max = 10000))]
    pub stopped: u32,
    /// The members' type, one of `instanceTypes`. The default is the cheapest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_type: Option<String>,
    /// Container images that members pull ahead of time.
    pub images: Vec<String>,
    /// Running members also fetch this many of the images that the class's pods have used last.
    #[schemars(range(max = 20))]
    pub recent_images: u32,
    /// The age at which a member is replaced.
    pub max_age: HumanDuration,
    /// The virtual nodes that get a pool, with wildcards.
    pub nodes: Vec<String>,
}

impl Default for WarmPool {
    fn default() -> Self {
        let max_age = HumanDuration::from_secs(24 * 3600);
        Self {
            running: 0,
            stopped: 0,
            instance_type: None,
            images: Vec::new(),
            recent_images: 3,
            max_age,
            nodes: vec!["*".into()],
        }
    }
}

/// Which dedicated hosts a class uses.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct DedicatedHosts {
    /// Tags that a host of yours must have to be used. With none, any free host in the account is used.
    pub match_tags: BTreeMap<String, String>,
    /// The most hosts that Solopod may allocate for the class. AWS bills each Mac host for at least 24 hours.
    pub max_allocated: u32,
}

/// The values that pods in some namespaces may give to annotations `compute.amazonaws.com/*`. Each list takes
/// wildcards, and an empty one allows nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct OverrideRule {
    /// The namespaces that the rule is for.
    #[schemars(length(min = 1))]
    pub namespaces: Vec<String>,
    /// Values of `instance-type`, besides those in the class's `instanceTypes`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub instance_types: Vec<String>,
    /// Values of `image-id`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<String>,
    /// Values of `subnet-id`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub subnets: Vec<String>,
    /// Values in `security-groups`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub security_groups: Vec<String>,
    /// Names of profiles for `instance-profile`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub instance_profiles: Vec<String>,
    /// Values of `key-pair`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub key_pairs: Vec<String>,
}

/// How a class is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct InstanceClassStatus {
    /// Running instances that are ready for a pod.
    pub warm: u32,
    /// Stopped instances that are ready for a pod.
    pub stopped: u32,
    /// Instances that belong to a pod.
    pub in_use: u32,
    /// Pods that wait for an instance.
    pub pending: u32,
    /// The condition `Ready`.
    pub conditions: Vec<Condition>,
    /// Each installation's part of the above.
    pub releases: BTreeMap<String, ClassUsage>,
}

/// One installation's use of a class.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct ClassUsage {
    /// Running instances that are ready for a pod.
    pub warm: u32,
    /// Stopped instances that are ready for a pod.
    pub stopped: u32,
    /// Instances that belong to a pod.
    pub in_use: u32,
    /// Pods that wait for an instance.
    pub pending: u32,
    /// Why the class is not ready, in one word; empty if it is.
    pub reason: String,
    /// What is wrong, and how to fix it.
    pub message: String,
}
