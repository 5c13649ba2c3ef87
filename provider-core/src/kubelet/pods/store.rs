//! The newest known version of each pod.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::kubelet::observed::{ObservedPod, UnknownFields};
use crate::pod::node_name;
use crate::{PodUid, node_group};

/// Each pod that has a worker.
#[derive(Default)]
pub(in crate::kubelet) struct PodStore(Mutex<BTreeMap<PodUid, Arc<PodEntry>>>);

impl PodStore {
    pub(super) fn get(&self, uid: &PodUid) -> Option<Arc<PodEntry>> {
        self.0.lock().get(uid).cloned()
    }

    pub(super) fn insert(&self, uid: PodUid, ObservedPod { pod, unknown }: ObservedPod) -> Arc<PodEntry> {
        let state = Mutex::new(CachedPod { pod, unknown, is_gone: false, is_stale: false });
        let entry = Arc::new(PodEntry { uid: uid.clone(), state, wake: Notify::new() });
        self.0.lock().insert(uid, entry.clone());
        entry
    }

    pub(super) fn remove(&self, uid: &PodUid) {
        self.0.lock().remove(uid);
    }

    pub(super) fn entries(&self) -> Vec<Arc<PodEntry>> {
        self.0.lock().values().cloned().collect()
    }

    pub(in crate::kubelet) fn in_group(&self, group: &str) -> Vec<Arc<Pod>> {
        let states = self.entries().into_iter().map(|entry| entry.read());
        states
            .filter(|state| !state.is_gone && node_group(node_name(&state.pod)) == group)
            .map(|state| state.pod)
            .collect()
    }
}

/// One pod, shared by the watch and its worker.
pub(super) struct PodEntry {
    pub(super) uid: PodUid,
    pub(super) wake: Notify,
    state: Mutex<CachedPod>,
}

#[derive(Clone)]
pub(super) struct CachedPod {
    pub(super) pod: Arc<Pod>,
    pub(super) unknown: UnknownFields,
    /// The API server no longer has the pod.
    pub(super) is_gone: bool,
    /// The pod must be read again before it is acted on.
    pub(super) is_stale: bool,
}

impl PodEntry {
    pub(super) fn read(&self) -> CachedPod {
        self.state.lock().clone()
    }

    /// Takes `pod` if it is newer: the watch lags behind the replies to the worker's own writes.
    pub(super) fn update(&self, ObservedPod { pod, unknown }: ObservedPod) {
        let mut state = self.state.lock();
        let is_newer = match (version(&pod), version(&state.pod)) {
            (Some(new), Some(known)) => new > known,
            _ => pod.metadata.resource_version != state.pod.metadata.resource_version,
        };
        if is_newer {
            (state.pod, state.unknown) = (pod, unknown);
            self.wake.notify_one();
        }
    }

    /// Like [`update`](Self::update), but an older version forces a reread: etcd may have been restored from a backup.
    pub(super) fn update_from_list(&self, pod: ObservedPod) {
        if version(&pod.pod) < version(&self.read().pod) {
            self.mark_stale();
        }
        self.update(pod);
    }

    pub(super) fn mark_stale(&self) {
        self.state.lock().is_stale = true;
        self.wake.notify_one();
    }

    /// Takes a pod that was just read, whatever its version, unless another has come in since `asked_with`.
    pub(super) fn confirm(&self, asked_with: &Arc<Pod>, pod: ObservedPod) {
        {
            let mut state = self.state.lock();
            state.is_stale = false;
            if Arc::ptr_eq(&state.pod, asked_with) {
                (state.pod, state.unknown) = (pod.pod.clone(), pod.unknown.clone());
            }
        }
        self.update(pod);
    }

    pub(super) fn mark_gone(&self) {
        self.state.lock().is_gone = true;
        self.wake.notify_one();
    }
}

fn version(pod: &Pod) -> Option<u128> {
    pod.metadata.resource_version.as_deref()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(version: &str) -> ObservedPod {
        serde_json::from_value(serde_json::json!({ "metadata": { "resourceVersion": version } })).unwrap()
    }

    #[test]
    fn only_a_fresh_read_takes_a_pod_back() {
        let entry = PodStore::default().insert("u".parse().unwrap(), pod("9"));
        entry.update(pod("10"));
        entry.update(pod("9"));
        assert_eq!((version(&entry.read().pod), entry.read().is_stale), (Some(10), false));
        entry.update_from_list(pod("3"));
        assert_eq!((version(&entry.read().pod), entry.read().is_stale), (Some(10), true));
        entry.confirm(&entry.read().pod, pod("3"));
        assert_eq!((version(&entry.read().pod), entry.read().is_stale), (Some(3), false));
    }
}
