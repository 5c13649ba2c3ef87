//! Changes to the Service table, each worked out once for all agents.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use provider_core::services::{Protocol, Route, RouteTable, ServiceAddress};
use tokio::sync::watch;
use vm_agent_proto::v1;

/// New agents need the whole table, most others the last change, and a slow one more.
const KEPT_DIFFERENCES: usize = 4;

/// The cluster's routes; none until they are known.
pub(in crate::pods) type Routes = watch::Receiver<Option<Arc<RouteTable>>>;

type Difference = (Option<Arc<RouteTable>>, Arc<RouteTable>, Arc<v1::ServiceChanges>);

#[derive(Default)]
pub(in crate::pods) struct Differences(Mutex<VecDeque<Difference>>);

impl Differences {
    pub(super) fn between(&self, sent: Option<&Arc<RouteTable>>, table: &Arc<RouteTable>) -> Arc<v1::ServiceChanges> {
        let mut known = self.0.lock();
        known.retain(|(_, to, _)| Arc::ptr_eq(to, table));
        if let Some((.., changes)) =
            known.iter().find(|(from, ..)| from.as_ref().map(Arc::as_ptr) == sent.map(Arc::as_ptr))
        {
            return changes.clone();
        }
        let changes = Arc::new(difference(sent.map(AsRef::as_ref), table));
        known.push_front((sent.cloned(), table.clone(), changes.clone()));
        known.truncate(KEPT_DIFFERENCES);
        changes
    }
}

fn difference(sent: Option<&RouteTable>, table: &RouteTable) -> v1::ServiceChanges {
    let changed = table.iter().filter(|(address, route)| sent.and_then(|sent| sent.get(address)) != Some(route));
    let removed = sent.into_iter().flat_map(RouteTable::keys).filter(|address| !table.contains_key(address));
    v1::ServiceChanges {
        replace: sent.is_none(),
        upserts: changed.map(|(key, value)| route(key, value)).collect(),
        removals: removed.map(address).collect(),
        ..Default::default()
    }
}

fn route(key: &ServiceAddress, route: &Route) -> v1::ServiceRoute {
    let endpoint = |socket: &SocketAddr| v1::Endpoint {
        ip: socket.ip().to_string(),
        port: socket.port().into(),
        zones: route.zone_hints.get(socket).cloned().unwrap_or_default(),
    };
    v1::ServiceRoute {
        address: Some(address(key)),
        endpoints: route.endpoints.iter().map(endpoint).collect(),
        sticky: route.affinity_seconds.is_some(),
        affinity_seconds: route.affinity_seconds.unwrap_or_default(),
    }
}

fn address(address: &ServiceAddress) -> v1::ServiceAddress {
    let (ip, port) = (address.socket.ip().to_string(), address.socket.port().into());
    v1::ServiceAddress { ip, port, protocol: protocol(address.protocol).into() }
}

pub(super) fn protocol(protocol: Protocol) -> v1::Protocol {
    match protocol {
        Protocol::Tcp => v1::Protocol::Tcp,
        Protocol::Udp => v1::Protocol::Udp,
        Protocol::Sctp => v1::Protocol::Sctp,
    }
}
