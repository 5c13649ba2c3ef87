//! The tags that say whose an interface is. They are all that a restart has, besides pods' annotations.

use provider_core::{EniId, InstanceId, PodUid};

use crate::ec2::{Interface, Tags};
use crate::{CLUSTER_TAG, VERSION_TAG, VlanId};

const RELEASE: &str = "solopod.io/release";
const ROLE: &str = "solopod.io/interface";
const POD_UID: &str = "solopod.io/pod-uid";
// AWS's own controller sets these three too, which shows what VLANs its branches hold.
/// On a trunk or a branch: its node's instance.
pub const INSTANCE: &str = "node.k8s.amazonaws.com/instance_id";
const TRUNK: &str = "vpcresources.k8s.aws/trunk-eni-id";
const VLAN: &str = "vpcresources.k8s.aws/vlan-id";

/// The installation whose interfaces are meant. On the cluster's nodes it also takes over the branches that it made
/// under another name. It changes and deletes no others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub(super) cluster: String,
    release: String,
}

impl Owner {
    /// `cluster` is unique in the account and region, and `release` in the cluster.
    pub fn new(cluster: impl Into<String>, release: impl Into<String>) -> Self {
        Self { cluster: cluster.into(), release: release.into() }
    }

    fn owner_tags(&self, is_trunk: bool) -> [(&str, &str); 4] {
        [(VERSION_TAG, "1"), (CLUSTER_TAG, &self.cluster), (RELEASE, &self.release), (ROLE, role(is_trunk))]
    }

    pub(super) fn owns(&self, interface: &Interface) -> bool {
        let has = |(key, value): &(&str, &str)| interface.tags.get(*key).is_some_and(|own| own == value);
        self.owner_tags(interface.is_trunk).iter().all(has)
    }

    pub(super) fn trunk_tags(&self, instance: Option<&InstanceId>) -> Tags {
        collect(self.owner_tags(true).into_iter().chain(instance.map(|id| (INSTANCE, id.as_str()))))
    }

    pub(super) fn branch_tags(&self, instance: &InstanceId, trunk_vlan: &TrunkVlan, pod: &PodUid) -> Tags {
        let vlan = trunk_vlan.vlan.to_string();
        let own =
            [(INSTANCE, instance.as_str()), (TRUNK, trunk_vlan.trunk.as_str()), (VLAN, &vlan), (POD_UID, pod.as_str())];
        collect(self.owner_tags(false).into_iter().chain(own))
    }
}

fn role(is_trunk: bool) -> &'static str {
    if is_trunk { "trunk" } else { "branch" }
}

/// Whether some installation of this version made the interface.
pub(super) fn is_made_by_solopod(interface: &Interface) -> bool {
    let has = |key, value| interface.tags.get(key).is_some_and(|it| it == value);
    has(VERSION_TAG, "1") && has(ROLE, role(interface.is_trunk))
}

/// The pod for which a branch was made.
pub(super) fn pod_of(interface: &Interface) -> Option<PodUid> {
    interface.tags.get(POD_UID)?.parse().ok()
}

fn collect<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Tags {
    pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

/// A branch's trunk, and its VLAN there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct TrunkVlan {
    pub(super) trunk: EniId,
    pub(super) vlan: VlanId,
}

impl TrunkVlan {
    pub(super) fn of(interface: &Interface) -> Option<Self> {
        let vlan = interface.tags.get(VLAN)?.parse::<u16>().ok()?.try_into().ok()?;
        Some(Self { trunk: interface.tags.get(TRUNK)?.parse().ok()?, vlan })
    }
}

pub(super) fn instance_of(interface: &Interface) -> Option<InstanceId> {
    interface.tags.get(INSTANCE)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version_1() -> Interface {
        let tags = r#"{"solopod.io/version": "1", "solopod.io/cluster": "prod", "solopod.io/release": "blue",
            "solopod.io/interface": "branch", "solopod.io/pod-uid": "u-1", "node.k8s.amazonaws.com/instance_id": "i-1",
            "vpcresources.k8s.aws/trunk-eni-id": "eni-t", "vpcresources.k8s.aws/vlan-id": "7"}"#;
        let interface = Interface::new("eni-1".parse().unwrap(), "subnet-1".parse().unwrap());
        Interface { tags: serde_json::from_str(tags).unwrap(), ..interface }
    }

    #[test]
    fn version_1_is_read_and_written() {
        let (owner, branch) = (Owner::new("prod", "blue"), version_1());
        let (instance, trunk_vlan, pod) = (instance_of(&branch), TrunkVlan::of(&branch), pod_of(&branch));
        assert_eq!(owner.branch_tags(&instance.unwrap(), &trunk_vlan.unwrap(), &pod.unwrap()), branch.tags);
    }

    #[test]
    fn another_cluster_release_role_or_version_is_foreign() {
        for key in [CLUSTER_TAG, RELEASE, ROLE, VERSION_TAG] {
            let mut branch = version_1();
            branch.tags.insert(key.to_owned(), "2".to_owned());
            assert!(!Owner::new("prod", "blue").owns(&branch), "{key}");
        }
    }
}
