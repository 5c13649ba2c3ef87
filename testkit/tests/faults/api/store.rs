//! The objects, and the log of their changes.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use provider_core::node_group;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Notify;

use super::Refusal;
use crate::controller::NODE;

pub type Object = Arc<Value>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub resource: String,
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(resource: &str, namespace: &str, name: &str) -> Self {
        Self { resource: resource.into(), namespace: namespace.into(), name: name.into() }
    }

    pub fn pod(name: &str) -> Self {
        Self::new("pods", "default", name)
    }
}

#[derive(Clone)]
pub(super) struct Change {
    pub key: Key,
    pub before: Option<Object>,
    /// For a deletion, the object as it last was.
    pub after: Object,
    pub is_deletion: bool,
}

#[derive(Default)]
pub(super) struct Store {
    pub objects: BTreeMap<Key, Object>,
    /// The change at index `n` led to version `n + 1`.
    pub log: Vec<Change>,
    /// Older versions can no longer be watched or listed.
    pub oldest_version: usize,
    /// What is left of each paged listing, and its version. A continue token is an index.
    pub listings: Vec<(Vec<Object>, usize)>,
    /// Rises when all watches are broken off.
    pub epoch: u64,
    pods: BTreeMap<Key, Arc<Pod>>,
}

#[derive(Default)]
pub struct ApiServer {
    pub(super) store: Mutex<Store>,
    pub(super) news: Notify,
}

impl ApiServer {
    pub fn get(&self, key: &Key) -> Result<Object, Refusal> {
        self.store.lock().objects.get(key).cloned().ok_or_else(|| Refusal(404, format!("{} not found", key.name)))
    }

    pub fn pod(&self, key: &Key) -> Option<Arc<Pod>> {
        self.store.lock().pods.get(key).cloned()
    }

    pub fn pods(&self) -> Vec<Arc<Pod>> {
        self.store.lock().pods.values().cloned().collect()
    }

    pub fn virtual_nodes(&self) -> Vec<Object> {
        let is_virtual = |key: &Key| key.resource == "nodes" && node_group(&key.name) == NODE;
        self.store.lock().objects.iter().filter(|(key, _)| is_virtual(key)).map(|(_, node)| node.clone()).collect()
    }

    pub fn break_watches(&self) {
        self.store.lock().epoch += 1;
        self.news.notify_waiters();
    }

    /// Forgets the log, so that each watch and each listing under way gets 410 and has to begin again.
    pub fn expire_watches(&self) {
        let mut store = self.store.lock();
        store.oldest_version = store.log.len() + 1;
        // Some other kind of object has moved the version on.
        store.log.push(Change { key: Key::new("", "", ""), before: None, after: Arc::default(), is_deletion: false });
        self.news.notify_waiters();
    }

    pub(super) fn commit(&self, key: &Key, mut object: Value, is_deletion: bool) -> Object {
        let mut store = self.store.lock();
        object["metadata"]["resourceVersion"] = (store.log.len() + 1).to_string().into();
        let after = Arc::new(object);
        let before = store.objects.remove(key);
        store.pods.remove(key);
        if !is_deletion {
            store.objects.insert(key.clone(), after.clone());
            if key.resource == "pods" {
                store.pods.insert(key.clone(), Arc::new(Pod::deserialize(&*after).unwrap()));
            }
        }
        store.log.push(Change { key: key.clone(), before, after: after.clone(), is_deletion });
        self.news.notify_waiters();
        after
    }
}
