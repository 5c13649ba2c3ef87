//! The client token of a launch or an allocation. EC2 keeps it with the resource and nobody can edit it, so it holds
//! what an edit of the tags must not change.
//!
//! Version 1 is `sp1-CLUSTER-RELEASENODEMARKSPORT-SERIAL`, all in hexadecimal: 16 digits of a digest of the cluster's
//! UID, 8 each for the release, the node and the other owner tags, the agent's port in 4, and 14 that make it unique.

use aws_lc_rs::digest::{SHA256, digest};

use crate::settings::FleetSettings;
use crate::tags::OwnerTags;

const VERSION: &str = "sp1";
const NO_CLUSTER: &str = "0000000000000000";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientToken {
    cluster: String,
    release: String,
    node: String,
    launch: String,
    pub agent_port: u16,
}

fn short_digest(text: &str, digits: usize) -> String {
    hex::encode(&digest(&SHA256, text.as_bytes()).as_ref()[..digits / 2])
}

fn cluster_digest(settings: &FleetSettings) -> Option<String> {
    settings.cluster_uid.as_deref().map(|uid| short_digest(uid, 16))
}

fn launch_digest(OwnerTags { class, spec_hash, pod_has_profile, groups, .. }: &OwnerTags) -> String {
    short_digest(&serde_json::json!([class, spec_hash, pod_has_profile, groups]).to_string(), 8)
}

impl ClientToken {
    /// The text of a new token.
    pub fn generate(settings: &FleetSettings, tags: &OwnerTags, serial: u64) -> String {
        let cluster = cluster_digest(settings).unwrap_or_else(|| NO_CLUSTER.to_owned());
        let release = short_digest(settings.release.as_deref().unwrap_or_default(), 8);
        let (node, launch) = (short_digest(&tags.node, 8), launch_digest(tags));
        let (agent_port, serial) = (tags.agent_port.unwrap_or_default(), serial % (1 << 56));
        format!("{VERSION}-{cluster}-{release}{node}{launch}{agent_port:04x}-{serial:014x}")
    }

    /// `None` for a token of another form, such as those that the first release made.
    pub fn parse(text: &str) -> Option<Self> {
        let [VERSION, cluster, owner, serial] = text.split('-').collect::<Vec<_>>()[..] else { return None };
        u64::from_str_radix(serial, 16).ok()?;
        Some(Self {
            cluster: cluster.to_owned(),
            release: owner.get(..8)?.to_owned(),
            node: owner.get(8..16)?.to_owned(),
            launch: owner.get(16..24)?.to_owned(),
            agent_port: u16::from_str_radix(owner.get(24..)?, 16).ok()?,
        })
    }

    /// How the tokens of this cluster begin, if its UID is known.
    pub fn prefix(settings: &FleetSettings) -> Option<String> {
        cluster_digest(settings).map(|cluster| format!("{VERSION}-{cluster}-"))
    }

    /// `None` unless both the token and the settings know their cluster's UID.
    pub fn is_of_cluster(&self, settings: &FleetSettings) -> Option<bool> {
        Some(self.cluster()? == cluster_digest(settings)?)
    }

    pub fn cluster(&self) -> Option<&str> {
        Some(self.cluster.as_str()).filter(|cluster| *cluster != NO_CLUSTER)
    }

    pub fn is_of_release(&self, release: &str) -> bool {
        self.release == short_digest(release, 8)
    }

    pub fn is_of_node(&self, node: &str) -> bool {
        self.node == short_digest(node, 8)
    }

    /// Whether the resource was made with this class, launch spec, profile and groups.
    pub fn confirms(&self, tags: &OwnerTags) -> bool {
        self.launch == launch_digest(tags)
    }
}
