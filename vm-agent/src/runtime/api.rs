//! What a runtime implements, and the types in its calls.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use async_trait::async_trait;
use tokio::sync::mpsc;
use vm_agent_proto::v1::session_input::Input;
use vm_agent_proto::v1::session_output::Output;
use vm_agent_proto::v1::{CgroupUsage, Container, Mount, PodSpec, ServiceChanges, SessionStart};

/// Starts and finds the runs of one pod.
#[async_trait]
pub trait Runtime: Send + Sync {
    /// The scheme of container ids: `runc` or `process`.
    fn name(&self) -> &'static str;

    /// Whether `start` needs an image. If not, nothing should be pulled.
    fn uses_images(&self) -> bool;

    /// Sets up what the containers share. Repeatable; call it before `start`, also after a restart.
    ///
    /// # Errors
    /// [`Error::Config`] for a setting that cannot be applied, or [`Error::Io`]. The agent tries again.
    async fn prepare_pod(&self, pod: &PodSpec) -> Result<(), Error>;

    /// For a runtime that gives the pod a network of its own: takes in changes to the Services and the NetworkPolicy,
    /// and returns whether it enforces the policy. By default it does not, so a pod that a policy selects waits.
    async fn apply_network(&self, _changes: &ServiceChanges) -> bool {
        false
    }

    /// Starts a run, and returns once its command runs.
    ///
    /// # Errors
    /// Each [`Error`] says what becomes of the container. Nothing runs, and the id may be used again.
    async fn start(&self, request: StartRequest) -> Result<Arc<dyn Run>, Error>;

    /// What the pod asks for and a run of this container goes without, a sentence for each warning.
    async fn unapplied(&self, _pod: Arc<PodSpec>, _container: Container) -> Vec<String> {
        Vec::new()
    }

    /// Gives a running container the CPU and memory that `container` has now.
    ///
    /// # Errors
    /// If that cannot be done now, as with a limit below what is in use. The agent tries again. By default, always.
    async fn resize(&self, _id: &RunId, _pod: Arc<PodSpec>, _container: Container) -> Result<(), Error> {
        Err(Error::Config("this runtime cannot resize a running container".into()))
    }

    /// The CPU time of all the pod's runs, ended ones included, if the runtime keeps count of that.
    async fn pod_cpu_nanos(&self) -> Option<u64> {
        None
    }

    /// The most memory that the pod has held at once, if the runtime knows.
    async fn pod_peak_memory_bytes(&self) -> Option<u64> {
        None
    }

    /// What the pod has used up of its instance, for which it is evicted. It is asked every few seconds, and after a
    /// run has `failed`, when it should also tell what was used up at that run's end. By default nothing.
    async fn exhausted(&self, _failed: Option<&RunId>) -> Option<Resource> {
        None
    }

    /// Finds a run that an earlier agent started, ended or not; `None` if its command never ran.
    /// A run that a reboot cut short has ended with [`Exit::lost`].
    /// A start is not synced to disk, so after a power cut `None` does not prove that nothing ran.
    ///
    /// # Errors
    /// If the run's records cannot be read.
    async fn adopt(&self, id: &RunId) -> Result<Option<Arc<dyn Run>>, Error>;

    /// The directory of a run's log, for [`crate::logs::read`].
    fn log_dir(&self, id: &RunId) -> PathBuf;

    /// The directory with all that a run has written to disk outside its volumes. By default that is only its log.
    fn disk_dir(&self, id: &RunId) -> PathBuf {
        self.log_dir(id)
    }

    /// Kills a run if need be, and deletes its files and its log. Repeatable.
    ///
    /// # Errors
    /// If its processes or files cannot be removed.
    async fn remove(&self, id: &RunId) -> Result<(), Error>;

    /// Undoes `prepare_pod`, once nothing runs. Logs stay. Repeatable.
    ///
    /// # Errors
    /// If a run, mount or namespace cannot be removed.
    async fn release_pod(&self) -> Result<(), Error>;
}

/// One start of one container. Dropping it leaves the run alone.
#[async_trait]
pub trait Run: Send + Sync {
    /// 64 hex digits, different for each run.
    fn container_id(&self) -> &str;

    /// When the command began, in nanoseconds since the Unix epoch.
    fn started_at(&self) -> i64;

    /// Returns when the run has ended and its log is complete. Repeatable and safe to cancel.
    async fn wait(&self) -> Exit;

    /// Signals the run. Does nothing if it has ended.
    ///
    /// # Errors
    /// If the signal cannot be delivered.
    async fn signal(&self, signal: Signal) -> Result<(), Error>;

    /// Runs `start.command` in the container, or attaches to the container if there is none.
    ///
    /// # Errors
    /// [`Error::NotRunning`] if the run has ended, or [`Error::Session`] if the command cannot be started.
    async fn session(&self, start: SessionStart) -> Result<Session, Error>;

    /// Reads CPU and memory use.
    ///
    /// # Errors
    /// [`Error::NotRunning`] if the run has ended, or [`Error::Io`].
    async fn usage(&self) -> Result<Usage, Error>;

    /// The last 4 KiB of what the container wrote to its termination message file.
    async fn termination_message(&self) -> String;
}

/// Names a run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunId {
    /// The container's name, a DNS label.
    pub container: String,
    /// The restart count.
    pub attempt: u32,
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.container, self.attempt)
    }
}

/// All that a run needs.
#[derive(Clone)]
#[non_exhaustive]
pub struct StartRequest {
    /// Names the run.
    pub id: RunId,
    /// The pod, as given to `prepare_pod`.
    pub pod: Arc<PodSpec>,
    /// The container.
    pub container: Container,
    /// The unpacked image; the default if the runtime uses none.
    pub image: RunImage,
    /// The container's mounts, resolved.
    pub mounts: Vec<HostMount>,
    /// Mounted at `/etc/hosts`.
    pub hosts_file: Option<PathBuf>,
    /// Mounted at `/etc/resolv.conf`.
    pub resolv_conf: Option<PathBuf>,
    /// The run of `container.target`, whose process namespace is joined.
    pub target: Option<RunId>,
    /// An ended run whose files this one begins with. Its output waits for the first attachment.
    pub debugs: Option<RunId>,
}

impl StartRequest {
    /// A run with no image and no mounts.
    pub fn new(id: RunId, pod: Arc<PodSpec>, container: Container) -> Self {
        let image = RunImage::default();
        Self {
            id,
            pod,
            container,
            image,
            mounts: Vec::new(),
            hosts_file: None,
            resolv_conf: None,
            target: None,
            debugs: None,
        }
    }
}

/// An image on disk.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RunImage {
    /// Layer directories with overlayfs whiteouts, the lowest first.
    pub layers: Vec<PathBuf>,
    /// The `config` object of the image's configuration.
    pub config: oci_spec::image::Config,
}

/// A mount and the path on the instance that it shows.
#[derive(Clone, Debug)]
pub struct HostMount {
    /// An existing file or directory, with the sub-path applied.
    pub source: PathBuf,
    /// Where and how it is mounted. `read_only` must be set for volumes that are so by nature.
    pub mount: Mount,
}

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Exit {
    /// The exit code, or 128 plus the signal.
    pub code: i32,
    /// The kernel killed a process of the run for lack of memory.
    pub oom_killed: bool,
    /// Nobody saw the end, because the instance rebooted or the monitor was killed. The code is 255.
    pub lost: bool,
    /// In nanoseconds since the Unix epoch.
    pub finished_at: i64,
}

/// Something that an instance can run out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resource {
    /// Memory that killing a process does not give back.
    Memory,
    /// Process ids.
    Pids,
    /// Space or inodes on its disk.
    EphemeralStorage,
}

/// What to send to a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Signal {
    /// The container's stop signal, or else the image's, or else SIGTERM.
    Stop,
    /// SIGKILL.
    Kill,
}

/// A run's use of resources.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// CPU time since the start.
    pub cpu_nanos: u64,
    /// Memory that cannot simply be reclaimed.
    pub memory_working_set_bytes: u64,
    /// More, for a run that has a cgroup.
    pub cgroup: Option<CgroupUsage>,
}

/// An exec or an attachment. Both channels are bounded.
pub struct Session {
    /// Dropping it closes stdin. `Input::Start` is ignored.
    pub input: mpsc::Sender<Input>,
    /// Ends after `Output::ExitCode` or an error. Dropping it leaves an exec running, unless it was started with
    /// `end_with_caller`.
    pub output: mpsc::Receiver<Result<Output, Error>>,
}

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The container's settings cannot be met: it waits with `CreateContainerConfigError`.
    #[error("{0}")]
    Config(String),
    /// The container cannot be put together: it waits with `CreateContainerError`.
    #[error("{0}")]
    Create(String),
    /// The command cannot be started: the run counts, and ends with `StartError` and code 128.
    #[error("{0}")]
    Start(String),
    /// The run has ended.
    #[error("container is not running")]
    NotRunning,
    /// The command of an exec cannot be started, or a session broke.
    #[error("{0}")]
    Session(String),
    /// An operation on the instance failed, as on a full disk. From `start`, treat it as `Create`.
    #[error("cannot {action}")]
    Io {
        /// What was tried.
        action: String,
        /// The cause.
        #[source]
        source: io::Error,
    },
}

impl Error {
    /// For `map_err`: says what was tried.
    pub(super) fn io<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |source| Self::Io { action: action.into(), source: source.into() }
    }
}
