//! What the security groups' rules let through between instances and ordinary nodes. Pure.

use aws_sdk_ec2::types::{IpPermission, SecurityGroup};
use ipnet::IpNet;
use provider_core::{CheckResult, SecurityGroupId};

use crate::ec2::Instance;

pub(super) struct Rules<'a> {
    pub groups: &'a [SecurityGroup],
    pub nodes: Vec<&'a Instance>,
    /// Those of the instances.
    pub subnets: Vec<IpNet>,
}

/// Whether a rule lets these groups, or else all of these addresses, at a port.
pub fn admits(rule: &IpPermission, protocol: &str, port: u16, groups: &[SecurityGroupId], ranges: &[IpNet]) -> bool {
    let is_for_port = match (rule.ip_protocol(), rule.from_port(), rule.to_port()) {
        (Some(own), Some(from), Some(to)) if own == protocol => (from..=to).contains(&port.into()),
        (own, ..) => own == Some("-1"),
    };
    let own_ranges = || rule.ip_ranges().iter().filter_map(|range| range.cidr_ip()?.parse::<IpNet>().ok());
    let by_group =
        rule.user_id_group_pairs().iter().any(|pair| groups.iter().any(|id| pair.group_id() == Some(id.as_str())));
    is_for_port && (by_group || !ranges.is_empty() && ranges.iter().all(|it| own_ranges().any(|own| own.contains(it))))
}

fn address(node: &Instance) -> Vec<IpNet> {
    node.ip.map(IpNet::from).into_iter().collect()
}

impl Rules<'_> {
    fn of<'b>(&'b self, ids: &'b [SecurityGroupId]) -> impl Iterator<Item = &'b SecurityGroup> {
        self.groups.iter().filter(|group| ids.iter().any(|id| group.group_id() == Some(id.as_str())))
    }

    pub fn check_agent(&self, ids: &[SecurityGroupId], port: u16) -> Vec<CheckResult> {
        let (subject, rules) = ("agent's port", || self.of(ids).flat_map(SecurityGroup::ip_permissions));
        let remedy = format!("give agent.securityGroup a group that admits TCP port {port} from where node-agent runs");
        let is_admitted =
            |node: &&&Instance| rules().any(|rule| admits(rule, "tcp", port, &node.groups, &address(node)));
        let mut all = vec![match self.nodes.iter().find(|node| !is_admitted(node)) {
            _ if ids.is_empty() => {
                CheckResult::warning(subject, "it is open only if each pod's own groups open it", remedy)
            }
            Some(node) => CheckResult::warning(subject, format!("no rule admits the node {}", node.id), remedy),
            None if self.nodes.is_empty() => CheckResult::skipped(subject, "no ordinary node is an EC2 instance"),
            None => CheckResult::passed(subject, "every ordinary node is admitted"),
        }];
        let to_anywhere = |rule: &IpPermission| rule.ip_ranges().iter().any(|it| it.cidr_ip() == Some("0.0.0.0/0"));
        if self.of(ids).flat_map(SecurityGroup::ip_permissions_egress).any(to_anywhere) {
            let detail = "the agent's group lets every instance out, so no other group can limit a pod's egress";
            all.push(CheckResult::warning(
                "egress",
                detail,
                "revoke its outbound rule, once each class has a group that allows pulls",
            ));
        }
        all
    }

    pub fn check_class(&self, class: &str, ids: &[SecurityGroupId]) -> Vec<CheckResult> {
        let is_open = |node: &&&Instance| {
            let inbound = || self.of(&node.groups).flat_map(SecurityGroup::ip_permissions);
            let outbound = || self.of(ids).flat_map(SecurityGroup::ip_permissions_egress);
            inbound().any(|rule| admits(rule, "udp", 53, ids, &self.subnets))
                && outbound().any(|rule| admits(rule, "udp", 53, &node.groups, &address(node)))
        };
        let (subject, mut all) = (format!("DNS for class {class}"), Vec::new());
        all.extend((!self.nodes.is_empty() && !ids.is_empty()).then(|| match self.nodes.iter().find(|node| !is_open(node)) {
            None => CheckResult::passed(subject, "its groups reach port 53 on every ordinary node"),
            Some(node) => {
                let remedy = "let the nodes' group admit UDP and TCP 53 from the agent's group, and the class's groups send there";
                CheckResult::warning(subject, format!("its groups do not reach port 53 on the node {}", node.id), remedy)
            }
        }));
        let names_cluster = |group: &&SecurityGroup| {
            group.tags().iter().any(|tag| tag.key().is_some_and(|key| key.starts_with("kubernetes.io/cluster/")))
        };
        let tagged = self.of(ids).filter(names_cluster).count();
        if ids.len() > 1 && tagged != 1 && !self.nodes.is_empty() {
            let detail = format!("{tagged} of its groups are tagged for the cluster, so targets get no rule");
            let remedy =
                "nothing, without the AWS Load Balancer Controller; else tag exactly one kubernetes.io/cluster/NAME";
            all.push(CheckResult::warning(format!("load balancers for class {class}"), detail, remedy));
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use aws_sdk_ec2::types::{IpRange, UserIdGroupPair};

    use super::*;

    #[test]
    fn a_rule_needs_the_port_and_a_group_or_all_addresses() {
        let rule = IpPermission::builder().ip_protocol("udp").from_port(50).to_port(53);
        let rule = rule.ip_ranges(IpRange::builder().cidr_ip("10.0.0.0/16").build());
        let rule = rule.user_id_group_pairs(UserIdGroupPair::builder().group_id("sg-1").build()).build();
        for (protocol, port, group, ranges, expected) in [
            ("udp", 53, "sg-1", &[][..], true),
            ("udp", 53, "sg-2", &["10.0.1.0/24"], true),
            ("udp", 53, "sg-2", &["10.0.1.0/24", "10.1.0.0/24"], false),
            ("udp", 53, "sg-2", &[], false),
            ("udp", 54, "sg-1", &[], false),
            ("tcp", 53, "sg-1", &[], false),
        ] {
            let ranges: Vec<_> = ranges.iter().map(|it| it.parse().unwrap()).collect();
            assert_eq!(
                admits(&rule, protocol, port, &[group.parse().unwrap()], &ranges),
                expected,
                "{group} {ranges:?}"
            );
        }
    }
}
