//! Lost replies, bad images, outages, restarts and neighbours.

use std::sync::Arc;

use compute::admin::Inventory;
use compute::ec2::SdkEc2;
use provider_core::{ComputeManager, Presence};
use serde_json::json;
use testkit::ec2::account::IMAGE_X86_64;
use testkit::ec2::{Fault, InstanceSeed};
use tokio::time::{Instant, sleep};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn an_outage_and_a_lost_reply_delay_a_pod_and_leak_nothing() {
    let rig = Rig::new(json!({}));
    sleep(SECOND).await;
    rig.ec2.configure(|settings| settings.outage = true);
    let pod = rig.submit(plain("p"));
    pod.waits_for("CloudUnavailable").await;
    rig.ec2.inject(Fault::lost_reply().on("RunInstances").times(3));
    rig.ec2.configure(|settings| settings.outage = false);
    let id = pod.instance().await.id.parse().unwrap();
    assert_eq!(rig.ec2.snapshot().instances.len(), 1);

    rig.ec2.configure(|settings| settings.outage = true);
    assert!(rig.fleet.release(&"p".parse().unwrap(), &id).await.is_err());
    rig.ec2.configure(|settings| settings.outage = false);
    sleep(MINUTE).await;
    assert_eq!(rig.live(), []);
}

#[tokio::test(start_paused = true)]
async fn an_image_that_does_not_boot_is_tried_one_at_a_time_and_every_few_minutes() {
    let rig = Rig::new(json!({"bootTimeout": "20s", "warmPool": {"running": 2}}));
    rig.world.agents.lock().silent.insert(IMAGE_X86_64.into());
    let pod = rig.submit(plain("p"));
    assert!(pod.waits_for("InstanceBootFailed").await.contains("no agent answering within 20s"));
    sleep(5 * SECOND).await;
    tokio::select! {
        () = rig.ec2.wait_until(|all| all.live_instances().count() > 1) => panic!("two tries at once"),
        () = sleep(4 * HOUR) => {}
    }
    assert!((45..70).contains(&rig.launches()), "{}", rig.launches());

    rig.world.agents.lock().silent.clear();
    tokio::time::timeout(6 * MINUTE, pod.instance()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_launch_that_ec2_ends_is_noticed_before_the_boot_time_out() {
    let rig = Rig::new(json!({}));
    rig.ec2.inject(Fault::doomed_launch().times(1));
    let start = Instant::now();
    rig.run("p").await;
    assert!(start.elapsed() < MINUTE);
    assert_eq!((rig.launches(), rig.live().len()), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_is_killed_or_stopped_is_told_truthfully() {
    let rig = Rig::new(json!({}));
    let (killed, stopped) = (rig.run("killed").await.id, rig.run("stopped").await.id);
    rig.ec2.kill(&killed).unwrap();
    rig.ec2.client().stop_instances().instance_ids(&stopped).send().await.unwrap();
    let find = async |name, id: &str| rig.fleet.find(plain(name).into(), &id.parse().unwrap(), true).await.unwrap();
    assert_eq!(find("stopped", &stopped).await, Presence::Uncertain);
    sleep(5 * SECOND).await;
    assert!(matches!(find("killed", &killed).await, Presence::Ended(why) if why.contains("Server.InternalError")));
    assert!(matches!(find("stopped", &stopped).await, Presence::Ended(why) if why.contains("was stopped")));
    assert_ne!(rig.run("stopped").await.id, stopped);
}

#[tokio::test(start_paused = true)]
async fn a_restart_keeps_what_pods_name_and_sweeps_the_rest_however_late_it_is_listed() {
    let rig = Rig::new(json!({}));
    rig.ec2.configure(|settings| {
        (settings.delays.visibility, settings.empty_pages, settings.page_limit) = (40 * SECOND, true, Some(1));
    });
    let kept = rig.run("kept").await.id;
    rig.run("deleted").await;
    let booting = rig.submit(plain("booting"));
    sleep(SECOND).await;
    drop(booting);
    rig.world.agents.lock().silent.insert(kept.clone());
    rig.forget("deleted");
    let rig = rig.restart().await;
    assert_eq!(rig.fleet.find(plain("kept").into(), &kept.parse().unwrap(), false).await.unwrap(), Presence::Uncertain);
    sleep(30 * MINUTE).await;
    assert_eq!(rig.live().into_iter().map(|it| it.id).collect::<Vec<_>>(), [kept]);
    assert!(rig.metrics().contains("swept_instances_total 1\n"));
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_waited_through_a_restart_gets_what_was_launched_for_it() {
    let rig = Rig::new(json!({}));
    let pod = rig.submit(plain("p"));
    sleep(SECOND).await;
    drop(pod);
    let rig = rig.restart().await;
    // A controller with thousands of pods takes its time to come to this one.
    sleep(3 * MINUTE).await;
    rig.run("p").await;
    assert_eq!(rig.launches(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_was_never_released_is_swept() {
    let rig = Rig::new(json!({}));
    rig.run("p").await;
    sleep(30 * MINUTE).await;
    assert_eq!(rig.live().len(), 1);
    rig.forget("p");
    sleep(8 * MINUTE).await;
    assert_eq!(rig.live(), []);
}

#[tokio::test(start_paused = true)]
async fn installations_leave_each_other_alone_in_cleanup_too() {
    let rig = Rig::new(json!({"warmPool": {"running": 1}}));
    let (mut other_cluster, mut other_release) = (settings(), settings());
    other_cluster.cluster = "other".into();
    other_release.nodes[0].name = "other".into();
    let _others = [other_cluster, other_release].map(|settings| Rig::join(rig.world.clone(), settings));
    rig.ec2.add_instance(InstanceSeed::new("m5.large")).unwrap();
    sleep(10 * MINUTE).await;
    assert_eq!((rig.live().len(), rig.ec2.call_count("TerminateInstances")), (4, 0));

    let (ec2, inventory) = (rig.ec2.clone(), Inventory::new(Arc::new(SdkEc2::new(&rig.ec2.client())), settings()));
    drop(rig);
    assert_eq!(inventory.remove(&inventory.list().await.unwrap()).await, []);
    assert_eq!(inventory.list().await.unwrap().instances, []);
    assert_eq!(ec2.snapshot().live_instances().count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_named_release_cleans_up_after_a_node_that_it_no_longer_has() {
    let mut settings = settings();
    settings.release = Some("blue".into());
    let mut rig = Rig::with(settings, json!({"warmPool": {"running": 1}}));
    rig.pools_reach(1, 0).await;
    rig.settings.nodes[0].name = "renamed".into();
    let rig = rig.restart().await;
    sleep(MINUTE).await;
    assert_eq!(rig.live().iter().map(|it| &it.tags[compute::tags::NODE]).collect::<Vec<_>>(), ["renamed"]);
}

#[tokio::test(start_paused = true)]
async fn agents_that_answer_but_take_no_pod_are_backed_off_from_too() {
    let rig = Rig::new(json!({}));
    rig.world.agents.lock().refuse_claims = true;
    let pod = rig.submit(plain("p"));
    assert!(pod.waits_for("InstanceBootFailed").await.contains("did not accept the pod"));
    sleep(10 * MINUTE).await;
    assert!((6..=8).contains(&rig.launches()), "{}", rig.launches());
    rig.world.agents.lock().refuse_claims = false;
    pod.instance().await;
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_may_not_be_terminated_holds_up_no_other() {
    let rig = Rig::new(json!({}));
    let pods = futures::future::join_all(["a", "b", "c", "d", "e"].map(|name| rig.run(name))).await;
    rig.ec2.configure(|settings| settings.denied_resources.extend([pods[2].id.clone()]));
    let release = async |name| {
        let pod = rig.forget(name);
        rig.fleet.release(&pod.uid, &pod.instance.unwrap()).await.is_ok()
    };
    assert_eq!(
        futures::future::join_all(["a", "b", "c", "d", "e"].map(release)).await,
        [true, true, false, true, true]
    );
}

#[tokio::test(start_paused = true)]
async fn a_tag_that_xml_cannot_carry_stops_nothing() {
    let rig = Rig::new(json!({}));
    let id = rig.run("p").await.id;
    let tag = aws_sdk_ec2::types::Tag::builder().key("note").value("\u{ffff}").build();
    rig.ec2.client().create_tags().resources(&id).tags(tag).send().await.unwrap();
    let rig = rig.restart().await;
    assert!(matches!(rig.find("p", &id).await, Ok(Presence::Running(_))));
}
