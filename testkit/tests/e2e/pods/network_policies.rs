//! NetworkPolicy from the API server to the packets. What a policy allows is tested in `provider-core`.

use std::time::Duration;

use serde_json::{Value, json};
use testkit::sandbox::Fault;

use super::support::*;
use crate::harness::pods::{instance, pod, spec, with};
use crate::harness::{Cluster, TestNamespace};

fn named(name: &str) -> Value {
    json!({"matchLabels": {"name": name}})
}

fn policy(name: &str, fields: Value) -> Value {
    let spec = with(json!({"podSelector": named(name)}), fields);
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": name}, "spec": spec})
}

fn label(name: &str) -> Value {
    json!({"metadata": {"labels": {"name": name}}})
}

async fn server(space: &TestNamespace, name: &str, fields: Value) -> Value {
    let ports =
        json!({"ports": [{"name": "web", "containerPort": 8080}], "readinessProbe": {"httpGet": {"port": 8080}}});
    space.apply(with(pod(name, spec_of([shell("main", &web_server(8080), ports)], fields)), label(name))).await;
    space.ready(name).await
}

fn fetch(pod: &Value) -> String {
    format!("timeout 1 wget -qO- http://{}:8080", text(&pod["status"]["podIP"]))
}

#[tokio::test]
async fn ingress_follows_labels_and_holds_through_restarts_of_both_agents() {
    let cluster = Cluster::start(&["--kubelet"]).await;
    let space = cluster.space().await;
    let rule = json!({"from": [{"podSelector": named("friend")}], "ports": [{"port": "web"}]});
    space.apply(policy("guarded", json!({"ingress": [rule]}))).await;
    let ordinary = json!({"nodeSelector": null, "tolerations": null});
    let (guarded, ..) = tokio::join!(
        server(&space, "guarded", json!({})),
        server(&space, "friend", ordinary),
        server(&space, "other", json!({}))
    );
    let fetch = fetch(&guarded);
    space.comes_true("friend", "main", &fetch).await;
    space.exec("other", &format!("(until {fetch}; do :; done; touch /tmp/reached) >/dev/null 2>&1 &")).await;

    space.sandbox.inject(Fault::KillVmAgent { instance: instance(&guarded) }).await.unwrap();
    cluster.restart_agent(None, Duration::ZERO).await.unwrap();
    let answers = async |pod| (space.try_kubectl(&["exec", pod, "--", "true"], b"").await.code == 0).then_some(());
    space.eventually("the agents", async || answers("guarded").await.and(answers("other").await)).await;
    space.comes_true("friend", "main", &fetch).await;
    space.exec("other", &format!("! {fetch} && ! test -e /tmp/reached")).await;

    space.patch_pod("other", label("friend")).await;
    space.comes_true("other", "main", "test -e /tmp/reached").await;
    space.patch_pod("friend", label("former")).await;
    space.comes_true("friend", "main", &format!("! {fetch}")).await;
    cluster.finish().await;
}

#[tokio::test]
async fn egress_is_closed_from_the_first_packet_until_the_policy_goes() {
    let space = TestNamespace::new().await;
    let fetch = fetch(&server(&space, "web", json!({})).await);
    space.apply(policy("job", json!({"policyTypes": ["Egress"]}))).await;
    let script = format!("{fetch} || echo closed; until {fetch}; do :; done");
    space.apply(with(pod("job", spec(&format!("exec 2>/dev/null; {script}"))), label("job"))).await;
    space.ready("job").await;
    let mut log = space.follow("job", "main");
    assert_eq!(log.line().await, "closed");

    space.kubectl(&["delete", "networkpolicy", "job"]).await;

    assert_eq!(log.line().await, "web");
}

#[tokio::test]
async fn a_plain_process_waits_while_a_policy_selects_it() {
    let space = TestNamespace::new().await;
    let class = space.own_class(json!({"runtime": "Process"})).await;
    space.apply(policy("bare", json!({}))).await;
    space.apply(with(with(pod("bare", spec("true")), class), label("bare"))).await;
    assert_holds(&space.held_up("bare", "main", "NetworkPolicyUnsupported").await, "no network namespace");

    space.kubectl(&["delete", "networkpolicy", "bare"]).await;

    space.ended("bare", "Succeeded").await;
}
