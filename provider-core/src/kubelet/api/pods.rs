//! Finding this node's pods.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::{Api, Client};
use serde::Deserialize;

use super::error::HttpError;
use crate::pod::{declared_containers, node_name, recorded_containers};
use crate::{PodLifecycle, PodUid, node_group};

/// How long a request waits for a pod that the API server has given this node to reach the provider.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(5);
const ARRIVAL_CHECK_PERIOD: Duration = Duration::from_millis(50);

#[derive(Deserialize)]
pub(super) struct PodPath {
    pub namespace: String,
    pub name: String,
    pub uid: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct ContainerPath {
    #[serde(flatten)]
    pub pod: PodPath,
    pub container: String,
}

pub(super) struct KnownPod {
    pub uid: PodUid,
    pub pod: Arc<Pod>,
}

impl KnownPod {
    pub fn has_container(&self, name: &str) -> bool {
        declared_containers(&self.pod).any(|(declared, _)| declared == name)
    }
}

/// One node's share of the provider's pods.
pub(super) struct NodePods {
    pub client: Client,
    pub node: String,
    pub lifecycle: Arc<dyn PodLifecycle>,
}

impl NodePods {
    pub async fn list(&self) -> Result<Vec<KnownPod>, HttpError> {
        let pods = self.lifecycle.list_pods().await?.into_iter().filter(|pod| self.is_here(pod));
        Ok(pods.filter_map(|pod| Some(KnownPod { uid: PodUid::of(&pod).ok()?, pod })).collect())
    }

    pub async fn find(&self, path: &PodPath) -> Result<KnownPod, HttpError> {
        let mut candidates = self.lifecycle.pods_named(&path.namespace, &path.name).await?;
        candidates.retain(|pod| self.is_at(pod, path));
        let pod = match candidates.len() {
            1 => candidates.pop(),
            _ => tokio::time::timeout(ARRIVAL_LIMIT, self.ask_api_server(path)).await.ok().flatten(),
        };
        let known = pod.and_then(|pod| Some(KnownPod { uid: PodUid::of(&pod).ok()?, pod }));
        known.ok_or_else(|| HttpError::new(StatusCode::NOT_FOUND, format!("pod {:?} does not exist", path.name)))
    }

    /// For a name that the provider does not know yet, as just after a restart, or that a pod which is still stopping
    /// shares with its successor.
    async fn ask_api_server(&self, path: &PodPath) -> Option<Arc<Pod>> {
        let is_name = |text: &str| text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'.');
        if !is_name(&path.namespace) || !is_name(&path.name) {
            return None;
        }
        let pod = Api::<Pod>::namespaced(self.client.clone(), &path.namespace).get(&path.name).await.ok()?;
        let uid = PodUid::of(&pod).ok().filter(|_| self.is_at(&pod, path))?;
        loop {
            // A provider's notices are for the pod loop alone, so there is nothing to wait on.
            match self.lifecycle.get_pod(&uid).await {
                Ok(pod) => return Some(pod),
                Err(_) => tokio::time::sleep(ARRIVAL_CHECK_PERIOD).await,
            }
        }
    }

    /// Prefers the provider's report, since the recorded status may lag behind it.
    pub async fn container_status(
        &self,
        pod: &KnownPod,
        container: &str,
    ) -> Result<Option<ContainerStatus>, HttpError> {
        let reported = self.lifecycle.pod_status(&pod.uid).await?.containers;
        Ok(reported.iter().chain(recorded_containers(&pod.pod)).find(|status| status.name == container).cloned())
    }

    pub async fn is_kept(&self, pod: &KnownPod) -> Result<bool, HttpError> {
        let report = self.lifecycle.pod_status(&pod.uid).await?;
        Ok(report.is_kept && report.finished)
    }

    fn is_here(&self, pod: &Pod) -> bool {
        node_group(node_name(pod)) == self.node
    }

    fn is_at(&self, pod: &Pod, path: &PodPath) -> bool {
        pod.metadata.name.as_ref() == Some(&path.name)
            && pod.metadata.namespace.as_ref() == Some(&path.namespace)
            && (path.uid.is_none() || path.uid == pod.metadata.uid)
            && self.is_here(pod)
    }
}
