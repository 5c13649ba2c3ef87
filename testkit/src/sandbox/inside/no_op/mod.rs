//! Instances by the thousand: each is the real agent as a task of this process, with a runtime that runs nothing.

mod runtime;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use parking_lot::Mutex;
use rustix::mount::MountFlags;
use rustix::process::{Resource, Rlimit};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use vm_agent::Agent;

use self::runtime::NoOpRuntime;
use super::network::Network;
use crate::ec2::{Hypervisor, Machine};
use crate::sandbox::control::NetworkChanges;
use crate::sandbox::layout::SandboxDir;

pub struct NoOpAgents {
    dir: SandboxDir,
    network_namespace: File,
    network_changes: Arc<Mutex<NetworkChanges>>,
    running: Mutex<BTreeMap<String, JoinHandle<()>>>,
}

impl NoOpAgents {
    pub fn new(dir: SandboxDir, network: &Network, network_changes: Arc<Mutex<NetworkChanges>>) -> Result<Self> {
        let most = rustix::process::getrlimit(Resource::Nofile).maximum;
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
        // Real instances do not queue for one disk.
        fs::create_dir_all(dir.instance_disks())?;
        rustix::mount::mount("tmpfs", dir.instance_disks(), "tmpfs", MountFlags::empty(), None)?;
        Ok(Self { dir, network_namespace: network.gather_instances()?, network_changes, running: Mutex::default() })
    }
}

#[async_trait]
impl Hypervisor for NoOpAgents {
    async fn boot(&self, machine: &Machine) -> Result<()> {
        let id = machine.instance_id.clone();
        let port = machine.agent_port().context("the user data names no port")?;
        let listener = super::on_own_thread(|| {
            rustix::thread::move_into_link_name_space(self.network_namespace.as_fd(), None)?;
            Ok(std::net::TcpListener::bind((machine.private_ip, port))?)
        })?;
        listener.set_nonblocking(true)?;
        let [state, run, logs] = ["state", "run", "logs"].map(|name| self.dir.instance_disk(&id).join(name));
        fs::create_dir_all(&logs)?;
        let authority = certificates(&machine.user_data).context("the user data holds no certificate")?;
        let agent = Agent::new(
            &id,
            authority,
            state,
            run,
            Arc::new(NoOpRuntime { logs, network_changes: self.network_changes.clone() }),
        );
        let serving = agent.serve(TcpListener::from_std(listener)?);
        let task = tokio::spawn(async move {
            if let Err(error) = serving.await {
                eprintln!("sandbox: the no-op agent of {id} failed: {:#}", anyhow::Error::new(error));
            }
        });
        self.running.lock().insert(machine.instance_id.clone(), task);
        Ok(())
    }

    async fn power_off(&self, instance: &str) {
        let Some(task) = self.running.lock().remove(instance) else { return };
        task.abort();
        let _ = task.await;
        let _ = fs::remove_dir_all(self.dir.instance_disk(instance).join("run"));
    }

    async fn terminate(&self, instance: &str) {
        self.power_off(instance).await;
        let _ = fs::remove_dir_all(self.dir.instance_disk(instance));
    }
}

/// The PEM text that the user data would write to the instance's disk.
fn certificates(user_data: &[u8]) -> Option<&str> {
    const END: &str = "-----END CERTIFICATE-----";
    let script = str::from_utf8(user_data).ok()?;
    script.get(script.find("-----BEGIN CERTIFICATE-----")?..script.rfind(END)? + END.len())
}
