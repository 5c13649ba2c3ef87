//! The outer process, which stays on the host.

mod environment;
mod image_relay;
mod launch;
mod overlay;

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

use self::launch::Inner;
use super::cli::Options;
use super::{Sandbox, audit, control};
use crate::tools;

/// How long pods and their instances may take to go after the command has ended.
const WIND_UP_LIMIT: Duration = Duration::from_secs(120);

/// Starts a sandbox, does `work` with it and removes it, also when a signal comes first. Returns the exit code.
pub async fn with_sandbox(options: Options, work: impl AsyncFnOnce(&Sandbox) -> Result<u8>) -> Result<u8> {
    let interruption = interruption()?;
    let mut inner = Inner::launch(options).await?;
    let sandbox = inner.sandbox();
    let worked = async {
        inner.ready().await?;
        tokio::select! {
            outcome = work(&sandbox) => outcome,
            error = inner.failure() => Err(error),
        }
    };
    let outcome = tokio::select! {
        biased;
        code = interruption => Ok(code),
        outcome = worked => outcome,
    };
    inner.end().await;
    outcome
}

pub async fn up(options: Options) -> Result<u8> {
    let announce = async |sandbox: &Sandbox| {
        println!(
            "The sandbox is up; Ctrl-C ends it. In another terminal:\n\n    . {}\n    kubectl get nodes\n\n\
             That sets PATH, the AWS variables and KUBECONFIG={}\nLogs are in {}",
            sandbox.dir.environment().display(),
            sandbox.kubeconfig().display(),
            sandbox.logs().display(),
        );
        std::future::pending().await
    };
    // A signal is the ordinary way for this command to end.
    with_sandbox(options, announce).await.map(|_| 0)
}

pub async fn run(options: Options, words: &[OsString]) -> Result<u8> {
    let (program, arguments) = words.split_first().context("no command was given")?;
    let work = async |sandbox: &Sandbox| {
        let mut command = sandbox.command(program);
        tools::die_with_parent(command.args(arguments));
        let code = control::exit_code(tokio::process::Command::from(command).kill_on_drop(true).status().await?);
        let clean = teardown(sandbox).await?;
        Ok(if code == 0 { u8::from(!clean) } else { code })
    };
    with_sandbox(options, work).await
}

/// Deletes the remaining pods and audits. Returns whether all is well.
async fn teardown(sandbox: &Sandbox) -> Result<bool> {
    let remaining = sandbox.teardown(WIND_UP_LIMIT).await.context("could not delete the pods")?;
    for pod in &remaining {
        eprintln!("sandbox: pod {pod} was deleted and is still there after {WIND_UP_LIMIT:?}");
    }
    let findings = sandbox.audit(WIND_UP_LIMIT).await?;
    eprintln!("{}", audit::report(&findings));
    Ok(remaining.is_empty() && findings.is_empty())
}

/// Resolves to a shell's exit code for the first signal that asks us to end.
fn interruption() -> Result<impl Future<Output = u8>> {
    let mut waits = Vec::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let mut signals = signal(kind)?;
        waits.push(Box::pin(async move {
            signals.recv().await;
            128 + kind.as_raw_value() as u8
        }));
    }
    Ok(async { futures::future::select_all(waits).await.0 })
}
