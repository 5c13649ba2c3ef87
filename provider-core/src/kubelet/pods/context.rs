//! What all pod workers share.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::Client;

use super::store::PodStore;
use crate::events::{self, Recorder};
use crate::kubelet::inputs::InputStore;
use crate::kubelet::metrics::Metrics;
use crate::pod::PodEvent;
use crate::requests::ConcurrencyLimit;
use crate::{Clock, PodLifecycle};

pub(in crate::kubelet) struct WorkerContext {
    pub client: Client,
    pub provider: Arc<dyn PodLifecycle>,
    pub clock: Clock,
    pub recorder: Recorder,
    pub requests: ConcurrencyLimit,
    pub inputs: Arc<InputStore>,
    pub store: Arc<PodStore>,
    pub metrics: Metrics,
}

impl WorkerContext {
    pub(super) fn record(&self, pod: &Pod, event: PodEvent) {
        let mut object = events::reference(pod);
        object.field_path = event.container.and_then(|name| field_path(pod, &name));
        self.recorder.record(object, event.kind, event.cause);
    }
}

fn field_path(pod: &Pod, name: &str) -> Option<String> {
    let spec = pod.spec.as_ref()?;
    let lists = [
        ("containers", spec.containers.iter().any(|container| container.name == name)),
        ("initContainers", spec.init_containers.iter().flatten().any(|container| container.name == name)),
        ("ephemeralContainers", spec.ephemeral_containers.iter().flatten().any(|container| container.name == name)),
    ];
    lists.into_iter().find(|(_, has_it)| *has_it).map(|(list, _)| format!("spec.{list}{{{name}}}"))
}
