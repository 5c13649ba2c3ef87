//! Restarts.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use eni::POD_ENI_RESOURCE;
use provider_core::HumanDuration;
use provider_core::node::Detail;
use serde_json::json;
use testkit::ec2::Fault;

use crate::world::World;

/// Runs a controller until `action` has had its effect for the `nth` time from now, and kills it before the reply.
async fn kill_after(world: &World, action: &str, nth: u64) {
    let target = world.ec2.call_count(action) + nth;
    world.ec2.inject(Fault::slow_reply(Duration::from_secs(3600)).on(action).skip(nth - 1).times(1));
    let running = world.start();
    world.await_calls(action, target).await;
    running.kill().await;
}

#[tokio::test]
async fn a_kill_between_any_two_calls_of_an_allocation_leaks_nothing() {
    let world = World::new().await;
    world.add_node_with("a", "m5.xlarge", json!({})).await;
    let running = world.start();
    world.await_capacity("a", json!("18")).await;
    running.kill().await;
    let mut expected = 0;
    for nth in [1, 2] {
        for action in ["CreateNetworkInterface", "CreateNetworkInterfacePermission", "AssociateTrunkInterface"] {
            let name = format!("{}-{nth}", action.to_lowercase());
            world.add_pod(&name, "a", 2).await;
            kill_after(&world, action, nth).await;
            assert_eq!(world.annotation(&name).await, None);
            let running = world.start();
            for entry in world.entries(&name).await {
                let association = &world.ec2.snapshot().associations[entry["associationID"].as_str().unwrap()];
                assert_eq!(json!([association.branch_id, association.vlan]), json!([entry["eniId"], entry["vlanId"]]));
            }
            expected += 2;
            assert_eq!(world.made("branch").len(), expected, "{name}");
            world.await_clean_audit().await;
            running.kill().await;
        }
    }
    assert_eq!(world.ec2.call_count("DeleteNetworkInterface"), 0);
}

#[tokio::test]
async fn the_client_token_finds_a_branch_that_no_listing_shows_yet() {
    let world = World::new().await;
    world.add_node("a").await;
    let running = world.start();
    world.await_capacity("a", json!("9")).await;
    running.kill().await;
    world.ec2.configure(|it| it.delays.visibility = Duration::from_secs(4));
    world.add_pod("web", "a", 1).await;
    kill_after(&world, "CreateNetworkInterface", 1).await;
    let first = world.made("branch").remove(0).id;
    let _running = world.start();
    assert_eq!(world.entries("web").await[0]["eniId"], first);
    assert_eq!(world.made("branch").len(), 1);
}

#[tokio::test]
async fn a_kill_between_any_two_calls_for_a_trunk_leaves_one_that_goes_with_its_instance() {
    let world = World::new().await;
    let actions = ["CreateNetworkInterface", "CreateNetworkInterfacePermission", "AttachNetworkInterface"];
    for (index, action) in actions.into_iter().chain(["ModifyNetworkInterfaceAttribute"]).enumerate() {
        world.add_node(&index.to_string()).await;
        kill_after(&world, action, 1).await;
        let running = world.start();
        world.await_capacity(&index.to_string(), json!("9")).await;
        let trunks = world.made("trunk");
        assert_eq!(trunks.len(), index + 1, "{action}");
        assert!(trunks.iter().all(|trunk| trunk.attachment.as_ref().unwrap().delete_on_termination), "{action}");
        running.kill().await;
    }
}

#[tokio::test]
async fn a_pod_list_that_breaks_off_at_page_two_deletes_nothing() {
    let mut world = World::new().await;
    let moment = HumanDuration(Duration::from_millis(100));
    (world.settings.reconcile_interval, world.settings.sweep_interval) = (moment, moment);
    world.add_node("a").await;
    let running = world.start();
    let (first, second) = (world.run_pod("first", "a").await, world.run_pod("second", "a").await);
    let gone = world.run_pod("gone", "a").await;
    running.kill().await;
    world.delete_pod("gone").await;

    world.faults.break_pod_lists.store(true, SeqCst);
    let running = world.start();
    // The pauses between these add up to many cool-downs and garbage collections.
    world.until("broken lists", async || world.faults.broken_pod_lists.load(SeqCst), |count| *count >= 6).await;
    assert!(!running.handle.nodes().is_synced());
    assert_eq!(world.ec2.call_count("DeleteNetworkInterface") + world.ec2.call_count("DisassociateTrunkInterface"), 0);

    world.faults.break_pod_lists.store(false, SeqCst);
    world.await_clean_audit().await;
    assert_eq!([&first, &second, &gone].map(|id| world.exists(id)), [true, true, false]);
}

#[tokio::test]
async fn a_restart_merges_its_look_ups_and_keeps_the_vlans() {
    const NODES: usize = 24;
    let world = World::new().await;
    let running = world.start();
    for index in 0..NODES {
        world.add_node(&index.to_string()).await;
    }
    world.run_pod("old", "0").await;
    for index in 0..NODES {
        world.await_capacity(&index.to_string(), json!("9")).await;
    }
    running.kill().await;

    let before = world.ec2.calls().len();
    let running = world.start();
    let count = async || running.handle.nodes().resources(Detail::Summary)[POD_ENI_RESOURCE].as_object().unwrap().len();
    world.until("all nodes", count, |count| *count == NODES).await;
    let calls: Vec<_> = world.ec2.calls().split_off(before).into_iter().map(|call| call.action).collect();
    assert!(calls.len() < NODES && calls.iter().all(|action| action.starts_with("Describe")), "{calls:?}");

    world.run_pod("new", "0").await;
    let vlans: BTreeSet<_> = world.ec2.snapshot().associations.values().map(|it| it.vlan).collect();
    assert_eq!(vlans, [1, 2].into());
    world.delete_pod("old").await;
    world.await_clean_audit().await;
    assert_eq!(world.ec2.call_count("DisassociateTrunkInterface"), 1);
}

#[tokio::test]
async fn the_restart_benchmark_creates_only_the_new_pods_branch() {
    let calls = testkit::bench::trunk_restart::run(5).await.unwrap().calls;
    assert_eq!((calls["CreateNetworkInterface"], calls.get("DeleteNetworkInterface")), (1, None));
}
