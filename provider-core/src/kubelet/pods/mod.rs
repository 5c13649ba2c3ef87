//! Gives each pod a worker, and wakes it when the API server or the provider has news.

mod store;
mod worker;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

pub(super) use self::store::PodStore;
use self::store::{Slot, node_of, slim};
use self::worker::Worker;
pub(super) use self::worker::is_of_daemon_set;
use super::inputs::{Environment, InputStore};
use super::metrics::Metrics;
use super::node::NodeState;
use crate::events::{self, Recorder};
use crate::pod::{LifecycleError, PodEvent, PodNotice};
use crate::requests::{Lane, RETRY};
use crate::watch::{Change, Watch};
use crate::{Clock, PodLifecycle, PodUid, error_chain, pass_on_panic};

/// What all workers share.
pub(super) struct Context {
    pub(super) client: Client,
    pub(super) provider: Arc<dyn PodLifecycle>,
    pub(super) clock: Clock,
    pub(super) recorder: Recorder,
    pub(super) lane: Lane,
    pub(super) inputs: InputStore,
    /// By node name.
    pub(super) environments: BTreeMap<String, Arc<Environment>>,
    pub(super) store: Arc<PodStore>,
    pub(super) metrics: Metrics,
}

impl Context {
    fn record(&self, pod: &Pod, event: PodEvent) {
        let mut object = events::reference(pod);
        object.field_path = event.container.and_then(|name| field_path(pod, &name));
        self.recorder.record(object, event.kind, event.cause);
    }
}

fn field_path(pod: &Pod, name: &str) -> Option<String> {
    let spec = pod.spec.as_ref()?;
    let lists = [
        ("containers", spec.containers.iter().any(|container| container.name == name)),
        ("initContainers", spec.init_containers.iter().flatten().any(|container| container.name == name)),
        ("ephemeralContainers", spec.ephemeral_containers.iter().flatten().any(|container| container.name == name)),
    ];
    lists.into_iter().find(|(_, has_it)| *has_it).map(|(list, _)| format!("spec.{list}{{{name}}}"))
}

/// Passes the provider's notices on to workers and the event recorder.
pub(super) async fn relay_notices(context: Arc<Context>) {
    let mut backoff = RETRY;
    loop {
        let mut notices = context.provider.watch_pods();
        context.store.slots().iter().for_each(|slot| slot.wake.notify_one());
        while let Some(notice) = notices.next().await {
            backoff = RETRY;
            match notice {
                PodNotice::Changed(uid) => {
                    if let Some(slot) = context.store.get(&uid) {
                        slot.wake.notify_one();
                    }
                }
                PodNotice::Event(uid, event) => {
                    if let Some(slot) = context.store.get(&uid) {
                        context.record(&slot.read().pod, event);
                    }
                }
            }
            tokio::task::consume_budget().await;
        }
        backoff.wait().await;
    }
}

/// Watches the pods of one node, and calls `listed` once it has seen them all.
///
/// While the node is not registered it takes on no pod. It still follows those that it has, so that their machines are freed.
pub(super) async fn serve_node(
    context: Arc<Context>,
    name: String,
    mut state: watch::Receiver<NodeState>,
    listed: impl Fn(),
) {
    let Some(environment) = context.environments.get(&name).cloned() else { return };
    let is_ours = state.borrow_and_update().is_registered();
    let mut node = NodePods { context, name, environment, is_ours, workers: JoinSet::new() };
    let mut changes = node.watch();
    let mut sweep_at = None;
    let mut backoff = RETRY;
    loop {
        tokio::select! {
            biased;
            Some(ended) = node.workers.join_next() => pass_on_panic(ended),
            Ok(()) = state.changed() => {
                node.is_ours = state.borrow_and_update().is_registered();
                if node.is_ours {
                    // A new listing brings the pods that were passed over.
                    changes = node.watch();
                }
            }
            () = sleep_until_some(sweep_at) => {
                sweep_at = node.stop_strays().await.err().map(|error| {
                    tracing::warn!(error = error_chain(&error), "cannot list the provider's pods");
                    Instant::now() + backoff.step()
                });
            }
            change = changes.next() => match change {
                Change::Listed(pods) => {
                    node.replace_all(pods);
                    listed();
                    sweep_at = node.is_ours.then(Instant::now);
                }
                Change::Applied(pod) => drop(node.take(pod, Slot::offer)),
                Change::Deleted(pod) => {
                    if let Some(slot) = PodUid::of(&pod).ok().and_then(|uid| node.context.store.get(&uid)) {
                        slot.mark_gone();
                        slot.offer(pod);
                    }
                }
                Change::Failed(error) => tracing::warn!(node = node.name, error, "the watch of the node's pods failed"),
            }
        }
    }
}

async fn sleep_until_some(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

struct NodePods {
    context: Arc<Context>,
    name: String,
    environment: Arc<Environment>,
    /// False while the name is someone else's.
    is_ours: bool,
    workers: JoinSet<()>,
}

impl NodePods {
    fn watch(&self) -> Watch<Pod, Arc<Pod>> {
        Watch::new(Api::all(self.context.client.clone()), Some(format!("spec.nodeName={}", self.name)), slim)
    }

    fn take(&mut self, pod: Arc<Pod>, offer: fn(&Slot, Arc<Pod>)) -> Option<PodUid> {
        let uid = PodUid::of(&pod).inspect_err(|error| tracing::warn!(%error, "ignoring a pod")).ok()?;
        match self.context.store.get(&uid) {
            Some(slot) => offer(&slot, pod),
            None if !self.is_ours => {}
            None => {
                let slot = self.context.store.insert(uid.clone(), pod);
                self.workers.spawn(Worker::new(self.context.clone(), self.environment.clone(), slot).run());
            }
        }
        Some(uid)
    }

    fn replace_all(&mut self, pods: Vec<Arc<Pod>>) {
        let present: BTreeSet<_> = pods.into_iter().filter_map(|pod| self.take(pod, Slot::offer_listed)).collect();
        for slot in self.context.store.slots() {
            if !present.contains(&slot.uid) && node_of(&slot.read().pod) == self.name {
                slot.mark_gone();
            }
        }
    }

    /// Stops what the provider still runs of pods that were deleted while no kubelet watched.
    async fn stop_strays(&mut self) -> Result<(), LifecycleError> {
        for pod in self.context.provider.list_pods().await? {
            let Ok(uid) = PodUid::of(&pod) else { continue };
            if node_of(&pod) == self.name && self.context.store.get(&uid).is_none() {
                let slot = self.context.store.insert(uid, pod);
                slot.mark_gone();
                self.workers.spawn(Worker::new(self.context.clone(), self.environment.clone(), slot).run());
            }
        }
        Ok(())
    }
}
