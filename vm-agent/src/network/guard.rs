//! Closes the agent's port and the metadata service to containers.
//!
//! Containers share the instance's network, and by default may be root with `NET_RAW`, `SETUID` and `SETGID`.
//! So no address, port, user or known mark tells their packets from the agent's, and the layout of cgroups
//! varies. What does is a secret: a random mark on the agent's sockets.
//!
//! - A wrong mark closes the service for a second, which makes guessing take decades.
//! - Packet sockets skip the IP hooks, so the same check runs again on each interface's way out.
//! - That last check wipes the mark before anything that captures packets can see it.
//!
//! The limits:
//! - A container with `NET_ADMIN`, or a privileged one, can read or remove the rules.
//! - With `NET_RAW` it can watch what the agent and the instance's services ask and are told, and by guessing
//!   it can keep them from asking. Frames that it wraps in a VLAN tag or a tunnel are not looked into.
//! - The check on interfaces needs Linux 5.16, and covers those that exist when the agent starts.
//! - The instance's own services pass only under systemd with cgroup v2.
//!
//! An instance profile that the pod must not use is therefore safest when it grants nothing.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::{fs, io};

use tokio::net::TcpSocket;

use super::nft::{TABLE, chain, refusal};

const INTERFACE_TABLE: &str = "netdev solopod";

const STANDARD_METADATA: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)), IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254))];

#[derive(Clone)]
pub(super) struct Guard {
    pub(super) agent_port: u16,
    metadata: Vec<SocketAddr>,
    mark: u32,
    interfaces: Vec<String>,
    /// The agent's systemd unit, if it is a service. The other services keep the metadata service.
    own_unit: Option<String>,
}

impl Guard {
    pub(super) fn for_this_machine(agent_port: u16, metadata: &[SocketAddr], mark: u32) -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let own_unit = own_unit(&read("/proc/self/cgroup"));
        let own_unit =
            own_unit.filter(|unit| fs::exists(format!("/sys/fs/cgroup/system.slice/{unit}")).unwrap_or(false));
        Self {
            agent_port,
            metadata: metadata.to_vec(),
            mark,
            interfaces: interfaces(&read("/proc/self/net/dev")),
            own_unit,
        }
    }

    /// This guard without what an old kernel or nft may lack, the safest first, each with what that costs.
    pub(super) fn fallbacks(&self) -> Vec<(Self, &'static str)> {
        let (has_unit, has_interfaces) = (self.own_unit.is_some(), !self.interfaces.is_empty());
        let mut fallbacks = Vec::new();
        if has_unit {
            let loss = "the instance's own services cannot reach the metadata service";
            fallbacks.push((Self { own_unit: None, ..self.clone() }, loss));
        }
        if has_interfaces {
            let loss = "containers with NET_RAW can reach the metadata service";
            fallbacks.push((Self { interfaces: Vec::new(), ..self.clone() }, loss));
        }
        if has_unit && has_interfaces {
            let loss = "containers with NET_RAW can reach the metadata service, and the instance's own services cannot";
            fallbacks.push((Self { own_unit: None, interfaces: Vec::new(), ..self.clone() }, loss));
        }
        fallbacks
    }

    #[cfg(target_os = "linux")]
    pub(super) fn admit(&self, socket: &TcpSocket) -> io::Result<()> {
        socket2::SockRef::from(socket).set_mark(self.mark)
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn admit(&self, _: &TcpSocket) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn script(&self, allow_metadata: bool) -> String {
        let targets = if allow_metadata { Vec::new() } else { self.metadata_rules() };
        let own_port = format!("iif lo tcp dport {} reject with tcp reset", self.agent_port);
        // Plain processes that the agent starts are in its own unit, which is why that one is left out.
        let services = self.own_unit.iter().map(|unit| {
            let others = format!(r#"socket cgroupv2 level 2 != "system.slice/{unit}""#);
            format!(r#"socket cgroupv2 level 1 "system.slice" {others} meta mark set {}"#, self.mark)
        });
        let mut script = [
            guesses(TABLE),
            chain(TABLE, "metadata", "", services.chain(self.mark_check("accept")).chain(refusal())),
            // After destination NAT, so that no Service leads there either.
            chain(TABLE, "guard_out", "type filter hook output priority 0", targets.clone()),
            chain(TABLE, "guard_in", "type filter hook input priority 0", [own_port]),
        ]
        .concat();
        if !self.interfaces.is_empty() {
            script += &self.interface_script(targets);
        }
        script
    }

    fn interface_script(&self, targets: Vec<String>) -> String {
        let check = self.mark_check("meta mark set 0 accept").into_iter().chain(["drop".to_owned()]);
        // The sender of a raw frame chooses the protocol that address matches go by.
        let disguises = [("0x0800", "ip"), ("0x86dd", "ip6")]
            .map(|(ether_type, family)| format!("@ll,96,16 {ether_type} meta protocol != {family} drop"));
        let disguises = disguises.into_iter().filter(|_| !targets.is_empty());
        let rules: Vec<_> = disguises.map(|rule| format!("meta oiftype ether {rule}")).chain(targets.clone()).collect();
        let mut script = format!("add table {INTERFACE_TABLE}\n{}", guesses(INTERFACE_TABLE));
        script += &chain(INTERFACE_TABLE, "metadata", "", check);
        for name in &self.interfaces {
            let hook = format!(r#"type filter hook egress device "{name}" priority 0"#);
            script += &chain(INTERFACE_TABLE, &format!("out_{name}"), &hook, rules.clone());
        }
        script
    }

    /// Another endpoint than the standard ones may share its address with other services.
    fn metadata_rules(&self) -> Vec<String> {
        let to = |ip: IpAddr| format!("{} daddr {ip}", if ip.is_ipv4() { "ip" } else { "ip6" });
        let others = self.metadata.iter().filter(|endpoint| !STANDARD_METADATA.contains(&endpoint.ip()));
        let others = others.map(|endpoint| format!("{} tcp dport {}", to(endpoint.ip()), endpoint.port()));
        STANDARD_METADATA.into_iter().map(to).chain(others).map(|target| format!("{target} goto metadata")).collect()
    }

    fn mark_check(&self, pass: &str) -> [String; 3] {
        [
            format!("meta mark != 0 meta mark != {} update @guesses {{ meta protocol }} drop", self.mark),
            "meta protocol @guesses drop".to_owned(),
            format!("meta mark {} {pass}", self.mark),
        ]
    }
}

fn guesses(table: &str) -> String {
    format!("add set {table} guesses {{ type ether_type; flags dynamic, timeout; timeout 1s; }}\n")
}

/// Whether a name can stand in a rule without quoting trouble.
fn is_plain(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

fn interfaces(proc_net_dev: &str) -> Vec<String> {
    let names = proc_net_dev.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
    names.filter(|name| is_plain(name)).map(str::to_owned).collect()
}

fn own_unit(proc_cgroup: &str) -> Option<String> {
    let unit = proc_cgroup.lines().find_map(|line| line.strip_prefix("0::/system.slice/"))?.split('/').next()?;
    is_plain(unit).then(|| unit.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_standard_addresses_are_closed_whole_and_another_by_its_port() {
        let metadata = vec![SocketAddr::new(STANDARD_METADATA[0], 80), "192.0.2.1:8080".parse().unwrap()];
        let guard = Guard { agent_port: 1, metadata, mark: 1, interfaces: vec!["ens5".into()], own_unit: None };
        let targets = ["ip daddr 169.254.169.254", "ip6 daddr fd00:ec2::254", "ip daddr 192.0.2.1 tcp dport 8080"];
        assert_eq!(guard.metadata_rules(), targets.map(|target| format!("{target} goto metadata")));
        assert_eq!(guard.script(false).matches("goto metadata").count(), 6);
        assert_eq!(guard.script(true).matches("goto metadata").count(), 0);
    }

    #[test]
    fn each_feature_is_given_up_alone_before_both_are() {
        let features = |guard: &Guard| -> Vec<(bool, bool)> {
            let scripts = guard.fallbacks().into_iter().map(|(simpler, _)| simpler.script(false));
            scripts.map(|script| (script.contains("hook egress"), script.contains("socket cgroupv2"))).collect()
        };
        let (interfaces, own_unit) = (vec!["ens5".to_owned()], Some("agent.service".to_owned()));
        let guard = Guard { agent_port: 1, metadata: Vec::new(), mark: 1, interfaces, own_unit };
        assert_eq!(features(&guard), [(true, false), (false, true), (false, false)]);
        assert_eq!(features(&Guard { own_unit: None, ..guard }), [(false, false)]);
    }

    #[test]
    fn only_plain_names_of_the_machine_reach_a_rule() {
        assert_eq!(interfaces("Inter-| Receive\n face |bytes\n  lo: 1 2\nens5: 3\n a\"b: 4\n"), ["lo", "ens5"]);
        assert_eq!(own_unit("1:cpu:/\n0::/system.slice/agent.service/main\n").unwrap(), "agent.service");
        assert_eq!(own_unit("0::/user.slice/session.scope\n"), None);
    }
}
