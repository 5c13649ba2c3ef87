//! Starting and ending the inner process.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Error, Result, anyhow};
use tokio::net::UnixListener;
use tokio_util::task::AbortOnDropHandle;

use super::{environment, image_relay, overlay};
use crate::sandbox::cli::Options;
use crate::sandbox::control::{self, Reply};
use crate::sandbox::layout::SandboxDir;
use crate::sandbox::lifeline::{self, HostPorts, Orders};
use crate::sandbox::{Sandbox, cgroups};
use crate::tools::{self, Scratch};

const NO_NAMESPACES: &str = "the sandbox's inner process ended. If the system refused it namespaces, run as root \
    (in a container, with --privileged), or allow user namespaces: on Ubuntu, \
    `sysctl kernel.apparmor_restrict_unprivileged_userns=0`";

pub struct Inner {
    process: tokio::process::Child,
    lifeline: tokio::net::UnixStream,
    _image_relay: Option<AbortOnDropHandle<()>>,
    scratch: Scratch,
}

impl Inner {
    pub async fn launch(options: Options) -> Result<Self> {
        let overlay = overlay::read(options.config.as_deref())?;
        if options.vms && !tools::vm_image_dir().exists() {
            tools::set_up(tools::Extra::Vms)?;
        }
        let remove_cgroups = |dir: &Path| cgroups::remove(&SandboxDir(dir.to_owned()).cgroup());
        let scratch = Scratch::new_in(&std::env::temp_dir(), "sandbox", remove_cgroups)
            .with_context(|| format!("could not make a folder in {}", std::env::temp_dir().display()))?;
        let dir = SandboxDir(scratch.path().to_owned());
        make_log_dir(&dir, options.logs.as_deref())?;
        let ports = HostPorts::bind()?;
        environment::write(&dir, ports.ec2.local_addr()?)?;
        let image_relay = options.public_images.then(|| UnixListener::bind(dir.image_relay_socket())).transpose()?;

        eprintln!("sandbox: starting a Kubernetes control plane, a simulated EC2 and node-agent");
        let (ours, theirs) = UnixStream::pair()?;
        ports.send(&ours)?;
        let mut lifeline = lifeline::asynchronous(ours)?;
        let process = tokio::process::Command::from(in_namespaces(theirs)?).spawn().context("could not run unshare")?;
        let orders = Orders { dir: dir.0, options, overlay };
        control::send(&mut lifeline, &orders).await.context(NO_NAMESPACES)?;
        let _image_relay = image_relay.map(|socket| AbortOnDropHandle::new(tokio::spawn(image_relay::serve(socket))));
        Ok(Self { process, lifeline, _image_relay, scratch })
    }

    pub fn sandbox(&self) -> Sandbox {
        Sandbox { dir: SandboxDir(self.scratch.path().to_owned()) }
    }

    pub async fn ready(&mut self) -> Result<()> {
        let reply: Reply<()> = control::receive(&mut self.lifeline).await.map_err(|_| anyhow!(NO_NAMESPACES))?;
        reply.map_err(Error::msg)
    }

    /// Resolves if the sandbox breaks after it was ready.
    pub async fn failure(&mut self) -> Error {
        let reply = control::receive::<Reply<()>>(&mut self.lifeline).await;
        Error::msg(reply.ok().and_then(Result::err).unwrap_or_else(|| "the sandbox's inner process ended".to_owned()))
    }

    /// Returns when every process of the sandbox is gone, and its directory and cgroups too.
    pub async fn end(self) {
        let Self { mut process, lifeline, scratch, .. } = self;
        drop(lifeline);
        let _ = process.wait().await;
        drop(scratch);
    }
}

fn make_log_dir(dir: &SandboxDir, kept: Option<&Path>) -> Result<()> {
    let Some(kept) = kept else { return Ok(fs::create_dir(dir.logs())?) };
    // Sandboxes can be given the same directory, and their instances have the same ids.
    let own = std::path::absolute(kept)?.join(dir.cgroup());
    fs::create_dir_all(&own).with_context(|| format!("could not make the log folder {}", own.display()))?;
    eprintln!("sandbox: logs are kept in {}", own.display());
    Ok(std::os::unix::fs::symlink(own, dir.logs())?)
}

fn in_namespaces(lifeline: UnixStream) -> Result<Command> {
    let mut command = Command::new(tools::find("unshare")?);
    if !rustix::process::geteuid().is_root() {
        eprintln!("sandbox: without root, pods get no resource limits and can run only as user 0");
        command.args(["--user", "--map-root-user"]);
    }
    command.args(["--net", "--mount", "--ipc", "--uts", "--pid", "--mount-proc", "--kill-child"]);
    command.arg(std::env::current_exe()?).arg("inside");
    command.stdin(OwnedFd::from(lifeline)).stdout(Stdio::null()).process_group(0);
    tools::die_with_parent(&mut command);
    Ok(command)
}
