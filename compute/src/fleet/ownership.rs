//! Which instances and hosts are an installation's. Pure.
//!
//! A resource goes with its node. One whose node nobody serves stays with the release that made it. Its client token
//! says which those are, in which cluster; the tags say so only if it has no such token.

use super::FleetSettings;
use super::client_token::ClientToken;
use super::tags::{self, Marks};
use crate::ec2::Tags;

/// Whose a resource is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Ownership {
    Ours(Marks),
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
        if is_ours { Self::Ours(trusted_marks(tags, client_token, settings)) } else { Self::NotOurs }
    }

    pub fn marks(self) -> Option<Marks> {
        if let Self::Ours(marks) = self { Some(marks) } else { None }
    }
}

/// What the tags say, as far as the client token bears it out. An edit must not grant a profile or a group.
pub(super) fn trusted_marks(tags: &Tags, client_token: &str, settings: &FleetSettings) -> Marks {
    let mut marks = Marks::read(tags);
    let Some(token) = ClientToken::parse(client_token) else { return marks };
    if !token.confirms(&marks) {
        (marks.shape, marks.pod_has_profile, marks.groups) = Default::default();
    }
    if let Some(node) = settings.nodes.iter().find(|node| token.is_of_node(&node.name)) {
        marks.node.clone_from(&node.name);
    }
    Marks { agent_port: Some(token.agent_port), ..marks }
}

#[cfg(test)]
mod tests {
    use provider_core::VirtualNode;

    use super::*;

    /// A token of version 1, for the marks below in the cluster whose UID is `uid-1`.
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
        Ownership::of(&version_1(), token, settings).marks().is_some()
    }

    #[test]
    fn version_1_is_read_and_written() {
        let (settings, mut tags) = (installation("prod", "a", "blue"), version_1());
        let marks = Ownership::of(&tags, "", &settings).marks().unwrap();
        assert_eq!(marks.pod.as_ref().unwrap().as_str(), "u-1");
        tags.remove(tags::POD_UID);
        assert_eq!(marks.write(&settings), tags);

        let marks = Marks { agent_port: Some(9440), ..marks };
        assert_eq!((ClientToken::new(&settings, &marks, 7).to_string().as_str(), TOKEN.len()), (TOKEN, 64));
        assert_eq!(Ownership::of(&version_1(), TOKEN, &settings), Ownership::Ours(marks));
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
        let original = Ownership::of(&version_1(), TOKEN, &settings).marks().unwrap();
        for key in version_1().into_keys().chain([tags::AGENT_PORT.to_owned()]) {
            for value in [Some("sg-9"), Some("2"), None] {
                let mut tags = version_1();
                tags.remove(&key);
                tags.extend(value.map(|value| (key.clone(), value.to_owned())));
                let marks = Ownership::of(&tags, TOKEN, &settings).marks().unwrap();
                assert_eq!((marks.node.as_str(), marks.agent_port), ("a", Some(9440)));
                let grants = |marks: &Marks| (marks.shape.clone(), marks.pod_has_profile, marks.groups.clone());
                assert!([grants(&original), Default::default()].contains(&grants(&marks)), "{key}: {value:?}");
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
