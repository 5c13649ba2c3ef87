//! Warm starts in a class with a DaemonSet and in one without, by turns in one sandbox.

use std::time::Duration;

use anyhow::{Context, Result};
use compute::class::annotations::CLASS;
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::report::Report;
use super::workload::{Workspace, apply, idle_pod};
use super::{finish, start_sandbox};

const ROUNDS: usize = 60;
const CLASSES: [&str; 2] = ["default", "watched"];
/// For the pools to refill, and the DaemonSet's pod to start or stop.
const PAUSE: Duration = Duration::from_secs(1);

pub async fn compare(report: &mut Report) -> Result<()> {
    let sandbox = start_sandbox(&["--warm", "3"]).await?;
    let client = sandbox.client().await?;
    let mut space = Workspace::create(&client).await?;
    create_watched_class(&client, &space.namespace).await?;
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..=ROUNDS {
        for (class, times) in CLASSES.into_iter().zip(&mut times) {
            let name = format!("{class}-{round}");
            let mut pod = idle_pod(&name, None)?;
            pod.annotations_mut().insert(CLASS.into(), class.into());
            sleep(PAUSE).await;
            let start = Instant::now();
            space.run(&pod).await?;
            // The first round fills the pool and the caches.
            times.extend((round > 0).then(|| 1000.0 * start.elapsed().as_secs_f64()));
            sleep(PAUSE).await;
            space.delete(&name).await?;
        }
    }
    // Starts fall into two groups some 30 ms apart, and a median would jump between them.
    let [(without, variance), (with, other_variance)] = times.map(|times| mean_with_variance(&times));
    let noise = 2.0 * (variance + other_variance).sqrt();
    let figure = format_args!("{with:.1} ms; without {without:.1}; noise {noise:.1}");
    report.row("Warm start beside a DaemonSet", figure, "no slower", with <= without + noise);
    finish(sandbox)
}

/// The variance is that of the mean.
fn mean_with_variance(values: &[f64]) -> (f64, f64) {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    (mean, values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0) / count)
}

async fn create_watched_class(client: &Client, namespace: &str) -> Result<()> {
    let (labels, mut spec) = (json!({"app": "agent"}), idle_pod("agent", None)?.spec.context("no spec")?);
    spec.tolerations = None;
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    let daemon_set = json!({"spec": {"selector": {"matchLabels": labels}, "template": template}});
    apply::<DaemonSet>(client, namespace, "agent", daemon_set).await?;

    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("solopod.io", "v1alpha1", "InstanceClass"));
    let classes = Api::<DynamicObject>::all_with(client.clone(), &kind);
    let mut spec = classes.get(CLASSES[0]).await?.data["spec"].take();
    spec["daemonSets"] = json!([{"namespace": namespace, "name": "agent"}]);
    classes.create(&Default::default(), &DynamicObject::new(CLASSES[1], &kind).data(json!({"spec": spec}))).await?;
    Ok(())
}
