//! [`ClusterContext`] on an API server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::{Event, Node, Pod, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::Ingress;
use kube::api::DeleteParams;
use kube::core::{Selector, SelectorExt};
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::deletion::Deleter;
use super::pods::PodCache;
use super::store::{Store, Unsynced};
use super::writes::{Namespaced, Writes};
use super::{ClusterContext, ClusterError, ClusterIdentity, DeleteCondition, Owner, PodChange, PodNotification};
use crate::PodUid;
use crate::stats::Summary;

/// [`ClusterContext`] on an API server. Dropping it ends its tasks.
///
/// Give it a client that impersonates nobody: the client's groups would be added to each [`Owner`]'s.
pub struct KubeContext {
    pub(super) identity: ClusterIdentity,
    pub(super) writes: Writes,
    pub(super) deleter: Arc<Deleter>,
    pub(super) nodes: Option<Arc<Store<Node>>>,
    pub(super) pods: Option<Arc<PodCache>>,
    pub(super) has_all_pods: bool,
    pub(super) managed: Option<Selector>,
    pub(super) events: Option<Arc<Store<Event>>>,
    pub(super) services: Option<Associated<Service>>,
    pub(super) ingresses: Option<Associated<Ingress>>,
    pub(super) endpoint_slices: Option<Arc<Store<EndpointSlice>>>,
    pub(super) sync_timeout: Duration,
    pub(super) unsynced: Unsynced,
    pub(super) stopped: CancellationToken,
    pub(super) tasks: Mutex<Tasks>,
}

#[derive(Default)]
pub(super) struct Tasks {
    pub(super) unstarted: Vec<BoxFuture<'static, ()>>,
    pub(super) running: JoinSet<()>,
}

/// Objects that belong to pods, indexed by their namespace and their values for these labels.
pub(super) struct Associated<K> {
    pub(super) labels: Vec<String>,
    pub(super) store: Arc<Store<K>>,
}

/// The index key of an object, or else the labels that it lacks.
pub(super) fn association(
    namespace: String,
    object: &impl Resource,
    labels: &[String],
) -> Result<Vec<String>, Vec<String>> {
    let missing: Vec<_> = labels.iter().filter(|label| !object.labels().contains_key(*label)).cloned().collect();
    let values = labels.iter().filter_map(|label| object.labels().get(label)).cloned();
    if missing.is_empty() { Ok(std::iter::once(namespace).chain(values).collect()) } else { Err(missing) }
}

impl KubeContext {
    fn ensure_running(&self) -> Result<(), ClusterError> {
        let is_running = !self.tasks.lock().running.is_empty();
        (is_running && self.unsynced.borrow().is_empty()).then_some(()).ok_or(ClusterError::NotRunning)
    }

    fn readable<'a, C>(&self, cache: Option<&'a C>, method: &'static str) -> Result<&'a C, ClusterError> {
        let cache = cache.ok_or(ClusterError::NotCached(method))?;
        self.ensure_running().map(|()| cache)
    }

    fn managed(&self, read: fn(&PodCache) -> Vec<Arc<Pod>>) -> Result<Vec<Arc<Pod>>, ClusterError> {
        let labels = self.managed.as_ref().ok_or(ClusterError::NotCached("managed_pods"))?;
        let mut pods = read(self.readable(self.pods.as_deref(), "managed_pods")?);
        pods.retain(|pod| labels.matches(pod.labels()));
        Ok(pods)
    }

    fn associated_with<K: Resource>(&self, cache: &Associated<K>, pod: &Pod) -> Result<Vec<Arc<K>>, ClusterError> {
        if cache.labels.is_empty() {
            return Err(ClusterError::Invalid("with no association labels, all would belong to every pod".into()));
        }
        let namespace = self.writes.namespace_of(pod);
        let name = format!("{namespace}/{}", pod.name_any());
        let index_key = association(namespace, pod, &cache.labels);
        Ok(cache.store.find(&index_key.map_err(|labels| ClusterError::MissingLabels { pod: name, labels })?))
    }

    async fn delete<K: Namespaced>(&self, object: &K) -> Result<(), ClusterError> {
        self.writes.delete::<K>(&self.writes.target(object)?, DeleteParams::default()).await.map(drop)
    }
}

#[async_trait]
impl ClusterContext for KubeContext {
    fn identity(&self) -> &ClusterIdentity {
        &self.identity
    }

    async fn start(&self) -> Result<(), ClusterError> {
        {
            let Tasks { unstarted, running } = &mut *self.tasks.lock();
            running.extend(unstarted.drain(..));
        }
        let mut unsynced = self.unsynced.subscribe();
        tokio::select! {
            biased;
            () = self.stopped.cancelled() => Err(ClusterError::NotRunning),
            _ = unsynced.wait_for(BTreeMap::is_empty) => Ok(()),
            () = tokio::time::sleep(self.sync_timeout) => {
                let reasons = self.unsynced.borrow().iter().map(|(kind, reason)| format!("{kind}: {reason}")).collect();
                Err(ClusterError::NotSynced(reasons))
            }
        }
    }

    async fn stop(&self) {
        self.stopped.cancel();
        let mut running = std::mem::take(&mut *self.tasks.lock()).running;
        self.pods.iter().for_each(|pods| pods.close());
        running.shutdown().await;
    }

    fn watch_pods(&self) -> Result<BoxStream<'static, PodChange>, ClusterError> {
        self.pods.as_ref().ok_or(ClusterError::NotCached("managed_pods"))?.changes().ok_or(ClusterError::NotRunning)
    }

    fn subscribe_pods(&self) -> Result<BoxStream<'static, PodNotification>, ClusterError> {
        self.pods.as_ref().ok_or(ClusterError::NotCached("managed_pods"))?.subscribe().ok_or(ClusterError::NotRunning)
    }

    fn node(&self, name: &str) -> Result<Option<Arc<Node>>, ClusterError> {
        Ok(self.readable(self.nodes.as_ref(), "nodes")?.get(&(String::new(), name.to_owned())))
    }

    fn nodes(&self) -> Result<Vec<Arc<Node>>, ClusterError> {
        Ok(self.readable(self.nodes.as_ref(), "nodes")?.all())
    }

    fn all_pods(&self) -> Result<Vec<Arc<Pod>>, ClusterError> {
        Ok(self.readable(self.pods.as_ref().filter(|_| self.has_all_pods), "all_pods")?.with_submitted())
    }

    fn active_managed_pods(&self) -> Result<Vec<Arc<Pod>>, ClusterError> {
        self.managed(PodCache::watched)
    }

    fn managed_pods(&self) -> Result<Vec<Arc<Pod>>, ClusterError> {
        self.managed(PodCache::with_submitted)
    }

    fn pod_events(&self, pod: &PodUid) -> Result<Vec<Arc<Event>>, ClusterError> {
        Ok(self.readable(self.events.as_ref(), "pod_events")?.find(&[pod.to_string()]))
    }

    fn services(&self, pod: &Pod) -> Result<Vec<Arc<Service>>, ClusterError> {
        self.associated_with(self.readable(self.services.as_ref(), "services")?, pod)
    }

    fn ingresses(&self, pod: &Pod) -> Result<Vec<Arc<Ingress>>, ClusterError> {
        self.associated_with(self.readable(self.ingresses.as_ref(), "ingresses")?, pod)
    }

    fn endpoint_slices(&self, namespace: &str, labels: &Selector) -> Result<Vec<Arc<EndpointSlice>>, ClusterError> {
        let mut slices = self.readable(self.endpoint_slices.as_ref(), "endpoint_slices")?.find(&[namespace.to_owned()]);
        slices.retain(|slice| labels.matches(slice.labels()));
        Ok(slices)
    }

    async fn node_stats(&self, node: &str) -> Result<Summary, ClusterError> {
        self.writes.node_stats(node).await
    }

    async fn submit_pod(&self, mut pod: Pod, owner: &Owner) -> Result<Pod, ClusterError> {
        self.writes.complete(&mut pod);
        let submission = self.pods.as_ref().map(|cache| cache.submitting(pod.clone()));
        let created = self.writes.create(pod, Some(owner)).await?;
        if let Some(submission) = submission {
            submission.confirm(created.clone());
        }
        Ok(created)
    }

    async fn submit_service(&self, service: Service) -> Result<Service, ClusterError> {
        self.writes.create(service, None).await
    }

    async fn submit_ingress(&self, ingress: Ingress) -> Result<Ingress, ClusterError> {
        self.writes.create(ingress, None).await
    }

    async fn delete_service(&self, service: &Service) -> Result<(), ClusterError> {
        self.delete(service).await
    }

    async fn delete_ingress(&self, ingress: &Ingress) -> Result<(), ClusterError> {
        self.delete(ingress).await
    }

    async fn annotate_pod(&self, pod: &Pod, annotations: BTreeMap<String, String>) -> Result<(), ClusterError> {
        self.writes.annotate(&self.writes.target(pod)?, annotations).await
    }

    fn queue_deletion(&self, pod: &Pod) -> Result<(), ClusterError> {
        self.ensure_running()?;
        self.deleter.enqueue(pod)
    }

    async fn delete_pod_if(&self, pod: &Pod, condition: DeleteCondition) -> Result<(), ClusterError> {
        self.deleter.delete_if(pod, condition).await
    }
}
