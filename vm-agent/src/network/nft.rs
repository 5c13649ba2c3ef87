//! Writes scripts for the `nft` program, and runs it.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::error::NetworkError;
use super::kernel;

/// The family and name of the table that holds all rules.
pub(super) const TABLE: &str = "inet solopod";
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// Applies all of the script or none of it.
pub(super) async fn run(script: &str) -> Result<(), NetworkError> {
    run_in(None, script).await
}

/// The same in another network namespace.
pub(super) async fn run_in(namespace: Option<&Path>, script: &str) -> Result<(), NetworkError> {
    if script.is_empty() {
        return Ok(());
    }
    // A service's PATH may lack the directories of system programs.
    let program = ["/usr/sbin/nft", "/sbin/nft"].into_iter().find(|path| Path::new(path).exists()).unwrap_or("nft");
    let mut command = Command::new(program);
    command.args(["-f", "-"]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true);
    let runtime = tokio::runtime::Handle::current();
    let mut spawn = || {
        let _context = runtime.enter();
        command.spawn()
    };
    let child = if let Some(namespace) = namespace { kernel::in_namespace(namespace, spawn) } else { spawn() };
    let mut child = child.map_err(NetworkError::Run)?;
    let stdin = child.stdin.take();
    let feed = async { stdin?.write_all(script.as_bytes()).await.ok() };
    let finished = tokio::time::timeout(TIME_LIMIT, async { tokio::join!(feed, child.wait_with_output()).1 }).await;
    let output = finished.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())).map_err(NetworkError::Run)?;
    if output.status.success() {
        return Ok(());
    }
    // Only the first line: the next ones quote the rule, which may be very long.
    let first_line = String::from_utf8_lossy(&output.stderr).lines().next().map(str::to_owned);
    Err(NetworkError::Refused(first_line.unwrap_or_else(|| output.status.to_string())))
}

/// Makes a chain if need be, and replaces its rules. `hook` is empty for a chain that is only jumped to.
pub(super) fn chain(table: &str, name: &str, hook: &str, rules: impl IntoIterator<Item = String>) -> String {
    let hook = if hook.is_empty() { String::new() } else { format!(" {{ {hook}; }}") };
    let rules: String = rules.into_iter().map(|rule| format!("add rule {table} {name} {rule}\n")).collect();
    format!("add chain {table} {name}{hook}\nflush chain {table} {name}\n{rules}")
}

/// Rules that turn a connection down at once, as a closed port does.
pub(super) fn refusal() -> [String; 2] {
    ["meta l4proto tcp reject with tcp reset".to_owned(), "reject".to_owned()]
}
