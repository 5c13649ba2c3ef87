//! `node-agent logs`: the log of a DaemonSet's container beside a pod.

use std::io::{ErrorKind, Write};

use anyhow::{Context, Result, ensure};
use clap::Args;
use futures::AsyncBufReadExt;
use kube::Client;
use provider_core::pod::{node_name, recorded_placement};

use super::pod_name::{NamespacedName, parse_name};
use crate::connect::ClusterArgs;

#[derive(Args)]
#[command(after_help = "\
It needs the right to get nodes/proxy.

Examples:
  node-agent logs ci/build-x7k2p --daemon-set logging/fluent-bit --tail 20
  node-agent logs ci/build-x7k2p --daemon-set logging/fluent-bit --previous")]
pub struct LogsArgs {
    /// The pod on whose instance the DaemonSet runs.
    #[arg(value_name = "NAMESPACE/POD")]
    pod: NamespacedName,
    /// The DaemonSet.
    #[arg(long, value_name = "NAMESPACE/NAME")]
    daemon_set: NamespacedName,
    /// Its container, if not the first.
    #[arg(short, long, value_name = "NAME", value_parser = parse_name)]
    container: Option<String>,
    /// Goes on until the container ends.
    #[arg(short, long)]
    follow: bool,
    /// Reads the container's run before the latest.
    #[arg(short, long)]
    previous: bool,
    /// Reads only the last lines.
    #[arg(long, value_name = "LINES")]
    tail: Option<u64>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub async fn run(LogsArgs { pod, daemon_set, container, follow, previous, tail, cluster }: LogsArgs) -> Result<()> {
    let mut config = cluster.config().await?;
    config.read_timeout = None;
    let client = Client::try_from(config)?;
    let found = pod.pod(&client).await?;
    ensure!(recorded_placement(&found).is_some(), "the pod {pod} has no instance");
    let (node, container) = (node_name(&found), container.as_deref().unwrap_or("-"));
    let tail = tail.map(|lines| format!("&tailLines={lines}")).unwrap_or_default();
    let query = format!("daemonSet={daemon_set}&follow={follow}&previous={previous}{tail}");
    let request = http::Request::get(format!("/api/v1/nodes/{node}/proxy/containerLogs/{pod}/{container}?{query}"));
    let log = client.request_stream(request.body(Vec::new())?).await.context("cannot read the log")?;
    let (mut log, mut stdout) = (std::pin::pin!(log), std::io::stdout());
    loop {
        let bytes = log.fill_buf().await.context("the log was cut short")?;
        let length = bytes.len();
        match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
            Ok(()) if length > 0 => log.consume_unpin(length),
            Err(error) if error.kind() != ErrorKind::BrokenPipe => return Err(error.into()),
            _ => return Ok(()),
        }
    }
}
