//! What a pod refers to: fetched by [`InputStore`], put together by pure functions, followed by [`InputResolver`].

mod downward;
mod env;
mod expand;
mod network;
mod objects;
mod pull_secrets;
mod references;
mod resolve;
mod scope;
mod service_env;
mod sources;
mod subscription;
#[cfg(test)]
mod tests;
mod tokens;
mod volumes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all, select_all};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use parking_lot::Mutex;

use self::objects::Objects;
use self::references::{References, containers, env_objects};
pub(super) use self::scope::Environment;
use self::service_env::ServiceEnv;
use self::sources::{FetchState, ObjectData, ObjectKey, ServiceVariables, Sources, TokenKey};
use self::subscription::Subscription;
use self::tokens::Tokens;
use super::metrics::Metrics;
use super::observed::UnknownFields;
use super::status::has_run;
use crate::Clock;
use crate::pod::{
    ContainerKind, EnvRequest, PodEvent, PodInputs, declared_containers, is_terminal, recorded_containers,
};

/// Fetches inputs for as long as a pod needs them.
pub(super) struct InputStore {
    objects: Arc<Objects>,
    tokens: Tokens,
    service_env: ServiceEnv,
}

impl InputStore {
    pub(super) fn new(client: Client, clock: Clock, concurrency: usize, max_watches: usize, metrics: &Metrics) -> Self {
        Self {
            objects: Objects::new(client.clone(), concurrency, max_watches, metrics.watched_objects.clone()),
            tokens: Tokens::new(client.clone(), clock, concurrency),
            service_env: ServiceEnv::new(client),
        }
    }

    pub(super) async fn run(&self) {
        self.service_env.run().await;
    }
}

/// Keeps one pod's inputs up to date.
#[derive(Default)]
pub(super) struct InputResolver {
    environment: Arc<Environment>,
    /// The API server does not have the pod, so no token can be bound to it.
    is_unlisted: bool,
    // Lists, as a map's smallest node has room for eleven entries and most pods need one.
    objects: Vec<(ObjectKey, Subscription<Option<Arc<ObjectData>>>)>,
    tokens: Vec<(TokenKey, Subscription<Bytes>)>,
    service_env: Option<Subscription<ServiceVariables>>,
    /// Once every container has run, a change of Services alone is not worth a new spec.
    follows_services: bool,
    /// By container.
    answered: BTreeMap<String, EnvRequest>,
    /// Yields the requests that are being answered, once their objects have been read again.
    rereading: Option<Mutex<BoxFuture<'static, BTreeMap<String, EnvRequest>>>>,
    /// The pod that `inputs` was resolved for. It is reset when an input changes.
    resolved_for: Weak<Pod>,
    inputs: Arc<PodInputs>,
    warnings: Vec<PodEvent>,
}

impl InputResolver {
    pub(super) fn new(environment: Arc<Environment>) -> Self {
        Self { environment, ..Self::default() }
    }

    pub(super) fn for_unlisted_pod(environment: Arc<Environment>) -> Self {
        Self { is_unlisted: true, ..Self::new(environment) }
    }

    /// The inputs as far as they are known, and the warnings that are new. It waits for nothing, and returns the same
    /// `Arc` as long as the inputs are the same.
    pub(super) fn resolve(
        &mut self,
        store: &InputStore,
        pod: &Arc<Pod>,
        unknown: &UnknownFields,
    ) -> (Arc<PodInputs>, Vec<PodEvent>) {
        if self.resolved_for.as_ptr() == Arc::as_ptr(pod) && !self.has_changed() {
            return (self.inputs.clone(), Vec::new());
        }
        let (mut inputs, mut warnings) = match &pod.spec {
            Some(spec) if !is_terminal(pod) => {
                let references = References::of(spec);
                let names_objects = references.names_objects;
                let sources = self.subscribe(store, pod, references);
                let (inputs, warnings) = resolve::resolve(pod, spec, &sources, &self.environment);
                (PodInputs { names_objects, ..inputs }, warnings)
            }
            _ => {
                self.release();
                Default::default()
            }
        };
        // They were added after the pod's start, or it would have been refused.
        warnings.extend(unknown.refusal().map(PodEvent::warning));
        let ephemeral = inputs.containers.iter_mut().filter(|it| matches!(it.kind, ContainerKind::Ephemeral { .. }));
        for (index, container) in ephemeral.enumerate() {
            container.blocked = unknown.refusal_of_ephemeral_container(index).or(container.blocked.take());
        }
        if *self.inputs != inputs {
            self.inputs = Arc::new(inputs);
        }
        self.resolved_for = Arc::downgrade(pod);
        let new = warnings.iter().filter(|warning| !self.warnings.contains(warning)).cloned().collect();
        self.warnings = warnings;
        (self.inputs.clone(), new)
    }

    /// Begins to answer the requests that are new, and tells whether it has. [`Self::changed`] tells when it is done.
    pub(super) fn begin_answering(
        &mut self,
        store: &InputStore,
        pod: &Pod,
        requests: &BTreeMap<String, EnvRequest>,
    ) -> bool {
        let mut new = requests.clone();
        new.retain(|name, request| self.answered.get(name) != Some(request));
        let Some(spec) = pod.spec.as_ref().filter(|_| !new.is_empty() && self.rereading.is_none()) else {
            return false;
        };
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let asking = containers(spec).into_iter().filter(|(_, container)| new.contains_key(&container.name));
        let objects: BTreeSet<_> = asking.flat_map(|(_, container)| env_objects(&container)).collect();
        let rereads = join_all(objects.iter().map(|key| store.objects.reread(namespace, key)));
        self.rereading = Some(Mutex::new(rereads.map(|_| new).boxed()));
        true
    }

    /// Stops fetching.
    pub(super) fn release(&mut self) {
        (self.objects, self.tokens, self.service_env) = (Vec::new(), Vec::new(), None);
    }

    /// Waits until something that the pod refers to has changed.
    pub(super) async fn changed(&mut self) {
        let objects = self.objects.iter_mut().map(|(_, subscription)| subscription.changed());
        let tokens = self.tokens.iter_mut().map(|(_, subscription)| subscription.changed());
        let answered = async {
            let Some(rereading) = &mut self.rereading else { return std::future::pending().await };
            self.answered.extend(rereading.get_mut().await);
            self.rereading = None;
        };
        let services = self.service_env.as_mut().filter(|_| self.follows_services).map(Subscription::changed);
        select_all(objects.chain(tokens).chain(services).chain([answered.boxed()])).await;
        self.resolved_for = Weak::new();
    }

    fn has_changed(&self) -> bool {
        self.objects.iter().any(|(_, subscription)| subscription.has_changed())
            || self.tokens.iter().any(|(_, subscription)| subscription.has_changed())
            || self.follows_services && self.service_env.as_ref().is_some_and(Subscription::has_changed)
    }

    fn subscribe(&mut self, store: &InputStore, pod: &Pod, references: References) -> Sources {
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let linked = references.has_service_links.then_some(namespace);
        let service_env = self.service_env.get_or_insert_with(|| store.service_env.subscribe(linked)).read();
        let has_all_run = recorded_containers(pod).filter(|it| has_run(it)).count() == declared_containers(pod).count();
        self.follows_services = !has_all_run || !matches!(service_env, FetchState::Ready(_));
        Sources {
            objects: read_all(&mut self.objects, references.objects, |key| store.objects.subscribe(namespace, key)),
            tokens: read_all(&mut self.tokens, references.tokens, |key| {
                store.tokens.subscribe(pod, key, !self.is_unlisted)
            }),
            service_env,
            env_requests: self.answered.clone(),
        }
    }
}

/// Makes `subscriptions` those of `keys`, and reads them.
fn read_all<K: Clone + Ord, T: Clone + Send + Sync>(
    subscriptions: &mut Vec<(K, Subscription<T>)>,
    keys: impl IntoIterator<Item = K>,
    subscribe: impl Fn(&K) -> Subscription<T>,
) -> BTreeMap<K, FetchState<T>> {
    let mut old: BTreeMap<_, _> = subscriptions.drain(..).collect();
    subscriptions
        .extend(keys.into_iter().map(|key| old.remove_entry(&key).unwrap_or_else(|| (key.clone(), subscribe(&key)))));
    subscriptions.iter_mut().map(|(key, subscription)| (key.clone(), subscription.read())).collect()
}
