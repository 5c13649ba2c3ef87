//! Choosing a context's caches and limits.

use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::api::core::v1::{Event, Node};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::core::Selector;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::ClusterIdentity;
use super::deletion::{Deleter, Limits};
use super::kube_context::{Associated, KubeContext, Tasks, association};
use super::pods::PodCache;
use super::store::{Reflectors, Store, Unsynced};
use super::writes::{Namespaced, Writes};
use crate::{Clock, watch_config};

/// Builds a [`KubeContext`]. Each cache that is asked for costs one watch, and needs the rights to list and watch.
#[must_use]
pub struct KubeContextBuilder {
    client: Client,
    identity: ClusterIdentity,
    namespace: Option<String>,
    nodes: bool,
    all_pods: bool,
    managed_pods: Option<Selector>,
    pod_events: bool,
    services: Option<Vec<String>>,
    ingresses: Option<Vec<String>>,
    endpoint_slices: bool,
    sync_timeout: Duration,
    deletion: Limits,
    clock: Clock,
}

impl KubeContext {
    /// A builder with no cache selected.
    pub fn builder(client: Client, identity: ClusterIdentity) -> KubeContextBuilder {
        KubeContextBuilder {
            client,
            identity,
            namespace: None,
            nodes: false,
            all_pods: false,
            managed_pods: None,
            pod_events: false,
            services: None,
            ingresses: None,
            endpoint_slices: false,
            sync_timeout: Duration::from_mins(2),
            deletion: Limits::default(),
            clock: Clock::default(),
        }
    }
}

impl KubeContextBuilder {
    /// Caches one namespace instead of all, and puts objects that name none there instead of in the client's.
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    /// Caches nodes.
    pub fn nodes(self) -> Self {
        Self { nodes: true, ..self }
    }

    /// Caches all pods.
    pub fn all_pods(self) -> Self {
        Self { all_pods: true, ..self }
    }

    /// Caches the pods with these labels, which are the managed ones. It shares a watch with [`Self::all_pods`].
    pub fn managed_pods(self, labels: Selector) -> Self {
        Self { managed_pods: Some(labels), ..self }
    }

    /// Caches events about pods.
    pub fn pod_events(self) -> Self {
        Self { pod_events: true, ..self }
    }

    /// Caches the Services that have these association labels, by which they belong to pods.
    pub fn services(self, labels: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { services: Some(labels.into_iter().map(Into::into).collect()), ..self }
    }

    /// Caches the Ingresses that have these association labels, by which they belong to pods.
    pub fn ingresses(self, labels: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { ingresses: Some(labels.into_iter().map(Into::into).collect()), ..self }
    }

    /// Caches EndpointSlices.
    pub fn endpoint_slices(self) -> Self {
        Self { endpoint_slices: true, ..self }
    }

    /// How long a start waits for the caches. The default is two minutes.
    pub fn sync_timeout(self, sync_timeout: Duration) -> Self {
        Self { sync_timeout, ..self }
    }

    /// How many requests the deletion queue makes at a time, from 1 to 1,024. The default is 8.
    pub fn deletion_concurrency(mut self, requests: usize) -> Self {
        self.deletion.concurrency = requests.clamp(1, 1024);
        self
    }

    /// How many pods the deletion queue holds, counting those that it only remembers. The default is 100,000.
    pub fn deletion_capacity(mut self, pods: usize) -> Self {
        self.deletion.capacity = pods;
        self
    }

    /// How long the deletion queue ignores a pod that it has dealt with. The default is two minutes.
    pub fn deletion_repeat_after(mut self, time: Duration) -> Self {
        self.deletion.repeat_after = time;
        self
    }

    /// How long a pod may remain past its deletion time and grace period. The default is five minutes.
    pub fn kill_timeout(mut self, time: Duration) -> Self {
        self.deletion.kill_timeout = time;
        self
    }

    /// The source of wall time, for tests.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// The context, which makes no request until it is started or called.
    pub fn build(self) -> KubeContext {
        let (client, namespace) = (self.client, self.namespace);
        let default_namespace = namespace.clone().unwrap_or_else(|| client.default_namespace().to_owned());
        let writes = Writes { client: client.clone(), default_namespace };
        let (deleter, deleting) = Deleter::new(writes.clone(), self.deletion, self.clock);
        let mut caches = Reflectors { client, namespace, unsynced: Unsynced::default(), tasks: vec![deleting.boxed()] };
        let pod_selection = match self.all_pods {
            true => Some(watch_config()),
            false => self.managed_pods.as_ref().map(|labels| watch_config().labels_from(labels)),
        };
        let about_pods = watch_config().fields("involvedObject.kind=Pod");
        let by_pod = Store::new(|event: &Event| Some(vec![event.involved_object.uid.clone()?]));
        let by_namespace = Store::new(|slice: &EndpointSlice| Some(vec![slice.namespace()?]));
        let nodes = Api::<Node>::all(caches.client.clone());
        KubeContext {
            identity: self.identity,
            writes,
            deleter,
            nodes: self.nodes.then(|| caches.add(nodes, watch_config(), Store::new(|_| None), Store::apply)),
            pods: pod_selection.map(|selection| caches.add(caches.api(), selection, PodCache::new(), PodCache::apply)),
            has_all_pods: self.all_pods,
            managed: self.managed_pods,
            events: self.pod_events.then(|| caches.add(caches.api(), about_pods, by_pod, Store::apply)),
            services: self.services.map(|labels| associated(&mut caches, labels)),
            ingresses: self.ingresses.map(|labels| associated(&mut caches, labels)),
            endpoint_slices: self
                .endpoint_slices
                .then(|| caches.add(caches.api(), watch_config(), by_namespace, Store::apply)),
            sync_timeout: self.sync_timeout,
            unsynced: caches.unsynced,
            stopped: CancellationToken::new(),
            tasks: Mutex::new(Tasks { unstarted: caches.tasks, running: JoinSet::new() }),
        }
    }
}

fn associated<K: Namespaced + Send + Sync + 'static>(caches: &mut Reflectors, labels: Vec<String>) -> Associated<K> {
    let (indexed, selection) = (labels.clone(), watch_config().labels(&labels.join(",")));
    let store = Store::new(move |object: &K| association(object.namespace()?, object, &indexed).ok());
    Associated { store: caches.add(caches.api(), selection, store, Store::apply), labels }
}
