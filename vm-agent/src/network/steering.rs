//! Tells the pod's packets from the instance's, although both have the same address.
//!
//! A connection is the pod's if it comes from the pod's link, or from outside to a port that the instance does not keep.
//! Its packets get a mark, by which a routing rule sends those for the shared address down the link.

use std::net::Ipv4Addr;

use super::nft::{TABLE, chain};

/// The instance's end of the link to the pod.
pub(super) const LINK: &str = "pod0";
pub(super) const GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 1, 1);
/// Of connections and of packets. The Service rules' marks are all below it.
pub(super) const POD_MARK: u32 = 0x5000_0000;

/// With no ports, the pod is in the instance's namespace, and the chains are empty.
pub(super) fn script(kept_tcp_ports: Option<&[u16]>) -> String {
    let from_pod = format!(r#"iifname "{LINK}""#);
    let kept = kept_tcp_ports.into_iter().flatten().map(|port| format!("tcp dport {port} return"));
    let inbound = [
        format!("{from_pod} return"),
        "iif lo return".into(),
        "meta nfproto != ipv4 return".into(),
        // The instance would answer a stray segment of the pod's connection with a reset.
        "meta l4proto tcp ct state invalid drop".into(),
        "ct state != new return".into(),
        "fib daddr type != local return".into(),
        // It is of a connection that the instance had before any was tracked.
        "tcp flags & (syn | ack) != syn return".into(),
        "udp sport 67 udp dport 68 return".into(),
    ];
    let inbound = inbound.into_iter().chain(kept).chain([format!("ct mark set {POD_MARK}")]).collect();
    let mark_packet = format!("ct mark {POD_MARK} meta mark set {POD_MARK}");
    let chains = [
        // If the pod and the instance pick the same ports, the zone keeps them apart and NAT gives one another port.
        ("pod_zone", "filter hook prerouting priority -300", vec![format!("{from_pod} ct original zone set 1")]),
        ("pod_inbound", "filter hook prerouting priority -150", inbound),
        // After the Service rules, which use the connection's mark.
        (
            "pod_routing",
            "filter hook prerouting priority -90",
            vec![
                format!("{from_pod} meta nfproto != ipv4 drop"),
                format!("{from_pod} ct state new ct mark set {POD_MARK}"),
                mark_packet.clone(),
                format!("{from_pod} fib saddr . mark . iif oif missing drop"),
            ],
        ),
        ("pod_to_instance", "filter hook input priority 0", vec![format!("{from_pod} drop")]),
        // The instance's resets and ICMP errors.
        (
            "instance_to_pod",
            "route hook output priority -150",
            vec![format!("ct mark {POD_MARK} icmp type redirect drop"), mark_packet],
        ),
        // A pod that reaches itself through a Service must answer through the instance too.
        (
            "hairpin",
            "nat hook postrouting priority 100",
            vec![format!(r#"{from_pod} oifname "{LINK}" snat ip to {GATEWAY}"#)],
        ),
    ];
    let render = |(name, hook, rules): (_, _, Vec<_>)| {
        chain(TABLE, name, &format!("type {hook}"), rules.into_iter().filter(|_| kept_tcp_ports.is_some()))
    };
    chains.map(render).concat()
}
