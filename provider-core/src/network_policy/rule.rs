//! The parts of policies and pods that matter here. What cannot be read allows nothing.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::{IPBlock, NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};

use super::PortRange;
use crate::pod::is_terminal;
use crate::services::Protocol;

pub(super) type Labels = BTreeMap<String, String>;

#[derive(Debug, PartialEq)]
pub(super) struct Policy {
    selector: Selector,
    /// `None` if the policy is not of this type.
    pub ingress: Option<Vec<Rule>>,
    pub egress: Option<Vec<Rule>>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Rule {
    pub blocks: Vec<RangeInclusive<u32>>,
    pub pods: Vec<PodPeers>,
    /// `None` for all.
    pub ports: Option<Ports>,
}

#[derive(Debug, PartialEq)]
pub(super) struct PodPeers {
    /// `None` for the policy's own namespace.
    pub namespaces: Option<Selector>,
    pub pods: Selector,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Ports {
    pub numbered: Vec<PortRange>,
    pub named: Vec<(Protocol, String)>,
}

impl Policy {
    pub fn of(policy: NetworkPolicy) -> Self {
        let spec = policy.spec.unwrap_or_default();
        let types = spec.policy_types.unwrap_or_default();
        let has =
            |kind: &str, by_default| if types.is_empty() { by_default } else { types.iter().any(|it| it == kind) };
        let ingress: Vec<_> = spec.ingress.into_iter().flatten().map(|rule| Rule::of(rule.from, rule.ports)).collect();
        let egress: Vec<_> = spec.egress.into_iter().flatten().map(|rule| Rule::of(rule.to, rule.ports)).collect();
        #[allow(clippy::useless_conversion, reason = "the field is optional in some versions of Kubernetes")]
        let selected: Option<LabelSelector> = spec.pod_selector.into();
        Self {
            selector: selected.and_then(|it| it.try_into().ok()).unwrap_or_default(),
            ingress: has("Ingress", true).then_some(ingress),
            egress: has("Egress", !egress.is_empty()).then_some(egress),
        }
    }

    pub fn selects(&self, pod: &PolicyPod) -> bool {
        !pod.host_network && self.selector.matches(&pod.labels)
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.ingress.iter().chain(&self.egress).flatten()
    }

    /// Whether what it allows depends on other pods.
    pub fn has_peers(&self) -> bool {
        self.rules().any(|rule| !rule.pods.is_empty()) || self.egress.iter().flatten().any(Rule::has_named_ports)
    }
}

impl Rule {
    fn of(peers: Option<Vec<NetworkPolicyPeer>>, ports: Option<Vec<NetworkPolicyPort>>) -> Self {
        let peers = peers.unwrap_or_default();
        let mut blocks: Vec<_> = peers.iter().filter_map(|peer| ranges(peer.ip_block.as_ref()?)).flatten().collect();
        blocks.extend(peers.is_empty().then_some(0..=u32::MAX));
        let by_labels = |peer: NetworkPolicyPeer| {
            peer.namespace_selector.as_ref().or(peer.pod_selector.as_ref())?;
            let namespaces = peer.namespace_selector.map(Selector::try_from).transpose().ok()?;
            Some(PodPeers { namespaces, pods: peer.pod_selector.unwrap_or_default().try_into().ok()? })
        };
        let ports = ports.filter(|ports| !ports.is_empty()).map(Ports::of);
        Self { blocks, pods: peers.into_iter().filter_map(by_labels).collect(), ports }
    }

    pub fn has_named_ports(&self) -> bool {
        self.ports.as_ref().is_some_and(|ports| !ports.named.is_empty())
    }
}

impl Ports {
    fn of(ports: Vec<NetworkPolicyPort>) -> Self {
        let mut all = Self::default();
        for NetworkPolicyPort { port, end_port, protocol } in ports {
            let Some(protocol) = Protocol::parse(protocol.as_deref()) else { continue };
            let (first, last) = match port {
                Some(IntOrString::String(name)) => {
                    all.named.push((protocol, name));
                    continue;
                }
                Some(IntOrString::Int(first)) => (first, end_port.unwrap_or(first)),
                None => (0, u16::MAX.into()),
            };
            let range = first.try_into().ok().zip(last.try_into().ok()).filter(|(first, last)| first <= last);
            all.numbered.extend(range.map(|(first, last)| PortRange { protocol, first, last }));
        }
        all
    }
}

/// A block without its exceptions; `None` for one of IPv6.
fn ranges(block: &IPBlock) -> Option<Vec<RangeInclusive<u32>>> {
    let ends =
        |cidr: &String| cidr.parse::<Ipv4Net>().ok().map(|net| (net.network().to_bits(), net.broadcast().to_bits()));
    let mut left = vec![ends(&block.cidr)?];
    for except in block.except.iter().flatten() {
        let (low, high) = ends(except)?;
        let around = |(first, last): (u32, u32)| {
            [(first < low).then(|| (first, last.min(low - 1))), (last > high).then(|| (first.max(high + 1), last))]
        };
        left = left.into_iter().flat_map(around).flatten().collect();
    }
    Some(left.into_iter().map(|(first, last)| first..=last).collect())
}

/// A pod as policies see it.
#[derive(Debug, PartialEq)]
pub(super) struct PolicyPod {
    pub labels: Labels,
    host_network: bool,
    named_ports: Vec<(String, PortRange)>,
}

impl PolicyPod {
    pub fn of(pod: &Pod) -> Self {
        let sidecars = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
        let sidecars = sidecars.filter(|init| init.restart_policy.as_deref() == Some("Always"));
        let containers = pod.spec.iter().flat_map(|spec| &spec.containers).chain(sidecars);
        let named_ports = containers.flat_map(|container| container.ports.iter().flatten()).filter_map(|port| {
            let (protocol, number) = (Protocol::parse(port.protocol.as_deref())?, port.container_port.try_into().ok()?);
            Some((port.name.clone()?, PortRange { protocol, first: number, last: number }))
        });
        let host_network = pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true));
        Self { labels: pod.labels().clone(), host_network, named_ports: named_ports.collect() }
    }

    /// What these names mean at this pod.
    pub fn ports(&self, names: &[(Protocol, String)]) -> impl Iterator<Item = PortRange> {
        let is_named =
            |(name, port): &&(String, PortRange)| names.iter().any(|it| it.0 == port.protocol && it.1 == *name);
        self.named_ports.iter().filter(is_named).map(|(_, port)| *port)
    }
}

/// A pod that others can reach.
#[derive(Debug, PartialEq)]
pub(super) struct Peer {
    pub address: u32,
    pub pod: PolicyPod,
}

impl Peer {
    /// A finished pod's address may be another's by now.
    pub fn of(pod: &Pod) -> Option<Self> {
        let status = pod.status.as_ref().filter(|_| !is_terminal(pod))?;
        let mut addresses = status.pod_ip.iter().chain(status.pod_ips.iter().flatten().map(|it| &it.ip));
        let address = addresses.find_map(|ip| ip.parse::<Ipv4Addr>().ok())?.to_bits();
        Some(Self { address, pod: PolicyPod::of(pod) }).filter(|peer| !peer.pod.host_network)
    }
}
