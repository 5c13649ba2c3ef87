//! The API: from a request's parameters to its reply.

mod access;
mod cluster;
mod ecr;
mod hosts;
mod instance_types;
mod instances;
mod interfaces;
mod inventory;
mod launch;
mod listing;
mod prices;
mod services;
mod snapshots;
mod tags;
mod trunks;
mod volumes;

use std::time::Duration;

use http::Response;

use self::services::Service;
use super::Call;
use super::cloud::Cloud;
use super::faults::{Effect, Hit};
use super::wire::{ApiError, ApiResult, Form, Params, Xml};

/// Carries out an action and writes the contents of its reply.
type Handler = fn(&mut Cloud, &Params, &mut Xml) -> ApiResult;

const EC2_ACTIONS: &[(&str, Handler)] = &[
    ("AllocateHosts", hosts::allocate),
    ("AssociateTrunkInterface", trunks::associate),
    ("AttachNetworkInterface", interfaces::attach),
    ("AttachVolume", volumes::attach),
    ("CreateNetworkInterface", interfaces::create),
    ("CreateNetworkInterfacePermission", interfaces::create_permission),
    ("CreateSnapshot", snapshots::create),
    ("CreateTags", tags::create),
    ("CreateVolume", volumes::create),
    ("DeleteNetworkInterface", interfaces::delete),
    ("DeleteSnapshot", snapshots::delete),
    ("DeleteTags", tags::delete),
    ("DeleteVolume", volumes::delete),
    ("DescribeCapacityReservations", prices::describe_reservations),
    ("DescribeHosts", hosts::describe),
    ("DescribeImages", inventory::describe_images),
    ("DescribeInstanceTypeOfferings", instance_types::describe_offerings),
    ("DescribeInstanceTypes", instance_types::describe),
    ("DescribeInstances", instances::describe),
    ("DescribeNetworkInterfaces", interfaces::describe),
    ("DescribeRouteTables", inventory::describe_route_tables),
    ("DescribeSecurityGroups", inventory::describe_groups),
    ("DescribeSnapshots", snapshots::describe),
    ("DescribeSpotPriceHistory", prices::describe_spot_prices),
    ("DescribeSubnets", inventory::describe_subnets),
    ("DescribeTrunkInterfaceAssociations", trunks::describe),
    ("DescribeVolumes", volumes::describe),
    ("DetachNetworkInterface", interfaces::detach),
    ("DetachVolume", volumes::detach),
    ("DisassociateTrunkInterface", trunks::disassociate),
    ("GetConsoleOutput", instances::console_output),
    ("ModifyNetworkInterfaceAttribute", interfaces::modify),
    ("ModifyVolume", volumes::modify),
    ("ReleaseHosts", hosts::release),
    ("RunInstances", launch::run_instances),
    ("StartInstances", instances::start),
    ("StopInstances", instances::stop),
    ("TerminateInstances", instances::terminate),
];

pub(super) fn action_names() -> impl Iterator<Item = &'static str> {
    EC2_ACTIONS.iter().map(|&(name, _)| name)
}

/// What a front end should do with a call.
pub(super) struct Outcome {
    pub delay: Duration,
    /// `None` breaks the connection.
    pub response: Option<Response<String>>,
}

/// `target` is the `X-Amz-Target` header, by which JSON services name their action.
pub(super) fn handle(cloud: &mut Cloud, target: Option<&str>, form: &[u8]) -> Outcome {
    let mut form: Form =
        if target.is_some() { services::json_form(form) } else { form_urlencoded::parse(form).into_owned().collect() };
    let params = Params::new(&form);
    let action = target.and_then(|target| target.rsplit('.').next()).or(params.get("Action")).unwrap_or("").to_owned();
    let service = Service::of(target, &action);
    let request_id = request_id(cloud);
    let writes_foreign = writes_foreign(cloud, &action, &params);
    let mut accesses = access::of(cloud, &action, &params);

    let (response, delay) = with_faults(cloud, &action, |cloud| {
        admit(cloud, &action, &params)?;
        service.call(cloud, &action, &params, &request_id)
    });
    let error = match &response {
        Some(result) => result.as_ref().err().map(|error| error.code.clone()),
        None => Some("Disconnected".to_owned()),
    };
    accesses.retain(|_| error.is_none());
    form.remove("UserData");
    cloud.log.record(Call { time: cloud.wall_time(), action, params: form, error }, writes_foreign, accesses);
    Outcome { delay, response: response.map(|result| service.respond(result, &request_id)) }
}

/// Not drawn from the seed, so that reading changes no later resource's id.
fn request_id(cloud: &Cloud) -> String {
    format!("00000000-0000-4000-8000-{:012x}", cloud.log.counts.values().sum::<u64>())
}

fn with_faults(
    cloud: &mut Cloud,
    action: &str,
    call: impl FnOnce(&mut Cloud) -> ApiResult<String>,
) -> (Option<ApiResult<String>>, Duration) {
    let Some(Hit { effect, after_effect }) = cloud.faults.draw(action) else {
        return (Some(call(cloud)), Duration::ZERO);
    };
    cloud.doom_launches = matches!(effect, Effect::DoomLaunch);
    let result = after_effect.then(|| call(cloud));
    cloud.doom_launches = false;
    match effect {
        Effect::Error(error) => (Some(Err(error)), Duration::ZERO),
        Effect::Disconnect => (None, Duration::ZERO),
        Effect::Delay(delay) => (result, delay),
        Effect::DoomLaunch => (result, Duration::ZERO),
    }
}

fn admit(cloud: &mut Cloud, action: &str, params: &Params) -> ApiResult {
    if cloud.settings.outage {
        return Err(ApiError::new("Unavailable", "The service is unavailable. Please try again shortly."));
    }
    cloud.take_request_token(action)?;
    let names_denied = params.form.values().any(|value| cloud.settings.denied_resources.contains(value));
    if cloud.settings.denied_actions.contains(action) || (names_denied && !action.starts_with("Describe")) {
        let message = format!("You are not authorized to perform this operation: no policy allows {action}.");
        return Err(ApiError::new("UnauthorizedOperation", message));
    }
    Ok(())
}

fn unknown_action(action: &str) -> ApiError {
    ApiError::new("InvalidAction", format!("The action {action} is not valid for this web service."))
}

fn call_ec2(cloud: &mut Cloud, action: &str, params: &Params) -> ApiResult<Xml> {
    let (_, handler) = EC2_ACTIONS.iter().find(|(name, _)| *name == action).ok_or_else(|| unknown_action(action))?;
    // A launch checks its parameters first. Other dry runs check only the permission.
    if params.flag("DryRun")? && action != "RunInstances" {
        return Err(ApiError::dry_run());
    }
    let mut xml = Xml::default();
    handler(cloud, params, &mut xml)?;
    Ok(xml)
}

/// Whether a call tries to change a resource that is marked foreign.
fn writes_foreign(cloud: &Cloud, action: &str, params: &Params) -> bool {
    let reads = action.starts_with("Describe") || action.starts_with("Get");
    if cloud.all.foreign.is_empty() || reads || params.get("DryRun") == Some("true") {
        return false;
    }
    let singles =
        ["InstanceId", "VolumeId", "NetworkInterfaceId", "BranchInterfaceId", "TrunkInterfaceId", "Placement.HostId"];
    let mut targets: Vec<&str> = singles.into_iter().filter_map(|name| params.get(name)).collect();
    targets.extend(["InstanceId", "ResourceId", "HostId"].into_iter().flat_map(|name| params.list(name)));
    targets.extend(params.get("AttachmentId").and_then(|id| cloud.attached_interface(id)).map(String::as_str));
    if let Some(association) = params.get("AssociationId").and_then(|id| cloud.all.associations.get(id)) {
        targets.extend([association.branch_id.as_str(), association.trunk_id.as_str()]);
    }
    targets.into_iter().any(|id| cloud.all.foreign.contains(id))
}
