//! [`Ec2`] on the AWS SDK.

use async_trait::async_trait;
use aws_sdk_ec2::config::retry::RetryConfig;
use aws_sdk_ec2::operation::run_instances::builders::RunInstancesFluentBuilder;
use aws_sdk_ec2::types as sdk;
use base64::Engine;
use provider_core::cloud::{CloudError, ValidXml, all_pages};
use provider_core::{EniId, HostId, ImageId, InstanceId, SecurityGroupId, SnapshotId, SubnetId, VolumeId};

use super::api::{Ec2, action};
use super::convert::{self, filter, parse, strings};
use super::types::{
    CapacityReservation, CapacityType, Host, HostRequest, ImageVolumes, Instance, InstanceFilter, InstanceType,
    LaunchRequest, Page, Snapshot, Tags, Volume, VolumeRequest,
};

/// [`Ec2`] on the AWS SDK.
#[derive(Clone, Debug)]
pub struct SdkEc2 {
    pub(crate) client: aws_sdk_ec2::Client,
}

impl SdkEc2 {
    /// Uses the settings of `client`, with the SDK's own retries switched off.
    pub fn new(client: &aws_sdk_ec2::Client) -> Self {
        let config = client.config().to_builder().retry_config(RetryConfig::disabled()).interceptor(ValidXml);
        Self { client: aws_sdk_ec2::Client::from_conf(config.build()) }
    }

    pub(crate) fn launch_call(&self, request: &LaunchRequest) -> RunInstancesFluentBuilder {
        use sdk::ResourceType::{Instance, NetworkInterface, Volume};

        let metadata = sdk::InstanceMetadataOptionsRequest::builder()
            .http_endpoint(sdk::InstanceMetadataEndpointState::Enabled)
            .http_tokens(sdk::HttpTokensState::Required)
            // An account can switch this on by default, and EC2 then refuses tag keys with a slash, as ours have.
            .instance_metadata_tags(sdk::InstanceMetadataTagsState::Disabled);
        let market = match &request.reservation {
            Some(reservation) => reservation.is_block.then_some(sdk::MarketType::CapacityBlock),
            None => (request.market == CapacityType::Spot).then_some(sdk::MarketType::Spot),
        };
        let market = market.map(|market| sdk::InstanceMarketOptionsRequest::builder().market_type(market).build());
        let reservation = request.reservation.as_ref().map(|reservation| {
            let target = sdk::CapacityReservationTarget::builder().capacity_reservation_id(reservation.id.as_str());
            sdk::CapacityReservationSpecification::builder().capacity_reservation_target(target.build()).build()
        });
        let on_host = |host: &HostId| sdk::Placement::builder().tenancy(sdk::Tenancy::Host).host_id(host.as_str());
        let in_group = request.placement_group.as_ref().map(|name| sdk::Placement::builder().group_name(name));
        self.client
            .run_instances()
            .client_token(&request.client_token)
            .min_count(1)
            .max_count(request.count.try_into().unwrap_or(i32::MAX))
            .image_id(request.image.as_str())
            .instance_type(request.instance_type.as_str().into())
            .subnet_id(request.subnet.as_str())
            .set_security_group_ids(strings(&request.groups))
            .set_iam_instance_profile(request.profile.as_deref().map(convert::profile))
            .set_key_name(request.key_pair.clone())
            .set_block_device_mappings(convert::mappings(request))
            .user_data(base64::engine::general_purpose::STANDARD.encode(&request.user_data))
            .metadata_options(metadata.build())
            .instance_initiated_shutdown_behavior(sdk::ShutdownBehavior::Terminate)
            .set_instance_market_options(market)
            .set_capacity_reservation_specification(reservation)
            .set_placement(request.host.as_ref().map(on_host).or(in_group).map(|placement| placement.build()))
            .set_tag_specifications(convert::tags_for(&[Instance, Volume, NetworkInterface], &request.tags))
    }
}

macro_rules! send {
    ($action:expr, $call:expr) => {
        $call.send().await.map_err(|error| CloudError::from_sdk($action, &error))
    };
}

fn page<T>(items: impl Iterator<Item = T>, next: Option<&str>) -> Page<T> {
    Page { items: items.collect(), next: next.filter(|token| !token.is_empty()).map(Into::into) }
}

/// A listing that lacks an instance would be taken for complete, so one that cannot be read fails the call.
fn instances<'a>(
    action: &'static str,
    instances: impl Iterator<Item = &'a sdk::Instance>,
) -> Result<Vec<Instance>, CloudError> {
    let instances: Option<_> = instances.map(convert::instance).collect();
    instances.ok_or_else(|| CloudError::unanswered(action, "the reply has an instance with no id or state"))
}

fn instance_filters(which: &InstanceFilter, states: &[&str]) -> Vec<sdk::Filter> {
    let in_states = filter("instance-state-name", states);
    match which {
        InstanceFilter::Ids(ids) => vec![filter("instance-id", ids)],
        InstanceFilter::Tagged { key, value } => vec![filter(&format!("tag:{key}"), &[value]), in_states],
        InstanceFilter::ClientTokenPrefix(prefix) => {
            vec![sdk::Filter::builder().name("client-token").values(format!("{prefix}*")).build(), in_states]
        }
        InstanceFilter::Ended(which) => instance_filters(which, &["shutting-down", "terminated"]),
    }
}

#[async_trait]
impl Ec2 for SdkEc2 {
    async fn describe_instance_types(&self, token: Option<String>) -> Result<Page<InstanceType>, CloudError> {
        let call = self.client.describe_instance_types().max_results(100).set_next_token(token);
        let reply = send!(action::DESCRIBE_INSTANCE_TYPES, call)?;
        Ok(page(reply.instance_types().iter().filter_map(convert::instance_type), reply.next_token()))
    }

    async fn describe_subnets(&self, ids: &[SubnetId]) -> Result<Vec<(SubnetId, String)>, CloudError> {
        let zone = |subnet: &sdk::Subnet| Some((parse(subnet.subnet_id())?, subnet.availability_zone()?.into()));
        // A filtered listing may begin with an empty page.
        let call = &self.client.describe_subnets().filters(filter("subnet-id", ids));
        let page = |token| async move {
            let reply = send!(action::DESCRIBE_SUBNETS, call.clone().set_next_token(token))?;
            Ok((reply.subnets().iter().filter_map(zone).collect(), reply.next_token))
        };
        all_pages(action::DESCRIBE_SUBNETS, page).await
    }

    async fn describe_default_group(&self, subnet: &SubnetId) -> Result<SecurityGroupId, CloudError> {
        self.describe_named_group(subnet, "default").await
    }

    async fn describe_named_group(&self, subnet: &SubnetId, name: &str) -> Result<SecurityGroupId, CloudError> {
        let reply = send!(action::DESCRIBE_SUBNETS, self.client.describe_subnets().subnet_ids(subnet.as_str()))?;
        let vpcs: Vec<_> = reply.subnets().iter().filter_map(sdk::Subnet::vpc_id).collect();
        let call = self.client.describe_security_groups().filters(filter("vpc-id", &vpcs));
        let call = &call.filters(filter("group-name", &[name]));
        let page = |token| async move {
            let reply = send!(action::DESCRIBE_GROUPS, call.clone().set_next_token(token))?;
            Ok((reply.security_groups().iter().filter_map(|group| parse(group.group_id())).collect(), reply.next_token))
        };
        let missing = format!("the VPC of {subnet} has no security group named {name}");
        let found = all_pages(action::DESCRIBE_GROUPS, page).await?.pop();
        found.ok_or_else(|| CloudError::new(action::DESCRIBE_GROUPS, "InvalidGroup.NotFound", missing))
    }

    async fn describe_image_volumes(&self, image: &ImageId) -> Result<ImageVolumes, CloudError> {
        let reply = send!(action::DESCRIBE_IMAGES, self.client.describe_images().image_ids(image.as_str()))?;
        reply.images().iter().find_map(convert::image_volumes).ok_or_else(|| {
            CloudError::new(action::DESCRIBE_IMAGES, "InvalidAMIID.NotFound", format!("{image} is not listed"))
        })
    }

    async fn describe_instances(
        &self,
        which: &InstanceFilter,
        token: Option<String>,
    ) -> Result<Page<Instance>, CloudError> {
        let filters = instance_filters(which, &["pending", "running", "stopping", "stopped", "shutting-down"]);
        let call = self.client.describe_instances().set_filters(Some(filters)).max_results(500).set_next_token(token);
        let reply = send!(action::DESCRIBE_INSTANCES, call)?;
        let listed = reply.reservations().iter().flat_map(sdk::Reservation::instances);
        Ok(page(instances(action::DESCRIBE_INSTANCES, listed)?.into_iter(), reply.next_token()))
    }

    async fn run_instances(&self, request: &LaunchRequest) -> Result<Vec<Instance>, CloudError> {
        let call = self.launch_call(request);
        instances(action::RUN_INSTANCES, send!(action::RUN_INSTANCES, call)?.instances().iter())
    }

    async fn start_instances(&self, ids: &[InstanceId]) -> Result<(), CloudError> {
        send!(action::START_INSTANCES, self.client.start_instances().set_instance_ids(strings(ids))).map(drop)
    }

    async fn stop_instances(&self, ids: &[InstanceId]) -> Result<(), CloudError> {
        send!(action::STOP_INSTANCES, self.client.stop_instances().set_instance_ids(strings(ids))).map(drop)
    }

    async fn terminate_instances(&self, ids: &[InstanceId]) -> Result<(), CloudError> {
        send!(action::TERMINATE_INSTANCES, self.client.terminate_instances().set_instance_ids(strings(ids))).map(drop)
    }

    async fn get_console_output(&self, id: &InstanceId) -> Result<String, CloudError> {
        let call = |latest| self.client.get_console_output().instance_id(id.as_str()).latest(latest);
        // Only Nitro instances have the latest output. The others have what was saved a while after the boot.
        let reply = match send!(action::GET_CONSOLE_OUTPUT, call(true)) {
            Err(error) if error.code == "UnsupportedOperation" => send!(action::GET_CONSOLE_OUTPUT, call(false)),
            reply => reply,
        };
        let output = base64::engine::general_purpose::STANDARD.decode(reply?.output().unwrap_or_default());
        let output = output.map_err(|error| CloudError::unanswered(action::GET_CONSOLE_OUTPUT, error.to_string()))?;
        Ok(String::from_utf8_lossy(&output).into_owned())
    }

    async fn create_tags(&self, resources: &[String], tags: &Tags) -> Result<(), CloudError> {
        let call = self.client.create_tags().set_resources(strings(resources)).set_tags(convert::sdk_tags(tags));
        send!(action::CREATE_TAGS, call).map(drop)
    }

    async fn set_groups(&self, interface: &EniId, groups: &[SecurityGroupId]) -> Result<(), CloudError> {
        let call = self.client.modify_network_interface_attribute().network_interface_id(interface.as_str());
        send!(action::MODIFY_INTERFACE, call.set_groups(strings(groups))).map(drop)
    }

    async fn describe_hosts(&self, token: Option<String>) -> Result<Page<Host>, CloudError> {
        let reply = send!(action::DESCRIBE_HOSTS, self.client.describe_hosts().max_results(500).set_next_token(token))?;
        Ok(page(reply.hosts().iter().filter_map(convert::host), reply.next_token()))
    }

    async fn allocate_host(&self, request: &HostRequest) -> Result<HostId, CloudError> {
        let call = self
            .client
            .allocate_hosts()
            .client_token(&request.client_token)
            .quantity(1)
            .instance_type(&request.instance_type)
            .availability_zone(&request.zone)
            .auto_placement(sdk::AutoPlacement::Off)
            .set_tag_specifications(convert::tags_for(&[sdk::ResourceType::DedicatedHost], &request.tags));
        let reply = send!(action::ALLOCATE_HOSTS, call)?;
        parse(reply.host_ids().first().map(String::as_str))
            .ok_or_else(|| CloudError::unanswered(action::ALLOCATE_HOSTS, "the reply names no host"))
    }

    async fn release_host(&self, id: &HostId) -> Result<(), CloudError> {
        let reply = send!(action::RELEASE_HOSTS, self.client.release_hosts().host_ids(id.as_str()))?;
        match reply.unsuccessful().iter().find_map(|item| item.error()) {
            None => Ok(()),
            Some(error) => {
                let (code, message) = (error.code().unwrap_or_default(), error.message().unwrap_or_default());
                Err(CloudError::new(action::RELEASE_HOSTS, code, message))
            }
        }
    }

    async fn describe_reservations(&self, token: Option<String>) -> Result<Page<CapacityReservation>, CloudError> {
        let call = self.client.describe_capacity_reservations().filters(filter("state", &["active"]));
        let reply = send!(action::DESCRIBE_RESERVATIONS, call.max_results(1000).set_next_token(token))?;
        Ok(page(reply.capacity_reservations().iter().filter_map(convert::reservation), reply.next_token()))
    }

    async fn describe_volumes(&self, ids: &[VolumeId]) -> Result<Vec<Volume>, CloudError> {
        let call = &self.client.describe_volumes().filters(filter("volume-id", ids));
        let page = |token| async move {
            let reply = send!(action::DESCRIBE_VOLUMES, call.clone().set_next_token(token))?;
            Ok((reply.volumes().iter().filter_map(convert::volume).collect(), reply.next_token))
        };
        all_pages(action::DESCRIBE_VOLUMES, page).await
    }

    async fn attach_volume(&self, id: &VolumeId, instance: &InstanceId, device: &str) -> Result<(), CloudError> {
        let call = self.client.attach_volume().volume_id(id.as_str()).instance_id(instance.as_str());
        send!(action::ATTACH_VOLUME, call.device(device)).map(drop)
    }

    async fn detach_volume(&self, id: &VolumeId, instance: &InstanceId) -> Result<(), CloudError> {
        let call = self.client.detach_volume().volume_id(id.as_str()).instance_id(instance.as_str());
        send!(action::DETACH_VOLUME, call).map(drop)
    }

    async fn describe_tagged_volumes(
        &self,
        key: &str,
        value: &str,
        token: Option<String>,
    ) -> Result<Page<Volume>, CloudError> {
        let call = self.client.describe_volumes().filters(filter(&format!("tag:{key}"), &[value]));
        let reply = send!(action::DESCRIBE_VOLUMES, call.max_results(500).set_next_token(token))?;
        Ok(page(reply.volumes().iter().filter_map(convert::volume), reply.next_token()))
    }

    async fn create_volume(&self, request: &VolumeRequest) -> Result<Volume, CloudError> {
        let call = self
            .client
            .create_volume()
            .client_token(&request.client_token)
            .availability_zone(&request.zone)
            .size(request.size_gib.try_into().unwrap_or(i32::MAX))
            .volume_type(sdk::VolumeType::Gp3)
            .encrypted(true)
            .set_kms_key_id(request.kms_key_id.clone())
            .set_snapshot_id(request.snapshot.as_ref().map(ToString::to_string))
            .set_tag_specifications(convert::tags_for(&[sdk::ResourceType::Volume], &request.tags));
        let id = parse(send!(action::CREATE_VOLUME, call)?.volume_id());
        let id = id.ok_or_else(|| CloudError::unanswered(action::CREATE_VOLUME, "the reply names no volume"))?;
        let (has_snapshot, tags) = (request.snapshot.is_some(), request.tags.clone());
        Ok(Volume { is_encrypted: true, is_available: false, has_snapshot, tags, ..Volume::new(id, &request.zone) })
    }

    async fn delete_volume(&self, id: &VolumeId) -> Result<(), CloudError> {
        send!(action::DELETE_VOLUME, self.client.delete_volume().volume_id(id.as_str())).map(drop)
    }

    async fn describe_snapshots(
        &self,
        key: &str,
        values: &[String],
        token: Option<String>,
    ) -> Result<Page<Snapshot>, CloudError> {
        let call = self.client.describe_snapshots().owner_ids("self").filters(filter(&format!("tag:{key}"), values));
        let reply = send!(action::DESCRIBE_SNAPSHOTS, call.max_results(1000).set_next_token(token))?;
        Ok(page(reply.snapshots().iter().filter_map(convert::snapshot), reply.next_token()))
    }

    async fn create_snapshot(&self, volume: &VolumeId, tags: &Tags) -> Result<SnapshotId, CloudError> {
        let call = self.client.create_snapshot().volume_id(volume.as_str());
        let call = call.set_tag_specifications(convert::tags_for(&[sdk::ResourceType::Snapshot], tags));
        parse(send!(action::CREATE_SNAPSHOT, call)?.snapshot_id())
            .ok_or_else(|| CloudError::unanswered(action::CREATE_SNAPSHOT, "the reply names no snapshot"))
    }

    async fn delete_snapshot(&self, id: &SnapshotId) -> Result<(), CloudError> {
        send!(action::DELETE_SNAPSHOT, self.client.delete_snapshot().snapshot_id(id.as_str())).map(drop)
    }
}
