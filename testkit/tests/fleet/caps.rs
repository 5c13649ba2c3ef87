//! Caps on instances.

use serde_json::json;
use testkit::ec2::Fault;
use tokio::time::sleep;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn caps_hold_through_a_burst_with_lost_replies_and_late_listings() {
    let mut settings = settings();
    settings.max_instances = 7;
    let rig = Rig::with(settings, json!({"maxInstances": 4, "warmPool": {"running": 2}}));
    rig.set_class("other", json!({"warmPool": {"running": 2}}));
    rig.ec2.configure(|settings| settings.delays.visibility = 8 * SECOND);
    rig.ec2.inject(Fault::lost_reply().on("RunInstances").every(2));
    let over_a_cap = rig.ec2.wait_until(|all| {
        let of_default = all.live_instances().filter(|it| it.tags[compute::tags::CLASS] == "default");
        of_default.count() > 4 || all.live_instances().count() > 7
    });
    let run = async |n: u32| {
        let (name, class) = (format!("p{n}"), if n.is_multiple_of(3) { "other" } else { "default" });
        rig.submit(pod(&name, json!({"solopod.io/class": class}), json!({"cpu": (n % 4).to_string()})))
            .instance()
            .await;
        sleep(10 * SECOND).await;
        rig.delete(&name).await;
    };
    tokio::select! {
        () = over_a_cap => panic!("over a cap"),
        _ = futures::future::join_all((0..40).map(run)) => {}
    }
    rig.pools_reach(4, 0).await;
}

#[tokio::test(start_paused = true)]
async fn a_pool_makes_room_for_a_pod_and_a_pod_at_the_cap_is_told_which() {
    let mut settings = settings();
    settings.max_instances = 2;
    let rig = Rig::with(settings, json!({"warmPool": {"running": 2}}));
    rig.set_class("one", json!({"maxInstances": 1}));
    rig.pools_reach(2, 0).await;
    let of_one = |name| rig.submit(pod(name, json!({"solopod.io/class": "one"}), json!({})));
    of_one("a").instance().await;
    let second = of_one("b");
    assert!(second.waits_for("InstanceCapReached").await.contains("InstanceClass one"));
    rig.pools_reach(1, 0).await;
    rig.run("c").await;
    assert!(rig.submit(plain("d")).waits_for("InstanceCapReached").await.contains("setting maxInstances"));
    rig.delete("a").await;
    second.instance().await;
}

#[tokio::test(start_paused = true)]
async fn a_cap_holds_through_a_restart_before_ec2_lists_the_instances() {
    let rig = Rig::new(json!({"maxInstances": 2}));
    rig.ec2.configure(|settings| settings.delays.visibility = 2 * MINUTE);
    tokio::join!(rig.run("a"), rig.run("b"));
    let rig = rig.restart().await;
    let third = rig.submit(plain("c"));
    third.waits_for("InstanceCapReached").await;
    sleep(10 * MINUTE).await;
    assert_eq!(rig.ec2.snapshot().instances.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_burst_fills_a_quota_that_refuses_whole_launches() {
    let rig = Rig::new(json!({}));
    rig.ec2.configure(|it| (it.quotas.instances, it.quotas_refuse_whole_launches) = (Some(5), true));
    let burst = Vec::from_iter((0..40).map(|index| rig.submit(crate::rig::plain(&format!("p{index}")))));
    burst[39].waits_for("QuotaExceeded").await;
    assert_eq!(rig.live().len(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_pod_is_told_its_place_without_an_event_for_each() {
    let rig = Rig::new(json!({"maxInstances": 1}));
    rig.run("running").await;
    let [first, second] = ["first", "second"].map(|name| rig.submit(plain(name)));
    assert!(second.waits_for("InstanceCapReached").await.ends_with(". It is number 2 in the queue of its class"));
    let mut urgent = plain("urgent");
    urgent.spec.as_mut().unwrap().priority = Some(1);
    let urgent = rig.submit(urgent);
    assert!(urgent.waits_for("InstanceCapReached").await.contains("number 1 "));
    assert!(second.waits_for("InstanceCapReached").await.contains("number 3 "));
    drop((first, urgent));
    sleep(SECOND).await;
    assert!(second.waits_for("InstanceCapReached").await.contains("number 1 "));
    assert_eq!(second.event_count(), 1);
}
