//! The death of the agent or of the instance, and a full disk.

use std::fs;

use vm_agent_proto::v1::RestartPolicy::{Always, Never};
use vm_agent_proto::v1::{Container, ContainerKind};

use crate::instance::{IDLE, Instance, UID, end, pod, shell};

#[tokio::test]
async fn a_killed_agent_loses_no_readiness_no_line_and_no_exit_code() {
    let script = "echo before; until test -e go; do sleep 0.05; done; echo after; touch gone; exit 42";
    let mut instance = Instance::running(Never, [shell(script)]).await;
    let before = instance.ready().await;
    instance.kill_agent().await;
    instance.start_agent().await;
    let after = instance.status_where(|_| true).await;
    assert_eq!((&after.containers, after.generation, &after.events), (&before.containers, 1, &before.events));
    assert!(after.sequence > before.sequence);

    instance.kill_agent().await;
    fs::write(instance.file("go"), "").unwrap();
    let script = format!("until test -e {}; do sleep 0.05; done", instance.file("gone").display());
    let mut wait = tokio::process::Command::new("/bin/sh");
    tokio::time::timeout(crate::instance::TIMEOUT, wait.args(["-c", &script]).kill_on_drop(true).status())
        .await
        .unwrap()
        .unwrap();
    instance.start_agent().await;
    assert_eq!(end(&instance.finished().await).exit_code, 42);
    assert_eq!(instance.log(false).await.unwrap(), "before\nafter\n");
}

#[tokio::test]
async fn an_agent_killed_during_a_start_runs_the_container_once() {
    let mut instance = Instance::running(Never, [shell("echo ran >>runs")]).await;
    instance.kill_agent().await;
    instance.start_agent().await;
    instance.sync_network().await;
    assert_eq!(end(&instance.finished().await).exit_code, 0);
    assert_eq!(fs::read_to_string(instance.file("runs")).unwrap(), "ran\n");
}

#[tokio::test]
async fn a_reboot_loses_a_run_once_container_for_good() {
    let mut instance = Instance::running(Never, [shell(IDLE)]).await;
    let before = instance.ready().await;
    instance.first_line().await;
    instance.reboot().await;
    let after = instance.status_where(|_| true).await;
    assert_eq!(
        (after.generation, end(&after).exit_code, end(&after).reason),
        (0, 137, "ContainerStatusUnknown".into())
    );
    assert!(after.sequence > before.sequence);

    instance.apply(pod(Never, [shell(IDLE)])).await.unwrap();
    let mut finished = instance.finished().await;
    // They come with the spec.
    finished.containers[0].resources = None;
    assert_eq!(finished.containers, after.containers);
    assert_eq!(instance.log(false).await.unwrap(), "up\n");
}

#[tokio::test]
async fn a_reboot_restarts_a_service_from_its_init_container() {
    let init = Container { name: "init".into(), kind: ContainerKind::Init.into(), ..shell("echo init >>runs") };
    let containers = [init, shell(&format!("echo app >>runs; {IDLE}"))];
    let mut instance = Instance::running(Always, containers.clone()).await;
    instance.ready().await;
    instance.first_line().await;
    instance.reboot().await;
    instance.apply(pod(Always, containers)).await.unwrap();
    instance.sync_network().await;

    let app = instance.ready().await.containers.remove(1);
    assert_eq!((app.restart_count, app.last.unwrap().exit_code), (1, 137));
    instance.first_line().await;
    assert_eq!(fs::read_to_string(instance.file("runs")).unwrap(), "init\napp\ninit\napp\n");
}

#[tokio::test]
async fn a_full_disk_evicts_the_pod_and_costs_no_exit_code() {
    let instance = Instance::boot_with_small_disk().await;
    instance.claim(UID).await.unwrap();
    let script = "trap 'exit 7' TERM; cat /dev/zero >../state/filler; sleep 3600 & wait";
    instance.apply(pod(Never, [shell(script)])).await.unwrap();
    let status = instance.finished().await;
    assert_eq!((status.failure.as_ref().unwrap().reason.as_str(), end(&status).exit_code), ("Evicted", 7));
    // A claim returns only when the whole record is on disk.
    instance.claim(UID).await.unwrap();
}
