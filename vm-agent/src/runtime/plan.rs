//! The plan that the agent hands to a monitor.

use serde::{Deserialize, Serialize};

use super::files::RunFiles;
use super::invocation::{Invocation, User};
use super::runc::Runc;
use crate::logs::Limits;

/// Holds secrets.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Plan {
    pub files: RunFiles,
    pub container_id: String,
    pub launcher: Launcher,
    pub stop_signal: i32,
    pub stdin: bool,
    pub stdin_once: bool,
    pub tty: bool,
    pub log_limits: Limits,
    #[serde(default)]
    pub awaits_attachment: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Launcher {
    Runc(Runc),
    Host(HostCommand),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct HostCommand {
    pub invocation: Invocation,
    /// `None` keeps the agent's.
    pub user: Option<User>,
    pub no_new_privileges: bool,
}
