//! A kubelet's lookups, for pods that its provider runs by itself and that the API server does not have.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

use super::inputs::{Environment, InputResolver, InputStore};
use super::observed::UnknownFields;
use crate::node_group;
use crate::pod::{EnvRequest, PodInputs, node_name};

/// With each node's environment.
type Lookups = (Arc<InputStore>, BTreeMap<String, Arc<Environment>>);

/// It works once a [`Kubelet`](super::Kubelet) that was given it runs. Clones share it.
#[derive(Clone, Default)]
pub struct SharedInputs(watch::Sender<Option<Lookups>>);

impl SharedInputs {
    pub(super) fn provide(&self, lookups: Lookups) {
        self.0.send_replace(Some(lookups));
    }

    /// Follows the inputs of a pod on one of the kubelet's nodes. Its tokens are bound to no pod.
    pub async fn follow(&self, pod: Arc<Pod>) -> FollowedInputs {
        let mut lookups = self.0.subscribe();
        loop {
            if let Some((store, environments)) = &*lookups.borrow_and_update() {
                let environment = environments.get(node_group(node_name(&pod))).cloned().unwrap_or_default();
                return FollowedInputs {
                    store: store.clone(),
                    resolver: InputResolver::for_unlisted_pod(environment),
                    pod,
                };
            }
            let _ = lookups.changed().await;
        }
    }
}

/// One pod's inputs, which are fetched for as long as it is kept.
pub struct FollowedInputs {
    store: Arc<InputStore>,
    resolver: InputResolver,
    pod: Arc<Pod>,
}

impl FollowedInputs {
    /// As far as they are known.
    pub fn current(&mut self) -> Arc<PodInputs> {
        self.resolver.resolve(&self.store, &self.pod, &UnknownFields::default()).0
    }

    /// Begins to answer those that are new.
    pub fn answer(&mut self, requests: &BTreeMap<String, EnvRequest>) {
        self.resolver.begin_answering(&self.store, &self.pod, requests);
    }

    /// Waits until they may differ from those that were last returned.
    pub async fn changed(&mut self) {
        self.resolver.changed().await;
    }
}
