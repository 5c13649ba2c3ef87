//! What an operator can set.

use std::net::IpAddr;
use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const DEFAULT_CONCURRENCY: NonZeroU16 = NonZeroU16::new(32).expect("32 is not zero");

/// Settings that all virtual nodes share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct KubeletSettings {
    /// The addresses of the cluster's DNS Service. With none, pods use their machine's resolver and get a warning.
    pub cluster_dns: Vec<IpAddr>,
    /// The cluster's DNS domain.
    pub cluster_domain: String,
    /// How many requests of each kind may be in flight to the API server: about pods, for tokens, and for other inputs.
    pub max_concurrent_requests: NonZeroU16,
    /// How many ConfigMaps and Secrets are watched, each on a connection of its own. Any more are read once a minute.
    pub max_watched_objects: u16,
    /// The most Nodes that one entry of `nodes` gets. Each zone has one in any case.
    pub max_nodes_per_group: u16,
}

impl Default for KubeletSettings {
    fn default() -> Self {
        Self {
            cluster_dns: Vec::new(),
            cluster_domain: "cluster.local".into(),
            max_concurrent_requests: DEFAULT_CONCURRENCY,
            max_watched_objects: 4096,
            max_nodes_per_group: 500,
        }
    }
}
