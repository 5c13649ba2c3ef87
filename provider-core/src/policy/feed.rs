//! Keeps the book up to date from the API server and the group lookup.

use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{ApiResource, DynamicObject, PartialObjectMeta};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, CustomResourceExt};
use tokio::time::{sleep, timeout};

use super::{GroupLookup, Policies, SecurityGroupPolicy};
use crate::cloud::Backoff;
use crate::{error_chain, watch_config};

/// The least time between two listings of groups, however fast policies are edited.
const LOOKUP_SPACING: Duration = Duration::from_secs(1);
/// A definition is served a moment after it is written.
const DEFINITION_RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(60));

pub(super) async fn follow_policies(policies: &Policies, client: &Client) {
    // Untyped, so that one object which does not fit the schema cannot fail the whole list.
    let api = Api::<DynamicObject>::all_with(client.clone(), &ApiResource::erase::<SecurityGroupPolicy>(&()));
    let definitions = Api::<PartialObjectMeta<CustomResourceDefinition>>::all(client.clone());
    let named = watcher::Config::default().fields(&format!("metadata.name={}", SecurityGroupPolicy::crd_name()));
    let definition = watcher(definitions, named).default_backoff().touched_objects();
    let mut definition = pin!(definition.filter(|seen| std::future::ready(seen.is_ok())));
    let mut retry = DEFINITION_RETRY;
    loop {
        let mut events = pin!(watcher(api.clone(), watch_config()).default_backoff());
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => policies.update(|book| book.policy_event(event)),
                Err(error) if is_not_served(&error) => break,
                Err(error) => tracing::warn!(error = error_chain(&error), "cannot watch security group policies"),
            }
        }
        policies.update(|book| book.replace_policies(&[]));
        if timeout(retry.step(), definition.next()).await.is_ok() {
            retry = DEFINITION_RETRY;
        }
    }
}

fn is_not_served(error: &watcher::Error) -> bool {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchFailed(kube::Error::Api(status))
        | WatchError(status) => status.code == 404,
        _ => false,
    }
}

pub(super) async fn follow_accounts(policies: &Policies, client: &Client) {
    let api = Api::<PartialObjectMeta<ServiceAccount>>::all(client.clone());
    let mut events = pin!(watcher(api, watch_config()).default_backoff());
    while let Some(event) = events.next().await {
        match event {
            Ok(event) => policies.update(|book| book.account_event(event)),
            Err(error) => tracing::warn!(error = error_chain(&error), "cannot watch service accounts"),
        }
    }
}

/// Lists the groups only while some policy chooses by name or tag.
pub(super) async fn follow_groups(policies: &Policies, lookup: Option<&dyn GroupLookup>) {
    let period = policies.book().settings().refresh_interval.0;
    let first_retry = Backoff::new(LOOKUP_SPACING, period);
    let mut retry = first_retry;
    loop {
        let request = policies.until(|book| book.lookup_request()).await;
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
        policies.update(|book| book.groups_listed(request, listed));
        let news = policies.until(|book| (book.lookup_request() != Some(request)).then_some(()));
        let _ = tokio::join!(timeout(pause, news), sleep(LOOKUP_SPACING));
        policies.update(|book| {
            if book.lookup_request().is_none() {
                book.forget_groups();
            }
            false
        });
    }
}
