//! What goes to EC2 and comes back, without the SDK's types.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use provider_core::{
    Architecture, CapacityReservationId, EniId, HostId, ImageId, InstanceId, OperatingSystem, SecurityGroupId,
    SnapshotId, SubnetId, VolumeId,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A resource's tags.
pub type Tags = BTreeMap<String, String>;

/// A part of a listing. It may be empty although more follows.
#[derive(Clone, Debug, PartialEq)]
pub struct Page<T> {
    /// What it lists.
    pub items: Vec<T>,
    /// The token for the next page.
    pub next: Option<String>,
}

impl<T> From<Vec<T>> for Page<T> {
    /// The last page.
    fn from(items: Vec<T>) -> Self {
        Self { items, next: None }
    }
}

/// How an instance is bought.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CapacityType {
    /// At the list price.
    #[default]
    OnDemand,
    /// From spare capacity, which EC2 may take back.
    Spot,
}

impl std::fmt::Display for CapacityType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::OnDemand => "on-demand",
            Self::Spot => "Spot",
        })
    }
}

/// An instance's root volume. It is deleted with the instance. What is left out comes from the image.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct RootVolume {
    /// Its size in GiB.
    #[serde(rename = "sizeGiB", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 65536))]
    pub size_gib: Option<i32>,
    /// Its EBS type, such as `gp3`.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub volume_type: Option<String>,
    /// Provisioned operations per second.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub iops: Option<i32>,
    /// Provisioned throughput in MiB/s.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub throughput: Option<i32>,
    /// Whether it is encrypted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encrypted: Option<bool>,
    /// The KMS key that encrypts it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kms_key_id: Option<String>,
}

/// An instance type.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InstanceType {
    /// Its name, such as `m5.large`.
    pub name: String,
    /// Its architecture.
    pub architecture: Architecture,
    /// `Darwin` for the Mac types.
    pub os: OperatingSystem,
    /// Its vCPUs.
    pub vcpus: u32,
    /// Its nominal memory.
    pub memory_mib: u64,
    /// Its GPUs or Neuron devices.
    pub gpus: u32,
    /// Their maker, in lower case; `neuron` for Neuron devices.
    pub gpu_maker: String,
    /// Whether its one GPU is a fraction of a real one.
    pub has_fractional_gpu: bool,
    /// Whether it is sold as Spot.
    pub supports_spot: bool,
    /// How many volumes it can attach beside its root volume, as NVMe devices on Linux.
    pub max_volumes: u32,
}

/// Most Nitro types have 28 attachments, of which the root volume and the network interface take one each.
pub(super) const USUAL_MAX_VOLUMES: u32 = 26;

impl InstanceType {
    /// An x86-64 type for Linux with no GPU, which is also sold as Spot.
    pub fn new(name: impl Into<String>, vcpus: u32, memory_mib: u64) -> Self {
        Self {
            name: name.into(),
            architecture: Architecture::Amd64,
            os: OperatingSystem::Linux,
            vcpus,
            memory_mib,
            gpus: 0,
            gpu_maker: String::new(),
            has_fractional_gpu: false,
            supports_spot: true,
            max_volumes: USUAL_MAX_VOLUMES,
        }
    }
}

/// Where an instance is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum InstanceState {
    /// It is about to run.
    Pending,
    /// It runs.
    Running,
    /// It is about to be stopped.
    Stopping,
    /// It is off, and keeps its disks.
    Stopped,
    /// It is about to be terminated.
    ShuttingDown,
    /// It is gone.
    Terminated,
}

impl InstanceState {
    /// Whether it will never run again.
    pub fn is_final(self) -> bool {
        matches!(self, Self::ShuttingDown | Self::Terminated)
    }
}

/// Why EC2 ended an instance, as far as that changes what to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StateReason {
    InsufficientCapacity,
    /// EC2 accepts a launch whose volumes' key it may not use, and then ends the instance.
    UnusableKmsKey,
    Other,
}

impl StateReason {
    pub fn of(instance: &Instance) -> Self {
        match instance.state_reason.split([':', ' ']).next().unwrap_or_default() {
            "Server.InsufficientInstanceCapacity"
            | "Server.SpotInstanceShutdown"
            | "Server.SpotInstanceTermination" => Self::InsufficientCapacity,
            code if code == "Client.InternalError" || code.starts_with("Client.InvalidKMSKey") => Self::UnusableKmsKey,
            _ => Self::Other,
        }
    }
}

/// An instance, as EC2 describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Instance {
    /// Its id.
    pub id: InstanceId,
    /// Its state.
    pub state: InstanceState,
    /// Why it last changed state, beginning with EC2's code; may be empty.
    pub state_reason: String,
    /// Its type's name.
    pub instance_type: String,
    /// Its image.
    pub image: Option<ImageId>,
    /// How it was bought.
    pub market: CapacityType,
    /// Its subnet.
    pub subnet: Option<SubnetId>,
    /// Its availability zone. Unlike the subnet, EC2 still gives it after the instance's end.
    pub zone: Option<String>,
    /// Its primary private address.
    pub ip: Option<IpAddr>,
    /// Its primary interface.
    pub interface: Option<EniId>,
    /// The security groups of that interface, sorted.
    pub groups: Vec<SecurityGroupId>,
    /// The ids of the volumes that end with it.
    pub volumes: Vec<String>,
    /// Those that outlive it.
    pub kept_volumes: Vec<VolumeId>,
    /// When it was launched or last started.
    pub launched_at: Option<Timestamp>,
    /// When it was told to stop or to terminate, if EC2 says.
    pub ended_at: Option<Timestamp>,
    /// Its dedicated host.
    pub host: Option<HostId>,
    /// The client token of its launch.
    pub client_token: String,
    /// Its tags.
    pub tags: Tags,
}

impl Instance {
    /// An on-demand instance of which nothing else is known.
    pub fn new(id: InstanceId, state: InstanceState) -> Self {
        Self {
            id,
            state,
            state_reason: String::new(),
            instance_type: String::new(),
            image: None,
            market: CapacityType::OnDemand,
            subnet: None,
            zone: None,
            ip: None,
            interface: None,
            groups: Vec::new(),
            volumes: Vec::new(),
            kept_volumes: Vec::new(),
            launched_at: None,
            ended_at: None,
            host: None,
            client_token: String::new(),
            tags: Tags::new(),
        }
    }
}

/// The CSI driver that provisions EBS volumes.
pub(crate) const EBS_DRIVER: &str = "ebs.csi.aws.com";

/// An EBS volume.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Volume {
    /// Its id.
    pub id: VolumeId,
    /// Its availability zone.
    pub zone: String,
    /// Whether it is encrypted.
    pub is_encrypted: bool,
    /// Whether it was made from a snapshot.
    pub has_snapshot: bool,
    /// Whether several instances can attach it at once.
    pub is_multi_attach: bool,
    /// Its attachment, until that has ended.
    pub attachment: Option<VolumeAttachment>,
    /// Whether it can be attached or deleted now.
    pub is_available: bool,
    /// When it was made.
    pub created_at: Timestamp,
    /// Its tags.
    pub tags: Tags,
}

impl Volume {
    /// A plain volume that is available.
    pub fn new(id: VolumeId, zone: impl Into<String>) -> Self {
        let (is_encrypted, has_snapshot, is_multi_attach, attachment, created_at, tags) = Default::default();
        let (zone, is_available) = (zone.into(), true);
        Self { id, zone, is_encrypted, has_snapshot, is_multi_attach, attachment, is_available, created_at, tags }
    }
}

/// An encrypted `gp3` volume to make.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VolumeRequest {
    /// Makes the call repeatable.
    pub client_token: String,
    /// Its zone.
    pub zone: String,
    /// Its size in GiB.
    pub size_gib: u32,
    /// What it begins with.
    pub snapshot: Option<SnapshotId>,
    /// Its KMS key, if not the account's default.
    pub kms_key_id: Option<String>,
    /// Its tags.
    pub tags: Tags,
}

/// How far along a snapshot is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SnapshotState {
    /// It is still being written.
    Pending,
    /// Volumes can be made from it.
    Completed,
    /// It is of no use.
    Error,
}

/// An EBS snapshot of the account's own.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// Its id.
    pub id: SnapshotId,
    /// Its state.
    pub state: SnapshotState,
    /// The size of its volume in GiB.
    pub size_gib: u32,
    /// How much of that was ever written, if EC2 says.
    pub written_bytes: Option<u64>,
    /// When it was taken.
    pub started_at: Timestamp,
    /// Its tags.
    pub tags: Tags,
}

impl Snapshot {
    /// A completed one with no tags.
    pub fn new(id: SnapshotId, size_gib: u32, started_at: Timestamp) -> Self {
        Self { id, state: SnapshotState::Completed, size_gib, written_bytes: None, started_at, tags: Tags::new() }
    }
}

/// What a [`Volume`] is attached to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeAttachment {
    /// `None` for a resource that an AWS service manages.
    pub instance: Option<InstanceId>,
    /// Whether it is neither still attaching nor detaching.
    pub is_attached: bool,
}

/// Which instances to list.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InstanceFilter {
    /// Those that have this tag and are not terminated.
    Tagged {
        /// The tag's key.
        key: String,
        /// Its value.
        value: String,
    },
    /// Those whose client token begins with this and that are not terminated.
    ClientTokenPrefix(String),
    /// Up to 200 by id, in any state. An unknown id is left out.
    Ids(Vec<InstanceId>),
    /// By tag or client token as above, but those that are shutting down or terminated. EC2 shows them for about an hour.
    Ended(Box<InstanceFilter>),
}

/// The volumes that an image gives its instances.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImageVolumes {
    /// The root volume's device.
    pub root_device: String,
    /// Its size.
    pub root_gib: u32,
    /// The devices whose volumes would outlive the instance, unless its launch says otherwise.
    pub lasting_devices: Vec<String>,
}

/// Instances to launch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaunchRequest {
    /// Makes the call repeatable.
    pub client_token: String,
    /// How many, at most.
    pub count: u32,
    /// Their image.
    pub image: ImageId,
    /// Their type's name.
    pub instance_type: String,
    /// How they are bought.
    pub market: CapacityType,
    /// Their subnet.
    pub subnet: SubnetId,
    /// Their security groups; with none, the VPC's default group.
    pub groups: Vec<SecurityGroupId>,
    /// Their instance profile, by name or ARN.
    pub profile: Option<String>,
    /// Their key pair.
    pub key_pair: Option<String>,
    /// The image's root device, and what to make of it.
    pub root_volume: Option<(String, RootVolume)>,
    /// Devices of the image whose volumes are to be deleted with the instance, whatever the image says.
    pub deleted_devices: Vec<String>,
    /// Their user data, not yet encoded.
    pub user_data: String,
    /// Their dedicated host.
    pub host: Option<HostId>,
    /// The name of their placement group.
    pub placement_group: Option<String>,
    /// The reservation that they use.
    pub reservation: Option<CapacityReservation>,
    /// Tags for the instances, their volumes and their interfaces.
    pub tags: Tags,
}

impl LaunchRequest {
    /// One on-demand instance with nothing optional.
    pub fn new(client_token: String, image: ImageId, instance_type: String, subnet: SubnetId) -> Self {
        Self {
            client_token,
            count: 1,
            image,
            instance_type,
            market: CapacityType::OnDemand,
            subnet,
            groups: Vec::new(),
            profile: None,
            key_pair: None,
            root_volume: None,
            deleted_devices: Vec::new(),
            user_data: String::new(),
            host: None,
            placement_group: None,
            reservation: None,
            tags: Tags::new(),
        }
    }
}

/// A Capacity Reservation or a Capacity Block that is active.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CapacityReservation {
    /// Its id.
    pub id: CapacityReservationId,
    /// The type that it is for.
    pub instance_type: String,
    /// Its zone.
    pub zone: String,
    /// How many more instances it can take.
    pub available: u32,
    /// Whether it is a Capacity Block.
    pub is_block: bool,
}

/// Whether a dedicated host can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HostState {
    /// It takes instances, as far as it has room.
    Available,
    /// It is being set up, or scrubbed after an instance.
    Pending,
    /// It is faulty or under assessment.
    Impaired,
}

/// A dedicated host that has not been released.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Host {
    /// Its id.
    pub id: HostId,
    /// Its state.
    pub state: HostState,
    /// Its zone.
    pub zone: String,
    /// The type that it is for, or the family if it takes several.
    pub kind: String,
    /// How many more instances it can take, by type.
    pub room: BTreeMap<String, u32>,
    /// Whether an instance is on it.
    pub is_occupied: bool,
    /// When it was allocated.
    pub allocated_at: Option<Timestamp>,
    /// The client token of its allocation.
    pub client_token: String,
    /// Its tags.
    pub tags: Tags,
}

impl Host {
    /// An available host with room for one instance.
    pub fn new(id: HostId, instance_type: &str, zone: &str) -> Self {
        Self {
            id,
            state: HostState::Available,
            zone: zone.into(),
            kind: instance_type.into(),
            room: [(instance_type.into(), 1)].into(),
            is_occupied: false,
            allocated_at: None,
            client_token: String::new(),
            tags: Tags::new(),
        }
    }

    pub(crate) fn occupy(&mut self, instance_type: &str, count: u32) {
        self.is_occupied = true;
        self.room.entry(instance_type.into()).and_modify(|room| *room = room.saturating_sub(count));
    }

    pub(crate) fn is_for(&self, instance_type: &str) -> bool {
        self.kind == instance_type || instance_type.split('.').next() == Some(&self.kind)
    }
}

/// A dedicated host to allocate.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostRequest {
    /// Makes the call repeatable.
    pub client_token: String,
    /// The type that it is for.
    pub instance_type: String,
    /// Its zone.
    pub zone: String,
    /// Its tags.
    pub tags: Tags,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_reason_is_told_by_its_code_and_not_by_its_message() {
        for (text, expected) in [
            (
                "Client.InvalidKMSKey.InvalidState: The KMS key provided is in an incorrect state",
                StateReason::UnusableKmsKey,
            ),
            ("Client.InternalError", StateReason::UnusableKmsKey),
            ("Server.InternalError", StateReason::Other),
            ("Server.SpotInstanceTermination: Spot instance termination", StateReason::InsufficientCapacity),
            ("Client.UserInitiatedShutdown: not Server.InsufficientInstanceCapacity", StateReason::Other),
        ] {
            let ended = Instance::new("i-1".parse().unwrap(), InstanceState::Terminated);
            assert_eq!(StateReason::of(&Instance { state_reason: text.into(), ..ended }), expected, "{text}");
        }
    }
}
