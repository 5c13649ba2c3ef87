//! What befalls a whole installation.

use std::time::Duration;

use serde_json::{Value, json};
use testkit::ec2::InstanceState;
use testkit::sandbox::{Fault, Switch};

use super::{assert_undisturbed, cluster_with, node_lease_renewals, steady};
use crate::harness::Cluster;
use crate::harness::pods::{instance, is_ready, pod, spec};

#[tokio::test]
async fn a_partition_from_all_agents_terminates_nothing() {
    let cluster = cluster_with(json!({"pods": {"unreadyAfter": "1s", "giveUpAfter": "15s"}}), &[]).await;
    let space = cluster.space().await;
    let pods = tokio::join!(space.start("a", steady()), space.start("b", steady()));

    cluster.inject(Fault::Partition { state: Switch::On }).await.unwrap();
    for name in ["a", "b"] {
        space.pod_where(name, "turn unready", |pod| !is_ready(pod)).await;
    }
    node_lease_renewals(&space, 3).await;
    cluster.inject(Fault::Partition { state: Switch::Off }).await.unwrap();

    assert_undisturbed(&space, &pods.0).await;
    assert_undisturbed(&space, &pods.1).await;
    assert_eq!(cluster.call_counts().await.unwrap().get("TerminateInstances"), None);
    cluster.finish().await;
}

#[tokio::test]
async fn an_ec2_outage_delays_launches_and_nothing_else() {
    let cluster = Cluster::start(&[]).await;
    let space = cluster.space().await;
    let running = space.start("running", steady()).await;

    cluster.inject(Fault::Ec2Outage { state: Switch::On }).await.unwrap();
    space.apply(pod("late", steady())).await;
    node_lease_renewals(&space, 1).await;
    assert_undisturbed(&space, &running).await;
    cluster.restart_agent(None, Duration::ZERO).await.unwrap();
    node_lease_renewals(&space, 2).await;
    assert_eq!(cluster.launched().await.len(), 1);
    cluster.inject(Fault::Ec2Outage { state: Switch::Off }).await.unwrap();

    space.ready("late").await;
    assert_undisturbed(&space, &running).await;
    cluster.finish().await;
}

#[tokio::test]
async fn a_log_waits_on_the_controllers_disk_while_the_archive_takes_none() {
    let cluster = Cluster::start(&[]).await;
    let space = cluster.space().await;
    let settings: Value = serde_json::from_slice(&std::fs::read(cluster.settings(0)).unwrap()).unwrap();
    let dir = &settings["logArchive"]["folder"];
    space.on_machine("node-agent-0", &format!("mount -t tmpfs -o size=4k full {dir}")).await;

    space.apply(pod("wordy", spec("seq 10000"))).await;

    space.terminated(&instance(&space.ended("wordy", "Succeeded").await)).await;
    assert_eq!(space.logs("wordy").await.lines().count(), 10000);
    space.on_machine("node-agent-0", &format!("umount -l {dir}")).await;
    let is_archived = async || {
        (!space.on_machine("node-agent-0", &format!("find {dir} -name latest")).await.is_empty()).then_some(())
    };
    space.eventually("the log to reach the archive", is_archived).await;
    assert_eq!(space.logs("wordy").await.lines().count(), 10000);
    cluster.finish().await;
}

#[tokio::test]
async fn certificates_renew_under_a_pod_and_in_a_stopped_pool() {
    let cluster = cluster_with(json!({"agentCertificateLifetime": "20s"}), &[]).await;
    let space = cluster.space().await;
    let running = space.start("running", steady()).await;
    // Without the cap, the pool's refill might be up first and take the pod.
    let pool = json!({"spec": {"warmPool": {"stopped": 1}, "maxInstances": 2}}).to_string();
    space.kubectl(&["patch", "instanceclass/default", "--type=merge", "-p", &pool]).await;
    let stopped = async || cluster.launched().await.into_iter().find(|it| it.state == InstanceState::Stopped);
    let stopped = space.eventually("a stopped instance", stopped).await;

    // By then every first certificate has run out.
    node_lease_renewals(&space, 4).await;

    assert_undisturbed(&space, &running).await;
    assert_eq!(instance(&space.start("woken", steady()).await), stopped.id);
    cluster.finish().await;
}
