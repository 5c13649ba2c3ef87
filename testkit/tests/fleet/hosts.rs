//! Mac instances on dedicated hosts.

use std::sync::Arc;

use compute::admin::Inventory;
use compute::ec2::SdkEc2;
use compute::tags;
use provider_core::{Architecture, OperatingSystem};
use serde_json::{Value, json};
use testkit::ec2::account::{IMAGE_MAC_ARM64, ZONES};
use testkit::ec2::{Fault, HostState, Simulator};
use tokio::time::{Instant, sleep};

use crate::rig::*;

fn mac_rig(hosts: Value) -> Rig {
    let mut settings = settings();
    (settings.nodes[0].os, settings.nodes[0].architecture) = (OperatingSystem::Darwin, Architecture::Arm64);
    settings.sweep_interval.0 = 10 * MINUTE;
    let class = json!({"images": {"arm64": IMAGE_MAC_ARM64}, "instanceTypes": ["mac2.metal"], "dedicatedHosts": hosts});
    Rig::with(settings, class)
}

fn allocated(rig: &Rig) -> usize {
    rig.ec2.snapshot().hosts.values().filter(|host| host.state != HostState::Released).count()
}

#[tokio::test(start_paused = true)]
async fn a_free_host_is_used_through_a_long_boot_and_a_scrub_and_none_is_bought_or_released() {
    let rig = mac_rig(json!({"matchTags": {"use": "ci"}}));
    rig.ec2.configure(|settings| settings.delays.boot = 20 * MINUTE);
    rig.ec2.add_host("mac2.metal", ZONES[0], &[("use", "desk")]).unwrap();
    rig.ec2.add_host("mac2.metal", ZONES[0], &[("use", "ci"), ("solopod.io/cluster", "other")]).unwrap();
    let pod = rig.submit(plain("a"));
    assert!(pod.waits_for("NoFreeHost").await.contains("maxAllocated"));
    let host = rig.ec2.add_host("mac2.metal", ZONES[2], &[("use", "ci")]).unwrap().id;
    let instance = pod.instance().await;
    assert_eq!((instance.host_id.as_ref(), rig.launches()), (Some(&host), 1));
    assert!(String::from_utf8_lossy(&instance.user_data).contains("--runtime process"));

    rig.delete("a").await;
    let (next, start) = (rig.submit(plain("b")), Instant::now());
    assert!(next.waits_for("HostScrubbing").await.contains(&host));
    assert_eq!(next.instance().await.host_id, Some(host));
    assert!(start.elapsed() < 72 * MINUTE);
    rig.delete("b").await;
    sleep(26 * HOUR).await;
    assert_eq!([rig.ec2.call_count("AllocateHosts"), rig.ec2.call_count("ReleaseHosts")], [0, 0]);
}

#[tokio::test(start_paused = true)]
async fn hosts_are_allocated_up_to_the_cap_and_released_when_idle_after_a_day() {
    let rig = mac_rig(json!({"maxAllocated": 2}));
    rig.ec2.inject(Fault::lost_reply().on("AllocateHosts").times(1));
    let [a, b, c] = ["a", "b", "c"].map(|name| rig.submit(plain(name)));
    assert_ne!(a.instance().await.host_id, b.instance().await.host_id);
    c.waits_for("NoFreeHost").await;
    assert_eq!(allocated(&rig), 2);
    drop(c);
    rig.delete("a").await;

    let rig = rig.restart().await;
    sleep(23 * HOUR).await;
    assert_eq!((allocated(&rig), rig.ec2.call_count("ReleaseHosts")), (2, 0));
    sleep(2 * HOUR).await;
    assert_eq!((allocated(&rig), rig.ec2.call_count("ReleaseHosts")), (1, 1));
    rig.delete("b").await;
    rig.remove_class("default");
    sleep(2 * HOUR).await;
    assert_eq!(allocated(&rig), 0);
}

#[tokio::test(start_paused = true)]
async fn one_pod_buys_one_host_however_late_it_is_listed() {
    let rig = mac_rig(json!({"maxAllocated": 5}));
    rig.ec2.configure(|settings| settings.delays.visibility = 2 * MINUTE);
    rig.run("a").await;
    assert_eq!(allocated(&rig), 1);
}

#[tokio::test(start_paused = true)]
async fn a_host_quota_is_named() {
    let rig = mac_rig(json!({"maxAllocated": 1}));
    rig.ec2.configure(|settings| settings.quotas.hosts = Some(0));
    assert!(rig.submit(plain("a")).waits_for("QuotaExceeded").await.contains("Running Dedicated Hosts"));
}

#[tokio::test(start_paused = true)]
async fn cleanup_reports_only_the_hosts_that_stay_even_after_a_lost_reply() {
    let ec2 = Simulator::default();
    let inventory = Inventory::new(Arc::new(SdkEc2::new(&ec2.client())), settings());
    let ours = [(tags::VERSION, "1"), (tags::CLUSTER, "test"), (tags::NODE, "node")];
    let idle = ec2.add_host("m5.large", ZONES[0], &ours).unwrap().id;
    ec2.inject(Fault::lost_reply().on("ReleaseHosts").times(1));
    assert_eq!(inventory.remove(&inventory.list().await.unwrap()).await, []);
    assert_eq!((ec2.snapshot().hosts[&idle].state, ec2.call_count("ReleaseHosts")), (HostState::Released, 2));

    let too_new = ec2.add_host("mac2.metal", ZONES[0], &ours).unwrap().id;
    let kept = inventory.remove(&inventory.list().await.unwrap()).await;
    assert_eq!(kept.iter().map(|(id, _)| id.to_string()).collect::<Vec<_>>(), [too_new]);
}
