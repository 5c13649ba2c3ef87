//! What a Node should say, and the patches that bring it there.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    DaemonEndpoint, Node, NodeAddress, NodeCondition, NodeDaemonEndpoints, NodeSpec, NodeStatus, NodeSystemInfo, Taint,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde::Serialize;
use serde_json::{Value, json};

use super::state::Zone;
use crate::VirtualNode;
use crate::kubelet::resources::{capacity, includes};

/// How often the status is written when nothing has changed.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(300);

pub(super) const PROVIDER_SCHEME: &str = "solopod://";
const TAINT_KEY: &str = "virtual-kubelet.io/provider";
/// Annotations that list the keys which came from the settings, to tell them from those that others added.
const LABEL_KEYS: &str = "solopod.io/configured-labels";
const CAPACITY_KEYS: &str = "solopod.io/configured-capacity";
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const MAX_LABEL_VALUE: usize = 63;
const CONDITIONS: [(&str, &str, &str, &str); 4] = [
    ("MemoryPressure", "False", "KubeletHasSufficientMemory", "kubelet has sufficient memory available"),
    ("DiskPressure", "False", "KubeletHasNoDiskPressure", "kubelet has no disk pressure"),
    ("PIDPressure", "False", "KubeletHasSufficientPID", "kubelet has sufficient PID available"),
    ("Ready", "True", "KubeletReady", "kubelet is posting ready status"),
];

pub(super) fn new_node(node: &VirtualNode, address: Option<IpAddr>, now: Timestamp) -> Node {
    let lists = [(LABEL_KEYS, key_list(&node.labels)), (CAPACITY_KEYS, key_list(&node.capacity))];
    let annotations = lists.into_iter().filter_map(|(name, keys)| Some((name.to_owned(), keys?)));
    Node {
        metadata: ObjectMeta {
            name: Some(node.name.clone()),
            labels: Some(labels(node)),
            annotations: Some(annotations.collect()),
            ..ObjectMeta::default()
        },
        spec: Some(spec(node, NodeSpec::default())),
        status: Some(status(node, address, &[], now)),
    }
}

/// `node` with the label of its zone, unless the settings give that. Until the zone has been looked up, the label
/// that an earlier look-up left on the Node stays.
pub(super) fn with_zone(node: &VirtualNode, zone: &Zone, current: Option<&Node>) -> VirtualNode {
    let was_set_by_us = |current: &&Node| {
        current.annotations().get(LABEL_KEYS).is_some_and(|keys| keys.split(',').any(|key| key == ZONE_LABEL))
    };
    let zone = match zone {
        Zone::Unknown => current.filter(was_set_by_us).and_then(|current| current.labels().get(ZONE_LABEL)),
        Zone::One(zone) => Some(zone),
        Zone::None => None,
    };
    let mut node = node.clone();
    if let Some(zone) = zone {
        node.labels.entry(ZONE_LABEL.to_owned()).or_insert_with(|| zone.clone());
    }
    node
}

/// A merge patch for the labels, the taint and the provider id.
pub(super) fn spec_patch(node: &VirtualNode, current: &Node) -> Option<Value> {
    let labels = labels(node);
    let found = current.spec.clone().unwrap_or_default();
    let wanted = spec(node, found.clone());
    let (keys, old_keys) = (key_list(&node.labels), current.annotations().get(LABEL_KEYS));
    let is_current = wanted == found
        && keys.as_ref() == old_keys
        && labels.iter().all(|(key, value)| current.labels().get(key) == Some(value));
    (!is_current).then(|| {
        json!({
            "metadata": {
                "resourceVersion": current.metadata.resource_version,
                "labels": replacing(old_keys, &labels),
                "annotations": { LABEL_KEYS: keys },
            },
            "spec": { "providerID": wanted.provider_id, "taints": wanted.taints },
        })
    })
}

/// A merge patch for the status, if that is wrong or its heartbeat is due.
pub(super) fn status_patch(
    node: &VirtualNode,
    address: Option<IpAddr>,
    current: &Node,
    now: Timestamp,
) -> Option<Value> {
    let found = current.status.clone().unwrap_or_default();
    let conditions = found.conditions.as_deref().unwrap_or_default();
    let wanted = status(node, address, conditions, now);
    let is_fresh = |time: &Time| now.duration_since(time.0).unsigned_abs() < HEARTBEAT;
    let is_healthy = CONDITIONS.iter().all(|(type_, status, ..)| {
        conditions.iter().any(|found| {
            found.type_ == *type_ && found.status == *status && found.last_heartbeat_time.as_ref().is_some_and(is_fresh)
        })
    });
    let (keys, old_keys) = (key_list(&node.capacity), current.annotations().get(CAPACITY_KEYS));
    let is_current = is_healthy
        && keys.as_ref() == old_keys
        && found.addresses.as_deref().unwrap_or_default() == wanted.addresses.as_deref().unwrap_or_default()
        && found.daemon_endpoints == wanted.daemon_endpoints
        && found.node_info == wanted.node_info
        && [&found.capacity, &found.allocatable].iter().all(|list| includes(list.as_ref(), &capacity(node)));
    (!is_current).then(|| {
        // The status subresource takes annotations too, so the list changes together with what it lists.
        let mut patch = json!({
            "metadata": { "resourceVersion": current.metadata.resource_version, "annotations": { CAPACITY_KEYS: keys } },
            "status": wanted,
        });
        for list in ["capacity", "allocatable"] {
            patch["status"][list] = replacing(old_keys, &capacity(node));
        }
        patch
    })
}

fn key_list<T>(map: &BTreeMap<String, T>) -> Option<String> {
    (!map.is_empty()).then(|| map.keys().map(String::as_str).collect::<Vec<_>>().join(","))
}

/// A merge patch that sets `wanted`, and removes the rest of `old_keys`.
fn replacing<T: Serialize>(old_keys: Option<&String>, wanted: &BTreeMap<String, T>) -> Value {
    let mut patch = json!(wanted);
    for key in old_keys.into_iter().flat_map(|keys| keys.split(',')).filter(|key| !wanted.contains_key(*key)) {
        patch[key] = Value::Null;
    }
    patch
}

fn labels(node: &VirtualNode) -> BTreeMap<String, String> {
    let hostname = node.name[..node.name.floor_char_boundary(MAX_LABEL_VALUE)].trim_end_matches(['-', '.']);
    let own = [
        ("kubernetes.io/hostname", hostname),
        ("kubernetes.io/os", node.os.as_str()),
        ("kubernetes.io/arch", node.architecture.as_str()),
        ("type", "virtual-kubelet"),
        ("node.kubernetes.io/exclude-from-external-load-balancers", "true"),
    ];
    own.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).chain(node.labels.clone()).collect()
}

fn spec(node: &VirtualNode, mut spec: NodeSpec) -> NodeSpec {
    spec.provider_id.get_or_insert_with(|| format!("{PROVIDER_SCHEME}{}", node.name));
    let taints = spec.taints.get_or_insert_default();
    if !taints.iter().any(|taint| taint.key == TAINT_KEY && taint.effect == "NoSchedule") {
        let value = Some("solopod".into());
        taints.push(Taint { key: TAINT_KEY.into(), value, effect: "NoSchedule".into(), ..Taint::default() });
    }
    spec
}

fn status(node: &VirtualNode, address: Option<IpAddr>, found: &[NodeCondition], now: Timestamp) -> NodeStatus {
    let foreign = found.iter().filter(|condition| CONDITIONS.iter().all(|(type_, ..)| condition.type_ != *type_));
    let own = CONDITIONS.map(|(type_, status, reason, message)| {
        let unchanged = found.iter().find(|found| found.type_ == type_ && found.status == status);
        NodeCondition {
            type_: type_.into(),
            status: status.into(),
            reason: Some(reason.into()),
            message: Some(message.into()),
            last_heartbeat_time: Some(Time(now)),
            last_transition_time: unchanged.and_then(|found| found.last_transition_time.clone()).or(Some(Time(now))),
        }
    });
    // No Hostname: the API server would try it first, and it resolves to nothing.
    let address = address.map(|address| NodeAddress { type_: "InternalIP".into(), address: address.to_string() });
    NodeStatus {
        addresses: Some(address.into_iter().collect()),
        capacity: Some(capacity(node)),
        allocatable: Some(capacity(node)),
        conditions: Some(foreign.cloned().chain(own).collect()),
        daemon_endpoints: Some(NodeDaemonEndpoints {
            kubelet_endpoint: Some(DaemonEndpoint { port: node.port.into() }),
        }),
        node_info: Some(NodeSystemInfo {
            architecture: node.architecture.as_str().into(),
            operating_system: node.os.as_str().into(),
            kubelet_version: concat!("v1.34.0+solopod.", env!("CARGO_PKG_VERSION")).into(),
            container_runtime_version: concat!("solopod://", env!("CARGO_PKG_VERSION")).into(),
            ..NodeSystemInfo::default()
        }),
        ..NodeStatus::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp::constant(1_000_000, 0);

    fn patched(node: &Node, patch: &Value) -> Node {
        let mut node = json!(node);
        json_patch::merge(&mut node, patch);
        serde_json::from_value(node).unwrap()
    }

    #[test]
    fn a_node_that_is_right_gets_only_its_heartbeat() {
        let node = VirtualNode::new("n");
        let current = patched(&new_node(&node, None, NOW), &json!({ "status": { "capacity": { "pods": "10000" } } }));
        assert_eq!(spec_patch(&node, &current), None);
        assert_eq!(status_patch(&node, None, &current, NOW + HEARTBEAT / 2), None);
        let patch = status_patch(&node, None, &current, NOW + HEARTBEAT).unwrap();
        assert_eq!(patch["status"]["conditions"][3]["lastTransitionTime"], json!(Time(NOW)));
    }

    #[test]
    fn repair_keeps_what_others_added() {
        let node = VirtualNode::new("n");
        let damage = json!({
            "metadata": { "labels": { "type": null, "team": "a" } },
            "spec": { "taints": [{ "key": "theirs", "effect": "NoExecute" }] },
            "status": { "conditions": [{ "type": "Ready", "status": "Unknown" }, { "type": "Theirs", "status": "True" }] },
        });
        let mut current = patched(&new_node(&node, None, NOW), &damage);
        current = patched(&current, &spec_patch(&node, &current).unwrap());
        current = patched(&current, &status_patch(&node, None, &current, NOW).unwrap());
        assert_eq!((&*current.labels()["team"], &*current.labels()["type"]), ("a", "virtual-kubelet"));
        let taints: Vec<_> = current.spec.unwrap().taints.unwrap().into_iter().map(|taint| taint.key).collect();
        assert_eq!(taints, ["theirs", TAINT_KEY]);
        let conditions = current.status.unwrap().conditions.unwrap();
        assert_eq!((&*conditions[0].type_, &*conditions[4].type_, &*conditions[4].status), ("Theirs", "Ready", "True"));
    }

    #[test]
    fn what_leaves_the_settings_leaves_the_node() {
        let settings = json!({
            "name": "n",
            "labels": { "old": "1", "type": "other" },
            "capacity": { "example.com/old": "1", "pods": "5" },
        });
        let before: VirtualNode = serde_json::from_value(settings).unwrap();
        let theirs = json!({
            "metadata": { "labels": { "team": "a" } },
            "status": { "capacity": { "example.com/theirs": "2" } },
        });
        let mut current = patched(&new_node(&before, None, NOW), &theirs);
        assert_eq!((spec_patch(&before, &current), status_patch(&before, None, &current, NOW)), (None, None));

        let node = VirtualNode::new("n");
        current = patched(&current, &spec_patch(&node, &current).unwrap());
        current = patched(&current, &status_patch(&node, None, &current, NOW).unwrap());
        assert_eq!(current, patched(&new_node(&node, None, NOW), &theirs));
    }

    #[test]
    fn the_zone_label_goes_only_once_the_node_is_known_to_have_no_zone() {
        let node = VirtualNode::new("n");
        let current = new_node(&with_zone(&node, &Zone::One("a".into()), None), None, NOW);
        assert_eq!(current.labels()[ZONE_LABEL], "a");
        let patch = |zone| spec_patch(&with_zone(&node, &zone, Some(&current)), &current);
        assert_eq!(patch(Zone::Unknown), None);
        assert!(!patched(&current, &patch(Zone::None).unwrap()).labels().contains_key(ZONE_LABEL));
    }
}
