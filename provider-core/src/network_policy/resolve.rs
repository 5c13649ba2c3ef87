//! From policies and the cluster's pods to addresses and ports. Pure.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use kube::core::SelectorExt;

use super::rule::{Labels, Peer, PodPeers, Policy, PolicyPod, Rule};
use super::{Allow, PodPolicy};

#[derive(Default)]
pub(super) struct Cluster {
    /// By namespace, and then by name.
    pub peers: BTreeMap<String, BTreeMap<String, Peer>>,
    pub namespaces: BTreeMap<String, Labels>,
}

/// The part of a policy's meaning that is the same for each pod that it selects.
pub(super) struct Resolved {
    /// For each rule.
    sources: Vec<Arc<[RangeInclusive<u32>]>>,
    egress: Vec<Allow>,
}

impl Cluster {
    /// `home` is the policy's namespace.
    pub fn resolve(&self, home: &str, policy: &Policy) -> Resolved {
        let sources = policy.ingress.iter().flatten().map(|rule| self.addresses(home, rule)).collect();
        Resolved { sources, egress: policy.egress.iter().flatten().flat_map(|rule| self.egress(home, rule)).collect() }
    }

    /// Whether what the policy allows may depend on this peer.
    pub fn depends_on(&self, home: &str, policy: &Policy, namespace: &str, peer: &Peer) -> bool {
        let selects = |peers: &PodPeers| self.covers(home, peers, namespace) && peers.pods.matches(&peer.pod.labels);
        policy.rules().flat_map(|rule| &rule.pods).any(selects)
            || policy.egress.iter().flatten().any(|rule| rule.has_named_ports() && is_in_block(rule, peer))
    }

    fn covers(&self, home: &str, peers: &PodPeers, namespace: &str) -> bool {
        let Some(selector) = &peers.namespaces else { return namespace == home };
        self.namespaces.get(namespace).is_some_and(|labels| selector.matches(labels))
    }

    fn selected<'a>(&'a self, home: &'a str, rule: &'a Rule) -> impl Iterator<Item = &'a Peer> {
        rule.pods.iter().flat_map(move |peers| {
            let namespaces = self.peers.iter().filter(move |(namespace, _)| self.covers(home, peers, namespace));
            namespaces.flat_map(|(_, pods)| pods.values()).filter(|peer| peers.pods.matches(&peer.pod.labels))
        })
    }

    fn addresses(&self, home: &str, rule: &Rule) -> Arc<[RangeInclusive<u32>]> {
        rule.blocks.iter().cloned().chain(self.selected(home, rule).map(|peer| peer.address..=peer.address)).collect()
    }

    /// A named port has its own number at each destination.
    fn egress(&self, home: &str, rule: &Rule) -> Vec<Allow> {
        let Some(ports) = &rule.ports else {
            return vec![Allow { peers: self.addresses(home, rule), ports: Vec::new() }];
        };
        let mut by_ports = BTreeMap::<Vec<_>, Vec<_>>::new();
        if rule.has_named_ports() {
            let in_blocks = self.peers.values().flat_map(BTreeMap::values).filter(|peer| is_in_block(rule, peer));
            for peer in self.selected(home, rule).chain(in_blocks) {
                by_ports.entry(peer.pod.ports(&ports.named).collect()).or_default().push(peer.address..=peer.address);
            }
        }
        let numbered = Allow { peers: self.addresses(home, rule), ports: ports.numbered.clone() };
        let named = by_ports.into_iter().map(|(ports, peers)| Allow { peers: peers.into(), ports });
        named.chain([numbered]).filter(|allow| !allow.ports.is_empty()).collect()
    }
}

fn is_in_block(rule: &Rule, peer: &Peer) -> bool {
    rule.blocks.iter().any(|block| block.contains(&peer.address))
}

impl Resolved {
    /// Adds what `policy`, which selects `pod`, allows it.
    pub fn add_to(&self, sum: &mut PodPolicy, policy: &Policy, pod: &PolicyPod) {
        if let Some(rules) = &policy.ingress {
            let allow = |(rule, peers): (&Rule, &Arc<_>)| {
                let ports: Option<Vec<_>> =
                    rule.ports.as_ref().map(|it| it.numbered.iter().copied().chain(pod.ports(&it.named)).collect());
                let has_no_port = ports.as_ref().is_some_and(Vec::is_empty);
                (!has_no_port).then(|| Allow { peers: Arc::clone(peers), ports: ports.unwrap_or_default() })
            };
            sum.ingress.get_or_insert_default().extend(rules.iter().zip(&self.sources).filter_map(allow));
        }
        if policy.egress.is_some() {
            sum.egress.get_or_insert_default().extend_from_slice(&self.egress);
        }
    }
}
