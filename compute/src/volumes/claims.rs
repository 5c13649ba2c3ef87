//! Reading claims, and recording that their file systems have grown.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod, Volume};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use provider_core::pod::{Cause, is_terminal, node_name, recorded_placement};
use provider_core::{InstanceId, ParsedQuantity, error_chain};
use serde_json::{Value, json};

use super::Volumes;
use super::sources::{self, PodVolume, claim_name, unusable, used_by};

const REQUEST_LIMIT: Duration = Duration::from_secs(15);

impl Volumes {
    /// What the pod's persistent volumes are, as far as the cluster says. EC2 is not asked.
    pub(crate) async fn resolve(&self, pod: &Pod, is_placed: bool) -> Result<Vec<PodVolume>, Cause> {
        let (mut all, volumes) = (Vec::new(), Vec::from_iter(pod.spec.iter().flat_map(used_by)));
        for volume in volumes {
            all.extend(match claim_name(pod, volume) {
                Some(claim) => Some(self.resolve_claim(pod, volume, &claim, is_placed).await?),
                None => sources::inline(volume),
            });
        }
        Ok(all)
    }

    async fn resolve_claim(&self, pod: &Pod, volume: &Volume, name: &str, is_placed: bool) -> Result<PodVolume, Cause> {
        let claim = request(name, self.claims(pod).get_opt(name)).await?;
        let claim = claim.ok_or_else(|| unusable(name, "does not exist"))?;
        let bound = self.read_volume(name, sources::bound_volume(pod, volume, &claim, is_placed)?).await?;
        sources::claimed(pod, volume, (&claim, &bound), self.region.as_deref())
    }

    async fn read_volume(&self, claim: &str, name: &str) -> Result<PersistentVolume, Cause> {
        request(claim, Api::all(self.kube.clone()).get(name)).await
    }

    fn claims(&self, pod: &Pod) -> Api<PersistentVolumeClaim> {
        Api::namespaced(self.kube.clone(), &pod.namespace().unwrap_or_default())
    }

    /// Another pod that has the claim on `instance`, or on an ordinary node.
    pub(super) async fn other_user(&self, pod: &Pod, claim: &str, instance: Option<&InstanceId>) -> Option<String> {
        let api = Api::<Pod>::namespaced(self.kube.clone(), &pod.namespace()?);
        let listed = request(claim, api.list(&ListParams::default().match_any())).await.ok()?;
        let has_claim =
            |other: &Pod| other.spec.iter().flat_map(used_by).any(|it| claim_name(other, it).as_deref() == Some(claim));
        let is_there = |other: &Pod| match recorded_placement(other) {
            Some(placed) => instance.is_some_and(|id| id.as_str() == placed),
            None => !is_terminal(other) && other.status.as_ref().is_some_and(|status| status.pod_ip.is_some()),
        };
        let other = listed.iter().find(|other| other.uid() != pod.uid() && has_claim(other) && is_there(other))?;
        Some(format!("pod {} on node {}", other.name_any(), node_name(other)))
    }

    /// Ends a resize of the claim, as a kubelet does, once `bytes` are in use. Returns whether one is still under way.
    pub(crate) async fn finish_resize(&self, pod: &Pod, name: &str, bytes: u64) -> Result<bool, Cause> {
        let claims = self.claims(pod);
        let claim = request(name, claims.get(name)).await?;
        let (spec, status) = (claim.spec.clone().unwrap_or_default(), claim.status.clone().unwrap_or_default());
        if storage(&spec.resources.unwrap_or_default().requests) <= storage(&status.capacity) {
            return Ok(false);
        }
        let capacity =
            self.read_volume(name, &spec.volume_name.unwrap_or_default()).await?.spec.unwrap_or_default().capacity;
        if storage(&capacity) <= storage(&status.capacity) || bytes < storage(&capacity) {
            return Ok(true);
        }
        let mut conditions = status.conditions.unwrap_or_default();
        conditions.retain(|it| !["Resizing", "FileSystemResizePending", "NodeResizeError"].contains(&&*it.type_));
        let patch = json!({
            "metadata": {"resourceVersion": claim.metadata.resource_version},
            "status": {"capacity": capacity, "conditions": conditions, "allocatedResourceStatuses": {"storage": Value::Null}},
        });
        request(name, claims.patch_status(name, &PatchParams::default(), &Patch::Merge(patch))).await.map(|_| false)
    }
}

fn storage(amounts: &Option<BTreeMap<String, Quantity>>) -> u64 {
    amounts.as_ref().and_then(|all| ParsedQuantity::try_from(all.get("storage")?).ok()).unwrap_or_default().units()
}

async fn request<T>(claim: &str, call: impl Future<Output = kube::Result<T>>) -> Result<T, Cause> {
    let reply = tokio::time::timeout(REQUEST_LIMIT, call).await.map_err(|late| late.to_string());
    let reply = reply.and_then(|reply| reply.map_err(|error| error_chain(&error)));
    reply.map_err(|why| unusable(claim, format!("cannot be looked up: {why}")))
}
