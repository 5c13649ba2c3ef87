//! Cold starts, and what an instance is launched with.

use std::collections::BTreeSet;

use compute::tags;
use provider_core::{Architecture, ComputeManager, Presence};
use serde_json::json;
use testkit::ec2::account::*;
use tokio::time::{Instant, sleep};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn an_instance_is_what_its_class_says_and_carries_its_pods_tags() {
    let rig = Rig::new(json!({
        "securityGroups": [GROUP_WEB], "instanceProfile": "app", "keyPair": "ops", "userData": "echo prepared",
        "tags": {"cost": "web"}, "labelTags": ["app"], "rootVolume": {"sizeGiB": 50, "type": "gp3", "encrypted": true},
    }));
    let mut pod = pod("p", json!({"compute.amazonaws.com/tags": r#"{"owner": "a&b"}"#}), json!({"cpu": "3"}));
    pod.metadata.labels = Some([("app".into(), "shop".into()), ("other".into(), "x".into())].into());
    let start = Instant::now();
    let instance = rig.submit(pod.clone()).instance().await;
    assert!(start.elapsed() < 4 * SECOND);
    assert_eq!((&*instance.instance_type, instance.key_name.as_deref()), ("m5.xlarge", Some("ops")));
    assert_eq!(instance.groups, [GROUP_AGENT, GROUP_WEB]);
    assert!(instance.profile_arn.unwrap().ends_with("/app") && instance.metadata.tokens_required);
    assert!(String::from_utf8_lossy(&instance.user_data).contains("echo prepared"));

    for app in ["shop", "cart"] {
        pod.metadata.labels.as_mut().unwrap().insert("app".into(), app.into());
        let found = rig.fleet.find(pod.clone().into(), &instance.id.parse().unwrap(), false).await.unwrap();
        assert!(matches!(found, Presence::Running(instance) if instance.has_profile));
        sleep(2 * SECOND).await;
        let all = rig.ec2.snapshot();
        let volume = all.volumes.values().next().unwrap();
        assert_eq!((volume.spec.size_gib, volume.spec.encrypted), (50, true));
        for tags in [&all.instances[&instance.id].tags, &volume.tags] {
            let values = [tags::POD_NAMESPACE, tags::POD_NAME, "cost", "app", "owner"].map(|key| &tags[key]);
            assert_eq!(values, ["team", "p", "web", app, "a&b"]);
            assert!(!tags.contains_key("other"));
        }
    }
    rig.delete("p").await;
    assert_eq!(rig.live(), []);
}

#[tokio::test(start_paused = true)]
async fn architecture_gpus_and_size_choose_the_type() {
    let mut settings = settings();
    let mut arm = settings.nodes[0].clone();
    (arm.name, arm.architecture) = ("arm".into(), Architecture::Arm64);
    arm.subnets.truncate(1);
    settings.nodes.push(arm);
    let images = json!({"amd64": IMAGE_X86_64, "arm64": IMAGE_ARM64});
    let rig = Rig::with(settings, json!({"images": images, "instanceTypes": ["g4dn.*", "m5.*", "m6g.*"]}));
    let mut on_arm = plain("arm");
    on_arm.spec.as_mut().unwrap().node_name = Some("arm".into());
    let asking = |name, requests| pod(name, json!({}), requests);
    let cases = [
        (plain("small"), "m5.large"),
        (asking("large", json!({"memory": "8Gi"})), "m5.xlarge"),
        (asking("gpu", json!({"nvidia.com/gpu": "2"})), "g4dn.12xlarge"),
        (on_arm, "m6g.medium"),
    ];
    for (submitted, expected) in cases.map(|(pod, expected)| (rig.submit(pod), expected)) {
        assert_eq!(submitted.instance().await.instance_type, expected);
    }
    assert_eq!(rig.ec2.snapshot().instances.len(), 4);
    let topology = rig.fleet.topology(&rig.settings.nodes[1]).await;
    assert_eq!((topology.zones, topology.region.as_deref()), (vec![ZONES[0].to_owned()], Some(REGION)));
}

#[tokio::test(start_paused = true)]
async fn a_refused_pod_costs_nothing_and_starts_once_its_class_is_mended() {
    let rig = Rig::new(json!({}));
    let annotations =
        json!({"solopod.io/class": "big", "compute.amazonaws.com/security-groups": format!("{GROUP_WEB}, ")});
    let pod = rig.submit(pod("p", annotations, json!({"cpu": "6"})));
    assert!(pod.waits_for("ClassNotFound").await.contains("\"big\""));
    rig.set_class("big", json!({"namespaces": ["other"]}));
    assert!(pod.waits_for("ClassNotAllowed").await.contains("spec.namespaces"));
    rig.set_class("big", json!({}));
    assert!(pod.waits_for("OverrideNotAllowed").await.contains("securityGroups"));
    let overrides = json!([{"namespaces": ["team"], "securityGroups": [GROUP_WEB]}]);
    rig.set_class("big", json!({"overrides": overrides, "instanceTypes": ["m5.large"]}));
    assert!(pod.waits_for("NoInstanceTypeFits").await.contains("6000m CPU"));
    assert_eq!(rig.launches(), 0);
    rig.set_class("big", json!({"overrides": overrides}));
    assert_eq!(pod.instance().await.groups, [GROUP_AGENT, GROUP_WEB]);
}

#[tokio::test(start_paused = true)]
async fn a_thousand_pods_share_few_calls_and_then_cost_only_a_listing() {
    let rig = Rig::new(json!({}));
    let mut pods = Vec::new();
    for n in 0..1000 {
        let (pod, start) = (rig.submit(plain(&format!("p{n}"))), Instant::now());
        pods.push(tokio::spawn(async move { (pod.instance().await.id, start.elapsed()) }));
        if n % 5 == 4 {
            sleep(SECOND / 10).await;
        }
    }
    let (ids, waits): (BTreeSet<_>, Vec<_>) = futures::future::try_join_all(pods).await.unwrap().into_iter().unzip();
    assert_eq!((ids.len(), rig.ec2.snapshot().instances.len()), (1000, 1000));
    assert!(rig.launches() <= 50, "{} launches", rig.launches());
    assert!(waits.iter().all(|wait| *wait < 8 * SECOND), "{:?}", waits.iter().max());

    sleep(2 * MINUTE).await;
    assert!(rig.live().iter().all(|instance| instance.tags.contains_key(tags::POD_UID)));
    let before = rig.ec2.calls().len();
    sleep(20 * MINUTE).await;
    let idle: Vec<_> = rig.ec2.calls().split_off(before).into_iter().map(|call| call.action).collect();
    // With jitter, at most 13 listings by tag and 4 by client token, of two pages each, and 10 of the hosts.
    assert!(idle.len() <= 44 && idle.iter().all(|action| action.starts_with("Describe")), "{idle:?}");

    futures::future::join_all((0..1000).map(async |n| rig.delete(&format!("p{n}")).await)).await;
    assert!(rig.live().is_empty() && rig.ec2.call_count("TerminateInstances") <= 5);
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_gives_up_leaks_nothing_and_one_that_asks_again_keeps_its_instance() {
    for millis in [0, 1, 1500, 2999] {
        let rig = Rig::new(json!({}));
        let pod = rig.submit(plain("p"));
        sleep(SECOND / 1000 * millis).await;
        drop(pod);
        sleep(5 * SECOND).await;
        assert_eq!(rig.live(), []);
    }
    let rig = Rig::new(json!({}));
    let pod = rig.submit(plain("p"));
    sleep(SECOND).await;
    drop(pod);
    sleep(SECOND / 10).await;
    let pod = rig.submit(plain("p"));
    sleep(SECOND / 10).await;
    rig.set_class("default", json!({"maxInstances": 9}));
    pod.instance().await;
    assert_eq!(rig.launches(), 1);
}

#[tokio::test(start_paused = true)]
async fn policy_groups_are_in_place_at_the_start_and_follow_edits_across_a_restart() {
    let rig = Rig::new(json!({"securityGroups": [GROUP_DEFAULT]}));
    rig.set_policy(None);
    let pod = rig.submit(plain("p"));
    pod.waits_for("SecurityGroupsUnknown").await;
    assert_eq!(rig.launches(), 0);
    rig.set_policy(Some(vec!["sg-0f000000000000000"]));
    pod.waits_for("SecurityGroupsFailed").await;
    rig.set_policy(Some(vec![GROUP_WEB]));
    let instance = pod.instance().await;
    assert_eq!(instance.groups, [GROUP_AGENT, GROUP_WEB]);

    let rig = rig.restart().await;
    rig.fleet.find(plain("p").into(), &instance.id.parse().unwrap(), false).await.unwrap();
    for (policy, expected) in [
        (Some(vec![GROUP_DATABASE]), [GROUP_AGENT, GROUP_DATABASE]),
        (None, [GROUP_AGENT, GROUP_DATABASE]),
        (Some(vec![]), [GROUP_DEFAULT, GROUP_AGENT]),
    ] {
        rig.set_policy(policy);
        sleep(MINUTE).await;
        assert_eq!(rig.live()[0].groups, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn neuron_devices_choose_the_type() {
    let rig = Rig::new(json!({"instanceTypes": ["g5.*", "inf2.*", "m5.*"]}));
    for (name, devices, expected) in [("one", "1", "inf2.xlarge"), ("two", "2", "inf2.24xlarge")] {
        let submitted = rig.submit(pod(name, json!({}), json!({"aws.amazon.com/neuron": devices})));
        assert_eq!(submitted.instance().await.instance_type, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn launches_shrink_only_when_a_pause_has_not_ended_the_throttling() {
    for (throttles, is_one_launch) in [(1, true), (3, false)] {
        let rig = Rig::new(json!({}));
        rig.run("first").await;
        rig.ec2.inject(testkit::ec2::Fault::error("RequestLimitExceeded").on("RunInstances").times(throttles));
        futures::future::join_all((0..40).map(|index| rig.submit(plain(&format!("p{index}"))).instance())).await;
        let launches = rig.launches() - 1 - throttles;
        assert_eq!(launches == 1, is_one_launch, "{launches} launches after {throttles} throttles");
    }
}

#[tokio::test(start_paused = true)]
async fn streams_of_pods_of_three_sizes_take_turns_at_the_launch_calls() {
    let (rig, mut pods) = (Rig::new(json!({})), Vec::new());
    for n in 0..600 {
        let requests = json!({"memory": (["1Gi", "10Gi", "20Gi"][n % 3])});
        let (pod, start) = (rig.submit(pod(&format!("p{n}"), json!({}), requests)), Instant::now());
        pods.push(tokio::spawn(async move { (pod.instance().await, start.elapsed()).1 }));
        sleep(SECOND / 50).await;
    }
    // A boot of three seconds, and at most two rounds of launches.
    let longest = futures::future::try_join_all(pods).await.unwrap().into_iter().max().unwrap();
    assert!(longest < 6 * SECOND, "{longest:?}");
}

#[tokio::test(start_paused = true)]
async fn a_claim_of_an_earlier_process_is_resumed_only_if_its_instance_still_runs() {
    for has_ended in [false, true] {
        let rig = Rig::new(json!({}));
        let first = rig.run("p").await;
        sleep(MINUTE).await;
        rig.unrecord("p");
        let rig = rig.restart().await;
        sleep(SECOND).await;
        if has_ended {
            rig.ec2.kill(&first.id).unwrap();
        }
        assert_eq!(rig.run("p").await.id != first.id, has_ended);
    }
}
