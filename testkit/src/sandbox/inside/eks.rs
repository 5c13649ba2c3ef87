//! What `--eks` adds: an EKS cluster as terraform-aws-modules makes one, whose node is the real kubelet's.

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;

use crate::ec2::{EksCluster, InstanceSeed, SecurityGroup, SecurityGroupRule, Simulator, account};
use crate::sandbox::layout::KUBELET_NODE;

const NAME: &str = "sandbox";
pub const CLUSTER_GROUP: &str = "sg-0e000000000000001";
pub const NODE_GROUP: &str = "sg-0e000000000000002";

/// The nodes admit each other and the control plane. Of instances they admit only the DNS of the sandbox's own.
pub fn add_groups(ec2: &Simulator) {
    let port = SecurityGroupRule::port;
    let cluster = SecurityGroup::new(CLUSTER_GROUP, "cluster").admit(SecurityGroupRule::all(NODE_GROUP));
    let mut nodes = SecurityGroup::new(NODE_GROUP, "nodes").admit(SecurityGroupRule::all(NODE_GROUP));
    nodes.ingress.extend([443, 9443, 10250, 10251].map(|number| port("tcp", number, CLUSTER_GROUP)));
    nodes.ingress.extend(["tcp", "udp"].map(|protocol| port(protocol, 53, account::GROUP_AGENT)));
    let agent = ec2.snapshot().groups.remove(account::GROUP_AGENT);
    let agent = agent.map(|group| group.admit(port("tcp", vm_agent_proto::DEFAULT_PORT, NODE_GROUP)));
    [cluster, nodes].into_iter().chain(agent).for_each(|group| ec2.add_group(group));
    let cluster = EksCluster { name: NAME.into(), security_group: CLUSTER_GROUP.into() };
    ec2.configure(|settings| settings.eks_cluster = Some(cluster));
}

pub async fn join_node(ec2: &Simulator, client: &Client) -> Result<()> {
    let instance = ec2.add_instance(InstanceSeed::new("m5.large").group(NODE_GROUP).tag("eks:cluster-name", NAME))?;
    let patch = json!({
        "metadata": {"labels": {"topology.kubernetes.io/region": account::REGION}},
        "spec": {"providerID": format!("aws:///{}/{}", instance.zone, instance.id)},
    });
    Api::<Node>::all(client.clone()).patch(KUBELET_NODE, &PatchParams::default(), &Patch::Merge(patch)).await?;
    Ok(())
}
