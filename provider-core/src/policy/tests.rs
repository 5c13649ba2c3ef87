use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::rule::{Labels, MAX_GROUPS};
use super::store::{PolicyStore, Undecided, account_labels};
use super::*;
use crate::watch::Change;
use crate::{BoxError, GroupSource};

fn policy(name: &str, annotations: Value, spec: Value) -> DynamicObject {
    let metadata = json!({ "name": name, "namespace": "shop", "uid": name, "annotations": annotations });
    serde_json::from_value(json!({ "metadata": metadata, "spec": spec })).unwrap()
}

fn giving(name: &str, ids: &[&str], mut spec: Value) -> DynamicObject {
    spec["securityGroups"] = json!({ "groupIds": ids });
    policy(name, json!({}), spec)
}

fn choosing(annotations: Value) -> DynamicObject {
    policy("chooser", annotations, json!({ "podSelector": {} }))
}

fn pod(namespace: &str, labels: Value) -> Pod {
    let metadata = json!({ "namespace": namespace, "labels": labels });
    serde_json::from_value(json!({ "metadata": metadata, "spec": { "serviceAccountName": "till" } })).unwrap()
}

fn account(labels: Value) -> ((String, String), Labels) {
    let account = json!({ "metadata": { "namespace": "shop", "name": "till", "labels": labels } });
    account_labels(serde_json::from_value::<ServiceAccount>(account).unwrap())
}

fn store_of(policies: &[DynamicObject]) -> PolicyStore {
    let mut store = PolicyStore::new(PolicySettings::default());
    assert!(store.replace_policies(policies));
    store
}

fn group(id: &str, name: &str, tags: Value) -> SecurityGroup {
    SecurityGroup::new(id.parse().unwrap(), name, serde_json::from_value(tags).unwrap())
}

/// The groups of a pod in `shop`, or why there are none.
fn answer(store: &PolicyStore, labels: Value) -> String {
    store.groups_for(&pod("shop", labels)).map_or_else(|error| error.to_string(), |groups| format!("{groups:?}"))
}

fn reasons(store: &PolicyStore) -> Vec<&'static str> {
    store.problems().map(|(_, problem)| problem.reason()).collect()
}

#[test]
fn a_pod_gets_the_union_of_its_own_namespaces_policies() {
    let store = store_of(&[
        giving("all", &["sg-2", "sg-1"], json!({ "podSelector": {} })),
        giving("web", &["sg-3", "sg-2"], json!({ "podSelector": { "matchLabels": { "app": "web" } } })),
    ]);
    assert_eq!(answer(&store, json!({ "app": "web" })), "[sg-1, sg-2, sg-3]");
    assert_eq!(answer(&store, json!({ "app": "db" })), "[sg-1, sg-2]");
    for other in ["sho", "shop2"] {
        assert_eq!(store.groups_for(&pod(other, json!({ "app": "web" }))), Ok(vec![]));
    }
}

#[test]
fn each_operator_means_what_it_does_in_kubernetes() {
    for (operator, values, expected) in [
        ("In", json!(["a"]), [true, false, false]),
        ("NotIn", json!(["a"]), [false, true, true]),
        ("Exists", json!(null), [true, true, false]),
        ("DoesNotExist", json!([]), [false, false, true]),
    ] {
        let selector = json!({ "matchExpressions": [{ "key": "k", "operator": operator, "values": values }] });
        let store = store_of(&[giving("p", &["sg-1"], json!({ "podSelector": selector }))]);
        let found = [json!({ "k": "a" }), json!({ "k": "b" }), json!({})].map(|it| answer(&store, it) == "[sg-1]");
        assert_eq!(found, expected, "{operator}");
    }
}

#[test]
fn both_selectors_must_match_and_an_unseen_account_is_waited_for() {
    let web = json!({ "app": "web" });
    let spec = json!({ "podSelector": { "matchLabels": web }, "serviceAccountSelector": { "matchLabels": { "pays": "yes" } } });
    let mut store = store_of(&[giving("p", &["sg-1"], spec)]);
    assert_eq!(store.selects(&pod("shop", web.clone())), Err(Undecided::NoAccount("till".into())));
    assert_eq!(answer(&store, json!({})), "[]");
    assert!(store.apply_accounts(Change::Applied(account(json!({})))));
    assert_eq!(answer(&store, web.clone()), "[]");
    assert!(store.apply_accounts(Change::Applied(account(json!({ "pays": "yes" })))));
    assert!(!store.apply_accounts(Change::Applied(account(json!({ "pays": "yes" })))));
    assert_eq!((answer(&store, web), answer(&store, json!({}))), ("[sg-1]".into(), "[]".into()));
}

#[test]
fn policies_with_no_selector_or_no_groups_are_reported_and_ignored() {
    let store = store_of(&[
        giving("no-selector", &["sg-1"], json!({})),
        policy("no-groups", json!({}), json!({ "podSelector": {} })),
        policy("no-spec", json!({}), json!(null)),
        policy("unreadable", json!({}), json!({ "podSelector": 7 })),
    ]);
    assert_eq!(answer(&store, json!({})), "[]");
    assert_eq!(reasons(&store), ["InvalidSecurityGroupPolicy"; 4]);
}

#[test]
fn a_broken_policy_holds_back_its_own_pods_and_no_others() {
    let web = json!({ "podSelector": { "matchLabels": { "app": "web" } } });
    let misspelt = json!({ "matchExpressions": [{ "key": "app", "operator": "in", "values": ["web"] }] });
    let many: Vec<_> = (0..=MAX_GROUPS).map(|n| format!("sg-{n}")).collect();
    let annotated = |key: &str, value: &str| policy("bad", json!({ key: value }), web.clone());
    for (bad, part) in [
        (giving("bad", &["web"], web.clone()), "not a security group id"),
        (giving("bad", &["sg-1"], json!({ "podSelector": misspelt })), "needs In or NotIn"),
        (giving("bad", &many.iter().map(String::as_str).collect::<Vec<_>>(), web.clone()), "gives 17 groups"),
        (annotated(NAMES_ANNOTATION, "a,,b"), "with commas"),
        (annotated(NAMES_ANNOTATION, &"a".repeat(9000)), "longer than"),
        (annotated(TAGS_ANNOTATION, "{}"), "JSON object"),
        (annotated(TAGS_ANNOTATION, "tier=web"), "JSON object"),
        (annotated("solopod.io/security-group-name", "web"), "is unknown"),
    ] {
        let store = store_of(&[bad, giving("good", &["sg-9"], json!({ "podSelector": {} }))]);
        let held = answer(&store, json!({ "app": "web" }));
        assert!(held.starts_with("SecurityGroupPolicy bad selects") && held.contains(part), "{held}");
        assert_eq!(answer(&store, json!({ "role": "db" })), "[sg-9]");
        assert_eq!(reasons(&store), ["InvalidSecurityGroupPolicy"]);
    }
}

#[test]
fn nothing_is_answered_from_a_list_that_did_not_finish() {
    let mut store = PolicyStore::new(PolicySettings::default());
    let policy = giving("p", &["sg-1"], json!({ "podSelector": {} }));
    assert!(!store.apply_policies(Change::Applied(policy.clone())));
    assert_eq!(store.groups_for(&pod("shop", json!({}))), Err(Undecided::NotListed));
    assert!(store.apply_policies(Change::Listed(vec![policy])));
    assert!(!store.apply_policies(Change::Failed("the list broke off".into())));
    assert_eq!(answer(&store, json!({})), "[sg-1]");
    assert!(store.apply_policies(Change::Listed(vec![])));
    assert_eq!(answer(&store, json!({})), "[]");
}

#[test]
fn the_allow_list_binds_ids_and_names_alike() {
    let rules = json!([{ "namespaces": ["sh*"], "groups": ["sg-1"] }, { "namespaces": ["admin"], "groups": ["*"] }]);
    let mut store = PolicyStore::new(serde_json::from_value(json!({ "allowedGroups": rules })).unwrap());
    store.replace_policies(&[giving("p", &["sg-1"], json!({ "podSelector": {} }))]);
    assert_eq!(answer(&store, json!({})), "[sg-1]");
    for refused in
        [giving("p", &["sg-1", "sg-2"], json!({ "podSelector": {} })), choosing(json!({ NAMES_ANNOTATION: "db" }))]
    {
        store.replace_policies(&[refused]);
        store.groups_listed(store.lookup_request().unwrap_or(0), Ok(vec![group("sg-2", "db", json!({}))]));
        assert!(answer(&store, json!({})).ends_with("does not let this namespace use sg-2"));
        assert_eq!(reasons(&store), ["SecurityGroupNotAllowed"]);
    }
}

#[test]
fn names_and_tags_follow_the_listing_and_outlast_a_failed_one() {
    let mut store =
        store_of(&[choosing(json!({ NAMES_ANNOTATION: " Web ", TAGS_ANNOTATION: r#"{"a":"1","b":"2"}"# }))]);
    let request = store.lookup_request().unwrap();
    let listed = vec![
        group("sg-1", "web", json!({})),
        group("sg-2", "both", json!({ "a": "1", "b": "2", "c": "3" })),
        group("sg-3", "one", json!({ "a": "1" })),
    ];
    assert!(!store.groups_listed(request - 1, Ok(vec![])), "a listing older than the policy proves no absence");
    assert!(store.groups_listed(request, Err("down".into())));
    assert_eq!(reasons(&store), ["SecurityGroupLookupFailed"]);
    assert!(store.groups_listed(request, Ok(listed.clone())));
    assert!(!store.groups_listed(request, Err("down".into())));
    assert_eq!(answer(&store, json!({})), "[sg-1, sg-2]");
    assert!(store.groups_listed(request, Ok(listed[..1].to_vec())));
    assert_eq!(reasons(&store), ["SecurityGroupNotFound"]);
}

#[test]
fn a_broken_policy_still_grants_what_it_names_clearly_and_may_give() {
    let granted =
        |store: &PolicyStore| store.still_granted(&pod("shop", json!({}))).map(|groups| format!("{groups:?}"));
    let rules = json!([{ "namespaces": ["shop"], "groups": ["sg-1", "sg-3"] }]);
    let mut store = PolicyStore::new(serde_json::from_value(json!({ "allowedGroups": rules })).unwrap());
    assert_eq!(granted(&store), None);

    store.replace_policies(&[giving("p", &["sg-1", "typo", "sg-2"], json!({ "podSelector": {} }))]);
    assert_eq!(granted(&store).unwrap(), "[sg-1]");

    store.replace_policies(&[choosing(json!({ NAMES_ANNOTATION: "web, typo" }))]);
    store.groups_listed(store.lookup_request().unwrap(), Err("down".into()));
    assert_eq!(granted(&store), None);
    store.groups_listed(store.lookup_request().unwrap(), Ok(vec![group("sg-3", "web", json!({}))]));
    assert_eq!(granted(&store).unwrap(), "[sg-3]");
}

#[test]
fn the_store_has_caught_up_once_it_holds_what_was_listed_or_something_later() {
    let at = |version: &str, id| {
        let mut policy = giving("p", &[id], json!({ "podSelector": {} }));
        policy.metadata.resource_version = Some(version.into());
        vec![policy]
    };
    for (known, listed, has_caught_up) in [
        (vec![], vec![], true),
        (vec![], at("5", "sg-1"), false),
        (at("5", "sg-1"), at("7", "sg-1"), true),
        (at("5", "sg-1"), at("7", "sg-2"), false),
        (at("5", "sg-1"), vec![], false),
        (at("11", "sg-2"), at("7", "sg-1"), true),
        (at("11", "sg-2"), vec![], true),
    ] {
        let found = store_of(&known).has_caught_up("shop", &listed, &Some("10".into()));
        assert_eq!(found, has_caught_up, "{known:?} against {listed:?}");
    }
}

#[derive(Default)]
struct Counting(AtomicUsize);

#[async_trait]
impl GroupLookup for Counting {
    async fn list_groups(&self) -> Result<Vec<SecurityGroup>, BoxError> {
        Ok(vec![group(&format!("sg-{}", self.0.fetch_add(1, Ordering::Relaxed) + 1), "web", json!({}))])
    }
}

#[tokio::test(start_paused = true)]
async fn groups_are_listed_once_a_period_and_only_while_a_policy_needs_them() {
    let (policies, lookup) = (Policies::new(PolicySettings::default()), Counting::default());
    let pass = |seconds| tokio::time::sleep(Duration::from_secs(seconds));
    let groups = async || format!("{:?}", policies.groups_for(&pod("shop", json!({}))).await.unwrap());
    let test = async {
        policies.cache.update(|store| store.replace_policies(&[giving("p", &["sg-9"], json!({ "podSelector": {} }))]));
        pass(600).await;
        policies.cache.update(|store| store.replace_policies(&[choosing(json!({ NAMES_ANNOTATION: "web" }))]));
        assert_eq!([groups().await, groups().await], ["[sg-1]", "[sg-1]"]);
        let changes = policies.changes();
        pass(61).await;
        assert!(changes.has_changed().unwrap());
        assert_eq!(groups().await, "[sg-2]");
        policies.cache.update(|store| store.replace_policies(&[]));
        pass(600).await;
        assert_eq!(lookup.0.load(Ordering::Relaxed), 2);
    };
    tokio::select! {
        () = watches::poll_groups(&policies.cache, Some(&lookup)) => unreachable!(),
        () = test => {}
    }
}

#[test]
fn a_deleted_account_grants_nothing() {
    let by_account = json!({ "serviceAccountSelector": { "matchLabels": { "pays": "yes" } } });
    let mut store =
        store_of(&[giving("a", &["sg-1"], by_account), giving("b", &["sg-2"], json!({ "podSelector": {} }))]);
    assert_eq!(store.still_granted(&pod("shop", json!({}))), None);
    store.apply_accounts(Change::Listed(vec![]));
    assert_eq!(format!("{:?}", store.still_granted(&pod("shop", json!({})))), "Some([sg-2])");
}
