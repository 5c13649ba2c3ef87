//! Security groups for pods on ordinary nodes, from the policy to the deleted interface.

use std::time::Duration;

use eni::{POD_ENI_ANNOTATION, POD_ENI_RESOURCE};
use serde_json::{Value, json};
use testkit::ec2::account;
use testkit::sandbox::{AgentSignal, Fault};

use crate::harness::{Cluster, TestNamespace, pods};

#[tokio::test]
async fn a_policy_gives_a_pod_a_branch_that_goes_after_the_pod() {
    let cluster = Cluster::start(&["--workers", "2"]).await;
    let space = cluster.space().await;
    let policy = |group: &str| {
        json!({
            "apiVersion": "vpcresources.k8s.aws/v1beta1",
            "kind": "SecurityGroupPolicy",
            "metadata": {"name": "web"},
            "spec": {"podSelector": {"matchLabels": {"app": "web"}}, "securityGroups": {"groupIds": [group]}},
        })
    };
    space.apply(policy(account::GROUP_WEB)).await;
    let pod = pods::pod("web", json!({"containers": [pods::container("main", pods::IDLE)]}));
    let pod = pods::with(pod, json!({"metadata": {"labels": {"app": "web"}}}));
    let is_admitted = async || {
        let dry_run = kube::api::PostParams { dry_run: true, field_manager: None };
        let seen =
            space.api("v1", "Pod").create(&dry_run, &serde_json::from_value(pod.clone()).unwrap()).await.unwrap();
        (seen.data["spec"]["containers"][0]["resources"]["requests"][POD_ENI_RESOURCE] == "1").then_some(())
    };
    space.eventually("the webhook to know the policy", is_admitted).await;
    space.apply(pod).await;

    let annotation = |pod: &Value| pod["metadata"]["annotations"][POD_ENI_ANNOTATION].as_str().map(str::to_owned);
    let pod = space.pod_where("web", "get its annotation", |pod| annotation(pod).is_some()).await;
    let account = cluster.snapshot().await.unwrap();
    let association = account.associations.values().next().unwrap();
    let (branch, trunk) = (&account.interfaces[&association.branch_id], &account.interfaces[&association.trunk_id]);
    let subnet = &account.subnets[&branch.subnet_id];
    let expected = format!(
        r#"[{{"eniId":"{}","ifAddress":"{}","privateIp":"{}","ipv6Addr":"{}","vlanId":1,"subnetCidr":"{}","subnetV6Cidr":"{}","associationID":"{}"}}]"#,
        branch.id,
        branch.mac,
        branch.private_ip,
        branch.ipv6[0],
        subnet.cidr,
        subnet.ipv6_cidr.unwrap(),
        association.id,
    );
    assert_eq!(annotation(&pod), Some(expected));
    assert_eq!(branch.groups, [account::GROUP_WEB]);
    let worker = &account.instances[&trunk.attachment.as_ref().unwrap().instance_id];
    assert_eq!(pod["spec"]["nodeName"], worker.tags["Name"]);

    cluster.restart_agent(None, Duration::ZERO).await.unwrap();
    space.apply(policy(account::GROUP_DATABASE)).await;
    let current = async || cluster.snapshot().await.unwrap().interfaces.remove(&branch.id);
    space
        .eventually("the new group", async || current().await.filter(|it| it.groups == [account::GROUP_DATABASE]))
        .await;

    let before_the_delete = tokio::time::Instant::now();
    space.delete("web").await;
    space.eventually("the branch to go", async || current().await.is_none().then_some(())).await;
    assert!(before_the_delete.elapsed() >= Duration::from_secs(30), "the branch did not cool down");
    assert_eq!(cluster.call_counts().await.unwrap()["CreateNetworkInterface"], 2 + 1);
    cluster.finish().await;
}

#[tokio::test]
async fn while_the_webhook_is_down_only_namespaces_with_a_policy_refuse_ordinary_pods() {
    let cluster = Cluster::start(&["--workers", "1"]).await;
    let (guarded, free) = (cluster.space().await, cluster.space().await);
    let selects =
        json!({"podSelector": {"matchLabels": {"app": "web"}}, "securityGroups": {"groupIds": [account::GROUP_WEB]}});
    let policy = json!({"apiVersion": "vpcresources.k8s.aws/v1beta1", "kind": "SecurityGroupPolicy", "metadata": {"name": "web"}, "spec": selects});
    guarded.apply(policy).await;
    let ordinary = json!({"containers": [pods::container("main", pods::IDLE)]});
    let admit = async |space: &TestNamespace, spec: &Value| {
        let dry_run = kube::api::PostParams { dry_run: true, field_manager: None };
        let pod = serde_json::from_value(pods::pod("p", spec.clone())).unwrap();
        space.api("v1", "Pod").create(&dry_run, &pod).await.map(drop).map_err(|error| error.to_string())
    };
    admit(&guarded, &ordinary).await.unwrap();

    cluster.inject(Fault::SignalAgent { signal: AgentSignal::Stop, replica: 0 }).await.unwrap();

    let refusal = guarded.eventually("a refusal", async || admit(&guarded, &ordinary).await.err()).await;
    assert!(refusal.contains("this namespace has a SecurityGroupPolicy"), "{refusal}");
    let (on_host, on_instance) = (pods::with(ordinary.clone(), json!({"hostNetwork": true})), pods::spec(pods::IDLE));
    tokio::try_join!(admit(&free, &ordinary), admit(&guarded, &on_host), admit(&guarded, &on_instance)).unwrap();
    cluster.restart_agent(None, Duration::ZERO).await.unwrap();
    cluster.finish().await;
}
