//! The routes of one Service, from the few fields of it and of its EndpointSlices that matter.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::ResourceExt;

use super::{Protocol, Route, ServiceAddress};

/// Marks a Service that some other proxy routes.
const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";
const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;

/// In order of precedence when Services share an address. Users choose external IPs freely, so those come last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum AddressKind {
    ClusterIp,
    LoadBalancer,
    External,
}

#[derive(Debug)]
struct Port {
    name: String,
    protocol: Protocol,
    number: u16,
}

impl Port {
    fn new(name: Option<&str>, protocol: Option<&str>, number: i32) -> Option<Self> {
        let protocol = Protocol::parse(protocol)?;
        let number = u16::try_from(number).ok().filter(|number| *number != 0)?;
        Some(Self { name: name.unwrap_or_default().to_owned(), protocol, number })
    }
}

/// A Service's addresses and ports.
#[derive(Debug)]
pub(super) struct Frontend {
    addresses: BTreeMap<IpAddr, AddressKind>,
    ports: Vec<Port>,
    affinity_seconds: Option<u32>,
}

impl Frontend {
    /// `None` for a Service that has no address to route.
    pub(super) fn of(service: &Service) -> Option<Self> {
        let spec = service.spec.as_ref()?;
        if service.labels().contains_key(PROXY_NAME_LABEL) {
            return None;
        }
        let mut addresses = BTreeMap::new();
        for ip in spec.cluster_ips.iter().flatten().chain(&spec.cluster_ip).filter_map(|ip| routable(ip)) {
            addresses.insert(ip, AddressKind::ClusterIp);
        }
        if addresses.is_empty() {
            return None;
        }
        let ingress = service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref());
        // A balancer in `Proxy` mode does work of its own, so traffic has to pass through it.
        let balancers = ingress.into_iter().flatten().filter(|point| point.ip_mode.as_deref() != Some("Proxy"));
        let balancers = balancers.filter_map(|point| point.ip.as_ref()).map(|ip| (ip, AddressKind::LoadBalancer));
        let external = spec.external_ips.iter().flatten().map(|ip| (ip, AddressKind::External));
        for (ip, kind) in balancers.chain(external).filter_map(|(ip, kind)| Some((routable(ip)?, kind))) {
            if addresses.keys().any(|known| known.is_ipv4() == ip.is_ipv4()) {
                addresses.entry(ip).or_insert(kind);
            }
        }
        let ports = spec.ports.iter().flatten();
        let ports = ports.filter_map(|port| Port::new(port.name.as_deref(), port.protocol.as_deref(), port.port));
        let seconds = spec.session_affinity_config.as_ref().and_then(|it| it.client_ip.as_ref()?.timeout_seconds);
        let is_sticky = spec.session_affinity.as_deref() == Some("ClientIP");
        let affinity_seconds = is_sticky.then(|| seconds.map_or(DEFAULT_AFFINITY_SECONDS, i32::unsigned_abs));
        Some(Self { addresses, ports: ports.collect(), affinity_seconds })
    }

    pub(super) fn routes(&self, backends: &[&Backend]) -> Vec<(ServiceAddress, AddressKind, Route)> {
        let mut routes = Vec::new();
        for (ip, kind) in &self.addresses {
            for port in &self.ports {
                let address = ServiceAddress { socket: SocketAddr::new(*ip, port.number), protocol: port.protocol };
                let mut endpoints = endpoints(backends, *ip, port, Health::Ready);
                if endpoints.is_empty() {
                    endpoints = self::endpoints(backends, *ip, port, Health::Draining);
                }
                let hinted = endpoints.iter().filter(|(_, zones)| !zones.is_empty());
                let zone_hints = hinted.map(|(endpoint, zones)| (*endpoint, zones.to_vec())).collect();
                let endpoints = endpoints.into_keys().collect();
                routes.push((address, *kind, Route { endpoints, affinity_seconds: self.affinity_seconds, zone_hints }));
            }
        }
        routes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Health {
    Ready,
    /// Terminating but still serving. Used only when no endpoint is ready.
    Draining,
}

impl Health {
    fn of(endpoint: &Endpoint) -> Option<Self> {
        let conditions = endpoint.conditions.clone().unwrap_or_default();
        if conditions.ready.unwrap_or(true) {
            return Some(Self::Ready);
        }
        (conditions.serving.unwrap_or(true) && conditions.terminating.unwrap_or(false)).then_some(Self::Draining)
    }
}

/// The usable part of one EndpointSlice.
#[derive(Debug)]
pub(super) struct Backend {
    ports: Vec<Port>,
    /// Each with the zones that it is meant for.
    endpoints: Vec<(IpAddr, Health, Vec<String>)>,
}

impl Backend {
    pub(super) fn of(slice: &EndpointSlice) -> Self {
        let ports = slice.ports.iter().flatten();
        let ports = ports.filter_map(|port| Port::new(port.name.as_deref(), port.protocol.as_deref(), port.port?));
        #[allow(clippy::useless_conversion, reason = "the fields are optional in some versions of Kubernetes")]
        let endpoints: Option<Vec<Endpoint>> = slice.endpoints.clone().into();
        let endpoints = endpoints.iter().flatten().filter(|_| slice.address_type != "FQDN");
        // Addresses after an endpoint's first have no defined meaning.
        let endpoints = endpoints.filter_map(|it| {
            let zones =
                it.hints.iter().flat_map(|hints| hints.for_zones.iter().flatten()).map(|zone| zone.name.clone());
            Some((it.addresses.first()?.parse().ok()?, Health::of(it)?, zones.collect()))
        });
        Self { ports: ports.collect(), endpoints: endpoints.collect() }
    }
}

fn endpoints<'a>(
    backends: &[&'a Backend],
    frontend: IpAddr,
    port: &Port,
    wanted: Health,
) -> BTreeMap<SocketAddr, &'a [String]> {
    let mut found = BTreeMap::new();
    for backend in backends {
        let Some(target) = backend.ports.iter().find(|it| it.name == port.name && it.protocol == port.protocol) else {
            continue;
        };
        let usable =
            backend.endpoints.iter().filter(|(ip, health, _)| *health == wanted && ip.is_ipv4() == frontend.is_ipv4());
        found.extend(usable.map(|(ip, _, zones)| (SocketAddr::new(*ip, target.number), zones.as_slice())));
    }
    found
}

/// Leaves out addresses that mean something on each machine itself, which no Service may take over.
fn routable(text: &str) -> Option<IpAddr> {
    let ip: IpAddr = text.parse().ok()?;
    let link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    (!link_local && !ip.is_loopback() && !ip.is_unspecified() && !ip.is_multicast()).then_some(ip)
}
