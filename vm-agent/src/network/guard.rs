//! Closes the metadata service to the pod.
//!
//! A pod in its own namespace meets the filter as its packets are forwarded, whatever it sends. In the instance's
//! namespace only a process that is not root can be kept out: root could write raw frames, or remove the rules.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::nft::{TABLE, chain};
use super::steering::{LINK, POD_MARK};
use crate::privilege::in_user_namespace;

const STANDARD_METADATA: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)), IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254))];

/// All of these chains come after destination NAT, so that no Service leads there either.
pub(super) fn script(metadata: &[SocketAddr], allow_metadata: bool, shares_network: bool) -> String {
    let refused = |sender: &str, applies: bool| {
        let targets = matches(metadata, "daddr", "dport").into_iter().filter(|_| applies && !allow_metadata);
        Vec::from_iter(targets.map(|target| format!("{sender} {target} goto refuse")))
    };
    // EC2 sends a token with a hop limit that may be 1, and the pod is one hop further than its instance.
    // Newer kernels let no packet be rewritten in a user namespace.
    let is_needed = allow_metadata && !in_user_namespace();
    let replies = matches(metadata, "saddr", "sport").into_iter().filter(|it| is_needed && it.starts_with("ip "));
    let replies = replies.map(|source| format!("ct mark {POD_MARK} {source} ip ttl 1 ip ttl set 2"));
    let forwarded = if shares_network { String::new() } else { format!(r#"iifname "{LINK}""#) };
    [
        chain(TABLE, "guard_forward", "type filter hook forward priority -20", refused(&forwarded, true)),
        chain(TABLE, "guard_out", "type filter hook output priority 0", refused("meta skuid != 0", shares_network)),
        chain(TABLE, "metadata_replies", "type filter hook prerouting priority -80", replies),
    ]
    .concat()
}

/// Another endpoint than the standard ones may share its address with other services.
fn matches(metadata: &[SocketAddr], address: &str, port: &str) -> Vec<String> {
    let of = |ip: IpAddr| format!("{} {address} {ip}", if ip.is_ipv4() { "ip" } else { "ip6" });
    let others = metadata.iter().filter(|endpoint| !STANDARD_METADATA.contains(&endpoint.ip()));
    let others = others.map(|endpoint| format!("{} tcp {port} {}", of(endpoint.ip()), endpoint.port()));
    STANDARD_METADATA.into_iter().map(of).chain(others).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_standard_addresses_are_closed_whole_and_another_by_its_port() {
        let metadata = [SocketAddr::new(STANDARD_METADATA[0], 80), "192.0.2.1:8080".parse().unwrap()];
        let targets = ["ip daddr 169.254.169.254", "ip6 daddr fd00:ec2::254", "ip daddr 192.0.2.1 tcp dport 8080"];
        assert_eq!(matches(&metadata, "daddr", "dport"), targets);
        let refusals = |allowed, shared| script(&metadata, allowed, shared).matches("goto refuse").count();
        assert_eq!([refusals(false, false), refusals(false, true), refusals(true, true)], [3, 6, 0]);
    }
}
