//! The instance's network rules, set up on first use and tried again after a failure.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::sync::OnceCell;

use super::error::NetworkError;
use super::rules::Network;
use crate::error_chain::error_chain;

const WATCH_RETRY: Duration = Duration::from_secs(30);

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

    /// Restores the rules whenever another program changes them. Never returns while there are any.
    pub async fn keep(&self) {
        loop {
            let kept = async { OptionFuture::from(self.network().await?.map(Network::keep)).await.transpose() };
            let Err(error) = kept.await else { return };
            tracing::warn!(error = error_chain(&error), "cannot watch the network rules");
            tokio::time::sleep(WATCH_RETRY).await;
        }
    }
}
