//! Checks of subnets and security groups.

use std::collections::BTreeSet;

use aws_sdk_ec2::types::{IpPermission, SecurityGroup, Subnet};
use provider_core::cloud::iam::check_dry_run;
use provider_core::{CheckResult, SecurityGroupId, SubnetId};

use super::{Preflight, REPORT_IT, permission};
use crate::class::InstanceClassSpec;
use crate::ec2::action::DESCRIBE_GROUPS;
use crate::ec2::{MAX_FILTER_VALUES, action, filter};
use crate::settings::AgentSettings;

const FEW_ADDRESSES: i32 = 16;
const NOT_FOUND: &str = "it is not in this account and region";
const AGENT_GROUP: &str = "agent.securityGroup";

impl Preflight {
    pub(super) async fn network(&self, classes: &[&InstanceClassSpec]) -> Vec<CheckResult> {
        let (client, agent) = (&self.sdk.client, &self.settings.agent);
        let subnet_ids = distinct(self.settings.nodes.iter().flat_map(|node| &node.subnets));
        let group_ids = distinct(classes.iter().flat_map(|class| &class.security_groups).chain(&agent.security_group));
        macro_rules! describe {
            ($action:expr, $request:expr, $key:expr, $ids:expr) => {
                async {
                    let mut all = Vec::new();
                    for ids in $ids.chunks(MAX_FILTER_VALUES) {
                        let call = || $request.filters(filter($key, ids)).into_paginator().items().send().try_collect();
                        all.extend(self.ec2.gate.call_sdk($action, call).await?);
                    }
                    Ok(all)
                }
            };
        }
        let subnets = describe!(action::DESCRIBE_SUBNETS, client.describe_subnets(), "subnet-id", subnet_ids);
        let groups = describe!(DESCRIBE_GROUPS, client.describe_security_groups(), "group-id", group_ids);
        let (subnets, groups) = tokio::join!(subnets, groups);

        let mut all = vec![check_dry_run(permission(action::DESCRIBE_SUBNETS), &subnets, REPORT_IT)];
        all.extend((!group_ids.is_empty()).then(|| check_dry_run(permission(DESCRIBE_GROUPS), &groups, REPORT_IT)));
        if let Ok(subnets) = &subnets {
            all.extend(subnet_ids.iter().map(|id| check_subnet(id, subnets)));
        }
        if let Ok(groups) = &groups {
            let vpcs = subnets.iter().flatten().filter_map(Subnet::vpc_id).collect();
            all.extend(group_ids.iter().map(|id| check_group(id, groups, &vpcs)));
            all.extend(check_agent_port(agent, groups));
        }
        all
    }
}

fn distinct<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.collect::<BTreeSet<_>>().into_iter().collect()
}

fn check_subnet(id: &SubnetId, subnets: &[Subnet]) -> CheckResult {
    let Some(subnet) = subnets.iter().find(|subnet| subnet.subnet_id() == Some(id.as_str())) else {
        return CheckResult::failed(id, NOT_FOUND, "change nodes[].subnets, or the region");
    };
    let free = subnet.available_ip_address_count().unwrap_or(0);
    let detail = format!("{}, {free} free addresses", subnet.availability_zone().unwrap_or_default());
    let remedy = "each pod takes an address; free some, or add a subnet to nodes[].subnets";
    match free {
        ..=0 => CheckResult::failed(id, detail, remedy),
        1..FEW_ADDRESSES => CheckResult::warning(id, detail, remedy),
        _ => CheckResult::passed(id, detail),
    }
}

fn find<'a>(id: &SecurityGroupId, groups: &'a [SecurityGroup]) -> Option<&'a SecurityGroup> {
    groups.iter().find(|group| group.group_id() == Some(id.as_str()))
}

fn check_group(id: &SecurityGroupId, groups: &[SecurityGroup], vpcs: &BTreeSet<&str>) -> CheckResult {
    let remedy = format!("name a group of the subnets' VPC in {AGENT_GROUP} and in the classes' securityGroups");
    let Some(group) = find(id, groups) else { return CheckResult::failed(id, NOT_FOUND, remedy) };
    match group.vpc_id().unwrap_or_default() {
        vpc if vpcs.is_empty() || vpcs.contains(vpc) => CheckResult::passed(id, group.group_name().unwrap_or_default()),
        vpc => CheckResult::failed(id, format!("it is in {vpc}, where no node has a subnet"), remedy),
    }
}

fn check_agent_port(agent: &AgentSettings, groups: &[SecurityGroup]) -> Option<CheckResult> {
    let (subject, port) = ("agent's port", i32::from(agent.port));
    let remedy = format!("give {AGENT_GROUP} a group that admits TCP port {port} from where node-agent runs");
    let Some(id) = &agent.security_group else {
        return Some(CheckResult::warning(subject, "it is open only if each pod's own groups open it", remedy));
    };
    let opens = |rule: &IpPermission| match (rule.ip_protocol(), rule.from_port(), rule.to_port()) {
        (Some("tcp" | "6"), Some(from), Some(to)) => (from..=to).contains(&port),
        (protocol, ..) => protocol == Some("-1"),
    };
    Some(match find(id, groups)?.ip_permissions().iter().any(opens) {
        true => CheckResult::passed(subject, format!("{id} has a rule for port {port}")),
        false => CheckResult::warning(subject, format!("{id} has no rule for port {port}"), remedy),
    })
}

#[cfg(test)]
mod tests {
    use provider_core::CheckStatus::{Failed, Passed, Warning};

    use super::*;

    #[test]
    fn a_subnet_needs_free_addresses() {
        let verdict = |free| {
            let subnet = Subnet::builder().subnet_id("subnet-1").available_ip_address_count(free).build();
            check_subnet(&"subnet-1".parse().unwrap(), &[subnet]).verdict
        };
        assert_eq!([0, 15, 16].map(verdict), [Failed, Warning, Passed]);
    }

    #[test]
    fn a_group_must_be_in_the_vpc_and_open_the_port() {
        let id: SecurityGroupId = "sg-1".parse().unwrap();
        let group = |protocol, to| {
            let rule = IpPermission::builder().ip_protocol(protocol).from_port(1).to_port(to).build();
            [SecurityGroup::builder().group_id("sg-1").vpc_id("vpc-1").ip_permissions(rule).build()]
        };
        assert_eq!(
            ["vpc-1", "vpc-2"].map(|vpc| check_group(&id, &group("tcp", 1), &[vpc].into()).verdict),
            [Passed, Failed]
        );
        let agent = AgentSettings { port: 500, security_group: Some(id), ..AgentSettings::default() };
        let verdict = |(protocol, to)| check_agent_port(&agent, &group(protocol, to)).unwrap().verdict;
        assert_eq!(
            [("tcp", 500), ("tcp", 499), ("udp", 500), ("-1", 1)].map(verdict),
            [Passed, Warning, Warning, Passed]
        );
    }
}
