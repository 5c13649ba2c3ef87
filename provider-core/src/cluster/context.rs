//! The trait, and the types in its signatures.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::{Event, Node, Pod, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::Ingress;
use kube::core::Selector;

use super::ClusterError;
use crate::PodUid;
use crate::stats::Summary;

/// A cached view of one cluster, and safe ways to change it.
///
/// A read fails unless its cache was asked for and has synced, so an empty answer is never a guess. Lists are sorted
/// by namespace and name. An object without a namespace is taken to be in the context's.
#[cfg_attr(any(test, feature = "mock"), mockall::automock)]
#[async_trait]
pub trait ClusterContext: Send + Sync {
    /// Which cluster this is.
    fn identity(&self) -> &ClusterIdentity;

    /// Starts the caches and the deletion queue, and waits until every cache has synced.
    ///
    /// # Errors
    /// [`ClusterError::NotSynced`] after the time-out; the caches keep trying, and another call waits again.
    /// [`ClusterError::NotRunning`] after a stop.
    async fn start(&self) -> Result<(), ClusterError>;

    /// Ends all background work and every stream, for good. Deletions that are still queued are dropped.
    async fn stop(&self);

    /// Changes to the cached pods from now on. Reads show a change before the stream does. A slow reader gets
    /// [`PodChange::Lagged`]; [`subscribe_pods`](Self::subscribe_pods) loses nothing.
    ///
    /// # Errors
    /// If no pod cache was asked for, or the context has been stopped.
    fn watch_pods(&self) -> Result<BoxStream<'static, PodChange>, ClusterError>;

    /// Every cached pod as [`Added`](PodNotification::Added), and then every change, as an informer's handler gets them.
    ///
    /// Nothing is dropped: changes queue up in memory until they are read or the stream is dropped.
    ///
    /// # Errors
    /// If no pod cache was asked for, or the context has been stopped.
    fn subscribe_pods(&self) -> Result<BoxStream<'static, PodNotification>, ClusterError>;

    /// The node of this name, if there is one.
    ///
    /// # Errors
    /// [`ClusterError::NotCached`] or [`ClusterError::NotRunning`].
    fn node(&self, name: &str) -> Result<Option<Arc<Node>>, ClusterError>;

    /// All nodes.
    ///
    /// # Errors
    /// [`ClusterError::NotCached`] or [`ClusterError::NotRunning`].
    fn nodes(&self) -> Result<Vec<Arc<Node>>, ClusterError>;

    /// All pods, with those just submitted.
    ///
    /// # Errors
    /// [`ClusterError::NotCached`] or [`ClusterError::NotRunning`].
    fn all_pods(&self) -> Result<Vec<Arc<Pod>>, ClusterError>;

    /// The managed pods that the API server has shown to exist, in any phase.
    ///
    /// # Errors
    /// [`ClusterError::NotCached`] or [`ClusterError::NotRunning`].
    fn active_managed_pods(&self) -> Result<Vec<Arc<Pod>>, ClusterError>;

    /// The active managed pods and those just submitted. A pod has no UID until its creation is answered.
    ///
    /// # Errors
    /// [`ClusterError::NotCached`] or [`ClusterError::NotRunning`].
    fn managed_pods(&self) -> Result<Vec<Arc<Pod>>, ClusterError>;

    /// The events about one pod, and none about another of the same name.
    ///
    /// # Errors
    /// [`ClusterError::NotCached`] or [`ClusterError::NotRunning`].
    fn pod_events(&self, pod: &PodUid) -> Result<Vec<Arc<Event>>, ClusterError>;

    /// The Services in the pod's namespace that have the pod's values for all association labels.
    ///
    /// # Errors
    /// As for any read, and [`ClusterError::MissingLabels`] if the pod lacks an association label.
    fn services(&self, pod: &Pod) -> Result<Vec<Arc<Service>>, ClusterError>;

    /// The Ingresses in the pod's namespace that have the pod's values for all association labels.
    ///
    /// # Errors
    /// As for any read, and [`ClusterError::MissingLabels`] if the pod lacks an association label.
    fn ingresses(&self, pod: &Pod) -> Result<Vec<Arc<Ingress>>, ClusterError>;

    /// The EndpointSlices of a namespace that have these labels.
    ///
    /// # Errors
    /// [`ClusterError::NotCached`] or [`ClusterError::NotRunning`].
    fn endpoint_slices(&self, namespace: &str, labels: &Selector) -> Result<Vec<Arc<EndpointSlice>>, ClusterError>;

    /// Asks a node's kubelet, through the API server, what it and its pods use.
    ///
    /// # Errors
    /// If a name is invalid, or the request fails or times out.
    async fn node_stats(&self, node: &str) -> Result<Summary, ClusterError>;

    /// Creates a pod with the rights of its owner.
    ///
    /// Reads show it at once, until the watch delivers it or a minute has passed. It is withdrawn from them if the
    /// call fails or is dropped.
    ///
    /// # Errors
    /// If a name is invalid, or the request fails or times out.
    async fn submit_pod(&self, pod: Pod, owner: &Owner) -> Result<Pod, ClusterError>;

    /// Creates a Service.
    ///
    /// # Errors
    /// If a name is invalid, or the request fails or times out.
    async fn submit_service(&self, service: Service) -> Result<Service, ClusterError>;

    /// Creates an Ingress.
    ///
    /// # Errors
    /// If a name is invalid, or the request fails or times out.
    async fn submit_ingress(&self, ingress: Ingress) -> Result<Ingress, ClusterError>;

    /// Deletes a Service, and spares one of the same name with another UID. It is no error if it is gone.
    ///
    /// # Errors
    /// If a name is invalid, or the request fails or times out.
    async fn delete_service(&self, service: &Service) -> Result<(), ClusterError>;

    /// Deletes an Ingress, and spares one of the same name with another UID. It is no error if it is gone.
    ///
    /// # Errors
    /// If a name is invalid, or the request fails or times out.
    async fn delete_ingress(&self, ingress: &Ingress) -> Result<(), ClusterError>;

    /// Adds or replaces annotations of a pod, and leaves its others.
    ///
    /// # Errors
    /// [`ClusterError::Gone`] if the pod no longer exists. Also if a name is invalid or the request fails.
    async fn annotate_pod(&self, pod: &Pod, annotations: BTreeMap<String, String>) -> Result<(), ClusterError>;

    /// Has a pod removed in the background, with retries.
    ///
    /// The pod gets the [`DELETION_MARK`](super::DELETION_MARK) and is deleted with its own grace period. It is
    /// force-deleted once its deletion time, its grace period and the kill time-out have passed one after the other.
    /// Nothing happens if it is in the queue or has just left it. A later pod of the same name is never deleted.
    ///
    /// # Errors
    /// [`ClusterError::QueueFull`], [`ClusterError::NotRunning`], or [`ClusterError::Invalid`] for a pod with no UID.
    fn queue_deletion(&self, pod: &Pod) -> Result<(), ClusterError>;

    /// Marks a pod, rereads it from the API server and deletes it if the condition holds. It is no error if it is gone.
    ///
    /// # Errors
    /// [`ClusterError::ConditionNotMet`] or [`ClusterError::Conflict`], after which the mark stays. Also if the pod has
    /// no UID or a request fails.
    async fn delete_pod_if(&self, pod: &Pod, condition: DeleteCondition) -> Result<(), ClusterError>;
}

/// The names by which a scheduler knows a cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterIdentity {
    /// The cluster's name.
    pub id: String,
    /// The name of the pool of clusters that it belongs to.
    pub pool: String,
}

impl ClusterIdentity {
    /// The cluster `id` in `pool`.
    pub fn new(id: impl Into<String>, pool: impl Into<String>) -> Self {
        Self { id: id.into(), pool: pool.into() }
    }
}

/// Whom to impersonate.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Owner {
    /// The user's name.
    pub user: String,
    /// The user's groups.
    pub groups: Vec<String>,
}

impl Owner {
    /// A user in no group.
    pub fn new(user: impl Into<String>) -> Self {
        Self { user: user.into(), groups: Vec::new() }
    }

    /// Adds a group.
    #[must_use]
    pub fn group(mut self, group: impl Into<String>) -> Self {
        self.groups.push(group.into());
        self
    }
}

/// What happened to a cached pod.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum PodChange {
    /// It entered the cache.
    Added(Arc<Pod>),
    /// It changed.
    Updated(Arc<Pod>),
    /// It left the cache; this is how it was last seen.
    Deleted(Arc<Pod>),
    /// The reader fell thousands of changes behind and lost some. Read the pods again.
    Lagged,
}

/// One item of [`ClusterContext::subscribe_pods`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum PodNotification {
    /// The pod was in the cache when the stream began, or has entered it since.
    Added(Arc<Pod>),
    /// The pod changed.
    Updated {
        /// As the stream last showed it.
        old: Arc<Pod>,
        /// As it is now.
        new: Arc<Pod>,
    },
    /// The pod left the cache; this is how it was last seen.
    Deleted(Arc<Pod>),
}

/// When [`ClusterContext::delete_pod_if`] may delete.
pub struct DeleteCondition {
    test: Box<dyn Fn(&Pod) -> bool + Send + Sync>,
    pins_version: bool,
}

impl DeleteCondition {
    /// Deletes if `test` holds for the pod as it was reread.
    pub fn new(test: impl Fn(&Pod) -> bool + Send + Sync + 'static) -> Self {
        Self { test: Box::new(test), pins_version: false }
    }

    /// Deletes only if the pod still has the resourceVersion that was tested.
    #[must_use]
    pub fn at_tested_version(self) -> Self {
        Self { pins_version: true, ..self }
    }

    /// Applies the test.
    pub fn holds(&self, pod: &Pod) -> bool {
        (self.test)(pod)
    }

    /// Whether [`at_tested_version`](Self::at_tested_version) was asked for.
    pub fn pins_version(&self) -> bool {
        self.pins_version
    }
}

impl fmt::Debug for DeleteCondition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeleteCondition").field("pins_version", &self.pins_version).finish_non_exhaustive()
    }
}
