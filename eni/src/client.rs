//! The SDK client, with the rate limits and retries of a `Gate`.

use std::error::Error;

use aws_sdk_ec2::Client;
use aws_sdk_ec2::config::retry::RetryConfig;
use aws_sdk_ec2::error::ProvideErrorMetadata;
use aws_sdk_ec2::operation::create_network_interface::builders::CreateNetworkInterfaceFluentBuilder as CreateInterface;
use aws_sdk_ec2::types::{Filter, ResourceType, Tag, TagSpecification};
use futures::TryFutureExt;
use provider_core::cloud::{CloudError, Gate, ValidXml, all_pages, filter_values};
use provider_core::{SecurityGroupId, SubnetId};

/// The largest page that most Describe actions allow.
pub(crate) const PAGE_SIZE: i32 = 1000;

#[derive(Clone, Debug)]
pub(crate) struct GatedClient {
    pub sdk: Client,
    pub gate: Gate,
}

impl GatedClient {
    /// Switches off the SDK's own retries, which would bypass the gate.
    pub fn new(client: &Client, gate: Gate) -> Self {
        let config = client.config().to_builder().retry_config(RetryConfig::disabled()).interceptor(ValidXml);
        Self { sdk: Client::from_conf(config.build()), gate }
    }

    /// The request for a new interface. With no `groups`, it gets the VPC's default group.
    pub fn create_interface(&self, subnet: &SubnetId, groups: &[SecurityGroupId], tags: Vec<Tag>) -> CreateInterface {
        let tags = TagSpecification::builder().resource_type(ResourceType::NetworkInterface).set_tags(Some(tags));
        let request = self.sdk.create_network_interface().subnet_id(subnet.as_str()).tag_specifications(tags.build());
        groups.iter().fold(request, |request, group| request.groups(group.as_str()))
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
        all_pages(action, |token| self.gate.call_sdk(action, move || send(token.clone())).map_ok(read)).await
    }
}

/// [`GatedClient::list`] for a Describe request whose pages have their items in `$field`. It keeps what `$convert`
/// makes of each.
macro_rules! list {
    ($ec2:expr, $action:expr, $request:ident, $field:ident, $convert:expr) => {{
        let send = |token: Option<String>| $request.clone().set_next_token(token).send();
        $ec2.list($action, send, |page| (page.$field().iter().flat_map($convert).collect(), page.next_token)).await
    }};
}
pub(crate) use list;

pub(crate) fn sdk_tags(tags: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Vec<Tag> {
    tags.into_iter().map(|(key, value)| Tag::builder().key(key).value(value).build()).collect()
}

pub(crate) fn filter(name: &str, values: impl IntoIterator<Item = impl ToString>) -> Filter {
    Filter::builder().name(name).set_values(Some(filter_values(values))).build()
}
