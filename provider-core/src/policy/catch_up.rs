//! Makes sure that the watches have shown what was written before a pod, which they may lag far behind.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::{Api, Client};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::cache::PolicyCache;
use super::resource::SecurityGroupPolicy;
use super::store::{PolicyStore, account_of};
use crate::requests::within;
use crate::{SingleFlight, error_chain};

const REQUEST_LIMIT: Duration = Duration::from_secs(15);
/// What was listed may have been deleted before the watch showed it, so it is listed again after this.
const WATCH_LIMIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct CatchUp {
    /// Set once the watches run.
    client: Mutex<Option<Client>>,
    /// By namespace, and by service account if it is about one.
    in_flight: SingleFlight<(String, Option<String>), Result<(), String>>,
}

impl CatchUp {
    pub fn enable(&self, client: Client) {
        *self.client.lock() = Some(client);
    }

    /// Returns once the store holds each policy of the pod's namespace, and the labels of its service account, as they
    /// were at the call or later. Pods that ask together share the requests.
    pub async fn run(&self, cache: &PolicyCache, pod: &Pod) -> Result<(), String> {
        let Some(client) = self.client.lock().clone() else { return Ok(()) };
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let policies = Box::pin(catch_up_on_policies(cache, &client, namespace));
        self.in_flight.share((namespace.to_owned(), None), policies).await?;
        if !cache.read().selects_by_account(namespace) {
            return Ok(());
        }
        let name = account_of(pod);
        let account = Box::pin(catch_up_on_account(cache, &client, namespace, name));
        self.in_flight.share((namespace.to_owned(), Some(name.to_owned())), account).await
    }
}

async fn catch_up_on_policies(cache: &PolicyCache, client: &Client, namespace: &str) -> Result<(), String> {
    let resource = ApiResource::erase::<SecurityGroupPolicy>(&());
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
    loop {
        let (listed, version) = match within(REQUEST_LIMIT, api.list(&ListParams::default())).await {
            Ok(list) => (list.items, list.metadata.resource_version),
            // The cluster lacks the definition.
            Err(error) if error.code() == Some(404) => (Vec::new(), None),
            Err(error) => return Err(error_chain(&error)),
        };
        if holds_in_time(cache, |store| store.has_caught_up(namespace, &listed, &version)).await {
            return Ok(());
        }
    }
}

async fn catch_up_on_account(cache: &PolicyCache, client: &Client, namespace: &str, name: &str) -> Result<(), String> {
    let api = Api::<ServiceAccount>::namespaced(client.clone(), namespace);
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    loop {
        let listed = within(REQUEST_LIMIT, api.list_metadata(&named)).await.map_err(|error| error_chain(&error))?;
        if holds_in_time(cache, |store| listed.iter().all(|account| store.knows_account(account))).await {
            return Ok(());
        }
    }
}

async fn holds_in_time(cache: &PolicyCache, holds: impl Fn(&PolicyStore) -> bool) -> bool {
    timeout(WATCH_LIMIT, cache.wait_for(|store| holds(store).then_some(()))).await.is_ok()
}
