//! What the webhooks decide. No I/O.

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{MIRROR_ANNOTATION, REVIEWED_ANNOTATION};
use crate::{POD_ENI_ANNOTATION, POD_ENI_RESOURCE};

const OS_LABELS: [&str; 2] = ["kubernetes.io/os", "beta.kubernetes.io/os"];
/// EKS gives it the pods that go to Fargate.
const FARGATE_SCHEDULER: &str = "fargate-scheduler";

/// Whether `pod` could use a branch interface, and its first container requests none. The VPC CNI looks at no other.
pub(super) fn lacks_request(pod: &Pod) -> bool {
    let Some(spec) = &pod.spec else { return false };
    let is_windows = spec.os.as_ref().is_some_and(|os| os.name == "windows")
        || OS_LABELS.iter().any(|label| selects_nodes(pod, label, "windows"));
    let is_exempt = is_windows || spec.host_network == Some(true) || pod.annotations().contains_key(MIRROR_ANNOTATION);
    let Some(first) = spec.containers.first() else { return false };
    let mut amounts = first.resources.iter().flat_map(|it| [&it.requests, &it.limits]).flatten();
    !is_exempt && !amounts.any(|amounts| amounts.contains_key(POD_ENI_RESOURCE))
}

/// A pod that may land on either kind of node gets the request, which virtual nodes accept too.
pub(super) fn avoids_ordinary_nodes(pod: &Pod) -> bool {
    let is_for_fargate =
        |spec: &PodSpec| spec.scheduler_name.as_deref() == Some(FARGATE_SCHEDULER) && spec.node_name.is_none();
    selects_nodes(pod, "type", "virtual-kubelet") || pod.spec.as_ref().is_some_and(is_for_fargate)
}

fn selects_nodes(pod: &Pod, label: &str, value: &str) -> bool {
    let selector = pod.spec.as_ref().and_then(|spec| spec.node_selector.as_ref());
    selector.and_then(|labels| labels.get(label)).is_some_and(|selected| selected == value)
}

/// A JSON patch that has the first container request one interface. It replaces nothing, so unknown fields stay.
pub(super) fn request_patch(pod: &Pod) -> Value {
    const RESOURCES: &str = "/spec/containers/0/resources";
    let add = |path: String, value: Value| json!({ "op": "add", "path": path, "value": value });
    let one = json!({ POD_ENI_RESOURCE: "1" });
    let first = pod.spec.as_ref().and_then(|spec| spec.containers.first());
    let Some(resources) = first.and_then(|container| container.resources.as_ref()) else {
        return json!([add(RESOURCES.to_owned(), json!({ "requests": one, "limits": one }))]);
    };
    let extend = |(key, exists)| match exists {
        true => add(format!("{RESOURCES}/{key}/{}", POD_ENI_RESOURCE.replace('/', "~1")), json!("1")),
        false => add(format!("{RESOURCES}/{key}"), one.clone()),
    };
    json!([("requests", resources.requests.is_some()), ("limits", resources.limits.is_some())].map(extend))
}

/// A JSON patch that marks the pod as one that needs no branch interface.
pub(super) fn reviewed_patch(pod: &Pod) -> Value {
    let (path, value) = match pod.metadata.annotations {
        Some(_) => (format!("/metadata/annotations/{}", REVIEWED_ANNOTATION.replace('/', "~1")), json!("true")),
        None => ("/metadata/annotations".to_owned(), json!({ REVIEWED_ANNOTATION: "true" })),
    };
    json!([{ "op": "add", "path": path, "value": value }])
}

/// Whether a write sets, changes or removes the interface annotation of a pod that could run with it.
/// A Binding counts too, as its annotations are copied to the pod.
pub(super) fn touches_annotation(kind: &str, new: &Value, old: &Value) -> bool {
    let annotation = |object: &Value, key: &str| object["metadata"]["annotations"][key].as_str().map(str::to_owned);
    // No kubelet runs a mirror pod, and the API server lets no pod become one.
    let is_mirror = kind == "Pod" && annotation(new, MIRROR_ANNOTATION).is_some();
    !is_mirror && annotation(new, POD_ENI_ANNOTATION) != annotation(old, POD_ENI_ANNOTATION)
}
