//! Limits, and figures of use.

use serde_json::{Value, json};

use super::support::*;
use crate::harness::TestNamespace;
use crate::harness::pods::{IDLE, condition, pod, spec, with};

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
async fn a_container_is_resized_in_place_while_its_instance_has_room() {
    let space = TestNamespace::new().await;
    let limits = |cpu, memory| json!({"resources": {"requests": {"cpu": cpu, "memory": memory}, "limits": {"cpu": cpu, "memory": memory}}});
    let resize = async |cpu, memory| {
        let patch = json!({"spec": {"containers": [with(json!({"name": "main"}), limits(cpu, memory))]}});
        space.kubectl(&["patch", "pod", "app", "--subresource=resize", "--patch", &patch.to_string()]).await;
    };
    let in_force = async || {
        let files = "cpu.max cpu/cpu.cfs_quota_us memory.max memory/memory.limit_in_bytes";
        space.exec("app", &format!("cd /sys/fs/cgroup; cat {files} 2>&- | cut -d' ' -f1")).await
    };
    let shows = |pod: &Value| status(pod, "main")["resources"] == limits("300m", "96Mi")["resources"];
    space.start("app", spec_of([shell("main", IDLE, limits("100m", "64Mi"))], json!({}))).await;

    resize("300m", "96Mi").await;
    space.pod_where("app", "grow", |pod| shows(pod) && condition(pod, "PodResizeInProgress").is_null()).await;
    assert_eq!(in_force().await, "30000\n100663296\n");

    resize("300m", "900Gi").await;
    let refused = |pod: &Value| condition(pod, "PodResizePending")["reason"] == "Infeasible";
    let pod = space.pod_where("app", "refuse to grow", refused).await;
    assert!(shows(&pod) && restarts(&pod, "main") == 0, "{pod:#}");
    assert_eq!(in_force().await, "30000\n100663296\n");

    resize("300m", "96Mi").await;
    space.pod_where("app", "drop the condition", |pod| condition(pod, "PodResizePending").is_null()).await;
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
