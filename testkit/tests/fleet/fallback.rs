//! Shortages, quotas and permissions.

use std::collections::BTreeSet;

use serde_json::json;
use testkit::ec2::account::{SUBNETS, ZONES};
use testkit::ec2::{CapacityPool, Market};
use tokio::time::sleep;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_sold_out_type_is_skipped_for_a_few_minutes_and_each_try_has_its_own_token() {
    let rig = Rig::new(json!({"instanceTypes": ["m6i.large", "m5.large"]}));
    let preferred = CapacityPool::all().instance_type("m6i.large");
    rig.ec2.set_capacity(preferred.clone(), Some(0));
    assert_eq!(rig.run("a").await.instance_type, "m5.large");
    let tokens: BTreeSet<_> =
        rig.ec2.calls().iter().filter_map(|call| call.params.get("ClientToken").cloned()).collect();
    assert_eq!((tokens.len(), rig.launches()), (4, 4));

    rig.ec2.set_capacity(preferred, None);
    assert_eq!((&*rig.run("b").await.instance_type, rig.launches()), ("m5.large", 5));
    sleep(3 * MINUTE).await;
    assert_eq!(rig.run("c").await.instance_type, "m6i.large");
}

#[tokio::test(start_paused = true)]
async fn another_zone_comes_before_another_type() {
    let rig = Rig::new(json!({}));
    rig.ec2.set_capacity(CapacityPool::all().zone(ZONES[0]), Some(0));
    rig.ec2.set_address_limit(SUBNETS[1], Some(0)).unwrap();
    let instance = rig.run("a").await;
    assert_eq!((&*instance.zone, &*instance.instance_type), (ZONES[2], "m5.large"));

    rig.ec2.set_address_limit(SUBNETS[2], Some(1)).unwrap();
    let pod = rig.submit(plain("b"));
    pod.waits_for("SubnetFull").await;
    rig.ec2.set_address_limit(SUBNETS[1], None).unwrap();
    assert_eq!(pod.instance().await.zone, ZONES[1]);
}

#[tokio::test(start_paused = true)]
async fn spot_falls_back_to_on_demand_only_where_the_class_allows() {
    let rig = Rig::new(json!({"market": "Spot", "instanceTypes": ["m5.large"]}));
    assert_eq!(rig.run("a").await.market, Market::Spot);
    rig.ec2.set_capacity(CapacityPool::all().market(Market::Spot), Some(0));
    let pod = rig.submit(plain("b"));
    assert!(pod.waits_for("InsufficientCapacity").await.contains("no Spot m5.large in us-east-1"));
    assert_eq!(rig.class_status("InsufficientCapacity").await.pending, 1);
    rig.set_class("default", json!({"market": "SpotThenOnDemand", "instanceTypes": ["m5.large"]}));
    assert_eq!(pod.instance().await.market, Market::OnDemand);
}

#[tokio::test(start_paused = true)]
async fn a_quota_and_a_permission_are_named_and_asked_about_once_a_minute() {
    let rig = Rig::new(json!({}));
    rig.ec2.configure(|settings| settings.denied_actions.extend(["RunInstances".into()]));
    let pod = rig.submit(plain("p"));
    assert!(pod.waits_for("PermissionDenied").await.contains("ec2:RunInstances"));
    rig.ec2
        .configure(|settings| (settings.denied_actions, settings.quotas.on_demand_vcpus) = (BTreeSet::new(), Some(0)));
    assert!(pod.waits_for("QuotaExceeded").await.contains("Running On-Demand instances"));
    let before = rig.launches();
    sleep(10 * MINUTE).await;
    assert!(rig.launches() - before <= 11, "{}", rig.launches());
    rig.ec2.configure(|settings| settings.quotas.on_demand_vcpus = None);
    pod.instance().await;
    rig.class_status("Ready").await;
}

#[tokio::test(start_paused = true)]
async fn an_image_that_does_not_exist_is_named() {
    let rig = Rig::new(json!({"images": {"amd64": "ami-0f000000000000000"}}));
    let pod = rig.submit(plain("p"));
    assert!(pod.waits_for("CloudRefused").await.contains("ami-0f000000000000000"));
    rig.set_class("default", json!({}));
    pod.instance().await;
    assert_eq!(rig.launches(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_type_or_a_subnet_that_a_policy_denies_is_passed_over() {
    let rig = Rig::new(json!({"instanceTypes": ["m6i.large", "m5.large"]}));
    rig.ec2.configure(|settings| {
        settings.denied_resources.extend(["m6i.large", SUBNETS[0], SUBNETS[1]].map(String::from))
    });
    let instance = tokio::time::timeout(MINUTE, rig.run("p")).await.unwrap();
    assert_eq!((&*instance.instance_type, &*instance.zone), ("m5.large", ZONES[2]));
}
