//! The pod cache, which also knows of submissions and announces its changes.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use tokio::sync::{broadcast, mpsc};
use tokio_stream::wrappers::{BroadcastStream, UnboundedReceiverStream};

use super::store::{Key, key};
use super::submitted::{SubmissionId, Submitted};
use super::{PodChange, PodNotification};
use crate::watch::Change;

/// How far a reader of changes may fall behind.
const BACKLOG: usize = 8192;

/// One lock covers both sets, so that no read misses a pod that is moving from one to the other.
pub(super) struct PodCache(Mutex<CachedPods>);

struct CachedPods {
    watched: BTreeMap<Key, Arc<Pod>>,
    submitted: Submitted,
    /// `None` once closed.
    changes: Option<broadcast::Sender<PodChange>>,
    subscribers: Vec<mpsc::UnboundedSender<PodNotification>>,
}

impl PodCache {
    pub(super) fn new() -> Self {
        let changes = Some(broadcast::Sender::new(BACKLOG));
        Self(Mutex::new(CachedPods {
            watched: BTreeMap::new(),
            submitted: Submitted::default(),
            changes,
            subscribers: Vec::new(),
        }))
    }

    pub(super) fn watched(&self) -> Vec<Arc<Pod>> {
        self.0.lock().watched.values().cloned().collect()
    }

    pub(super) fn with_submitted(&self) -> Vec<Arc<Pod>> {
        let mut content = self.0.lock();
        let mut pods = content.watched.clone();
        content.submitted.merge_into(&mut pods);
        pods.into_values().collect()
    }

    pub(super) fn changes(&self) -> Option<BoxStream<'static, PodChange>> {
        let receiver = self.0.lock().changes.as_ref()?.subscribe();
        Some(BroadcastStream::new(receiver).map(|change| change.unwrap_or(PodChange::Lagged)).boxed())
    }

    /// The replay and the subscription share one lock, so no change falls between them.
    pub(super) fn subscribe(&self) -> Option<BoxStream<'static, PodNotification>> {
        let mut content = self.0.lock();
        content.changes.as_ref()?;
        let existing: Vec<_> = content.watched.values().cloned().map(PodNotification::Added).collect();
        let (sender, receiver) = mpsc::unbounded_channel();
        content.subscribers.push(sender);
        Some(futures::stream::iter(existing).chain(UnboundedReceiverStream::new(receiver)).boxed())
    }

    pub(super) fn close(&self) {
        let mut content = self.0.lock();
        content.changes = None;
        content.subscribers.clear();
    }

    pub(super) fn submitting(&self, pod: Pod) -> Submission<'_> {
        Submission { cache: self, id: Some(self.0.lock().submitted.add(pod)) }
    }

    pub(super) fn apply(&self, change: Change<Arc<Pod>>) {
        let mut content = self.0.lock();
        match change {
            Change::Listed(pods) => {
                let mut missing = content.watched.clone();
                for pod in pods {
                    missing.remove(&key(&*pod));
                    content.insert(pod);
                }
                missing.into_values().for_each(|pod| content.remove(pod));
            }
            Change::Applied(pod) => content.insert(pod),
            Change::Deleted(pod) => content.remove(pod),
            Change::Failed(_) => {}
        }
    }
}

impl CachedPods {
    fn insert(&mut self, pod: Arc<Pod>) {
        self.submitted.delivered(&pod);
        match self.watched.insert(key(&*pod), pod.clone()) {
            None => self.notify(PodNotification::Added(pod)),
            Some(old) if old.metadata.uid != pod.metadata.uid => {
                self.notify(PodNotification::Deleted(old));
                self.notify(PodNotification::Added(pod));
            }
            Some(old) if old.metadata.resource_version == pod.metadata.resource_version => {}
            Some(old) => self.notify(PodNotification::Updated { old, new: pod }),
        }
    }

    fn remove(&mut self, pod: Arc<Pod>) {
        self.submitted.delivered(&pod);
        if self.watched.remove(&key(&*pod)).is_some() {
            self.notify(PodNotification::Deleted(pod));
        }
    }

    fn notify(&mut self, notification: PodNotification) {
        self.subscribers.retain(|subscriber| subscriber.send(notification.clone()).is_ok());
        let change = match notification {
            PodNotification::Added(pod) => PodChange::Added(pod),
            PodNotification::Updated { new, .. } => PodChange::Updated(new),
            PodNotification::Deleted(pod) => PodChange::Deleted(pod),
        };
        if let Some(changes) = &self.changes {
            // This fails only if nobody listens.
            let _ = changes.send(change);
        }
    }
}

/// Shows a pod in reads, and withdraws it if dropped unconfirmed.
pub(super) struct Submission<'a> {
    cache: &'a PodCache,
    id: Option<SubmissionId>,
}

impl Submission<'_> {
    pub(super) fn confirm(mut self, created: Pod) {
        if let Some(id) = self.id.take() {
            self.cache.0.lock().submitted.confirm(&id, created);
        }
    }
}

impl Drop for Submission<'_> {
    fn drop(&mut self) {
        if let Some(id) = &self.id {
            self.cache.0.lock().submitted.withdraw(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use serde_json::json;

    use super::*;

    fn pod(name: &str, uid: &str, version: &str) -> Pod {
        serde_json::from_value(json!({"metadata": {"name": name, "uid": uid, "resourceVersion": version}})).unwrap()
    }

    fn uids(cache: &PodCache) -> Vec<String> {
        cache.with_submitted().iter().map(|pod| pod.metadata.uid.clone().unwrap_or_default()).collect()
    }

    #[test]
    fn a_pod_that_came_and_went_before_its_creation_was_answered_stays_gone() {
        let (cache, created) = (PodCache::new(), pod("a", "1", "1"));
        let submission = cache.submitting(created.clone());
        assert_eq!(uids(&cache), [""]);
        cache.apply(Change::Applied(created.clone().into()));
        assert_eq!(uids(&cache), ["1"]);
        cache.apply(Change::Deleted(created.clone().into()));
        submission.confirm(created);
        assert!(uids(&cache).is_empty());
    }

    #[test]
    fn a_submission_survives_changes_to_other_pods_of_its_name() {
        let (cache, old, new) = (PodCache::new(), Arc::new(pod("a", "1", "1")), pod("a", "2", "3"));
        cache.apply(Change::Applied(old.clone()));
        cache.submitting(new.clone()).confirm(new.clone());
        assert_eq!(uids(&cache), ["2"]);
        cache.apply(Change::Deleted(old));
        drop(cache.submitting(new));
        assert_eq!(uids(&cache), ["2"]);
    }

    #[test]
    fn a_new_list_is_announced_as_its_differences() {
        let cache = PodCache::new();
        let before = ["same", "changed", "replaced", "gone"].map(|name| Arc::new(pod(name, name, "1")));
        cache.apply(Change::Listed(before.to_vec()));
        let changes = cache.changes().unwrap();
        let (changed, replaced) = (Arc::new(pod("changed", "changed", "2")), Arc::new(pod("replaced", "new", "3")));
        cache.apply(Change::Listed(vec![before[0].clone(), changed.clone(), replaced.clone()]));
        cache.close();
        let expected = [
            PodChange::Updated(changed),
            PodChange::Deleted(before[2].clone()),
            PodChange::Added(replaced),
            PodChange::Deleted(before[3].clone()),
        ];
        assert_eq!(changes.collect::<Vec<_>>().now_or_never().unwrap(), expected);
    }

    #[test]
    fn a_subscriber_gets_the_existing_pods_and_then_every_change_however_far_behind_it_is() {
        let cache = PodCache::new();
        let versions: Vec<_> = (0..2 * BACKLOG).map(|version| Arc::new(pod("a", "1", &version.to_string()))).collect();
        cache.apply(Change::Listed(vec![versions[0].clone()]));
        let notifications = cache.subscribe().unwrap();
        drop(cache.subscribe());
        versions[1..].iter().for_each(|pod| cache.apply(Change::Applied(pod.clone())));
        cache.apply(Change::Listed(Vec::new()));
        assert_eq!(cache.0.lock().subscribers.len(), 1);
        cache.close();

        let mut expected = vec![PodNotification::Added(versions[0].clone())];
        expected
            .extend(versions.windows(2).map(|it| PodNotification::Updated { old: it[0].clone(), new: it[1].clone() }));
        expected.push(PodNotification::Deleted(versions.last().unwrap().clone()));
        assert!(notifications.collect::<Vec<_>>().now_or_never().unwrap() == expected);
        assert!(cache.subscribe().is_none());
    }

    #[test]
    fn a_reader_that_falls_behind_is_told() {
        let cache = PodCache::new();
        let mut changes = cache.changes().unwrap();
        (0..=BACKLOG).for_each(|version| cache.apply(Change::Applied(pod("a", "1", &version.to_string()).into())));
        assert_eq!(changes.next().now_or_never(), Some(Some(PodChange::Lagged)));
    }
}
