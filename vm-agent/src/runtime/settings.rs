//! The settings of the two built-in runtimes.

use std::io;
use std::path::PathBuf;

/// Where and how runs are kept.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// On disk: logs, writable layers and exit records.
    pub state_dir: PathBuf,
    /// Memory-backed and emptied by a reboot: sockets and OCI specs, which hold secrets.
    pub run_dir: PathBuf,
    /// A program whose `main` begins with [`run_helper`](super::run_helper).
    pub helper: PathBuf,
    /// `runc`, or a program with the same command line.
    pub runc: PathBuf,
    /// The pod's cgroup is `{cgroup_parent}/pod`, and the monitors' is `{cgroup_parent}/monitors`.
    pub cgroup_parent: PathBuf,
    /// The network namespace that containers join, unless the pod has `hostNetwork`. With none they use the agent's.
    pub network_namespace: Option<PathBuf>,
    /// Holds `Localhost` seccomp profiles.
    pub seccomp_dir: PathBuf,
    /// Hold the CDI specs that describe GPUs; a later directory wins.
    pub cdi_dirs: Vec<PathBuf>,
    /// Bounds each run's log.
    pub log_limits: crate::logs::Limits,
    /// Logs go to `pods` and `containers` in this directory, as a kubelet's do in `/var/log`. With none they stay in `state_dir`.
    pub log_dir: Option<PathBuf>,
    /// That of containers.
    pub oom_score_adj: i32,
}

impl Settings {
    /// The usual settings, with this program as the helper.
    ///
    /// # Errors
    /// If a path is empty, or the current directory or program cannot be found.
    pub fn new(state_dir: impl Into<PathBuf>, run_dir: impl Into<PathBuf>) -> io::Result<Self> {
        Ok(Self {
            state_dir: std::path::absolute(state_dir.into())?,
            run_dir: std::path::absolute(run_dir.into())?,
            helper: std::env::current_exe()?,
            runc: "runc".into(),
            cgroup_parent: "/solopod".into(),
            network_namespace: None,
            seccomp_dir: "/var/lib/kubelet/seccomp".into(),
            cdi_dirs: vec!["/etc/cdi".into(), "/var/run/cdi".into()],
            log_limits: crate::logs::Limits::default(),
            log_dir: None,
            oom_score_adj: super::os::POD_OOM_SCORE_ADJ,
        })
    }
}
