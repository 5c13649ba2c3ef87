//! Pods that start together.

use std::collections::BTreeSet;

use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use testkit::ec2::account::ZONES;
use testkit::ec2::{CapacityPool, Instance};
use tokio::time::sleep;

use crate::rig::*;

fn member(group: &str, index: usize, size: usize) -> Pod {
    let mut pod = pod(&format!("{group}{index}"), json!({"solopod.io/start-together": size.to_string()}), json!({}));
    let owner = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": group, "uid": group, "controller": true}]);
    pod.metadata.owner_references = serde_json::from_value(owner).unwrap();
    pod
}

fn submit(rig: &Rig, group: &str, size: usize) -> Vec<Submitted> {
    (0..size).map(|index| rig.submit(member(group, index, size))).collect()
}

/// The zone that they all start in.
async fn zone_of(members: Vec<Submitted>) -> String {
    let zones: BTreeSet<_> =
        join_all(members.into_iter().map(Submitted::instance)).await.into_iter().map(|it| it.zone).collect();
    assert_eq!(zones.len(), 1, "{zones:?}");
    zones.into_iter().next().unwrap()
}

#[tokio::test(start_paused = true)]
async fn groups_that_arrive_mixed_take_turns_under_a_cap_and_later_pods_wait_behind_them() {
    let rig = Rig::new(json!({"maxInstances": 4}));
    let (mut a, mut b) = (Vec::new(), Vec::new());
    for index in 0..3 {
        assert_eq!(rig.launches(), 0);
        a.push(rig.submit(member("a", index, 3)));
        b.push(rig.submit(member("b", index, 3)));
        sleep(MINUTE).await;
    }
    zone_of(a).await;
    assert!(b[0].waits_for("InstanceCapReached").await.contains("needs 3 instances at once"));
    let late = rig.submit(plain("late"));
    assert!(late.waits_for("InstanceCapReached").await.contains("number 4 "));
    rig.delete("a0").await;
    sleep(MINUTE).await;
    assert_eq!(rig.live().len(), 2);
    rig.delete("a1").await;
    zone_of(b).await;
    rig.delete("a2").await;
    late.instance().await;
}

#[tokio::test(start_paused = true)]
async fn a_group_that_never_gets_its_room_does_not_keep_it_from_others_for_ever() {
    let rig = Rig::new(json!({"maxInstances": 3, "startTogetherTimeout": "5m"}));
    rig.run("server").await;
    let group = submit(&rig, "a", 3);
    group[0].waits_for("InstanceCapReached").await;
    rig.run("late").await;
    tokio::join!(rig.delete("server"), rig.delete("late"));
    zone_of(group).await;
}

#[tokio::test(start_paused = true)]
async fn none_starts_before_the_last_instance_is_ready() {
    let rig = Rig::new(json!({"warmPool": {"running": 3}}));
    rig.pools_reach(3, 0).await;
    rig.ec2.configure(|settings| settings.delays.boot = 2 * MINUTE);
    let group = submit(&rig, "a", 3);
    sleep(MINUTE).await;
    assert!(!group.iter().any(Submitted::is_done));
    zone_of(group).await;
}

#[tokio::test(start_paused = true)]
async fn a_zone_with_too_few_is_left_and_a_replacement_joins_the_others_even_after_a_restart() {
    let rig = Rig::new(json!({"instanceTypes": ["m5.large"]}));
    rig.ec2.set_capacity(CapacityPool::all().zone(ZONES[0]), Some(2));
    rig.ec2.set_capacity(CapacityPool::all().zone(ZONES[1]), Some(0));
    assert_eq!(zone_of(submit(&rig, "a", 3)).await, ZONES[2]);
    rig.pools_reach(0, 0).await;

    rig.delete("a1").await;
    let rig = rig.restart().await;
    assert_eq!(rig.submit(member("a", 3, 3)).instance().await.zone, ZONES[2]);
}

#[tokio::test(start_paused = true)]
async fn a_group_that_runs_out_of_time_gives_its_instances_back_and_keeps_its_place() {
    let rig = Rig::new(json!({"startTogetherTimeout": "2m", "maxInstances": 3}));
    rig.ec2.configure(|settings| settings.quotas.instances = Some(2));
    let first = submit(&rig, "a", 3);
    until("it has two", || rig.live().len() == 2).await;
    first[0].waits_for("GroupTimedOut").await;
    until("it has none", || rig.live().is_empty()).await;
    rig.run("single").await;

    let second = submit(&rig, "b", 3);
    rig.ec2.configure(|settings| settings.quotas.instances = None);
    first[0].waits_for("InstanceCapReached").await;
    rig.delete("single").await;
    zone_of(first).await;
    assert!(!second.iter().any(Submitted::is_done));
}

#[tokio::test(start_paused = true)]
async fn a_group_larger_than_its_cap_or_its_budget_gets_a_reason_and_no_instance() {
    let rig = Rig::new(json!({"maxInstances": 2}));
    let message = submit(&rig, "a", 3)[2].waits_for("GroupTooLarge").await;
    assert_eq!(message, "its group needs 3 instances at once, and spec.maxInstances of InstanceClass default is 2");

    rig.world.archive.set(compute::archive::LogArchive::in_memory()).ok().unwrap();
    rig.set_class("default", json!({"budgets": [{"namespaces": ["*"], "maxHourly": "0.2"}]}));
    let rig = rig.restart().await;
    let group = submit(&rig, "b", 3);
    group[0].waits_for("BudgetExceeded").await;
    assert_eq!(rig.launches(), 0);
    zone_of(submit(&rig, "c", 2)).await;
}

#[tokio::test(start_paused = true)]
async fn all_groups_of_a_placement_group_end_up_in_its_zone() {
    let rig = Rig::new(json!({"placementGroup": "racks"}));
    let first = zone_of(submit(&rig, "a", 2)).await;
    let mut elsewhere = [member("b", 0, 2), member("b", 1, 2)];
    elsewhere.iter_mut().for_each(|pod| pod.spec.as_mut().unwrap().node_name = Some(format!("node.{}.0", ZONES[2])));
    assert_eq!(zone_of(elsewhere.map(|pod| rig.submit(pod)).into()).await, first);
    let is_in_group = |it: &Instance| it.placement_group.as_deref() == Some("racks");
    assert_eq!(rig.live().iter().filter(|it| is_in_group(it)).count(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_replacement_comes_before_older_pods_and_starts_even_if_the_others_never_come() {
    let rig = Rig::new(json!({"maxInstances": 3, "startTogetherTimeout": "5m"}));
    zone_of(submit(&rig, "a", 3)).await;
    let older = rig.submit(plain("older"));
    older.waits_for("InstanceCapReached").await;
    let replacement = rig.submit(member("a", 3, 3));
    replacement.waits_for("InstanceCapReached").await;
    rig.delete("a0").await;
    replacement.instance().await;
    assert!(!older.is_done());

    tokio::join!(rig.delete("a1"), rig.delete("a2"));
    let alone = rig.submit(member("a", 4, 3));
    alone.waits_for("WaitingForGroup").await;
    alone.instance().await;
}
