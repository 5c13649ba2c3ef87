//! The instance metadata service.

use std::net::IpAddr;
use std::time::Duration;

use base64::prelude::*;
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use jiff::Timestamp;
use serde_json::json;

use super::server::empty;
use crate::ec2::cloud::Cloud;
use crate::ec2::{Instance, Market, ScheduledEvent, account, catalog};

const TOKEN_HEADER: &str = "x-aws-ec2-metadata-token";
const TTL_HEADER: &str = "x-aws-ec2-metadata-token-ttl-seconds";
const MAX_TTL_SECONDS: u64 = 21_600;

pub(super) fn answer(cloud: &Cloud, caller: IpAddr, request: &Request<Bytes>) -> Response<Bytes> {
    let instance = match caller {
        IpAddr::V4(address) => cloud.instance_at(address),
        IpAddr::V6(_) => None,
    };
    let Some(instance) = instance.filter(|instance| instance.metadata.enabled) else {
        return empty(StatusCode::FORBIDDEN);
    };
    let now = cloud.wall_time();
    let result = match (request.method(), request.uri().path()) {
        (&Method::PUT, "/latest/api/token") => issue_token(instance, now, request),
        (&Method::GET, path) if path != "/latest/api/token" => check_token(instance, now, request)
            .and_then(|()| look_up(cloud, instance, path).map(Response::new).ok_or(StatusCode::NOT_FOUND)),
        _ => Err(StatusCode::METHOD_NOT_ALLOWED),
    };
    result.unwrap_or_else(empty)
}

/// A token holds its instance and its expiry, so nothing needs storing.
fn issue_token(instance: &Instance, now: Timestamp, request: &Request<Bytes>) -> Result<Response<Bytes>, StatusCode> {
    if request.headers().contains_key("x-forwarded-for") {
        return Err(StatusCode::FORBIDDEN);
    }
    let ttl = request.headers().get(TTL_HEADER).and_then(|ttl| ttl.to_str().ok()?.parse().ok());
    let ttl = ttl.filter(|ttl| (1..=MAX_TTL_SECONDS).contains(ttl)).ok_or(StatusCode::BAD_REQUEST)?;
    let token = BASE64_URL_SAFE.encode(format!("{} {}", instance.id, now + Duration::from_secs(ttl)));
    let mut response = Response::new(token.into());
    response.headers_mut().insert(TTL_HEADER, ttl.into());
    Ok(response)
}

fn check_token(instance: &Instance, now: Timestamp, request: &Request<Bytes>) -> Result<(), StatusCode> {
    let expiry = |token| {
        let text = String::from_utf8(BASE64_URL_SAFE.decode(token).ok()?).ok()?;
        text.strip_prefix(&instance.id)?.trim_start().parse::<Timestamp>().ok()
    };
    let accepted = match request.headers().get(TOKEN_HEADER) {
        Some(token) => expiry(token).is_some_and(|expiry| now < expiry),
        None => !instance.metadata.tokens_required,
    };
    if accepted { Ok(()) } else { Err(StatusCode::UNAUTHORIZED) }
}

fn look_up(cloud: &Cloud, instance: &Instance, path: &str) -> Option<Bytes> {
    match path.strip_prefix("/latest/")?.trim_end_matches('/') {
        "user-data" => Some(instance.user_data.clone()).filter(|data| !data.is_empty()),
        "dynamic/instance-identity/document" => Some(identity_document(instance).into()),
        path => meta_data(cloud, instance, path.strip_prefix("meta-data/")?).map(Bytes::from),
    }
}

fn meta_data(cloud: &Cloud, instance: &Instance, path: &str) -> Option<String> {
    Some(match path {
        "ami-id" => instance.image_id.clone(),
        "events/maintenance/scheduled" => json!(Vec::from_iter(instance.scheduled_event.map(scheduled))).to_string(),
        "events/recommendations/rebalance" => json!({"noticeTime": instance.rebalance_time?}).to_string(),
        "hostname" | "local-hostname" => account::private_dns_name(instance.private_ip),
        "instance-id" => instance.id.clone(),
        "instance-life-cycle" => if instance.market == Market::Spot { "spot" } else { "on-demand" }.to_owned(),
        "instance-type" => instance.instance_type.clone(),
        "local-ipv4" => instance.private_ip.to_string(),
        "mac" => cloud.all.interfaces.get(instance.interfaces.get(&0)?)?.mac.clone(),
        "placement/availability-zone" => instance.zone.clone(),
        "placement/availability-zone-id" => account::zone_id(&instance.zone)?,
        "placement/host-id" => instance.host_id.clone()?,
        "placement/region" => account::REGION.to_owned(),
        "public-keys" => format!("0={}", instance.key_name.as_ref()?),
        "spot/instance-action" => json!({"action": "terminate", "time": instance.interruption_time?}).to_string(),
        path => iam(instance.profile_arn.as_ref()?, cloud.wall_time(), path.strip_prefix("iam/")?)?,
    })
}

fn scheduled(event: ScheduledEvent) -> serde_json::Value {
    let not_before = event.not_before.strftime("%-d %b %Y %H:%M:%S GMT").to_string();
    json!({"Code": event.code, "Description": "scheduled maintenance", "NotBefore": not_before, "State": "active"})
}

/// The role has its profile's name.
fn iam(profile_arn: &str, now: Timestamp, path: &str) -> Option<String> {
    let role = profile_arn.rsplit('/').next()?;
    let updated = format!("{now:.0}");
    match path {
        "info" => {
            Some(json!({"Code": "Success", "LastUpdated": updated, "InstanceProfileArn": profile_arn}).to_string())
        }
        "security-credentials" => Some(role.to_owned()),
        _ if path.strip_prefix("security-credentials/")? == role => {
            let credentials = json!({
                "Code": "Success",
                "LastUpdated": updated,
                "Type": "AWS-HMAC",
                "AccessKeyId": account::ACCESS_KEY_ID,
                "SecretAccessKey": account::SECRET_ACCESS_KEY,
                "Token": "simulated-session-token",
                "Expiration": format!("{:.0}", now + Duration::from_hours(6)),
            });
            Some(credentials.to_string())
        }
        _ => None,
    }
}

fn identity_document(instance: &Instance) -> String {
    let document = json!({
        "accountId": account::ID,
        "architecture": catalog::TYPES[&instance.instance_type].family.architecture,
        "availabilityZone": instance.zone,
        "imageId": instance.image_id,
        "instanceId": instance.id,
        "instanceType": instance.instance_type,
        "pendingTime": instance.launch_time,
        "privateIp": instance.private_ip,
        "region": account::REGION,
        "version": "2017-09-30",
    });
    format!("{document:#}")
}
