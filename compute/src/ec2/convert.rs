//! Between the SDK's types and ours.

use std::str::FromStr;

use aws_sdk_ec2::types as sdk;
use jiff::Timestamp;
use provider_core::{Architecture, OperatingSystem};

use super::types::{
    CapacityReservation, CapacityType, Host, HostState, ImageVolumes, Instance, InstanceState, InstanceType,
    LaunchRequest, RootVolume, Snapshot, SnapshotState, Tags, USUAL_MAX_VOLUMES, Volume, VolumeAttachment,
};

pub fn parse<T: FromStr>(text: Option<&str>) -> Option<T> {
    text?.parse().ok()
}

fn count(number: Option<i32>) -> u32 {
    number.and_then(|number| number.try_into().ok()).unwrap_or(0)
}

fn timestamp(time: Option<&aws_smithy_types::DateTime>) -> Option<Timestamp> {
    Timestamp::from_second(time?.secs()).ok()
}

fn tags(tags: &[sdk::Tag]) -> Tags {
    tags.iter().filter_map(|tag| Some((tag.key()?.into(), tag.value().unwrap_or_default().into()))).collect()
}

/// `None` for a type of an architecture that pods cannot have.
pub fn instance_type(info: &sdk::InstanceTypeInfo) -> Option<InstanceType> {
    let platform = |name: &sdk::ArchitectureType| match name.as_str() {
        "x86_64" => Some((Architecture::Amd64, OperatingSystem::Linux)),
        "arm64" => Some((Architecture::Arm64, OperatingSystem::Linux)),
        "x86_64_mac" => Some((Architecture::Amd64, OperatingSystem::Darwin)),
        "arm64_mac" => Some((Architecture::Arm64, OperatingSystem::Darwin)),
        _ => None,
    };
    let (architecture, os) = info.processor_info()?.supported_architectures().iter().find_map(platform)?;
    let (gpus, gpu_maker) = accelerators(info);
    Some(InstanceType {
        name: info.instance_type()?.as_str().into(),
        architecture,
        os,
        vcpus: count(info.v_cpu_info()?.default_v_cpus()),
        memory_mib: info.memory_info()?.size_in_mib()?.try_into().ok()?,
        gpus,
        gpu_maker,
        has_fractional_gpu: has_fractional_gpu(info),
        supports_spot: info.supported_usage_classes().contains(&sdk::UsageClassType::Spot),
        max_volumes: if os == OperatingSystem::Linux { max_volumes(info.ebs_info()) } else { 0 },
    })
}

/// Only an NVMe device has its volume's id as its serial.
fn max_volumes(ebs: Option<&sdk::EbsInfo>) -> u32 {
    if ebs.and_then(sdk::EbsInfo::nvme_support) == Some(&sdk::EbsNvmeSupport::Unsupported) {
        return 0;
    }
    ebs.and_then(sdk::EbsInfo::maximum_ebs_attachments).map_or(USUAL_MAX_VOLUMES, |most| count(Some(most - 1)))
}

pub fn volume(volume: &sdk::Volume) -> Option<Volume> {
    use sdk::VolumeAttachmentState::{Attached, Detached};

    let attachment = volume.attachments().iter().find(|it| it.state() != Some(&Detached));
    Some(Volume {
        id: parse(volume.volume_id())?,
        zone: volume.availability_zone()?.into(),
        is_encrypted: volume.encrypted() == Some(true),
        has_snapshot: [volume.snapshot_id(), volume.source_volume_id()].iter().flatten().any(|id| !id.is_empty()),
        is_multi_attach: volume.multi_attach_enabled() == Some(true),
        attachment: attachment.map(|it| VolumeAttachment {
            instance: parse(it.instance_id()),
            is_attached: it.state() == Some(&Attached),
        }),
        is_available: volume.state() == Some(&sdk::VolumeState::Available),
        created_at: timestamp(volume.create_time()).unwrap_or_default(),
        tags: tags(volume.tags()),
    })
}

pub fn snapshot(snapshot: &sdk::Snapshot) -> Option<Snapshot> {
    Some(Snapshot {
        id: parse(snapshot.snapshot_id())?,
        state: match snapshot.state()? {
            sdk::SnapshotState::Completed => SnapshotState::Completed,
            sdk::SnapshotState::Error => SnapshotState::Error,
            _ => SnapshotState::Pending,
        },
        size_gib: count(snapshot.volume_size()),
        written_bytes: snapshot.full_snapshot_size_in_bytes().and_then(|bytes| bytes.try_into().ok()),
        started_at: timestamp(snapshot.start_time()).unwrap_or_default(),
        tags: tags(snapshot.tags()),
    })
}

/// How many GPUs or Neuron devices a type has, and whose they are.
fn accelerators(info: &sdk::InstanceTypeInfo) -> (u32, String) {
    let neurons = info.neuron_info().map(sdk::NeuronInfo::neuron_devices).unwrap_or_default();
    if !neurons.is_empty() {
        return (neurons.iter().map(|device| count(device.count())).sum(), "neuron".into());
    }
    let gpus = info.gpu_info().map(sdk::GpuInfo::gpus).unwrap_or_default();
    let maker = gpus.iter().find_map(|gpu| gpu.manufacturer()).unwrap_or_default().to_lowercase();
    // A type with a fraction of a GPU has a count of 0, but shows the instance one device.
    (gpus.iter().map(|gpu| count(gpu.count()).max(count(gpu.logical_gpu_count()))).sum(), maker)
}

fn has_fractional_gpu(info: &sdk::InstanceTypeInfo) -> bool {
    let gpus = info.gpu_info().map(sdk::GpuInfo::gpus).unwrap_or_default();
    gpus.iter().any(|gpu| count(gpu.count()) == 0 && count(gpu.logical_gpu_count()) > 0)
}

pub fn image_volumes(image: &sdk::Image) -> Option<ImageVolumes> {
    let lasts = |ebs: &sdk::EbsBlockDevice| ebs.delete_on_termination() != Some(true);
    let lasting = image.block_device_mappings().iter().filter(|mapping| mapping.ebs().is_some_and(lasts));
    let root = image.block_device_mappings().iter().find(|mapping| mapping.device_name() == image.root_device_name());
    Some(ImageVolumes {
        root_gib: count(root.and_then(|mapping| mapping.ebs()?.volume_size())),
        root_device: image.root_device_name()?.into(),
        lasting_devices: lasting.filter_map(|mapping| mapping.device_name().map(Into::into)).collect(),
    })
}

pub fn instance(instance: &sdk::Instance) -> Option<Instance> {
    let state = match instance.state()?.name()?.as_str() {
        "running" => InstanceState::Running,
        "stopping" => InstanceState::Stopping,
        "stopped" => InstanceState::Stopped,
        "shutting-down" => InstanceState::ShuttingDown,
        "terminated" => InstanceState::Terminated,
        _ => InstanceState::Pending,
    };
    let reason = instance.state_reason();
    let is_primary = |interface: &&sdk::InstanceNetworkInterface| {
        interface.attachment().is_none_or(|attachment| count(attachment.device_index()) == 0)
    };
    let interface = instance.network_interfaces().iter().find(is_primary);
    let groups = interface.map_or(instance.security_groups(), |interface| interface.groups());
    let mut groups: Vec<_> = groups.iter().filter_map(|group| parse(group.group_id())).collect();
    groups.sort();
    let volumes = instance.block_device_mappings().iter().filter_map(|mapping| mapping.ebs());
    let (kept, volumes): (Vec<_>, Vec<_>) = volumes.partition(|ebs| ebs.delete_on_termination() == Some(false));
    let is_spot = instance.instance_lifecycle() == Some(&sdk::InstanceLifecycleType::Spot);
    Some(Instance {
        id: parse(instance.instance_id())?,
        state,
        state_reason: reason.and_then(|reason| reason.message().or(reason.code())).unwrap_or_default().into(),
        instance_type: instance.instance_type().map(|name| name.as_str().into()).unwrap_or_default(),
        image: parse(instance.image_id()),
        market: if is_spot { CapacityType::Spot } else { CapacityType::OnDemand },
        subnet: parse(instance.subnet_id()),
        zone: instance.placement().and_then(sdk::Placement::availability_zone).map(Into::into),
        ip: parse(instance.private_ip_address()),
        interface: interface.and_then(|interface| parse(interface.network_interface_id())),
        groups,
        kept_volumes: kept.iter().filter_map(|ebs| parse(ebs.volume_id())).collect(),
        volumes: volumes.iter().filter_map(|ebs| ebs.volume_id().map(Into::into)).collect(),
        launched_at: timestamp(instance.launch_time()),
        ended_at: instance.state_transition_reason().and_then(transition_time),
        host: parse(instance.placement().and_then(sdk::Placement::host_id)),
        client_token: instance.client_token().unwrap_or_default().into(),
        tags: tags(instance.tags()),
    })
}

/// From a text such as `User initiated (2026-12-31 10:00:00 GMT)`.
fn transition_time(reason: &str) -> Option<Timestamp> {
    format!("{}Z", reason.rsplit_once('(')?.1.strip_suffix(" GMT)")?).parse().ok()
}

pub fn reservation(reservation: &sdk::CapacityReservation) -> Option<CapacityReservation> {
    Some(CapacityReservation {
        id: parse(reservation.capacity_reservation_id())?,
        instance_type: reservation.instance_type()?.into(),
        zone: reservation.availability_zone()?.into(),
        available: count(reservation.available_instance_count()),
        is_block: reservation.reservation_type() == Some(&sdk::CapacityReservationType::CapacityBlock),
    })
}

/// `None` for a host that has been released.
pub fn host(host: &sdk::Host) -> Option<Host> {
    let state = match host.state()?.as_str() {
        "available" => HostState::Available,
        "pending" => HostState::Pending,
        "released" | "released-permanent-failure" => return None,
        _ => HostState::Impaired,
    };
    let properties = host.host_properties()?;
    let room = host.available_capacity().map(|room| room.available_instance_capacity()).unwrap_or_default();
    Some(Host {
        id: parse(host.host_id())?,
        state,
        zone: host.availability_zone()?.into(),
        kind: properties.instance_type().or(properties.instance_family())?.into(),
        room: room.iter().filter_map(|r| Some((r.instance_type()?.into(), count(r.available_capacity())))).collect(),
        is_occupied: !host.instances().is_empty(),
        allocated_at: timestamp(host.allocation_time()),
        client_token: host.client_token().unwrap_or_default().into(),
        tags: tags(host.tags()),
    })
}

pub fn strings(ids: &[impl ToString]) -> Option<Vec<String>> {
    (!ids.is_empty()).then(|| ids.iter().map(ToString::to_string).collect())
}

pub fn filter(name: &str, values: &[impl std::fmt::Display]) -> sdk::Filter {
    sdk::Filter::builder().name(name).set_values(Some(provider_core::cloud::filter_values(values))).build()
}

pub fn sdk_tags(tags: &Tags) -> Option<Vec<sdk::Tag>> {
    Some(tags.iter().map(|(key, value)| sdk::Tag::builder().key(key).value(value).build()).collect())
}

pub fn tags_for(kinds: &[sdk::ResourceType], tags: &Tags) -> Option<Vec<sdk::TagSpecification>> {
    let specify = |kind| sdk::TagSpecification::builder().resource_type(kind).set_tags(sdk_tags(tags)).build();
    (!tags.is_empty()).then(|| kinds.iter().cloned().map(specify).collect())
}

pub fn profile(name_or_arn: &str) -> sdk::IamInstanceProfileSpecification {
    let profile = sdk::IamInstanceProfileSpecification::builder();
    if name_or_arn.starts_with("arn:") { profile.arn(name_or_arn) } else { profile.name(name_or_arn) }.build()
}

/// What a launch changes of its image's volumes.
pub fn mappings(request: &LaunchRequest) -> Option<Vec<sdk::BlockDeviceMapping>> {
    let root = request.root_volume.as_ref();
    let others = request.deleted_devices.iter().filter(|device| root.is_none_or(|(root, _)| root != *device));
    let others = others.map(|device| mapping(device, &RootVolume::default()));
    let all: Vec<_> = root.map(|(device, volume)| mapping(device, volume)).into_iter().chain(others).collect();
    (!all.is_empty()).then_some(all)
}

fn mapping(device: &str, volume: &RootVolume) -> sdk::BlockDeviceMapping {
    let ebs = sdk::EbsBlockDevice::builder()
        .delete_on_termination(true)
        .set_volume_size(volume.size_gib)
        .set_volume_type(volume.volume_type.as_deref().map(Into::into))
        .set_iops(volume.iops)
        .set_throughput(volume.throughput)
        .set_encrypted(volume.encrypted.or(volume.kms_key_id.as_ref().map(|_| true)))
        .set_kms_key_id(volume.kms_key_id.clone());
    sdk::BlockDeviceMapping::builder().device_name(device).ebs(ebs.build()).build()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fraction_of_a_gpu_is_one_device_and_is_known_as_such() {
        for (whole, logical, devices) in [(0, Some(1), 1), (4, Some(4), 4), (4, None, 4)] {
            let gpu = sdk::GpuDeviceInfo::builder().manufacturer("NVIDIA").count(whole).set_logical_gpu_count(logical);
            let gpus = sdk::GpuInfo::builder().gpus(gpu.build()).build();
            let info = sdk::InstanceTypeInfo::builder().gpu_info(gpus).build();
            assert_eq!(accelerators(&info), (devices, "nvidia".to_owned()));
            assert_eq!(has_fractional_gpu(&info), whole == 0);
        }
    }
}
