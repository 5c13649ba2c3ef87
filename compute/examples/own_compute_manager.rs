//! Runs each pod of the node `own-machines` on a machine that a program of yours makes, with libvirt for instance.
//!
//! ```sh
//! cargo run --example own_compute_manager --no-default-features -- ./machines '{"port": 9440}'
//! ```
//!
//! The second argument holds the `agent` settings. The program is called in three ways, each with a pod's UID:
//!
//! - `machines launch UID` makes the pod's machine unless it has one, and runs standard input there as root.
//! - `machines find UID` prints `ID ADDRESS` while that machine may be running. An id begins with `i-`.
//! - `machines terminate UID` ends it, if there is one.
//!
//! A real manager also collects the machines of pods that were deleted while it was down.

use std::process::Stdio;
use std::sync::Arc;

use async_trait::async_trait;
use compute::agent::{AuthoritySecrets, GrpcAgents};
use compute::archive::LogArchive;
use compute::boot_script::{self, Runtime};
use compute::{InstancePods, fleet::AgentSettings};
use k8s_openapi::api::core::v1::Pod;
use provider_core::kubelet::{Kubelet, KubeletSettings};
use provider_core::{
    BoxError, ComputeError, ComputeManager, Instance, InstanceId, PodUid, Presence, Progress, VirtualNode,
};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::oneshot;

#[derive(Clone)]
struct Machines {
    program: String,
    boot_script: String,
}

impl Machines {
    async fn call(&self, verb: &str, pod: &PodUid, input: &str) -> Result<String, BoxError> {
        let mut command = Command::new(&self.program);
        let mut child = command.args([verb, pod.as_str()]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        child.stdin.take().ok_or("it has no standard input")?.write_all(input.as_bytes()).await?;
        let output = child.wait_with_output().await?;
        if !output.status.success() {
            return Err(format!("{} {verb} ended with {}", self.program, output.status).into());
        }
        Ok(String::from_utf8(output.stdout)?)
    }

    async fn of(&self, pod: &PodUid) -> Result<Option<Instance>, BoxError> {
        match self.call("find", pod, "").await?.trim().split_once(' ') {
            Some((id, address)) => Ok(Some(Instance::new(id.parse()?, address.parse()?))),
            None => Ok(None),
        }
    }

    async fn launch(&self, pod: &PodUid) -> Result<Instance, BoxError> {
        self.call("launch", pod, &self.boot_script).await?;
        Ok(self.of(pod).await?.ok_or("the new machine is not found")?)
    }
}

fn failed(error: impl Into<BoxError>) -> ComputeError {
    ComputeError::Cloud(error.into())
}

#[async_trait]
impl ComputeManager for Machines {
    /// `InstancePods` waits for the agent to boot, and gives it the pod.
    async fn obtain(&self, pod: Arc<Pod>, _: Progress) -> Result<Instance, ComputeError> {
        let (machines, uid, (reply, launched)) = (self.clone(), PodUid::of(&pod).map_err(failed)?, oneshot::channel());
        // The caller may stop waiting at any time, and the machine must not be left running then.
        tokio::spawn(async move {
            if reply.send(machines.launch(&uid).await).is_err()
                && let Err(error) = machines.call("terminate", &uid, "").await
            {
                eprintln!("the machine of pod {uid} is left running: {error}");
            }
        });
        launched.await.map_err(failed)?.map_err(failed)
    }

    async fn find(&self, pod: Arc<Pod>, id: &InstanceId, _fresh: bool) -> Result<Presence, ComputeError> {
        let found = self.of(&PodUid::of(&pod).map_err(failed)?).await.map_err(failed)?.filter(|it| it.id == *id);
        Ok(found.map_or_else(|| Presence::Ended(format!("machine {id} is gone")), Presence::Running))
    }

    async fn release(&self, pod: &PodUid, id: &InstanceId) -> Result<(), ComputeError> {
        if self.of(pod).await.map_err(failed)?.is_some_and(|instance| instance.id == *id) {
            self.call("terminate", pod, "").await.map_err(failed)?;
        }
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let [_, program, agent] =
        <[String; 3]>::try_from(Vec::from_iter(std::env::args())).map_err(|_| "expected PROGRAM AGENT_SETTINGS")?;
    let (agent, node): (AgentSettings, _) = (serde_json::from_str(&agent)?, VirtualNode::new("own-machines"));
    let client = kube::Client::try_default().await?;
    let authority =
        AuthoritySecrets::new(kube::Api::default_namespaced(client.clone()), "own-machines-ca").load().await?;
    let boot_script = boot_script::render(&agent, authority.certificate_pem(), &node, Runtime::Container, None)?;
    let (machines, agents) = (Machines { program, boot_script }, GrpcAgents::builder(authority).build()?);
    let pods =
        InstancePods::builder(Arc::new(machines), Arc::new(agents), LogArchive::in_memory()).agent_port(agent.port);
    Kubelet::new(client, Arc::new(pods.build()), KubeletSettings::default()).node(node).run().await;
    Ok(())
}
