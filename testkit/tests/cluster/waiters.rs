//! Waiting for nodes, in a program and on the command line.

use std::time::Duration;

use kube::ResourceExt;
use provider_core::cluster::{NodeReadiness, NodeWaiter, WaitError, ready_condition};
use serde_json::json;
use testkit::control_plane::ControlPlane;
use tokio::sync::watch;

use crate::support::{TIMEOUT, TestNamespace, outcome, until};

fn waiter(namespace: &TestNamespace) -> (NodeWaiter, watch::Receiver<NodeReadiness>) {
    let (sender, progress) = watch::channel(NodeReadiness::default());
    let waiter = NodeWaiter::new(namespace.client.clone()).labels(namespace.node_selector()).timeout(TIMEOUT);
    (waiter.on_progress(move |seen| drop(sender.send_replace(seen.clone()))), progress)
}

async fn counted(progress: &mut watch::Receiver<NodeReadiness>, ready: usize, unready: usize) {
    progress.wait_for(|seen| (seen.ready.len(), seen.unready.len()) == (ready, unready)).await.unwrap();
}

#[tokio::test]
async fn a_node_that_turns_unready_or_vanishes_stops_counting() {
    let namespace = TestNamespace::new().await;
    let (waiter, mut progress) = waiter(&namespace);
    namespace.add_node("a", true, json!({})).await;
    let waiting = tokio::spawn(async move { waiter.until_ready(2).await });
    counted(&mut progress, 1, 0).await;
    namespace.set_ready("a", false).await;
    namespace.add_node("b", true, json!({})).await;
    counted(&mut progress, 1, 1).await;
    namespace.remove_node("b").await;
    namespace.add_node("c", true, json!({})).await;
    namespace.add_node("d", false, json!({})).await;
    counted(&mut progress, 1, 2).await;
    let ready_now = self::waiter(&namespace).0.filter(|node| ready_condition(node).is_some()).list().await.unwrap();
    assert_eq!(ready_now[0].name_any(), namespace.node_name("c"));
    namespace.set_ready("d", true).await;
    let ready: Vec<_> = waiting.await.unwrap().unwrap().iter().map(ResourceExt::name_any).collect();
    assert_eq!(ready, [namespace.node_name("c"), namespace.node_name("d")]);
}

#[tokio::test]
async fn a_wait_outlasts_an_outage_of_the_api_server() {
    let mut plane = ControlPlane::builder().start().await.unwrap();
    let namespace = TestNamespace::on(&plane).await;
    let (waiter, mut progress) = waiter(&namespace);
    namespace.add_node("a", false, json!({})).await;
    let waiting = tokio::spawn(async move { waiter.timeout(5 * TIMEOUT).until_gone().await });
    counted(&mut progress, 0, 1).await;
    plane.stop_api_server().await;
    progress.wait_for(|seen| seen.failure.is_some()).await.unwrap();
    plane.start_api_server().await.unwrap();
    assert!(!waiting.is_finished());
    namespace.remove_node("a").await;
    waiting.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_time_out_says_what_was_last_seen() {
    let namespace = TestNamespace::new().await;
    namespace.add_node("a", true, json!({})).await;
    namespace.add_node("b", false, json!({})).await;
    let (waiter, mut progress) = waiter(&namespace);
    let waiting = tokio::spawn(async move { waiter.until_ready(2).await });
    counted(&mut progress, 1, 1).await;
    tokio::time::pause();
    tokio::time::advance(TIMEOUT).await;
    let (a, b) = (namespace.node_name("a"), namespace.node_name("b"));
    let expected = format!("waited 2m for 2 ready nodes; last saw 1 ready ({a}), 1 not ready ({b})");
    assert_eq!(waiting.await.unwrap().unwrap_err().to_string(), expected);
}

#[tokio::test]
async fn a_malformed_selector_ends_the_wait_at_once() {
    let waiter = NodeWaiter::new(TestNamespace::new().await.client).labels("a in (").timeout(Duration::MAX);
    assert!(matches!(waiter.until_gone().await, Err(WaitError::List(_))));
}

#[tokio::test]
async fn the_commands_show_progress_and_fail_on_a_time_out() {
    let namespace = TestNamespace::new().await;
    namespace.add_node("a", true, json!({})).await;
    let name = namespace.node_name("a");
    let (is_ok, ready, progress) = outcome(&mut namespace.nodes_command("wait --count 1")).await;
    assert_eq!((is_ok, ready), (true, format!("{name}\n")), "{progress}");
    assert!(progress.contains(&format!("s  1 ready ({name}), 0 not ready")), "{progress}");

    until("a time-out names the node", async || {
        let (is_ok, _, error) = outcome(&mut namespace.nodes_command("wait-gone --timeout 1s")).await;
        assert!(!is_ok);
        error.contains(&format!("waited 1s for all nodes to go; last saw 1 ready ({name})"))
    })
    .await;
    namespace.remove_node("a").await;
    assert!(outcome(&mut namespace.nodes_command("wait-gone")).await.0);
}
