//! What the tags of a cache's volume or snapshot say. Pure.

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use crate::ec2::Tags;
use crate::ownership::Ownership;
use crate::settings::FleetSettings;
use crate::tags;

fn digest_of(parts: &Value) -> String {
    hex::encode(digest(&SHA256, parts.to_string().as_bytes()))
}

/// By the UID, so that a renamed cluster finds its own, and one that took its name does not.
pub(super) fn cluster_digest(settings: &FleetSettings) -> String {
    digest_of(&json!([settings.cluster_uid.as_ref().unwrap_or(&settings.cluster)]))
}

pub(super) fn key_digest(settings: &FleetSettings, pod: &Pod, key: &str) -> String {
    let account = pod.spec.as_ref().and_then(|spec| spec.service_account_name.as_deref()).unwrap_or("default");
    digest_of(&json!([cluster_digest(settings), pod.metadata.namespace, account, key]))
}

pub(super) fn time(tags: &Tags, key: &str) -> Option<Timestamp> {
    tags.get(key)?.parse().ok()
}

/// A later release may mean something else by its tags.
pub(super) fn is_known_format(tags: &Tags) -> bool {
    tags.get(tags::VERSION).is_some_and(|version| version == tags::CURRENT_VERSION)
        && tags.contains_key(tags::CACHE_KEY)
}

pub(crate) fn is_of_installation(tags: &Tags, settings: &FleetSettings) -> bool {
    let is_of_cluster =
        settings.cluster_uid.is_none() || tags.get(tags::CACHE_CLUSTER) == Some(&cluster_digest(settings));
    is_known_format(tags) && is_of_cluster && Ownership::of(tags, "", settings).ours().is_some()
}
