//! The annotations by which a pod chooses its instance.

use std::str::FromStr;

use k8s_openapi::api::core::v1::{Namespace, Pod};
use provider_core::pod::Cause;
use provider_core::{IdError, ImageId, ParsedQuantity, SecurityGroupId, SubnetId};

use crate::ec2::Tags;
use crate::tags;

/// The name of the pod's InstanceClass. On a namespace, also as a label, that of its pods that name none.
pub const CLASS: &str = "solopod.io/class";
/// How much of the disk the pod's images take once they are unpacked, as a quantity. Solopod finds out by itself, but
/// only by trying an instance.
pub const IMAGE_SIZE: &str = "solopod.io/image-size";
/// The name of the `emptyDir` that is the pod's cache.
pub const CACHE_VOLUME: &str = "solopod.io/cache-volume";
/// The key that the cache is read from and saved under.
pub const CACHE_KEY: &str = "solopod.io/cache-key";
/// Keys that the cache is read from if its own has nothing, in order, with commas between them.
pub const CACHE_FALLBACK_KEYS: &str = "solopod.io/cache-fallback-keys";
/// How many pods of the pod's owner must start together.
pub const START_TOGETHER: &str = "solopod.io/start-together";
// Neither is ever stored. They are on the pod as a compute manager sees it, if it has EBS volumes.
pub(crate) const VOLUME_ZONE: &str = "solopod.io/volume-zone";
pub(crate) const VOLUME_COUNT: &str = "solopod.io/volume-count";
/// An instance type.
pub const INSTANCE_TYPE: &str = "compute.amazonaws.com/instance-type";
/// A machine image's id.
pub const IMAGE_ID: &str = "compute.amazonaws.com/image-id";
/// A subnet's id.
pub const SUBNET_ID: &str = "compute.amazonaws.com/subnet-id";
/// Ids of security groups, with commas between them.
pub const SECURITY_GROUPS: &str = "compute.amazonaws.com/security-groups";
/// An instance profile, by name or ARN.
pub const INSTANCE_PROFILE: &str = "compute.amazonaws.com/instance-profile";
/// The name of a key pair.
pub const KEY_PAIR: &str = "compute.amazonaws.com/key-pair";
/// Tags for the instance and its volumes, as a JSON object of strings.
pub const TAGS: &str = "compute.amazonaws.com/tags";
/// The id of the pod's instance. Solopod writes it, for people to read.
pub const INSTANCE_ID: &str = "compute.amazonaws.com/instance-id";

/// The dollars that the pod's instance and its disk cost in an hour, at list prices. Solopod writes it.
pub const HOURLY_PRICE: &str = "solopod.io/hourly-price";
/// The type, market and zone of the pod's instance. Solopod writes it, for people to read.
pub const OFFERING: &str = "solopod.io/offering";
/// The DaemonSets beside the pod that have restarted or cannot start. Solopod writes it.
pub const DAEMON_SETS: &str = "solopod.io/daemon-sets";
/// When a failed pod's instance ends. Solopod writes it.
pub const KEPT_UNTIL: &str = "solopod.io/kept-until";

const PREFIX: &str = "compute.amazonaws.com/";
const KNOWN: [&str; 8] =
    [INSTANCE_TYPE, IMAGE_ID, SUBNET_ID, SECURITY_GROUPS, INSTANCE_PROFILE, KEY_PAIR, TAGS, INSTANCE_ID];

/// The ids must fit in one tag.
pub(super) const MAX_GROUPS: usize = 10;
const MAX_NAME: usize = 255;
const MAX_TAGS_TEXT: usize = 32 * 1024;

/// What a pod's annotations ask of its launch.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Overrides {
    pub instance_type: Option<String>,
    pub image: Option<ImageId>,
    pub subnet: Option<SubnetId>,
    pub groups: Vec<SecurityGroupId>,
    pub profile: Option<String>,
    pub key_pair: Option<String>,
}

impl Overrides {
    pub fn of(pod: &Pod) -> Result<Self, Cause> {
        let mut keys = pod.metadata.annotations.iter().flat_map(|all| all.keys());
        if let Some(key) = keys.find(|key| key.starts_with(PREFIX) && !KNOWN.contains(&key.as_str())) {
            let known = KNOWN.map(|key| key.trim_start_matches(PREFIX)).join(", ");
            return Err(invalid(key, format!("there is no such annotation; the known ones are {known}")));
        }
        let listed = get(pod, SECURITY_GROUPS).unwrap_or_default().split(|c: char| c == ',' || c.is_whitespace());
        let groups = listed.filter(|group| !group.is_empty()).map(|group| id(SECURITY_GROUPS, group));
        let mut groups = groups.collect::<Result<Vec<_>, _>>()?;
        groups.sort();
        groups.dedup();
        if groups.len() > MAX_GROUPS {
            return Err(invalid(SECURITY_GROUPS, format!("it names more than {MAX_GROUPS} groups")));
        }
        let name = |key| match get(pod, key) {
            Some(text) if text.len() > MAX_NAME || text.contains(char::is_control) => {
                Err(invalid(key, format!("expected one line of at most {MAX_NAME} characters")))
            }
            text => Ok(text.map(str::to_owned)),
        };
        Ok(Self {
            instance_type: name(INSTANCE_TYPE)?.map(|name| name.to_ascii_lowercase()),
            image: get(pod, IMAGE_ID).map(|text| id(IMAGE_ID, text)).transpose()?,
            subnet: get(pod, SUBNET_ID).map(|text| id(SUBNET_ID, text)).transpose()?,
            groups,
            profile: name(INSTANCE_PROFILE)?,
            key_pair: name(KEY_PAIR)?,
        })
    }
}

/// The class that a namespace names for its pods.
pub fn class_of_namespace(namespace: &Namespace) -> Option<String> {
    let maps = [&namespace.metadata.labels, &namespace.metadata.annotations].into_iter().flatten();
    maps.filter_map(|map| map.get(CLASS)).map(|name| name.trim().to_owned()).find(|name| !name.is_empty())
}

/// In bytes.
pub(crate) fn image_size(pod: &Pod) -> Result<u64, Cause> {
    let size = get(pod, IMAGE_SIZE).map(str::parse::<ParsedQuantity>).transpose();
    Ok(size.map_err(|error| invalid(IMAGE_SIZE, error))?.unwrap_or_default().units())
}

/// The tags that a pod's annotation asks for.
pub(super) fn custom_tags(pod: &Pod) -> Result<Tags, Cause> {
    let Some(text) = get(pod, TAGS) else { return Ok(Tags::new()) };
    if text.len() > MAX_TAGS_TEXT {
        return Err(invalid(TAGS, "it is longer than 32 KB"));
    }
    let not_an_object = |error| invalid(TAGS, format!(r#"expected a JSON object such as {{"team": "web"}}: {error}"#));
    let asked: Tags = serde_json::from_str(text).map_err(not_an_object)?;
    asked.iter().try_for_each(|(key, value)| tags::check_custom(key, value)).map_err(|why| invalid(TAGS, why))?;
    Ok(asked)
}

/// An annotation's value without the space around it. An empty one counts as absent.
pub(crate) fn get<'a>(pod: &'a Pod, key: &str) -> Option<&'a str> {
    Some(pod.metadata.annotations.as_ref()?.get(key)?.trim()).filter(|value| !value.is_empty())
}

pub(super) fn invalid(key: &str, why: impl std::fmt::Display) -> Cause {
    Cause::new("InvalidAnnotation", format!("annotation {key}: {why}"))
}

fn id<T: FromStr<Err = IdError>>(key: &str, text: &str) -> Result<T, Cause> {
    text.parse().map_err(|error| invalid(key, error))
}
