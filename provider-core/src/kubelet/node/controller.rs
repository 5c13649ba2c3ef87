//! Keeps the Nodes of all groups as their plans say.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{self, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::demand::{Demand, Queue, Summary};
use super::group::{self, Answer, GroupPlan, Situation};
use super::ownership::{is_cordoned, other_owner};
use super::passed_over::PassedOver;
use super::plan::{HEARTBEAT, Wanted};
use super::registration::{apply_csi_node, delete_if_empty, register, tolerate_mac};
use super::state::{REQUEST_TIMEOUT, Registered};
use crate::events::Recorder;
use crate::kubelet::resources::amount;
use crate::pod::{Cause, EventKind};
use crate::requests::{RETRY, within};
use crate::watch::{Change, Watch};
use crate::{Clock, NodeTopology, VirtualNode, error_chain, node_group};

/// The least time between two passes, so that two writers that disagree cannot flood the API server.
const PASS_INTERVAL: Duration = Duration::from_millis(250);
/// The most, and the time that a cordoned Node waits for a pod that was scheduled just before.
const TICK: Duration = Duration::from_secs(5);
/// How long an extra Node stays empty, and a Node larger than need be.
const SURPLUS_FOR: Duration = Duration::from_secs(60);
/// Time for the scheduler to try again after the Nodes have grown.
const SETTLING: Duration = Duration::from_secs(3);
const CSI_NODE_RETRY: Duration = Duration::from_secs(15);
const CONCURRENCY: usize = 8;

pub(in crate::kubelet) struct NodeController {
    pub client: Client,
    pub groups: Vec<VirtualNode>,
    pub release: Option<String>,
    pub address: Option<IpAddr>,
    pub max_nodes: usize,
    pub clock: Clock,
    pub recorder: Recorder,
    pub demand: Arc<Demand>,
    pub registered: watch::Sender<Registered>,
}

#[derive(Default)]
struct State {
    found: BTreeMap<String, Node>,
    topologies: BTreeMap<String, NodeTopology>,
    /// The API server's, and when it was asked.
    version: (Option<String>, Option<Instant>),
    /// By Node.
    surplus_since: BTreeMap<String, Instant>,
    cordoned_since: BTreeMap<String, Instant>,
    /// By the Node's UID: when its CSINode is written next.
    csi_node_due: BTreeMap<String, Instant>,
    /// By group.
    short_at: BTreeMap<String, Instant>,
    shrunk_at: Option<Instant>,
    passed_over: PassedOver,
    /// By the pod's UID.
    told: BTreeMap<Option<String>, Cause>,
}

impl NodeController {
    pub async fn run(self, topologies: BTreeMap<String, BoxFuture<'static, NodeTopology>>) {
        let names: Vec<_> = self.groups.iter().map(|group| group.name.clone()).collect();
        let ours =
            move |node: Node| Some(node).filter(|node| names.iter().any(|name| name == node_group(&node.name_any())));
        let mut changes = Watch::new(Api::all(self.client.clone()), None, ours);
        let mut look_ups: FuturesUnordered<_> =
            topologies.into_iter().map(|(name, it)| it.map(|it| (name, it))).collect();
        let (mut state, began, mut backoff) = (State::default(), Instant::now(), RETRY);
        // No pass is made before the Nodes have been listed.
        let (mut earliest, mut due) = (began, None::<Instant>);
        loop {
            tokio::select! {
                biased;
                Some((group, topology)) = look_ups.next() => drop(state.topologies.insert(group, topology)),
                change = changes.next() => match change {
                    Change::Listed(all) => {
                        state.found.clear();
                        all.into_iter().flatten().for_each(|node| state.observe(node));
                        due = Some(earliest);
                    }
                    Change::Applied(Some(node)) => state.observe(node),
                    Change::Deleted(Some(node)) => state.found.retain(|_, known| known.uid() != node.uid()),
                    Change::Applied(None) | Change::Deleted(None) => continue,
                    Change::Failed(error) => tracing::warn!(error, "the watch of the Nodes failed"),
                },
                () = sleep_until(due.unwrap_or(began)), if due.is_some() => {
                    let turn = (began.elapsed().as_secs() / TICK.as_secs()) as usize;
                    let has_failed = self.pass(&mut state, turn).boxed().await;
                    let pause = if has_failed { backoff.step().min(TICK) } else { TICK };
                    if !has_failed {
                        backoff = RETRY;
                    }
                    (earliest, due) = (Instant::now() + PASS_INTERVAL, Some(Instant::now() + pause));
                    continue;
                }
                () = self.demand.changed.notified() => {}
            }
            due = due.map(|due| due.min(earliest));
        }
    }

    /// Returns whether a request failed.
    async fn pass(&self, state: &mut State, turn: usize) -> bool {
        if state.version.1.is_none_or(|asked| asked.elapsed() >= HEARTBEAT) {
            let version = within(REQUEST_TIMEOUT, self.client.apiserver_version()).await.ok().map(|it| it.git_version);
            state.version = (version.or(state.version.0.take()), Some(Instant::now()));
        }
        let (demand, mut has_failed) = (self.demand.summary(), false);
        let may_shrink = demand.is_some() && state.shrunk_at.is_none_or(|at| at.elapsed() >= SURPLUS_FOR);
        state.shrunk_at = may_shrink.then(Instant::now).or(state.shrunk_at);
        let (mut registered, mut answers) = (Registered::default(), Vec::new());
        let queues = demand.as_ref().map_or(&[][..], |demand| &demand.queues);
        let (passed_over, mut kept) = (state.passed_over.paused(Instant::now()), vec![BTreeSet::new(); queues.len()]);
        for group in &self.groups {
            let owner =
                |state: &State| state.found.get(&group.name).and_then(|it| other_owner(it, self.release.as_deref()));
            if owner(state).is_none() {
                let plan = group::plan(&Situation {
                    group,
                    all_groups: &self.groups,
                    topology: state.topologies.get(&group.name),
                    found: &state.found,
                    demand: demand.as_ref(),
                    passed_over: &passed_over,
                    max_nodes: self.max_nodes,
                    may_add: state.short_at.get(&group.name).is_none_or(|at| at.elapsed() >= SETTLING),
                    may_shrink,
                    turn,
                });
                state.short_at.extend(plan.is_short.then(|| (group.name.clone(), Instant::now())));
                has_failed |= self.apply(state, group, &plan, demand.is_some()).await;
                for (Queue { needs, .. }, kept) in queues.iter().zip(&mut kept) {
                    let empty =
                        plan.members.iter().map(|(it, _)| it).filter(|it| it.is_reserved && it.usage.unfinished == 0);
                    kept.extend(empty.filter(|it| it.suits(needs) && it.has_room_for(needs)).map(|it| it.name.clone()));
                }
                answers.push(plan.answers);
            }
            let is_ours = |(name, node): &(&String, &Node)| {
                node_group(name) == group.name && (**name == group.name || other_owner(node, None).is_none())
            };
            match owner(state) {
                None => registered.uids.extend(
                    state.found.iter().filter(is_ours).filter_map(|(name, it)| Some((name.clone(), it.uid()?))),
                ),
                Some(owner) if !self.registered.borrow().absent_groups.contains(&group.name) => {
                    let advice = "give the virtual node another name, or delete that Node";
                    tracing::warn!(node = group.name, "a Node of this name belongs to {owner}; {advice}");
                }
                Some(_) => {}
            }
            if owner(state).is_some() || group.is_draining && !state.found.contains_key(&group.name) {
                registered.absent_groups.insert(group.name.clone());
            }
        }
        let pods = || queues.iter().zip(&kept).flat_map(|(queue, kept)| queue.pods.iter().map(move |pod| (pod, kept)));
        state.passed_over.observe(pods().filter_map(|(pod, kept)| Some((pod.uid.as_deref()?, kept))), Instant::now());
        let newly = &state.passed_over.paused(Instant::now()) - &passed_over;
        for (pod, _) in pods().filter(|(pod, _)| pod.uid.as_ref().is_some_and(|uid| newly.contains(uid))) {
            let message =
                "The scheduler has not put the pod on an empty Node either, so more would not help; see its events";
            self.recorder.record(pod.clone(), EventKind::Warning, Cause::new("NoVirtualNodeFits", message));
        }
        self.registered.send_if_modified(|old| std::mem::replace(old, registered.clone()) != registered);
        self.keep_csi_nodes(state, &registered).await;
        has_failed | self.answer(state, &demand.unwrap_or_default(), &answers).await
    }

    async fn keep_csi_nodes(&self, state: &mut State, registered: &Registered) {
        let State { found, topologies, csi_node_due, .. } = state;
        let (now, mut earlier, mut writes) = (Instant::now(), std::mem::take(csi_node_due), Vec::new());
        for (name, uid) in &registered.uids {
            let topology = topologies.get(node_group(name)).filter(|it| !it.csi_drivers.is_empty());
            match (earlier.remove(uid).filter(|due| *due > now), found.get(name), topology) {
                (Some(due), ..) => drop(csi_node_due.insert(uid.clone(), due)),
                (None, Some(node), Some(topology)) => {
                    writes.push(apply_csi_node(&self.client, node, topology).map(move |it| (name, uid, it)).boxed());
                }
                _ => {}
            }
        }
        for (node, uid, outcome) in stream::iter(writes).buffer_unordered(CONCURRENCY).collect::<Vec<_>>().await {
            if let Err(error) = &outcome {
                tracing::warn!(node, error = error_chain(error), "cannot write the CSINode, which new claims need");
            }
            csi_node_due.insert(uid.clone(), now + if outcome.is_ok() { HEARTBEAT } else { CSI_NODE_RETRY });
        }
    }

    async fn apply(&self, state: &mut State, group: &VirtualNode, plan: &GroupPlan, knows_pods: bool) -> bool {
        let (api, now, mut has_failed) = (Api::all(self.client.clone()), Instant::now(), false);
        let (mut writes, mut deletions, version) = ([Vec::new(), Vec::new()], Vec::new(), state.version.0.clone());
        for (member, allocatable) in &plan.members {
            let (name, current) = (&member.name, state.found.get(&member.name).cloned());
            let is_first = *name == group.name;
            if !is_first && current.as_ref().is_some_and(|node| other_owner(node, None).is_some()) {
                continue;
            }
            // The others are found by way of the first, so it goes last.
            let is_surplus = knows_pods && member.is_surplus() && !(is_first && plan.members.len() > 1);
            let is_leaving = has_held(&mut state.surplus_since, name, is_surplus, SURPLUS_FOR, now);
            let is_closed =
                is_surplus && (is_leaving || member.is_retired) && current.as_ref().is_some_and(is_cordoned);
            if has_held(&mut state.cordoned_since, name, is_closed, TICK, now) {
                deletions.extend(current);
                continue;
            }
            let wanted = Wanted {
                group,
                member,
                allocatable,
                topology: state.topologies.get(&group.name),
                release: self.release.as_deref().filter(|_| is_first),
                is_cordoned: is_leaving || member.is_retired,
                address: self.address,
                api_version: version.as_deref(),
                now: self.clock.now(),
            };
            // A share of a configured capacity is taken from one Node before it is given to another.
            let gains = group.capacity.keys().any(|it| amount(allocatable, it) > amount(&member.allocatable, it));
            writes[usize::from(gains)].push((wanted, current));
        }
        let mut written = Vec::new();
        for batch in writes {
            let writes = batch.into_iter().map(|(wanted, mut current)| {
                let api = &api;
                async move { (register(api, &wanted, &mut current).await, wanted.member.name.clone(), current) }.boxed()
            });
            written
                .extend(stream::iter(Vec::from_iter(writes)).buffer_unordered(CONCURRENCY).collect::<Vec<_>>().await);
        }
        for (outcome, node, current) in written {
            // The control plane writes to a new Node too.
            if let Some(error) = outcome.as_ref().err().filter(|error| error.code() != Some(409)) {
                tracing::warn!(node, error = error_chain(error), "cannot register the node");
            }
            has_failed |= outcome.is_err();
            state.found.remove(&node);
            current.into_iter().for_each(|node| state.observe(node));
        }
        for node in deletions {
            match delete_if_empty(&self.client, &node).await {
                Ok(is_gone) => state.found.retain(|name, _| !is_gone || *name != node.name_any()),
                Err(error) => {
                    tracing::warn!(node = node.name_any(), error = error_chain(&error), "cannot delete the node")
                }
            }
        }
        let State { found, surplus_since, cordoned_since, .. } = state;
        [surplus_since, cordoned_since].into_iter().for_each(|times| times.retain(|name, _| found.contains_key(name)));
        has_failed
    }

    /// Tells the pods that are meant for virtual nodes why no group takes them.
    async fn answer(&self, state: &mut State, demand: &Summary, answers: &[Vec<Answer>]) -> bool {
        let (mut told, mut has_failed) = (BTreeMap::new(), false);
        for (index, queue) in demand.queues.iter().enumerate() {
            let answers: Vec<_> = answers.iter().filter_map(|of_group| of_group.get(index)).collect();
            for pod in queue.pods.iter().filter(|_| answers.contains(&&Answer::NeedsToleration)) {
                if let Err(error) = tolerate_mac(&self.client, pod, &queue.needs.tolerations).await {
                    tracing::warn!(pod = pod.name, error = error_chain(&error), "cannot let the pod tolerate a Mac");
                    has_failed = true;
                }
            }
            let refusal =
                |answer: &&Answer| if let Answer::Refused(cause) = answer { Some(cause.clone()) } else { None };
            let mut causes: Vec<_> = answers.iter().map(refusal).collect::<Option<_>>().unwrap_or_default();
            causes.sort_by_key(|cause| cause.reason != "NodeLimitReached");
            let Some(first) = causes.first() else { continue };
            if first.reason != "NodeLimitReached" && !queue.needs.selection.selects("type", "virtual-kubelet") {
                continue;
            }
            let cause = Cause::new(&first.reason, Vec::from_iter(causes.iter().map(|it| &*it.message)).join("; "));
            for pod in &queue.pods {
                if state.told.get(&pod.uid) != Some(&cause) {
                    self.recorder.record(pod.clone(), EventKind::Warning, cause.clone());
                }
                told.insert(pod.uid.clone(), cause.clone());
            }
        }
        state.told = told;
        has_failed
    }
}

impl State {
    /// The watch lags behind the replies to our own writes.
    fn observe(&mut self, mut node: Node) {
        let version = |node: &Node| node.metadata.resource_version.as_deref()?.parse::<u128>().ok();
        if self.found.get(&node.name_any()).is_none_or(|known| version(known) <= version(&node)) {
            node.metadata.managed_fields = None;
            self.found.insert(node.name_any(), node);
        }
    }
}

/// Whether something has held of a Node, without a break, for `time`.
fn has_held(since: &mut BTreeMap<String, Instant>, node: &str, holds: bool, time: Duration, now: Instant) -> bool {
    if !holds {
        since.remove(node);
    }
    holds && now >= *since.entry(node.to_owned()).or_insert(now) + time
}
