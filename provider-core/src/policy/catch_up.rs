//! Makes sure that the watches have shown what was written before a pod, which they may lag far behind.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::{Api, Client};
use tokio::time::timeout;

use super::book::{Book, account_of};
use super::{Policies, SecurityGroupPolicy};
use crate::error_chain;
use crate::requests::within;

const REQUEST_LIMIT: Duration = Duration::from_secs(15);
/// What was listed may have been deleted before the watch showed it, so it is listed again after this.
const WATCH_LIMIT: Duration = Duration::from_secs(1);

impl Policies {
    /// Returns once the book holds each policy of the pod's namespace, and the labels of its service account, as they
    /// were at the call or later. Pods that ask together share the requests.
    pub(super) async fn catch_up(&self, pod: &Pod) -> Result<(), String> {
        let Some(client) = self.0.client.lock().clone() else { return Ok(()) };
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let policies = Box::pin(self.catch_up_on_policies(&client, namespace));
        self.0.catching_up.share((namespace.to_owned(), None), policies).await?;
        if !self.book().selects_by_account(namespace) {
            return Ok(());
        }
        let name = account_of(pod);
        let account = Box::pin(self.catch_up_on_account(&client, namespace, name));
        self.0.catching_up.share((namespace.to_owned(), Some(name.to_owned())), account).await
    }

    async fn catch_up_on_policies(&self, client: &Client, namespace: &str) -> Result<(), String> {
        let resource = ApiResource::erase::<SecurityGroupPolicy>(&());
        let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
        loop {
            let (listed, version) = match within(REQUEST_LIMIT, api.list(&ListParams::default())).await {
                Ok(list) => (list.items, list.metadata.resource_version),
                // The cluster lacks the definition.
                Err(error) if error.code() == Some(404) => (Vec::new(), None),
                Err(error) => return Err(error_chain(&error)),
            };
            if self.soon(|book| book.has_caught_up(namespace, &listed, &version)).await {
                return Ok(());
            }
        }
    }

    async fn catch_up_on_account(&self, client: &Client, namespace: &str, name: &str) -> Result<(), String> {
        let api = Api::<ServiceAccount>::namespaced(client.clone(), namespace);
        let named = ListParams::default().fields(&format!("metadata.name={name}"));
        loop {
            let listed = within(REQUEST_LIMIT, api.list_metadata(&named)).await.map_err(|error| error_chain(&error))?;
            if self.soon(|book| listed.iter().all(|account| book.knows_account(account))).await {
                return Ok(());
            }
        }
    }

    async fn soon(&self, holds: impl Fn(&Book) -> bool) -> bool {
        timeout(WATCH_LIMIT, self.until(|book| holds(book).then_some(()))).await.is_ok()
    }
}
