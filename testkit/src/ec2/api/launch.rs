//! `RunInstances`.

use base64::prelude::*;
use bytes::Bytes;

use super::{instances, interfaces, tags};
use crate::ec2::cloud::{ClientToken, Cloud, InterfaceSpec, LaunchSpec, Placement};
use crate::ec2::wire::{ApiError, ApiResult, Params, Xml};
use crate::ec2::{Host, Image, Instance, InstanceState, InterfaceKind, Market, MetadataOptions, Subnet};
use crate::ec2::{Tags, VolumeSpec, account, catalog};

const MAX_USER_DATA: usize = 16 * 1024;

pub(super) fn run_instances(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    let (min, max): (u32, u32) = (params.require_parsed("MinCount")?, params.require_parsed("MaxCount")?);
    if min == 0 || min > max {
        return Err(ApiError::invalid(format!("MinCount ({min}) must be between 1 and MaxCount ({max}).")));
    }
    if let Some(limit) = cloud.settings.quotas.instances_per_launch.filter(|limit| max > *limit) {
        return Err(ApiError::new("ResourceCountExceeded", format!("One request can launch {limit} instances.")));
    }
    let spec = launch_spec(cloud, params)?;
    check_metadata_tags(cloud, params, &spec.tags)?;
    let zonal = ["SubnetId", "NetworkInterface.1.SubnetId", "Placement.AvailabilityZone"];
    let zone = &cloud.get::<Subnet>(&spec.interface.subnet_id)?.zone;
    let token = ClientToken::of(params, zonal.iter().any(|name| params.get(name).is_some()).then_some(zone))?;
    if params.flag("DryRun")? {
        return Err(ApiError::dry_run());
    }

    let ids = cloud.once(token, |cloud| cloud.launch(&spec, min, max))?;
    let launched: Vec<&Instance> = ids.iter().filter_map(|id| cloud.all.instances.get(id)).collect();
    if launched.iter().all(|instance| instance.state == InstanceState::Terminated) {
        let message = "The client token you have provided is associated with a terminated instance.";
        return Err(ApiError::new("IdempotentInstanceTerminated", message));
    }
    instances::write_reservation(xml, cloud, &launched);
    Ok(())
}

fn launch_spec(cloud: &Cloud, params: &Params) -> ApiResult<LaunchSpec> {
    let image: &Image = cloud.get(params.require("ImageId")?)?;
    let sized = catalog::find(params.require("InstanceType")?)?;
    if image.architecture != sized.family.architecture {
        return Err(ApiError::invalid(format!(
            "The architecture '{}' of the specified instance type does not match the architecture '{}' of the AMI.",
            sized.family.architecture, image.architecture
        )));
    }
    let [tags, volume_tags, interface_tags, request_tags] =
        tags::specified(params, ["instance", "volume", "network-interface", "spot-instances-request"])?;
    let (market, placement) = (market(params)?, placement(params)?);
    match (&placement, market) {
        (_, Market::OnDemand) if !request_tags.is_empty() => {
            return Err(ApiError::invalid("Only a Spot launch can tag the resource type 'spot-instances-request'."));
        }
        (Placement::Shared, _) if sized.family.is_mac() => {
            return Err(ApiError::new("Unsupported", format!("{} runs only on a Dedicated Host.", sized.name)));
        }
        (Placement::AnyHost | Placement::Host(_), Market::Spot) => {
            return Err(ApiError::combination("Spot Instances cannot run on a Dedicated Host."));
        }
        _ => {}
    }
    let shutdown = params.one_of("InstanceInitiatedShutdownBehavior", &["stop", "terminate"])?;
    let defaults = LaunchSpec::new(sized, image, primary_interface(cloud, params, &placement, interface_tags)?);
    Ok(LaunchSpec {
        market,
        placement,
        capacity_reservation_id: params
            .owned("CapacityReservationSpecification.CapacityReservationTarget.CapacityReservationId"),
        placement_group: params.owned("Placement.GroupName"),
        delete_interface_on_termination: params.parse("NetworkInterface.1.DeleteOnTermination")?.unwrap_or(true),
        volumes: volumes(params, image)?,
        volume_tags,
        profile_arn: profile_arn(params)?,
        key_name: params.owned("KeyName"),
        user_data: user_data(params)?,
        metadata: metadata(params, defaults.metadata)?,
        terminate_on_shutdown: shutdown == Some("terminate"),
        client_token: params.owned("ClientToken"),
        tags,
        ..defaults
    })
}

fn market(params: &Params) -> ApiResult<Market> {
    params.one_of("InstanceMarketOptions.SpotOptions.SpotInstanceType", &["one-time"])?;
    params.one_of("InstanceMarketOptions.SpotOptions.InstanceInterruptionBehavior", &["terminate"])?;
    Ok(params.one_of("InstanceMarketOptions.MarketType", &["spot"])?.map_or(Market::OnDemand, |_| Market::Spot))
}

fn placement(params: &Params) -> ApiResult<Placement> {
    match (params.one_of("Placement.Tenancy", &["default", "dedicated", "host"])?, params.owned("Placement.HostId")) {
        (Some("host") | None, Some(id)) => Ok(Placement::Host(id)),
        (Some(_), Some(_)) => Err(ApiError::combination("Placement.HostId needs the tenancy 'host'.")),
        (Some("host"), None) => Ok(Placement::AnyHost),
        (_, None) => Ok(Placement::Shared),
    }
}

fn primary_interface(cloud: &Cloud, params: &Params, placement: &Placement, tags: Tags) -> ApiResult<InterfaceSpec> {
    let listed = params.members("NetworkInterface");
    let source = match listed.as_slice() {
        [] => params,
        _ if params.get("SubnetId").is_some() || params.get("SecurityGroupId.1").is_some() => {
            return Err(ApiError::combination(
                "Network interfaces and an instance-level subnet or security groups may not be on the same request.",
            ));
        }
        [only] if only.require_parsed::<u32>("DeviceIndex")? == 0 && only.get("NetworkInterfaceId").is_none() => only,
        _ => return Err(ApiError::new("Unsupported", "The simulator launches with one new interface, at index 0.")),
    };
    let zone = match (params.get("Placement.AvailabilityZone"), placement) {
        (None, Placement::Host(id)) => Some(cloud.visible::<Host>(id)?.zone.as_str()),
        (zone, _) => zone,
    };
    let default_subnet = |zone| account::ZONES.iter().position(|own| *own == zone).map(|n| account::SUBNETS[n]);
    let subnet_id = match (source.get("SubnetId"), zone) {
        (Some(id), _) => id,
        (None, Some(zone)) => default_subnet(zone).ok_or_else(|| ApiError::invalid_value("AvailabilityZone", zone))?,
        (None, None) => account::SUBNETS[0],
    };
    let subnet: &Subnet = cloud.get(subnet_id)?;
    if let Some(zone) = zone.filter(|zone| *zone != subnet.zone) {
        return Err(ApiError::invalid(format!("Subnet '{subnet_id}' is in {}, not in {zone}.", subnet.zone)));
    }
    let spec = interfaces::spec(source, subnet_id, InterfaceKind::Standard, tags)?;
    cloud.check_interface(&spec)?;
    Ok(spec)
}

fn volumes(params: &Params, image: &Image) -> ApiResult<Vec<VolumeSpec>> {
    let bad_mapping = |message: String| ApiError::new("InvalidBlockDeviceMapping", message);
    let mut volumes: Vec<VolumeSpec> = Vec::new();
    for mapping in params.members("BlockDeviceMapping") {
        let (device, root) = (mapping.require("DeviceName")?, VolumeSpec::root(image));
        if volumes.iter().any(|volume| volume.device == device) {
            return Err(bad_mapping(format!("The device '{device}' is used in more than one mapping.")));
        }
        if mapping.get("NoDevice").or(mapping.get("VirtualName")).is_some() {
            continue;
        }
        let is_inherited = device == root.device || image.data_devices.iter().any(|own| own == device);
        let least = if is_inherited { root.size_gib } else { 1 };
        let size_gib = match mapping.parse("Ebs.VolumeSize")? {
            Some(size) if size < least => {
                return Err(bad_mapping(format!("The volume of {size} GiB at '{device}' is below {least} GiB.")));
            }
            Some(size) => size,
            None if is_inherited => root.size_gib,
            None => return Err(ApiError::missing("Ebs.VolumeSize")),
        };
        volumes.push(VolumeSpec {
            device: device.to_owned(),
            size_gib,
            volume_type: mapping
                .one_of("Ebs.VolumeType", super::volumes::TYPES)?
                .map_or(root.volume_type, str::to_owned),
            encrypted: mapping.flag("Ebs.Encrypted")?,
            kms_key_id: mapping.owned("Ebs.KmsKeyId"),
            iops: mapping.parse("Ebs.Iops")?,
            throughput: mapping.parse("Ebs.Throughput")?,
            delete_on_termination: mapping
                .parse("Ebs.DeleteOnTermination")?
                .unwrap_or(!is_inherited || root.delete_on_termination),
        });
    }
    for inherited in VolumeSpec::all_of(image) {
        if !volumes.iter().any(|volume| volume.device == inherited.device) {
            volumes.push(inherited);
        }
    }
    Ok(volumes)
}

/// Any well-formed profile exists.
fn profile_arn(params: &Params) -> ApiResult<Option<String>> {
    let is_name = |name: &str| {
        (1..=128).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "_+=,.@-".contains(c))
    };
    match (params.get("IamInstanceProfile.Name"), params.get("IamInstanceProfile.Arn")) {
        (None, None) => Ok(None),
        (Some(_), Some(_)) => Err(ApiError::combination("Give an instance profile's name or its ARN, not both.")),
        (Some(name), None) if is_name(name) => {
            Ok(Some(format!("arn:aws:iam::{}:instance-profile/{name}", account::ID)))
        }
        (None, Some(arn)) if arn.starts_with("arn:") && arn.contains(":instance-profile/") => Ok(Some(arn.to_owned())),
        (Some(name), None) => Err(ApiError::invalid(format!("Invalid IAM Instance Profile name: {name}"))),
        (None, Some(arn)) => Err(ApiError::invalid(format!("Invalid IAM Instance Profile ARN: {arn}"))),
    }
}

fn user_data(params: &Params) -> ApiResult<Bytes> {
    let decoded = BASE64_STANDARD.decode(params.get("UserData").unwrap_or(""));
    match decoded.map_err(|_| ApiError::invalid("Invalid BASE64 encoding of user data."))? {
        data if data.len() > MAX_USER_DATA => {
            Err(ApiError::invalid(format!("User data is limited to {MAX_USER_DATA} bytes")))
        }
        data => Ok(data.into()),
    }
}

fn metadata(params: &Params, defaults: MetadataOptions) -> ApiResult<MetadataOptions> {
    const HOP_LIMIT: &str = "MetadataOptions.HttpPutResponseHopLimit";
    let hop_limit = params.parse(HOP_LIMIT)?.unwrap_or(defaults.hop_limit);
    if !(1..=64).contains(&hop_limit) {
        return Err(ApiError::invalid_value(HOP_LIMIT, hop_limit));
    }
    let endpoint = params.one_of("MetadataOptions.HttpEndpoint", &["enabled", "disabled"])?;
    let tokens = params.one_of("MetadataOptions.HttpTokens", &["optional", "required"])?;
    Ok(MetadataOptions {
        enabled: endpoint.map_or(defaults.enabled, |endpoint| endpoint == "enabled"),
        tokens_required: tokens.map_or(defaults.tokens_required, |tokens| tokens == "required"),
        hop_limit,
    })
}

/// Tags that the metadata service shows become parts of its paths, which limits their keys.
fn check_metadata_tags(cloud: &Cloud, params: &Params, tags: &Tags) -> ApiResult {
    let asked = params.one_of("MetadataOptions.InstanceMetadataTags", &["enabled", "disabled"])?;
    let are_shown = asked.map_or(cloud.settings.metadata_tags_by_default, |asked| asked == "enabled");
    let is_plain = |key: &str| key.chars().all(|c| c.is_ascii_alphanumeric() || "+-=.,_:@".contains(c));
    match tags.keys().find(|key| are_shown && !is_plain(key)) {
        Some(key) => Err(ApiError::invalid(format!("'{key}' is not a valid tag key."))),
        None => Ok(()),
    }
}
