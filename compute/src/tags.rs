//! The tags that say whose a resource is, and what it was made with.

use provider_core::cloud::ValidXml;
use provider_core::{PodUid, SecurityGroupId};

use crate::ec2::Tags;
use crate::settings::FleetSettings;

/// The version of this scheme: `1`.
pub const VERSION: &str = "solopod.io/version";
/// The cluster's name.
pub const CLUSTER: &str = "solopod.io/cluster";
/// The installation's name, if it has one.
pub const RELEASE: &str = "solopod.io/release";
/// The virtual node's name.
pub const NODE: &str = "solopod.io/node";
/// The InstanceClass's name.
pub const CLASS: &str = "solopod.io/class";
/// A digest of what an instance was launched with, apart from its type, market and subnet.
pub const SHAPE: &str = "solopod.io/shape";
/// `pod` if the pod may use the instance's profile.
pub const PROFILE: &str = "solopod.io/profile";
/// The security groups that an instance has when no policy matches its pod, with spaces between them.
pub const GROUPS: &str = "solopod.io/groups";
/// The port that an instance's agent listens on.
pub const AGENT_PORT: &str = "solopod.io/agent-port";
/// The pod's UID. This tag and the next two are added some time after the claim.
pub const POD_UID: &str = "solopod.io/pod-uid";
/// The pod's namespace.
pub const POD_NAMESPACE: &str = "solopod.io/pod-namespace";
/// The pod's name.
pub const POD_NAME: &str = "solopod.io/pod-name";
/// On a cache's volume or snapshot: a digest of the cluster's UID, or else of its name.
pub const CACHE_CLUSTER: &str = "solopod.io/cache-cluster";
/// A digest of that, and of the cache's namespace, service account and key.
pub const CACHE_KEY: &str = "solopod.io/cache-key";
/// The instance that a cache's volume is for.
pub const CACHE_INSTANCE: &str = "solopod.io/cache-instance";
/// When the pod whose cache is in a snapshot succeeded.
pub const CACHE_SAVED: &str = "solopod.io/cache-saved";
/// When that snapshot is deleted.
pub const CACHE_EXPIRES: &str = "solopod.io/cache-expires";

pub(crate) const PREFIX: &str = "solopod.io/";
pub(crate) const CURRENT_VERSION: &str = "1";
const RESERVED_PREFIXES: [&str; 7] =
    ["aws:", PREFIX, "kubernetes.io/", "k8s.io/", "eks:", "karpenter.sh/", "vpcresources.k8s.aws/"];

/// How many tags a class and a pod may add between them. EC2 allows 50, and the rest are ours.
pub(crate) const MAX_CUSTOM: usize = 38;

/// What the tags of one of our resources say.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct OwnerTags {
    pub node: String,
    pub class: String,
    /// Empty if what it was launched with is not known.
    pub spec_hash: String,
    pub pod_has_profile: bool,
    pub groups: Vec<SecurityGroupId>,
    pub agent_port: Option<u16>,
    pub pod: Option<PodUid>,
}

impl OwnerTags {
    pub fn read(tags: &Tags) -> Self {
        let get = |key| tags.get(key).map_or("", String::as_str);
        Self {
            node: get(NODE).into(),
            class: get(CLASS).into(),
            spec_hash: get(SHAPE).into(),
            pod_has_profile: get(PROFILE) == "pod",
            groups: get(GROUPS).split(' ').filter_map(|group| group.parse().ok()).collect(),
            agent_port: get(AGENT_PORT).parse().ok(),
            pod: get(POD_UID).parse().ok(),
        }
    }

    /// The tags that a new resource gets.
    pub fn write(&self, settings: &FleetSettings) -> Tags {
        self.corrections(&Tags::new(), settings)
    }

    /// The tags to set, so that `current` says what these do. An empty tag says as much as none.
    pub fn corrections(&self, current: &Tags, settings: &FleetSettings) -> Tags {
        let groups = self.groups.iter().map(SecurityGroupId::as_str).collect::<Vec<_>>().join(" ");
        let port = self.agent_port.map(|port| port.to_string()).unwrap_or_default();
        let owner = [
            (VERSION, CURRENT_VERSION),
            (CLUSTER, &settings.cluster),
            (RELEASE, settings.release.as_deref().unwrap_or_default()),
            (NODE, &self.node),
            (CLASS, &self.class),
            (AGENT_PORT, &port),
        ];
        let launch =
            [(SHAPE, &*self.spec_hash), (PROFILE, if self.pod_has_profile { "pod" } else { "" }), (GROUPS, &groups)];
        let known = owner.into_iter().chain(launch.into_iter().filter(|_| !self.spec_hash.is_empty()));
        let wrong = known.filter(|(key, value)| current.get(*key).map_or("", String::as_str) != *value);
        wrong.map(|(key, value)| (key.into(), value.into())).collect()
    }
}

/// Checks a tag that a class or a pod asks for.
pub(crate) fn check_custom(key: &str, value: &str) -> Result<(), String> {
    let lower_case = key.trim_start().to_ascii_lowercase();
    if !(1..=128).contains(&key.chars().count()) || value.chars().count() > 256 {
        Err("a tag's key must have 1 to 128 characters, and its value at most 256".into())
    } else if let Some(odd) = key.chars().chain(value.chars()).find(|c| c.is_control() || !ValidXml::allows(*c)) {
        Err(format!("the tag {key:?} holds the character {}, which EC2 cannot list", odd.escape_unicode()))
    } else if let Some(prefix) = RESERVED_PREFIXES.iter().find(|prefix| lower_case.starts_with(*prefix)) {
        Err(format!("the tag {key:?} begins with the reserved prefix {prefix}"))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_holds_only_what_a_listing_can_carry() {
        assert_eq!(check_custom("équipe", "web 🦀 \u{fffd}"), Ok(()));
        for odd in ["\u{ffff}", "\u{fffe}", "\0", "\n"] {
            assert!(check_custom("note", odd).is_err() && check_custom(odd, "").is_err(), "{odd:?}");
        }
    }
}
