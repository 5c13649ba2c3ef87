//! What is known of a managed node.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use ipnet::{Ipv4Net, Ipv6Net};
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use serde::Serialize;

use super::error::ResourceError;
use super::pods::RequestingPods;
use crate::{InstanceId, PodUid, SecurityGroupId, SubnetId};

/// Looks up the instances and subnets of nodes. It is asked about all nodes at once, so it should merge calls.
///
/// # Errors
///
/// Each method fails if the look-up does, or finds nothing. The manager asks again after a pause.
#[cfg_attr(any(test, feature = "mock"), mockall::automock)]
#[async_trait]
pub trait InstanceSource: Send + Sync {
    /// An instance that has not ended.
    async fn instance(&self, id: &InstanceId) -> Result<InstanceDetails, ResourceError>;

    /// A subnet's ranges.
    async fn subnet(&self, id: &SubnetId) -> Result<Subnet, ResourceError>;
}

/// An instance's operating system.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub enum Platform {
    /// Linux.
    Linux,
    /// Windows.
    Windows,
    /// macOS.
    MacOs,
}

/// The instance behind a node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct InstanceDetails {
    /// Its id.
    pub id: InstanceId,
    /// Its type, such as `m5.large`.
    pub instance_type: String,
    /// Its operating system.
    pub platform: Platform,
    /// Whether it is built on Nitro, as a guest or on bare metal.
    pub is_nitro: bool,
    /// The subnet of its primary interface. `None` if the manager has no [`InstanceSource`].
    pub subnet: Option<SubnetId>,
    /// The groups of its primary interface.
    pub groups: Vec<SecurityGroupId>,
    /// How many interfaces it can have.
    pub max_interfaces: u32,
    /// The device indexes that had an interface when the node was initialised.
    pub device_indexes: BTreeSet<u32>,
}

impl InstanceDetails {
    /// A Linux instance on Nitro with no groups and room for its primary interface alone.
    pub fn new(id: InstanceId, instance_type: impl Into<String>, subnet: SubnetId) -> Self {
        Self { is_nitro: true, subnet: Some(subnet), ..Self::without_ec2(id, instance_type.into()) }
    }

    pub(super) fn without_ec2(id: InstanceId, instance_type: String) -> Self {
        Self {
            id,
            instance_type,
            platform: Platform::Linux,
            is_nitro: false,
            subnet: None,
            groups: Vec::new(),
            max_interfaces: 1,
            device_indexes: BTreeSet::from([0]),
        }
    }
}

/// A subnet and its ranges.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Subnet {
    /// Its id.
    pub id: SubnetId,
    /// Its IPv4 range, unless it is for IPv6 only.
    pub ipv4: Option<Ipv4Net>,
    /// Its IPv6 range.
    pub ipv6: Option<Ipv6Net>,
}

impl Subnet {
    /// A subnet with these ranges.
    pub fn new(id: SubnetId, ipv4: Option<Ipv4Net>, ipv6: Option<Ipv6Net>) -> Self {
        Self { id, ipv4, ipv6 }
    }
}

/// A node whose resources are managed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ManagedNode {
    /// The Node's name.
    pub name: String,
    /// The Node, as the subject of events.
    #[serde(skip)]
    pub reference: ObjectReference,
    /// Its instance.
    pub instance: InstanceDetails,
    /// Where new interfaces go: the selector's subnet, or else the instance's. `None` without an [`InstanceSource`].
    pub subnet: Option<Subnet>,
    /// The groups that the selector names, or else the instance's.
    pub groups: Vec<SecurityGroupId>,
    #[serde(skip)]
    pub(super) pods: RequestingPods,
}

impl ManagedNode {
    /// A node without pods, for a test of a provider.
    pub fn new(name: impl Into<String>, instance: InstanceDetails, subnet: Option<Subnet>) -> Self {
        let (reference, pods) = Default::default();
        Self { name: name.into(), reference, groups: instance.groups.clone(), instance, subnet, pods }
    }

    /// Its unfinished pods that request a provider's resource, as of now.
    pub fn pods(&self) -> Vec<Arc<Pod>> {
        self.pods.on(&self.name)
    }

    /// Whether an unfinished pod of this UID requests a provider's resource on another node.
    pub fn is_elsewhere(&self, pod: &PodUid) -> bool {
        self.pods
            .get(pod)
            .is_some_and(|pod| pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()) != Some(&self.name))
    }

    /// Queues its pods for another allocation. Call it when capacity frees after [`ResourceError::Full`].
    /// A pod that is backing off after another error keeps waiting.
    pub fn retry_pods(&self) {
        self.pods.retry_on(&self.name);
    }
}
