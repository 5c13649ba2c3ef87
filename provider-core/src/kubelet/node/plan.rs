//! What a Node should say, and the patches that bring it there.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    DaemonEndpoint, Node, NodeAddress, NodeCondition, NodeDaemonEndpoints, NodeSpec, NodeStatus, NodeSystemInfo,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde::Serialize;
use serde_json::{Value, json};

use super::member::{Labels, Member, REGION_LABEL, fixed_labels, place_labels, taints};
use super::ownership::RELEASE;
use crate::kubelet::resources::{Amounts, includes, quantities};
use crate::pod::selection::ZONE_LABELS;
use crate::{NodeTopology, VirtualNode};

/// How often the status is written when nothing has changed.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(300);

pub(super) const PROVIDER_SCHEME: &str = "solopod://";
const NOT_READY_TAINT: &str = "node.kubernetes.io/not-ready";
/// Annotations that list the keys which came from the settings, to tell them from those that others added.
const LABEL_KEYS: &str = "solopod.io/configured-labels";
const CAPACITY_KEYS: &str = "solopod.io/configured-capacity";
const CONDITIONS: [(&str, &str, &str, &str); 4] = [
    ("MemoryPressure", "False", "KubeletHasSufficientMemory", "kubelet has sufficient memory available"),
    ("DiskPressure", "False", "KubeletHasNoDiskPressure", "kubelet has no disk pressure"),
    ("PIDPressure", "False", "KubeletHasSufficientPID", "kubelet has sufficient PID available"),
    ("Ready", "True", "KubeletReady", "kubelet is posting ready status"),
];

/// What one Node should say.
pub(super) struct Wanted<'a> {
    pub group: &'a VirtualNode,
    pub member: &'a Member,
    pub allocatable: &'a Amounts,
    pub topology: Option<&'a NodeTopology>,
    /// Only the group's first Node names it.
    pub release: Option<&'a str>,
    pub is_cordoned: bool,
    pub address: Option<IpAddr>,
    pub api_version: Option<&'a str>,
    pub now: Timestamp,
}

impl Wanted<'_> {
    pub fn new_node(&self) -> Node {
        let annotations = [
            (LABEL_KEYS, key_list(&self.configured_labels(&Node::default()))),
            (CAPACITY_KEYS, key_list(&self.group.capacity)),
            (RELEASE, self.release.map(str::to_owned)),
        ];
        let annotations = annotations.into_iter().filter_map(|(name, text)| Some((name.to_owned(), text?)));
        Node {
            metadata: ObjectMeta {
                name: Some(self.member.name.clone()),
                labels: Some(self.member.labels.clone()),
                annotations: Some(annotations.collect()),
                ..ObjectMeta::default()
            },
            spec: Some(self.spec(NodeSpec::default())),
            status: Some(self.status(&NodeStatus::default())),
        }
    }

    /// Those that go when the settings change. Until the zones have been looked up, the Node keeps its own.
    fn configured_labels(&self, current: &Node) -> Labels {
        let listed = current.annotations().get(LABEL_KEYS).map_or("", String::as_str);
        let kept = |key| {
            let is_ours = self.topology.is_none() && listed.split(',').any(|listed| listed == key);
            current.labels().get(key).filter(|_| is_ours).map(String::as_str)
        };
        let region = self.topology.and_then(|topology| topology.region.as_deref());
        let place = place_labels(self.member.zone.as_deref().or(kept(ZONE_LABELS[0])), region.or(kept(REGION_LABEL)));
        place.into_iter().chain(self.group.labels.clone()).collect()
    }

    /// A merge patch for the labels, the taints and the provider id.
    pub fn spec_patch(&self, current: &Node) -> Option<Value> {
        let configured = self.configured_labels(current);
        let (keys, old_keys) = (key_list(&configured), current.annotations().get(LABEL_KEYS));
        let labels: Labels = fixed_labels(self.group, &self.member.name).into_iter().chain(configured).collect();
        let found = current.spec.clone().unwrap_or_default();
        let wanted = self.spec(found.clone());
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
    pub fn status_patch(&self, current: &Node) -> Option<Value> {
        let found = current.status.clone().unwrap_or_default();
        let (wanted, capacity) = (self.status(&found), quantities(self.allocatable));
        let is_fresh = |time: &Time| self.now.duration_since(time.0).unsigned_abs() < HEARTBEAT;
        let is_healthy = CONDITIONS.iter().all(|(type_, status, ..)| {
            found.conditions.iter().flatten().any(|found| {
                found.type_ == *type_
                    && found.status == *status
                    && found.last_heartbeat_time.as_ref().is_some_and(is_fresh)
            })
        });
        let (keys, old_keys) = (key_list(&self.group.capacity), current.annotations().get(CAPACITY_KEYS));
        let is_current = is_healthy
            && keys.as_ref() == old_keys
            && found.addresses.as_deref().unwrap_or_default() == wanted.addresses.as_deref().unwrap_or_default()
            && found.daemon_endpoints == wanted.daemon_endpoints
            && found.node_info == wanted.node_info
            && [&found.capacity, &found.allocatable].iter().all(|list| includes(list.as_ref(), &capacity));
        (!is_current).then(|| {
            // The status subresource takes annotations too, so the list changes together with what it lists.
            let mut patch = json!({
                "metadata": { "resourceVersion": current.metadata.resource_version, "annotations": { CAPACITY_KEYS: keys } },
                "status": wanted,
            });
            for list in ["capacity", "allocatable"] {
                patch["status"][list] = replacing(old_keys, &capacity);
            }
            patch
        })
    }

    fn spec(&self, mut spec: NodeSpec) -> NodeSpec {
        spec.provider_id.get_or_insert_with(|| format!("{PROVIDER_SCHEME}{}", self.member.name));
        let all = spec.taints.get_or_insert_default();
        // Every new Node gets it, and the controller manager lifts it from only a few in a second.
        all.retain(|taint| taint.key != NOT_READY_TAINT || taint.effect != "NoSchedule");
        for own in taints(self.group) {
            if !all.iter().any(|taint| taint.key == own.key && taint.effect == own.effect) {
                all.push(own);
            }
        }
        spec
    }

    fn status(&self, found: &NodeStatus) -> NodeStatus {
        let (conditions, now) = (found.conditions.as_deref().unwrap_or_default(), self.now);
        let foreign = conditions.iter().filter(|it| CONDITIONS.iter().all(|(type_, ..)| it.type_ != *type_));
        let own = CONDITIONS.map(|(type_, status, reason, message)| {
            let unchanged = conditions.iter().find(|found| found.type_ == type_ && found.status == status);
            NodeCondition {
                type_: type_.into(),
                status: status.into(),
                reason: Some(reason.into()),
                message: Some(message.into()),
                last_heartbeat_time: Some(Time(now)),
                last_transition_time: unchanged
                    .and_then(|found| found.last_transition_time.clone())
                    .or(Some(Time(now))),
            }
        });
        // Checks of version skew then pass, before and after an upgrade of the cluster.
        let known = self.api_version.or(found.node_info.as_ref().map(|info| info.kubelet_version.as_str()));
        let version = known.and_then(|version| version.split(['-', '+']).next()).unwrap_or("v1.34.0");
        // No Hostname: the API server would try it first, and it resolves to nothing.
        let address = self.address.map(|it| NodeAddress { type_: "InternalIP".into(), address: it.to_string() });
        NodeStatus {
            addresses: Some(address.into_iter().collect()),
            capacity: Some(quantities(self.allocatable)),
            allocatable: Some(quantities(self.allocatable)),
            conditions: Some(foreign.cloned().chain(own).collect()),
            daemon_endpoints: Some(NodeDaemonEndpoints {
                kubelet_endpoint: Some(DaemonEndpoint { port: self.group.port.into() }),
            }),
            node_info: Some(NodeSystemInfo {
                architecture: self.group.architecture.as_str().into(),
                operating_system: self.group.os.as_str().into(),
                kubelet_version: format!("{version}+solopod.{}", env!("CARGO_PKG_VERSION")),
                container_runtime_version: concat!("solopod://", env!("CARGO_PKG_VERSION")).into(),
                ..NodeSystemInfo::default()
            }),
            ..NodeStatus::default()
        }
    }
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
