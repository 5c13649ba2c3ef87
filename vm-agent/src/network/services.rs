//! Turns changes of the Service table into changes of nftables maps.
//!
//! Services are map elements and not chains, so neither a packet nor a change costs more as they multiply.
//! `routes` sends an address with N endpoints to the chain that draws one of N slots, and `endpoints` says
//! what is in each slot. The slot travels in the connection's mark, as older nft cannot type a map by `numgen`.
//!
//! Only the pod's own traffic is translated, so nothing needs masquerading, not even a pod that reaches itself.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use aws_lc_rs::digest::{SHA256, digest};
use vm_agent_proto::v1::{self, ServiceChanges};

use super::error::NetworkError;
use super::nft::{TABLE, chain, refusal};
use super::port::{Transport, parse_port};

/// The most addresses and endpoints, together, in one message.
const MAX_ENTRIES: usize = 1_000_000;

/// The endpoints that UDP flows to some Service addresses may keep.
pub(super) type LiveEndpoints = BTreeMap<SocketAddr, BTreeSet<SocketAddr>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Family {
    V4,
    V6,
}

impl Family {
    const ALL: [Self; 2] = [Self::V4, Self::V6];

    fn of(socket: SocketAddr) -> Self {
        if socket.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    fn name(self) -> &'static str {
        if self == Self::V4 { "ip" } else { "ip6" }
    }

    fn lookup(self) -> String {
        format!("{} daddr . meta l4proto . th dport", self.name())
    }

    /// The chain that draws one of `count` slots.
    fn picker(self, count: usize) -> String {
        let (ip, lookup) = (self.name(), self.lookup());
        let rules = [
            format!("ct mark set numgen random mod {count}"),
            format!("meta l4proto {{ 6, 17, 132 }} dnat {ip} to {lookup} . ct mark map @endpoints_{ip}"),
        ];
        chain(TABLE, &format!("pick_{ip}_{count}"), "", rules)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Address {
    socket: SocketAddr,
    transport: Transport,
}

impl Address {
    fn parse(address: &v1::ServiceAddress) -> Result<Self, NetworkError> {
        Ok(Self { socket: parse_socket(&address.ip, address.port)?, transport: Transport::parse(address.protocol)? })
    }
}

fn parse_socket(ip: &str, port: u32) -> Result<SocketAddr, NetworkError> {
    let ip =
        ip.parse().map_err(|_| NetworkError::BadInput(format!("{:?} is not an IP address", format!("{ip:.64}"))))?;
    Ok(SocketAddr::new(ip, parse_port(port)?))
}

/// Declares the chains and maps, and leaves their elements as they are.
pub(super) fn declare_maps() -> String {
    let mut script = chain(TABLE, "refuse", "", refusal());
    for family in Family::ALL {
        let (ip, address) = (family.name(), if family == Family::V4 { "ipv4_addr" } else { "ipv6_addr" });
        let key = format!("{address} . inet_proto . inet_service");
        script += &format!("add map {TABLE} routes_{ip} {{ type {key} : verdict; }}\n");
        script += &format!("add map {TABLE} endpoints_{ip} {{ type {key} . mark : {address} . inet_service; }}\n");
        // The kernel runs no NAT chain until some rule translates, and refusals are in one too.
        script += &family.picker(1);
    }
    let rules = Family::ALL.map(|family| format!("{} vmap @routes_{}", family.lookup(), family.name()));
    script + &chain(TABLE, "services", "type nat hook output priority -100", rules)
}

/// The table as it should be in the kernel.
pub(super) struct Services {
    seed: u32,
    /// Each address's slots. `None` until the first table: the kernel may have an earlier agent's.
    routes: Option<BTreeMap<Address, Vec<SocketAddr>>>,
    pickers: BTreeSet<(Family, usize)>,
    changed_udp: LiveEndpoints,
}

impl Services {
    pub(super) fn new(seed: u32) -> Self {
        Self { seed, routes: None, pickers: Family::ALL.map(|it| (it, 1)).into(), changed_udp: LiveEndpoints::new() }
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
                script.change(address, old.as_deref(), new.as_deref(), &mut self.pickers);
                if address.transport == Transport::Udp {
                    self.changed_udp.insert(address.socket, new.iter().flatten().copied().collect());
                }
            }
            routes.extend(new.map(|slots| (address, slots)));
        }
        Ok(script.finish())
    }

    /// The script that writes the whole table over whatever the kernel has.
    pub(super) fn rewrite(&mut self) -> String {
        let Some(routes) = &self.routes else { return String::new() };
        let mut script = Script::default();
        script.flush();
        self.pickers.retain(|(_, count)| *count == 1);
        for (address, slots) in routes {
            script.change(*address, None, Some(slots), &mut self.pickers);
        }
        script.finish()
    }

    /// The UDP addresses that have changed since the last call.
    pub(super) fn take_changed_udp(&mut self) -> LiveEndpoints {
        std::mem::take(&mut self.changed_udp)
    }

    /// The slots of every address that the message affects; `None` for one that goes.
    fn parse(&self, changes: &ServiceChanges) -> Result<BTreeMap<Address, Option<Vec<SocketAddr>>>, NetworkError> {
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
            let endpoints = route.endpoints.iter().map(|endpoint| parse_socket(&endpoint.ip, endpoint.port));
            let endpoints = endpoints.collect::<Result<BTreeSet<_>, _>>()?;
            if let Some(other) = endpoints.iter().find(|it| Family::of(**it) != Family::of(address.socket)) {
                return Err(NetworkError::BadInput(format!("{other} is not of the IP family of {}", address.socket)));
            }
            let before = self.routes.as_ref().and_then(|routes| routes.get(&address)).map_or(&[][..], Vec::as_slice);
            let slots = if route.sticky { self.pick_affinity(before, &endpoints) } else { refill(before, endpoints) };
            wanted.insert(address, Some(slots));
        }
        Ok(wanted)
    }

    /// The pod is the only client, so affinity means one slot. It keeps its endpoint for as long as that
    /// lasts. The choice goes by a hash, so that pods spread out and a restarted agent mostly chooses alike.
    fn pick_affinity(&self, before: &[SocketAddr], endpoints: &BTreeSet<SocketAddr>) -> Vec<SocketAddr> {
        let weight =
            |it: &&SocketAddr| digest(&SHA256, format!("{} {}", self.seed, it.ip()).as_bytes()).as_ref().to_vec();
        match before {
            [kept] if endpoints.contains(kept) => vec![*kept],
            _ => endpoints.iter().max_by_key(weight).copied().into_iter().collect(),
        }
    }
}

/// Leaves endpoints in their slots where it can, so that a small change to a large Service stays small.
fn refill(before: &[SocketAddr], mut endpoints: BTreeSet<SocketAddr>) -> Vec<SocketAddr> {
    let kept: Vec<_> = (0..endpoints.len()).map(|slot| endpoints.take(before.get(slot)?)).collect();
    kept.into_iter().filter_map(|kept| kept.or_else(|| endpoints.pop_first())).collect()
}

#[derive(Default)]
struct Script {
    preamble: String,
    /// By map.
    deletions: BTreeMap<String, Vec<String>>,
    additions: BTreeMap<String, Vec<String>>,
}

impl Script {
    fn flush(&mut self) {
        for ip in Family::ALL.map(Family::name) {
            self.preamble += &format!("flush map {TABLE} routes_{ip}\nflush map {TABLE} endpoints_{ip}\n");
        }
    }

    fn change(
        &mut self,
        address: Address,
        old: Option<&[SocketAddr]>,
        new: Option<&[SocketAddr]>,
        pickers: &mut BTreeSet<(Family, usize)>,
    ) {
        let family = Family::of(address.socket);
        let ip = family.name();
        let key = format!("{} . {} . {}", address.socket.ip(), address.transport as u8, address.socket.port());
        let verdict = |slots: &[SocketAddr]| match slots.len() {
            0 => "goto refuse".to_owned(),
            count => format!("goto pick_{ip}_{count}"),
        };
        self.element(&format!("routes_{ip}"), &key, old.map(verdict), new.map(verdict));

        let (old, new) = (old.unwrap_or_default(), new.unwrap_or_default());
        if !new.is_empty() && pickers.insert((family, new.len())) {
            self.preamble += &family.picker(new.len());
        }
        let target = |endpoint: &SocketAddr| format!("{} . {}", endpoint.ip(), endpoint.port());
        for slot in 0..old.len().max(new.len()) {
            let (old, new) = (old.get(slot).map(target), new.get(slot).map(target));
            self.element(&format!("endpoints_{ip}"), &format!("{key} . {slot}"), old, new);
        }
    }

    fn element(&mut self, map: &str, key: &str, old: Option<String>, new: Option<String>) {
        if old == new {
            return;
        }
        if old.is_some() {
            self.deletions.entry(map.to_owned()).or_default().push(key.to_owned());
        }
        if let Some(value) = new {
            self.additions.entry(map.to_owned()).or_default().push(format!("{key} : {value}"));
        }
    }

    fn finish(self) -> String {
        let mut text = self.preamble;
        for (verb, maps) in [("delete", self.deletions), ("add", self.additions)] {
            for (map, elements) in maps {
                text += &format!("{verb} element {TABLE} {map} {{ {} }}\n", elements.join(",\n"));
            }
        }
        text
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(crate) fn route(protocol: v1::Protocol, address: &str, endpoints: &[SocketAddr]) -> v1::ServiceRoute {
        let address: SocketAddr = address.parse().unwrap();
        let (ip, port) = (address.ip().to_string(), address.port().into());
        let endpoints = endpoints.iter().map(|it| v1::Endpoint { ip: it.ip().to_string(), port: it.port().into() });
        let address = Some(v1::ServiceAddress { ip, port, protocol: protocol.into() });
        v1::ServiceRoute { address, endpoints: endpoints.collect(), sticky: false }
    }

    pub(crate) fn table(upserts: Vec<v1::ServiceRoute>) -> ServiceChanges {
        ServiceChanges { replace: true, upserts, removals: Vec::new() }
    }

    fn web(hosts: impl IntoIterator<Item = u8>) -> v1::ServiceRoute {
        let endpoints: Vec<_> = hosts.into_iter().map(|host| SocketAddr::from(([10, 0, 0, host], 8080))).collect();
        route(v1::Protocol::Tcp, "10.96.0.1:80", &endpoints)
    }

    #[test]
    fn a_script_holds_only_what_differs() {
        let mut services = Services::new(1);
        services.apply(&table(vec![web(1..=100)])).unwrap();
        assert_eq!(services.apply(&table(vec![web((1..=100).rev())])).unwrap(), "");
        let expected = "delete element inet solopod endpoints_ip { 10.96.0.1 . 6 . 80 . 0 }\n\
            add element inet solopod endpoints_ip { 10.96.0.1 . 6 . 80 . 0 : 10.0.0.101 . 8080 }\n";
        assert_eq!(services.apply(&table(vec![web(2..=101)])).unwrap(), expected);
    }

    #[test]
    fn a_sticky_service_keeps_its_endpoint_and_pods_spread_out() {
        let sticky = |hosts| table(vec![v1::ServiceRoute { sticky: true, ..web(hosts) }]);
        let mut services = Services::new(1);
        services.apply(&sticky(1..=2)).unwrap();
        assert_eq!(services.apply(&sticky(1..=200)).unwrap(), "");
        assert_eq!(services.apply(&sticky(3..=200)).unwrap().matches(": 10.0.0.").count(), 1);
        let choices: BTreeSet<_> = (0..40).map(|seed| Services::new(seed).apply(&sticky(1..=3)).unwrap()).collect();
        assert_eq!(choices.len(), 3);
    }

    #[test]
    fn one_malformed_route_refuses_the_whole_message() {
        let mut services = Services::new(1);
        assert!(services.apply(&ServiceChanges::default()).unwrap_err().is_bad_input());
        services.apply(&table(vec![web([1])])).unwrap();
        for (ip, port) in [("10.0.0.1 }; flush ruleset", 80), ("10.0.0.1", 65536), ("10.0.0.1", 0), ("fd00::1", 80)] {
            let bad = v1::ServiceRoute { endpoints: vec![v1::Endpoint { ip: ip.into(), port }], ..web([]) };
            assert!(services.apply(&table(vec![web([2]), bad])).unwrap_err().is_bad_input(), "{ip} {port}");
        }
        assert_eq!(services.apply(&table(vec![web([1])])).unwrap(), "");
    }
}
