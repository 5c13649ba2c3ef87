//! Which instances and hosts are an installation's. Pure.
//!
//! A resource goes with its node. One whose node nobody serves stays with the release that made it. Its client token
//! says which those are, in which cluster; the tags say so only if it has no such token.

use crate::client_token::ClientToken;
use crate::ec2::{InstanceFilter, Tags};
use crate::settings::FleetSettings;
use crate::tags::{self, OwnerTags};

/// Whose a resource is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ownership {
    Ours(OwnerTags),
    /// Its tags say that it is ours, but it was made by another cluster of the same name.
    OtherCluster,
    NotOurs,
}

impl Ownership {
    pub fn of(tags: &Tags, client_token: &str, settings: &FleetSettings) -> Self {
        let tag = |key| tags.get(key).map_or("", String::as_str);
        let is_ours = |is_node: &dyn Fn(&str) -> bool, is_release: &dyn Fn(&str) -> bool| {
            settings.nodes.iter().any(|node| is_node(&node.name))
                || (settings.release.as_deref().is_some_and(is_release)
                    && !settings.taken_nodes.iter().any(|node| is_node(node)))
        };
        let is_tagged_ours = tag(tags::VERSION) == tags::CURRENT_VERSION
            && tag(tags::CLUSTER) == settings.cluster
            && is_ours(&|node| node == tag(tags::NODE), &|release| release == tag(tags::RELEASE));
        let token = ClientToken::parse(client_token);
        let is_ours = match token.as_ref().and_then(|token| Some((token, token.is_of_cluster(settings)?))) {
            Some((token, true)) => is_ours(&|node| token.is_of_node(node), &|release| token.is_of_release(release)),
            Some((_, false)) if is_tagged_ours => return Self::OtherCluster,
            Some((_, false)) => false,
            None => is_tagged_ours,
        };
        if is_ours { Self::Ours(trusted_tags(tags, client_token, settings)) } else { Self::NotOurs }
    }

    pub fn ours(self) -> Option<OwnerTags> {
        if let Self::Ours(owner) = self { Some(owner) } else { None }
    }
}

/// Finds the instances of all installations that are tagged with the cluster's name and, `by_token`, those that the
/// cluster launched, whatever their tags say now.
pub fn cluster_filters(settings: &FleetSettings, by_token: bool) -> Vec<InstanceFilter> {
    let tagged = InstanceFilter::Tagged { key: tags::CLUSTER.into(), value: settings.cluster.clone() };
    let launched = ClientToken::prefix(settings).filter(|_| by_token).map(InstanceFilter::ClientTokenPrefix);
    [tagged].into_iter().chain(launched).collect()
}

/// What the tags say, as far as the client token bears it out. An edit must not grant a profile or a group.
pub fn trusted_tags(tags: &Tags, client_token: &str, settings: &FleetSettings) -> OwnerTags {
    let mut owner = OwnerTags::read(tags);
    let Some(token) = ClientToken::parse(client_token) else { return owner };
    if !token.confirms(&owner) {
        (owner.spec_hash, owner.pod_has_profile, owner.groups) = Default::default();
    }
    if let Some(node) = settings.nodes.iter().find(|node| token.is_of_node(&node.name)) {
        owner.node.clone_from(&node.name);
    }
    OwnerTags { agent_port: Some(token.agent_port), ..owner }
}

#[cfg(test)]
mod tests {
    use provider_core::VirtualNode;

    use super::*;

    /// A token of version 1, for the tags below in the cluster whose UID is `uid-1`.
    const TOKEN: &str = "sp1-4a49acf8a6bd7277-16477688ca978112bc25fbec24e0-00000000000007";

    fn version_1() -> Tags {
        serde_json::from_str(
            r#"{"solopod.io/version": "1", "solopod.io/cluster": "prod", "solopod.io/release": "blue",
                "solopod.io/node": "a", "solopod.io/class": "web", "solopod.io/shape": "0123",
                "solopod.io/profile": "pod", "solopod.io/groups": "sg-1 sg-2", "solopod.io/pod-uid": "u-1"}"#,
        )
        .unwrap()
    }

    fn installation(cluster: &str, node: &str, release: &str) -> FleetSettings {
        let (release, cluster_uid) = (Some(release.into()), Some("uid-1".into()));
        FleetSettings { release, cluster_uid, ..FleetSettings::new(cluster, vec![VirtualNode::new(node)]) }
    }

    fn is_ours(token: &str, settings: &FleetSettings) -> bool {
        Ownership::of(&version_1(), token, settings).ours().is_some()
    }

    #[test]
    fn version_1_is_read_and_written() {
        let (settings, mut tags) = (installation("prod", "a", "blue"), version_1());
        let owner = Ownership::of(&tags, "", &settings).ours().unwrap();
        assert_eq!(owner.pod.as_ref().unwrap().as_str(), "u-1");
        tags.remove(tags::POD_UID);
        assert_eq!(owner.write(&settings), tags);

        let owner = OwnerTags { agent_port: Some(9440), ..owner };
        assert_eq!((ClientToken::generate(&settings, &owner, 7).as_str(), TOKEN.len()), (TOKEN, 64));
        assert_eq!(Ownership::of(&version_1(), TOKEN, &settings), Ownership::Ours(owner));
    }

    #[test]
    fn a_resource_goes_with_its_node_or_else_with_its_release() {
        for token in ["", TOKEN] {
            assert!(is_ours(token, &installation("prod", "a", "green")));
            assert!(is_ours(token, &installation("prod", "renamed", "blue")));
            assert!(!is_ours(token, &installation("prod", "b", "green")));
            assert!(!is_ours(
                token,
                &FleetSettings { taken_nodes: vec!["a".into()], ..installation("prod", "b", "blue") }
            ));
        }
    }

    #[test]
    fn a_cluster_is_known_by_its_uid_where_the_token_has_it_and_else_by_its_name() {
        let renamed = installation("staging", "a", "blue");
        assert_eq!((is_ours(TOKEN, &renamed), is_ours("", &renamed)), (true, false));
        let namesake = FleetSettings { cluster_uid: Some("uid-2".into()), ..installation("prod", "a", "blue") };
        assert_eq!(Ownership::of(&version_1(), TOKEN, &namesake), Ownership::OtherCluster);
        assert!(is_ours(TOKEN, &FleetSettings { cluster_uid: None, ..namesake }));
    }

    #[test]
    fn no_edit_of_a_tag_changes_the_owner_or_grants_anything() {
        let settings = installation("prod", "a", "blue");
        let original = Ownership::of(&version_1(), TOKEN, &settings).ours().unwrap();
        for key in version_1().into_keys().chain([tags::AGENT_PORT.to_owned()]) {
            for value in [Some("sg-9"), Some("2"), None] {
                let mut tags = version_1();
                tags.remove(&key);
                tags.extend(value.map(|value| (key.clone(), value.to_owned())));
                let owner = Ownership::of(&tags, TOKEN, &settings).ours().unwrap();
                assert_eq!((owner.node.as_str(), owner.agent_port), ("a", Some(9440)));
                let grants = |owner: &OwnerTags| (owner.spec_hash.clone(), owner.pod_has_profile, owner.groups.clone());
                assert!([grants(&original), Default::default()].contains(&grants(&owner)), "{key}: {value:?}");
            }
        }
    }

    #[test]
    fn without_a_token_a_later_version_is_left_alone() {
        let mut later = version_1();
        later.insert(tags::VERSION.into(), "2".into());
        assert_eq!(Ownership::of(&later, "", &installation("prod", "a", "blue")), Ownership::NotOurs);
    }
}
