//! Volumes under a real kernel's NVMe driver and NFS client.

use serde_json::{Value, json};

use super::space;
use crate::harness::pods::{IDLE, condition, instance, pod};
use crate::volumes::{bind, claim, mounting, volume_of};

/// The instance is its own server, as the sandbox has no other.
const NFS_SERVER: &str = "mkdir -p /srv/share; mount -t tmpfs share /srv/share; mkdir /srv/share/a /srv/share/b
    echo served >/srv/share/a/file; modprobe nfsd; mountpoint -q /proc/fs/nfsd || mount -t nfsd nfsd /proc/fs/nfsd
    exportfs -o rw,fsid=0,no_root_squash,insecure 127.0.0.1:/srv/share; rpc.mountd -N3; rpc.nfsd -N3 --grace-time 10";

#[tokio::test]
#[ignore = "make test-vm"]
async fn an_nvme_device_is_found_by_its_serial_and_nfs_is_mounted() {
    let space = space().await;
    space.apply(claim("data", json!({}))).await;
    let attributes = json!({"encryptInTransit": "false", "mounttargetip": "127.0.0.1"});
    let efs = json!({"driver": "efs.csi.aws.com", "volumeHandle": "fs-0123:/b", "volumeAttributes": attributes});
    bind(&space, "efs", json!({"csi": efs})).await;
    let mut spec = mounting(IDLE);
    for volume in [
        json!({"name": "nfs", "nfs": {"server": "127.0.0.1", "path": "/a", "readOnly": true}}),
        json!({"name": "efs", "persistentVolumeClaim": {"claimName": "efs"}}),
    ] {
        let mount = json!({"name": volume["name"], "mountPath": volume["name"]});
        spec["containers"][0]["volumeMounts"].as_array_mut().unwrap().push(mount);
        spec["volumes"].as_array_mut().unwrap().push(volume);
    }
    space.apply(pod("p", spec)).await;
    let is_placed = |pod: &Value| condition(pod, "solopod.io/Placed")["status"] == "True";
    let id = instance(&space.pod_where("p", "get an instance", is_placed).await);
    space.on_machine(&id, NFS_SERVER).await;
    space.ready("p").await;

    let device = space.exec("p", "awk '$2 == \"/data\" { print $1 }' /proc/mounts | cut -d/ -f3").await;
    let serial = space.on_machine(&id, &format!("cat /sys/block/{}/device/serial", device.trim())).await;
    assert!(device.starts_with("nvme"), "{device}");
    assert_eq!(serial.trim(), volume_of(&space, "data").await.id.replace('-', ""));

    let script = "cat /nfs/file; touch /nfs/new 2>/dev/null || echo refused; echo written >/efs/file";
    assert_eq!(space.exec("p", script).await, "served\nrefused\n");
    assert_eq!(space.on_machine(&id, "cat /srv/share/b/file").await, "written\n");
}
