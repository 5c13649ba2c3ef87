//! Finds the pods that run on ordinary nodes without the groups of their policies.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};
use kube::api::{ObjectMeta, PartialObjectMeta};
use kube::{Api, Client, ResourceExt};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use provider_core::events::{self, Cause, EventKind, Recorder};
use provider_core::policy::Policies;
use provider_core::{Change, GroupSource, Watch, watch_config};
use tokio::time::{Instant, sleep_until};

use super::decide;
use crate::POD_ENI_RESOURCE;

const LIVE_PODS: &str = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";
/// On the others, a pod gets its groups without a branch interface.
const ORDINARY_NODES: &str = "type!=virtual-kubelet,eks.amazonaws.com/compute-type!=fargate";
/// The least time between two passes over all pods.
const SPACING: Duration = Duration::from_secs(1);

/// Reports each pod on an ordinary node that a policy selects but that requests no branch interface, because it is
/// older than the policy or than its labels.
///
/// It lists and watches pods and nodes. One replica should run it.
#[derive(Clone)]
pub struct MissingBranchAudit {
    policies: Policies,
    count: Gauge,
}

impl MissingBranchAudit {
    /// Checks pods against `policies`, which the caller runs.
    pub fn new(policies: Policies) -> Self {
        Self { policies, count: Gauge::default() }
    }

    /// Adds the number of such pods to `registry`.
    pub fn register_metrics(&self, registry: &mut Registry) {
        let help = "Pods on ordinary nodes that a policy selects but that request no branch interface";
        registry.register("pods_missing_security_groups", help, self.count.clone());
    }

    /// Gives each such pod a Warning event, until dropped.
    pub async fn run(&self, client: Client, recorder: &Recorder) -> Infallible {
        let mut pods = Watch::new(Api::<Pod>::all(client.clone()), Some(LIVE_PODS.to_owned()), candidate);
        let nodes = Api::<PartialObjectMeta<Node>>::all(client);
        let mut nodes = Watch::selecting(nodes, watch_config().labels(ORDINARY_NODES), |node| node.name_any());
        let mut changes = self.policies.changes();
        let (mut state, mut earliest) = (AuditState::default(), Instant::now());
        loop {
            let to_check = tokio::select! {
                biased;
                () = sleep_until(earliest), if state.is_due => {
                    (state.is_due, earliest) = (false, Instant::now() + SPACING);
                    state.pods.keys().chain(&state.reported).cloned().collect()
                }
                Ok(()) = changes.changed() => {
                    state.is_due = true;
                    continue;
                }
                change = nodes.next() => {
                    state.apply_nodes(change);
                    continue;
                }
                change = pods.next() => Vec::from_iter(state.apply_pods(change)),
            };
            to_check.into_iter().for_each(|uid| state.check(uid, &self.policies, recorder));
            self.count.set(state.reported.len() as i64);
        }
    }
}

#[derive(Default)]
struct AuditState {
    /// The pods that lack a request, by UID.
    pods: BTreeMap<String, Box<Pod>>,
    nodes: BTreeSet<String>,
    reported: BTreeSet<String>,
    /// Whether all pods are to be checked again.
    is_due: bool,
}

impl AuditState {
    fn apply_nodes(&mut self, change: Change<String>) {
        match change {
            Change::Listed(all) => (self.nodes, self.is_due) = (all.into_iter().collect(), true),
            Change::Applied(name) => self.is_due |= self.nodes.insert(name),
            Change::Deleted(name) => self.is_due |= self.nodes.remove(&name),
            Change::Failed(error) => tracing::warn!(error, "cannot watch nodes"),
        }
    }

    /// Returns the UID of a pod that is to be checked at once.
    fn apply_pods(&mut self, change: Change<Option<(String, Box<Pod>)>>) -> Option<String> {
        match change {
            Change::Listed(all) => (self.pods, self.is_due) = (all.into_iter().flatten().collect(), true),
            Change::Applied(pod) => {
                let (uid, pod) = pod?;
                self.pods.insert(uid.clone(), pod);
                return Some(uid);
            }
            Change::Deleted(pod) => return pod.and_then(|(uid, _)| self.pods.remove(&uid).and(Some(uid))),
            Change::Failed(error) => tracing::warn!(error, "cannot watch pods"),
        }
        None
    }

    fn check(&mut self, uid: String, policies: &Policies, recorder: &Recorder) {
        let Self { pods, nodes, reported, .. } = self;
        let lacks_groups = |pod: &&Pod| {
            let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
            node.is_some_and(|node| nodes.contains(node)) && policies.selects(pod) == Some(true)
        };
        let Some(pod) = pods.get(&uid).map(Box::as_ref).filter(lacks_groups) else {
            reported.remove(&uid);
            return;
        };
        if reported.insert(uid) {
            let message = format!(
                "A SecurityGroupPolicy selects this pod, but it has its node's security groups, as its first container \
                 does not request {POD_ENI_RESOURCE}. It was not selected when it was made. \
                 Recreate the pod."
            );
            let cause = Cause::new("SecurityGroupsNotApplied", message);
            recorder.record(events::reference(pod), EventKind::Warning, cause);
        }
    }
}

/// The UID of a pod that lacks a request, and as much of it as policies look at.
fn candidate(pod: Pod) -> Option<(String, Box<Pod>)> {
    let Pod { metadata, spec, .. } = Some(pod).filter(decide::lacks_request)?;
    let ObjectMeta { name, namespace, uid, labels, .. } = metadata;
    let PodSpec { node_name, service_account_name, .. } = spec?;
    let metadata = ObjectMeta { name, namespace, uid: uid.clone(), labels, ..Default::default() };
    let spec = Some(PodSpec { node_name, service_account_name, ..Default::default() });
    Some((uid?, Box::new(Pod { metadata, spec, status: None })))
}
