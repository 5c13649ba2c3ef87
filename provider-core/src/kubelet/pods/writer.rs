//! A worker's requests to the API server.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde::de::IgnoredAny;
use serde_json::json;

use super::context::WorkerContext;
use super::store::PodEntry;
use crate::PodUid;
use crate::kubelet::observed::ObservedPod;
use crate::kubelet::status::difference;
use crate::pod::Removal;
use crate::requests::{RequestError, delete_exactly};

pub(super) struct Writer {
    context: Arc<WorkerContext>,
    entry: Arc<PodEntry>,
    /// The hash of the last patch, taken with the version that it led to. If the API server stores something other
    /// than it was sent, the same patch comes up again, and sending it would never end.
    last_write: Option<u64>,
    are_annotations_refused: bool,
    has_deleted: bool,
}

impl Writer {
    pub(super) fn new(context: Arc<WorkerContext>, entry: Arc<PodEntry>) -> Self {
        Self { context, entry, last_write: None, are_annotations_refused: false, has_deleted: false }
    }

    fn api(&self, pod: &Pod) -> Api<ObservedPod> {
        Api::namespaced(self.context.client.clone(), &pod.namespace().unwrap_or_default())
    }

    /// Tells whether the pod was found.
    pub(super) async fn reread(&self, pod: &Arc<Pod>) -> Result<bool, RequestError> {
        let (api, name) = (self.api(pod), pod.name_any());
        match self.context.requests.send(|| api.get_opt(&name)).await? {
            Some(found) if PodUid::of(&found.pod).as_ref() == Ok(&self.entry.uid) => self.entry.confirm(pod, found),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Writes what differs, provided that the pod is still at the version that `status` was worked out from.
    /// The same patch sets the annotations, as the status subresource takes them too.
    ///
    /// Tells whether the API server is known to have that status already. If not, the worker has been woken.
    pub(super) async fn write(
        &mut self,
        pod: &Pod,
        status: &PodStatus,
        annotations: &BTreeMap<String, String>,
    ) -> Result<bool, RequestError> {
        let status = difference(pod.status.as_ref(), status);
        let annotations: BTreeMap<_, _> = annotations
            .iter()
            .filter(|(key, value)| !self.are_annotations_refused && pod.annotations().get(*key) != Some(value))
            .collect();
        if status.is_empty() && annotations.is_empty() {
            return Ok(true);
        }
        let mut patch = json!({ "metadata": { "uid": self.entry.uid }, "status": status });
        if !annotations.is_empty() {
            patch["metadata"]["annotations"] = json!(annotations);
        }
        let content = patch.to_string();
        if self.last_write == Some(fingerprint(&content, pod)) {
            return Ok(true);
        }
        patch["metadata"]["resourceVersion"] = json!(pod.metadata.resource_version);

        let (api, name, params, patch) = (self.api(pod), pod.name_any(), PatchParams::default(), Patch::Merge(patch));
        match self.context.requests.send(|| api.patch_status(&name, &params, &patch)).await {
            Ok(written) => {
                self.context.metrics.status_writes.inc();
                self.last_write = Some(fingerprint(&content, &written.pod));
                self.entry.update(written);
                self.entry.wake.notify_one();
            }
            Err(error) if matches!(error.code(), Some(404 | 409)) => {
                // The watch has often brought the newer pod by now.
                if self.entry.read().pod.metadata.resource_version == pod.metadata.resource_version {
                    self.entry.mark_stale();
                }
                self.entry.wake.notify_one();
            }
            Err(error) => {
                // Admission policies may forbid annotations, which must not hold the status up.
                self.are_annotations_refused |=
                    !annotations.is_empty() && matches!(error.code(), Some(400 | 403 | 422));
                return Err(error);
            }
        }
        Ok(false)
    }

    /// Begins the graceful deletion of a pod that runs.
    pub(super) async fn remove(&self, pod: &Pod, removal: Removal) -> Result<(), RequestError> {
        let (api, name, uid) = (self.api(pod), pod.name_any(), Some(self.entry.uid.to_string()));
        let request = async || match removal {
            Removal::Delete => delete_exactly(&api, &name, uid, DeleteParams::default()).await.map(drop),
            Removal::Evict => {
                let eviction = json!({
                    "apiVersion": "policy/v1",
                    "kind": "Eviction",
                    "metadata": {"name": name},
                    "deleteOptions": {"preconditions": {"uid": uid}},
                });
                api.create_subresource::<_, IgnoredAny>("eviction", &name, &PostParams::default(), &eviction)
                    .await
                    .map(drop)
            }
        };
        self.context.requests.send(request).await
    }

    /// Deletes a stopped pod. Finalizers may keep it for longer.
    pub(super) async fn delete(&mut self, pod: &Pod) -> Result<(), RequestError> {
        let waits_for_finalizers =
            pod.metadata.deletion_grace_period_seconds == Some(0) && !pod.finalizers().is_empty();
        if self.has_deleted || waits_for_finalizers {
            return Ok(());
        }
        let (api, name, uid) = (self.api(pod), pod.name_any(), Some(self.entry.uid.to_string()));
        self.context
            .requests
            .send(|| delete_exactly(&api, &name, uid, DeleteParams::default().grace_period(0)))
            .await?;
        self.has_deleted = true;
        Ok(())
    }
}

fn fingerprint(patch: &str, pod: &Pod) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((patch, &pod.metadata.resource_version))
}
