//! `node-agent nodes`: waiting for nodes, and timing them.

use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use compute::ec2::SdkEc2;
use compute::timings::{Report, measure, publish};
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
                let report = timings(nodes.waiter().await?, region.as_deref()).await?;
                output.print(&report, |report| Ok(report.table()))
            }
        }
    }
}

async fn timings(waiter: NodeWaiter, region: Option<&str>) -> Result<Report> {
    let ordinary = waiter.filter(|node| node.labels().get("type").is_none_or(|kind| kind != "virtual-kubelet"));
    let nodes = ordinary.list().await?;
    ensure!(!nodes.is_empty(), "found no node to time; virtual nodes have no instance of their own");
    let ec2 = SdkEc2::new(&aws_sdk_ec2::Client::new(&connect::aws(region).await?));
    let timings = measure(&nodes, Arc::new(ec2)).await?;
    for timing in &timings {
        let gap = match (timing.to_registration, timing.to_ready) {
            (Some(_), Some(_)) => continue,
            (Some(_), None) => "it is not ready",
            (None, Some(_)) => "its instance was started again after it registered",
            (None, None) => "EC2 shows no launch of its instance before it registered",
        };
        eprintln!("node {} ({}) lacks a time: {gap}", timing.node, timing.instance);
    }
    let mut report = Report::default();
    publish(&timings, &mut report);
    Ok(report)
}
