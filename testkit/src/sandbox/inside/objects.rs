//! What the sandbox puts in the cluster before `node-agent` starts.

use std::process::Stdio;

use anyhow::{Result, ensure};
use futures::{StreamExt, future};
use k8s_openapi::api::core::v1::Node;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use provider_core::cluster::NodeWaiter;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::{dns, provisioner, replica};
use crate::control_plane::ControlPlane;
use crate::sandbox::layout::SandboxDir;
use crate::tools;

/// The account that `node-agent manifests` makes.
pub const SERVICE_ACCOUNT: &str = "solopod";

/// The custom resource definitions, service account and RBAC rules, as YAML.
pub fn node_agent_manifests(dir: &SandboxDir) -> Result<String> {
    let output =
        replica::node_agent()?.args(["manifests", "--shared-crds", "--config"]).arg(dir.settings(0)).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim_end());
    Ok(String::from_utf8(output.stdout)?)
}

pub async fn install(plane: &ControlPlane, namespace: &str, manifests: &str) -> Result<()> {
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}});
    // The API server takes half a minute to enforce an admission policy that is older than the kind that it reads.
    let (policies, rest): (Vec<_>, Vec<_>) =
        manifests.split("---\n").partition(|object| object.contains("\nkind: ValidatingAdmissionPolicy"));
    let own = [namespace].into_iter().chain(dns::manifests()).chain(provisioner::manifests());
    let all = format!("{}---\n{}", String::from_iter(own.map(|it| format!("---\n{it}\n"))), rest.join("---\n"));
    // The API server checks the fields; the client's own check would first download every schema.
    let apply = "apply --server-side --validate=false --filename=-";
    kubectl(plane, apply, &all).await?;
    kubectl(plane, "wait --for=condition=Established --timeout=120s crd --all", "").await?;
    if policies.is_empty() { Ok(()) } else { kubectl(plane, apply, &policies.join("---\n")).await }
}

async fn kubectl(plane: &ControlPlane, arguments: &str, input: &str) -> Result<()> {
    let mut command = tokio::process::Command::new(tools::find("kubectl")?);
    command.env_clear().env("KUBECONFIG", plane.kubeconfig()).env("HOME", plane.kubeconfig().with_file_name("home"));
    command.args(arguments.split(' ')).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // If it has ended early, its own message says more than the broken pipe.
        let _ = stdin.write_all(input.as_bytes()).await;
    }
    let output = child.wait_with_output().await?;
    ensure!(output.status.success(), "kubectl {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// Waits until these nodes are ready, and the controller manager has lifted the taints that say otherwise.
pub async fn nodes_ready(client: &Client, names: &[&str]) -> Result<()> {
    let wanted: Vec<_> = names.iter().map(|name| name.to_string()).collect();
    let is_usable = move |node: &Node| {
        let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        wanted.contains(&node.name_any()) && !taints.any(|taint| taint.key == "node.kubernetes.io/not-ready")
    };
    NodeWaiter::new(client.clone()).filter(is_usable).until_ready(names.len()).await?;
    Ok(())
}

/// Watches an object until `test` holds, through any failures of the watch.
pub async fn until<K>(api: Api<K>, name: &str, test: impl Fn(&K) -> bool) -> Result<()>
where
    K: Resource + Clone + DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    let versions = watcher::watch_object(api, name).default_backoff();
    let held = versions.any(|seen| future::ready(seen.ok().flatten().as_ref().is_some_and(&test))).await;
    ensure!(held, "the watch of {name} ended");
    Ok(())
}
