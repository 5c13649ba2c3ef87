//! The store against a plain reading of the specification, which looks at the objects themselves for each connection.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use ipnet::IpNet;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, from_value, json};
use tokio::sync::watch;

use super::store::{Store, namespace_entry, peer_entry, policy_entry};
use super::{Allow, PodPolicy};
use crate::Change;
use crate::services::Protocol;

const NAMESPACES: [&str; 2] = ["a", "b"];
const PODS: u8 = 5;

#[derive(Clone, Debug)]
enum Edit {
    Policy(&'static str, u8, Option<Value>),
    /// Its labels, and the rest.
    Pod(u8, Value, Option<Value>),
    Namespace(&'static str, Value),
    Publish,
}

fn one_of(values: Value) -> impl Strategy<Value = Value> {
    select(values.as_array().unwrap().clone())
}

fn labels() -> impl Strategy<Value = Value> {
    one_of(json!([{}, {"k": "x"}, {"k": "y"}, {"k": "x", "j": "y"}]))
}

fn selector() -> impl Strategy<Value = Value> {
    let by = |operator, values| json!({"matchExpressions": [{"key": "k", "operator": operator, "values": values}]});
    let (none, x) = (Value::Null, json!(["x"]));
    let expressions =
        [by("In", json!(["x", "y"])), by("NotIn", x), by("Exists", none.clone()), by("DoesNotExist", none)];
    prop_oneof![labels().prop_map(|labels| json!({"matchLabels": labels})), select(expressions.to_vec())]
}

fn peer() -> impl Strategy<Value = Value> {
    let blocks = json!([
        {"cidr": "10.0.0.0/30"},
        {"cidr": "10.0.0.0/8", "except": ["10.0.0.2/31", "10.0.0.0/32", "10.0.0.3/32"]},
        {"cidr": "0.0.0.0/0", "except": ["0.0.0.0/5", "10.0.0.4/30", "224.0.0.0/3"]},
        {"cidr": "::/0"},
    ]);
    prop_oneof![
        one_of(blocks).prop_map(|block| json!({"ipBlock": block})),
        selector().prop_map(|pods| json!({"podSelector": pods})),
        selector().prop_map(|namespaces| json!({"namespaceSelector": namespaces})),
        (selector(), selector())
            .prop_map(|(pods, namespaces)| json!({"podSelector": pods, "namespaceSelector": namespaces})),
    ]
}

fn rules(peers: &'static str) -> impl Strategy<Value = Vec<Value>> {
    let ports = json!([
        {"port": 80}, {"port": 81, "endPort": 82, "protocol": "SCTP"}, {"protocol": "UDP"},
        {"port": "web"}, {"port": "web", "protocol": "UDP"}, {"port": "other"},
    ]);
    vec(
        (vec(peer(), 0..3), vec(one_of(ports), 0..3)).prop_map(move |(who, ports)| json!({peers: who, "ports": ports})),
        0..3,
    )
}

fn edit() -> impl Strategy<Value = Edit> {
    let types = one_of(json!([null, ["Ingress"], ["Egress"], ["Ingress", "Egress"]]));
    let policy = (selector(), types, rules("from"), rules("to")).prop_map(
        |(pods, types, ingress, egress)| json!({"podSelector": pods, "policyTypes": types, "ingress": ingress, "egress": egress}),
    );
    let port = one_of(json!([
        {"name": "web", "containerPort": 80}, {"name": "web", "containerPort": 83},
        {"name": "web", "containerPort": 81, "protocol": "UDP"}, {"containerPort": 82},
    ]));
    let pod = (port, prop::bool::weighted(0.1), prop::bool::weighted(0.1)).prop_map(|(port, host_network, is_over)| {
        let spec = json!({"hostNetwork": host_network, "containers": [{"name": "c", "ports": [port]}]});
        json!({"spec": spec, "status": {"phase": if is_over { "Failed" } else { "Running" }}})
    });
    let namespace = || select(NAMESPACES.to_vec());
    prop_oneof![
        3 => (namespace(), 0..2_u8, prop::option::weighted(0.8, policy)).prop_map(|(a, b, c)| Edit::Policy(a, b, c)),
        5 => (0..PODS, labels(), prop::option::weighted(0.9, pod)).prop_map(|(a, b, c)| Edit::Pod(a, b, c)),
        1 => (namespace(), labels()).prop_map(|(a, b)| Edit::Namespace(a, b)),
        3 => Just(Edit::Publish),
    ]
}

#[derive(Default)]
struct Model {
    policies: BTreeMap<(&'static str, u8), Value>,
    pods: BTreeMap<u8, Value>,
    namespaces: BTreeMap<&'static str, Value>,
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn matches(selector: &Value, labels: &Value) -> bool {
    let holds = |it: &Value| {
        let label = &labels[it["key"].as_str().unwrap()];
        match it["operator"].as_str().unwrap() {
            "In" => list(&it["values"]).contains(label),
            "NotIn" => !list(&it["values"]).contains(label),
            operator => label.is_null() != (operator == "Exists"),
        }
    };
    selector["matchLabels"].as_object().into_iter().flatten().all(|(key, value)| labels[key] == *value)
        && list(&selector["matchExpressions"]).iter().all(holds)
}

impl Model {
    fn allows(&self, subject: &Value, kind: &str, other: Ipv4Addr, protocol: &str, port: u64) -> bool {
        let home = subject["metadata"]["namespace"].as_str().unwrap();
        let is_at_other = |pod: &&Value| {
            pod["status"]["podIP"] == other.to_string()
                && pod["status"]["phase"] == "Running"
                && pod["spec"]["hostNetwork"] == false
        };
        let other_pod = self.pods.values().find(is_at_other);
        let (rules, peers, destination) =
            if kind == "Ingress" { ("ingress", "from", Some(subject)) } else { ("egress", "to", other_pod) };
        let is_peer = |peer: &Value| {
            let contains =
                |cidr: &Value| cidr.as_str().unwrap().parse::<IpNet>().unwrap().contains(&std::net::IpAddr::V4(other));
            if !peer["ipBlock"].is_null() {
                return contains(&peer["ipBlock"]["cidr"]) && !list(&peer["ipBlock"]["except"]).iter().any(contains);
            }
            other_pod.is_some_and(|pod| {
                let (namespace, by) = (pod["metadata"]["namespace"].as_str().unwrap(), &peer["namespaceSelector"]);
                let labels = self.namespaces.get(namespace);
                matches(&peer["podSelector"], &pod["metadata"]["labels"])
                    && if by.is_null() { namespace == home } else { labels.is_some_and(|labels| matches(by, labels)) }
            })
        };
        let has_protocol = |it: &Value| it["protocol"].as_str().unwrap_or("TCP") == protocol;
        let is_port = |it: &Value| {
            let declared = destination.map(|pod| &pod["spec"]["containers"][0]["ports"][0]);
            has_protocol(it)
                && match it["port"].as_u64() {
                    Some(first) => (first..=it["endPort"].as_u64().unwrap_or(first)).contains(&port),
                    None if it["port"].is_null() => true,
                    None => declared.is_some_and(|own| {
                        own["name"] == it["port"] && own["containerPort"] == port && has_protocol(own)
                    }),
                }
        };
        let any_or_none =
            |items: &Value, test: &dyn Fn(&Value) -> bool| list(items).is_empty() || list(items).iter().any(test);
        let applies = |spec: &&Value| {
            let by_default = spec["policyTypes"].is_null() && (kind == "Ingress" || !list(&spec["egress"]).is_empty());
            (by_default || list(&spec["policyTypes"]).contains(&json!(kind)))
                && subject["spec"]["hostNetwork"] == false
                && matches(&spec["podSelector"], &subject["metadata"]["labels"])
        };
        let in_namespace = self.policies.iter().filter(|((namespace, _), _)| *namespace == home).map(|(_, spec)| spec);
        let selecting: Vec<_> = in_namespace.filter(applies).collect();
        let mut rules = selecting.iter().flat_map(|spec| list(&spec[rules]));
        selecting.is_empty()
            || rules.any(|rule| any_or_none(&rule[peers], &is_peer) && any_or_none(&rule["ports"], &is_port))
    }
}

fn is_allowed(list: &Option<Vec<Allow>>, other: Ipv4Addr, protocol: &str, port: u16) -> bool {
    let protocol = Protocol::parse(Some(protocol));
    let allows = |allow: &Allow| {
        let mut ports = allow.ports.iter().filter(|it| Some(it.protocol) == protocol);
        allow.peers.iter().any(|range| range.contains(&other.to_bits()))
            && (allow.ports.is_empty() || ports.any(|it| (it.first..=it.last).contains(&port)))
    };
    list.as_ref().is_none_or(|list| list.iter().any(allows))
}

fn listed() -> Store {
    let mut store = Store::default();
    store.apply_policy(Change::Listed(Vec::new()));
    store.apply_peer(Change::Listed(Vec::new()));
    store.apply_namespace(Change::Listed(Vec::new()));
    store
}

fn pod(number: u8, namespace: &str, labels: Value, mut rest: Value) -> Value {
    rest["metadata"] = json!({"namespace": namespace, "name": number.to_string(), "labels": labels});
    rest["status"]["podIP"] = json!(Ipv4Addr::new(10, 0, 0, number));
    rest
}

fn policy(namespace: &str, name: u8, spec: &Value) -> ((String, String), super::rule::Policy) {
    policy_entry(
        from_value(json!({"metadata": {"namespace": namespace, "name": name.to_string()}, "spec": spec})).unwrap(),
    )
}

type Published = watch::Sender<Option<Arc<PodPolicy>>>;

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(15), failure_persistence: None, ..Config::default() })]

    #[test]
    fn after_any_edits_each_pod_is_allowed_what_the_specification_says(edits in vec(edit(), 5..30)) {
        let (mut store, mut model, mut subjects) = (listed(), Model::default(), BTreeMap::new());
        for edit in edits.into_iter().chain([Edit::Publish]) {
            match edit {
                Edit::Policy(namespace, name, Some(spec)) => {
                    store.apply_policy(Change::Applied(policy(namespace, name, &spec)));
                    model.policies.insert((namespace, name), spec);
                }
                Edit::Policy(namespace, name, None) => {
                    store.apply_policy(Change::Deleted(policy(namespace, name, &json!({}))));
                    model.policies.remove(&(namespace, name));
                }
                Edit::Pod(number, labels, rest) => {
                    let object = pod(number, NAMESPACES[usize::from(number % 2)], labels, rest.clone().unwrap_or_default());
                    let (typed, old) = (from_value(object.clone()).unwrap(), model.pods.remove(&number));
                    // Another spec is another pod.
                    if old.is_some_and(|old| old["spec"] != object["spec"]) {
                        let (id, _): (_, Published) = subjects.remove(&number).unwrap();
                        store.remove_subject(&id);
                    }
                    if rest.is_none() {
                        store.apply_peer(Change::Deleted(peer_entry(typed)));
                        continue;
                    }
                    let sender = Published::default();
                    let (id, _) = subjects.entry(number).or_insert_with(|| (store.add_subject(&typed, sender.clone()), sender));
                    store.update_subject(id, &typed);
                    store.apply_peer(Change::Applied(peer_entry(typed)));
                    model.pods.insert(number, object);
                }
                Edit::Namespace(name, labels) => {
                    let object = from_value(json!({"metadata": {"name": name, "labels": labels}})).unwrap();
                    store.apply_namespace(Change::Applied(namespace_entry(object)));
                    model.namespaces.insert(name, labels);
                }
                Edit::Publish => drop(store.publish_outdated()),
            }
        }
        let others = (0..=PODS).map(|last| Ipv4Addr::new(10, 0, 0, last)).chain([Ipv4Addr::new(11, 0, 0, 0), Ipv4Addr::BROADCAST]);
        for (number, (_, sender)) in &subjects {
            let sum = sender.borrow().clone().unwrap();
            for (kind, list) in [("Ingress", &sum.ingress), ("Egress", &sum.egress)] {
                for (other, protocol) in others.clone().flat_map(|other| ["TCP", "UDP", "SCTP"].map(|it| (other, it))) {
                    for port in 80..=83 {
                        let expected = model.allows(&model.pods[number], kind, other, protocol, port.into());
                        prop_assert_eq!(is_allowed(list, other, protocol, port), expected, "pod {} {} {} {} {}", number, kind, other, protocol, port);
                    }
                }
            }
        }
    }
}

#[test]
fn a_change_is_worked_out_only_for_the_pods_that_it_concerns() {
    let mut store = listed();
    let member =
        |number: u8, group: u8| from_value(pod(number, "a", json!({"g": group.to_string()}), json!({}))).unwrap();
    for group in 0..10 {
        let own = json!({"matchLabels": {"g": group.to_string()}});
        let spec = json!({"podSelector": own, "ingress": [{"from": [{"podSelector": own}]}]});
        store.apply_policy(Change::Applied(policy("a", group, &spec)));
    }
    (0..100).for_each(|number| drop(store.add_subject(&member(number, number % 10), Published::default())));
    let mut concerned_by = |number, group| {
        store.apply_peer(Change::Applied(peer_entry(member(number, group))));
        store.publish_outdated()
    };
    assert_eq!(
        [concerned_by(200, 1), concerned_by(200, 1), concerned_by(200, 2), concerned_by(201, 77)],
        [10, 0, 20, 0]
    );
}

#[test]
fn nothing_is_published_before_all_that_it_depends_on_is_listed() {
    let (mut store, sender) = (Store::default(), Published::default());
    store.add_subject(&from_value(pod(1, "a", json!({}), json!({}))).unwrap(), sender.clone());
    let is_published = |store: &mut Store| {
        store.publish_outdated();
        sender.borrow().is_some()
    };
    assert!(!is_published(&mut store) && !store.needs_peers);
    let spec = json!({"podSelector": {}, "ingress": [{"from": [{"podSelector": {}}]}]});
    store.apply_policy(Change::Listed(vec![policy("a", 0, &spec)]));
    assert!(!is_published(&mut store) && store.needs_peers);
    store.apply_peer(Change::Listed(Vec::new()));
    assert!(!is_published(&mut store));
    store.apply_namespace(Change::Listed(Vec::new()));
    assert!(is_published(&mut store));
}
