//! What a pod refers to: fetched by [`InputStore`], put together by pure functions, followed by [`Tracker`].

mod downward;
mod env;
mod expand;
mod links;
mod network;
mod objects;
mod pull_secrets;
mod resolve;
mod sources;
#[cfg(test)]
mod tests;
mod tokens;
mod volumes;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, select_all};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::links::{Links, Variables};
use self::objects::Objects;
use self::sources::{Data, Load, ObjectKey, References, Sources, TokenKey};
use self::tokens::Tokens;
use super::KubeletSettings;
use super::metrics::Metrics;
use super::resources::{Resources, capacity};
use crate::pod::{PodEvent, PodInputs, is_terminal};
use crate::{Clock, VirtualNode};

/// What a node contributes to its pods' inputs.
pub(super) struct Environment {
    allocatable: Resources,
    cluster_dns: Vec<IpAddr>,
    cluster_domain: String,
    registry_mirrors: BTreeMap<String, String>,
}

impl Environment {
    pub(super) fn new(
        node: &VirtualNode,
        settings: &KubeletSettings,
        registry_mirrors: BTreeMap<String, String>,
    ) -> Arc<Self> {
        Arc::new(Self {
            allocatable: capacity(node),
            cluster_dns: settings.cluster_dns.clone(),
            cluster_domain: settings.cluster_domain.clone(),
            registry_mirrors,
        })
    }
}

/// Fetches inputs for as long as a pod needs them.
pub(super) struct InputStore {
    objects: Objects,
    tokens: Tokens,
    links: Links,
}

impl InputStore {
    pub(super) fn new(client: Client, clock: Clock, concurrency: usize, max_watches: usize, metrics: &Metrics) -> Self {
        Self {
            objects: Objects::new(client.clone(), concurrency, max_watches, metrics.watched_objects.clone()),
            tokens: Tokens::new(client.clone(), clock, concurrency),
            links: Links::new(client),
        }
    }

    pub(super) async fn run(&self) {
        self.links.run().await;
    }
}

/// One input as it changes. The task that fetches it ends with the last clone.
#[derive(Clone)]
struct Feed<T> {
    value: watch::Receiver<Load<T>>,
    _task: Option<Arc<AbortOnDropHandle<()>>>,
}

impl<T: Clone + Send + Sync> Feed<T> {
    fn read(&mut self) -> Load<T> {
        self.value.borrow_and_update().clone()
    }

    fn has_changed(&self) -> bool {
        self.value.has_changed().unwrap_or(false)
    }

    fn changed(&mut self) -> BoxFuture<'_, ()> {
        async {
            if self.value.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        }
        .boxed()
    }
}

/// Keeps one pod's inputs up to date.
pub(super) struct Tracker {
    environment: Arc<Environment>,
    // Lists, as a map's smallest node has room for eleven entries and most pods need one.
    objects: Vec<(ObjectKey, Feed<Option<Arc<Data>>>)>,
    tokens: Vec<(TokenKey, Feed<Bytes>)>,
    links: Option<Feed<Arc<Variables>>>,
    /// The pod that `inputs` is right for; dangling once a feed has changed.
    resolved_for: Weak<Pod>,
    inputs: Arc<PodInputs>,
    warnings: Vec<PodEvent>,
}

impl Tracker {
    pub(super) fn new(environment: Arc<Environment>) -> Self {
        Self {
            environment,
            objects: Vec::new(),
            tokens: Vec::new(),
            links: None,
            resolved_for: Weak::new(),
            inputs: Arc::default(),
            warnings: Vec::new(),
        }
    }

    /// The inputs as far as they are known, and the warnings that are new. It waits for nothing, and returns the same
    /// `Arc` as long as the inputs are the same.
    pub(super) fn resolve(&mut self, store: &InputStore, pod: &Arc<Pod>) -> (Arc<PodInputs>, Vec<PodEvent>) {
        if self.resolved_for.as_ptr() == Arc::as_ptr(pod) && !self.has_changed() {
            return (self.inputs.clone(), Vec::new());
        }
        let (inputs, warnings) = match &pod.spec {
            Some(spec) if !is_terminal(pod) => {
                let sources = self.subscribe(store, pod, References::of(spec));
                resolve::resolve(pod, spec, &sources, &self.environment)
            }
            _ => {
                self.release();
                Default::default()
            }
        };
        if *self.inputs != inputs {
            self.inputs = Arc::new(inputs);
        }
        self.resolved_for = Arc::downgrade(pod);
        let new = warnings.iter().filter(|warning| !self.warnings.contains(warning)).cloned().collect();
        self.warnings = warnings;
        (self.inputs.clone(), new)
    }

    /// Stops fetching.
    pub(super) fn release(&mut self) {
        (self.objects, self.tokens, self.links) = (Vec::new(), Vec::new(), None);
    }

    /// Waits until something that the pod refers to has changed.
    pub(super) async fn changed(&mut self) {
        let objects = self.objects.iter_mut().map(|(_, feed)| feed.changed());
        let tokens = self.tokens.iter_mut().map(|(_, feed)| feed.changed());
        let never = std::future::pending().boxed();
        select_all(objects.chain(tokens).chain(self.links.as_mut().map(Feed::changed)).chain([never])).await;
        self.resolved_for = Weak::new();
    }

    fn has_changed(&self) -> bool {
        self.objects.iter().any(|(_, feed)| feed.has_changed())
            || self.tokens.iter().any(|(_, feed)| feed.has_changed())
            || self.links.as_ref().is_some_and(Feed::has_changed)
    }

    fn subscribe(&mut self, store: &InputStore, pod: &Pod, references: References) -> Sources {
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let linked = references.has_service_links.then_some(namespace);
        Sources {
            objects: read_all(&mut self.objects, references.objects, |key| store.objects.subscribe(namespace, key)),
            tokens: read_all(&mut self.tokens, references.tokens, |key| store.tokens.subscribe(pod, key)),
            links: self.links.get_or_insert_with(|| store.links.subscribe(linked)).read(),
        }
    }
}

/// Makes `feeds` those of `keys`, and reads them.
fn read_all<K: Clone + Ord, T: Clone + Send + Sync>(
    feeds: &mut Vec<(K, Feed<T>)>,
    keys: impl IntoIterator<Item = K>,
    subscribe: impl Fn(&K) -> Feed<T>,
) -> BTreeMap<K, Load<T>> {
    let mut old: BTreeMap<_, _> = feeds.drain(..).collect();
    feeds.extend(keys.into_iter().map(|key| old.remove_entry(&key).unwrap_or_else(|| (key.clone(), subscribe(&key)))));
    feeds.iter_mut().map(|(key, feed)| (key.clone(), feed.read())).collect()
}
