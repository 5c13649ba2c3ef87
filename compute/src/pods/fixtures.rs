//! Pods and instances for this module's tests.

use std::sync::Arc;

use k8s_openapi::DeepMerge;
use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::{DesiredPod, PodInputs, ResolvedContainer};
use provider_core::{Instance, PodUid};
use serde_json::{Value, json};

/// A pod with one container `c`, and `changes` laid over it.
pub fn pod(changes: Value) -> Pod {
    let mut pod = json!({
        "metadata": { "name": "p", "namespace": "n", "uid": "u" },
        "spec": { "nodeName": "node", "containers": [{ "name": "c", "image": "busybox" }] },
    });
    pod.merge_from(changes);
    serde_json::from_value(pod).unwrap()
}

pub fn desired(pod: Pod) -> DesiredPod {
    let mut inputs = PodInputs::default();
    for container in &pod.spec.as_ref().unwrap().containers {
        let mut resolved = ResolvedContainer::default();
        resolved.spec = container.clone();
        inputs.containers.push(resolved);
    }
    DesiredPod::new(PodUid::of(&pod).unwrap(), Arc::new(pod), Arc::new(inputs))
}

pub fn instance(id: &str) -> Instance {
    let mut instance = Instance::new(id.parse().unwrap(), [10, 0, 0, 9].into());
    instance.is_claimed = true;
    instance
}
