//! Replicas that each need a Node of their own.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, ListParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::finish;
use super::report::Report;
use super::scale::no_op_sandbox;
use super::workload::{Workspace, idle_pod, is_ready};
use crate::ec2::account::SUBNETS;

const REPLICAS: usize = 200;

pub async fn run(report: &mut Report) -> Result<()> {
    let sandbox = no_op_sandbox(&[]).await?;
    let client = sandbox.client().await?;
    let mut space = Workspace::create(&client).await?;
    let (pods, began) = (&space.pods.clone(), Instant::now());
    let create = async |number: usize| {
        let mut pod = idle_pod(&format!("pod-{number}"), None)?;
        let apart = json!([{"labelSelector": {}, "topologyKey": "kubernetes.io/hostname"}]);
        let affinity = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}});
        pod.spec.get_or_insert_default().affinity = serde_json::from_value(affinity)?;
        anyhow::Ok(pods.create(&Default::default(), &pod).await.map(drop)?)
    };
    let mut ready = BTreeSet::new();
    let follow = space.follow(|pod| is_ready(pod) && ready.insert(pod.name_any()) && ready.len() == REPLICAS);
    tokio::try_join!(stream::iter(0..REPLICAS).map(create).buffer_unordered(4).try_collect::<()>(), follow)?;
    let seconds = began.elapsed().as_secs_f64();
    report.row(
        "200 replicas with anti-affinity: until all are Ready",
        format_args!("{seconds:.1} s"),
        "at most 60 s",
        seconds <= 60.0,
    );

    let (nodes, began) = (Api::<Node>::all(client), Instant::now());
    let count = async || anyhow::Ok(nodes.list_metadata(&ListParams::default()).await?.items.len());
    report.note("200 replicas with anti-affinity: Nodes", format_args!("{}", count().await?));
    pods.delete_collection(&DeleteParams::default(), &ListParams::default()).await?;
    let shrink = async {
        while count().await? > SUBNETS.len() {
            sleep(Duration::from_secs(1)).await;
        }
        anyhow::Ok(())
    };
    timeout(Duration::from_mins(10), shrink).await.context("the extra Nodes stayed")??;
    let seconds = began.elapsed().as_secs_f64();
    report.row(
        "From their deletion until each zone has one Node",
        format_args!("{seconds:.0} s"),
        "at most 180 s",
        seconds <= 180.0,
    );
    finish(sandbox)
}
