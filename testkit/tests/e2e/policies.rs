//! Security group policies and interface-backed names, on virtual nodes.

use serde_json::{Value, json};
use testkit::ec2::account::{GROUP_AGENT, GROUP_DATABASE, GROUP_WEB, SUBNETS};

use crate::harness::pods::{self, IDLE, with};
use crate::harness::{Cluster, TestNamespace};

fn policy(annotations: Value, groups: Value) -> Value {
    json!({
        "apiVersion": "vpcresources.k8s.aws/v1beta1",
        "kind": "SecurityGroupPolicy",
        "metadata": {"name": "all", "annotations": annotations},
        "spec": {"podSelector": {}, "securityGroups": groups},
    })
}

async fn groups_of(space: &TestNamespace, instance: &str) -> Vec<String> {
    let mut interfaces = space.sandbox.snapshot().await.unwrap().interfaces.into_values();
    let own = interfaces.find(|it| it.attachment.as_ref().is_some_and(|attachment| attachment.instance_id == instance));
    let mut groups = own.unwrap().groups;
    groups.sort();
    groups
}

async fn gets(space: &TestNamespace, instance: &str, groups: &[impl AsRef<str>]) {
    let groups: Vec<_> = groups.iter().map(AsRef::as_ref).collect();
    let has_them = async || (groups_of(space, instance).await == groups).then_some(());
    space.eventually(&format!("the groups {groups:?}"), has_them).await;
}

#[tokio::test]
async fn edits_of_policies_reach_a_running_pod() {
    let space = TestNamespace::new().await;
    let instance = pods::instance(&space.start("p", pods::spec(IDLE)).await);
    let own = groups_of(&space, &instance).await;
    space.apply(policy(json!({}), json!({"groupIds": [GROUP_WEB]}))).await;
    gets(&space, &instance, &[GROUP_AGENT, GROUP_WEB]).await;
    space.apply(policy(json!({"solopod.io/security-group-names": "database"}), json!({}))).await;
    gets(&space, &instance, &[GROUP_AGENT, GROUP_DATABASE]).await;
    space.kubectl(&["delete", "sgp", "all"]).await;
    gets(&space, &instance, &own).await;
    let pod = space.ready("p").await;
    assert_eq!((pods::instance(&pod), &pods::first(&pod)["restartCount"]), (instance, &json!(0)));
}

#[tokio::test]
async fn a_pod_waits_for_a_broken_policy_and_starts_with_its_groups() {
    let space = TestNamespace::new().await;
    space.apply(policy(json!({"solopod.io/security-group-names": "wbe"}), json!({}))).await;
    space.warning("all", r#"no security group of the VPC is named "wbe""#).await;
    // As another controller's webhook would leave it.
    let asking =
        with(pods::container("main", IDLE), json!({"resources": {"limits": {"vpc.amazonaws.com/pod-eni": "1"}}}));
    space.apply(pods::pod("p", with(pods::spec(IDLE), json!({"containers": [asking]})))).await;
    space.warning("p", "SecurityGroupPolicy all selects the pod and cannot be applied").await;
    assert_eq!(space.list("v1", "Pod").await[0]["status"]["phase"], "Pending");
    space.apply(policy(json!({"solopod.io/security-group-names": "web"}), json!({}))).await;
    let instance = pods::instance(&space.ready("p").await);
    assert_eq!(groups_of(&space, &instance).await, [GROUP_AGENT, GROUP_WEB]);
}

#[tokio::test]
async fn a_node_is_named_after_its_interface_across_restarts() {
    let settings = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&settings, json!({"nodeIdentity": {"solopod": {"subnet": SUBNETS[2]}}}).to_string()).unwrap();
    let cluster = Cluster::start(&["--config", settings.path().to_str().unwrap()]).await;
    let space = cluster.space().await;
    let first = space.start("first", pods::spec(IDLE)).await;
    cluster.restart_agent(None, std::time::Duration::ZERO).await.unwrap();
    let second = space.start("second", pods::spec(IDLE)).await;
    let interfaces = cluster.snapshot().await.unwrap().interfaces.into_values();
    let own = interfaces.filter(|it| it.tags.contains_key("solopod.io/node-identity"));
    let names: Vec<_> =
        own.map(|it| format!("fargate-ip-{}.ec2.internal", it.private_ip.to_string().replace('.', "-"))).collect();
    for pod in [first, second] {
        assert_eq!(names, [provider_core::node_group(pod["spec"]["nodeName"].as_str().unwrap())]);
    }
    drop(space);
    cluster.finish().await;
}
