//! Two replicas under one Lease.

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use serde_json::{Value, json};
use testkit::sandbox::{AgentSignal, Fault};

use super::{assert_undisturbed, steady};
use crate::harness::pods::{condition, spec};
use crate::harness::{Cluster, TIMEOUT, TestNamespace};

async fn node(space: &TestNamespace) -> Value {
    json!(Api::<Node>::all(space.client.clone()).get("solopod").await.unwrap())
}

/// Waits until the node has another address than in `before`, and checks that it has been Ready all along.
async fn taken_over(space: &TestNamespace, before: &Value) -> Value {
    let moved =
        async || Some(node(space).await).filter(|now| now["status"]["addresses"] != before["status"]["addresses"]);
    let after = space.eventually("another replica to serve the node", moved).await;
    for key in ["status", "lastTransitionTime"] {
        assert_eq!(condition(&after, "Ready")[key], condition(before, "Ready")[key]);
    }
    after
}

#[tokio::test]
async fn a_standby_takes_over_from_a_stopped_and_from_a_killed_leader() {
    let cluster = Cluster::start(&["--replicas", "2"]).await;
    let space = cluster.space().await;
    let (pod, _) = tokio::join!(space.start("steady", steady()), space.output("done", spec("echo kept")));
    let (at_first, replica) = (node(&space).await, cluster.leader().await.unwrap());

    cluster.inject(Fault::SignalAgent { signal: AgentSignal::Term, replica }).await.unwrap();
    let at_second = taken_over(&space, &at_first).await;
    assert_undisturbed(&space, &pod).await;

    // A replica that came straight back would take its own Lease again.
    let stays_down = cluster.restart_agent(Some(1 - replica), Duration::from_secs(25));
    let (restarted, _) = tokio::join!(stays_down, taken_over(&space, &at_second));
    restarted.unwrap();
    assert_undisturbed(&space, &pod).await;
    assert_eq!(space.logs("done").await, "kept\n");
    assert_eq!(cluster.launched().await.len(), 2);
    cluster.finish().await;
}

#[tokio::test]
async fn a_leader_that_wakes_without_its_lease_does_nothing() {
    let cluster = Cluster::start(&["--replicas", "2"]).await;
    let space = cluster.space().await;
    let old = space.start("old", steady()).await;
    let (before, replica) = (node(&space).await, cluster.leader().await.unwrap());

    cluster.inject(Fault::SignalAgent { signal: AgentSignal::Stop, replica }).await.unwrap();
    let after = taken_over(&space, &before).await;
    // The sleeper's watch will show it a pod that has no instance yet.
    let new = space.start("new", steady()).await;
    cluster.inject(Fault::SignalAgent { signal: AgentSignal::Cont, replica }).await.unwrap();

    let log = cluster.logs().join(format!("node-agent-{replica}.log"));
    let has_noticed = async || std::fs::read_to_string(&log).unwrap().contains("lost the Lease").then_some(());
    space.eventually("the old leader to stand down", has_noticed).await;
    assert_eq!(node(&space).await["status"]["addresses"], after["status"]["addresses"]);
    assert_undisturbed(&space, &old).await;
    assert_undisturbed(&space, &new).await;
    assert_eq!(cluster.launched().await.len(), 2);
    assert_eq!(cluster.audit(TIMEOUT).await.unwrap(), []);
    cluster.finish().await;
}
