//! Joins what the API server and EC2 say. The report is what `-o json` prints.

use std::collections::{BTreeMap, BTreeSet};

use compute::admin::OwnedResources;
use compute::class::{Classes, InstanceClass, annotations};
use compute::ec2::{CapacityType, Instance, InstanceState};
use compute::tags;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use provider_core::pod::{is_terminal, node_name, recorded_containers, recorded_placement};
use provider_core::{Architecture, InstanceId, OperatingSystem, VirtualNode, VolumeId, node_group};
use serde::Serialize;

use crate::settings::Settings;

#[derive(Default)]
pub struct Sources {
    pub leader: Option<String>,
    /// Each node that the release serves, with its Node.
    pub nodes: Vec<(VirtualNode, Option<Node>)>,
    /// The nodes of the settings whose names are someone else's.
    pub taken_nodes: Vec<String>,
    pub classes: Classes,
    pub pods: Vec<Pod>,
    pub owned: OwnedResources,
    /// Instances that pods name, but that neither their tags nor their client tokens show to be ours.
    pub unrecognised: Vec<Instance>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub cluster: String,
    pub installation: String,
    pub leader: Option<String>,
    pub nodes: Vec<NodeRow>,
    pub classes: Vec<ClassRow>,
    /// The instances that no pod has: the pools, and launches under way.
    pub spare_instances: Vec<SpareRow>,
    pub pods: Vec<PodRow>,
    /// Nodes and instances whose ownership needs a look, and pods beside which a DaemonSet has trouble.
    pub problems: Vec<ProblemRow>,
}

#[derive(Serialize)]
pub struct ProblemRow {
    pub subject: String,
    pub problem: String,
}

#[derive(Serialize)]
pub struct NodeRow {
    pub name: String,
    pub os: OperatingSystem,
    pub architecture: Architecture,
    /// None if it is not registered.
    pub ready: Option<bool>,
    pub pods: usize,
    /// It has left the settings, and is served until it is empty.
    pub draining: bool,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ClassRow {
    pub name: String,
    /// None if the controller has not reported on it.
    pub ready: Option<bool>,
    pub in_use: u32,
    pub pending: u32,
    pub warm: u32,
    pub stopped: u32,
    /// The pool that each node is to have.
    pub warm_per_node: u32,
    pub stopped_per_node: u32,
    #[serde(flatten)]
    pub why: Why,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SpareRow {
    pub instance: InstanceId,
    pub class: Option<String>,
    pub node: Option<String>,
    pub state: InstanceState,
    pub instance_type: String,
    pub market: CapacityType,
    pub launched_at: Option<Timestamp>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodRow {
    pub namespace: String,
    pub name: String,
    pub node: Option<String>,
    pub class: String,
    pub phase: String,
    /// None unless it is on an instance and has not finished.
    pub health: Option<Health>,
    pub restarts: i32,
    pub instance: Option<String>,
    pub instance_type: Option<String>,
    pub market: Option<CapacityType>,
    /// The persistent volumes that its instance has attached.
    pub volumes: Vec<VolumeId>,
    pub created_at: Option<Timestamp>,
    #[serde(flatten)]
    pub why: Why,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Health {
    Ready,
    /// Its agent answers, but a container has not started or fails its readiness probe.
    NotReady,
    /// Its agent does not answer, or cannot show that it has the pod.
    Unreachable,
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Why {
    pub reason: Option<String>,
    pub message: Option<String>,
}

impl Why {
    fn of(reason: Option<&String>, message: Option<&String>) -> Self {
        let text = |text: Option<&String>| text.filter(|text| !text.is_empty()).cloned();
        Self { reason: text(reason), message: text(message) }
    }
}

impl Report {
    pub fn new(settings: &Settings, sources: &Sources) -> Self {
        let by_id: BTreeMap<_, _> =
            sources.owned.instances.iter().chain(&sources.unrecognised).map(|it| (it.id.as_str(), it)).collect();
        let mut pods: Vec<_> = sources.pods.iter().map(|pod| pod_row(pod, settings, &by_id)).collect();
        pods.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
        let taken: BTreeSet<_> = sources.pods.iter().filter_map(recorded_placement).collect();
        let nodes = sources.nodes.iter().map(|(node, registered)| {
            let name = node.name.clone();
            let pods =
                sources.pods.iter().filter(|pod| node_group(node_name(pod)) == name && !is_terminal(pod)).count();
            NodeRow {
                name,
                os: node.os,
                architecture: node.architecture,
                ready: registered.as_ref().map(is_ready),
                pods,
                draining: node.is_draining,
            }
        });
        Self {
            cluster: settings.cluster.clone(),
            installation: settings.installation(),
            leader: sources.leader.clone(),
            nodes: nodes.collect(),
            classes: sources.classes.iter().map(|(name, class)| class_row(name, class, settings)).collect(),
            spare_instances: by_id
                .values()
                .filter(|it| !taken.contains(it.id.as_str()))
                .map(|it| spare_row(it))
                .collect(),
            pods,
            problems: problems(settings, sources),
        }
    }
}

fn problems(settings: &Settings, sources: &Sources) -> Vec<ProblemRow> {
    let instances = sources.owned.instances.iter().map(|it| (it.id.to_string(), &it.tags));
    let owned = instances.chain(sources.owned.hosts.iter().map(|it| (it.id.to_string(), &it.tags)));
    let mistagged = owned.filter(|(_, tags)| tags.get(tags::CLUSTER) != Some(&settings.cluster)).map(|(id, _)| id);
    let kinds = [
        (
            sources.taken_nodes.clone(),
            "a Node of this name belongs to a machine or another release, so it is not served",
        ),
        (
            sources.unrecognised.iter().map(|it| it.id.to_string()).collect(),
            "a pod names it, but its tags do not say that it is ours",
        ),
        (mistagged.collect(), "it is ours, but IAM goes by its tag solopod.io/cluster, which is wrong"),
        (sources.owned.of_other_cluster.clone(), "another cluster of the same name made it, so it is left alone"),
    ];
    kinds
        .into_iter()
        .flat_map(|(all, problem)| all.into_iter().map(move |subject| ProblemRow { subject, problem: problem.into() }))
        .chain(sources.pods.iter().filter_map(daemon_set_problem))
        .collect()
}

fn daemon_set_problem(pod: &Pod) -> Option<ProblemRow> {
    let text = pod.annotations().get(annotations::DAEMON_SETS).filter(|text| !text.is_empty() && !is_terminal(pod))?;
    Some(ProblemRow {
        subject: format!("{}/{}", pod.namespace()?, pod.name_any()),
        problem: format!("DaemonSet {text}"),
    })
}

pub fn is_ready(node: &Node) -> bool {
    provider_core::ready_condition(node).is_some()
}

/// A toleration of every taint says nothing about where a pod is meant to go.
pub fn wants_a_virtual_node(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| {
        spec.node_selector.as_ref().and_then(|labels| labels.get("type")).is_some_and(|it| it == "virtual-kubelet")
            || spec.tolerations.iter().flatten().any(|it| it.key.as_deref() == Some("virtual-kubelet.io/provider"))
    })
}

fn class_row(name: &str, class: &Result<InstanceClass, String>, settings: &Settings) -> ClassRow {
    let row = ClassRow { name: name.to_owned(), ..ClassRow::default() };
    let class = match class {
        Ok(class) => class,
        Err(why) => {
            return ClassRow { ready: Some(false), why: Why::of(Some(&"InvalidClass".into()), Some(why)), ..row };
        }
    };
    let pool = &class.spec.warm_pool;
    let row = ClassRow { warm_per_node: pool.running, stopped_per_node: pool.stopped, ..row };
    match class.status.as_ref().and_then(|status| status.releases.get(&settings.installation())) {
        None => row,
        Some(usage) => ClassRow {
            ready: Some(usage.reason.is_empty()),
            in_use: usage.in_use,
            pending: usage.pending,
            warm: usage.warm,
            stopped: usage.stopped,
            why: Why::of(Some(&usage.reason), Some(&usage.message)),
            ..row
        },
    }
}

fn spare_row(instance: &Instance) -> SpareRow {
    SpareRow {
        instance: instance.id.clone(),
        class: instance.tags.get(tags::CLASS).cloned(),
        node: instance.tags.get(tags::NODE).cloned(),
        state: instance.state,
        instance_type: instance.instance_type.clone(),
        market: instance.market,
        launched_at: instance.launched_at,
    }
}

fn pod_row(pod: &Pod, settings: &Settings, instances: &BTreeMap<&str, &Instance>) -> PodRow {
    let id = recorded_placement(pod);
    let instance = id.and_then(|id| instances.get(id));
    let class = pod.annotations().get(annotations::CLASS).map(|name| name.trim()).filter(|name| !name.is_empty());
    let launched_as = instance.and_then(|it| it.tags.get(tags::CLASS)).map(String::as_str);
    let phase = match pod.metadata.deletion_timestamp {
        Some(_) => "Terminating",
        None => pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending"),
    };
    PodRow {
        namespace: pod.namespace().unwrap_or_default(),
        name: pod.name_any(),
        node: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()),
        class: launched_as.or(class).unwrap_or(&settings.default_class).to_owned(),
        phase: phase.to_owned(),
        health: id.and_then(|_| health(pod)),
        restarts: recorded_containers(pod).map(|container| container.restart_count).fold(0, i32::saturating_add),
        instance: id.map(str::to_owned),
        instance_type: instance.map(|it| it.instance_type.clone()),
        market: instance.map(|it| it.market),
        volumes: instance.map(|it| it.kept_volumes.clone()).unwrap_or_default(),
        created_at: pod.creation_timestamp().map(|time| time.0),
        why: why_it_waits(pod).unwrap_or_default(),
    }
}

fn health(pod: &Pod) -> Option<Health> {
    let conditions = pod.status.as_ref().filter(|_| !is_terminal(pod))?.conditions.as_ref()?;
    let ready = conditions.iter().find(|condition| condition.type_ == "Ready")?;
    Some(match (ready.status.as_str(), ready.reason.as_deref()) {
        ("True", _) => Health::Ready,
        (_, Some("InstanceUnreachable" | "InstanceUnverified")) => Health::Unreachable,
        _ => Health::NotReady,
    })
}

/// The most telling reason that a pod's status has.
fn why_it_waits(pod: &Pod) -> Option<Why> {
    let status = pod.status.as_ref()?;
    if status.reason.is_some() || is_terminal(pod) {
        return Some(Why::of(status.reason.as_ref(), status.message.as_ref()));
    }
    let containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let waits = containers.filter_map(|container| container.state.as_ref()?.waiting.as_ref());
    let unmet = ["PodScheduled", "Ready"].into_iter().filter_map(|kind| {
        status.conditions.iter().flatten().find(|condition| condition.type_ == kind && condition.status == "False")
    });
    let waits =
        waits.map(|it| Why::of(it.reason.as_ref(), it.message.as_ref())).min_by_key(|why| why.message.is_none());
    waits.or_else(|| unmet.map(|it| Why::of(it.reason.as_ref(), it.message.as_ref())).next())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_most_telling_reason_is_shown() {
        let waiting = |reason, message: Option<&str>| {
            json!({"name": "c", "image": "", "imageID": "", "ready": false, "restartCount": 0,
                "state": {"waiting": {"reason": reason, "message": message}}})
        };
        let unmet = |kind, reason| json!([{"type": kind, "status": "False", "reason": reason}]);
        let two = [waiting("ContainerCreating", None), waiting("ErrImagePull", Some("no such image"))];
        for (status, reason) in [
            (json!({"conditions": unmet("PodScheduled", "Unschedulable")}), Some("Unschedulable")),
            (
                json!({"containerStatuses": two, "conditions": unmet("Ready", "ContainersNotReady")}),
                Some("ErrImagePull"),
            ),
            (json!({"phase": "Running", "conditions": unmet("Ready", "AgentUnreachable")}), Some("AgentUnreachable")),
            (json!({"phase": "Succeeded", "conditions": unmet("Ready", "PodCompleted")}), None),
            (json!({"phase": "Running"}), None),
        ] {
            let pod = serde_json::from_value(json!({"status": status})).unwrap();
            assert_eq!(why_it_waits(&pod).and_then(|why| why.reason).as_deref(), reason);
        }
    }

    #[test]
    fn health_tells_an_unready_container_from_an_unreachable_agent() {
        for (phase, status, reason, expected) in [
            ("Running", "True", None, Some(Health::Ready)),
            ("Running", "False", Some("ContainersNotReady"), Some(Health::NotReady)),
            ("Running", "False", Some("InstanceUnreachable"), Some(Health::Unreachable)),
            ("Failed", "False", Some("PodFailed"), None),
        ] {
            let status = json!({"phase": phase, "conditions": [{"type": "Ready", "status": status, "reason": reason}]});
            assert_eq!(health(&serde_json::from_value(json!({"status": status})).unwrap()), expected);
        }
    }
}
