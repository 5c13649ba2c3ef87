//! Many pods, on instances that are in-process agents with a runtime that runs nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep, timeout};

use super::report::{Report, quantile};
use super::workload::{Workspace, idle_pod, is_ready};
use super::{finish, network, processes, start_sandbox_with, trunk_restart};
use crate::sandbox::{AgentSignal, Fault, OwnedSandbox, Sandbox};

const BURST_PODS: usize = 1000;
const TRUNK_NODES: usize = 2500;
/// For tags and events, which follow a start, to be written.
const QUIET_FOR: Duration = Duration::from_secs(5);
const IDLE_WINDOW: Duration = Duration::from_secs(30);
pub const PATIENCE: Duration = Duration::from_secs(600);
pub const CONTROLLER: &str = "node-agent-0";

pub async fn no_op_sandbox(flags: &[&str]) -> Result<OwnedSandbox> {
    start_sandbox_with(&serde_json::json!({"maxInstances": 20000}), &[&["--no-op-agents"], flags].concat()).await
}

async fn create(pods: &Api<Pod>, numbers: Range<usize>, node: Option<&str>) -> Result<()> {
    let one = async |number| {
        Ok(pods.create(&Default::default(), &idle_pod(&format!("pod-{number}"), node)?).await.map(drop)?)
    };
    stream::iter(numbers).map(one).buffer_unordered(4).try_collect().await
}

pub async fn burst(report: &mut Report) -> Result<()> {
    let sandbox = no_op_sandbox(&["--realistic"]).await?;
    let mut space = Workspace::create(&sandbox.client().await?).await?;
    let (pods, mut scheduled, mut waits) = (space.pods.clone(), BTreeMap::new(), BTreeMap::new());
    let follow = space.follow(|pod| {
        if pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_some()) {
            let since = *scheduled.entry(pod.name_any()).or_insert_with(Instant::now);
            if pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Running")) {
                waits.entry(pod.name_any()).or_insert(since.elapsed().as_secs_f64());
            }
        }
        waits.len() == BURST_PODS
    });
    tokio::try_join!(create(&pods, 0..BURST_PODS, None), follow)?;

    let calls = sandbox.call_counts().await?.get("RunInstances").copied().unwrap_or_default();
    report.row("1,000 cold pods: RunInstances calls", calls, "at most 50", calls <= 50);
    let allowed = crate::ec2::Settings::realistic().delays.boot.as_secs_f64() + 4.0;
    let [median, most] = [0.5, 0.99].map(|share| quantile(waits.values().copied().collect(), share));
    let figure = format_args!("{most:.1} s; median {median:.1}");
    report.row("1,000 cold pods: scheduled to Running, 99%", figure, &format!("at most {allowed} s"), most <= allowed);
    finish(sandbox)
}

pub async fn idle(report: &mut Report, most: usize) -> Result<()> {
    let sandbox = no_op_sandbox(&[]).await?;
    let client = sandbox.client().await?;
    let mut space = Workspace::create(&client).await?;
    let (pods, mut ready) = (space.pods.clone(), BTreeSet::new());
    for numbers in [0..most / 10, most / 10..most] {
        let count = numbers.end;
        let follow = space.follow(|pod| is_ready(pod) && ready.insert(pod.name_any()) && ready.len() == count);
        tokio::try_join!(create(&pods, numbers, Some("solopod")), follow)?;
        measure_idle(report, &sandbox, &client, count).await?;
    }

    let before = processes::in_sandbox(&sandbox, CONTROLLER, "node-agent").await?.resident_mib;
    let elsewhere = Workspace::create(&client).await?.namespace;
    network::create_services(&client, &elsewhere).await?;
    timeout(PATIENCE, network::controller_at_rest(&sandbox)).await.context("node-agent never came to rest")??;
    let more = processes::in_sandbox(&sandbox, CONTROLLER, "node-agent").await?.resident_mib - before;
    report.row("With 2,000 Services", format_args!("{more:.0} MiB more"), "at most 50 MiB", more <= 50.0);

    let start = Instant::now();
    sandbox.restart_agent(None, Duration::ZERO).await?;
    let all_answer = format!("\nsolopod_agents_answering {most}\n");
    let metrics = async || sandbox.exec(CONTROLLER, &["curl", "--silent", "http://127.0.0.1:9090/metrics"]).await;
    let adopted = async {
        while !metrics().await?.stdout.contains(&all_answer) {
            sleep(Duration::from_millis(250)).await;
        }
        anyhow::Ok(start.elapsed().as_secs_f64())
    };
    let seconds = timeout(PATIENCE, adopted).await.context("the pods were not all adopted")??;
    report.row(
        &format!("Restart with {most} pods: all adopted"),
        format_args!("{seconds:.1} s"),
        "at most 30 s",
        seconds <= 30.0,
    );
    finish(sandbox)
}

async fn measure_idle(report: &mut Report, sandbox: &Sandbox, client: &Client, pods: usize) -> Result<()> {
    let traffic = async || anyhow::Ok((sandbox.call_counts().await?, pod_writes(client).await?));
    let mut before = traffic().await?;
    let settled = async {
        loop {
            sleep(QUIET_FOR).await;
            if std::mem::replace(&mut before, traffic().await?) == before {
                return anyhow::Ok(());
            }
        }
    };
    timeout(PATIENCE, settled).await.context("the traffic never ceased")??;
    let (usage_before, start) = (processes::in_sandbox(sandbox, CONTROLLER, "node-agent").await?, Instant::now());
    sleep(IDLE_WINDOW).await;
    let usage = processes::in_sandbox(sandbox, CONTROLLER, "node-agent").await?;
    let percent = 100.0 * (usage.cpu_seconds - usage_before.cpu_seconds) / start.elapsed().as_secs_f64();
    let after = traffic().await?;
    let (calls, writes) = (after.0.values().sum::<u64>() - before.0.values().sum::<u64>(), after.1 - before.1);

    let (name, mib) = (|what| format!("{pods} idle pods: {what}"), usage.resident_mib);
    report.row(&name("node-agent's memory"), format_args!("{mib:.0} MiB"), "at most 350 MiB", mib <= 350.0);
    report.row(&name("node-agent's CPU"), format_args!("{percent:.1}% of a core"), "at most 5%", percent <= 5.0);
    // A sweep's listing takes a call for each 1,000 instances.
    let is_quiet = writes == 0 && calls <= pods as u64 / 100;
    report.row(
        &name("traffic in 30 s"),
        format_args!("{calls} EC2 calls, {writes} API writes"),
        "none per pod",
        is_quiet,
    );
    Ok(())
}

/// How many writes to pods, their events and their tokens the API server has served.
async fn pod_writes(client: &Client) -> Result<u64> {
    let metrics = client.request_text(http::Request::get("/metrics").body(Vec::new())?).await?;
    let has = |line: &str, label: &str, values: &[&str]| {
        values.iter().any(|value| line.contains(&format!(",{label}=\"{value}\"")))
    };
    let writes = metrics.lines().filter(|line| {
        line.starts_with("apiserver_request_total{")
            && has(line, "resource", &["pods", "events", "serviceaccounts"])
            && has(line, "verb", &["POST", "PUT", "PATCH", "APPLY", "DELETE"])
    });
    writes.map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<f64>()? as u64)).sum()
}

pub async fn failover(report: &mut Report) -> Result<()> {
    let sandbox = no_op_sandbox(&["--replicas", "2"]).await?;
    Workspace::create(&sandbox.client().await?).await?.start("running").await?;
    // A frozen leader looks to the standby as a killed one does, and the sandbox does not start it again.
    for (measure, signal, most) in
        [("a clean stop", AgentSignal::Term, 3.0), ("a silent death", AgentSignal::Stop, 20.0)]
    {
        let (replica, start) = (sandbox.leader().await?, Instant::now());
        sandbox.inject(Fault::SignalAgent { signal, replica }).await?;
        let standby = format!("node-agent-{}", 1 - replica);
        let leads =
            async || sandbox.exec(&standby, &["curl", "--silent", "--fail", "http://127.0.0.1:9090/leader"]).await;
        while leads().await?.code != 0 && start.elapsed() < PATIENCE {
            sleep(Duration::from_millis(50)).await;
        }
        let seconds = start.elapsed().as_secs_f64();
        report.row(
            &format!("Takeover after {measure}"),
            format_args!("{seconds:.1} s"),
            &format!("at most {most} s"),
            seconds <= most,
        );
        sleep(QUIET_FOR).await;
        sandbox.inject(Fault::SignalAgent { signal: AgentSignal::Cont, replica }).await?;
    }
    finish(sandbox)
}

pub async fn trunks(report: &mut Report) -> Result<()> {
    let restart = trunk_restart::run(TRUNK_NODES).await?;
    let (new_pod, all_nodes) = (restart.new_pod.as_secs_f64(), restart.all_nodes.as_secs_f64());
    let figure = format_args!("{new_pod:.1} s; all nodes {all_nodes:.1}");
    report.row("Restart with 2,500 trunks: a new pod served", figure, "at most 60 s", new_pod <= 60.0);
    let describes = restart.calls.iter().filter(|(action, _)| action.starts_with("Describe"));
    report.note("Restart with 2,500 trunks: Describe calls", describes.map(|(_, count)| count).sum::<u64>());
    Ok(())
}
