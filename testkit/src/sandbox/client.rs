//! Handles on a running sandbox, for commands, tests and benchmarks.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use tokio::net::{TcpListener, UnixListener, UnixStream};

use super::audit::Finding;
use super::control::{self, Fault, NetworkChanges, Output, Reply, Request};
use super::layout::{DIR_VARIABLE, SandboxDir};
use super::relay;
use crate::ec2::Snapshot;
use crate::{control_plane, tools};

/// A running sandbox. The handle belongs to no tokio runtime.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub(super) dir: SandboxDir,
}

impl Sandbox {
    /// The sandbox that this process runs in, by way of `sandbox run` or the script that `sandbox up` names.
    ///
    /// # Errors
    /// If this process runs in none.
    pub fn current() -> Result<Self> {
        let dir = std::env::var_os(DIR_VARIABLE).with_context(|| {
            format!("{DIR_VARIABLE} is not set: use this under `sandbox run`, or as `sandbox up` describes")
        })?;
        Ok(Self { dir: SandboxDir(dir.into()) })
    }

    /// The administrator's kubeconfig file.
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.kubeconfig()
    }

    /// A new client for the administrator.
    ///
    /// # Errors
    /// If its kubeconfig cannot be read.
    pub async fn client(&self) -> Result<kube::Client> {
        Ok(control_plane::load_config(&self.kubeconfig()).await?.try_into()?)
    }

    /// The directory that holds `node-agent-N.log`, and each instance's `/var/log` under the instance's id.
    pub fn logs(&self) -> PathBuf {
        self.dir.logs()
    }

    /// The settings file of a `node-agent` replica.
    pub fn settings(&self, replica: u8) -> PathBuf {
        self.dir.settings(replica)
    }

    /// A command, such as `kubectl` or `aws`, with the environment that `sandbox run` gives.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", r#". "$0" && exec "$@""#]).arg(self.dir.environment()).arg(program);
        command
    }

    /// Kills one `node-agent` replica, or all, waits for `down`, and starts it again. Returns once it is ready
    /// and, if all were killed, one leads.
    ///
    /// # Errors
    /// If the sandbox has ended, or cannot do it.
    pub async fn restart_agent(&self, replica: Option<u8>, down: Duration) -> Result<()> {
        self.ask(Request::RestartAgent { replica, down }).await
    }

    /// Waits until a replica leads, and returns its number.
    ///
    /// # Errors
    /// If the sandbox has ended, or cannot do it.
    pub async fn leader(&self) -> Result<u8> {
        self.ask(Request::Leader).await
    }

    /// What is wrong in the account, if it has not come right within `patience`.
    ///
    /// # Errors
    /// If the sandbox has ended, or cannot do it.
    pub async fn audit(&self, patience: Duration) -> Result<Vec<Finding>> {
        self.ask(Request::Audit { patience }).await
    }

    /// Makes something go wrong.
    ///
    /// # Errors
    /// If the sandbox has ended, or cannot do it.
    pub async fn inject(&self, fault: Fault) -> Result<()> {
        self.ask(Request::Fault(fault)).await
    }

    /// How often each EC2 action has been called.
    ///
    /// # Errors
    /// If the sandbox has ended, or cannot do it.
    pub async fn call_counts(&self) -> Result<BTreeMap<String, u64>> {
        self.ask(Request::Calls).await
    }

    /// Everything in the simulated account.
    ///
    /// # Errors
    /// If the sandbox has ended, or cannot do it.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        self.ask(Request::Snapshot).await
    }

    /// What IAM would have had to allow for the calls so far.
    ///
    /// # Errors
    /// If the sandbox cannot be reached.
    pub async fn accesses(&self) -> Result<Vec<crate::ec2::Access>> {
        self.ask(Request::Accesses).await
    }

    /// Adds or replaces a security group.
    ///
    /// # Errors
    /// If the sandbox cannot be reached.
    pub async fn add_group(&self, group: crate::ec2::SecurityGroup) -> Result<()> {
        self.ask(Request::AddGroup(group)).await
    }

    /// Runs a command as root on a machine: an instance by its id, or a replica as `node-agent-N`.
    ///
    /// # Errors
    /// If the sandbox has ended, or cannot do it.
    pub async fn exec(&self, machine: &str, command: &[impl AsRef<str>]) -> Result<Output> {
        let command = command.iter().map(|word| word.as_ref().to_owned()).collect();
        self.ask(Request::Exec { machine: machine.to_owned(), command }).await
    }

    /// Opens a TCP connection to an address inside the sandbox, such as a pod's.
    ///
    /// # Errors
    /// If the sandbox has ended, or cannot do it.
    pub async fn connect(&self, address: SocketAddr) -> Result<UnixStream> {
        let ((), stream) = self.exchange(Request::Connect(address)).await?;
        Ok(stream)
    }

    /// A listener that gets the connections which are made to `port` of 10.0.255.1 inside the sandbox.
    ///
    /// # Errors
    /// If the sandbox has ended, or cannot do it.
    pub async fn offer(&self, port: u16) -> Result<UnixListener> {
        let socket = self.dir.0.join(format!("port-{port}"));
        let listener = UnixListener::bind(&socket)?;
        self.ask::<()>(Request::Offer(port, socket)).await?;
        Ok(listener)
    }

    /// Serves a registry at `port` of 10.0.255.1 inside the sandbox, for as long as the runtime lasts.
    ///
    /// # Errors
    /// As [`offer`](Self::offer).
    pub async fn offer_registry(&self, port: u16, registry: crate::registry::Registry) -> Result<()> {
        let listener = self.offer(port).await?;
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(crate::registry::serve_connection(registry.clone(), stream));
            }
        });
        Ok(())
    }

    /// Carries each connection to `listener` to an address inside the sandbox, until dropped.
    ///
    /// # Errors
    /// If the listener fails.
    pub async fn forward(self, listener: TcpListener, address: SocketAddr) -> Result<()> {
        let connect = move || {
            let sandbox = self.clone();
            async move { sandbox.connect(address).await }
        };
        Ok(relay::serve(listener, connect).await?)
    }

    pub(crate) async fn network_changes(&self) -> Result<NetworkChanges> {
        self.ask(Request::NetworkChanges).await
    }

    pub(super) async fn teardown(&self, patience: Duration) -> Result<Vec<String>> {
        self.ask(Request::WindUp { patience }).await
    }

    async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        Ok(self.exchange(request).await?.0)
    }

    async fn exchange<T: DeserializeOwned>(&self, request: Request) -> Result<(T, UnixStream)> {
        let gone = || format!("the sandbox in {} is not running", self.dir.0.display());
        let mut stream = UnixStream::connect(self.dir.control_socket()).await.with_context(gone)?;
        control::send(&mut stream, &request).await.with_context(gone)?;
        let reply: Reply<T> = control::receive(&mut stream).await.with_context(gone)?;
        Ok((reply.map_err(|message| anyhow!(message))?, stream))
    }
}

/// A sandbox that this process started. It winds up by itself once this is dropped or the process ends.
#[derive(Debug)]
pub struct OwnedSandbox {
    sandbox: Sandbox,
    program: Child,
    messages: File,
}

impl OwnedSandbox {
    /// Runs the `sandbox` program at `program` with the flags of `sandbox run`, and blocks until it is ready.
    ///
    /// # Errors
    /// If it cannot be run, or ends before it is ready.
    pub fn start(program: &Path, flags: &[&str]) -> Result<Self> {
        let messages = tempfile::tempfile()?;
        // The command ends when its input closes, whichever way we end.
        let script = format!("echo \"${DIR_VARIABLE}\"; exec cat");
        let mut command = Command::new(program);
        command.arg("run").args(flags).args(["--", "sh", "-c", &script]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(messages.try_clone()?);
        let mut program = command.spawn().with_context(|| format!("could not start {}", program.display()))?;
        let mut dir = String::new();
        BufReader::new(program.stdout.take().context("no pipe")?).read_line(&mut dir)?;
        let started = Self { sandbox: Sandbox { dir: SandboxDir(dir.trim_end().into()) }, program, messages };
        if dir.is_empty() {
            started.finish()?;
            bail!("the sandbox ended at once");
        }
        Ok(started)
    }

    /// The end of what the program has written to its standard error.
    pub fn messages(&self) -> String {
        use std::os::fd::AsRawFd;
        tools::log_tail(Path::new(&format!("/proc/self/fd/{}", self.messages.as_raw_fd())))
    }

    /// Deletes the remaining pods, audits and cleans up. It blocks.
    ///
    /// # Errors
    /// If the audit finds something, or the sandbox had failed.
    pub fn finish(mut self) -> Result<()> {
        let status = self.program.wait()?;
        ensure!(status.success(), "the sandbox ended with {status}:\n{}", self.messages());
        Ok(())
    }
}

impl Deref for OwnedSandbox {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}
