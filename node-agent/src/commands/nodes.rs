//! `node-agent nodes`: waiting for nodes, and timing them.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use compute::ec2::SdkEc2;
use compute::timings::{Measurement, Report, measure_available, publish};
use kube::ResourceExt;
use provider_core::HumanDuration;
use provider_core::cluster::NodeWaiter;

use super::output::OutputArgs;
use crate::commands::output::print;
use crate::connect::{self, ClusterArgs};

#[derive(Subcommand)]
pub enum NodesCommand {
    /// Waits until this many nodes are ready at once, and prints their names.
    Wait {
        /// How many, at least.
        #[arg(long, short = 'n', default_value_t = 1)]
        count: usize,
        #[command(flatten)]
        nodes: NodeArgs,
    },
    /// Waits until no node is left.
    WaitGone(NodeArgs),
    /// Prints the seconds from instance launch to registration and to Ready, by kind of node. Skips virtual nodes.
    Timings {
        #[command(flatten)]
        output: OutputArgs,
        /// The instances' AWS region.
        #[arg(long, env = "AWS_REGION")]
        region: Option<String>,
        #[command(flatten)]
        nodes: NodeArgs,
    },
}

#[derive(Args)]
pub struct NodeArgs {
    /// Looks only at the nodes with these labels, such as zone=a,!spot.
    #[arg(long, short = 'l')]
    selector: Option<String>,
    /// How long to wait for the cluster.
    #[arg(long, default_value = "10m")]
    timeout: HumanDuration,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl NodeArgs {
    async fn waiter(self) -> Result<NodeWaiter> {
        let started = tokio::time::Instant::now();
        Ok(NodeWaiter::new(self.cluster.config().await?.try_into()?)
            .labels(self.selector.unwrap_or_default())
            .timeout(self.timeout.0)
            .on_progress(move |seen| eprintln!("{:>4}s  {seen}", started.elapsed().as_secs())))
    }
}

impl NodesCommand {
    pub async fn execute(self) -> Result<()> {
        match self {
            Self::Wait { count, nodes } => {
                let ready = nodes.waiter().await?.until_ready(count).await?;
                print(&ready.iter().map(|node| node.name_any() + "\n").collect::<String>())
            }
            Self::WaitGone(nodes) => Ok(nodes.waiter().await?.until_gone().await?),
            Self::Timings { output, region, nodes } => {
                let measured = measure_nodes(nodes.waiter().await?, region.as_deref()).await?;
                let mut report = Report::default();
                publish(&measured.timings, &mut report);
                output.print(&report, |report| Ok(report.table()))?;
                measured.skipped.map_or(Ok(()), Err).context("skipped the nodes that are not EC2 instances")
            }
        }
    }
}

async fn measure_nodes(waiter: NodeWaiter, region: Option<&str>) -> Result<Measurement> {
    let ordinary = waiter.filter(|node| node.labels().get("type").is_none_or(|kind| kind != "virtual-kubelet"));
    let nodes = ordinary.list().await?;
    ensure!(!nodes.is_empty(), "found no node to time; virtual nodes have no instance of their own");
    let ec2 = SdkEc2::new(&aws_sdk_ec2::Client::new(&connect::aws(region).await?));
    let measured = measure_available(&nodes, Arc::new(ec2)).await?;
    for timing in &measured.timings {
        let gap = match (timing.to_registration, timing.to_ready) {
            (Some(_), Some(_)) => continue,
            (Some(_), None) => "it is not ready",
            (None, Some(_)) => "its instance was started again after it registered",
            (None, None) => "EC2 shows no launch of its instance before it registered",
        };
        eprintln!("node {} ({}) lacks a time: {gap}", timing.node, timing.instance);
    }
    Ok(measured)
}
