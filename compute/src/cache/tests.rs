use jiff::Timestamp;
use serde_json::json;

use super::retention::{MAX_PER_NAMESPACE, choose, surplus};
use super::tagging::key_digest;
use crate::class::tests::settings;
use crate::ec2::{Snapshot, SnapshotState};
use crate::settings::FleetSettings;
use crate::tags;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// It expires 1,000 seconds after `saved`, and later ones were taken sooner.
fn snapshot(key: &str, saved: i64) -> Snapshot {
    let tags = [
        (tags::CACHE_KEY, key.to_owned()),
        (tags::CACHE_SAVED, at(saved).to_string()),
        (tags::CACHE_EXPIRES, at(saved + 1000).to_string()),
    ];
    let plain = Snapshot::new(format!("snap-{saved}").parse().unwrap(), 2, at(500 - saved));
    Snapshot { tags: tags.map(|(key, value)| (key.to_owned(), value)).into(), ..plain }
}

fn with_state(state: SnapshotState, snapshot: Snapshot) -> Snapshot {
    Snapshot { state, ..snapshot }
}

#[test]
fn a_pod_gets_what_the_last_to_succeed_left_under_its_first_key_that_has_anything() {
    let pending = with_state(SnapshotState::Pending, snapshot("branch", 4));
    let listed = [snapshot("branch", 2), snapshot("branch", 1), snapshot("main", 3), pending];
    let chosen = |keys: [&str; 2], size_gib, now| {
        choose(&listed, &keys.map(String::from), size_gib, at(now)).map(|(index, it)| (index, it.id.as_str()))
    };
    assert_eq!(chosen(["branch", "main"], 2, 10), Some((0, "snap-2")));
    assert_eq!(chosen(["new", "main"], 3, 10), Some((1, "snap-3")));
    assert_eq!(chosen(["branch", "main"], 2, 1002), Some((1, "snap-3")));
    assert_eq!(chosen(["branch", "main"], 1, 10), None);
}

#[test]
fn snapshots_go_by_age_and_by_count_and_never_for_one_that_may_fail() {
    let ids = |listed: &[Snapshot], now| Vec::from_iter(surplus(listed, at(now)).iter().map(|it| it.id.to_string()));
    let mut listed = Vec::from_iter((1..=3).map(|saved| snapshot("main", saved)));
    listed.push(with_state(SnapshotState::Pending, snapshot("main", 4)));
    listed.push(with_state(SnapshotState::Error, snapshot("main", 5)));
    assert_eq!(ids(&listed, 10), ["snap-5", "snap-1"]);
    assert_eq!(ids(&listed, 1002), ["snap-5", "snap-2", "snap-1"]);

    let mut many = Vec::from_iter((1..=MAX_PER_NAMESPACE as i64 + 2).map(|saved| snapshot(&saved.to_string(), saved)));
    many[0].tags.insert(tags::POD_NAMESPACE.into(), "quiet".into());
    assert_eq!(ids(&many, 200), ["snap-2"]);
}

#[test]
fn a_key_belongs_to_its_cluster_namespace_and_service_account() {
    let digest = |uid: &str, namespace: &str, account: &str, key: &str| {
        let pod =
            json!({"metadata": {"namespace": namespace}, "spec": {"containers": [], "serviceAccountName": account}});
        let settings = FleetSettings { cluster_uid: Some(uid.into()), ..settings() };
        key_digest(&settings, &serde_json::from_value(pod).unwrap(), key)
    };
    let all =
        [["u", "a", "b", "c"], ["v", "a", "b", "c"], ["u", "x", "b", "c"], ["u", "a", "x", "c"], ["u", "a", "bc", ""]];
    let distinct = std::collections::BTreeSet::from(
        all.map(|[uid, namespace, account, key]| digest(uid, namespace, account, key)),
    );
    assert_eq!(distinct.len(), all.len());
}
