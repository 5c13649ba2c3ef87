//! The command lines of `runc`.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

/// A container whose OCI spec is in the bundle.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Runc {
    pub program: PathBuf,
    pub state_dir: PathBuf,
    pub id: String,
    pub rootless: bool,
    /// If not, other processes can outlive the first.
    pub owns_pid_namespace: bool,
    /// The cgroup file with the `oom_kill` count.
    pub oom_counter: Option<PathBuf>,
    /// The `cgroup.procs` files that take the monitor out of the agent's service.
    pub monitor_cgroups: Vec<PathBuf>,
}

impl Runc {
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("--root").arg(&self.state_dir).arg(format!("--rootless={}", self.rootless));
        // With this set, runc would wait for the container to report to systemd.
        command.env_remove("NOTIFY_SOCKET").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    /// Changes the running container's cgroup to the `linux.resources` in the file.
    #[cfg(target_os = "linux")]
    pub fn update_command(&self, resources: &std::path::Path) -> Command {
        let mut command = self.command();
        command.args(["update", "--resources"]).arg(resources).arg(&self.id);
        command
    }

    /// Kills what is left of the container, and removes its cgroup.
    pub fn delete_command(&self) -> Command {
        let mut command = self.command();
        command.args(["delete", "--force", &self.id]);
        command
    }
}
