//! The requests that create, repair and delete one Node.

use k8s_openapi::api::core::v1::{Node, ObjectReference, Pod, Toleration};
use k8s_openapi::api::storage::v1::CSINode;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;

use super::member::mac_taint;
use super::ownership;
use super::plan::Wanted;
use super::state::REQUEST_TIMEOUT;
use crate::kubelet::pods::is_of_daemon_set;
use crate::requests::{RequestError, delete_exactly, within};
use crate::{NodeTopology, field_selector};

/// Leaves in `current` the Node as it was last seen.
pub(super) async fn register(
    api: &Api<Node>,
    wanted: &Wanted<'_>,
    current: &mut Option<Node>,
) -> Result<(), RequestError> {
    let outcome = write(api, wanted, current).await;
    if outcome.as_ref().is_err_and(|error| matches!(error.code(), Some(404 | 409))) {
        *current = within(REQUEST_TIMEOUT, api.get_opt(&wanted.member.name)).await?;
    }
    outcome
}

async fn write(api: &Api<Node>, wanted: &Wanted<'_>, current: &mut Option<Node>) -> Result<(), RequestError> {
    let (name, params) = (&wanted.member.name, PatchParams::default());
    let node = match current {
        Some(node) => node,
        None => {
            let created = within(REQUEST_TIMEOUT, api.create(&PostParams::default(), &wanted.new_node())).await?;
            tracing::info!(node = name, "registered the node");
            current.insert(created)
        }
    };
    if let Some(patch) = ownership::patch(wanted.group, wanted.release, wanted.is_cordoned, node) {
        *node = within(REQUEST_TIMEOUT, api.patch(name, &params, &Patch::Merge(patch))).await?;
    }
    if let Some(patch) = wanted.status_patch(node) {
        *node = within(REQUEST_TIMEOUT, api.patch_status(name, &params, &Patch::Merge(patch))).await?;
    }
    if let Some(patch) = wanted.spec_patch(node) {
        *node = within(REQUEST_TIMEOUT, api.patch(name, &params, &Patch::Merge(patch))).await?;
    }
    Ok(())
}

/// The Node owns it, so it goes with that.
pub(super) async fn apply_csi_node(client: &Client, node: &Node, topology: &NodeTopology) -> Result<(), RequestError> {
    let name = node.name_any();
    let drivers = topology.csi_drivers.iter();
    let drivers = drivers.map(|(driver, keys)| json!({"name": driver, "nodeID": name, "topologyKeys": keys}));
    let csi_node = json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "CSINode",
        "metadata": {"name": name, "ownerReferences": Vec::from_iter(node.owner_ref(&()))},
        "spec": {"drivers": Vec::from_iter(drivers)},
    });
    let (api, params) = (Api::<CSINode>::all(client.clone()), PatchParams::apply("solopod").force());
    within(REQUEST_TIMEOUT, api.patch(&name, &params, &Patch::Apply(csi_node))).await.map(drop)
}

/// Kubernetes deletes the pods of a Node that is gone, and the watch of pods may lag. Returns whether it is gone.
pub(super) async fn delete_if_empty(client: &Client, node: &Node) -> Result<bool, RequestError> {
    let name = node.name_any();
    let bound = ListParams::default().fields(&field_selector("spec.nodeName", &name));
    if !within(REQUEST_TIMEOUT, Api::<Pod>::all(client.clone()).list(&bound)).await?.iter().all(is_of_daemon_set) {
        return Ok(false);
    }
    within(
        REQUEST_TIMEOUT,
        delete_exactly(&Api::<Node>::all(client.clone()), &name, node.uid(), DeleteParams::default()),
    )
    .await?;
    tracing::info!(node = name, "deleted the node, which is empty");
    Ok(true)
}

/// Tolerations are among the few fields that may be added to a pod that exists.
pub(super) async fn tolerate_mac(
    client: &Client,
    pod: &ObjectReference,
    old: &[Toleration],
) -> Result<(), RequestError> {
    let taint = mac_taint();
    let new =
        Toleration { key: Some(taint.key), value: taint.value, effect: Some(taint.effect), ..Toleration::default() };
    let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid}, "spec": {"tolerations": ([old, &[new]].concat())}}));
    let api = Api::<Pod>::namespaced(client.clone(), pod.namespace.as_deref().unwrap_or_default());
    within(REQUEST_TIMEOUT, api.patch(pod.name.as_deref().unwrap_or_default(), &PatchParams::default(), &patch))
        .await
        .map(drop)
}
