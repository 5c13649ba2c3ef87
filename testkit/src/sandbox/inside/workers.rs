//! What `--workers` adds: ordinary nodes, and the job that gives their pods branch interfaces.

use anyhow::Result;
use futures::FutureExt;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};
use serde_json::{Value, json};

use super::settings::webhook;
use super::{Services, objects};
use crate::ec2::{InstanceSeed, Simulator, account};
use crate::sandbox::layout::SandboxDir;
use crate::workers;

/// It takes nine branches.
const INSTANCE_TYPE: &str = "m5.large";

/// `overlay` on top of the settings that workers need.
pub fn settings(dir: &SandboxDir, overlay: &Value) -> Result<Value> {
    let mut own = json!({
        "branches": {"enabled": true, "coolDown": "30s", "introspectionAddress": "0.0.0.0:22775"},
        "policies": {"vpc": account::VPC},
        "webhooks": webhook(dir, "webhooks", 9443)?,
    });
    // The overlay's other keys pass untouched, so that a null among them still removes a default.
    let mut all = if overlay.is_object() { overlay.clone() } else { json!({}) };
    if let Some(theirs) = overlay.get("securityGroups") {
        json_patch::merge(&mut own, theirs);
    }
    all["securityGroups"] = own;
    Ok(all)
}

/// Adds `worker-0` and so on, and waits until pods with security groups can be scheduled on them.
pub async fn start(client: &Client, ec2: &Simulator, count: u16, services: &mut Services) -> Result<()> {
    let names: Vec<_> = (0..count).map(|index| format!("worker-{index}")).collect();
    if names.is_empty() {
        return Ok(());
    }
    for (name, subnet) in names.iter().zip(account::SUBNETS.into_iter().cycle()) {
        let instance = ec2.add_instance(InstanceSeed::new(INSTANCE_TYPE).subnet(subnet).tag("Name", name))?;
        workers::register(client, workers::node(name, &instance)).await?;
    }
    services.spawn(workers::stand_in_for_kubelets(client.clone(), names.clone()).map(Ok));
    let has_trunk = |node: &Node| json!(node.status)["allocatable"][eni::POD_ENI_RESOURCE].is_string();
    for name in &names {
        objects::until(Api::all(client.clone()), name, has_trunk).await?;
    }
    objects::nodes_ready(client, &names.iter().map(String::as_str).collect::<Vec<_>>()).await
}
