//! Claims on simulated EBS volumes, which are real block devices with real file systems.

mod moving;
mod on_instance;
mod postgres;
mod refusals;

use serde_json::{Value, json};
use testkit::ec2::Volume;

use crate::harness::TestNamespace;
use crate::harness::pods::{spec, with};

pub fn claim(name: &str, fields: Value) -> Value {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": with(spec, fields)})
}

/// A pod's spec with the claim `data` at `/data`.
pub fn mounting(script: &str) -> Value {
    let mut spec =
        with(spec(script), json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}));
    spec["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    spec
}

/// The same with the claim `raw` as the device `/dev/disk`.
fn with_device(script: &str) -> Value {
    let mut spec =
        with(spec(script), json!({"volumes": [{"name": "raw", "persistentVolumeClaim": {"claimName": "raw"}}]}));
    spec["containers"][0]["volumeDevices"] = json!([{"name": "raw", "devicePath": "/dev/disk"}]);
    spec
}

async fn create(space: &TestNamespace, object: Value) {
    assert_eq!(space.try_kubectl(&["create", "-f", "-"], object.to_string().as_bytes()).await.stderr, "");
}

/// Binds the claim to a PersistentVolume that is made by hand.
pub async fn bind(space: &TestNamespace, claim_name: &str, source: Value) {
    let name = format!("{}-{claim_name}", space.name);
    let spec = json!({
        "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"},
        "claimRef": {"namespace": space.name, "name": claim_name},
    });
    let mode = source.get("volumeMode").cloned().unwrap_or(json!("Filesystem"));
    create(
        space,
        json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": with(spec, source)}),
    )
    .await;
    space.apply(claim(claim_name, json!({"storageClassName": "", "volumeName": name, "volumeMode": mode}))).await;
}

fn ebs(id: &str) -> Value {
    json!({"csi": {"driver": "ebs.csi.aws.com", "volumeHandle": id}})
}

pub async fn volume_of(space: &TestNamespace, claim: &str) -> Volume {
    let bound = space.until("v1", "PersistentVolumeClaim", claim, "bind", |it| it["status"]["phase"] == "Bound").await;
    let name = bound["spec"]["volumeName"].as_str().unwrap();
    let id = space.kubectl(&["get", "pv", name, "--output=jsonpath={.spec.csi.volumeHandle}"]).await;
    space.sandbox.snapshot().await.unwrap().volumes[&id].clone()
}

async fn grow(space: &TestNamespace, claim: &str, size: &str) {
    let patch = json!({"spec": {"resources": {"requests": {"storage": size}}}}).to_string();
    space.kubectl(&["patch", "pvc", claim, "--patch", &patch]).await;
    let has_grown = |it: &Value| it["status"]["capacity"]["storage"] == size && it["status"]["conditions"].is_null();
    space.until("v1", "PersistentVolumeClaim", claim, "grow", has_grown).await;
}

async fn mebibytes_at_data(space: &TestNamespace, pod: &str) -> u64 {
    space.exec(pod, "df -Pm /data | awk 'NR == 2 { print $2 }'").await.trim().parse().unwrap()
}

async fn ec2(space: &TestNamespace) -> aws_sdk_ec2::Client {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = testkit::ec2::sdk_config_for(listener.local_addr().unwrap());
    tokio::spawn(space.sandbox.clone().forward(listener, testkit::sandbox::EC2.into()));
    aws_sdk_ec2::Client::new(&config)
}
