//! Describing, starting, stopping and terminating instances.

use std::collections::BTreeMap;

use base64::prelude::*;

use super::interfaces;
use super::listing::Listing;
use crate::ec2::cloud::Cloud;
use crate::ec2::wire::{ApiResult, Params, Xml};
use crate::ec2::{Instance, InstanceState, Market, StateReason, account, catalog};

const INSTANCES: Listing<Instance> = Listing {
    id_param: "InstanceId",
    id_filter: Some("instance-id"),
    max_page: 1000,
    filters: &[
        ("architecture", |it, values| values.has(catalog::TYPES[&it.instance_type].family.architecture)),
        ("availability-zone", |it, values| values.has(&it.zone)),
        ("client-token", |it, values| values.has_any(&it.client_token)),
        ("host-id", |it, values| values.has_any(&it.host_id)),
        ("iam-instance-profile.arn", |it, values| values.has_any(&it.profile_arn)),
        ("image-id", |it, values| values.has(&it.image_id)),
        ("instance-lifecycle", |it, values| it.market == Market::Spot && values.has("spot")),
        ("instance-state-code", |it, values| values.has(&state_code(it.state).to_string())),
        ("instance-state-name", |it, values| values.has(it.state.name())),
        ("instance-type", |it, values| values.has(&it.instance_type)),
        ("instance.group-id", |it, values| in_vpc(it) && values.has_any(&it.groups)),
        ("key-name", |it, values| values.has_any(&it.key_name)),
        ("network-interface.network-interface-id", |it, values| values.has_any(it.interfaces.values())),
        ("private-dns-name", |it, values| in_vpc(it) && values.has(&account::private_dns_name(it.private_ip))),
        ("private-ip-address", |it, values| in_vpc(it) && values.has(&it.private_ip.to_string())),
        ("reservation-id", |it, values| values.has(&it.reservation_id)),
        ("subnet-id", |it, values| in_vpc(it) && values.has(&it.subnet_id)),
        ("vpc-id", |it, values| in_vpc(it) && values.has(account::VPC)),
    ],
};

/// EC2 reports no network details for a terminated instance.
fn in_vpc(instance: &Instance) -> bool {
    instance.state != InstanceState::Terminated
}

pub(super) fn describe(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    let page = INSTANCES.resources(cloud, params)?;
    let mut reservations = BTreeMap::<&str, Vec<&Instance>>::new();
    for instance in &page.items {
        reservations.entry(&instance.reservation_id).or_default().push(instance);
    }
    xml.list("reservationSet", reservations.values(), |xml, instances| write_reservation(xml, cloud, instances));
    page.write_token(xml);
    Ok(())
}

pub(super) fn start(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    change_states(cloud, params, xml, Cloud::start)
}

pub(super) fn stop(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    change_states(cloud, params, xml, Cloud::stop)
}

pub(super) fn terminate(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    change_states(cloud, params, xml, |cloud, ids| {
        ids.iter().for_each(|id| cloud.terminate(id, StateReason::ApiCall));
        Ok(())
    })
}

fn change_states(
    cloud: &mut Cloud,
    params: &Params,
    xml: &mut Xml,
    change: fn(&mut Cloud, &[&str]) -> ApiResult,
) -> ApiResult {
    let mut ids = params.require_ids("InstanceId")?;
    ids.sort_unstable();
    ids.dedup();
    cloud.require_visible::<Instance>(&ids)?;
    cloud.take_instance_tokens(params.require("Action")?, ids.len() as u32)?;
    let previous: Vec<InstanceState> = ids.iter().map(|&id| cloud.all.instances[id].state).collect();
    change(cloud, &ids)?;
    xml.list("instancesSet", ids.into_iter().zip(previous), |xml, (id, previous)| {
        xml.text("instanceId", id);
        write_state(xml, "currentState", cloud.all.instances[id].state);
        write_state(xml, "previousState", previous);
    });
    Ok(())
}

fn state_code(state: InstanceState) -> u8 {
    match state {
        InstanceState::Pending => 0,
        InstanceState::Running => 16,
        InstanceState::ShuttingDown => 32,
        InstanceState::Terminated => 48,
        InstanceState::Stopping => 64,
        InstanceState::Stopped => 80,
    }
}

fn write_state(xml: &mut Xml, name: &str, state: InstanceState) {
    xml.element(name, |xml| {
        xml.text("code", state_code(state));
        xml.text("name", state.name());
    });
}

fn write_reason(xml: &mut Xml, reason: StateReason, time: Option<jiff::Timestamp>) {
    let (code, text) = match reason {
        StateReason::ApiCall => ("Client.UserInitiatedShutdown", "User initiated shutdown"),
        StateReason::InstanceShutdown => ("Client.InstanceInitiatedShutdown", "Instance initiated shutdown"),
        StateReason::SpotInterruption => ("Server.SpotInstanceTermination", "Spot instance termination"),
        StateReason::InternalError => ("Server.InternalError", "Internal error"),
    };
    let when = time.map(|time| time.strftime(" (%F %T GMT)").to_string()).unwrap_or_default();
    xml.text("reason", format_args!("{text}{when}"));
    xml.element("stateReason", |xml| {
        xml.text("code", code);
        xml.text("message", format_args!("{code}: {text}"));
    });
}

pub(super) fn write_reservation(xml: &mut Xml, cloud: &Cloud, instances: &[&Instance]) {
    xml.optional("reservationId", instances.first().map(|instance| &instance.reservation_id));
    xml.text("ownerId", account::ID);
    xml.list("instancesSet", instances, |xml, instance| write_instance(xml, cloud, instance));
}

fn write_instance(xml: &mut Xml, cloud: &Cloud, instance: &Instance) {
    xml.text("instanceId", &instance.id);
    xml.text("amiLaunchIndex", instance.launch_index);
    xml.optional("clientToken", instance.client_token.as_ref());
    xml.time("launchTime", instance.launch_time);
    write_state(xml, "instanceState", instance.state);
    if let Some(reason) = instance.state_reason {
        write_reason(xml, reason, instance.transition_time);
    }
    xml.optional("instanceLifecycle", (instance.market == Market::Spot).then_some("spot"));
    xml.optional("keyName", instance.key_name.as_ref());
    if let Some(arn) = &instance.profile_arn {
        xml.element("iamInstanceProfile", |xml| xml.text("arn", arn));
    }
    xml.element("metadataOptions", |xml| {
        xml.text("httpEndpoint", if instance.metadata.enabled { "enabled" } else { "disabled" });
        xml.text("httpTokens", if instance.metadata.tokens_required { "required" } else { "optional" });
        xml.text("httpPutResponseHopLimit", instance.metadata.hop_limit);
    });
    write_hardware(xml, cloud, instance);
    write_network(xml, cloud, instance);
    xml.tags(&instance.tags);
}

fn write_hardware(xml: &mut Xml, cloud: &Cloud, instance: &Instance) {
    let (sized, image) = (&catalog::TYPES[&instance.instance_type], &cloud.all.images[&instance.image_id]);
    xml.text("instanceType", &sized.name);
    xml.text("architecture", sized.family.architecture);
    // EC2 says this of Nitro instances too. Only DescribeInstanceTypes tells them apart.
    xml.text("hypervisor", "xen");
    xml.element("cpuOptions", |xml| {
        xml.text("coreCount", sized.vcpus / sized.family.threads_per_core());
        xml.text("threadsPerCore", sized.family.threads_per_core());
    });
    xml.element("placement", |xml| {
        xml.text("availabilityZone", &instance.zone);
        xml.text("tenancy", if instance.host_id.is_some() { "host" } else { "default" });
        xml.optional("hostId", instance.host_id.as_ref());
    });
    super::inventory::write_image_details(xml, image);
    xml.list("blockDeviceMapping", instance.volumes.values(), |xml, id| {
        let volume = &cloud.all.volumes[id];
        xml.text("deviceName", &volume.spec.device);
        xml.element("ebs", |xml| super::volumes::write_attachment(xml, volume));
    });
}

fn write_network(xml: &mut Xml, cloud: &Cloud, instance: &Instance) {
    if !in_vpc(instance) {
        return xml.text("privateDnsName", "");
    }
    let attached = instance.interfaces.values().map(|id| &cloud.all.interfaces[id]);
    xml.text("vpcId", account::VPC);
    xml.text("subnetId", &instance.subnet_id);
    xml.text("privateIpAddress", instance.private_ip);
    xml.text("privateDnsName", account::private_dns_name(instance.private_ip));
    xml.optional("ipv6Address", attached.clone().next().and_then(|primary| primary.ipv6.first()));
    interfaces::write_groups(xml, cloud, &instance.groups);
    xml.list("networkInterfaceSet", attached, |xml, interface| interfaces::write_common(xml, cloud, interface));
}

pub(super) fn console_output(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    let instance: &Instance = cloud.get(params.require("InstanceId")?)?;
    xml.text("instanceId", &instance.id);
    xml.time("timestamp", cloud.wall_time());
    xml.text("output", BASE64_STANDARD.encode(&instance.console_output));
    Ok(())
}
