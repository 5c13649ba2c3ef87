//! An edit of a large ConfigMap that many pods mount.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde_json::{from_value, json};
use tokio::time::sleep;

use super::report::Report;
use super::scale::{CONTROLLER, no_op_sandbox};
use super::workload::{Workspace, apply, idle_pod, is_ready};
use super::{finish, processes};

const PODS: usize = 150;
const BYTES: usize = 1_000_000;
const TO_SETTLE: Duration = Duration::from_secs(10);
/// Sets each process's peak memory to what it has now.
const RESET_PEAKS: &str = "for p in /proc/[0-9]*; do echo 5 >$p/clear_refs; done 2>/dev/null";

pub async fn edit(report: &mut Report) -> Result<()> {
    let sandbox = no_op_sandbox(&[]).await?;
    let client = sandbox.client().await?;
    let mut space = Workspace::create(&client).await?;
    let namespace = space.namespace.clone();
    let fill = async |letter: &str| {
        apply::<ConfigMap>(&client, &namespace, "large", json!({"data": {"file": letter.repeat(BYTES)}})).await
    };
    fill("a").await?;
    for number in 0..PODS {
        let mut pod = idle_pod(&format!("pod-{number}"), Some("solopod"))?;
        let spec = pod.spec.get_or_insert_default();
        spec.volumes = from_value(json!([{"name": "large", "configMap": {"name": "large"}}]))?;
        spec.containers[0].volume_mounts = from_value(json!([{"name": "large", "mountPath": "/large"}]))?;
        space.pods.create(&Default::default(), &pod).await?;
    }
    let mut ready = BTreeSet::new();
    space.follow(|pod| is_ready(pod) && ready.insert(pod.name_any()) && ready.len() == PODS).await?;
    sleep(TO_SETTLE).await;
    sandbox.exec(CONTROLLER, &["sh", "-c", RESET_PEAKS]).await?;
    let before = processes::in_sandbox(&sandbox, CONTROLLER, "node-agent").await?.resident_mib;
    fill("b").await?;
    sleep(TO_SETTLE).await;
    let more = processes::in_sandbox(&sandbox, CONTROLLER, "node-agent").await?.peak_mib - before;
    let figure = format_args!("{more:.0} MiB over {before:.0}");
    report.row("An edit of 1 MB that 150 pods mount: node-agent's peak", figure, "at most 20 MiB", more <= 20.0);
    finish(sandbox)
}
