//! What pods ask of the Nodes: those that are bound to one, and those for which the scheduler has found none.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ObjectReference, Pod, Taint, Toleration};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::kubelet::pods::is_of_daemon_set;
use crate::kubelet::resources::{Amounts, add, requests};
use crate::pod::selection::NodeSelection;
use crate::pod::{is_terminal, node_name};
use crate::{PodUid, events, node_group};

/// The pod watch writes it, and the Node controller reads it.
#[derive(Default)]
pub(in crate::kubelet) struct Demand {
    /// `None` until the pods have been listed.
    pods: Mutex<Option<BTreeMap<PodUid, PodDemand>>>,
    pub(super) changed: Notify,
}

#[derive(PartialEq)]
pub(in crate::kubelet) enum PodDemand {
    Bound { node: String, usage: Usage },
    Unschedulable(Arc<Unschedulable>),
}

/// What is bound to a Node. A DaemonSet's pods count only in `requests`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::kubelet) struct Usage {
    pub requests: Amounts,
    pub unfinished: usize,
    /// Kubernetes deletes the finished pods of a Node that is gone, and their logs go with them.
    pub all: usize,
}

#[derive(Debug, PartialEq)]
pub(in crate::kubelet) struct Unschedulable {
    pub pod: ObjectReference,
    order: (Reverse<i32>, Option<Timestamp>),
    pub needs: Needs,
}

/// All that decides which Nodes can take a pod, as far as it does not depend on other pods.
#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::kubelet) struct Needs {
    pub selection: NodeSelection,
    pub tolerations: Vec<Toleration>,
    pub requests: Amounts,
    pub is_for_linux: bool,
}

/// Pods with the same needs.
pub(super) struct Queue {
    pub needs: Needs,
    pub pods: Vec<ObjectReference>,
}

#[derive(Default)]
pub(super) struct Summary {
    pub by_node: BTreeMap<String, Usage>,
    /// The highest priority first, and then the oldest.
    pub queues: Vec<Queue>,
}

impl PodDemand {
    pub fn of(pod: &Pod) -> Option<Self> {
        let (spec, node) = (pod.spec.as_ref()?, node_name(pod));
        if !node.is_empty() {
            let (all, runs) = (usize::from(!is_of_daemon_set(pod)), !is_terminal(pod));
            let requests = if runs { requests(spec) } else { Amounts::new() };
            return Some(Self::Bound {
                node: node.into(),
                usage: Usage { requests, unfinished: all * usize::from(runs), all },
            });
        }
        let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        conditions.find(|it| it.type_ == "PodScheduled" && it.reason.as_deref() == Some("Unschedulable"))?;
        if is_of_daemon_set(pod) || is_terminal(pod) || pod.metadata.deletion_timestamp.is_some() {
            return None;
        }
        let needs = Needs {
            selection: NodeSelection::of(spec),
            tolerations: spec.tolerations.clone().unwrap_or_default(),
            requests: requests(spec),
            is_for_linux: spec.os.is_some(),
        };
        let order = (Reverse(spec.priority.unwrap_or(0)), pod.metadata.creation_timestamp.as_ref().map(|time| time.0));
        let pod = ObjectReference { resource_version: None, ..events::reference(pod) };
        Some(Self::Unschedulable(Arc::new(Unschedulable { pod, order, needs })))
    }
}

impl Needs {
    pub fn tolerates(&self, taint: &Taint) -> bool {
        let matches =
            |given: &Option<String>, actual: &str| given.as_deref().is_none_or(|it| it.is_empty() || it == actual);
        let value = |value: &Option<String>| value.clone().unwrap_or_default();
        taint.effect == "PreferNoSchedule"
            || self.tolerations.iter().any(|it| {
                matches(&it.key, &taint.key)
                    && matches(&it.effect, &taint.effect)
                    && (it.operator.as_deref() == Some("Exists") || value(&it.value) == value(&taint.value))
            })
    }
}

impl Demand {
    pub fn replace_all(&self, pods: BTreeMap<PodUid, PodDemand>) {
        *self.pods.lock() = Some(pods);
        self.changed.notify_one();
    }

    pub fn set(&self, uid: &PodUid, demand: Option<PodDemand>) {
        let mut pods = self.pods.lock();
        let Some(pods) = pods.as_mut().filter(|pods| pods.get(uid) != demand.as_ref()) else { return };
        match demand {
            Some(demand) => pods.insert(uid.clone(), demand),
            None => pods.remove(uid),
        };
        self.changed.notify_one();
    }

    /// The pods that are bound to a group's Nodes, with a worker or not.
    pub fn bound_to(&self, group: &str) -> BTreeSet<PodUid> {
        let is_bound =
            |demand: &PodDemand| matches!(demand, PodDemand::Bound { node, .. } if node_group(node) == group);
        self.pods.lock().iter().flatten().filter(|(_, demand)| is_bound(demand)).map(|(uid, _)| uid.clone()).collect()
    }

    pub(super) fn summary(&self) -> Option<Summary> {
        let (mut summary, mut waiting) = (Summary::default(), Vec::new());
        for demand in self.pods.lock().as_ref()?.values() {
            match demand {
                PodDemand::Unschedulable(pod) => waiting.push(pod.clone()),
                PodDemand::Bound { node, usage } => {
                    let total = summary.by_node.entry(node.clone()).or_default();
                    add(&mut total.requests, &usage.requests);
                    (total.unfinished, total.all) = (total.unfinished + usage.unfinished, total.all + usage.all);
                }
            }
        }
        waiting.sort_by_key(|it| it.order);
        for Unschedulable { pod, needs, .. } in waiting.iter().map(Arc::as_ref) {
            match summary.queues.iter_mut().find(|queue| queue.needs == *needs) {
                Some(queue) => queue.pods.push(pod.clone()),
                None => summary.queues.push(Queue { needs: needs.clone(), pods: vec![pod.clone()] }),
            }
        }
        Some(summary)
    }
}
