//! Finds security groups on EC2, for policies that choose them by name or tag.

use async_trait::async_trait;
use aws_sdk_ec2::operation::describe_instances::DescribeInstancesOutput;
use aws_sdk_ec2::types as sdk;
use provider_core::cloud::{CloudError, Gate};
use provider_core::policy::{GroupLookup, SecurityGroup};
use provider_core::{BoxError, SubnetId};
use tokio::sync::OnceCell;

use crate::client::{GatedClient, PAGE_SIZE, filter, list};
use crate::ec2::action::{DESCRIBE_INSTANCES, DESCRIBE_SUBNETS};

const DESCRIBE_GROUPS: &str = "DescribeSecurityGroups";

/// How to tell the VPC whose groups count. Groups of other VPCs may have the same names and tags.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Vpc {
    /// The one with this id.
    Id(String),
    /// The one that holds all of these subnets.
    OfSubnets(Vec<SubnetId>),
    /// The one that holds the running instances tagged `kubernetes.io/cluster/` and this cluster name.
    OfCluster(String),
}

/// A [`GroupLookup`] on EC2.
#[derive(Debug)]
pub struct Ec2GroupLookup {
    ec2: GatedClient,
    vpc: Vpc,
    vpc_id: OnceCell<String>,
}

impl Ec2GroupLookup {
    /// The EC2 actions that it may call.
    pub const ACTIONS: &[&str] = &[DESCRIBE_GROUPS, DESCRIBE_SUBNETS, DESCRIBE_INSTANCES];

    /// Makes no call until a policy needs one.
    pub fn new(client: &aws_sdk_ec2::Client, gate: Gate, vpc: Vpc) -> Self {
        Self { ec2: GatedClient::new(client, gate), vpc, vpc_id: OnceCell::new() }
    }

    async fn find_vpc(&self) -> Result<String, BoxError> {
        let (what, mut ids): (_, Vec<_>) = match &self.vpc {
            Vpc::Id(id) => return Ok(id.clone()),
            Vpc::OfSubnets(subnets) => {
                let call = self.ec2.sdk.describe_subnets().filters(filter("subnet-id", subnets));
                let ids = list!(self.ec2, DESCRIBE_SUBNETS, call, subnets, |subnet| subnet.vpc_id.clone());
                ("the virtual nodes' subnets".to_owned(), ids?)
            }
            Vpc::OfCluster(cluster) => {
                let tag = format!("kubernetes.io/cluster/{cluster}");
                (format!("the instances tagged {tag}"), self.vpcs_of_some_instances(&tag).await?)
            }
        };
        ids.sort();
        ids.dedup();
        let ambiguous = format!("{what} are in {} VPCs, so the VPC must be named in the settings", ids.len());
        <[String; 1]>::try_from(ids).map(|[id]| id).map_err(|_| ambiguous.into())
    }

    /// Stops at the first page that is not empty.
    async fn vpcs_of_some_instances(&self, tag: &str) -> Result<Vec<String>, CloudError> {
        let filters = vec![filter("tag-key", [tag]), filter("instance-state-name", ["running"])];
        let call = self.ec2.sdk.describe_instances().set_filters(Some(filters)).max_results(PAGE_SIZE);
        let read = |page: DescribeInstancesOutput| {
            let instances = page.reservations().iter().flat_map(sdk::Reservation::instances);
            let ids: Vec<_> = instances.filter_map(|instance| instance.vpc_id.clone()).collect();
            let next = page.next_token.filter(|_| ids.is_empty());
            (ids, next)
        };
        self.ec2.list(DESCRIBE_INSTANCES, |token| call.clone().set_next_token(token).send(), read).await
    }
}

#[async_trait]
impl GroupLookup for Ec2GroupLookup {
    async fn list_groups(&self) -> Result<Vec<SecurityGroup>, BoxError> {
        let vpc = self.vpc_id.get_or_try_init(|| self.find_vpc()).await?;
        let call = self.ec2.sdk.describe_security_groups().filters(filter("vpc-id", [vpc])).max_results(PAGE_SIZE);
        Ok(list!(self.ec2, DESCRIBE_GROUPS, call, security_groups, group)?)
    }
}

fn group(group: &sdk::SecurityGroup) -> Option<SecurityGroup> {
    let tags = group.tags().iter().filter_map(|tag| Some((tag.key.clone()?, tag.value.clone().unwrap_or_default())));
    Some(SecurityGroup::new(group.group_id()?.parse().ok()?, group.group_name()?, tags.collect()))
}
