//! Limits, and figures of use.

use serde_json::{Value, json};

use super::support::*;
use crate::harness::TestNamespace;
use crate::harness::pods::{IDLE, pod, spec};

#[tokio::test]
async fn a_container_is_held_to_its_limits() {
    let space = TestNamespace::new().await;
    let limits = |limits| json!({"resources": {"limits": limits}});
    let containers = [
        shell(
            "quota",
            "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us 2>&-; true",
            limits(json!({"cpu": "500m"})),
        ),
        shell("greedy", "exec dd if=/dev/zero of=/dev/null bs=200M count=1", limits(json!({"memory": "32Mi"}))),
    ];
    space.apply(pod("limited", spec_of(containers, json!({})))).await;
    let pod = space.ended("limited", "Failed").await;
    assert_eq!((&end(&pod, "greedy")["reason"], &end(&pod, "greedy")["exitCode"]), (&json!("OOMKilled"), &json!(137)));
    assert_eq!(space.logs("limited").await.split_whitespace().next(), Some("50000"));
}

#[tokio::test]
async fn a_pod_that_writes_past_a_storage_limit_is_evicted() {
    let space = TestNamespace::new().await;
    let script = |path| format!("head -c 2000000 /dev/urandom > {path}; {IDLE}");
    let in_root = shell("main", &script("/file"), json!({"resources": {"limits": {"ephemeral-storage": "1Mi"}}}));
    let in_volume = shell("main", &script("/work/file"), json!({"volumeMounts": [mount("work", "/work")]}));
    let volumes = json!({"volumes": [{"name": "work", "emptyDir": {"sizeLimit": "1Mi"}}]});
    space.apply(pod("root", spec_of([in_root], json!({})))).await;
    space.apply(pod("volume", spec_of([in_volume], volumes))).await;
    for (name, cause) in [("root", "Container main exceeded"), ("volume", r#"EmptyDir volume "work" exceeds"#)] {
        let status = &space.ended(name, "Failed").await["status"];
        assert_eq!(status["reason"], "Evicted");
        assert_holds(text(&status["message"]), cause);
    }
}

#[tokio::test]
async fn a_pod_waits_for_a_gpu_that_the_instance_cannot_hand_over() {
    let space = TestNamespace::new().await;
    let main = shell("main", "true", json!({"resources": {"limits": {"nvidia.com/gpu": 1}}}));
    space.apply(pod("gpu", spec_of([main], json!({})))).await;
    assert_holds(&space.held_up("gpu", "main", "CreateContainerError").await, "no CDI spec");
}

#[tokio::test]
async fn the_summary_and_the_resource_metrics_show_what_a_container_uses() {
    const HELD: u64 = 24 << 20;
    let space = TestNamespace::new().await;
    space.start("holder", spec(&format!("head -c {HELD} /dev/zero > /dev/shm/held; {IDLE}"))).await;
    let read =
        async |path: &str| space.kubectl(&["get", "--raw", &format!("/api/v1/nodes/solopod/proxy/{path}")]).await;

    let full = async || {
        let summary: Value = serde_json::from_str(&read("stats/summary").await).unwrap();
        let pod = summary["pods"].as_array()?.iter().find(|pod| pod["podRef"]["namespace"] == space.name)?;
        Some(pod["containers"][0].clone()).filter(|main| main["memory"]["workingSetBytes"].as_u64() >= Some(HELD))
    };
    let main = space.eventually("the memory to show", full).await;
    assert_eq!(main["name"], "main");
    assert!(main["memory"]["workingSetBytes"].as_u64() < Some(2 * HELD), "{main}");
    assert!(main["cpu"]["usageCoreNanoSeconds"].as_u64() > Some(0), "{main}");

    let series =
        format!(r#"container_memory_working_set_bytes{{container="main",namespace="{}",pod="holder"}} "#, space.name);
    let sample = async || {
        let metrics = read("metrics/resource").await;
        metrics.lines().find_map(|line| line.strip_prefix(&series)?.split(' ').next()?.parse::<f64>().ok())
    };
    assert!(space.eventually("the metric", sample).await >= HELD as f64);
}
