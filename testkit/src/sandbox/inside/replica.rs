//! A `node-agent` process, kept running as a Deployment would keep it, with a network namespace of its own.

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::future::select_all;
use rustix::process::Signal;
use rustix::thread::{UnshareFlags, move_into_link_name_space};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::network::{CONTROLLERS, Network};
use super::settings::Settings;
use crate::sandbox::layout::{EC2, SandboxDir, aws_environment, replica_address};
use crate::tools::{self, Process};

const READY_LIMIT: Duration = Duration::from_secs(180);
const RESTART_DELAY: Duration = Duration::from_secs(1);

pub struct Replica {
    launcher: Launcher,
    health: SocketAddr,
    /// Held for the whole of a restart, so that [`Replica::supervise`] does not take it for a crash.
    process: Mutex<Process>,
}

struct Launcher {
    name: String,
    network_namespace: File,
    settings: PathBuf,
    kubeconfig: PathBuf,
    log: PathBuf,
}

/// `node-agent` with an environment that leads only to the simulator.
pub fn node_agent() -> Result<Command> {
    let mut command = Command::new(tools::find_own("node-agent")?);
    let passed_on = std::env::vars().filter(|(name, _)| name.starts_with("RUST_") || name.starts_with("SOLOPOD_LOG_"));
    command.env_clear().envs(passed_on).envs(aws_environment(&format!("http://{EC2}")));
    Ok(command)
}

impl Replica {
    pub fn start(
        index: u8,
        dir: &SandboxDir,
        network: &Network,
        settings: &Settings,
        kubeconfig: PathBuf,
    ) -> Result<Self> {
        let (name, address) = (format!("node-agent-{index}"), replica_address(index));
        let network_namespace = super::on_own_thread(|| Ok(network.join(CONTROLLERS, address)?))?;
        let log = dir.log(&name);
        let launcher = Launcher { name, network_namespace, settings: dir.settings(index), kubeconfig, log };
        let health = SocketAddr::from((address, settings.metrics_port()?));
        Ok(Self { process: Mutex::new(launcher.launch()?), launcher, health })
    }

    pub fn name(&self) -> &str {
        &self.launcher.name
    }

    pub async fn process_id(&self) -> Option<u32> {
        self.process.lock().await.id()
    }

    pub async fn signal(&self, signal: Signal) {
        self.process.lock().await.signal(signal);
    }

    pub async fn restart(&self, down: Duration) -> Result<()> {
        let mut process = self.process.lock().await;
        process.signal(Signal::KILL);
        process.ended().await;
        sleep(down).await;
        *process = self.launcher.launch()?;
        drop(process);
        self.ready().await
    }

    pub async fn ready(&self) -> Result<()> {
        self.await_outcome("answer /readyz", self.answers("readyz")).await
    }

    /// Resolves once this path of the health endpoint reports success.
    async fn answers(&self, path: &str) -> Result<()> {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
        let url = format!("http://{}/{path}", self.health);
        while !client.get(&url).send().await.is_ok_and(|reply| reply.status().is_success()) {
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    /// Waits for something that this replica should bring about, and shows its log if it ends or takes too long.
    pub async fn await_outcome<T>(&self, what: &str, outcome: impl Future<Output = Result<T>>) -> Result<T> {
        let ended = self.process.lock().await.ended();
        tokio::select! {
            outcome = outcome => outcome,
            error = ended => Err(error.into()),
            () = sleep(READY_LIMIT) => {
                let log = tools::log_tail(&self.launcher.log);
                Err(anyhow!("{} did not {what} within {READY_LIMIT:?}; its log ends:\n{log}", self.name()))
            }
        }
    }

    /// Starts the process again whenever it ends by itself.
    pub async fn supervise(&self) -> Result<()> {
        loop {
            let ended = self.process.lock().await.ended();
            let end = ended.await;
            let mut process = self.process.lock().await;
            if process.id().is_none() {
                eprintln!("sandbox: starting {} again, because {end}", self.name());
                sleep(RESTART_DELAY).await;
                *process = self.launcher.launch()?;
            }
        }
    }
}

/// Waits until one of the replicas leads and has synced, and returns its index.
pub async fn leader(replicas: &[Replica]) -> Result<u8> {
    let leads = replicas.iter().map(|replica| Box::pin(replica.answers("leader")));
    let log = || replicas.first().map(|replica| tools::log_tail(&replica.launcher.log)).unwrap_or_default();
    let (outcome, index, _) = timeout(READY_LIMIT, select_all(leads))
        .await
        .with_context(|| format!("no replica led within {READY_LIMIT:?}; the log of the first ends:\n{}", log()))?;
    outcome.map(|()| index as u8)
}

impl Launcher {
    fn launch(&self) -> Result<Process> {
        let mut command = node_agent()?;
        command.arg("run").arg("--config").arg(&self.settings).arg("--kubeconfig").arg(&self.kubeconfig);
        command.env("HOSTNAME", &self.name).env("POD_NAME", &self.name);
        command.env("TMPDIR", self.settings.with_extension("tmp"));
        super::on_own_thread(|| {
            move_into_link_name_space(self.network_namespace.as_fd(), None)?;
            super::unshare(UnshareFlags::NEWUTS)?;
            rustix::system::sethostname(self.name.as_bytes())?;
            Ok(Process::spawn(command, &self.log)?)
        })
        .with_context(|| format!("could not start {}", self.name))
    }
}
