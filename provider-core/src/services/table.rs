//! The routing table's types.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

/// A Service port's transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
    /// SCTP.
    Sctp,
}

impl Protocol {
    /// By its name in the API, where TCP is the default.
    pub(crate) fn parse(name: Option<&str>) -> Option<Self> {
        match name.unwrap_or("TCP") {
            "TCP" => Some(Self::Tcp),
            "UDP" => Some(Self::Udp),
            "SCTP" => Some(Self::Sctp),
            _ => None,
        }
    }
}

/// One port of one Service address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ServiceAddress {
    /// The address that clients dial.
    pub socket: SocketAddr,
    /// Its transport.
    pub protocol: Protocol,
}

/// Where connections to one [`ServiceAddress`] go.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The endpoints that take new connections, in order.
    pub endpoints: Vec<SocketAddr>,
    /// If a client keeps to one endpoint, for how many seconds after its last new connection.
    pub affinity_seconds: Option<u32>,
    /// The zones whose clients should use an endpoint, for those that have such a hint.
    pub zone_hints: BTreeMap<SocketAddr, Vec<String>>,
}

/// Every Service address of the cluster. A route that has not changed keeps its allocation.
pub type RouteTable = BTreeMap<ServiceAddress, Arc<Route>>;
