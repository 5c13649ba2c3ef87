//! What befalls one instance.

use serde_json::{Value, json};
use testkit::sandbox::Fault;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{always, assert_undisturbed, steady};
use crate::harness::TestNamespace;
use crate::harness::pods::{IDLE, condition, container, first, instance, is_ready, spec, with};

fn has_restarted(pod: &Value) -> bool {
    first(pod)["restartCount"] == 1 && is_ready(pod)
}

fn assert_lost(pod: &Value) {
    let end = &first(pod)["state"]["terminated"];
    assert_eq!((&end["exitCode"], &end["reason"]), (&json!(137), &json!("ContainerStatusUnknown")));
}

/// A spec whose container sees the instance's `/var/tmp` at `/host`.
fn with_host_dir(script: &str) -> Value {
    let main = with(container("main", script), json!({"volumeMounts": [{"name": "host", "mountPath": "/host"}]}));
    let volume = json!({"name": "host", "hostPath": {"path": "/var/tmp", "type": "DirectoryOrCreate"}});
    with(spec(""), json!({"containers": [main], "volumes": [volume]}))
}

#[tokio::test]
async fn a_killed_agent_loses_no_container_log_line_or_exit_code() {
    let space = TestNamespace::new().await;
    let script = "seq 500; until test -e /host/go; do sleep 0.02; done; seq 501 1000; exit 7";
    let (steady, counter) =
        tokio::join!(space.start("steady", steady()), space.start("counter", with_host_dir(script)));

    for pod in [&steady, &counter] {
        space.sandbox.inject(Fault::KillVmAgent { instance: instance(pod) }).await.unwrap();
    }
    space.on_machine(&instance(&counter), "touch /var/tmp/go").await;

    let counter = space.ended("counter", "Failed").await;
    assert_eq!(first(&counter)["state"]["terminated"]["exitCode"], 7);
    assert_eq!(space.logs("counter").await, (1..=1000).map(|line| format!("{line}\n")).collect::<String>());
    let answers = async || (space.try_kubectl(&["exec", "steady", "--", "true"], b"").await.code == 0).then_some(());
    space.eventually("the agent to return", answers).await;
    assert_undisturbed(&space, &steady).await;
}

#[tokio::test]
async fn a_reboot_restarts_what_should_restart_and_nothing_else() {
    let space = TestNamespace::new().await;
    let (again, once) =
        tokio::join!(space.start("again", steady()), space.start("once", spec(&format!("echo ran; {IDLE}"))));
    space.eventually("the first line", async || (space.logs("once").await == "ran\n").then_some(())).await;

    for pod in [&again, &once] {
        space.sandbox.inject(Fault::RebootInstance { instance: instance(pod) }).await.unwrap();
    }

    assert_eq!(instance(&space.pod_where("again", "restart", has_restarted).await), instance(&again));
    let once = space.ended("once", "Failed").await;
    assert_lost(&once);
    assert_eq!((&first(&once)["restartCount"], space.logs("once").await.as_str()), (&json!(0), "ran\n"));
}

#[tokio::test]
async fn a_lost_instance_fails_a_run_once_pod_and_moves_a_bare_one() {
    let space = TestNamespace::new().await;
    let print_address = format!("echo $IP; {IDLE}");
    let address = json!({"env": [{"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}]});
    let mover = with(always(""), json!({"containers": [with(container("main", &print_address), address)]}));
    let (mover, once) = tokio::join!(space.start("mover", mover), space.start("once", spec(IDLE)));

    for pod in [&mover, &once] {
        space.sandbox.inject(Fault::KillInstance { instance: instance(pod) }).await.unwrap();
    }

    let once = space.ended("once", "Failed").await;
    assert_lost(&once);
    assert_eq!([&once["status"]["reason"], &condition(&once, "DisruptionTarget")["status"]], ["InstanceLost", "True"]);
    let moved = space.pod_where("mover", "move", has_restarted).await;
    assert_ne!(instance(&moved), instance(&mover));
    assert_eq!(first(&moved)["lastState"]["terminated"]["exitCode"], 137);
    assert_eq!(space.exec("mover", "printf $IP").await, moved["status"]["podIP"]);
    space.warning("mover", &instance(&mover)).await;
}

#[tokio::test]
async fn a_full_disk_is_named_and_the_pod_starts_once_there_is_room() {
    let space = TestNamespace::new().await;
    let before = space.start("full", steady()).await;
    let shrink = "cd /var/lib/solopod/images/v1; folders=$(echo */); mount -t tmpfs -o size=64k small $PWD; cd $PWD; mkdir $folders";
    space.on_machine(&instance(&before), shrink).await;

    space.kubectl(&["set", "image", "pod/full", "main=sandbox.test/multi:1"]).await;

    space.pod_where("full", "blame the disk", |pod| pod["status"].to_string().contains("No space left")).await;
    space.on_machine(&instance(&before), "mount -o remount,size=64m /var/lib/solopod/images/v1").await;
    space.pod_where("full", "start on the new image", has_restarted).await;
}

#[tokio::test]
async fn a_log_reader_that_stalls_delays_nobody() {
    let space = TestNamespace::new().await;
    let flood = format!("yes $(seq 200 | tr -d '\\n') | head -c 30000000; touch /tmp/done; {IDLE}");
    let flooder = space.start("flood", always(&flood)).await;
    let mut reader = space.command(&["logs", "--follow", "flood"]).spawn().unwrap();
    let mut lines = BufReader::new(reader.stdout.take().unwrap()).lines();
    lines.next_line().await.unwrap().unwrap();

    space.exec("flood", "until test -e /tmp/done; do sleep 0.1; done").await;
    assert_eq!(space.output("other", spec("echo prompt")).await, "prompt\n");
    space.delete("flood").await;
    space.terminated(&instance(&flooder)).await;
}
