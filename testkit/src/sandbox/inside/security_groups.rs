//! Makes the simulator's security groups filter the sandbox's packets, all of which the hub then routes.
//!
//! The controllers, the kubelet's node and its pods count as nodes, and so does the hub's DNS. The API server counts as the
//! control plane. The hub's other services stand for what is outside the VPC.

use std::fmt::Write;
use std::process::Stdio;

use anyhow::{Result, ensure};
use tokio::io::AsyncWriteExt;

use super::eks::{CLUSTER_GROUP, NODE_GROUP};
use super::kubelet;
use crate::ec2::{SecurityGroupRule, Simulator, Snapshot};
use crate::sandbox::layout::{CONTROLLER_GATEWAY, HUB, METADATA};
use crate::tools;

pub async fn enforce(ec2: Simulator, api_server_port: u16) -> Result<()> {
    let mut loaded = String::new();
    loop {
        let mut wanted = String::new();
        ec2.wait_until(|account| {
            wanted = script(account, api_server_port);
            wanted != loaded
        })
        .await;
        let mut nft =
            tokio::process::Command::new(tools::find("nft")?).args(["-f", "-"]).stdin(Stdio::piped()).spawn()?;
        if let Some(mut input) = nft.stdin.take() {
            input.write_all(wanted.as_bytes()).await?;
        }
        ensure!(nft.wait().await?.success(), "nft refused the security groups:\n{wanted}");
        loaded = wanted;
    }
}

fn script(account: &Snapshot, api_server_port: u16) -> String {
    // A set cannot be empty, and no packet has this address.
    let members = |id: &str| {
        let instances = account.live_instances().filter(|it| !it.seeded && it.groups.iter().any(|own| own == id));
        let mut all: Vec<_> = instances.map(|it| it.private_ip.to_string()).chain(["0.0.0.1".into()]).collect();
        match id {
            NODE_GROUP => all.extend([
                kubelet::ADDRESS.to_string(),
                kubelet::POD_RANGE.into(),
                format!("{CONTROLLER_GATEWAY}/24"),
            ]),
            CLUSTER_GROUP => all.push(HUB.to_string()),
            _ => {}
        }
        format!("{{ {} }}", all.join(", "))
    };
    let rule = |SecurityGroupRule { ports, peer }: &SecurityGroupRule, side: &str| {
        let ports = ports.as_ref().map(|(protocol, first, last)| format!("{protocol} dport {first}-{last}"));
        let peer = if peer.starts_with("sg-") { members(peer) } else { peer.clone() };
        format!("ip {side} {peer} {} return", ports.unwrap_or_default())
    };
    let (mut egress, mut ingress) = (String::new(), String::new());
    for group in account.groups.values() {
        let own = members(&group.id);
        let mut destinations = vec![format!("ip daddr {own}")];
        match &*group.id {
            NODE_GROUP => destinations.push(format!("ip daddr {HUB} th dport 53")),
            CLUSTER_GROUP => destinations = vec![format!("ip daddr {HUB} tcp dport {api_server_port}")],
            _ => {}
        }
        for it in &group.egress {
            let _ = writeln!(egress, "ip saddr {own} {}", rule(it, "daddr"));
        }
        for (it, destination) in group.ingress.iter().flat_map(|it| destinations.iter().map(move |to| (it, to))) {
            let _ = writeln!(ingress, "{destination} {}", rule(it, "saddr"));
        }
    }
    let metadata = METADATA.ip();
    format!(
        "add table ip groups\ndelete table ip groups\ntable ip groups {{
         chain egress {{\n{egress}drop\n}}
         chain ingress {{\n{ingress}drop\n}}
         chain judge {{ ct state established,related accept; jump egress; jump ingress; }}
         chain forward {{ type filter hook forward priority 0; iifname vpc ct state new jump judge; iifname controllers jump judge; }}
         chain input {{
           type filter hook input priority 0; iif lo accept; ip daddr {metadata} accept; udp dport 67 accept
           th dport {{ 53, {api_server_port} }} goto judge; ct state new jump egress
         }}
         chain output {{ type filter hook output priority 0; oif lo accept; udp sport 67 accept; icmp type redirect drop; ct state new jump ingress; }}
         }}\n"
    )
}
