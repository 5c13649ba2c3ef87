//! Describing the resources that no action of their own changes: images, subnets and groups.

use super::listing::Listing;
use crate::ec2::cloud::Cloud;
use crate::ec2::wire::{ApiError, ApiResult, Params, Xml};
use crate::ec2::{Image, SecurityGroup, SecurityGroupRule, Subnet, VolumeSpec, account};

const IMAGES: Listing<Image> = Listing {
    id_param: "ImageId",
    id_filter: Some("image-id"),
    max_page: 1000,
    filters: &[
        ("architecture", |it, values| values.has(&it.architecture)),
        ("name", |it, values| values.has(&it.name)),
        ("owner-id", |_, values| values.has(account::ID)),
        ("platform", |it, values| it.windows && values.has("windows")),
        ("root-device-name", |it, values| values.has(&it.root_device)),
        ("state", |_, values| values.has("available")),
    ],
};

const SUBNETS: Listing<Subnet> = Listing {
    id_param: "SubnetId",
    id_filter: Some("subnet-id"),
    max_page: 1000,
    filters: &[
        ("availability-zone", |it, values| values.has(&it.zone)),
        ("cidr-block", |it, values| values.has(&it.cidr.to_string())),
        ("state", |_, values| values.has("available")),
        ("vpc-id", |_, values| values.has(account::VPC)),
    ],
};

const GROUPS: Listing<SecurityGroup> = Listing {
    id_param: "GroupId",
    id_filter: Some("group-id"),
    max_page: 1000,
    filters: &[("group-name", |it, values| values.has(&it.name)), ("vpc-id", |_, values| values.has(account::VPC))],
};

pub(super) fn describe_images(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    let owners = params.list("Owner");
    let ours = owners.is_empty() || owners.contains(&"self") || owners.contains(&account::ID);
    IMAGES.resources_where(cloud, params, |_| ours)?.write(xml, "imagesSet", |xml, image| {
        write_image_details(xml, image);
        xml.text("name", &image.name);
        xml.text("architecture", &image.architecture);
        xml.text("imageState", "available");
        xml.text("imageType", "machine");
        xml.text("imageOwnerId", account::ID);
        xml.list("blockDeviceMapping", VolumeSpec::all_of(image), |xml, volume| {
            xml.text("deviceName", &volume.device);
            xml.element("ebs", |xml| {
                xml.text("volumeSize", volume.size_gib);
                xml.text("volumeType", &volume.volume_type);
                xml.text("encrypted", volume.encrypted);
                xml.text("deleteOnTermination", volume.delete_on_termination);
            });
        });
        xml.tags(&image.tags);
    });
    Ok(())
}

/// What an instance shows of its image too.
pub(super) fn write_image_details(xml: &mut Xml, image: &Image) {
    xml.text("imageId", &image.id);
    xml.optional("platform", image.windows.then_some("windows"));
    xml.text("platformDetails", if image.windows { "Windows" } else { "Linux/UNIX" });
    xml.text("rootDeviceName", &image.root_device);
    xml.text("rootDeviceType", "ebs");
    xml.text("virtualizationType", "hvm");
}

pub(super) fn describe_subnets(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    SUBNETS.resources(cloud, params)?.write(xml, "subnetSet", |xml, subnet| {
        xml.text("subnetId", &subnet.id);
        xml.text("state", "available");
        xml.text("ownerId", account::ID);
        xml.text("vpcId", account::VPC);
        xml.text("availabilityZone", &subnet.zone);
        xml.optional("availabilityZoneId", account::zone_id(&subnet.zone));
        xml.text("cidrBlock", subnet.cidr);
        xml.text("availableIpAddressCount", cloud.free_addresses(&subnet.id));
        xml.text("mapPublicIpOnLaunch", false);
        xml.text("assignIpv6AddressOnCreation", false);
        xml.list("ipv6CidrBlockAssociationSet", subnet.ipv6_cidr, |xml, cidr| {
            xml.text("ipv6CidrBlock", cidr);
            xml.element("ipv6CidrBlockState", |xml| xml.text("state", "associated"));
        });
        xml.tags(&subnet.tags);
    });
    Ok(())
}

pub(super) fn describe_groups(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    let names = params.list("GroupName");
    if let Some(name) = names.iter().find(|&&name| cloud.all.groups.values().all(|group| group.name != name)) {
        return Err(ApiError::new("InvalidGroup.NotFound", format!("The security group '{name}' does not exist")));
    }
    let named = |group: &SecurityGroup| names.is_empty() || names.contains(&group.name.as_str());
    GROUPS.resources_where(cloud, params, named)?.write(xml, "securityGroupInfo", |xml, group| {
        xml.text("groupId", &group.id);
        xml.text("groupName", &group.name);
        xml.text("ownerId", account::ID);
        xml.text("vpcId", account::VPC);
        xml.list("ipPermissions", &group.ingress, write_rule);
        xml.list("ipPermissionsEgress", &group.egress, write_rule);
        xml.tags(&group.tags);
    });
    Ok(())
}

fn write_rule(xml: &mut Xml, SecurityGroupRule { ports, peer }: &SecurityGroupRule) {
    xml.text("ipProtocol", ports.as_ref().map_or("-1", |(protocol, ..)| protocol));
    xml.optional("fromPort", ports.as_ref().map(|(_, first, _)| first));
    xml.optional("toPort", ports.as_ref().map(|(.., last)| last));
    let (list, key) = if peer.starts_with("sg-") { ("groups", "groupId") } else { ("ipRanges", "cidrIp") };
    xml.list(list, [peer], |xml, peer| xml.text(key, peer));
}

/// The VPC has only its main table, which leads to a NAT gateway.
pub(super) fn describe_route_tables(_: &mut Cloud, _: &Params, xml: &mut Xml) -> ApiResult {
    xml.list("routeTableSet", ["rtb-0a000000000000001"], |xml, id| {
        xml.text("routeTableId", id);
        xml.text("vpcId", account::VPC);
        xml.list("associationSet", [true], |xml, is_main| xml.text("main", is_main));
        xml.list("routeSet", ["nat-0a000000000000001"], |xml, gateway| {
            xml.text("destinationCidrBlock", "0.0.0.0/0");
            xml.text("natGatewayId", gateway);
        });
    });
    Ok(())
}
