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
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::Feed;
use super::sources::{Data, Kind, Load, ObjectKey};
use crate::kubelet::metrics::Counted;
use crate::requests::Lane;
use crate::watch::{Change, Watch};

/// How often an object without a watch is read: the period of a kubelet's volume sync.
const REREAD: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(5);

type Content = Option<Arc<Data>>;
type Watches = Mutex<BTreeMap<(String, ObjectKey), Shared>>;

struct Shared {
    value: watch::Receiver<Load<Content>>,
    task: Weak<AbortOnDropHandle<()>>,
}

pub(super) struct Objects {
    reader: Arc<Reader>,
    watches: Arc<Watches>,
}

struct Reader {
    client: Client,
    /// For each read that is not part of a standing watch.
    lane: Lane,
    /// One for each standing watch.
    slots: Semaphore,
    count: Gauge,
}

impl Objects {
    pub(super) fn new(client: Client, concurrency: usize, max_watches: usize, count: Gauge) -> Self {
        let reader = Reader { client, lane: Lane::new(concurrency), slots: Semaphore::new(max_watches), count };
        Self { reader: Arc::new(reader), watches: Arc::default() }
    }

    pub(super) fn subscribe(&self, namespace: &str, object: &ObjectKey) -> Feed<Content> {
        let key = (namespace.to_owned(), object.clone());
        let mut watches = self.watches.lock();
        if let Some(shared) = watches.get(&key)
            && let Some(task) = shared.task.upgrade()
        {
            return Feed { value: shared.value.clone(), _task: Some(task) };
        }
        let (sender, value) = watch::channel(Load::Loading);
        let (reader, all, own_key) = (self.reader.clone(), self.watches.clone(), key.clone());
        let task = Arc::new(AbortOnDropHandle::new(tokio::spawn(async move {
            let entry = Entry { watches: all, key: own_key };
            match entry.key.1.kind {
                Kind::ConfigMap => reader.follow(&entry.key, of_config_map, sender).await,
                Kind::Secret => reader.follow(&entry.key, of_secret, sender).await,
            }
        })));
        // A task that ends before its first turn has no entry to clear up after it.
        if watches.len().is_power_of_two() {
            watches.retain(|_, shared| shared.task.strong_count() > 0);
        }
        watches.insert(key, Shared { value: value.clone(), task: Arc::downgrade(&task) });
        Feed { value, _task: Some(task) }
    }
}

/// Takes a watch's content out of memory when its task ends.
struct Entry {
    watches: Arc<Watches>,
    key: (String, ObjectKey),
}

impl Drop for Entry {
    fn drop(&mut self) {
        let mut watches = self.watches.lock();
        if watches.get(&self.key).is_some_and(|shared| shared.task.strong_count() == 0) {
            watches.remove(&self.key);
        }
    }
}

impl Reader {
    async fn follow<K>(
        &self,
        key: &(String, ObjectKey),
        reduce: fn(K) -> Arc<Data>,
        sender: watch::Sender<Load<Content>>,
    ) where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
            + Clone
            + DeserializeOwned
            + Debug
            + Send
            + 'static,
    {
        let open = || Watch::named(Api::namespaced(self.client.clone(), &key.0), &key.1.name, reduce);
        let mut until_next_read = Duration::ZERO;
        let _slot = loop {
            if let Ok(slot) = timeout(until_next_read, self.slots.acquire()).await {
                break slot;
            }
            let load = load_of(self.lane.admit(|| async { open().next().await }).await);
            until_next_read = if matches!(load, Load::Failed(_)) { RETRY } else { REREAD };
            load.publish(&sender);
        };
        let (mut changes, _counted) = (open(), Counted::new(self.count.clone()));
        load_of(self.lane.admit(|| changes.next()).await).publish(&sender);
        loop {
            load_of(changes.next().await).publish(&sender);
        }
    }
}

fn load_of(change: Change<Arc<Data>>) -> Load<Content> {
    match change {
        Change::Listed(mut found) => Load::Ready(found.pop()),
        Change::Applied(data) => Load::Ready(Some(data)),
        Change::Deleted(_) => Load::Ready(None),
        Change::Failed(error) => {
            tracing::debug!(error, "the watch of a pod's input failed");
            Load::Failed(error)
        }
    }
}

fn of_config_map(map: ConfigMap) -> Arc<Data> {
    let entries = map.data.into_iter().flatten().map(|(key, text)| (key, Bytes::from(text))).collect();
    Arc::new(Data { entries, binary_entries: shareable(map.binary_data) })
}

fn of_secret(secret: Secret) -> Arc<Data> {
    Arc::new(Data { entries: shareable(secret.data), ..Data::default() })
}

fn shareable(entries: Option<BTreeMap<String, ByteString>>) -> BTreeMap<String, Bytes> {
    entries.into_iter().flatten().map(|(key, bytes)| (key, Bytes::from(bytes.0))).collect()
}
