//! Warm pools.

use std::collections::BTreeSet;

use compute::fleet::InstancePhase::{Stopped, Warm};
use serde_json::json;
use testkit::ec2::account::{GROUP_WEB, IMAGE_X86_64, ZONES};
use testkit::ec2::{CapacityPool, Fault, InstanceState};
use tokio::time::{Instant, sleep};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn pods_take_running_then_stopped_then_cold_and_the_pool_refills() {
    let rig = Rig::new(json!({"warmPool": {"running": 1, "stopped": 1, "images": ["app"]}}));
    rig.pools_reach(1, 1).await;
    let members = [rig.ids(Warm).remove(0), rig.ids(Stopped).remove(0)];
    assert!(members.iter().all(|id| rig.world.agents.lock().by_instance[id].pulled_images == ["app"]));
    assert_eq!(rig.ec2.instance(&members[1]).unwrap().state, InstanceState::Stopped);

    // With EC2 down, a claim that needed it would hang.
    rig.ec2.configure(|settings| settings.outage = true);
    let start = Instant::now();
    assert_eq!((&rig.run("first").await.id, start.elapsed().as_millis()), (&members[0], 0));
    rig.ec2.configure(|settings| settings.outage = false);
    // Here a start takes as long as a launch, and pods take whichever instance is ready first.
    rig.ec2.inject(Fault::slow_reply(10 * SECOND).on("RunInstances"));
    let (second, third) = (rig.submit(plain("second")), rig.submit(plain("third")));
    let later = [second.instance().await.id, third.instance().await.id];
    assert!(later.contains(&members[1]));

    rig.pools_reach(1, 1).await;
    let status = rig.class_status("Ready").await;
    assert_eq!((status.warm, status.stopped, status.in_use, status.pending), (1, 1, 3, 0));
    assert_eq!(rig.ec2.snapshot().instances.len(), 5);
    let metrics = rig.metrics();
    for source in ["running", "stopped", "cold"] {
        assert!(metrics.contains(&format!("instance_obtain_seconds_count{{stage=\"total\",source=\"{source}\"}} 1\n")));
    }
    assert!(metrics.contains("instances{class=\"default\",state=\"in_use\"} 3\n"));
    assert!(metrics.contains("ec2_calls_total{action=\"StartInstances\",result=\"ok\"} 1\n"));
}

#[tokio::test(start_paused = true)]
async fn a_pod_takes_a_larger_member_but_not_one_that_is_too_small() {
    let rig = Rig::new(json!({"warmPool": {"running": 1, "instanceType": "m5.4xlarge"}}));
    rig.pools_reach(1, 0).await;
    let member = rig.ids(Warm).remove(0);
    assert_eq!(rig.submit(pod("huge", json!({}), json!({"cpu": "20"}))).instance().await.instance_type, "m5.24xlarge");
    assert_eq!(rig.run("small").await.id, member);
}

#[tokio::test(start_paused = true)]
async fn a_pool_spreads_shrinks_and_goes_with_its_class() {
    let rig = Rig::new(json!({"warmPool": {"running": 6}}));
    rig.pools_reach(6, 0).await;
    let live = rig.live();
    assert!(live.iter().all(|one| live.iter().filter(|other| other.zone == one.zone).count() == 2));
    rig.set_class("default", json!({"warmPool": {"running": 1, "stopped": 2}}));
    rig.pools_reach(1, 2).await;
    assert_eq!(rig.ec2.snapshot().instances.len(), 6);
    rig.remove_class("default");
    rig.pools_reach(0, 0).await;
}

#[tokio::test(start_paused = true)]
async fn an_edit_replaces_members_and_leaves_pods_alone() {
    let pool = json!({"running": 1, "stopped": 1});
    let rig = Rig::new(json!({"warmPool": pool}));
    let running = rig.run("p").await;
    rig.pools_reach(1, 1).await;
    rig.set_class("default", json!({"warmPool": pool, "securityGroups": [GROUP_WEB]}));
    sleep(MINUTE).await;
    rig.pools_reach(1, 1).await;
    assert_eq!(rig.live().len(), 3);
    assert!(rig.live().iter().all(|it| it.groups.contains(&GROUP_WEB.into()) != (it.id == running.id)));
}

#[tokio::test(start_paused = true)]
async fn old_members_are_replaced_one_at_a_time() {
    let rig = Rig::new(json!({"warmPool": {"running": 3, "stopped": 1, "maxAge": "20m"}}));
    rig.pools_reach(3, 1).await;
    let first: BTreeSet<_> = rig.live().into_iter().map(|it| it.id).collect();
    sleep(19 * MINUTE).await;
    assert_eq!(rig.ec2.snapshot().instances.len(), 4);
    for _ in 0..240 {
        sleep(SECOND).await;
        assert!(rig.ids(Warm).len() >= 2);
    }
    rig.pools_reach(3, 1).await;
    assert!(rig.live().iter().all(|it| !first.contains(&it.id)));
    assert_eq!(rig.ec2.snapshot().instances.len(), 8);
}

#[tokio::test(start_paused = true)]
async fn unhealthy_members_are_replaced_but_not_when_all_are_silent() {
    let rig = Rig::new(json!({"warmPool": {"running": 3}}));
    rig.pools_reach(3, 0).await;
    let members = rig.ids(Warm);
    rig.world.agents.lock().silent.insert(IMAGE_X86_64.into());
    sleep(10 * MINUTE).await;
    assert!(rig.ids(Warm).is_empty());
    rig.world.agents.lock().silent.clear();
    rig.pools_reach(3, 0).await;
    assert_eq!(rig.ids(Warm), members);

    rig.world.agents.lock().silent.insert(members[0].clone());
    rig.ec2.kill(&members[1]).unwrap();
    sleep(5 * MINUTE).await;
    let kept: Vec<_> = rig.live().into_iter().map(|it| it.id).filter(|id| members.contains(id)).collect();
    assert_eq!((&*kept, rig.ids(Warm).len()), (&members[2..], 3));
}

#[tokio::test(start_paused = true)]
async fn a_member_that_died_unnoticed_does_not_hold_up_a_pod() {
    let rig = Rig::new(json!({"warmPool": {"running": 1}}));
    rig.pools_reach(1, 0).await;
    let (dead, start) = (rig.ids(Warm).remove(0), Instant::now());
    rig.world.agents.lock().silent.insert(dead.clone());
    assert_ne!(rig.run("p").await.id, dead);
    assert!(start.elapsed() < 5 * SECOND);
    rig.pools_reach(1, 0).await;
}

#[tokio::test(start_paused = true)]
async fn a_member_that_cannot_start_goes_back_or_is_terminated() {
    for (code, state) in
        [("InsufficientInstanceCapacity", InstanceState::Stopped), ("InvalidParameterValue", InstanceState::Terminated)]
    {
        let rig = Rig::new(json!({"warmPool": {"stopped": 1}}));
        rig.pools_reach(0, 1).await;
        let member = rig.ids(Stopped).remove(0);
        rig.ec2.inject(Fault::error(code).on("StartInstances"));
        assert_ne!(rig.run("p").await.id, member);
        rig.pools_reach(0, 1).await;
        assert_eq!(rig.ec2.instance(&member).unwrap().state, state);
    }
}

#[tokio::test(start_paused = true)]
async fn a_sold_out_zone_does_not_keep_members_elsewhere_from_starting() {
    let rig = Rig::new(json!({"warmPool": {"stopped": 3}}));
    rig.pools_reach(0, 3).await;
    let members = rig.live();
    rig.ec2.set_capacity(CapacityPool::all().zone(ZONES[1]), Some(0));
    let _pods = ["a", "b", "c"].map(|name| rig.submit(plain(name)));
    sleep(2 * SECOND).await;
    for member in members {
        let state = rig.ec2.instance(&member.id).unwrap().state;
        let is_up = matches!(state, InstanceState::Pending | InstanceState::Running);
        assert_eq!(is_up, member.zone != ZONES[1], "{}", member.zone);
    }
}

#[tokio::test(start_paused = true)]
async fn pools_are_adopted_after_a_restart() {
    let rig = Rig::new(json!({"warmPool": {"running": 2, "stopped": 2, "images": ["app"]}}));
    rig.pools_reach(2, 2).await;
    let before = (rig.ids(Warm), rig.ids(Stopped), rig.launches());
    let rig = rig.restart().await;
    sleep(10 * MINUTE).await;
    assert_eq!((rig.ids(Warm), rig.ids(Stopped), rig.launches()), before);
}

#[tokio::test(start_paused = true)]
async fn an_image_that_cannot_be_pulled_shows_in_the_status_and_costs_no_launch() {
    let rig = Rig::new(json!({"warmPool": {"running": 1, "stopped": 1, "images": ["missing"]}}));
    assert!(rig.class_status("ImagePullFailed").await.conditions[0].message.contains("no such image"));
    sleep(10 * MINUTE).await;
    rig.pools_reach(1, 1).await;
    assert_eq!(rig.ec2.snapshot().instances.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_member_that_may_not_be_stopped_shows_in_the_status_and_costs_no_launch() {
    let rig = Rig::new(json!({"warmPool": {"stopped": 1}}));
    rig.ec2.configure(|settings| settings.denied_actions.extend(["StopInstances".into()]));
    assert!(rig.class_status("PermissionDenied").await.conditions[0].message.contains("ec2:StopInstances"));
    sleep(HOUR).await;
    rig.ec2.configure(|settings| settings.denied_actions.clear());
    rig.pools_reach(0, 1).await;
    assert_eq!((rig.class_status("Ready").await.stopped, rig.launches()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn another_releases_part_of_the_status_is_counted_when_it_overtakes_our_write() {
    let rig = Rig::new(json!({}));
    let theirs = serde_json::from_value(json!({"releases": {"other": {"warm": 2}}})).unwrap();
    *rig.world.overtaking_status.lock() = Some(theirs);
    until("their warm instances count", || rig.written_status().is_some_and(|status| status.warm == 2)).await;
}
