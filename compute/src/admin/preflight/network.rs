//! Checks of subnets and security groups.

use std::collections::{BTreeMap, BTreeSet};

use aws_sdk_ec2::types::{RouteTable, SecurityGroup, Subnet};
use provider_core::cloud::CloudError;
use provider_core::cloud::iam::check_dry_run;
use provider_core::{CheckResult, SecurityGroupId, SubnetId};

use super::rules::Rules;
use super::{Preflight, REPORT_IT, permission};
use crate::admin::iam::DESCRIBE_ROUTE_TABLES;
use crate::class::Classes;
use crate::ec2::action::DESCRIBE_GROUPS;
use crate::ec2::{MAX_FILTER_VALUES, action, filter};

const FEW_ADDRESSES: i32 = 16;
const NOT_FOUND: &str = "it is not in this account and region";
const AGENT_GROUP: &str = "agent.securityGroup";

impl Preflight {
    pub(super) async fn network(&self, classes: &Classes) -> Vec<CheckResult> {
        let (client, settings) = (&self.sdk.client, &self.settings);
        let named = async {
            let mut by_class = BTreeMap::new();
            for (name, class) in classes.iter().filter_map(|(name, class)| Some((name, class.as_ref().ok()?))) {
                by_class.insert(name, self.ec2.launch_groups(settings, &class.spec.security_groups).await?);
            }
            Ok::<_, CloudError>((by_class, self.ec2.with_agent_group(settings, &[]).await?))
        };
        let (by_class, of_agent) = match named.await {
            Ok(named) => named,
            Err(error) => {
                return vec![CheckResult::failed("security groups", error, "deploy the stack, or change the name")];
            }
        };
        let nodes = self.ec2.instances_by_id(&self.nodes).await.unwrap_or_default();
        let subnet_ids = distinct(settings.nodes.iter().flat_map(|node| &node.subnets));
        let own_ids = distinct(by_class.values().flatten().chain(&of_agent));
        let group_ids = distinct(own_ids.iter().copied().chain(nodes.values().flat_map(|node| &node.groups)));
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
            all.extend(own_ids.iter().map(|id| check_group(id, groups, &vpcs)));
            let ranges = subnets.iter().flatten().filter_map(|subnet| subnet.cidr_block()?.parse().ok()).collect();
            let rules = Rules { groups, nodes: nodes.values().collect(), subnets: ranges };
            all.extend(rules.check_agent(&of_agent, settings.agent.port));
            all.extend(by_class.iter().flat_map(|(class, own)| rules.check_class(class, own)));
        }
        all.extend(self.routes(&subnets.unwrap_or_default()).await);
        all
    }

    async fn routes(&self, subnets: &[Subnet]) -> Vec<CheckResult> {
        let vpcs = distinct(subnets.iter().filter_map(Subnet::vpc_id));
        if vpcs.is_empty() {
            return Vec::new();
        }
        let call = self.sdk.client.describe_route_tables().filters(filter("vpc-id", &vpcs));
        match self
            .ec2
            .gate
            .call_sdk(DESCRIBE_ROUTE_TABLES, || call.clone().into_paginator().items().send().try_collect())
            .await
        {
            Ok(tables) => subnets.iter().filter_map(|subnet| check_route(subnet, &tables)).collect(),
            Err(error) => vec![CheckResult::skipped("routes", error)],
        }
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

/// `None` if its instances have a way out.
fn check_route(subnet: &Subnet, tables: &[RouteTable]) -> Option<CheckResult> {
    let in_vpc = || tables.iter().filter(|table| table.vpc_id() == subnet.vpc_id());
    let own = in_vpc().find(|table| table.associations().iter().any(|it| it.subnet_id() == subnet.subnet_id()));
    let table = own.or_else(|| in_vpc().find(|table| table.associations().iter().any(|it| it.main() == Some(true))))?;
    let is_public = subnet.map_public_ip_on_launch() == Some(true);
    let why = match table.routes().iter().find(|route| route.destination_cidr_block() == Some("0.0.0.0/0")) {
        None => "it has no default route",
        Some(route) if !is_public && route.gateway_id().is_some_and(|id| id.starts_with("igw-")) => {
            "it leads to an internet gateway, and gives no public addresses"
        }
        Some(_) => return None,
    };
    let remedy = "nothing, if pods pull only through VPC endpoints or a proxy; else route it to a NAT gateway";
    Some(CheckResult::warning(format!("route of {}", subnet.subnet_id()?), why, remedy))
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
    fn a_group_must_be_in_the_vpc() {
        let groups = [SecurityGroup::builder().group_id("sg-1").vpc_id("vpc-1").build()];
        let verdict = |vpc| check_group(&"sg-1".parse().unwrap(), &groups, &[vpc].into()).verdict;
        assert_eq!(["vpc-1", "vpc-2"].map(verdict), [Passed, Failed]);
    }

    #[test]
    fn an_internet_gateway_is_no_way_out_without_a_public_address() {
        use aws_sdk_ec2::types::{Route, RouteTableAssociation};

        let is_warned = |(range, gateway): (&str, &str)| {
            let table = RouteTable::builder().associations(RouteTableAssociation::builder().main(true).build());
            let table = table.routes(Route::builder().destination_cidr_block(range).gateway_id(gateway).build());
            check_route(&Subnet::builder().subnet_id("subnet-1").build(), &[table.build()]).is_some()
        };
        assert_eq!(
            [("0.0.0.0/0", "vgw-1"), ("0.0.0.0/0", "igw-1"), ("10.0.0.0/8", "local")].map(is_warned),
            [false, true, true]
        );
    }
}
