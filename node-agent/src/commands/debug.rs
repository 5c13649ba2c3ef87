//! `node-agent debug`: an exec in a pod that has failed, which `kubectl` refuses by itself.

use std::io::{IsTerminal, Read};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::{AttachParams, AttachedProcess, TerminalSize};
use kube::{Api, Client};
use provider_core::pod::{has_succeeded, is_terminal, recorded_containers};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};

use super::pod_name::{NamespacedName, parse_name};
use crate::connect::ClusterArgs;

const UNREACHABLE: &str = "cannot reach the pod's files, which are there only for its class's keepFailedFor and until \
                           another pod needs the room";

#[derive(Args)]
#[command(after_help = "\
It needs the rights of `kubectl exec`, and ends with the command's exit code.

Examples:
  node-agent debug ci/build-x7k2p
  node-agent debug ci/build-x7k2p -- tar cf - /work/reports > reports.tar")]
pub struct DebugArgs {
    /// The failed pod.
    #[arg(value_name = "NAMESPACE/POD")]
    pod: NamespacedName,
    /// Its container, if not the first that failed.
    #[arg(short, long, value_name = "NAME", value_parser = parse_name)]
    container: Option<String>,
    /// Passes standard input on, with a terminal if there is one here. The default shell always gets it.
    #[arg(short = 'i', long)]
    stdin: bool,
    /// What to run in place of sh.
    #[arg(last = true)]
    command: Vec<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub async fn run(DebugArgs { pod, container, stdin, command, cluster }: DebugArgs) -> Result<ExitCode> {
    let mut config = cluster.config().await?;
    config.read_timeout = None;
    let client = Client::try_from(config)?;
    let found = pod.pod(&client).await?;
    ensure!(
        is_terminal(&found) && !has_succeeded(&found),
        "the pod {pod} has not failed; use kubectl exec while it runs"
    );
    let container = container.or_else(|| first_to_fail(&found)).context("none of its containers has run")?;
    let (stdin, command) = if command.is_empty() { (true, vec!["sh".to_owned()]) } else { (stdin, command) };
    let tty = stdin && std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
    let params = AttachParams::default().container(container).stdin(stdin).tty(tty).stderr(!tty);
    let attached = Api::<Pod>::namespaced(client, &pod.namespace).exec(&pod.name, command, &params).await;
    let mut process = attached.context(UNREACHABLE)?;
    let _terminal = tty.then(RawTerminal::enter).transpose()?;
    let status = process.take_status().context("the session has no status")?;
    let (out, errors) = (relay(process.stdout(), tokio::io::stdout()), relay(process.stderr(), tokio::io::stderr()));
    tokio::select! {
        relayed = async { tokio::try_join!(out, errors) } => relayed.map(drop)?,
        Err(error) = send_input(&mut process) => return Err(error),
    }
    exit_code(&status.await.context("the session was cut short, as when the pod's instance ends")?)
}

/// A sidecar that was stopped has an exit code too, so the pod's own containers come first.
fn first_to_fail(pod: &Pod) -> Option<String> {
    let own = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let exit_code = |status: &ContainerStatus| {
        let ends = [&status.state, &status.last_state].into_iter().flatten().filter_map(|it| it.terminated.as_ref());
        ends.filter(|end| end.finished_at.is_some()).map(|end| end.exit_code).next()
    };
    let ended = own.chain(recorded_containers(pod)).filter_map(|status| Some((status, exit_code(status)?)));
    let is_sidecar = |name: &str| {
        let init = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
        init.filter(|it| it.name == name).any(|it| it.restart_policy.as_deref() == Some("Always"))
    };
    ended.min_by_key(|(status, code)| (is_sidecar(&status.name), *code == 0)).map(|(status, _)| status.name.clone())
}

async fn relay(from: Option<impl AsyncRead + Unpin>, mut to: impl AsyncWrite + Unpin) -> Result<()> {
    if let Some(mut from) = from {
        tokio::io::copy(&mut from, &mut to).await?;
    }
    Ok(())
}

async fn send_input(process: &mut AttachedProcess) -> Result<()> {
    let (input, sizes) = (process.stdin(), process.terminal_size());
    let typed = async {
        let Some(mut input) = input else { return Ok(()) };
        // A read by the runtime would keep the program from ending until the next key.
        let (sender, mut chunks) = tokio::sync::mpsc::channel(4);
        std::thread::spawn(move || {
            let mut buffer = [0; 8192];
            while let Ok(length @ 1..) = std::io::stdin().read(&mut buffer)
                && sender.blocking_send(buffer[..length].to_vec()).is_ok()
            {}
        });
        while let Some(chunk) = chunks.recv().await
            && input.write_all(&chunk).await.is_ok()
        {}
        anyhow::Ok(())
    };
    let resized = async {
        let Some(mut sizes) = sizes else { return Ok(()) };
        let mut changes = signal(SignalKind::window_change())?;
        loop {
            let size = termios::tcgetwinsize(std::io::stdout())?;
            let _ = sizes.try_send(TerminalSize { width: size.ws_col, height: size.ws_row });
            changes.recv().await;
        }
    };
    tokio::try_join!(typed, resized).map(drop)
}

fn exit_code(status: &Status) -> Result<ExitCode> {
    let mut causes = status.details.iter().flat_map(|details| details.causes.iter().flatten());
    let code = causes.find(|cause| cause.reason.as_deref() == Some("ExitCode")).and_then(|it| it.message.as_ref());
    match code.and_then(|code| code.parse::<u8>().ok()) {
        Some(code) => Ok(code.into()),
        None if status.status.as_deref() == Some("Success") => Ok(ExitCode::SUCCESS),
        None => bail!("{UNREACHABLE}: {}", status.message.as_deref().unwrap_or("the session failed")),
    }
}

/// Passes every key on as it is, until this is dropped.
struct RawTerminal(Termios);

impl RawTerminal {
    fn enter() -> Result<Self> {
        let before = termios::tcgetattr(std::io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(std::io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(std::io::stdin(), OptionalActions::Now, &self.0);
    }
}
