//! From the SDK's types to ours. What lacks a well-formed id is left out.

use aws_sdk_ec2::types as sdk;
use provider_core::SecurityGroupId;
use provider_core::node::{Platform, Subnet};

use super::{Attachment, Instance, InstanceType, Interface};

pub(super) fn instances(reservation: &sdk::Reservation) -> impl Iterator<Item = Instance> {
    reservation.instances().iter().filter_map(instance)
}

/// `None` if it has ended. A filter on the state would take up values that a full batch of ids needs.
fn instance(instance: &sdk::Instance) -> Option<Instance> {
    if matches!(instance.state()?.name()?, sdk::InstanceStateName::ShuttingDown | sdk::InstanceStateName::Terminated) {
        return None;
    }
    let attached = || instance.network_interfaces().iter().filter_map(|it| Some((it, it.attachment()?)));
    let on_first_card = || attached().filter(|(_, attachment)| attachment.network_card_index().unwrap_or(0) == 0);
    let (primary, _) = on_first_card().find(|(_, attachment)| attachment.device_index() == Some(0))?;
    let trunk = attached().find(|(it, _)| it.interface_type() == Some("trunk")).and_then(|(trunk, it)| {
        Some((
            trunk.network_interface_id()?.parse().ok()?,
            attachment(it.attachment_id()?, it.status(), it.delete_on_termination()),
        ))
    });
    let platform = match (instance.platform(), instance.architecture()) {
        (Some(_), _) => Platform::Windows,
        (_, Some(architecture)) if architecture.as_str().ends_with("_mac") => Platform::MacOs,
        _ => Platform::Linux,
    };
    Some(Instance {
        id: instance.instance_id()?.parse().ok()?,
        instance_type: instance.instance_type()?.as_str().to_owned(),
        platform,
        subnet: primary.subnet_id()?.parse().ok()?,
        groups: groups(primary.groups()),
        device_indexes: on_first_card().filter_map(|(_, it)| it.device_index()?.try_into().ok()).collect(),
        trunk,
    })
}

pub(super) fn instance_type(info: &sdk::InstanceTypeInfo) -> Option<InstanceType> {
    let network = info.network_info()?;
    let of_first_card = network.network_cards().first().and_then(sdk::NetworkCardInfo::maximum_network_interfaces);
    Some(InstanceType {
        name: info.instance_type()?.as_str().to_owned(),
        is_nitro: info.bare_metal() == Some(true) || info.hypervisor() == Some(&sdk::InstanceTypeHypervisor::Nitro),
        max_interfaces: of_first_card.or(network.maximum_network_interfaces())?.try_into().ok()?,
    })
}

pub(super) fn subnet(subnet: &sdk::Subnet) -> Option<Subnet> {
    let ipv6 = subnet.ipv6_cidr_block_association_set().iter().find_map(|range| {
        let is_usable = range.ipv6_cidr_block_state()?.state() == Some(&sdk::SubnetCidrBlockStateCode::Associated);
        range.ipv6_cidr_block().filter(|_| is_usable)?.parse().ok()
    });
    Some(Subnet::new(subnet.subnet_id()?.parse().ok()?, subnet.cidr_block().and_then(|it| it.parse().ok()), ipv6))
}

pub(super) fn interface(interface: &sdk::NetworkInterface) -> Option<Interface> {
    let attachment = interface.attachment().and_then(|it| {
        Some((
            it.instance_id()?.parse().ok()?,
            attachment(it.attachment_id()?, it.status(), it.delete_on_termination()),
        ))
    });
    let tags = interface.tag_set().iter().filter_map(|tag| Some((tag.key()?.to_owned(), tag.value()?.to_owned())));
    Some(Interface {
        id: interface.network_interface_id()?.parse().ok()?,
        account: interface.owner_id().unwrap_or_default().to_owned(),
        is_trunk: interface.interface_type() == Some(&sdk::NetworkInterfaceType::Trunk),
        subnet: interface.subnet_id()?.parse().ok()?,
        groups: groups(interface.groups()),
        mac: interface.mac_address().unwrap_or_default().to_owned(),
        ipv4: interface.private_ip_address().and_then(|address| address.parse().ok()),
        ipv6: interface.ipv6_addresses().iter().find_map(|address| address.ipv6_address()?.parse().ok()),
        attachment,
        tags: tags.collect(),
    })
}

fn attachment(id: &str, status: Option<&sdk::AttachmentStatus>, deletes_on_termination: Option<bool>) -> Attachment {
    Attachment {
        id: id.to_owned(),
        is_attached: status == Some(&sdk::AttachmentStatus::Attached),
        deletes_on_termination: deletes_on_termination == Some(true),
    }
}

fn groups(groups: &[sdk::GroupIdentifier]) -> Vec<SecurityGroupId> {
    let mut ids: Vec<_> = groups.iter().filter_map(|group| group.group_id()?.parse().ok()).collect();
    ids.sort();
    ids
}
