//! What a pod finds on its volume.

use super::*;
use crate::harness::pods::{IDLE, instance, pod};

#[tokio::test]
async fn xfs_has_its_options_group_and_sub_paths_grows_while_mounted_and_is_in_the_stats() {
    let space = TestNamespace::new().await;
    let class = json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": space.name},
        "provisioner": "ebs.csi.aws.com", "volumeBindingMode": "Immediate", "allowVolumeExpansion": true,
        "parameters": {"csi.storage.k8s.io/fstype": "xfs"}, "mountOptions": ["noatime"],
    });
    create(&space, class).await;
    space.apply(claim("data", json!({"storageClassName": space.name}))).await;
    let volume = volume_of(&space, "data").await;
    let mut spec = with(mounting(IDLE), json!({"securityContext": {"runAsUser": 1001, "fsGroup": 2002}}));
    let mounts = spec["containers"][0]["volumeMounts"].as_array_mut().unwrap();
    mounts.push(json!({"name": "data", "mountPath": "/part", "subPath": "a/b"}));
    mounts.push(json!({"name": "data", "mountPath": "/fixed", "readOnly": true}));
    let running = space.start("p", spec).await;

    assert_eq!(space.sandbox.snapshot().await.unwrap().instances[&instance(&running)].zone, volume.zone);
    let mount = space.exec("p", "grep ' /data ' /proc/mounts").await;
    assert!([" xfs ", "noatime", "nouuid"].iter().all(|word| mount.contains(word)), "{mount}");
    let script =
        "echo one >/part/file; stat -c %u:%g /data/a/b/file; cat /fixed/a/b/file; touch /fixed/new 2>&1 || true";
    assert_eq!(space.exec("p", script).await, "1001:2002\none\ntouch: /fixed/new: Read-only file system\n");

    assert!(mebibytes_at_data(&space, "p").await <= 1024);
    grow(&space, "data", "3Gi").await;
    assert!(mebibytes_at_data(&space, "p").await > 2900);

    let summary = space.kubectl(&["get", "--raw", "/api/v1/nodes/solopod/proxy/stats/summary"]).await;
    let summary: Value = serde_json::from_str(&summary).unwrap();
    let own = summary["pods"].as_array().unwrap().iter().find(|it| it["podRef"]["namespace"] == space.name).unwrap();
    let stats = &own["volume"][0];
    assert_eq!((&stats["name"], &stats["pvcRef"]), (&json!("data"), &json!({"name": "data", "namespace": space.name})));
    assert!(stats["capacityBytes"].as_u64() > Some(2900 << 20) && stats["usedBytes"].as_u64() > Some(0), "{stats}");

    // The pin of a sub-path is a mount too, and would keep the volume from being detached.
    space.delete("p").await;
    assert_eq!(space.output("reader", mounting("cat /data/a/b/file")).await, "one\n");
}

#[tokio::test]
async fn a_raw_device_keeps_its_bytes_and_is_never_formatted() {
    let space = TestNamespace::new().await;
    space.apply(claim("raw", json!({"volumeMode": "Block"}))).await;
    let write = "test -b /dev/disk && echo rows | dd of=/dev/disk bs=4096 seek=3 2>/dev/null";
    space.output("writer", with_device(write)).await;

    bind(&space, "data", ebs(&volume_of(&space, "raw").await.id)).await;
    space.apply(pod("mounter", mounting("true"))).await;
    space
        .warning("mounter", "not formatted or mounted: it has no file system that can be read, and is not blank")
        .await;
    space.delete("mounter").await;

    let mut reader =
        with_device("head -c 1048576 /dev/disk | tr -d '\\0'; { echo >/dev/disk; } 2>/dev/null || echo refused");
    reader["volumes"][0]["persistentVolumeClaim"]["readOnly"] = json!(true);
    assert_eq!(space.output("reader", reader).await, "rows\nrefused\n");
}

#[tokio::test]
async fn a_file_system_that_cannot_be_repaired_holds_its_pod_up() {
    let space = TestNamespace::new().await;
    space.apply(claim("data", json!({}))).await;
    space.output("writer", mounting("echo rows >/data/file")).await;
    bind(&space, "raw", with(ebs(&volume_of(&space, "data").await.id), json!({"volumeMode": "Block"}))).await;
    // The group descriptors follow the superblock.
    space.output("vandal", with_device("dd if=/dev/urandom of=/dev/disk bs=4096 seek=1 count=1")).await;

    space.apply(pod("p", mounting("cat /data/file"))).await;

    space.warning("p", "not formatted or mounted: its file system is damaged").await;
}
