//! `vm-agent serve`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::{Args, ValueEnum};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use url::Url;
use vm_agent_proto::DEFAULT_PORT;

use crate::agent::{Agent, HostSetup};
use crate::daemon_sets::OpenRuntime;
use crate::image::{Mirror, Registries};
use crate::metadata::Metadata;
use crate::network::{Firewall, NetworkSettings};
use crate::runtime;
use crate::volumes::Backing;

const LINUX: bool = cfg!(target_os = "linux");
const STATE_DIR: &str = if LINUX { "/var/lib/solopod" } else { "/var/db/solopod" };
const RUN_DIR: &str = if LINUX { "/run/solopod" } else { "/var/run/solopod" };
const RUNTIME: &str = if LINUX { "container" } else { "process" };
/// For a write to disk that is under way.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(2);
/// A kubelet's own.
const OOM_SCORE_ADJ: &str = "-999";
/// If the instance runs out of memory, they go before its pod.
const DAEMON_SET_OOM_SCORE_ADJ: i32 = 1000;

#[derive(Args)]
pub(super) struct Options {
    /// The certificate of the installation's CA, in PEM
    #[arg(long, value_name = "FILE")]
    ca_file: PathBuf,
    /// The port to listen on
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// The address to listen on
    #[arg(long, default_value_t = Ipv4Addr::UNSPECIFIED.into(), value_name = "IP")]
    address: IpAddr,
    /// How containers are run
    #[arg(long, default_value = RUNTIME)]
    runtime: RuntimeKind,
    /// A directory on disk for the key, the pod's history, images, volumes and logs
    #[arg(long, default_value = STATE_DIR, value_name = "DIR")]
    state_dir: PathBuf,
    /// A memory-backed directory for the pod's spec, which only a reboot may empty
    #[arg(long, default_value = RUN_DIR, value_name = "DIR")]
    run_dir: PathBuf,
    /// Try another place first for a registry's images; may be repeated
    #[arg(long = "registry-mirror", value_name = "HOST=URL")]
    mirrors: Vec<Mirror>,
    /// Certificates in PEM that are trusted for registries, beside the machine's own
    #[arg(long, value_name = "FILE")]
    registry_ca_file: Option<PathBuf>,
    /// runc, or a program with the same command line
    #[arg(long, default_value = "runc", value_name = "PROGRAM")]
    oci_runtime: PathBuf,
    /// The cgroup below which the pod's is made
    #[arg(long, env = "SOLOPOD_CGROUP_PARENT", default_value = "/solopod", value_name = "PATH")]
    cgroup_parent: PathBuf,
    /// The instance metadata service, which gives the instance id and EC2's notices
    #[arg(
        long,
        env = "AWS_EC2_METADATA_SERVICE_ENDPOINT",
        default_value = "http://169.254.169.254",
        value_name = "URL"
    )]
    metadata_endpoint: Url,
    /// Set no network rules and mount no volumes, as is always so on macOS. The pod then shares this machine's network,
    /// ClusterIPs and NetworkPolicy do not work, and Secret volumes are on disk
    #[arg(long)]
    no_host_setup: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum RuntimeKind {
    /// OCI images, under runc
    Container,
    /// Each container's command, directly on the host
    Process,
}

pub(super) fn run(options: Options) -> anyhow::Result<()> {
    // It fails only if there is one already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    // One thread is plenty for one pod, and leaves the memory to it.
    let threads = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = threads.block_on(async {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let shutdown = Notify::new();
        let stopped = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            if is_instance_shutting_down().await {
                tracing::info!("the instance is shutting down");
                shutdown.notify_one();
                std::future::pending().await
            }
            tracing::info!("stopping; containers go on running");
        };
        tokio::select! {
            result = serve(options, shutdown.notified()) => result,
            () = stopped => Ok(()),
        }
    });
    threads.shutdown_timeout(SHUTDOWN_LIMIT);
    result
}

/// Systemd sends the same signal for a shutdown as for a restart of the agent alone.
async fn is_instance_shutting_down() -> bool {
    let state = tokio::process::Command::new("systemctl").arg("is-system-running").output().await;
    state.is_ok_and(|state| state.stdout.trim_ascii() == b"stopping")
}

async fn serve(mut options: Options, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
    // Monitors inherit it, and what the pod runs gets its own. Without the right to lower it, the pod's limit still holds.
    let _ = std::fs::write("/proc/self/oom_score_adj", OOM_SCORE_ADJ);
    // Monitors and containers have other working directories.
    options.state_dir = std::path::absolute(&options.state_dir).context("--state-dir is no path")?;
    options.run_dir = std::path::absolute(&options.run_dir).context("--run-dir is no path")?;
    let ca_pem =
        std::fs::read(&options.ca_file).with_context(|| format!("cannot read {}", options.ca_file.display()))?;
    let trusted = options.registry_ca_file.as_deref().map(read_certificates).transpose()?.unwrap_or_default();
    // First, so that the controller's connection waits in the backlog instead of being refused and tried later.
    let address = SocketAddr::new(options.address, options.port);
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    let address = listener.local_addr()?;
    let endpoint = options.metadata_endpoint.clone();
    let addresses = endpoint.socket_addrs(|| None).with_context(|| format!("cannot resolve {endpoint}"))?;
    let metadata_address = *addresses.first().with_context(|| format!("{endpoint} has no address"))?;
    let mut metadata = Metadata::new(endpoint, metadata_address);
    let instance_id = metadata.instance_id().await.context("cannot learn this instance's id")?;
    let set_up = LINUX && !options.no_host_setup;
    let mut network = None;
    if set_up {
        network = Some(NetworkSettings {
            // A full disk must not keep a restarted agent from the rules.
            dir: options.run_dir.join("network"),
            agent_port: address.port(),
            has_key_pair: metadata.has_key_pair().await.context("cannot learn of this instance's key pair")?,
            zone: metadata.zone().await.context("cannot learn this instance's zone")?,
            metadata: addresses,
            uses_namespace: matches!(options.runtime, RuntimeKind::Container),
        });
    }
    let firewall = Arc::new(Firewall::new(network));
    let settings = runtime_settings(&options, set_up).context("cannot set up the runtime")?;
    let has_containers = matches!(options.runtime, RuntimeKind::Container);
    let daemon_set_runtime = has_containers.then(|| for_daemon_sets(settings.clone()));
    let open = if has_containers { runtime::container } else { runtime::process };
    let settings = runtime::Settings { network_namespace: firewall.namespace().cloned(), ..settings };
    let runtime = open(settings).context("cannot set up the runtime")?;
    #[cfg(target_os = "linux")]
    if rustix::fs::statfs(&options.run_dir).is_ok_and(|found| found.f_type != libc::TMPFS_MAGIC) {
        tracing::warn!(dir = %options.run_dir.display(), "the run directory is no tmpfs, so secrets will reach the disk");
    }

    tracing::info!(instance_id, %address, runtime = runtime.name(), version = env!("CARGO_PKG_VERSION"), "serving");
    let backing = if set_up { Backing::Mounts } else { Backing::Directories };
    let agent = Agent::new(&instance_id, ca_pem, options.state_dir, options.run_dir, runtime);
    let registries = Registries { mirrors: options.mirrors, trusted };
    let setup = HostSetup { firewall, metadata: Some(metadata), backing, registries, daemon_set_runtime };
    Ok(agent.with_host_setup(setup).serve_until_shutdown(listener, shutdown).await?)
}

fn read_certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let found = found.with_context(|| format!("cannot read {}", path.display()))?;
    anyhow::ensure!(!found.is_empty(), "{} holds no certificate", path.display());
    Ok(found)
}

fn runtime_settings(options: &Options, set_up: bool) -> std::io::Result<runtime::Settings> {
    Ok(runtime::Settings {
        runc: options.oci_runtime.clone(),
        cgroup_parent: options.cgroup_parent.clone(),
        log_dir: set_up.then(|| "/var/log".into()),
        ..runtime::Settings::new(options.state_dir.clone(), options.run_dir.clone())?
    })
}

fn for_daemon_sets(settings: runtime::Settings) -> OpenRuntime {
    Box::new(move |state_dir, run_dir| {
        runtime::container(runtime::Settings {
            cgroup_parent: settings.cgroup_parent.join(state_dir.file_name().unwrap_or_default()),
            state_dir: state_dir.into(),
            run_dir: run_dir.into(),
            oom_score_adj: DAEMON_SET_OOM_SCORE_ADJ,
            ..settings.clone()
        })
    })
}
