//! `node-agent status`: an installation as the API server and EC2 show it. It needs no route to the controller.

mod report;
mod tables;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use clap::Args;
use compute::fleet::{FleetSettings, KubeCluster};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};
use provider_core::pod::recorded_placement;
use provider_core::{Clock, InstanceId, error_chain};

pub use self::report::is_ready;
use self::report::{Report, Sources};
use super::output::OutputArgs;
use super::target::{self, TargetArgs};
use crate::connect;
use crate::settings::Settings;

#[derive(Args)]
#[command(after_help = "\
Examples:
  node-agent status
  node-agent status --config config.yaml -o json | jq '.pods[] | select(.reason)'
  kubectl -n solopod exec deploy/solopod -- node-agent status")]
pub struct StatusArgs {
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    output: OutputArgs,
}

pub async fn run(args: StatusArgs) -> Result<()> {
    let settings = args.target.settings().await?;
    let client = args.target.client().await?;
    let (leader, sources) = tokio::join!(target::leader(&client, &settings), gather(&client, &settings));
    let sources = Sources { leader: leader?, ..sources? };
    args.output.print(&Report::new(&settings, &sources), |report| tables::render(report, Clock::default().now()))
}

async fn gather(client: &Client, settings: &Settings) -> Result<Sources> {
    let fleet = match target::fleet(client, settings).await {
        Ok(fleet) => fleet,
        // An installation without virtual nodes has no right to ask.
        Err(_) if settings.nodes.is_empty() => return Ok(Sources::default()),
        Err(error) => return Err(error),
    };
    let mut sources = Sources { taken_nodes: fleet.taken_nodes.clone(), ..Sources::default() };
    if fleet.nodes.is_empty() {
        return Ok(sources);
    }
    sources.classes = KubeCluster::new(client.clone()).list_classes().await.context("cannot list InstanceClasses")?;
    sources.pods = target::pods_on(client, "").await?;
    sources.pods.retain(report::wants_a_virtual_node);
    for node in &fleet.nodes {
        let registered = Api::<Node>::all(client.clone()).get_opt(&node.name).await.context("cannot read a Node")?;
        sources.nodes.push((node.clone(), registered));
        sources.pods.extend(target::pods_on(client, &node.name).await?);
    }
    if let Err(error) = add_instances(&mut sources, settings, fleet).await {
        eprintln!("note: what only EC2 knows is left out: {}", error_chain(&*error));
    }
    Ok(sources)
}

async fn add_instances(sources: &mut Sources, settings: &Settings, fleet: FleetSettings) -> Result<()> {
    let inventory = target::instances(&connect::aws(settings.region.as_deref()).await?, fleet);
    let owned = inventory.list().await?;
    let mut recorded: BTreeSet<InstanceId> =
        sources.pods.iter().filter_map(|pod| recorded_placement(pod)?.parse().ok()).collect();
    for instance in &owned.instances {
        recorded.remove(&instance.id);
    }
    sources.unrecognised = inventory.describe(&Vec::from_iter(recorded)).await?;
    sources.owned = owned;
    Ok(())
}
