//! What the fleet needs from Kubernetes.

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams};
use kube::core::DeserializeGuard;
use kube::{Api, ResourceExt};
use provider_core::pod::{PROVISIONING, has_succeeded, is_terminal, node_name, recorded_placement};
use provider_core::{BoxError, Change, InstanceId, PodUid, Watch, field_selector, node_group};

use crate::class::{Classes, GroupKey, InstanceClass, InstanceClassStatus, annotations};

/// A parsed pod takes some 35 KiB.
const PAGE_SIZE: u32 = 200;

/// What the fleet needs from Kubernetes.
#[cfg_attr(any(test, feature = "mock"), mockall::automock)]
#[async_trait]
pub trait Cluster: Send + Sync {
    /// All classes, at first and after each change. The stream goes on after an error, and paces its own retries.
    fn watch_classes(&self) -> BoxStream<'static, Result<Classes, BoxError>>;

    /// Merges `status` into that of a class.
    async fn write_class_status(&self, class: &str, status: &InstanceClassStatus) -> Result<(), BoxError>;

    /// Every pod on a node's Nodes, as of now or later. Instances are terminated on its word, so it must not come from a cache.
    async fn list_pods(&self, node: &str) -> Result<Vec<PodRecord>, BoxError>;
}

/// What garbage collection needs to know of a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PodRecord {
    /// Its UID.
    pub uid: PodUid,
    /// The instance that its status names.
    pub instance: Option<InstanceId>,
    /// Whether it has succeeded or failed.
    pub is_finished: bool,
    /// Its namespace.
    pub namespace: String,
    /// The class that it names.
    pub class: Option<String>,
    /// Whether its status says that an instance is on its way.
    pub is_provisioning: bool,
    /// Whether it has succeeded.
    pub has_succeeded: bool,
    pub(crate) group: Option<GroupKey>,
}

impl PodRecord {
    /// `None` for a pod with no UID.
    pub fn of(pod: &Pod) -> Option<Self> {
        let instance = recorded_placement(pod).and_then(|id| id.parse().ok());
        let class = annotations::get(pod, annotations::CLASS).map(str::to_owned);
        let is_provisioning = pod.status.as_ref().and_then(|status| status.reason.as_deref()) == Some(PROVISIONING);
        Some(Self {
            uid: PodUid::of(pod).ok()?,
            instance,
            is_finished: is_terminal(pod),
            namespace: pod.namespace().unwrap_or_default(),
            class,
            is_provisioning,
            has_succeeded: has_succeeded(pod),
            group: GroupKey::of(pod).ok().flatten(),
        })
    }
}

/// [`Cluster`] on an API server. It lists and watches `instanceclasses`, patches their status, and lists pods.
#[derive(Clone)]
pub struct KubeCluster {
    classes: Api<DeserializeGuard<InstanceClass>>,
    pods: Api<Pod>,
}

impl KubeCluster {
    /// Uses this client.
    pub fn new(client: kube::Client) -> Self {
        Self { classes: Api::all(client.clone()), pods: Api::all(client) }
    }

    /// All classes, as they are now.
    ///
    /// # Errors
    /// If the API server fails or refuses.
    pub async fn list_classes(&self) -> kube::Result<Classes> {
        Ok(self.classes.list(&ListParams::default()).await?.into_iter().map(entry).collect())
    }

    /// What `reduce` makes of each pod on a node's Nodes, or for an empty name of each that is not scheduled.
    ///
    /// # Errors
    /// If the API server fails or refuses.
    #[doc(hidden)]
    pub async fn pods_on<T>(&self, node: &str, reduce: fn(Pod) -> Option<T>) -> kube::Result<Vec<T>> {
        // No selector names a group, and a listing of its Nodes would miss the pods of one that was deleted.
        let bound = if node.is_empty() { field_selector("spec.nodeName", "") } else { "spec.nodeName!=".to_owned() };
        let mut params = ListParams::default().fields(&bound).limit(PAGE_SIZE);
        let mut all = Vec::new();
        loop {
            let page = self.pods.list(&params).await?;
            all.extend(page.items.into_iter().filter(|pod| node_group(node_name(pod)) == node).filter_map(reduce));
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => params = params.continue_token(&token),
                None => return Ok(all),
            }
        }
    }
}

fn entry(class: DeserializeGuard<InstanceClass>) -> (String, Result<InstanceClass, String>) {
    (class.name_any(), class.0.map_err(|bad| bad.error))
}

#[async_trait]
impl Cluster for KubeCluster {
    fn watch_classes(&self) -> BoxStream<'static, Result<Classes, BoxError>> {
        let mut classes = Classes::new();
        let apply = move |change| {
            match change {
                Change::Listed(all) => classes = Classes::from_iter(all),
                Change::Applied(class) => classes.extend([class]),
                Change::Deleted((name, _)) => drop(classes.remove(&name)),
                Change::Failed(why) => return Err(why.into()),
            }
            Ok(classes.clone())
        };
        Watch::new(self.classes.clone(), None, entry).into_stream().map(apply).boxed()
    }

    async fn write_class_status(&self, class: &str, status: &InstanceClassStatus) -> Result<(), BoxError> {
        let patch = Patch::Merge(serde_json::json!({ "status": status }));
        self.classes.patch_status(class, &PatchParams::default(), &patch).await?;
        Ok(())
    }

    async fn list_pods(&self, node: &str) -> Result<Vec<PodRecord>, BoxError> {
        Ok(self.pods_on(node, |pod| PodRecord::of(&pod)).await?)
    }
}
