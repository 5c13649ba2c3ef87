//! The rules that depend on the pod's spec.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use vm_agent_proto::v1::PodSpec;

use super::dialer::DIALER_MARK;
use super::error::NetworkError;
use super::nft::{TABLE, chain};
use super::port::{Transport, parse_port};

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct PodRules {
    pub(super) allow_metadata: bool,
    pub(super) host_network: bool,
    ports: BTreeSet<Mapping>,
    /// A container can write rules in the pod's namespace.
    has_net_admin: bool,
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
        let grants =
            |name: &String| ["NET_ADMIN", "CAP_NET_ADMIN", "ALL"].iter().any(|it| name.eq_ignore_ascii_case(it));
        let mut security = spec.containers.iter().filter_map(|container| container.security.as_ref());
        let has_net_admin = security.any(|it| it.privileged || it.add_capabilities.iter().any(grants));
        Ok(Self { allow_metadata: spec.allow_metadata, host_network: spec.host_network, ports, has_net_admin })
    }

    /// For the instance's namespace.
    pub(super) fn script(&self) -> String {
        let inbound = ["jump host_ports".to_owned()];
        self.own_connections() + &chain(TABLE, "host_ports_in", "type nat hook prerouting priority -99", inbound)
    }

    /// For the pod's namespace, which its connections to its own host ports never leave. Most pods need none.
    pub(super) fn script_for_pod(&self, address: Ipv4Addr) -> String {
        if self.ports.is_empty() && !self.has_net_admin {
            return String::new();
        }
        // A kubelet's probes meet no rule for outgoing connections. The first translation counts, and this changes nothing.
        let unchanged = [format!("meta mark {DIALER_MARK} ip daddr {address} dnat ip to {address}")];
        let probes = chain(TABLE, "probes", "type nat hook output priority -150", unchanged);
        format!("add table {TABLE}\n{probes}{}", self.own_connections())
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
