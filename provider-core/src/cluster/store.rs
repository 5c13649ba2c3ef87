//! The objects of one kind, and the tasks that keep them current.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::Arc;

use futures::future::BoxFuture;
use kube::runtime::watcher::Config;
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::writes::Namespaced;
use crate::watch::{Change, Watch};

/// A namespace and a name.
pub(super) type Key = (String, String);

pub(super) fn key(object: &impl Resource) -> Key {
    (object.namespace().unwrap_or_default(), object.meta().name.clone().unwrap_or_default())
}

/// The values under which an object is looked up.
type IndexKey = Vec<String>;
type Indexer<K> = Box<dyn Fn(&K) -> Option<IndexKey> + Send + Sync>;

/// A cache with one index.
pub(super) struct Store<K> {
    indexer: Indexer<K>,
    content: RwLock<IndexedObjects<K>>,
}

struct IndexedObjects<K> {
    objects: BTreeMap<Key, Arc<K>>,
    index: BTreeMap<IndexKey, BTreeSet<Key>>,
}

impl<K> Default for IndexedObjects<K> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), index: BTreeMap::new() }
    }
}

impl<K: Resource> Store<K> {
    pub(super) fn new(indexer: impl Fn(&K) -> Option<IndexKey> + Send + Sync + 'static) -> Self {
        Self { indexer: Box::new(indexer), content: RwLock::default() }
    }

    pub(super) fn all(&self) -> Vec<Arc<K>> {
        self.content.read().objects.values().cloned().collect()
    }

    pub(super) fn get(&self, key: &Key) -> Option<Arc<K>> {
        self.content.read().objects.get(key).cloned()
    }

    pub(super) fn find(&self, index_key: &[String]) -> Vec<Arc<K>> {
        let content = self.content.read();
        content.index.get(index_key).into_iter().flatten().filter_map(|key| content.objects.get(key)).cloned().collect()
    }

    pub(super) fn apply(&self, change: Change<Arc<K>>) {
        let mut content = self.content.write();
        match change {
            Change::Listed(objects) => {
                *content = IndexedObjects::default();
                objects.into_iter().for_each(|object| self.insert(&mut content, object));
            }
            Change::Applied(object) => self.insert(&mut content, object),
            Change::Deleted(object) => self.remove(&mut content, &key(&*object)),
            Change::Failed(_) => {}
        }
    }

    fn insert(&self, content: &mut IndexedObjects<K>, object: Arc<K>) {
        let key = key(&*object);
        self.remove(content, &key);
        if let Some(index_key) = (self.indexer)(&object) {
            content.index.entry(index_key).or_default().insert(key.clone());
        }
        content.objects.insert(key, object);
    }

    fn remove(&self, content: &mut IndexedObjects<K>, key: &Key) {
        let Some(index_key) = content.objects.remove(key).and_then(|old| (self.indexer)(&old)) else { return };
        if content.index.get_mut(&index_key).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
            content.index.remove(&index_key);
        }
    }
}

/// The kinds that have not been listed yet, each with the reason.
pub(super) type Unsynced = watch::Sender<BTreeMap<String, String>>;

/// The tasks that keep a context's caches current.
pub(super) struct Reflectors {
    pub(super) client: Client,
    pub(super) namespace: Option<String>,
    pub(super) unsynced: Unsynced,
    pub(super) tasks: Vec<BoxFuture<'static, ()>>,
}

impl Reflectors {
    pub(super) fn api<K: Namespaced>(&self) -> Api<K> {
        match &self.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        }
    }

    /// Adds a task that has `apply` pass every change to `cache`. Its kind counts as unsynced from this call on.
    pub(super) fn add<K, C>(&mut self, api: Api<K>, config: Config, cache: C, apply: fn(&C, Change<Arc<K>>)) -> Arc<C>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
        C: Send + Sync + 'static,
    {
        let (kind, unsynced, cache) = (K::plural(&()).into_owned(), self.unsynced.clone(), Arc::new(cache));
        unsynced.send_modify(|kinds| drop(kinds.insert(kind.clone(), "no answer yet".into())));
        let mut watch = Watch::selecting(api, config, |mut object: K| {
            object.meta_mut().managed_fields = None;
            Arc::new(object)
        });
        let target = cache.clone();
        self.tasks.push(Box::pin(async move {
            loop {
                match watch.next().await {
                    Change::Failed(error) => {
                        tracing::warn!(kind, error, "cannot watch; the cache may be stale");
                        unsynced.send_modify(|kinds| drop(kinds.entry(kind.clone()).and_modify(|why| *why = error)));
                    }
                    change => {
                        apply(&target, change);
                        unsynced.send_if_modified(|kinds| kinds.remove(&kind).is_some());
                    }
                }
            }
        }));
        cache
    }
}
