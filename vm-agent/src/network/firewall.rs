//! The instance's network, set up on first use and tried again after a failure.

use std::path::PathBuf;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::sync::OnceCell;
use vm_agent_proto::v1::{Container, NetworkCounters};

use super::dialer::Dialer;
use super::error::NetworkError;
use super::rules::{Network, NetworkSettings};
use crate::error_chain::error_chain;

const WATCH_RETRY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Firewall {
    /// With none, the instance's network is left alone: it may have no nftables, or not be the pod's alone.
    settings: Option<NetworkSettings>,
    namespace: Option<PathBuf>,
    network: OnceCell<Network>,
}

impl Firewall {
    pub fn new(settings: Option<NetworkSettings>) -> Self {
        Self { namespace: settings.as_ref().and_then(NetworkSettings::namespace), settings, network: OnceCell::new() }
    }

    /// No container may start before this has succeeded. `None` if the network is left alone.
    pub async fn network(&self) -> Result<Option<&Network>, NetworkError> {
        let Some(settings) = &self.settings else { return Ok(None) };
        self.network.get_or_try_init(|| Network::prepare(settings.clone())).await.map(Some)
    }

    /// Where the pod's namespace is, if it gets one. Only there can a policy be enforced.
    pub fn namespace(&self) -> Option<&PathBuf> {
        self.namespace.as_ref()
    }

    pub fn dialer(&self, host_network: bool) -> Dialer {
        Dialer { namespace: self.namespace.clone().filter(|_| !host_network) }
    }

    /// What the pod has received and sent.
    pub fn counters(&self, host_network: bool) -> Option<[NetworkCounters; 2]> {
        let text = self.settings.as_ref().and_then(|_| std::fs::read_to_string("/proc/net/dev").ok())?;
        super::counters::parse(&text, self.namespace.is_some() && !host_network)
    }

    /// A sentence for each port that the container declares and the instance keeps.
    pub fn unreachable_ports(&self, container: &Container) -> Vec<String> {
        let Some(settings) = &self.settings else { return Vec::new() };
        let declared =
            settings.kept_tcp_ports().into_iter().filter(|port| container.tcp_ports.contains(&(*port).into()));
        let describe = |port| {
            let keeper = if port == settings.agent_port { "agent (the setting agent.port)" } else { "SSH server" };
            format!("From outside the pod, TCP port {port} of its address leads to the instance's {keeper}")
        };
        declared.map(describe).collect()
    }

    /// Restores the rules whenever another program changes them. Never returns while there are any.
    pub async fn keep(&self) {
        loop {
            let kept = async { OptionFuture::from(self.network().await?.map(Network::keep)).await.transpose() };
            let Err(error) = kept.await else { return };
            tracing::warn!(error = error_chain(&error), "cannot set up or watch the network rules");
            tokio::time::sleep(WATCH_RETRY).await;
        }
    }
}
