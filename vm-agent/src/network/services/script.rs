//! Turns changes of the Service table into changes of nftables maps.
//!
//! Services are map elements and not chains, so neither a packet nor a change costs more as they multiply.
//! `routes` sends an address with N endpoints to the chain that draws one of N slots, and `endpoints` says
//! what is in each slot. The slot travels in the connection's mark, as older nft cannot type a map by `numgen`.
//! A Service with session affinity has a chain of its own, and one with no endpoints is in `refusals`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use aws_lc_rs::digest::{SHA256, digest};

use crate::network::nft::{TABLE, chain, refusal};
use crate::network::port::Transport;
use crate::network::steering::POD_MARK;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(socket: SocketAddr) -> Self {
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
pub(super) struct Address {
    pub socket: SocketAddr,
    pub transport: Transport,
}

#[derive(Debug, PartialEq)]
pub(super) enum Route {
    /// By slot.
    Spread(Vec<SocketAddr>),
    Sticky {
        endpoints: Vec<SocketAddr>,
        seconds: u32,
    },
    Refused,
}

impl Route {
    pub fn endpoints(&self) -> &[SocketAddr] {
        match self {
            Self::Spread(endpoints) | Self::Sticky { endpoints, .. } => endpoints,
            Self::Refused => &[],
        }
    }

    pub fn slots(&self) -> &[SocketAddr] {
        if let Self::Spread(slots) = self { slots } else { &[] }
    }
}

/// Declares the chains and maps, and leaves their elements as they are.
pub(crate) fn declare_maps() -> String {
    let mut script = chain(TABLE, "refuse", "", refusal());
    for family in Family::ALL {
        let (ip, address) = (family.name(), if family == Family::V4 { "ipv4_addr" } else { "ipv6_addr" });
        let key = format!("{address} . inet_proto . inet_service");
        for name in ["routes", "refusals"] {
            script += &format!("add map {TABLE} {name}_{ip} {{ type {key} : verdict; }}\n");
        }
        script += &format!("add map {TABLE} endpoints_{ip} {{ type {key} . mark : {address} . inet_service; }}\n");
        // The kernel runs no NAT chain until some rule translates.
        script += &family.picker(1);
    }
    script += &format!("add set {TABLE} recent {{ type mark; flags dynamic, timeout; }}\n");
    for (name, hook, only, map) in [
        ("services", "nat hook output priority -100", "", "routes"),
        // A Service's external address must not take the instance's own.
        ("forwarded_services", "nat hook prerouting priority -100", "fib daddr type != local", "routes"),
        ("refusals", "filter hook output priority -10", "ct state new", "refusals"),
        ("forwarded_refusals", "filter hook forward priority -10", "ct state new", "refusals"),
    ] {
        let rules = Family::ALL.map(|family| format!("{only} {} vmap @{map}_{}", family.lookup(), family.name()));
        script += &chain(TABLE, name, &format!("type {hook}"), rules);
    }
    script
}

#[derive(Default)]
pub(super) struct Script {
    preamble: String,
    /// By map.
    deletions: BTreeMap<String, Vec<String>>,
    additions: BTreeMap<String, Vec<String>>,
    ending: String,
}

impl Script {
    pub fn flush(&mut self) {
        for ip in Family::ALL.map(Family::name) {
            for name in ["routes", "refusals", "endpoints"] {
                self.preamble += &format!("flush map {TABLE} {name}_{ip}\n");
            }
        }
    }

    pub fn change(
        &mut self,
        address: Address,
        old: Option<&Route>,
        new: Option<&Route>,
        pickers: &mut BTreeSet<(Family, usize)>,
    ) {
        let family = Family::of(address.socket);
        let ip = family.name();
        let key = format!("{} . {} . {}", address.socket.ip(), address.transport as u8, address.socket.port());
        let sticky_chain = || format!("sticky_{:x}", short_hash(&key));
        let verdict = |route: &Route| match route {
            Route::Spread(slots) => Some(format!("goto pick_{ip}_{}", slots.len())),
            Route::Sticky { .. } => Some(format!("goto {}", sticky_chain())),
            Route::Refused => None,
        };
        self.element(&format!("routes_{ip}"), &key, old.and_then(verdict), new.and_then(verdict));
        let refusal = |route: &Route| (*route == Route::Refused).then(|| "goto refuse".to_owned());
        self.element(&format!("refusals_{ip}"), &key, old.and_then(refusal), new.and_then(refusal));
        if let Some(Route::Sticky { endpoints, seconds }) = new {
            self.preamble += &chain(TABLE, &sticky_chain(), "", sticky_rules(address, endpoints, *seconds));
        } else if let Some(Route::Sticky { .. }) = old {
            self.ending += &format!("delete chain {TABLE} {}\n", sticky_chain());
        }

        let (old, new) = (old.map(Route::slots).unwrap_or_default(), new.map(Route::slots).unwrap_or_default());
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

    pub fn finish(self) -> String {
        let mut text = self.preamble;
        for (verb, maps) in [("delete", self.deletions), ("add", self.additions)] {
            for (map, elements) in maps {
                text += &format!("{verb} element {TABLE} {map} {{ {} }}\n", elements.join(",\n"));
            }
        }
        text + &self.ending
    }
}

/// The rules of a Service with affinity. The pod is its only client, so the set `recent` need only hold a number for
/// the endpoint that it last used. That outlasts a restart of the agent.
fn sticky_rules(address: Address, endpoints: &[SocketAddr], seconds: u32) -> Vec<String> {
    let (ip, protocol) = (Family::of(address.socket).name(), address.transport as u8);
    let number = |endpoint| short_hash(&format!("{} {protocol} {endpoint}", address.socket)) % u64::from(POD_MARK);
    let go = |to| format!("update @recent {{ ct mark timeout {seconds}s }} meta l4proto {protocol} dnat {ip} to {to}");
    let again = endpoints.iter().map(|to| format!("ct mark set {} ct mark @recent {}", number(to), go(to)));
    let draw = (1..=endpoints.len()).rev().zip(endpoints);
    again
        .chain(draw.map(|(left, to)| format!("numgen random mod {left} == 0 ct mark set {} {}", number(to), go(to))))
        .collect()
}

fn short_hash(text: &str) -> u64 {
    digest(&SHA256, text.as_bytes()).as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes)
}
