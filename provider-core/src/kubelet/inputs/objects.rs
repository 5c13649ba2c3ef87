//! One watch for each ConfigMap or Secret that some pod names.
//!
//! The client speaks HTTP/1.1, so each watch holds a connection. Past a limit, objects are read at intervals instead.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::{ByteString, NamespaceResourceScope};
use kube::{Api, Client, Resource};
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::sources::{FetchState, Kind, ObjectData, ObjectKey};
use super::subscription::Subscription;
use crate::GaugeGuard;
use crate::requests::ConcurrencyLimit;
use crate::watch::{Change, Watch};

/// How often an object without a watch is read: the period of a kubelet's volume sync.
const REREAD: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(5);

type Content = Option<Arc<ObjectData>>;
type Watches = Mutex<BTreeMap<(String, ObjectKey), SharedWatch>>;

/// Dropped once the object has been read.
type Reread = oneshot::Sender<()>;

struct SharedWatch {
    rereads: mpsc::UnboundedSender<Reread>,
    value: watch::Receiver<FetchState<Content>>,
    task: Weak<AbortOnDropHandle<()>>,
}

pub(super) struct Objects {
    client: Client,
    /// For each read that is not part of a long-running watch.
    reads: ConcurrencyLimit,
    /// One for each long-running watch.
    watch_permits: Semaphore,
    count: Gauge,
    watches: Watches,
}

impl Objects {
    pub(super) fn new(client: Client, concurrency: usize, max_watches: usize, count: Gauge) -> Arc<Self> {
        Arc::new(Self {
            client,
            reads: ConcurrencyLimit::new(concurrency),
            watch_permits: Semaphore::new(max_watches),
            count,
            watches: Mutex::default(),
        })
    }

    pub(super) fn subscribe(self: &Arc<Self>, namespace: &str, object: &ObjectKey) -> Subscription<Content> {
        let key = (namespace.to_owned(), object.clone());
        let mut watches = self.watches.lock();
        if let Some(shared) = watches.get(&key)
            && let Some(task) = shared.task.upgrade()
        {
            return Subscription { value: shared.value.clone(), _task: Some(task) };
        }
        let (sender, value) = watch::channel(FetchState::Loading);
        let (rereads, requests) = mpsc::unbounded_channel();
        let (objects, own_key) = (self.clone(), key.clone());
        let task = Arc::new(AbortOnDropHandle::new(tokio::spawn(async move {
            let guard = WatchGuard { watches: &objects.watches, key: own_key };
            match guard.key.1.kind {
                Kind::ConfigMap => objects.follow(&guard.key, of_config_map, sender, requests).await,
                Kind::Secret => objects.follow(&guard.key, of_secret, sender, requests).await,
            }
        })));
        // A task that is aborted before its first poll has no guard to remove its entry.
        if watches.len().is_power_of_two() {
            watches.retain(|_, shared| shared.task.strong_count() > 0);
        }
        watches.insert(key, SharedWatch { rereads, value: value.clone(), task: Arc::downgrade(&task) });
        Subscription { value, _task: Some(task) }
    }

    /// Resolves once subscribers have the object as it is now, or newer. A watch alone may lag behind.
    pub(super) fn reread(&self, namespace: &str, object: &ObjectKey) -> oneshot::Receiver<()> {
        let (request, done) = oneshot::channel();
        if let Some(shared) = self.watches.lock().get(&(namespace.to_owned(), object.clone())) {
            let _ = shared.rereads.send(request);
        }
        done
    }

    async fn follow<K>(
        &self,
        key: &(String, ObjectKey),
        reduce: fn(K) -> Arc<ObjectData>,
        sender: watch::Sender<FetchState<Content>>,
        mut requests: mpsc::UnboundedReceiver<Reread>,
    ) where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
            + Clone
            + DeserializeOwned
            + Debug
            + Send
            + 'static,
    {
        let open = || Watch::named(Api::namespaced(self.client.clone(), &key.0), &key.1.name, reduce);
        let (mut permit, mut waiting) = (None, Vec::new());
        // Each round begins with a consistent read, which serves all who asked before it.
        loop {
            if permit.is_none() {
                permit = self.watch_permits.try_acquire().ok();
            }
            let mut changes = open();
            let read = async {
                waiting.extend(std::iter::from_fn(|| requests.try_recv().ok()));
                changes.next().await
            };
            let mut state = fetch_state(self.reads.admit(|| read).await);
            let _counted = permit.is_some().then(|| GaugeGuard::new(self.count.clone()));
            loop {
                let has_failed = matches!(state, FetchState::Failed(_));
                state.publish(&sender);
                if !has_failed {
                    waiting.clear();
                }
                tokio::select! {
                    biased;
                    Some(request) = requests.recv() => break waiting.push(request),
                    change = changes.next(), if permit.is_some() => state = fetch_state(change),
                    free = self.watch_permits.acquire(), if permit.is_none() => break permit = free.ok(),
                    () = sleep(if has_failed { RETRY } else { REREAD }), if permit.is_none() => break,
                }
            }
        }
    }
}

/// Takes a watch's content out of memory when its task ends.
struct WatchGuard<'a> {
    watches: &'a Watches,
    key: (String, ObjectKey),
}

impl Drop for WatchGuard<'_> {
    fn drop(&mut self) {
        let mut watches = self.watches.lock();
        if watches.get(&self.key).is_some_and(|shared| shared.task.strong_count() == 0) {
            watches.remove(&self.key);
        }
    }
}

fn fetch_state(change: Change<Arc<ObjectData>>) -> FetchState<Content> {
    change.into_latest().map(FetchState::Ready).unwrap_or_else(|error| {
        tracing::debug!(error, "the watch of a pod's input failed");
        FetchState::Failed(error)
    })
}

fn of_config_map(map: ConfigMap) -> Arc<ObjectData> {
    let entries = map.data.into_iter().flatten().map(|(key, text)| (key, Bytes::from(text))).collect();
    Arc::new(ObjectData { entries, binary_entries: shareable(map.binary_data) })
}

fn of_secret(secret: Secret) -> Arc<ObjectData> {
    Arc::new(ObjectData { entries: shareable(secret.data), ..ObjectData::default() })
}

fn shareable(entries: Option<BTreeMap<String, ByteString>>) -> BTreeMap<String, Bytes> {
    entries.into_iter().flatten().map(|(key, bytes)| (key, Bytes::from(bytes.0))).collect()
}
