//! The SDK client, with the rate limits and retries of a `Gate`.

use std::error::Error;

use aws_sdk_ec2::Client;
use aws_sdk_ec2::config::retry::RetryConfig;
use aws_sdk_ec2::error::ProvideErrorMetadata;
use aws_sdk_ec2::types::Filter;
use futures::TryFutureExt;
use provider_core::cloud::{CloudError, Gate, ValidXml, all_pages, filter_values};

/// The largest page that most Describe actions allow.
pub(crate) const PAGE_SIZE: i32 = 1000;

#[derive(Clone, Debug)]
pub(crate) struct GatedClient {
    client: Client,
    gate: Gate,
}

impl GatedClient {
    /// Switches off the SDK's own retries, which would bypass the gate.
    pub fn new(client: &Client, gate: Gate) -> Self {
        let config = client.config().to_builder().retry_config(RetryConfig::disabled()).interceptor(ValidXml);
        Self { client: Client::from_conf(config.build()), gate }
    }

    pub fn sdk(&self) -> &Client {
        &self.client
    }

    pub async fn send<T, E, F>(&self, action: &'static str, call: impl Fn() -> F) -> Result<T, CloudError>
    where
        E: ProvideErrorMetadata + Error + 'static,
        F: Future<Output = Result<T, E>>,
    {
        self.gate.call(action, || call().map_err(|error| CloudError::from_sdk(action, &error))).await
    }

    /// Reads every page. `read` gives a page's items and its token.
    pub async fn list<P, T, E, F>(
        &self,
        action: &'static str,
        send: impl Fn(Option<String>) -> F,
        read: impl Fn(P) -> (Vec<T>, Option<String>),
    ) -> Result<Vec<T>, CloudError>
    where
        E: ProvideErrorMetadata + Error + 'static,
        F: Future<Output = Result<P, E>>,
    {
        let (send, read) = (&send, &read);
        all_pages(action, |token| self.send(action, move || send(token.clone())).map_ok(read)).await
    }
}

pub(crate) fn filter(name: &str, values: impl IntoIterator<Item = impl ToString>) -> Filter {
    Filter::builder().name(name).set_values(Some(filter_values(values))).build()
}
