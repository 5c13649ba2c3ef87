//! The EC2 actions, as a trait.

use async_trait::async_trait;
use provider_core::cloud::CloudError;
use provider_core::{EniId, HostId, ImageId, InstanceId, SecurityGroupId, SnapshotId, SubnetId, VolumeId};

use super::types::{
    CapacityReservation, Host, HostRequest, ImageVolumes, Instance, InstanceFilter, InstanceType, LaunchRequest, Page,
    Snapshot, Tags, Volume, VolumeRequest,
};

provider_core::actions! {
    /// Every EC2 action that `SdkEc2` calls. `AllocateHosts` and `ReleaseHosts` are only for classes that
    /// allocate dedicated hosts. A launch with an instance profile also needs `iam:PassRole`.
    ALLOCATE_HOSTS = "AllocateHosts",
    ATTACH_VOLUME = "AttachVolume",
    CREATE_SNAPSHOT = "CreateSnapshot",
    CREATE_TAGS = "CreateTags",
    CREATE_VOLUME = "CreateVolume",
    DELETE_SNAPSHOT = "DeleteSnapshot",
    DELETE_VOLUME = "DeleteVolume",
    DESCRIBE_GROUPS = "DescribeSecurityGroups",
    DESCRIBE_HOSTS = "DescribeHosts",
    DESCRIBE_IMAGES = "DescribeImages",
    DESCRIBE_INSTANCE_TYPES = "DescribeInstanceTypes",
    DESCRIBE_INSTANCES = "DescribeInstances",
    DESCRIBE_RESERVATIONS = "DescribeCapacityReservations",
    DESCRIBE_SNAPSHOTS = "DescribeSnapshots",
    DESCRIBE_SUBNETS = "DescribeSubnets",
    DESCRIBE_VOLUMES = "DescribeVolumes",
    DETACH_VOLUME = "DetachVolume",
    GET_CONSOLE_OUTPUT = "GetConsoleOutput",
    MODIFY_INTERFACE = "ModifyNetworkInterfaceAttribute",
    RELEASE_HOSTS = "ReleaseHosts",
    RUN_INSTANCES = "RunInstances",
    START_INSTANCES = "StartInstances",
    STOP_INSTANCES = "StopInstances",
    TERMINATE_INSTANCES = "TerminateInstances",
}

/// EC2, one call to a method. Pacing, retries, batching and paging are the caller's.
#[cfg_attr(any(test, feature = "mock"), mockall::automock)]
#[async_trait]
pub trait Ec2: Send + Sync {
    /// One page of the region's instance types.
    async fn describe_instance_types(&self, token: Option<String>) -> Result<Page<InstanceType>, CloudError>;

    /// The zone of each of these subnets that exists.
    async fn describe_subnets(&self, ids: &[SubnetId]) -> Result<Vec<(SubnetId, String)>, CloudError>;

    /// The default security group of a subnet's VPC.
    async fn describe_default_group(&self, subnet: &SubnetId) -> Result<SecurityGroupId, CloudError>;

    /// The group of this name in a subnet's VPC. It is called only if the settings name one, and fails by default.
    async fn describe_named_group(&self, _subnet: &SubnetId, _name: &str) -> Result<SecurityGroupId, CloudError> {
        Err(unsupported(action::DESCRIBE_GROUPS))
    }

    /// The volumes that an image gives its instances.
    async fn describe_image_volumes(&self, image: &ImageId) -> Result<ImageVolumes, CloudError>;

    /// One page of instances.
    async fn describe_instances(
        &self,
        filter: &InstanceFilter,
        token: Option<String>,
    ) -> Result<Page<Instance>, CloudError>;

    /// Launches from one to `request.count` instances.
    async fn run_instances(&self, request: &LaunchRequest) -> Result<Vec<Instance>, CloudError>;

    /// Starts stopped instances.
    async fn start_instances(&self, ids: &[InstanceId]) -> Result<(), CloudError>;

    /// Stops running instances.
    async fn stop_instances(&self, ids: &[InstanceId]) -> Result<(), CloudError>;

    /// Terminates instances.
    async fn terminate_instances(&self, ids: &[InstanceId]) -> Result<(), CloudError>;

    /// The end of what an instance has written to its console. By default nothing.
    async fn get_console_output(&self, _id: &InstanceId) -> Result<String, CloudError> {
        Ok(String::new())
    }

    /// Adds or replaces tags on resources of any kind.
    async fn create_tags(&self, resources: &[String], tags: &Tags) -> Result<(), CloudError>;

    /// Replaces the security groups of a network interface.
    async fn set_groups(&self, interface: &EniId, groups: &[SecurityGroupId]) -> Result<(), CloudError>;

    /// One page of the account's dedicated hosts.
    async fn describe_hosts(&self, token: Option<String>) -> Result<Page<Host>, CloudError>;

    /// Allocates one dedicated host.
    async fn allocate_host(&self, request: &HostRequest) -> Result<HostId, CloudError>;

    /// Releases one dedicated host.
    async fn release_host(&self, id: &HostId) -> Result<(), CloudError>;

    /// One page of the active capacity reservations. It is called only if a class names one, and fails by default.
    async fn describe_reservations(&self, _token: Option<String>) -> Result<Page<CapacityReservation>, CloudError> {
        Err(unsupported(action::DESCRIBE_RESERVATIONS))
    }

    /// Those of these volumes that exist. This and the next two are for persistent volumes, and fail by default.
    async fn describe_volumes(&self, _ids: &[VolumeId]) -> Result<Vec<Volume>, CloudError> {
        Err(unsupported(action::DESCRIBE_VOLUMES))
    }

    /// Begins to attach a volume, which then outlives the instance.
    async fn attach_volume(&self, _id: &VolumeId, _instance: &InstanceId, _device: &str) -> Result<(), CloudError> {
        Err(unsupported(action::ATTACH_VOLUME))
    }

    /// Begins to detach a volume from this instance and no other, without force.
    async fn detach_volume(&self, _id: &VolumeId, _instance: &InstanceId) -> Result<(), CloudError> {
        Err(unsupported(action::DETACH_VOLUME))
    }

    /// One page of the volumes whose tag `key` has this value. This and all below are for caches, and fail by default.
    async fn describe_tagged_volumes(
        &self,
        _key: &str,
        _value: &str,
        _token: Option<String>,
    ) -> Result<Page<Volume>, CloudError> {
        Err(unsupported(action::DESCRIBE_VOLUMES))
    }

    /// Begins to make a volume.
    async fn create_volume(&self, _request: &VolumeRequest) -> Result<Volume, CloudError> {
        Err(unsupported(action::CREATE_VOLUME))
    }

    /// Deletes a volume that is attached to nothing.
    async fn delete_volume(&self, _id: &VolumeId) -> Result<(), CloudError> {
        Err(unsupported(action::DELETE_VOLUME))
    }

    /// One page of the account's own snapshots whose tag `key` has one of these values.
    async fn describe_snapshots(
        &self,
        _key: &str,
        _values: &[String],
        _token: Option<String>,
    ) -> Result<Page<Snapshot>, CloudError> {
        Err(unsupported(action::DESCRIBE_SNAPSHOTS))
    }

    /// Takes a snapshot. A repeated call takes another.
    async fn create_snapshot(&self, _volume: &VolumeId, _tags: &Tags) -> Result<SnapshotId, CloudError> {
        Err(unsupported(action::CREATE_SNAPSHOT))
    }

    /// Deletes a snapshot.
    async fn delete_snapshot(&self, _id: &SnapshotId) -> Result<(), CloudError> {
        Err(unsupported(action::DELETE_SNAPSHOT))
    }
}

fn unsupported(action: &'static str) -> CloudError {
    CloudError::new(action, "UnsupportedOperation", "this client of EC2 lacks it")
}
