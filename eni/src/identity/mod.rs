//! Interface-backed node identity: a virtual node is named after a network interface that stands for it.
//!
//! The interface is found by its tags, and is never attached. Its creation carries a client token made from the
//! settings alone, so replicas that race, or one that crashed, all arrive at the same interface.

mod settings;

use std::collections::BTreeMap;

use aws_lc_rs::digest::{SHA256, digest};
use aws_sdk_ec2::types as sdk;
use provider_core::EniId;
use provider_core::cloud::{CloudError, ErrorClass, Gate};

pub use self::settings::IdentitySettings;
use crate::client::{GatedClient, PAGE_SIZE, filter, list, sdk_tags};
use crate::ec2::action::{CREATE, CREATE_TAGS, DELETE, DESCRIBE_INTERFACES};
use crate::{CLUSTER_TAG, VERSION_TAG};

/// The tag, and the Node label, that holds the name which the settings give the node.
pub const IDENTITY_KEY: &str = "solopod.io/node-identity";

const VERSION: &str = "1";

/// How often an interface may be deleted and made again while EC2 remembers the tokens.
const MAX_TOKENS: u32 = 32;

/// Why a node has no interface.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum IdentityError {
    /// A call failed.
    #[error(transparent)]
    Cloud(#[from] CloudError),
    /// EC2's reply cannot name a node.
    #[error("EC2 described an interface that has no id or no private address")]
    Incomplete,
    /// Each client token stands for an interface that is gone.
    #[error("the interface was deleted {MAX_TOKENS} times recently, and EC2 still remembers each of them")]
    TokensUsedUp,
}

/// A node's interface.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeInterface {
    /// Its id.
    pub id: EniId,
    /// The name that it gives the Node.
    pub node_name: String,
}

/// The interfaces of one cluster's virtual nodes.
#[derive(Clone, Debug)]
pub struct NodeIdentities {
    ec2: GatedClient,
    cluster: String,
}

impl NodeIdentities {
    /// The EC2 actions that it may call. `CreateTags` is needed to tag on creation.
    pub const ACTIONS: &[&str] = &[DESCRIBE_INTERFACES, CREATE, DELETE, CREATE_TAGS];

    /// Makes no call yet.
    pub fn new(client: &aws_sdk_ec2::Client, gate: Gate, cluster: impl Into<String>) -> Self {
        Self { ec2: GatedClient::new(client, gate), cluster: cluster.into() }
    }

    /// Finds or creates the interface of the node that the settings call `node`. One that exists is kept as it is.
    ///
    /// # Errors
    ///
    /// If an EC2 call fails, its reply names no id or address, or every client token belongs to a deleted interface.
    pub async fn ensure(&self, node: &str, settings: &IdentitySettings) -> Result<NodeInterface, IdentityError> {
        let found =
            self.describe(node).await?.into_iter().min_by(|a, b| a.network_interface_id.cmp(&b.network_interface_id));
        let interface = match found {
            Some(interface) => interface,
            None => self.create(node, settings).await?,
        };
        let host = host_name(&interface).ok_or(IdentityError::Incomplete)?;
        Ok(NodeInterface { id: id_of(&interface)?, node_name: format!("{}{host}", settings.prefix) })
    }

    /// The interfaces of `node`. There is one at most, unless replicas with different settings have raced.
    ///
    /// # Errors
    ///
    /// If the listing fails, or an interface in it has no id.
    pub async fn list(&self, node: &str) -> Result<Vec<EniId>, IdentityError> {
        self.describe(node).await?.iter().map(id_of).collect()
    }

    /// Deletes the interfaces of `node`, and returns their ids.
    ///
    /// # Errors
    ///
    /// If the listing or a deletion fails. An interface that is already gone is no error.
    pub async fn remove(&self, node: &str) -> Result<Vec<EniId>, IdentityError> {
        let ids = self.list(node).await?;
        for id in &ids {
            let call = self.ec2.sdk.delete_network_interface().network_interface_id(id.as_str());
            match self.ec2.gate.call_sdk(DELETE, || call.clone().send()).await {
                Err(error) if error.class != ErrorClass::NotFound => return Err(error.into()),
                _ => {}
            }
        }
        Ok(ids)
    }

    fn tags<'a>(&'a self, node: &'a str) -> BTreeMap<&'static str, &'a str> {
        BTreeMap::from([(VERSION_TAG, VERSION), (CLUSTER_TAG, &self.cluster), (IDENTITY_KEY, node)])
    }

    async fn describe(&self, node: &str) -> Result<Vec<sdk::NetworkInterface>, CloudError> {
        let filters = self.tags(node).into_iter().map(|(key, value)| filter(&format!("tag:{key}"), [value]));
        // In an account with many interfaces, EC2 fails an unpaged call that filters by tags alone.
        let call = self.ec2.sdk.describe_network_interfaces().max_results(PAGE_SIZE);
        let call = call.set_filters(Some(filters.collect()));
        list!(self.ec2, DESCRIBE_INTERFACES, call, network_interfaces, |interface| Some(interface.clone()))
    }

    async fn create(&self, node: &str, settings: &IdentitySettings) -> Result<sdk::NetworkInterface, IdentityError> {
        let groups = &settings.security_groups;
        let call = self.ec2.create_interface(&settings.subnet, groups, sdk_tags(self.tags(node)));
        let call = call.description(format!("Solopod virtual node {node}"));
        for round in 0..MAX_TOKENS {
            let seed = serde_json::json!([IDENTITY_KEY, self.cluster, node, settings.subnet, groups, round]);
            let call = call.clone().client_token(hex::encode(digest(&SHA256, seed.to_string().as_bytes())));
            match self.ec2.gate.call_sdk(CREATE, || call.clone().send()).await {
                Ok(reply) => return reply.network_interface.ok_or(IdentityError::Incomplete),
                // This token's interface has been deleted.
                Err(error) if error.code == "InvalidNetworkInterfaceID.NotFound" => {}
                Err(error) => return Err(error.into()),
            }
        }
        Err(IdentityError::TokensUsedUp)
    }
}

fn id_of(interface: &sdk::NetworkInterface) -> Result<EniId, IdentityError> {
    interface.network_interface_id().and_then(|id| id.parse().ok()).ok_or(IdentityError::Incomplete)
}

/// In a VPC with DNS host names switched off, an interface has only an address.
fn host_name(interface: &sdk::NetworkInterface) -> Option<String> {
    let from_address = || Some(format!("ip-{}", interface.private_ip_address()?.replace('.', "-")));
    interface.private_dns_name().filter(|name| !name.is_empty()).map(str::to_owned).or_else(from_address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_without_a_dns_name_is_named_by_its_address() {
        let interface = sdk::NetworkInterface::builder().private_ip_address("10.1.2.3").private_dns_name("");
        assert_eq!(host_name(&interface.build()).as_deref(), Some("ip-10-1-2-3"));
        assert_eq!(host_name(&sdk::NetworkInterface::builder().build()), None);
    }
}
