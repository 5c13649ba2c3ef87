//! The instance's network rules, set up on first use and tried again after a failure.

use std::net::SocketAddr;
use std::path::PathBuf;

use tokio::sync::OnceCell;

use super::error::NetworkError;
use super::rules::Network;

#[derive(Default)]
pub(crate) struct Firewall {
    /// With none, the instance's rules are left alone: it may have no nftables, or its network is not the pod's alone.
    settings: Option<FirewallSettings>,
    network: OnceCell<Network>,
}

pub(crate) struct FirewallSettings {
    pub dir: PathBuf,
    pub agent_port: u16,
    /// Closed to containers.
    pub metadata: Vec<SocketAddr>,
}

impl Firewall {
    pub fn new(settings: Option<FirewallSettings>) -> Self {
        Self { settings, network: OnceCell::new() }
    }

    /// Once this has succeeded, the metadata service and the agent's port are closed to containers.
    /// `None` if the rules are left alone.
    pub async fn network(&self) -> Result<Option<&Network>, NetworkError> {
        let Some(FirewallSettings { dir, agent_port, metadata }) = &self.settings else { return Ok(None) };
        self.network.get_or_try_init(|| Network::prepare(dir, *agent_port, metadata)).await.map(Some)
    }
}
