//! A group's Nodes through passes of the plan, on Node objects that are patched in memory.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::demand::{Demand, PodDemand};
use super::group::{Answer, GroupPlan, Situation, plan};
use super::plan::{HEARTBEAT, Wanted};
use crate::kubelet::resources::{amount, amounts};
use crate::pod::selection::ZONE_LABELS;
use crate::{NodeTopology, ParsedQuantity, VirtualNode};

const TYPE: &str = "node.kubernetes.io/instance-type";

struct Cluster {
    group: VirtualNode,
    topology: Option<NodeTopology>,
    nodes: BTreeMap<String, Node>,
    pods: Vec<Value>,
    now: Timestamp,
    max_nodes: usize,
    turn: usize,
    writes: usize,
}

fn patch(node: &mut Node, patch: &Value) {
    let mut all = json!(node);
    json_patch::merge(&mut all, patch);
    *node = serde_json::from_value(all).unwrap();
}

impl Cluster {
    fn new(mut settings: Value) -> Self {
        settings["name"] = "g".into();
        let topology = NodeTopology {
            region: Some("r".into()),
            zones: vec!["a".into(), "b".into()],
            selectable_labels: [(TYPE.into(), ["large".into(), "small".into()].into())].into(),
            largest: [("cpu".into(), ParsedQuantity::from_units(448))].into(),
            csi_drivers: BTreeMap::new(),
        };
        let (group, now) = (serde_json::from_value(settings).unwrap(), Timestamp::constant(1_000_000, 0));
        let (nodes, pods, turn, writes) = Default::default();
        let mut cluster = Self { group, topology: Some(topology), nodes, pods, now, max_nodes: 500, turn, writes };
        cluster.pass();
        cluster
    }

    /// Adds pods that tolerate the virtual nodes. Without a `nodeName` they are unschedulable.
    fn add(&mut self, count: usize, requests: Value, fields: Value) {
        let mut spec = json!({
            "containers": [{"name": "c", "resources": {"requests": requests}}],
            "tolerations": [{"key": "virtual-kubelet.io/provider", "operator": "Exists"}],
        });
        json_patch::merge(&mut spec, &fields);
        let status = json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]});
        self.pods.extend(vec![json!({"spec": spec, "status": status}); count]);
    }

    fn pass(&mut self) -> GroupPlan {
        let (demand, group) = (Demand::default(), &self.group);
        let read = |(uid, pod): (usize, &Value)| {
            Some((uid.to_string().parse().unwrap(), PodDemand::of(&serde_json::from_value(pod.clone()).unwrap())?))
        };
        demand.replace_all(self.pods.iter().enumerate().filter_map(read).collect());
        let (topology, max_nodes, turn) = (self.topology.as_ref(), self.max_nodes, self.turn);
        let (demand, found) = (demand.summary(), &self.nodes);
        let (demand, may_add, may_shrink) = (demand.as_ref(), true, true);
        let passed_over = &["passed over".to_owned()].into();
        let plan = plan(&Situation {
            group,
            all_groups: &[],
            topology,
            found,
            demand,
            passed_over,
            max_nodes,
            may_add,
            may_shrink,
            turn,
        });
        (self.turn, self.writes) = (turn + 1, 0);
        for (member, allocatable) in &plan.members {
            let (release, address, api_version, now) = (None, None, Some("v1.35.2-eks-1"), self.now);
            let wanted =
                Wanted { group, member, allocatable, topology, release, is_cordoned: false, address, api_version, now };
            let node = self.nodes.entry(member.name.clone()).or_insert_with(|| wanted.new_node());
            for change in [wanted.status_patch(node), wanted.spec_patch(node)].iter().flatten() {
                patch(node, change);
                self.writes += 1;
            }
        }
        plan
    }

    fn allocatable(&self, resource: &str) -> Vec<u64> {
        let of = |node: &Node| amount(&amounts(node.status.as_ref().unwrap().allocatable.as_ref().unwrap()), resource);
        self.nodes.values().map(|node| of(node) / 1000).collect()
    }

    fn names(&self) -> Vec<&str> {
        self.nodes.keys().map(String::as_str).collect()
    }

    /// Binds a waiting pod to each Node that has none, as anti-affinity would. Returns how many still wait.
    fn schedule_apart(&mut self) -> usize {
        for name in self.nodes.keys() {
            if self.pods.iter().all(|pod| pod["spec"]["nodeName"] != *name)
                && let Some(pod) = self.pods.iter_mut().find(|pod| pod["spec"]["nodeName"].is_null())
            {
                pod["spec"]["nodeName"] = json!(name);
            }
        }
        self.pods.iter().filter(|pod| pod["spec"]["nodeName"].is_null()).count()
    }
}

#[test]
fn each_zone_has_a_modest_node_that_gets_only_its_heartbeat() {
    let mut cluster = Cluster::new(json!({}));
    assert_eq!((cluster.names(), cluster.allocatable("cpu")), (vec!["g", "g.b.0"], vec![64, 64]));
    let place =
        |node: &Node| format!("{} {}", node.labels()[ZONE_LABELS[0]], node.labels()["topology.kubernetes.io/region"]);
    assert_eq!(Vec::from_iter(cluster.nodes.values().map(place)), ["a r", "b r"]);
    assert!(
        json!(cluster.nodes["g"])["status"]["nodeInfo"]["kubeletVersion"].as_str().unwrap().starts_with("v1.35.2+")
    );
    for (later, writes) in [(HEARTBEAT / 2, 0), (HEARTBEAT / 2, 2)] {
        cluster.now += later;
        cluster.pass();
        assert_eq!(cluster.writes, writes);
    }
}

#[test]
fn repair_keeps_what_others_added_and_what_leaves_the_settings_leaves_the_node() {
    let mut cluster = Cluster::new(json!({"labels": {"old": "1"}, "capacity": {"example.com/old": "1", "pods": "5"}}));
    let theirs = json!({"metadata": {"labels": {"team": "a"}}, "status": {"capacity": {"example.com/theirs": "2"}}});
    let mut expected = Cluster::new(json!({})).nodes["g"].clone();
    patch(&mut expected, &theirs);
    let damage =
        json!({"metadata": {"labels": {"type": null}}, "spec": {"taints": null}, "status": {"conditions": null}});
    [theirs, damage].iter().for_each(|change| patch(cluster.nodes.get_mut("g").unwrap(), change));

    cluster.group = VirtualNode::new("g");
    cluster.pass();

    assert_eq!(cluster.nodes["g"], expected);
}

#[test]
fn nothing_changes_until_the_zones_are_known_and_a_zone_that_has_gone_is_retired() {
    let mut cluster = Cluster::new(json!({}));
    let mut topology = cluster.topology.take().unwrap();
    assert!(cluster.pass().members.iter().all(|(member, _)| !member.is_surplus()) && cluster.writes == 0);
    topology.zones.pop();
    cluster.topology = Some(topology);
    assert_eq!(Vec::from_iter(cluster.pass().members.iter().map(|(member, _)| member.is_retired)), [false, true]);
}

#[test]
fn nodes_multiply_while_they_are_taken_and_are_surplus_once_their_pods_are_deleted() {
    let mut cluster = Cluster::new(json!({}));
    cluster.add(200, json!({"cpu": "1"}), json!({}));
    let rounds = (1..10).find(|_| cluster.pass().answers == [Answer::Served] && cluster.schedule_apart() == 0);
    assert_eq!((rounds, cluster.nodes.len()), (Some(5), 200));
    let surplus = |cluster: &mut Cluster| cluster.pass().members.iter().filter(|(it, _)| it.is_surplus()).count();
    cluster.pods.iter_mut().for_each(|pod| pod["status"]["phase"] = "Succeeded".into());
    assert_eq!(surplus(&mut cluster), 0);
    cluster.pods.clear();
    assert_eq!(surplus(&mut cluster), 198);
}

#[test]
fn pods_that_stay_unschedulable_get_a_few_empty_nodes_and_none_past_the_limit() {
    let mut cluster = Cluster::new(json!({}));
    cluster.add(1, json!({}), json!({"nodeName": "g"}));
    cluster.add(1000, json!({}), json!({}));
    cluster.max_nodes = 2;
    assert!(matches!(&cluster.pass().answers[..], [Answer::Refused(it)] if it.message.contains("maxNodesPerGroup")));
    cluster.max_nodes = 500;
    (0..5).for_each(|_| drop(cluster.pass()));
    assert_eq!(cluster.names(), ["g", "g.a.1", "g.a.2", "g.a.3", "g.a.4", "g.b.0"]);
}

#[test]
fn a_cordoned_node_gets_a_neighbour_and_a_selected_type_a_node_that_has_it() {
    let mut cluster = Cluster::new(json!({}));
    patch(cluster.nodes.get_mut("g").unwrap(), &json!({"spec": {"unschedulable": true}}));
    cluster.add(1, json!({}), json!({"nodeSelector": {ZONE_LABELS[0]: "a"}}));
    cluster.add(1, json!({}), json!({"nodeSelector": {ZONE_LABELS[0]: "b", TYPE: "small"}}));
    cluster.pass();
    assert_eq!(cluster.names(), ["g", "g.a.1", "g.b.0", "g.b.1"]);
    assert_eq!((cluster.nodes["g.a.1"].labels().get(TYPE), &*cluster.nodes["g.b.1"].labels()[TYPE]), (None, "small"));
}

#[test]
fn a_pod_that_no_node_could_take_is_told_why_and_changes_nothing() {
    for (requests, fields, why) in [
        (json!({}), json!({"nodeSelector": {"team": "a"}}), "does not match its team"),
        (json!({}), json!({"nodeSelector": {TYPE: "unheard-of"}}), TYPE),
        (json!({}), json!({"tolerations": null}), "does not tolerate virtual-kubelet.io/provider"),
        (json!({"cpu": "449"}), json!({}), "more cpu than any machine has"),
        (json!({"memory": "2Gi"}), json!({}), "nodes[].capacity"),
        (json!({"example.com/seat": "1"}), json!({}), "it has no example.com/seat"),
    ] {
        let mut cluster = Cluster::new(json!({"capacity": {"memory": "1Gi"}}));
        cluster.add(9, requests, fields);
        let answers = cluster.pass().answers;
        assert!(matches!(&answers[..], [Answer::Refused(cause)] if cause.message.contains(why)), "{answers:?}");
        assert_eq!((cluster.nodes.len(), cluster.writes), (2, 0));
    }
}

#[test]
fn nodes_grow_ahead_of_use_and_for_a_large_pod_before_any_is_added() {
    let mut cluster = Cluster::new(json!({}));
    cluster.add(1, json!({"cpu": "100m"}), json!({"nodeName": "g"}));
    cluster.pass();
    assert_eq!(cluster.allocatable("cpu"), [256, 64]);
    cluster.add(1, json!({"cpu": "400"}), json!({}));
    assert!(cluster.pass().is_short);
    assert_eq!(cluster.allocatable("cpu"), [512, 512]);
    cluster.pods.clear();
    cluster.add(3000, json!({"cpu": "1"}), json!({"nodeName": "g.b.0"}));
    cluster.pass();
    assert_eq!((cluster.allocatable("cpu"), cluster.allocatable("pods")), (vec![64, 8192], vec![1024, 8192]));
}

#[test]
fn a_configured_capacity_is_shared_out_and_goes_to_each_node_in_turn_for_a_waiting_pod() {
    let mut cluster = Cluster::new(json!({"capacity": {"cpu": "9"}}));
    assert_eq!(cluster.allocatable("cpu"), [5, 4]);
    cluster.add(1, json!({"cpu": "2"}), json!({"nodeName": "g"}));
    cluster.add(1, json!({"cpu": "7"}), json!({}));
    let mut seen = Vec::new();
    for _ in 0..12 {
        cluster.pass();
        let shares = cluster.allocatable("cpu");
        assert_eq!(shares.iter().sum::<u64>(), 9);
        seen.push(shares);
    }
    assert!(seen.iter().any(|it| it[0] == 9) && seen.iter().any(|it| it.last() == Some(&7)), "{seen:?}");
}

#[test]
fn only_a_pod_that_asks_for_the_mac_gets_to_tolerate_it() {
    let answer = |fields| {
        let mut cluster = Cluster::new(json!({"os": "darwin", "architecture": "arm64", "labels": {"pool": "mac"}}));
        cluster.add(1, json!({}), fields);
        cluster.pass().answers.remove(0)
    };
    for selector in
        [json!({"kubernetes.io/os": "darwin"}), json!({"pool": "mac"}), json!({"kubernetes.io/hostname": "g"})]
    {
        assert_eq!(answer(json!({"nodeSelector": selector})), Answer::NeedsToleration);
    }
    for selector in [json!({"type": "virtual-kubelet"}), json!({"kubernetes.io/arch": "arm64"})] {
        assert!(
            matches!(answer(json!({"nodeSelector": selector})), Answer::Refused(it) if it.message.contains("Macs"))
        );
    }
}

#[test]
fn a_pod_that_was_passed_over_gets_no_node() {
    let mut cluster = Cluster::new(json!({}));
    cluster.add(1, json!({}), json!({"nodeName": "g"}));
    cluster.add(1, json!({}), json!({}));
    cluster.pods[1]["metadata"] = json!({"uid": "passed over"});
    cluster.pass();
    assert_eq!(cluster.names(), ["g", "g.b.0"]);
}

#[test]
fn a_selected_type_that_is_in_use_has_a_node_in_every_zone() {
    let mut cluster = Cluster::new(json!({}));
    cluster.add(1, json!({}), json!({"nodeSelector": {ZONE_LABELS[0]: "a", TYPE: "small"}}));
    cluster.pass();
    cluster.pods[0]["spec"]["nodeName"] = "g.a.1".into();
    cluster.pass();
    assert!(cluster.pass().members.iter().all(|(member, _)| !member.is_surplus()));
    assert_eq!((cluster.nodes.len(), &*cluster.nodes["g.b.1"].labels()[TYPE]), (4, "small"));
}

#[test]
fn a_configured_capacity_is_shared_with_a_zone_that_comes_later() {
    let mut cluster = Cluster::new(json!({"capacity": {"cpu": "12"}}));
    cluster.topology.iter_mut().for_each(|topology| topology.zones.push("c".into()));
    cluster.pass();
    assert_eq!(cluster.allocatable("cpu"), [4, 4, 4]);
}
