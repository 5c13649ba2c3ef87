//! The account's resources, as tests see them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, Ipv6Addr};

use bytes::Bytes;
use ipnet::{Ipv4Net, Ipv6Net};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// A resource's tags.
pub type Tags = BTreeMap<String, String>;

/// Everything in the account by id, including what listings do not show yet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// Instances. Terminated ones stay for an hour.
    pub instances: BTreeMap<String, Instance>,
    /// Network interfaces, those made by a launch included.
    pub interfaces: BTreeMap<String, Interface>,
    /// Associations of branch interfaces with trunks.
    pub associations: BTreeMap<String, Association>,
    /// EBS volumes.
    pub volumes: BTreeMap<String, Volume>,
    /// EBS snapshots.
    #[serde(default)]
    pub ebs_snapshots: BTreeMap<String, EbsSnapshot>,
    /// The standalone volumes that were deleted with an instance.
    #[serde(default)]
    pub lost_volumes: BTreeSet<String>,
    /// Dedicated hosts. Released ones stay for an hour.
    pub hosts: BTreeMap<String, Host>,
    /// Subnets.
    pub subnets: BTreeMap<String, Subnet>,
    /// Security groups.
    pub groups: BTreeMap<String, SecurityGroup>,
    /// Images.
    pub images: BTreeMap<String, Image>,
    /// The ids marked with [`Simulator::mark_foreign`](super::Simulator::mark_foreign).
    pub foreign: BTreeSet<String>,
}

impl Snapshot {
    /// Instances that are neither `shutting-down` nor `terminated`.
    pub fn live_instances(&self) -> impl Iterator<Item = &Instance> {
        self.instances.values().filter(|instance| instance.state.is_live())
    }
}

/// An instance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Instance {
    /// Its id.
    pub id: String,
    /// Shared by the instances of one launch.
    pub reservation_id: String,
    /// Its place in that launch.
    pub launch_index: u32,
    /// The launch's client token.
    pub client_token: Option<String>,
    /// Whether a test added it, so that no API call launched it and no hypervisor runs it.
    pub seeded: bool,
    /// Its state.
    pub state: InstanceState,
    /// Why it stopped or ended.
    pub state_reason: Option<StateReason>,
    /// When it was told to stop or to terminate.
    #[serde(default)]
    pub transition_time: Option<Timestamp>,
    /// The capacity reservation that it was launched in.
    #[serde(default)]
    pub capacity_reservation_id: Option<String>,
    /// Its placement group. Any name exists, with the strategy `cluster`.
    #[serde(default)]
    pub placement_group: Option<String>,
    /// When it was launched or last started.
    pub launch_time: Timestamp,
    /// Its type.
    pub instance_type: String,
    /// Its image.
    pub image_id: String,
    /// Its market.
    pub market: Market,
    /// When a Spot interruption will end it.
    pub interruption_time: Option<Timestamp>,
    /// When EC2 recommended that it be replaced.
    pub rebalance_time: Option<Timestamp>,
    /// What EC2 has planned for it.
    pub scheduled_event: Option<ScheduledEvent>,
    /// The end of its console, as `GetConsoleOutput` last read it. Left out when serialized.
    #[serde(skip)]
    pub console_output: Bytes,
    /// Its zone.
    pub zone: String,
    /// Its subnet.
    pub subnet_id: String,
    /// Its address. Once it is terminated, another may have it.
    pub private_ip: Ipv4Addr,
    /// The security groups of its primary interface.
    pub groups: Vec<String>,
    /// Its interfaces by device index.
    pub interfaces: BTreeMap<u32, String>,
    /// Its volumes by device name.
    pub volumes: BTreeMap<String, String>,
    /// The dedicated host it was last placed on.
    pub host_id: Option<String>,
    /// The ARN of its instance profile.
    pub profile_arn: Option<String>,
    /// Its key pair.
    pub key_name: Option<String>,
    /// Its user data, decoded. Left out when serialized.
    #[serde(skip)]
    pub user_data: Bytes,
    /// How its metadata service is set up.
    pub metadata: MetadataOptions,
    /// Whether a shutdown from inside terminates it instead of stopping it.
    pub terminate_on_shutdown: bool,
    /// Its tags.
    pub tags: Tags,
}

/// The states of an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum InstanceState {
    /// Launched or started, and not yet running.
    Pending,
    /// Running.
    Running,
    /// On its way to `Stopped`.
    Stopping,
    /// Off, with its disk and address kept.
    Stopped,
    /// On its way to `Terminated`.
    ShuttingDown,
    /// Gone.
    Terminated,
}

impl InstanceState {
    /// Whether the instance runs or can run again.
    pub fn is_live(self) -> bool {
        !matches!(self, Self::ShuttingDown | Self::Terminated)
    }

    /// EC2's name for the state.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Stopping => "stopping",
            Self::Stopped => "stopped",
            Self::ShuttingDown => "shutting-down",
            Self::Terminated => "terminated",
        }
    }
}

/// Why an instance stopped or ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum StateReason {
    /// `StopInstances` or `TerminateInstances`.
    ApiCall,
    /// Its operating system shut down.
    InstanceShutdown,
    /// A Spot interruption.
    SpotInterruption,
    /// It was killed from outside or failed to boot.
    InternalError,
}

/// Maintenance that EC2 announces in an instance's metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ScheduledEvent {
    /// What will happen.
    pub code: EventCode,
    /// When.
    pub not_before: Timestamp,
}

/// The kinds of scheduled event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum EventCode {
    /// The instance is terminated.
    InstanceRetirement,
    /// The instance is rebooted.
    SystemReboot,
}

/// How an instance is paid for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Market {
    /// On demand.
    OnDemand,
    /// A one-time Spot request.
    Spot,
}

/// How an instance's metadata service is set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MetadataOptions {
    /// Whether it answers at all.
    pub enabled: bool,
    /// Whether it refuses requests without a token.
    pub tokens_required: bool,
    /// The hop limit, which is reported and not enforced.
    pub hop_limit: u32,
}

/// A network interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Interface {
    /// Its id.
    pub id: String,
    /// Its kind.
    pub kind: InterfaceKind,
    /// Its description.
    pub description: String,
    /// Its subnet.
    pub subnet_id: String,
    /// Its zone.
    pub zone: String,
    /// Its MAC address.
    pub mac: String,
    /// Its IPv4 address.
    pub private_ip: Ipv4Addr,
    /// Its IPv6 addresses.
    pub ipv6: Vec<Ipv6Addr>,
    /// Its security groups.
    pub groups: Vec<String>,
    /// Its attachment to an instance.
    pub attachment: Option<Attachment>,
    /// Its association with a trunk.
    pub association_id: Option<String>,
    /// Its tags.
    pub tags: Tags,
}

/// The kinds of network interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum InterfaceKind {
    /// An ordinary interface.
    Standard,
    /// One that carries branches.
    Trunk,
    /// One created as a branch, or associated with a trunk.
    Branch,
}

/// An interface's attachment to an instance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Attachment {
    /// Its id.
    pub id: String,
    /// The instance.
    pub instance_id: String,
    /// The device index; 0 is the primary interface.
    pub device_index: u32,
    /// Its state.
    pub state: AttachmentState,
    /// When it was made.
    pub time: Timestamp,
    /// Whether the interface is deleted with the instance.
    pub delete_on_termination: bool,
}

/// The states of an attachment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum AttachmentState {
    /// Not yet usable.
    Attaching,
    /// Usable.
    #[default]
    Attached,
    /// About to end.
    Detaching,
}

/// A branch interface's association with a trunk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Association {
    /// Its id.
    pub id: String,
    /// The trunk interface.
    pub trunk_id: String,
    /// The branch interface.
    pub branch_id: String,
    /// The branch's VLAN.
    pub vlan: u16,
    /// Its tags.
    pub tags: Tags,
}

/// An EBS volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Volume {
    /// Its id.
    pub id: String,
    /// Its zone.
    pub zone: String,
    /// What its image and its launch asked for.
    pub spec: VolumeSpec,
    /// When it was made.
    pub create_time: Timestamp,
    /// The instance it is attached to.
    pub instance_id: Option<String>,
    /// How far that has come.
    #[serde(default)]
    pub attachment: AttachmentState,
    /// Whether it was made by itself, as for a claim, and not by a launch.
    #[serde(default)]
    pub standalone: bool,
    /// The snapshot that it was made from.
    pub snapshot_id: Option<String>,
    /// The volume that this snapshot was taken of, if the account has had it.
    #[serde(default)]
    pub source_volume_id: Option<String>,
    /// Its tags.
    pub tags: Tags,
}

/// An EBS snapshot. A sandbox copies its content only when that is needed, from its volume as that is then.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EbsSnapshot {
    /// Its id.
    pub id: String,
    /// The volume that it was taken of.
    pub volume_id: String,
    /// The size of that.
    pub size_gib: u32,
    /// When it was taken.
    pub start_time: Timestamp,
    /// Whether it is `completed`, or else `pending`.
    pub is_completed: bool,
    /// Its tags.
    pub tags: Tags,
}

/// What an image or a launch says of a volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VolumeSpec {
    /// Its device name on the instance.
    pub device: String,
    /// Its size.
    pub size_gib: u32,
    /// Its type, such as `gp3`.
    pub volume_type: String,
    /// Whether it is encrypted.
    pub encrypted: bool,
    /// The KMS key that the launch named.
    pub kms_key_id: Option<String>,
    /// The IOPS that the launch asked for.
    pub iops: Option<u32>,
    /// The throughput that the launch asked for, in MiB/s.
    pub throughput: Option<u32>,
    /// Whether it is deleted with the instance.
    pub delete_on_termination: bool,
}

/// A dedicated host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Host {
    /// Its id.
    pub id: String,
    /// Its state.
    pub state: HostState,
    /// Its zone.
    pub zone: String,
    /// The type it runs.
    pub instance_type: String,
    /// Whether it takes launches that name no host.
    pub auto_placement: bool,
    /// The allocation's client token.
    pub client_token: Option<String>,
    /// When it was allocated.
    pub allocation_time: Timestamp,
    /// When it was released.
    pub release_time: Option<Timestamp>,
    /// How many instances it has room for.
    pub slots: u32,
    /// The instances on it.
    pub instances: BTreeSet<String>,
    /// Its tags.
    pub tags: Tags,
}

/// The states of a dedicated host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HostState {
    /// In service, with or without an instance.
    Available,
    /// Being scrubbed.
    Pending,
    /// Given back.
    Released,
}

/// A subnet of the VPC.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Subnet {
    /// Its id.
    pub id: String,
    /// Its zone.
    pub zone: String,
    /// Its IPv4 range, of which five addresses are reserved.
    pub cidr: Ipv4Net,
    /// Its IPv6 range.
    pub ipv6_cidr: Option<Ipv6Net>,
    /// Its tags.
    pub tags: Tags,
}

impl Subnet {
    /// A subnet without IPv6.
    pub fn new(id: impl Into<String>, zone: impl Into<String>, cidr: Ipv4Net) -> Self {
        Self { id: id.into(), zone: zone.into(), cidr, ipv6_cidr: None, tags: Tags::new() }
    }
}

/// A security group. It has no rules.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SecurityGroup {
    /// Its id.
    pub id: String,
    /// Its name.
    pub name: String,
    /// What it lets in.
    #[serde(default)]
    pub ingress: Vec<SecurityGroupRule>,
    /// What it lets out.
    #[serde(default)]
    pub egress: Vec<SecurityGroupRule>,
    /// Its tags.
    pub tags: Tags,
}

/// What a security group lets through.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecurityGroupRule {
    /// A protocol such as `tcp` with its first and last port, or `None` for all traffic.
    pub ports: Option<(String, u16, u16)>,
    /// A group's id, or a range of addresses.
    pub peer: String,
}

impl SecurityGroupRule {
    /// All traffic.
    pub fn all(peer: &str) -> Self {
        Self { ports: None, peer: peer.into() }
    }

    /// One port.
    pub fn port(protocol: &str, port: u16, peer: &str) -> Self {
        Self { ports: Some((protocol.into(), port, port)), peer: peer.into() }
    }
}

impl SecurityGroup {
    /// A group without tags that, as on EC2, lets nothing in and everything out.
    pub fn new(id: impl Into<String>, name: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            name: name.into(),
            ingress: Vec::new(),
            egress: vec![SecurityGroupRule::all("0.0.0.0/0")],
            tags: Tags::new(),
        }
    }

    /// Adds an inbound rule.
    #[must_use]
    pub fn admit(mut self, rule: SecurityGroupRule) -> Self {
        self.ingress.push(rule);
        self
    }

    /// Adds a tag.
    #[must_use]
    pub fn tag(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.tags.insert(key.into(), value.into());
        self
    }
}

/// A machine image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Image {
    /// Its id.
    pub id: String,
    /// Its name.
    pub name: String,
    /// `x86_64`, `arm64`, `x86_64_mac` or `arm64_mac`.
    pub architecture: String,
    /// Whether its instances report the platform `windows`.
    pub windows: bool,
    /// The device name of its root volume.
    pub root_device: String,
    /// The least size of its root volume.
    pub root_size_gib: u32,
    /// The device names of its further volumes, which are as large as the root volume.
    pub data_devices: Vec<String>,
    /// Whether its volumes outlive an instance, unless the launch says otherwise.
    pub keeps_volumes: bool,
    /// Its tags.
    pub tags: Tags,
}

impl Image {
    /// A Linux image with a root volume of 8 GiB at `/dev/xvda`.
    pub fn new(id: impl Into<String>, name: impl Into<String>, architecture: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            name: name.into(),
            architecture: architecture.into(),
            windows: false,
            root_device: "/dev/xvda".into(),
            root_size_gib: 8,
            data_devices: Vec::new(),
            keeps_volumes: false,
            tags: Tags::new(),
        }
    }
}
