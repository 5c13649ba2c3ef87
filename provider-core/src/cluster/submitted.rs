//! Pods that have been submitted and that the watch has yet to deliver.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use tokio::time::Instant;

use super::store::{Key, key};

const SHOWN_FOR: Duration = Duration::from_mins(1);

/// Names one submission, as several may be for the same name.
pub(super) type SubmissionId = (Key, u64);

#[derive(Default)]
pub(super) struct Submitted {
    entries: BTreeMap<SubmissionId, SubmittedPod>,
    expiries: VecDeque<(Instant, SubmissionId)>,
    issued: u64,
}

struct SubmittedPod {
    /// It has a UID once its creation is answered.
    pod: Arc<Pod>,
    /// The UIDs that the watch delivered under this name before that answer. One may turn out to be this pod's.
    delivered: Vec<String>,
}

impl Submitted {
    pub(super) fn add(&mut self, mut pod: Pod) -> SubmissionId {
        self.expire();
        self.issued += 1;
        pod.metadata.uid = None;
        let id = (key(&pod), self.issued);
        self.entries.insert(id.clone(), SubmittedPod { pod: Arc::new(pod), delivered: Vec::new() });
        self.expiries.push_back((Instant::now() + SHOWN_FOR, id.clone()));
        id
    }

    pub(super) fn confirm(&mut self, id: &SubmissionId, created: Pod) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        if created.metadata.uid.as_ref().is_some_and(|uid| entry.delivered.contains(uid)) {
            self.withdraw(id);
        } else {
            entry.pod = Arc::new(created);
        }
    }

    pub(super) fn withdraw(&mut self, id: &SubmissionId) {
        self.entries.remove(id);
    }

    /// Records that the watch has delivered this pod.
    pub(super) fn delivered(&mut self, pod: &Pod) {
        let Some(uid) = &pod.metadata.uid else { return };
        let is_this_pod = |_: &SubmissionId, entry: &mut SubmittedPod| {
            if entry.pod.metadata.uid.is_none() && !entry.delivered.contains(uid) {
                entry.delivered.push(uid.clone());
            }
            entry.pod.metadata.uid.as_ref() == Some(uid)
        };
        self.entries.extract_if((key(pod), 0)..=(key(pod), u64::MAX), is_this_pod).for_each(drop);
    }

    /// Adds the submitted pods to those of the cache. Only one that was created displaces another of its name.
    pub(super) fn merge_into(&mut self, pods: &mut BTreeMap<Key, Arc<Pod>>) {
        self.expire();
        for ((key, _), SubmittedPod { pod, .. }) in &self.entries {
            if pod.metadata.uid.is_some() || !pods.contains_key(key) {
                pods.insert(key.clone(), pod.clone());
            }
        }
    }

    fn expire(&mut self) {
        while let Some((_, id)) = self.expiries.pop_front_if(|(time, _)| *time <= Instant::now()) {
            self.withdraw(&id);
        }
    }
}
