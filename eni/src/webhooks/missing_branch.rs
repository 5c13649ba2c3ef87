//! Finds the pods that run on ordinary nodes without the groups of their policies.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};
use kube::api::{ObjectMeta, PartialObjectMeta};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Event, watcher};
use kube::{Api, Client, ResourceExt};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use provider_core::events::{self, Cause, EventKind, Recorder};
use provider_core::policy::Policies;
use provider_core::{GroupSource, error_chain, watch_config};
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
    /// Goes by `policies`, which the caller runs.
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
        let pods = watcher(Api::<Pod>::all(client.clone()), watch_config().fields(LIVE_PODS));
        let nodes = watcher(Api::<PartialObjectMeta<Node>>::all(client), watch_config().labels(ORDINARY_NODES));
        let (mut pods, mut nodes) = (pin!(pods.default_backoff()), pin!(nodes.default_backoff()));
        let mut changes = self.policies.changes();
        let mut view = View { policies: &self.policies, recorder, state: State::default() };
        let mut earliest = Instant::now();
        loop {
            tokio::select! {
                biased;
                () = sleep_until(earliest), if view.state.is_due => {
                    view.check_all();
                    earliest = Instant::now() + SPACING;
                }
                Ok(()) = changes.changed() => view.state.is_due = true,
                Some(event) = nodes.next() => match event {
                    Ok(event) => view.node_event(event),
                    Err(error) => tracing::warn!(error = error_chain(&error), "cannot watch nodes"),
                },
                Some(event) = pods.next() => match event {
                    Ok(event) => view.pod_event(event),
                    Err(error) => tracing::warn!(error = error_chain(&error), "cannot watch pods"),
                },
            }
            self.count.set(view.state.slipped.len() as i64);
        }
    }
}

struct View<'a> {
    policies: &'a Policies,
    recorder: &'a Recorder,
    state: State,
}

#[derive(Default)]
struct State {
    /// The pods that lack a request, by UID.
    pods: BTreeMap<String, Box<Pod>>,
    relisted_pods: BTreeMap<String, Box<Pod>>,
    nodes: BTreeSet<String>,
    relisted_nodes: BTreeSet<String>,
    slipped: BTreeSet<String>,
    is_due: bool,
}

impl View<'_> {
    fn node_event(&mut self, event: Event<PartialObjectMeta<Node>>) {
        let state = &mut self.state;
        match event {
            Event::Init => state.relisted_nodes.clear(),
            Event::InitApply(node) => drop(state.relisted_nodes.insert(node.name_any())),
            Event::InitDone => (state.nodes, state.is_due) = (std::mem::take(&mut state.relisted_nodes), true),
            Event::Apply(node) => state.is_due |= state.nodes.insert(node.name_any()),
            Event::Delete(node) => state.is_due |= state.nodes.remove(&node.name_any()),
        }
    }

    fn pod_event(&mut self, event: Event<Pod>) {
        let state = &mut self.state;
        match event {
            Event::Init => state.relisted_pods.clear(),
            Event::InitApply(pod) => state.relisted_pods.extend(candidate(pod)),
            Event::InitDone => (state.pods, state.is_due) = (std::mem::take(&mut state.relisted_pods), true),
            Event::Apply(pod) => {
                if let Some((uid, pod)) = candidate(pod) {
                    state.pods.insert(uid.clone(), pod);
                    self.check(uid);
                }
            }
            Event::Delete(pod) => {
                let uid = pod.uid().unwrap_or_default();
                state.pods.remove(&uid);
                state.slipped.remove(&uid);
            }
        }
    }

    fn check_all(&mut self) {
        self.state.is_due = false;
        let uids: Vec<_> = self.state.pods.keys().chain(&self.state.slipped).cloned().collect();
        uids.into_iter().for_each(|uid| self.check(uid));
    }

    fn check(&mut self, uid: String) {
        let State { pods, nodes, slipped, .. } = &mut self.state;
        let has_slipped = |pod: &&Pod| {
            let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
            node.is_some_and(|node| nodes.contains(node)) && self.policies.selects(pod) == Some(true)
        };
        let Some(pod) = pods.get(&uid).map(Box::as_ref).filter(has_slipped) else {
            slipped.remove(&uid);
            return;
        };
        if slipped.insert(uid) {
            let message = format!(
                "A SecurityGroupPolicy selects this pod, but it has its node's security groups, as its first container \
                 does not request {POD_ENI_RESOURCE}. It was not selected when it was made. \
                 Recreate the pod."
            );
            let cause = Cause::new("SecurityGroupsNotApplied", message);
            self.recorder.record(events::reference(pod), EventKind::Warning, cause);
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
