//! What a change to Services or policies costs, with many of each.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::report::{Report, quantile};
use super::scale::{CONTROLLER, PATIENCE, no_op_sandbox};
use super::workload::{Workspace, apply, idle_pod, is_ready};
use super::{finish, processes};
use crate::sandbox::Sandbox;

const SERVICES: usize = 2000;
const POLICIES: usize = 200;
const PODS: usize = 1000;
const ROUNDS: usize = 20;
/// With no message for this long, a change has arrived everywhere.
const QUIET_FOR: Duration = Duration::from_secs(1);

async fn for_each(count: usize, one: impl AsyncFn(usize) -> Result<()>) -> Result<()> {
    stream::iter(0..count).map(|number| one(number)).buffer_unordered(4).try_collect().await
}

async fn point(client: &Client, namespace: &str, service: usize, host: usize) -> Result<()> {
    let slice = json!({
        "metadata": {"labels": {"kubernetes.io/service-name": format!("s{service}")}},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [format!("10.9.0.{}", host + 1)]}],
        "ports": [{"name": "", "port": 80}],
    });
    apply::<EndpointSlice>(client, namespace, &format!("s{service}"), slice).await
}

pub async fn create_services(client: &Client, namespace: &str) -> Result<()> {
    let service = async |number| {
        apply::<Service>(client, namespace, &format!("s{number}"), json!({"spec": {"ports": [{"port": 80}]}})).await?;
        point(client, namespace, number, 0).await
    };
    for_each(SERVICES, service).await
}

/// Each policy selects five pods, and lets them reach one another. All are in one namespace, with Service links on.
pub async fn run(report: &mut Report) -> Result<()> {
    let sandbox = no_op_sandbox(&[]).await?;
    let client = &sandbox.client().await?;
    let mut space = Workspace::create(client).await?;
    let (namespace, pods) = (&space.namespace.clone(), space.pods.clone());
    create_services(client, namespace).await?;
    let policy = async |number: usize| {
        let own = json!({"matchLabels": {"group": number.to_string()}});
        let spec = json!({"podSelector": own, "ingress": [{"from": [{"podSelector": own}]}]});
        apply::<NetworkPolicy>(client, namespace, &format!("p{number}"), json!({"spec": spec})).await
    };
    for_each(POLICIES, policy).await?;
    let create = async |number: usize| {
        let mut pod = idle_pod(&format!("pod-{number}"), Some("solopod"))?;
        pod.labels_mut().insert("group".into(), (number % POLICIES).to_string());
        Ok(pods.create(&Default::default(), &pod).await.map(drop)?)
    };
    let mut ready = BTreeSet::new();
    let follow = space.follow(|pod| is_ready(pod) && ready.insert(pod.name_any()) && ready.len() == PODS);
    tokio::try_join!(for_each(PODS, create), follow)?;
    timeout(PATIENCE, controller_at_rest(&sandbox)).await.context("node-agent never came to rest")??;

    measure(report, &sandbox, "A changed endpoint", async |round| point(client, namespace, 0, round + 1).await).await?;
    let relabel = async |round: usize| {
        let patch = Patch::Merge(json!({"metadata": {"labels": {"group": (100 + round).to_string()}}}));
        Ok(pods.patch(&format!("pod-{round}"), &PatchParams::default(), &patch).await.map(drop)?)
    };
    measure(report, &sandbox, "A pod's changed label", relabel).await?;
    let memory = processes::in_sandbox(&sandbox, CONTROLLER, "node-agent").await?.resident_mib;
    report.note("2,000 Services, 200 policies, 1,000 pods: node-agent's memory", format_args!("{memory:.0} MiB"));
    finish(sandbox)
}

async fn cpu_seconds(sandbox: &Sandbox) -> Result<f64> {
    Ok(processes::in_sandbox(sandbox, CONTROLLER, "node-agent").await?.cpu_seconds)
}

pub async fn controller_at_rest(sandbox: &Sandbox) -> Result<()> {
    loop {
        let before = cpu_seconds(sandbox).await?;
        sleep(3 * QUIET_FOR).await;
        if cpu_seconds(sandbox).await? - before < 0.05 {
            return Ok(());
        }
    }
}

async fn measure(
    report: &mut Report,
    sandbox: &Sandbox,
    what: &str,
    change: impl AsyncFn(usize) -> Result<()>,
) -> Result<()> {
    let (first, cpu_before, mut waits) = (sandbox.network_changes().await?, cpu_seconds(sandbox).await?, Vec::new());
    let mut seen = first;
    for round in 0..ROUNDS {
        let began = SystemTime::now();
        change(round).await?;
        loop {
            sleep(QUIET_FOR).await;
            if std::mem::replace(&mut seen, sandbox.network_changes().await?).count == seen.count {
                break;
            }
        }
        let wait = seen.last.and_then(|last| last.duration_since(began).ok());
        waits.push(wait.context("a change reached no agent")?.as_secs_f64() * 1000.0);
    }
    let cpu = (cpu_seconds(sandbox).await? - cpu_before) * 1000.0 / ROUNDS as f64;
    let ([median, most], agents) =
        ([0.5, 1.0].map(|share| quantile(waits.clone(), share)), (seen.count - first.count) / ROUNDS);
    let figure = format_args!("{most:.0} ms; median {median:.0}");
    report.row(&format!("{what}: until the last agent has it"), figure, "at most 1,000 ms", most <= 1000.0);
    report.note(
        &format!("{what}: messages; node-agent's CPU, idle load included"),
        format_args!("{agents}; {cpu:.0} ms"),
    );
    Ok(())
}
