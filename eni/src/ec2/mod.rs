//! The part of EC2 that trunk and branch interfaces need.

mod convert;
mod sdk;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, Ipv6Addr};

use async_trait::async_trait;
use provider_core::cloud::CloudError;
use provider_core::node::{Platform, Subnet};
use provider_core::{EniId, InstanceId, SecurityGroupId, SubnetId};

pub use self::sdk::SdkEc2;
use crate::VlanId;

provider_core::actions! {
    /// Every action that [`SdkEc2`] calls, for an IAM policy.
    ASSOCIATE = "AssociateTrunkInterface",
    ATTACH = "AttachNetworkInterface",
    CREATE = "CreateNetworkInterface",
    PERMIT = "CreateNetworkInterfacePermission",
    CREATE_TAGS = "CreateTags",
    DELETE = "DeleteNetworkInterface",
    DESCRIBE_TYPES = "DescribeInstanceTypes",
    DESCRIBE_INSTANCES = "DescribeInstances",
    DESCRIBE_INTERFACES = "DescribeNetworkInterfaces",
    DESCRIBE_SUBNETS = "DescribeSubnets",
    DESCRIBE_ASSOCIATIONS = "DescribeTrunkInterfaceAssociations",
    DETACH = "DetachNetworkInterface",
    DISASSOCIATE = "DisassociateTrunkInterface",
    MODIFY = "ModifyNetworkInterfaceAttribute",
}

/// Tags by key.
pub type Tags = BTreeMap<String, String>;

/// EC2, with throttling and transient errors already dealt with. A listing is complete or fails, and leaves out what
/// does not exist.
///
/// # Errors
///
/// Each method fails with the error that EC2 gave, or because it gave no usable answer.
#[cfg_attr(any(test, feature = "mock"), mockall::automock)]
#[async_trait]
pub trait InterfaceApi: Send + Sync {
    /// Those of up to 200 instances that have not ended.
    async fn instances(&self, ids: &[InstanceId]) -> Result<Vec<Instance>, CloudError>;

    /// Up to 100 instance types.
    async fn instance_types(&self, names: &[String]) -> Result<Vec<InstanceType>, CloudError>;

    /// Up to 200 subnets.
    async fn subnets(&self, ids: &[SubnetId]) -> Result<Vec<Subnet>, CloudError>;

    /// The interfaces whose tag `key` has one of up to 200 `values`.
    async fn interfaces_tagged(&self, key: &str, values: &[String]) -> Result<Vec<Interface>, CloudError>;

    /// Up to 200 interfaces.
    async fn interfaces(&self, ids: &[EniId]) -> Result<Vec<Interface>, CloudError>;

    /// Sets these tags of an interface.
    async fn set_tags(&self, id: &EniId, tags: &Tags) -> Result<(), CloudError>;

    /// Creates an interface.
    async fn create(&self, spec: &InterfaceSpec, token: &str) -> Result<Interface, CloudError>;

    /// Lets the interface's own account attach it to instances.
    async fn permit_attaching(&self, interface: &Interface) -> Result<(), CloudError>;

    /// Begins to attach an interface.
    async fn attach(&self, id: &EniId, instance: &InstanceId, device_index: u32) -> Result<(), CloudError>;

    /// Has an attached interface deleted along with its instance.
    async fn delete_on_termination(&self, id: &EniId, attachment: &str) -> Result<(), CloudError>;

    /// Replaces an interface's groups.
    async fn set_groups(&self, id: &EniId, groups: &[SecurityGroupId]) -> Result<(), CloudError>;

    /// Puts a branch on a trunk, and gives the association's id.
    async fn associate(&self, branch: &EniId, trunk: &EniId, vlan: VlanId, token: &str) -> Result<String, CloudError>;

    /// The id of a branch's association. With `among`, only that association is looked at, which is far cheaper.
    async fn association_of(&self, branch: &EniId, among: Option<String>) -> Result<Option<String>, CloudError>;

    /// Takes a branch off its trunk.
    async fn disassociate(&self, association: &str, token: &str) -> Result<(), CloudError>;

    /// Begins to detach an interface.
    async fn detach(&self, attachment: &str) -> Result<(), CloudError>;

    /// Deletes an interface.
    async fn delete(&self, id: &EniId) -> Result<(), CloudError>;
}

/// An instance.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Instance {
    /// Its id.
    pub id: InstanceId,
    /// Its type.
    pub instance_type: String,
    /// Its operating system.
    pub platform: Platform,
    /// The subnet of its primary interface.
    pub subnet: SubnetId,
    /// The groups of its primary interface.
    pub groups: Vec<SecurityGroupId>,
    /// The device indexes in use on its first network card.
    pub device_indexes: BTreeSet<u32>,
    /// Its trunk.
    pub trunk: Option<(EniId, Attachment)>,
}

impl Instance {
    /// A Linux instance with its primary interface alone.
    pub fn new(id: InstanceId, instance_type: impl Into<String>, subnet: SubnetId) -> Self {
        let (instance_type, device_indexes) = (instance_type.into(), BTreeSet::from([0]));
        Self { id, instance_type, platform: Platform::Linux, subnet, groups: Vec::new(), device_indexes, trunk: None }
    }
}

/// What matters of an instance type.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct InstanceType {
    /// Its name.
    pub name: String,
    /// Whether it is built on Nitro.
    pub is_nitro: bool,
    /// How many interfaces its first network card takes.
    pub max_interfaces: u32,
}

/// An interface's attachment to an instance.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attachment {
    /// Its id.
    pub id: String,
    /// Whether it is complete, and no detachment has begun.
    pub is_attached: bool,
    /// Whether the interface is deleted along with the instance.
    pub deletes_on_termination: bool,
}

/// A network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// Its id.
    pub id: EniId,
    /// The account that it is in.
    pub account: String,
    /// Whether it is a trunk.
    pub is_trunk: bool,
    /// Its subnet.
    pub subnet: SubnetId,
    /// Its groups, sorted.
    pub groups: Vec<SecurityGroupId>,
    /// Its MAC address.
    pub mac: String,
    /// Its primary IPv4 address.
    pub ipv4: Option<Ipv4Addr>,
    /// Its first IPv6 address.
    pub ipv6: Option<Ipv6Addr>,
    /// The instance that it is attached to.
    pub attachment: Option<(InstanceId, Attachment)>,
    /// Its tags.
    pub tags: Tags,
}

impl Interface {
    /// An unattached interface without addresses, groups or tags.
    pub fn new(id: EniId, subnet: SubnetId) -> Self {
        let (account, groups, mac, tags) = Default::default();
        Self { id, account, is_trunk: false, subnet, groups, mac, ipv4: None, ipv6: None, attachment: None, tags }
    }
}

/// An interface to be created.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InterfaceSpec {
    /// Whether it is a trunk. Otherwise it is to be a branch.
    pub is_trunk: bool,
    /// Its subnet.
    pub subnet: SubnetId,
    /// Its groups.
    pub groups: Vec<SecurityGroupId>,
    /// Whether it gets an IPv6 address.
    pub has_ipv6: bool,
    /// Its tags.
    pub tags: Tags,
}
