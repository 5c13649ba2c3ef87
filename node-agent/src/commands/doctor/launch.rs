//! Runs one real pod, and checks each step of its life.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, DeleteParams, LogParams, PostParams};
use kube::{Api, Client};
use provider_core::pod::{is_terminal, node_name, recorded_containers, recorded_placement};
use provider_core::{CheckResult, InstanceId, error_chain};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, sleep, timeout};

use crate::commands::target;
use crate::connect;
use crate::settings::Settings;

const POLL: Duration = Duration::from_millis(250);
const SHORT: Duration = Duration::from_mins(1);
const LONG: Duration = Duration::from_mins(7);
const GREETING: &str = "hello from doctor";

#[derive(Args)]
pub struct LaunchArgs {
    /// Also runs one pod, which costs an instance for some minutes, and checks each step of its life.
    #[arg(long)]
    pub launch: bool,
    /// The image of that pod. It needs `sh` and `nslookup`.
    #[arg(
        long,
        default_value = "public.ecr.aws/docker/library/busybox:stable",
        value_name = "IMAGE",
        requires = "launch"
    )]
    image: String,
    /// The namespace of that pod.
    #[arg(long, default_value = "default", value_name = "NAMESPACE", requires = "launch")]
    pod_namespace: String,
    /// The InstanceClass of that pod, if not the default one.
    #[arg(long, value_name = "NAME", requires = "launch")]
    class: Option<String>,
}

struct Trial<'a> {
    pods: Api<Pod>,
    name: String,
    settings: &'a Settings,
}

pub async fn check(client: &Client, settings: &Settings, args: &LaunchArgs) -> Vec<CheckResult> {
    let name = format!("solopod-doctor-{:08x}", rand::random::<u32>());
    let (trial, mut all) =
        (Trial { pods: Api::namespaced(client.clone(), &args.pod_namespace), name, settings }, Vec::new());
    tokio::select! {
        biased;
        _ = tokio::signal::ctrl_c() => all.push(CheckResult::failed("launch", "it was interrupted", "run it again")),
        _ = trial.run(args, &mut all) => {}
    }
    let remedy = format!("run `kubectl -n {} delete pod {}`", args.pod_namespace, trial.name);
    step(&mut all, "removal", SHORT, &remedy, trial.remove()).await;
    all
}

/// `None` if it failed.
async fn step<T>(
    all: &mut Vec<CheckResult>,
    name: &str,
    limit: Duration,
    remedy: &str,
    work: impl Future<Output = Result<T>>,
) -> Option<T> {
    let (subject, began) = (format!("launch: {name}"), Instant::now());
    // The waits for the pod end a little sooner, and can say more.
    let outcome = timeout(limit + Duration::from_secs(10), work).await.context("it took too long").flatten();
    let time = format!("{:.1} s", began.elapsed().as_secs_f64());
    all.push(match &outcome {
        Ok(_) => CheckResult::passed(subject, time),
        Err(error) => CheckResult::failed(subject, format!("after {time}: {}", error_chain(&**error)), remedy),
    });
    outcome.ok()
}

impl Trial<'_> {
    async fn run(&self, args: &LaunchArgs, all: &mut Vec<CheckResult>) -> Option<()> {
        let remedy = "run this with the right to create pods, while a virtual node is Ready";
        step(all, "scheduling", SHORT, remedy, self.create(args)).await?;
        let placed = self.until(LONG, |pod| recorded_placement(pod)?.parse::<InstanceId>().ok());
        let instance = step(all, "boot", LONG, "see the reason in docs/troubleshooting.md", placed).await?;
        let running = self.until(LONG, |pod| recorded_containers(pod).any(|it| it.ready).then_some(()));
        step(all, "pull and start", LONG, "give the subnets a way to the registry, or choose an --image", running)
            .await?;

        let remedy = "let the API server reach the controller on each node's port, and see the controller's log";
        step(all, "logs", SHORT, remedy, self.logs()).await;
        step(all, "exec", SHORT, remedy, self.exec("true")).await?;
        let lookup =
            format!("nslookup kubernetes.default.svc.{}.", self.settings.kubelet.cluster_domain.trim_end_matches('.'));
        let remedy = "set kubelet.clusterDns, and let the nodes' group admit UDP and TCP 53 from the agent's";
        step(all, "DNS", SHORT, remedy, self.exec(&lookup)).await;

        let remedy = "see the controller's log, and check its IAM policy";
        step(all, "termination", LONG, remedy, self.finish(instance)).await?;
        step(all, "archived logs", SHORT, "check logArchive, and the controller's right to use it", self.logs()).await
    }

    async fn create(&self, args: &LaunchArgs) -> Result<()> {
        let node = self.settings.nodes.first().context("the settings have no virtual node")?;
        let script = format!("echo {GREETING}; trap 'exit 0' TERM; sleep 1200 & wait");
        let security = json!({
            "runAsNonRoot": true, "runAsUser": 65534, "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
        });
        let mut selector = json!({"type": "virtual-kubelet", "kubernetes.io/os": node.os});
        if !self.settings.node_identity.contains_key(&node.name) {
            selector["solopod.io/node-group"] = json!(node.name);
        }
        let pod = json!({
            "metadata": {"name": self.name, "annotations": args.class.as_ref().map(|it| json!({"solopod.io/class": it}))},
            "spec": {
                "containers": [{"name": "main", "image": args.image, "command": ["sh", "-c", script], "securityContext": security}],
                "restartPolicy": "Never",
                // In case this command is killed.
                "activeDeadlineSeconds": 1200,
                "automountServiceAccountToken": false,
                "nodeSelector": selector,
                "tolerations": [{"key": "virtual-kubelet.io/provider", "operator": "Exists"}],
            },
        });
        self.pods.create(&PostParams::default(), &serde_json::from_value(pod)?).await?;
        self.until(SHORT, |pod| (!node_name(pod).is_empty()).then_some(())).await
    }

    /// Gives up early on a reason that will not pass by itself.
    async fn until<T>(&self, limit: Duration, pick: impl Fn(&Pod) -> Option<T>) -> Result<T> {
        const PASSING: [&str; 5] = ["", "Provisioning", "ContainerCreating", "WaitingForHost", "Unschedulable"];
        let (began, mut troubled_since) = (Instant::now(), None);
        loop {
            let pod = self.pods.get(&self.name).await?;
            if let Some(picked) = pick(&pod) {
                return Ok(picked);
            }
            let (reason, message) = why(&pod);
            troubled_since = troubled_since.or(Some(Instant::now())).filter(|_| !PASSING.contains(&&*reason));
            if is_terminal(&pod) || began.elapsed() > limit || troubled_since.is_some_and(|it| it.elapsed() > SHORT / 4)
            {
                bail!("{reason}: {message}");
            }
            sleep(POLL).await;
        }
    }

    async fn logs(&self) -> Result<()> {
        while !self.pods.logs(&self.name, &LogParams::default()).await?.contains(GREETING) {
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn exec(&self, script: &str) -> Result<()> {
        let (command, mut output) = (["sh", "-c", &format!("{script} 2>&1")].map(str::to_owned), String::new());
        let mut session = self.pods.exec(&self.name, command, &AttachParams::default().stderr(false)).await?;
        let status = session.take_status().context("the command has no status")?;
        session.stdout().context("the command has no output")?.take(4096).read_to_string(&mut output).await?;
        ensure!(
            status.await.is_some_and(|it| it.status.as_deref() == Some("Success")),
            "`{script}` failed: {}",
            output.trim()
        );
        Ok(())
    }

    async fn finish(&self, instance: InstanceId) -> Result<()> {
        // The container's end may cut the session short.
        let _ = self.exec("kill 1").await;
        self.until(SHORT, |pod| is_terminal(pod).then_some(())).await?;
        let inventory = target::instances(&connect::aws(self.settings.region.as_deref()).await?, self.settings.fleet());
        while !inventory.describe(std::slice::from_ref(&instance)).await?.is_empty() {
            sleep(4 * POLL).await;
        }
        Ok(())
    }

    async fn remove(&self) -> Result<()> {
        if self.pods.get_opt(&self.name).await?.is_some() {
            self.pods.delete(&self.name, &DeleteParams::default()).await?;
        }
        while self.pods.get_opt(&self.name).await?.is_some() {
            sleep(POLL).await;
        }
        Ok(())
    }
}

/// The most telling reason in a pod's status, and its message.
fn why(pod: &Pod) -> (String, String) {
    let status = pod.status.clone().unwrap_or_default();
    let waiting = recorded_containers(pod).find_map(|it| it.state.clone()?.waiting).map(|it| (it.reason, it.message));
    let unmet = status.conditions.into_iter().flatten().find(|it| it.type_ == "PodScheduled" && it.status == "False");
    let all =
        [(status.reason, status.message)].into_iter().chain(unmet.map(|it| (it.reason, it.message))).chain(waiting);
    all.filter_map(|(reason, message)| Some((reason?, message.unwrap_or_default()))).next().unwrap_or_default()
}
