//! The pod that every benchmark runs, and a watch on it.

use anyhow::{Context, Result};
use futures::stream::{BoxStream, StreamExt};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::api::{Patch, PatchParams};
use kube::runtime::wait::await_condition;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Duration, timeout};

use crate::control_plane;
use crate::sandbox::{BUSYBOX, KUBELET_NODE};

const PATIENCE: Duration = Duration::from_secs(300);

/// A pod that waits, and ends at once when told to. Without a node, the scheduler picks one.
pub fn idle_pod(name: &str, node: Option<&str>) -> Result<Pod> {
    let container =
        json!({"name": "main", "image": BUSYBOX, "command": ["sh", "-c", "trap exit TERM; sleep 9999 & wait"]});
    let tolerations = json!([{"key": "virtual-kubelet.io/provider", "operator": "Exists"}]);
    let spec = json!({"containers": [container], "tolerations": tolerations, "nodeName": node});
    Ok(serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}))?)
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

pub async fn apply<K>(client: &Client, namespace: &str, name: &str, mut object: Value) -> Result<()>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug,
{
    (object["apiVersion"], object["kind"]) = (json!(K::api_version(&())), json!(K::kind(&())));
    object["metadata"]["name"] = json!(name);
    Api::<K>::namespaced(client.clone(), namespace)
        .patch(name, &PatchParams::apply("bench"), &Patch::Apply(object))
        .await?;
    Ok(())
}

/// Leaves the scheduler only the real kubelet.
pub async fn cordon_virtual_nodes(client: &Client) -> Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    for name in nodes.list_metadata(&Default::default()).await?.iter().map(ResourceExt::name_any) {
        if name != KUBELET_NODE {
            nodes.cordon(&name).await?;
        }
    }
    Ok(())
}

/// A new namespace, and a watch on its pods that has begun.
pub struct Workspace {
    pub namespace: String,
    pub pods: Api<Pod>,
    events: BoxStream<'static, watcher::Result<watcher::Event<Pod>>>,
}

impl Workspace {
    pub async fn create(client: &Client) -> Result<Self> {
        let namespace = control_plane::create_namespace(client, "bench").await?;
        let maps = Api::<ConfigMap>::namespaced(client.clone(), &namespace);
        await_condition(maps, "kube-root-ca.crt", |map: Option<&ConfigMap>| map.is_some()).await?;
        let pods = Api::namespaced(client.clone(), &namespace);
        let events = watcher(pods.clone(), watcher::Config::default()).default_backoff().boxed();
        let mut workspace = Self { namespace, pods, events };
        workspace.until(|event| matches!(event, watcher::Event::InitDone)).await?;
        Ok(workspace)
    }

    pub async fn until(&mut self, mut is_done: impl FnMut(&watcher::Event<Pod>) -> bool) -> Result<()> {
        loop {
            let event = timeout(PATIENCE, self.events.next()).await.context("the pods stopped changing")?;
            if event.context("the watch ended")?.is_ok_and(|event| is_done(&event)) {
                return Ok(());
            }
        }
    }

    /// Shows each version of each pod to `is_done`, until it says so.
    pub async fn follow(&mut self, mut is_done: impl FnMut(&Pod) -> bool) -> Result<()> {
        use watcher::Event::{Apply, InitApply};
        self.until(|event| matches!(event, Apply(pod) | InitApply(pod) if is_done(pod))).await
    }

    pub async fn start(&mut self, name: &str) -> Result<Pod> {
        self.run(&idle_pod(name, None)?).await
    }

    pub async fn run(&mut self, pod: &Pod) -> Result<Pod> {
        let name = self.pods.create(&Default::default(), pod).await?.metadata.name;
        let mut ready = None;
        self.follow(|pod| pod.metadata.name == name && is_ready(pod) && ready.replace(pod.clone()).is_none()).await?;
        ready.context("no pod is ready")
    }

    pub async fn delete(&mut self, name: &str) -> Result<()> {
        self.pods.delete(name, &Default::default()).await?;
        self.until(|event| matches!(event, watcher::Event::Delete(_))).await
    }
}
