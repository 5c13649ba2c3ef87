//! A pod cannot take its instance down.

use serde_json::{Value, json};

use super::space;
use crate::harness::TestNamespace;
use crate::harness::pods::{IDLE, first, instance, is_ready, spec, with};

/// Starts a pod with no limits that runs `script` when it is told to, and restarts whatever happens.
async fn unleash(space: &TestNamespace, script: &str) -> Value {
    let script = format!("echo up; until test -e /shm/go; do sleep 1; done; {script}; {IDLE}");
    let volumes = json!([{"name": "shm", "emptyDir": {"medium": "Memory"}}]);
    let mut spec = with(spec(&script), json!({"restartPolicy": "Always", "volumes": volumes}));
    spec["containers"][0]["volumeMounts"] = json!([{"name": "shm", "mountPath": "/shm"}]);
    let pod = space.start("greedy", spec).await;
    space.exec("greedy", "touch /shm/go").await;
    pod
}

/// The reason and the log both come from the agent, so it was still answering.
async fn assert_evicted(script: &str, resource: &str) {
    let space = space().await;
    let before = unleash(&space, script).await;
    let pod = space.ended("greedy", "Failed").await;
    assert_eq!(pod["status"]["reason"], "Evicted", "{:#}", pod["status"]);
    let message = pod["status"]["message"].as_str().unwrap();
    assert!(message.starts_with(&format!("The node was low on resource: {resource}. ")), "{message}");
    space.terminated(&instance(&before)).await;
    assert!(space.logs("greedy").await.starts_with("up\n"));
}

#[tokio::test]
#[ignore = "make test-vm"]
async fn using_all_memory_ends_in_an_oom_kill_of_the_container_alone() {
    let space = space().await;
    let id = instance(&unleash(&space, "rm /shm/go; tail /dev/zero").await);

    let pod = space.pod_where("greedy", "restart", |pod| first(pod)["restartCount"] == 1 && is_ready(pod)).await;

    assert_eq!(first(&pod)["lastState"]["terminated"]["reason"], "OOMKilled");
    // The pod's own limit did it, so the instance never ran short.
    let kills = space.on_machine(&id, "dmesg | grep -o 'constraint=[A-Z_]*' | sort -u").await;
    assert_eq!(kills, "constraint=CONSTRAINT_MEMCG\n");
    let agent =
        "systemctl show -P NRestarts solopod-agent; cat /proc/$(systemctl show -P MainPID solopod-agent)/oom_score_adj";
    assert_eq!(space.on_machine(&id, agent).await, "0\n-999\n");
    assert_eq!(space.exec("greedy", "cat /proc/1/oom_score_adj /proc/self/oom_score_adj").await, "500\n500\n");
}

#[tokio::test]
#[ignore = "make test-vm"]
async fn filling_a_memory_volume_ends_in_an_eviction() {
    assert_evicted("cat /dev/zero >/shm/filler", "memory").await;
}

#[tokio::test]
#[ignore = "make test-vm"]
async fn filling_the_disk_ends_in_an_eviction_although_the_containers_root_is_then_freed() {
    assert_evicted("dd if=/dev/zero of=/filler bs=1M || exit 1", "ephemeral-storage").await;
}

#[tokio::test]
#[ignore = "make test-vm"]
async fn filling_the_process_table_ends_in_an_eviction() {
    // A child that is never waited for keeps its id, and little memory.
    let leave_children = r#"(i=0; while test $i -lt 100; do sleep 2 & i=$((i+1)); done; exec sleep 3600) & sleep 2"#;
    assert_evicted(&format!("while true; do {leave_children}; done"), "pids").await;
}
