//! The Service table, as the controller changes it.

mod script;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use vm_agent_proto::v1::{self, ServiceChanges};

pub(super) use self::script::declare_maps;
use self::script::{Address, Family, Route, Script};
use super::error::NetworkError;
use super::port::{Transport, parse_port};

/// The most addresses and endpoints, together, in one message.
const MAX_ENTRIES: usize = 1_000_000;
const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;

/// The endpoints that UDP flows to some Service addresses may keep.
pub(crate) type LiveEndpoints = BTreeMap<SocketAddr, BTreeSet<SocketAddr>>;

impl Address {
    fn parse(address: &v1::ServiceAddress) -> Result<Self, NetworkError> {
        Ok(Self { socket: parse_socket(&address.ip, address.port)?, transport: Transport::parse(address.protocol)? })
    }
}

/// As kube-proxy does, it uses those that are meant for this zone, unless there are none or some lack a hint.
fn nearest<'a>(endpoints: &'a [v1::Endpoint], zone: Option<&'a String>) -> impl Iterator<Item = &'a v1::Endpoint> {
    let is_near = move |endpoint: &v1::Endpoint| zone.is_some_and(|zone| endpoint.zones.contains(zone));
    let follows_hints = endpoints.iter().all(|endpoint| !endpoint.zones.is_empty()) && endpoints.iter().any(is_near);
    endpoints.iter().filter(move |endpoint| !follows_hints || is_near(endpoint))
}

fn parse_socket(ip: &str, port: u32) -> Result<SocketAddr, NetworkError> {
    let ip =
        ip.parse().map_err(|_| NetworkError::BadInput(format!("{:?} is not an IP address", format!("{ip:.64}"))))?;
    Ok(SocketAddr::new(ip, parse_port(port)?))
}

/// The table as it should be in the kernel.
pub(super) struct Services {
    zone: Option<String>,
    /// `None` until the first table: the kernel may have an earlier agent's.
    routes: Option<BTreeMap<Address, Route>>,
    pickers: BTreeSet<(Family, usize)>,
    changed_udp: LiveEndpoints,
}

impl Services {
    pub(super) fn new(zone: Option<String>) -> Self {
        Self { zone, routes: None, pickers: Family::ALL.map(|it| (it, 1)).into(), changed_udp: LiveEndpoints::new() }
    }

    pub(super) fn is_known(&self) -> bool {
        self.routes.is_some()
    }

    /// Takes in the changes, and returns the script that makes them; it is empty if nothing differs.
    pub(super) fn apply(&mut self, changes: &ServiceChanges) -> Result<String, NetworkError> {
        let wanted = self.parse(changes)?;
        let mut script = Script::default();
        if !self.is_known() {
            script.flush();
        }
        let routes = self.routes.get_or_insert_default();
        for (address, new) in wanted {
            let old = routes.remove(&address);
            if old != new {
                script.change(address, old.as_ref(), new.as_ref(), &mut self.pickers);
                if address.transport == Transport::Udp {
                    self.changed_udp.insert(address.socket, new.iter().flat_map(Route::endpoints).copied().collect());
                }
            }
            routes.extend(new.map(|route| (address, route)));
        }
        Ok(script.finish())
    }

    /// The script that writes the whole table over whatever the kernel has.
    pub(super) fn rewrite(&mut self) -> String {
        let Some(routes) = &self.routes else { return String::new() };
        let mut script = Script::default();
        script.flush();
        self.pickers.retain(|(_, count)| *count == 1);
        for (address, route) in routes {
            script.change(*address, None, Some(route), &mut self.pickers);
        }
        script.finish()
    }

    /// The UDP addresses that have changed since the last call.
    pub(super) fn take_changed_udp(&mut self) -> LiveEndpoints {
        std::mem::take(&mut self.changed_udp)
    }

    /// The route of every address that the message affects; `None` for one that goes.
    fn parse(&self, changes: &ServiceChanges) -> Result<BTreeMap<Address, Option<Route>>, NetworkError> {
        if changes.upserts.iter().map(|route| 1 + route.endpoints.len()).sum::<usize>() > MAX_ENTRIES {
            return Err(NetworkError::BadInput(format!("there are more than {MAX_ENTRIES} addresses and endpoints")));
        }
        let mut wanted = BTreeMap::new();
        match &self.routes {
            None if !changes.replace => return Err(NetworkError::BadInput("the whole table must come first".into())),
            Some(routes) if changes.replace => wanted.extend(routes.keys().map(|address| (*address, None))),
            _ => {}
        }
        for address in &changes.removals {
            wanted.insert(Address::parse(address)?, None);
        }
        for route in &changes.upserts {
            let address = Address::parse(&route.address.clone().unwrap_or_default())?;
            let endpoints =
                nearest(&route.endpoints, self.zone.as_ref()).map(|endpoint| parse_socket(&endpoint.ip, endpoint.port));
            let endpoints = endpoints.collect::<Result<BTreeSet<_>, _>>()?;
            if let Some(other) = endpoints.iter().find(|it| Family::of(**it) != Family::of(address.socket)) {
                return Err(NetworkError::BadInput(format!("{other} is not of the IP family of {}", address.socket)));
            }
            let before = self.routes.as_ref().and_then(|routes| routes.get(&address)).map_or(&[][..], Route::slots);
            let seconds = if route.affinity_seconds == 0 { DEFAULT_AFFINITY_SECONDS } else { route.affinity_seconds };
            let route = match route.sticky {
                _ if endpoints.is_empty() => Route::Refused,
                true => Route::Sticky { endpoints: endpoints.into_iter().collect(), seconds },
                false => Route::Spread(refill(before, endpoints)),
            };
            wanted.insert(address, Some(route));
        }
        Ok(wanted)
    }
}

/// Leaves endpoints in their slots where it can, so that a small change to a large Service stays small.
fn refill(before: &[SocketAddr], mut endpoints: BTreeSet<SocketAddr>) -> Vec<SocketAddr> {
    let kept: Vec<_> = (0..endpoints.len()).map(|slot| endpoints.take(before.get(slot)?)).collect();
    kept.into_iter().filter_map(|kept| kept.or_else(|| endpoints.pop_first())).collect()
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(crate) fn route(protocol: v1::Protocol, address: &str, endpoints: &[SocketAddr]) -> v1::ServiceRoute {
        let address: SocketAddr = address.parse().unwrap();
        let (ip, port) = (address.ip().to_string(), address.port().into());
        let endpoints = endpoints.iter().map(|it| v1::Endpoint {
            ip: it.ip().to_string(),
            port: it.port().into(),
            zones: Vec::new(),
        });
        let address = Some(v1::ServiceAddress { ip, port, protocol: protocol.into() });
        v1::ServiceRoute { address, endpoints: endpoints.collect(), ..Default::default() }
    }

    pub(crate) fn table(upserts: Vec<v1::ServiceRoute>) -> ServiceChanges {
        ServiceChanges { replace: true, upserts, ..Default::default() }
    }

    fn web(hosts: impl IntoIterator<Item = u8>) -> v1::ServiceRoute {
        let endpoints: Vec<_> = hosts.into_iter().map(|host| SocketAddr::from(([10, 0, 0, host], 8080))).collect();
        route(v1::Protocol::Tcp, "10.96.0.1:80", &endpoints)
    }

    #[test]
    fn a_script_holds_only_what_differs() {
        let mut services = Services::new(None);
        services.apply(&table(vec![web(1..=100)])).unwrap();
        assert_eq!(services.apply(&table(vec![web((1..=100).rev())])).unwrap(), "");
        let expected = "delete element inet solopod endpoints_ip { 10.96.0.1 . 6 . 80 . 0 }\n\
            add element inet solopod endpoints_ip { 10.96.0.1 . 6 . 80 . 0 : 10.0.0.101 . 8080 }\n";
        assert_eq!(services.apply(&table(vec![web(2..=101)])).unwrap(), expected);
    }

    #[test]
    fn hints_count_only_if_every_endpoint_has_one_and_some_are_for_this_zone() {
        let used = |hints: [&str; 2], zone: Option<&str>| {
            let mut route = web([1, 2]);
            for (endpoint, hint) in route.endpoints.iter_mut().zip(hints) {
                endpoint.zones = hint.split_whitespace().map(String::from).collect();
            }
            Services::new(zone.map(String::from)).apply(&table(vec![route])).unwrap().matches(": 10.0.0.").count()
        };
        assert_eq!([used(["a", "b"], Some("a")), used(["a", "a b"], Some("a"))], [1, 2]);
        assert_eq!([used(["a", "b"], Some("c")), used(["a", ""], Some("a")), used(["a", "b"], None)], [2; 3]);
    }

    #[test]
    fn one_malformed_route_refuses_the_whole_message() {
        let mut services = Services::new(None);
        assert!(services.apply(&ServiceChanges::default()).unwrap_err().is_bad_input());
        services.apply(&table(vec![web([1])])).unwrap();
        for (ip, port) in [("10.0.0.1 }; flush ruleset", 80), ("10.0.0.1", 65536), ("10.0.0.1", 0), ("fd00::1", 80)] {
            let bad = v1::ServiceRoute {
                endpoints: vec![v1::Endpoint { ip: ip.into(), port, zones: Vec::new() }],
                ..web([])
            };
            assert!(services.apply(&table(vec![web([2]), bad])).unwrap_err().is_bad_input(), "{ip} {port}");
        }
        assert_eq!(services.apply(&table(vec![web([1])])).unwrap(), "");
    }
}
