//! Gives each pod a worker, and wakes it when the API server or the provider reports a change.

mod context;
mod store;
mod worker;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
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
use super::node::{Demand, PodDemand, Registered};
use super::observed::ObservedPod;
use crate::pod::{LifecycleError, PodNotice, node_name};
use crate::requests::RETRY;
use crate::watch::{Change, Watch};
use crate::{PodUid, error_chain, node_group, pass_on_panic};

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

/// What the watch keeps of a pod.
struct Seen {
    uid: PodUid,
    demand: Option<PodDemand>,
    /// If it is bound to one of our groups.
    pod: Option<ObservedPod>,
}

/// The one watch of pods. No field selector can name a group's Nodes, so it gets all pods and keeps few.
///
/// A pod whose Node is not registered is held back, as the name might be that of a real node. One that has been taken on
/// is still synced, to free its machine.
pub(super) struct PodWatch {
    pub context: Arc<WorkerContext>,
    /// By group.
    pub environments: BTreeMap<String, Arc<Environment>>,
    pub demand: Arc<Demand>,
    pub registered: watch::Receiver<Registered>,
    /// The groups that are ours, and whose pods have been listed.
    pub listed: watch::Sender<BTreeSet<String>>,
    pub held_back: BTreeMap<PodUid, ObservedPod>,
    pub workers: JoinSet<()>,
}

impl PodWatch {
    pub async fn run(mut self) {
        let groups: BTreeSet<_> = self.environments.keys().cloned().collect();
        let reduce = move |pod: ObservedPod| {
            let node = node_name(&pod.pod);
            let is_ours = groups.contains(node_group(node));
            let demand = (is_ours || node.is_empty()).then(|| PodDemand::of(&pod.pod)).flatten();
            Some(Seen { uid: PodUid::of(&pod.pod).ok()?, demand, pod: is_ours.then_some(pod) })
        };
        let mut changes = Watch::new(Api::all(self.context.client.clone()), None, reduce);
        let (mut has_listed, mut orphan_check_at, mut backoff) = (false, None, RETRY);
        loop {
            tokio::select! {
                biased;
                Some(ended) = self.workers.join_next() => pass_on_panic(ended),
                Ok(()) = self.registered.changed() => {
                    for (uid, pod) in std::mem::take(&mut self.held_back) {
                        self.upsert(uid, pod, PodEntry::update);
                    }
                    if has_listed && self.publish_listed() {
                        orphan_check_at = Some(Instant::now());
                    }
                }
                Some(()) = OptionFuture::from(orphan_check_at.map(sleep_until)) => {
                    orphan_check_at = self.stop_orphans().await.err().map(|error| {
                        tracing::warn!(error = error_chain(&error), "cannot list the provider's pods");
                        Instant::now() + backoff.step()
                    });
                }
                change = changes.next() => match change {
                    Change::Listed(pods) => {
                        self.replace_all(pods.into_iter().flatten());
                        self.publish_listed();
                        (has_listed, orphan_check_at) = (true, Some(Instant::now()));
                    }
                    Change::Applied(Some(Seen { uid, demand, pod })) => {
                        self.demand.set(&uid, demand);
                        pod.into_iter().for_each(|pod| self.upsert(uid.clone(), pod, PodEntry::update));
                    }
                    Change::Deleted(Some(Seen { uid, pod, .. })) => {
                        self.demand.set(&uid, None);
                        self.held_back.remove(&uid);
                        if let Some((entry, pod)) = self.context.store.get(&uid).zip(pod) {
                            entry.mark_gone();
                            entry.update(pod);
                        }
                    }
                    Change::Applied(None) | Change::Deleted(None) => {}
                    Change::Failed(error) => tracing::warn!(error, "the watch of pods failed"),
                }
            }
        }
    }

    fn upsert(&mut self, uid: PodUid, pod: ObservedPod, update: fn(&PodEntry, ObservedPod)) {
        match self.context.store.get(&uid) {
            Some(entry) => update(&entry, pod),
            None if self.registered.borrow().uids.contains_key(node_name(&pod.pod)) => {
                self.start(self.context.store.insert(uid, pod))
            }
            None => drop(self.held_back.insert(uid, pod)),
        }
    }

    fn start(&mut self, entry: Arc<PodEntry>) {
        let environment = self.environments.get(node_group(node_name(&entry.read().pod))).cloned().unwrap_or_default();
        self.workers.spawn(Worker::new(self.context.clone(), environment, entry).run());
    }

    fn replace_all(&mut self, pods: impl Iterator<Item = Seen>) {
        let (mut present, mut demands) = (BTreeSet::new(), BTreeMap::new());
        self.held_back.clear();
        for Seen { uid, demand, pod } in pods {
            demands.extend(demand.map(|demand| (uid.clone(), demand)));
            if let Some(pod) = pod {
                present.insert(uid.clone());
                self.upsert(uid, pod, PodEntry::update_from_list);
            }
        }
        self.demand.replace_all(demands);
        self.context.store.entries().iter().filter(|it| !present.contains(&it.uid)).for_each(|it| it.mark_gone());
    }

    /// Returns whether a group is new among them.
    fn publish_listed(&self) -> bool {
        let registered = self.registered.borrow();
        let groups = self.environments.keys().filter(|group| registered.uids.contains_key(*group));
        self.listed.send_if_modified(|listed| groups.fold(false, |is_new, group| listed.insert(group.clone()) | is_new))
    }

    /// Stops what the provider still runs of pods that were deleted while no kubelet watched.
    async fn stop_orphans(&mut self) -> Result<(), LifecycleError> {
        for pod in self.context.provider.list_pods().await? {
            let Ok(uid) = PodUid::of(&pod) else { continue };
            let is_ours = self.registered.borrow().uids.contains_key(node_group(node_name(&pod)));
            if is_ours && self.context.store.get(&uid).is_none() && !self.held_back.contains_key(&uid) {
                let entry = self.context.store.insert(uid, pod.into());
                entry.mark_gone();
                self.start(entry);
            }
        }
        Ok(())
    }
}
