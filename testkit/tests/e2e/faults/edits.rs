//! What an operator may rename, change or delete under running pods.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Secret};
use kube::Api;
use serde_json::{Value, json};
use testkit::ec2::account::{SUBNETS, ZONES};
use testkit::sandbox::{AgentSignal, Fault, Switch};

use super::{assert_undisturbed, cluster_with, node_lease_renewals, steady};
use crate::harness::pods::{instance, with};
use crate::harness::{Cluster, TestNamespace, node_agent};

fn edit_settings(cluster: &Cluster, replica: u8, patch: Value) {
    let settings = serde_json::from_slice(&std::fs::read(cluster.settings(replica)).unwrap()).unwrap();
    std::fs::write(cluster.settings(replica), with(settings, patch).to_string()).unwrap();
}

async fn node(space: &TestNamespace, name: &str) -> Value {
    json!(Api::<Node>::all(space.client.clone()).get_opt(name).await.unwrap())
}

#[tokio::test]
async fn a_pod_runs_on_when_its_cluster_node_and_port_change_and_its_ca_is_deleted() {
    let cluster = Cluster::start(&["--warm", "1"]).await;
    let space = cluster.space().await;
    let old = space.start("old", steady()).await;
    let secrets = Api::<Secret>::namespaced(space.client.clone(), "solopod");
    let ca = secrets.get("solopod-ca").await.unwrap().data;
    cluster.inject(Fault::SignalAgent { signal: AgentSignal::Stop, replica: 0 }).await.unwrap();
    secrets.delete("solopod-ca", &Default::default()).await.unwrap();
    let architecture = &node(&space, "solopod").await["status"]["nodeInfo"]["architecture"];
    let nodes = json!([{"name": "renamed", "subnets": SUBNETS, "architecture": architecture}]);
    edit_settings(&cluster, 0, json!({"cluster": "renamed", "nodes": nodes, "agent": {"port": 9441}}));

    cluster.restart_agent(None, Duration::ZERO).await.unwrap();

    let is_cordoned = async || (node(&space, "solopod").await["spec"]["unschedulable"] == true).then_some(());
    space.eventually("the old Node to be cordoned", is_cordoned).await;
    let new = space.start("new", steady()).await;
    assert_eq!(provider_core::node_group(new["spec"]["nodeName"].as_str().unwrap()), "renamed");
    assert_undisturbed(&space, &old).await;
    assert_eq!(secrets.get("solopod-ca").await.unwrap().data, ca);
    assert!(node_agent(&cluster, &["status"]).await.stdout.contains("yes, draining"));
    space.delete("old").await;
    space.terminated(&instance(&old)).await;
    space.eventually("the old Node to go", async || node(&space, "solopod").await.is_null().then_some(())).await;
    // The policy for the new name does not cover what was done under the old one.
    cluster.finish_whatever_iam_says().await;
}

#[tokio::test]
async fn a_second_release_serves_the_firsts_node_only_while_the_first_is_gone() {
    let cluster = Cluster::start(&["--replicas", "2"]).await;
    let space = cluster.space().await;
    let (pod, first) = (space.start("steady", steady()).await, cluster.leader().await.unwrap());
    let before = node(&space, "solopod").await;
    edit_settings(&cluster, 1 - first, json!({"release": "second"}));

    cluster.restart_agent(Some(1 - first), Duration::ZERO).await.unwrap();
    node_lease_renewals(&space, 2).await;
    assert_eq!(node(&space, "solopod").await["status"]["addresses"], before["status"]["addresses"]);
    assert_undisturbed(&space, &pod).await;

    cluster.inject(Fault::SignalAgent { signal: AgentSignal::Stop, replica: first }).await.unwrap();
    let moved =
        async || (node(&space, "solopod").await["status"]["addresses"] != before["status"]["addresses"]).then_some(());
    space.eventually("the second release to take over", moved).await;
    assert_undisturbed(&space, &pod).await;
    let later = space.start("later", steady()).await;

    cluster.inject(Fault::SignalAgent { signal: AgentSignal::Cont, replica: first }).await.unwrap();
    let is_back = async || {
        let has_let_go = std::fs::read_to_string(cluster.logs().join(format!("node-agent-{}.log", 1 - first))).unwrap();
        let is_served = node(&space, "solopod").await["status"]["addresses"] == before["status"]["addresses"];
        (is_served && has_let_go.matches("this node is not served").count() == 2).then_some(())
    };
    space.eventually("the first release to have its node again", is_back).await;
    assert_undisturbed(&space, &pod).await;
    assert_undisturbed(&space, &later).await;
    assert_eq!(cluster.launched().await.len(), 2);
    cluster.finish().await;
}

#[tokio::test]
async fn neither_a_taken_name_nor_an_outage_of_ec2_costs_another_node_its_pods_or_its_zone() {
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let zonal = json!({"name": "solopod", "subnets": [SUBNETS[1]], "architecture": architecture});
    let cluster = cluster_with(json!({"nodes": [zonal]}), &["--workers", "1"]).await;
    let space = cluster.space().await;
    let zone = async || node(&space, "solopod").await["metadata"]["labels"]["topology.kubernetes.io/zone"].clone();
    space.eventually("the zone", async || (zone().await == ZONES[1]).then_some(())).await;
    edit_settings(&cluster, 0, json!({"nodes": [{"name": "worker-0", "subnets": SUBNETS, "port": 10251}, zonal]}));

    cluster.inject(Fault::Ec2Outage { state: Switch::On }).await.unwrap();
    cluster.restart_agent(None, Duration::ZERO).await.unwrap();
    node_lease_renewals(&space, 1).await;
    assert_eq!(zone().await, ZONES[1]);
    cluster.inject(Fault::Ec2Outage { state: Switch::Off }).await.unwrap();

    space.start("steady", steady()).await;
    assert!(node_agent(&cluster, &["status"]).await.stdout.contains("belongs to a machine or another release"));
    assert_eq!(node(&space, "worker-0").await["metadata"]["labels"]["type"], Value::Null);
    let leases =
        space.kubectl(&["get", "--raw", "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"]).await;
    assert!(leases.contains(r#""holderIdentity":"worker-0""#), "{leases}");
    cluster.finish().await;
}
