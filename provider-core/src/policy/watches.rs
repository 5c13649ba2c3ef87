//! Keeps the policy store up to date from the API server and the group lookup.

use std::convert::identity;
use std::time::Duration;

use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{ApiResource, DynamicObject, ListParams, PartialObjectMeta};
use kube::{Api, Client, CustomResourceExt};
use tokio::time::{sleep, timeout};

use super::cache::PolicyCache;
use super::lookup::GroupLookup;
use super::resource::SecurityGroupPolicy;
use super::store::account_labels;
use crate::cloud::Backoff;
use crate::error_chain;
use crate::requests::within;
use crate::watch::{Change, Watch};

const REQUEST_LIMIT: Duration = Duration::from_secs(15);
/// The least time between two listings of groups, however fast policies are edited.
const LOOKUP_SPACING: Duration = Duration::from_secs(1);
/// A definition is served a moment after it is written.
const DEFINITION_RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(60));

pub(super) async fn watch_policies(cache: &PolicyCache, client: &Client) {
    // Untyped, so that one object which does not fit the schema cannot fail the whole list.
    let api = Api::<DynamicObject>::all_with(client.clone(), &ApiResource::erase::<SecurityGroupPolicy>(&()));
    let definitions = Api::<PartialObjectMeta<CustomResourceDefinition>>::all(client.clone());
    let mut definition = Watch::named(definitions, SecurityGroupPolicy::crd_name(), drop);
    let mut retry = DEFINITION_RETRY;
    loop {
        let mut policies = Watch::new(api.clone(), None, identity);
        loop {
            match policies.next().await {
                Change::Failed(_) if is_not_served(&api).await => break,
                Change::Failed(error) => tracing::warn!(error, "cannot watch security group policies"),
                change => cache.update(|store| store.apply_policies(change)),
            }
        }
        cache.update(|store| store.replace_policies(&[]));
        let definition_changes = async { while let Change::Failed(_) = definition.next().await {} };
        if timeout(retry.step(), definition_changes).await.is_ok() {
            retry = DEFINITION_RETRY;
        }
    }
}

async fn is_not_served(api: &Api<DynamicObject>) -> bool {
    within(REQUEST_LIMIT, api.list(&ListParams::default().limit(1))).await.is_err_and(|error| error.code() == Some(404))
}

pub(super) async fn watch_accounts(cache: &PolicyCache, client: &Client) {
    let mut accounts = Watch::new(Api::<PartialObjectMeta<ServiceAccount>>::all(client.clone()), None, account_labels);
    loop {
        match accounts.next().await {
            Change::Failed(error) => tracing::warn!(error, "cannot watch service accounts"),
            change => cache.update(|store| store.apply_accounts(change)),
        }
    }
}

/// Lists the groups only while some policy chooses by name or tag.
pub(super) async fn poll_groups(cache: &PolicyCache, lookup: Option<&dyn GroupLookup>) {
    let period = cache.read().settings().refresh_interval.0;
    let first_retry = Backoff::new(LOOKUP_SPACING, period);
    let mut retry = first_retry;
    loop {
        let request = cache.wait_for(|store| store.lookup_request()).await;
        let listed = match lookup {
            Some(lookup) => lookup.list_groups().await.map_err(|error| error_chain(&*error)),
            None => Err("this controller has no group lookup".to_owned()),
        };
        let pause = if let Err(error) = &listed {
            tracing::warn!(error, "cannot list security groups");
            retry.step()
        } else {
            retry = first_retry;
            period
        };
        cache.update(|store| store.groups_listed(request, listed));
        let new_request = cache.wait_for(|store| (store.lookup_request() != Some(request)).then_some(()));
        let _ = tokio::join!(timeout(pause, new_request), sleep(LOOKUP_SPACING));
        cache.update(|store| {
            if store.lookup_request().is_none() {
                store.forget_groups();
            }
            false
        });
    }
}
