//! `node-agent run`: standing by, and leading.

mod branch_interfaces;
mod health;
mod heartbeats;
mod leader;
mod log_archive;
mod namespace_webhook;
mod node_identity;
mod policies;
mod virtual_nodes;

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use futures::future::{OptionFuture, join};
use provider_core::Clock;
use provider_core::cloud::Gate;
use provider_core::events::Recorder;
use provider_core::leader::LeaderElection;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use self::health::Health;
use self::heartbeats::Heartbeats;
use self::leader::{Leader, Replica};
use self::log_archive::SharedArchive;
use self::policies::PolicyService;
use crate::connect::{self, ClusterArgs, ConfigArgs};
use crate::settings::Settings;
use crate::telemetry::{LogArgs, Telemetry};

/// How long a stopping leader tries to hand its Lease over.
const RELEASE_LIMIT: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
    /// A name that no other running replica has. The default is a random one.
    #[arg(long, env = "POD_NAME", value_name = "NAME")]
    identity: Option<String>,
    /// This replica's address, unless the setting `address` gives it.
    #[arg(long, env = "POD_IP", value_name = "IP")]
    address: Option<IpAddr>,
    #[command(flatten)]
    log: LogArgs,
}

pub async fn run(args: RunArgs) -> Result<()> {
    let mut settings = Settings::load(&args.config.file)?;
    settings.address = settings.address.or(args.address);
    ensure!(
        settings.address.is_some() || settings.nodes.is_empty(),
        "the API server needs this replica's address for logs and exec; set `address` in the settings, or POD_IP"
    );
    let _telemetry = Telemetry::install(&args.log, settings.otlp_endpoint.as_deref())?;
    raise_file_limit();
    let cluster = args.cluster.config().await?;
    let aws = connect::aws(settings.region.as_deref()).await?;
    let identity = args.identity.unwrap_or_else(|| format!("node-agent-{:08x}", rand::random::<u32>()));
    let listener = std::net::TcpListener::bind(settings.metrics_address);
    let listener = listener.with_context(|| format!("cannot listen on metricsAddress {}", settings.metrics_address))?;
    let (gate, archive, heartbeats) = (Gate::default(), SharedArchive::default(), Heartbeats::start(cluster.clone())?);
    let policies = PolicyService::new(&settings, gate.with_own_metrics());
    let health = Health::new(policies.clone());
    health.fail_on_panics();
    if !settings.nodes.is_empty() {
        archive.open(&settings, &aws)?;
    }
    let replica = Replica { identity, aws, gate, health, policies, archive, heartbeats };
    let outcome = tokio::select! {
        served = replica.heartbeats.run(replica.health.clone().serve(listener)) => served?,
        never = replica.health.show_progress() => match never {},
        never = replica.archive.keep_uploading() => match never {},
        served = replica.policies.serve(&settings, cluster.clone(), &replica.aws) => served,
        Some(served) = OptionFuture::from(settings.namespace_webhook.as_ref().map(namespace_webhook::serve)) => served,
        ended = take_turns(&settings, cluster, &replica) => ended,
    };
    replica.archive.upload_before_stopping().await;
    outcome
}

/// Leads whenever the Lease can be had, until a signal says to stop.
async fn take_turns(settings: &Settings, cluster: kube::Config, replica: &Replica) -> Result<()> {
    let Replica { identity, aws, health, heartbeats, .. } = replica;
    let mut stop = Box::pin(stop_signal()?);
    let client = kube::Client::try_from(cluster)?;
    let settings = &tokio::select! {
        resolved = node_identity::resolve(settings, &client, aws) => resolved?,
        () = &mut stop => return Ok(()),
    };
    let election = LeaderElection::new(
        heartbeats.client.clone(),
        &settings.namespace,
        identity,
        settings.leader(),
        Clock::default(),
    )?;
    loop {
        tracing::info!(identity, version = env!("CARGO_PKG_VERSION"), "standing by");
        let election = election.clone();
        let term = tokio::select! {
            term = heartbeats.run(async move { election.acquire().await }) => term?,
            () = &mut stop => return Ok(()),
        };
        tracing::info!("leading");
        let work = async {
            loop {
                let (fence, term_health) = (term.fence(), health.begin_term());
                let (kube, ec2) = (fence.guard(client.clone()), compute::ec2::fenced_client(aws, fence.clone()));
                let recorder = Recorder::new(kube.clone(), "solopod", Clock::default());
                lead(&Leader { replica, settings, kube, ec2, fence, term_health, recorder }).await?;
            }
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            () = &mut stop => Ok(()),
            () = term.lost() => {
                tracing::warn!("lost the Lease");
                continue;
            }
        };
        tracing::info!("stopping; pods keep running");
        let _ = tokio::time::timeout(RELEASE_LIMIT, heartbeats.run(term.release())).await;
        return outcome;
    }
}

/// Runs the jobs, until they must start afresh or one fails.
async fn lead(leader: &Leader<'_>) -> Result<()> {
    let Leader { replica, settings, kube, term_health, recorder, .. } = leader;
    term_health.register_metrics(|registry| recorder.register_metrics(registry));
    let report = term_health.register_metrics(|registry| replica.policies.report(kube, recorder, registry));
    // Even with no node in the settings, one that has left them may still have pods.
    let virtual_nodes = Box::pin(virtual_nodes::run(leader, term_health.job()));
    let branches = settings.security_groups.branches.enabled.then(|| branch_interfaces::run(leader, term_health.job()));
    tokio::select! {
        outcome = virtual_nodes => outcome,
        Some(outcome) = OptionFuture::from(branches) => outcome,
        (never, ()) = join(report, recorder.run()) => match never {},
    }
}

fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Each pod takes a connection, and the usual soft limit is 1,024.
fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}
