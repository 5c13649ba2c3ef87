//! The instance's network rules, set up on first use and tried again after a failure.

use std::net::SocketAddr;
use std::path::PathBuf;

use tokio::sync::OnceCell;

use super::error::NetworkError;
use super::rules::Network;

#[derive(Default)]
pub(crate) struct Firewall {
    /// With none, the instance's rules are left alone.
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
    pub async fn network(&self) -> Result<&Network, NetworkError> {
        let prepare = || async {
            match &self.settings {
                Some(it) => Network::prepare(&it.dir, it.agent_port, &it.metadata).await,
                None => Ok(Network::unmanaged()),
            }
        };
        self.network.get_or_try_init(prepare).await
    }
}
