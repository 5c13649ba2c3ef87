//! [`InterfaceApi`] on the AWS SDK.

use async_trait::async_trait;
use aws_sdk_ec2::Client;
use aws_sdk_ec2::types::{
    Filter, InterfacePermissionType, NetworkInterfaceAttachmentChanges, NetworkInterfaceCreationType,
    TrunkInterfaceAssociation,
};
use provider_core::cloud::{CloudError, ErrorClass, Gate};
use provider_core::node::Subnet;
use provider_core::{EniId, InstanceId, SecurityGroupId, SubnetId};

use super::{Instance, InstanceType, Interface, InterfaceApi, InterfaceSpec, Tags, action, convert};
use crate::VlanId;
use crate::client::{GatedClient, PAGE_SIZE, filter, list, sdk_tags};

const TRUNK_DESCRIPTION: &str = "aws-k8s-trunk-eni";
const BRANCH_DESCRIPTION: &str = "aws-k8s-branch-eni";

/// EC2 through the AWS SDK.
#[derive(Clone, Debug)]
pub struct SdkEc2 {
    ec2: GatedClient,
}

impl SdkEc2 {
    /// Calls pass through `gate`, which takes the place of the client's own retries.
    pub fn new(client: &Client, gate: Gate) -> Self {
        Self { ec2: GatedClient::new(client, gate) }
    }

    async fn list_interfaces(&self, filter: Filter) -> Result<Vec<Interface>, CloudError> {
        let request = self.ec2.sdk.describe_network_interfaces().max_results(PAGE_SIZE).filters(filter);
        list!(self.ec2, action::DESCRIBE_INTERFACES, request, network_interfaces, convert::interface)
    }
}

#[async_trait]
impl InterfaceApi for SdkEc2 {
    async fn instances(&self, ids: &[InstanceId]) -> Result<Vec<Instance>, CloudError> {
        let request = self.ec2.sdk.describe_instances().filters(filter("instance-id", ids)).max_results(PAGE_SIZE);
        list!(self.ec2, action::DESCRIBE_INSTANCES, request, reservations, convert::instances)
    }

    async fn instance_types(&self, names: &[String]) -> Result<Vec<InstanceType>, CloudError> {
        let request = self.ec2.sdk.describe_instance_types().filters(filter("instance-type", names)).max_results(100);
        list!(self.ec2, action::DESCRIBE_TYPES, request, instance_types, convert::instance_type)
    }

    async fn subnets(&self, ids: &[SubnetId]) -> Result<Vec<Subnet>, CloudError> {
        let request = self.ec2.sdk.describe_subnets().filters(filter("subnet-id", ids)).max_results(PAGE_SIZE);
        list!(self.ec2, action::DESCRIBE_SUBNETS, request, subnets, convert::subnet)
    }

    async fn interfaces_tagged(&self, key: &str, values: &[String]) -> Result<Vec<Interface>, CloudError> {
        self.list_interfaces(filter(&format!("tag:{key}"), values)).await
    }

    async fn interfaces(&self, ids: &[EniId]) -> Result<Vec<Interface>, CloudError> {
        self.list_interfaces(filter("network-interface-id", ids)).await
    }

    async fn set_tags(&self, id: &EniId, tags: &Tags) -> Result<(), CloudError> {
        let request = self.ec2.sdk.create_tags().resources(id.as_str()).set_tags(Some(sdk_tags(tags)));
        self.ec2.gate.call_sdk(action::CREATE_TAGS, || request.clone().send()).await.map(drop)
    }

    async fn create(&self, spec: &InterfaceSpec, token: &str) -> Result<Interface, CloudError> {
        let request = self
            .ec2
            .create_interface(&spec.subnet, &spec.groups, sdk_tags(&spec.tags))
            .client_token(token)
            .description(if spec.is_trunk { TRUNK_DESCRIPTION } else { BRANCH_DESCRIPTION })
            .set_interface_type(spec.is_trunk.then_some(NetworkInterfaceCreationType::Trunk))
            .set_ipv6_address_count(spec.has_ipv6.then_some(1));
        let reply = self.ec2.gate.call_sdk(action::CREATE, || request.clone().send()).await?;
        let interface = reply.network_interface().and_then(convert::interface);
        let interface =
            interface.ok_or_else(|| CloudError::unanswered(action::CREATE, "the reply names no interface"))?;
        Ok(Interface { tags: spec.tags.clone(), ..interface })
    }

    async fn permit_attaching(&self, interface: &Interface) -> Result<(), CloudError> {
        let request = self.ec2.sdk.create_network_interface_permission().network_interface_id(interface.id.as_str());
        let request = request.aws_account_id(&interface.account).permission(InterfacePermissionType::InstanceAttach);
        match self.ec2.gate.call_sdk(action::PERMIT, || request.clone().send()).await {
            Err(error) if !error.code.ends_with(".Duplicate") => Err(error),
            _ => Ok(()),
        }
    }

    async fn attach(&self, id: &EniId, instance: &InstanceId, device_index: u32) -> Result<(), CloudError> {
        let request = self.ec2.sdk.attach_network_interface().network_interface_id(id.as_str());
        let request = request.instance_id(instance.as_str()).device_index(device_index.cast_signed());
        self.ec2.gate.call_sdk(action::ATTACH, || request.clone().send()).await.map(drop)
    }

    async fn delete_on_termination(&self, id: &EniId, attachment: &str) -> Result<(), CloudError> {
        let change = NetworkInterfaceAttachmentChanges::builder().attachment_id(attachment).delete_on_termination(true);
        let request = self.ec2.sdk.modify_network_interface_attribute().network_interface_id(id.as_str());
        let request = request.attachment(change.build());
        self.ec2.gate.call_sdk(action::MODIFY, || request.clone().send()).await.map(drop)
    }

    async fn set_groups(&self, id: &EniId, groups: &[SecurityGroupId]) -> Result<(), CloudError> {
        let request = self.ec2.sdk.modify_network_interface_attribute().network_interface_id(id.as_str());
        let request = request.set_groups(Some(groups.iter().map(ToString::to_string).collect()));
        self.ec2.gate.call_sdk(action::MODIFY, || request.clone().send()).await.map(drop)
    }

    async fn associate(&self, branch: &EniId, trunk: &EniId, vlan: VlanId, token: &str) -> Result<String, CloudError> {
        let request = self.ec2.sdk.associate_trunk_interface().client_token(token).vlan_id(u16::from(vlan).into());
        let request = request.branch_interface_id(branch.as_str()).trunk_interface_id(trunk.as_str());
        let reply = self.ec2.gate.call_sdk(action::ASSOCIATE, || request.clone().send()).await?;
        let id = reply.interface_association.and_then(|association| association.association_id);
        id.ok_or_else(|| CloudError::unanswered(action::ASSOCIATE, "the reply names no association"))
    }

    async fn association_of(&self, branch: &EniId, among: Option<String>) -> Result<Option<String>, CloudError> {
        let request = match among {
            Some(id) => self.ec2.sdk.describe_trunk_interface_associations().association_ids(id),
            None => self.ec2.sdk.describe_trunk_interface_associations().max_results(255),
        };
        let own_id = |association: &TrunkInterfaceAssociation| {
            association.association_id.clone().filter(|_| association.branch_interface_id() == Some(branch.as_str()))
        };
        match list!(self.ec2, action::DESCRIBE_ASSOCIATIONS, request, interface_associations, own_id) {
            Err(error) if matches!(error.class, ErrorClass::NotFound | ErrorClass::Invalid) => Ok(None),
            found => Ok(found?.pop()),
        }
    }

    async fn disassociate(&self, association: &str, token: &str) -> Result<(), CloudError> {
        let request = self.ec2.sdk.disassociate_trunk_interface().association_id(association).client_token(token);
        self.ec2.gate.call_sdk(action::DISASSOCIATE, || request.clone().send()).await.map(drop)
    }

    async fn detach(&self, attachment: &str) -> Result<(), CloudError> {
        let request = self.ec2.sdk.detach_network_interface().attachment_id(attachment);
        self.ec2.gate.call_sdk(action::DETACH, || request.clone().send()).await.map(drop)
    }

    async fn delete(&self, id: &EniId) -> Result<(), CloudError> {
        let request = self.ec2.sdk.delete_network_interface().network_interface_id(id.as_str());
        self.ec2.gate.call_sdk(action::DELETE, || request.clone().send()).await.map(drop)
    }
}
