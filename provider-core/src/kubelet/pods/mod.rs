//! Gives each pod a worker, and wakes it when the API server or the provider reports a change.

mod context;
mod store;
mod worker;
mod writer;

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::StreamExt;
use futures::future::OptionFuture;
use kube::Api;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

pub(super) use self::context::WorkerContext;
use self::store::PodEntry;
pub(super) use self::store::PodStore;
use self::worker::Worker;
pub(super) use self::worker::is_of_daemon_set;
use super::inputs::Environment;
use super::node::NodeState;
use super::observed::ObservedPod;
use crate::pod::{LifecycleError, PodNotice, node_name};
use crate::requests::RETRY;
use crate::watch::{Change, Watch};
use crate::{PodUid, error_chain, pass_on_panic};

/// Passes the provider's notices on to workers and the event recorder.
pub(super) async fn relay_notices(context: Arc<WorkerContext>) {
    let mut backoff = RETRY;
    loop {
        let mut notices = context.provider.watch_pods();
        context.store.entries().iter().for_each(|entry| entry.wake.notify_one());
        while let Some(notice) = notices.next().await {
            backoff = RETRY;
            let (PodNotice::Changed(uid) | PodNotice::Event(uid, _)) = &notice;
            match (context.store.get(uid), notice) {
                (Some(entry), PodNotice::Changed(_)) => entry.wake.notify_one(),
                (Some(entry), PodNotice::Event(_, event)) => context.record(&entry.read().pod, event),
                (None, _) => {}
            }
            tokio::task::consume_budget().await;
        }
        backoff.wait().await;
    }
}

/// Watches the pods of one node, and adds its name to `listed` once it has seen them all.
///
/// While the node is not registered it accepts no new pod. It still syncs those that it has, to free their machines.
pub(super) async fn serve_node(
    context: Arc<WorkerContext>,
    name: String,
    environment: Arc<Environment>,
    mut state: watch::Receiver<NodeState>,
    listed: watch::Sender<BTreeSet<String>>,
) {
    // Until then the name might be that of a real node, whose pods are not ours to run.
    let Ok(()) = state.wait_for(NodeState::is_registered).await.map(drop) else { return };
    let mut node = NodeWorkers { context, name, environment, is_ours: true, workers: JoinSet::new() };
    let mut changes = node.watch();
    let mut orphan_check_at = None;
    let mut backoff = RETRY;
    loop {
        tokio::select! {
            biased;
            Some(ended) = node.workers.join_next() => pass_on_panic(ended),
            Ok(()) = state.changed() => {
                node.is_ours = state.borrow_and_update().is_registered();
                if node.is_ours {
                    // A new listing brings the pods that were skipped.
                    changes = node.watch();
                }
            }
            Some(()) = OptionFuture::from(orphan_check_at.map(sleep_until)) => {
                orphan_check_at = node.stop_orphans().await.err().map(|error| {
                    tracing::warn!(error = error_chain(&error), "cannot list the provider's pods");
                    Instant::now() + backoff.step()
                });
            }
            change = changes.next() => match change {
                Change::Listed(pods) => {
                    node.replace_all(pods);
                    listed.send_if_modified(|nodes| nodes.insert(node.name.clone()));
                    orphan_check_at = node.is_ours.then(Instant::now);
                }
                Change::Applied(pod) => drop(node.upsert(pod, PodEntry::update)),
                Change::Deleted(pod) => {
                    if let Some(entry) = PodUid::of(&pod.pod).ok().and_then(|uid| node.context.store.get(&uid)) {
                        entry.mark_gone();
                        entry.update(pod);
                    }
                }
                Change::Failed(error) => tracing::warn!(node = node.name, error, "the watch of the node's pods failed"),
            }
        }
    }
}

struct NodeWorkers {
    context: Arc<WorkerContext>,
    name: String,
    environment: Arc<Environment>,
    /// False while the name is someone else's.
    is_ours: bool,
    workers: JoinSet<()>,
}

impl NodeWorkers {
    fn watch(&self) -> Watch<ObservedPod, ObservedPod> {
        Watch::new(Api::all(self.context.client.clone()), Some(format!("spec.nodeName={}", self.name)), |pod| pod)
    }

    fn upsert(&mut self, pod: ObservedPod, update: fn(&PodEntry, ObservedPod)) -> Option<PodUid> {
        let uid = PodUid::of(&pod.pod).inspect_err(|error| tracing::warn!(%error, "ignoring a pod")).ok()?;
        match self.context.store.get(&uid) {
            Some(entry) => update(&entry, pod),
            None if !self.is_ours => {}
            None => {
                let entry = self.context.store.insert(uid.clone(), pod);
                self.workers.spawn(Worker::new(self.context.clone(), self.environment.clone(), entry).run());
            }
        }
        Some(uid)
    }

    fn replace_all(&mut self, pods: Vec<ObservedPod>) {
        let present: BTreeSet<_> =
            pods.into_iter().filter_map(|pod| self.upsert(pod, PodEntry::update_from_list)).collect();
        for entry in self.context.store.entries() {
            if !present.contains(&entry.uid) && node_name(&entry.read().pod) == self.name {
                entry.mark_gone();
            }
        }
    }

    /// Stops what the provider still runs of pods that were deleted while no kubelet watched.
    async fn stop_orphans(&mut self) -> Result<(), LifecycleError> {
        for pod in self.context.provider.list_pods().await? {
            let Ok(uid) = PodUid::of(&pod) else { continue };
            if node_name(&pod) == self.name && self.context.store.get(&uid).is_none() {
                let entry = self.context.store.insert(uid, pod.into());
                entry.mark_gone();
                self.workers.spawn(Worker::new(self.context.clone(), self.environment.clone(), entry).run());
            }
        }
        Ok(())
    }
}
