//! The rules that depend on the pod's spec.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use vm_agent_proto::v1::PodSpec;

use super::error::NetworkError;
use super::nft::{TABLE, chain};
use super::port::{Transport, parse_port};

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct PodRules {
    pub(super) allow_metadata: bool,
    pub(super) host_network: bool,
    ports: BTreeSet<Mapping>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Mapping {
    protocol: Transport,
    host: u16,
    container: u16,
}

impl PodRules {
    pub(super) fn of(spec: &PodSpec, kept_tcp_ports: &[u16]) -> Result<Self, NetworkError> {
        let mut ports = BTreeSet::new();
        for mapping in &spec.port_mappings {
            let (host, container) = (parse_port(mapping.host_port)?, parse_port(mapping.container_port)?);
            let protocol = Transport::parse(mapping.protocol)?;
            if protocol != Transport::Tcp || !kept_tcp_ports.contains(&host) {
                ports.insert(Mapping { protocol, host, container });
            }
        }
        Ok(Self { allow_metadata: spec.allow_metadata, host_network: spec.host_network, ports })
    }

    /// For the instance's namespace.
    pub(super) fn script(&self) -> String {
        let inbound = ["jump host_ports".to_owned()];
        self.own_connections() + &chain(TABLE, "host_ports_in", "type nat hook prerouting priority -99", inbound)
    }

    /// For the pod's namespace, which its connections to its own host ports never leave. Most pods need none.
    pub(super) fn script_for_pod(&self) -> String {
        if self.ports.is_empty() { String::new() } else { format!("add table {TABLE}\n{}", self.own_connections()) }
    }

    fn own_connections(&self) -> String {
        let rules = self.ports.iter().map(|Mapping { protocol, host, container }| {
            format!("meta l4proto {} th dport {host} fib daddr type local dnat to :{container}", *protocol as u8)
        });
        // In a pod, loopback is the pod's own and knows nothing of host ports.
        let loopback = ["ip daddr 127.0.0.0/8 return", "ip6 daddr ::1 return"].map(str::to_owned);
        chain(TABLE, "host_ports", "", loopback.into_iter().chain(rules))
            + &chain(TABLE, "host_ports_out", "type nat hook output priority -99", ["jump host_ports".to_owned()])
    }
}
