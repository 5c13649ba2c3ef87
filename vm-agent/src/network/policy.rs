//! The pod's NetworkPolicy as rules. They see its packets as they are forwarded, which is after Service translation.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use vm_agent_proto::v1;

use super::error::NetworkError;
use super::nft::{TABLE, chain};
use super::port::Transport;
use super::steering::LINK;

/// A direction with no list is open.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Policy {
    ingress: Option<Vec<Rule>>,
    egress: Option<Vec<Rule>>,
}

/// Ranges include both ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Rule {
    peers: Vec<(u32, u32)>,
    /// With none, any protocol.
    ports: Option<(Transport, Vec<(u32, u32)>)>,
}

impl Policy {
    pub(super) fn parse(policy: &v1::NetworkPolicy) -> Result<Self, NetworkError> {
        let parse = |list: &Option<v1::AllowList>| {
            let rules = list.as_ref().map(|list| list.rules.iter().map(Rule::parse).collect::<Result<Vec<_>, _>>());
            rules.transpose().map(|rules| rules.map(|rules| rules.concat()))
        };
        Ok(Self { ingress: parse(&policy.ingress)?, egress: parse(&policy.egress)? })
    }

    /// Every packet is judged, replies too, so a change holds for open connections.
    pub(super) fn script(&self) -> String {
        let judge = |name, peer, port, list: &Option<Vec<Rule>>| {
            let allowed = list.iter().flatten().map(|rule| rule.render(peer, port));
            chain(TABLE, name, "", allowed.chain(list.as_ref().map(|_| "drop".to_owned())))
        };
        let dispatch = [
            "ct state related accept".to_owned(),
            // No policy keeps a pod from itself.
            format!(r#"iifname "{LINK}" oifname "{LINK}" accept"#),
            format!(r#"ct direction reply iifname "{LINK}" goto pod_ingress_replies"#),
            format!(r#"ct direction reply oifname "{LINK}" goto pod_egress_replies"#),
            format!(r#"iifname "{LINK}" goto pod_egress"#),
            format!(r#"oifname "{LINK}" goto pod_ingress"#),
        ];
        [
            judge("pod_ingress", "saddr", "dport", &self.ingress),
            judge("pod_ingress_replies", "daddr", "sport", &self.ingress),
            judge("pod_egress", "daddr", "dport", &self.egress),
            judge("pod_egress_replies", "saddr", "sport", &self.egress),
            chain(TABLE, "pod_policy", "type filter hook forward priority 0", dispatch),
        ]
        .concat()
    }
}

impl Rule {
    /// One for each protocol.
    fn parse(rule: &v1::AllowRule) -> Result<Vec<Self>, NetworkError> {
        let peers = merged(rule.peers.iter().map(|range| (range.first, range.last)), u32::MAX)?;
        let mut ports = std::collections::BTreeMap::<_, Vec<_>>::new();
        for range in &rule.ports {
            ports.entry(Transport::parse(range.protocol)?).or_default().push((range.first, range.last));
        }
        match (peers.is_empty(), ports.is_empty()) {
            (true, _) => Ok(Vec::new()),
            (_, true) => Ok(vec![Self { peers, ports: None }]),
            _ => (ports.into_iter())
                .map(|(transport, ranges)| {
                    Ok(Self { peers: peers.clone(), ports: Some((transport, merged(ranges, u16::MAX.into())?)) })
                })
                .collect(),
        }
    }

    fn render(&self, peer: &str, port: &str) -> String {
        let peers = set(&self.peers, |address| Ipv4Addr::from_bits(address).to_string());
        let ports = self.ports.as_ref().map(|(transport, ranges)| {
            format!(" meta l4proto {} th {port} {}", *transport as u8, set(ranges, |number| number.to_string()))
        });
        format!("ip {peer} {peers}{} accept", ports.unwrap_or_default())
    }
}

/// A set's ranges must not overlap.
fn merged(ranges: impl IntoIterator<Item = (u32, u32)>, most: u32) -> Result<Vec<(u32, u32)>, NetworkError> {
    let mut ranges = Vec::from_iter(ranges);
    if let Some((first, last)) = ranges.iter().find(|(first, last)| first > last || *last > most) {
        return Err(NetworkError::BadInput(format!("{first} to {last} is no range of a policy")));
    }
    ranges.sort_unstable();
    ranges.dedup_by(|(first, last), (_, kept_last)| {
        let touches = *first <= kept_last.saturating_add(1);
        if touches {
            *kept_last = (*kept_last).max(*last);
        }
        touches
    });
    Ok(ranges)
}

fn set(ranges: &[(u32, u32)], show: impl Fn(u32) -> String) -> String {
    let element =
        |&(first, last): &_| if first == last { show(first) } else { format!("{}-{}", show(first), show(last)) };
    format!("{{ {} }}", Vec::from_iter(ranges.iter().map(element)).join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_that_overlap_or_touch_become_one_and_a_backward_one_is_refused() {
        let ranges = [(7, 9), (1, 4), (2, 3), (5, 5), (11, u32::MAX), (u32::MAX, u32::MAX)];
        assert_eq!(merged(ranges, u32::MAX).unwrap(), [(1, 5), (7, 9), (11, u32::MAX)]);
        assert!(merged([(2, 1)], 9).is_err() && merged([(1, 10)], 9).is_err());
    }
}
