//! What the cluster and the account tell of themselves. Every call only reads.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use aws_sdk_ec2::types::SecurityGroup;
use compute::ec2::Instance;
use compute::fleet::FleetSettings;
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, ResourceExt};
use provider_core::cloud::CloudError;
use provider_core::{Architecture, SecurityGroupId, SubnetId};

use super::InitArgs;
use crate::commands::target;
use crate::connect;

const REGION_LABEL: &str = "topology.kubernetes.io/region";

pub struct Found {
    pub account: String,
    pub region: String,
    pub cluster: String,
    pub vpc: String,
    pub subnets: BTreeSet<SubnetId>,
    /// That of most nodes.
    pub architecture: Architecture,
    pub dns: IpAddr,
    /// Every node has one of them.
    pub node_groups: Vec<SecurityGroup>,
    /// That of the control plane.
    pub cluster_group: Option<SecurityGroupId>,
    pub has_pod_identity: bool,
}

pub async fn find(args: &InitArgs) -> Result<Found> {
    let client = target::client(&args.cluster).await?;
    let api_server = target::service_address(&client, "default", "kubernetes").await?;
    ensure!(api_server.is_none_or(|address| address.is_ipv4()), connect::NO_IPV6);
    let nodes = target::ec2_nodes(&client).await?;
    let of_nodes = nodes.iter().find_map(|(_, node)| node.labels().get(REGION_LABEL));
    let aws = connect::aws(args.region.as_ref().or(of_nodes).map(String::as_str)).await;
    let aws = aws.context("cannot tell the region; give --region")?;
    let caller = aws_sdk_sts::Client::new(&aws).get_caller_identity().send().await;
    let caller = caller.context("cannot tell the account; make `aws sts get-caller-identity` work")?;

    let ids: Vec<_> = nodes.iter().map(|(id, _)| id.instance.clone()).collect();
    let instances = target::instances(&aws, FleetSettings::new("", Vec::new())).describe(&ids).await?;
    let lacking = |what: &str, flag: &str| match (ids.len(), instances.len()) {
        (0, _) => format!("no node is an EC2 instance, so nothing tells {what}; give {flag}"),
        (_, 0) => {
            format!("the nodes are not in this account and region, so nothing tells {what}; give --region or {flag}")
        }
        _ => format!("the nodes do not tell {what}; give {flag}"),
    };
    let cluster = args.cluster_name.clone().or_else(|| instances.iter().find_map(cluster_in_tags));
    let cluster = cluster.with_context(|| lacking("the cluster's name", "--cluster"))?;
    let mut subnets = BTreeSet::from_iter(args.subnets.iter().cloned());
    subnets.extend(instances.iter().filter(|_| args.subnets.is_empty()).filter_map(|it| it.subnet.clone()));
    ensure!(!subnets.is_empty(), lacking("the subnets", "--subnet"));
    let group_ids = if args.node_groups.is_empty() { covering_groups(&instances) } else { args.node_groups.clone() };
    ensure!(!group_ids.is_empty(), lacking("their security groups", "--node-security-group"));
    let dns = match args.cluster_dns {
        Some(given) => Some(given.into()),
        None => target::service_address(&client, "kube-system", "kube-dns").await?,
    };

    let described = aws_sdk_eks::Client::new(&aws).describe_cluster().name(&cluster).send().await;
    let described = described.map_err(|error| CloudError::from_sdk("DescribeCluster", &error));
    let described =
        described.with_context(|| format!("found no EKS cluster {cluster}; give --cluster, or install by hand"))?;
    let network = described.cluster().and_then(|it| it.resources_vpc_config()).context("EKS names no VPC")?;
    let vpc = network.vpc_id().unwrap_or_default().to_owned();
    let ec2 = aws_sdk_ec2::Client::new(&aws);
    let call = ec2.describe_subnets().set_subnet_ids(Some(subnets.iter().map(ToString::to_string).collect()));
    let listed = call.send().await.map_err(|error| CloudError::from_sdk("DescribeSubnets", &error))?;
    ensure!(listed.subnets().iter().all(|it| it.vpc_id() == Some(&vpc)), "not all subnets are in {vpc}; give --subnet");
    let call = ec2.describe_security_groups().set_group_ids(Some(group_ids.iter().map(ToString::to_string).collect()));
    let groups = call.send().await.map_err(|error| CloudError::from_sdk("DescribeSecurityGroups", &error))?;

    let agents = Api::<DaemonSet>::namespaced(client, "kube-system").get_opt("eks-pod-identity-agent").await;
    let is_auto_mode = described.cluster().and_then(|it| it.compute_config()?.enabled()) == Some(true);
    let on_arm =
        nodes.iter().filter(|(_, node)| node.labels().get("kubernetes.io/arch").is_some_and(|it| it == "arm64"));
    Ok(Found {
        account: caller.account.unwrap_or_default(),
        region: aws.region().map(ToString::to_string).unwrap_or_default(),
        architecture: if on_arm.count() * 2 > nodes.len() { Architecture::Arm64 } else { Architecture::Amd64 },
        dns: dns
            .context("there is no Service kube-system/kube-dns; install the CoreDNS add-on, or give --cluster-dns")?,
        node_groups: groups.security_groups.unwrap_or_default(),
        cluster_group: network.cluster_security_group_id().and_then(|id| id.parse().ok()),
        has_pod_identity: agents.context("cannot read DaemonSets")?.is_some() || is_auto_mode,
        cluster,
        vpc,
        subnets,
    })
}

fn cluster_in_tags(node: &Instance) -> Option<String> {
    let named = ["aws:eks:cluster-name", "eks:cluster-name"].iter().find_map(|key| node.tags.get(*key));
    named.cloned().or_else(|| Some(node.tags.keys().find_map(|key| key.strip_prefix("kubernetes.io/cluster/"))?.into()))
}

/// Few groups, since each gets rules and may be on more than nodes.
fn covering_groups(nodes: &[Instance]) -> Vec<SecurityGroupId> {
    let (mut left, mut chosen) = (Vec::from_iter(nodes), Vec::new());
    while let Some(best) = (left.iter().flat_map(|node| &node.groups))
        .max_by_key(|group| left.iter().filter(|node| node.groups.contains(group)).count())
        .cloned()
    {
        left.retain(|node| !node.groups.contains(&best));
        chosen.push(best);
    }
    chosen
}

#[cfg(test)]
mod tests {
    use compute::ec2::InstanceState;

    use super::*;

    #[test]
    fn a_group_that_all_nodes_share_stands_for_the_others() {
        let node = |groups: &str| {
            let mut node = Instance::new("i-1".parse().unwrap(), InstanceState::Running);
            node.groups = groups.split_whitespace().map(|id| id.parse().unwrap()).collect();
            node
        };
        let chosen = covering_groups(&["sg-1 sg-2", "sg-1 sg-3", "sg-4", ""].map(node));
        assert_eq!(Vec::from_iter(chosen.iter().map(SecurityGroupId::as_str)), ["sg-1", "sg-4"]);
    }
}
