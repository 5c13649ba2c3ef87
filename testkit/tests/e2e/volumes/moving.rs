//! One writer at a time.

use testkit::ec2::InstanceState;
use testkit::sandbox::Fault;

use super::*;
use crate::harness::Cluster;
use crate::harness::pods::{IDLE, condition, instance, pod};

async fn waits_for(space: &TestNamespace, name: &str, holder: &str) {
    let names_it = |pod: &Value| pod["status"]["message"].as_str().is_some_and(|message| message.contains(holder));
    let waiting = space.pod_where(name, "name the holder", names_it).await;
    assert_eq!(waiting["status"]["reason"], "VolumeInUse");
    assert_ne!(condition(&waiting, "solopod.io/Placed")["status"], "True");
}

#[tokio::test]
async fn a_second_pod_waits_for_the_first_and_reads_what_that_had_not_synced() {
    let space = TestNamespace::new().await;
    space.apply(claim("data", json!({}))).await;
    space.start("first", mounting("trap '' TERM; sleep 3600")).await;
    space.apply(pod("second", mounting("cat /data/file"))).await;
    waits_for(&space, "second", "is in use by pod first").await;

    space.exec("first", "echo unsynced >/data/file").await;
    space.kubectl(&["delete", "pod", "first", "--force", "--grace-period=0"]).await;

    space.ended("second", "Succeeded").await;
    assert_eq!(space.logs("second").await, "unsynced\n");
}

#[tokio::test]
async fn a_volume_is_detached_before_its_instance_goes_and_follows_a_pod_that_moves() {
    let cluster = Cluster::start(&["--warm", "3"]).await;
    let space = cluster.space().await;
    let warm: Vec<_> = cluster.launched().await.into_iter().map(|it| it.id).collect();
    space.apply(claim("data", json!({}))).await;
    let spec = with(mounting(&format!("echo start >>/data/starts; sync; {IDLE}")), json!({"restartPolicy": "Always"}));
    let first = instance(&space.start("p", spec).await);
    assert!(warm.contains(&first));
    let starts = async |count: usize| {
        let has_them = async || {
            let read = space.try_kubectl(&["exec", "p", "--", "sh", "-c", "sync; cat /data/starts"], b"").await;
            (read.stdout == "start\n".repeat(count)).then_some(())
        };
        space.eventually("another start", has_them).await;
    };
    starts(1).await;
    let status = crate::harness::node_agent(&cluster, &["status"]).await.stdout;
    assert!(status.contains(&volume_of(&space, "data").await.id), "{status}");

    cluster.inject(Fault::RebootInstance { instance: first.clone() }).await.unwrap();
    starts(2).await;
    cluster.inject(Fault::KillInstance { instance: first }).await.unwrap();
    starts(3).await;

    // While EC2 refuses to end the instance, only a detach can free the volume.
    let (action, code) = ("TerminateInstances".into(), "UnauthorizedOperation".into());
    cluster.inject(Fault::FailCall { action, code, times: 1000, after_effect: false }).await.unwrap();
    let last = instance(&space.ready("p").await);
    space.kubectl(&["delete", "pod", "p", "--wait=false"]).await;
    assert_eq!(space.output("next", mounting("cat /data/starts")).await, "start\n".repeat(3));
    assert_eq!(cluster.snapshot().await.unwrap().instances[&last].state, InstanceState::Running);
    drop(space);
    cluster.finish().await;
}

/// The calls to EC2 stand in for the CSI driver of an ordinary node.
#[tokio::test]
async fn a_volume_comes_from_an_ordinary_node_and_goes_back() {
    let space = TestNamespace::new().await;
    let ec2 = ec2(&space).await;
    // Any instance that the claim's pod does not have will do for the node.
    let node = instance(&space.start("node", spec(IDLE)).await);
    let zone = space.sandbox.snapshot().await.unwrap().instances[&node].zone.clone();
    let id = ec2.create_volume().availability_zone(zone).size(1).send().await.unwrap().volume_id.unwrap();
    let attach = ec2.attach_volume().volume_id(&id).instance_id(&node).device("/dev/xvdba");
    attach.clone().send().await.unwrap();
    bind(&space, "data", ebs(&id)).await;

    space.apply(pod("p", mounting(IDLE))).await;
    waits_for(&space, "p", &format!("is in use by instance {node}")).await;
    ec2.detach_volume().volume_id(&id).send().await.unwrap();
    space.ready("p").await;

    assert_eq!(attach.clone().send().await.unwrap_err().into_service_error().meta().code(), Some("VolumeInUse"));
    space.delete("p").await;
    space.eventually("the node's attachment", async || attach.clone().send().await.ok()).await;
    ec2.detach_volume().volume_id(&id).send().await.unwrap();
}
