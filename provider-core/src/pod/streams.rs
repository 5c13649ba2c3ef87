//! Logs, sessions, forwarded connections and resource usage.

use bytes::Bytes;
use futures::stream::BoxStream;
use jiff::Timestamp;

use super::LifecycleError;

/// Which part of a container's log to read. The kubelet API adds timestamps and applies the byte limit itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogOptions {
    /// Read the run that the container's `lastState` describes, in place of the latest run.
    pub previous: bool,
    /// Go on until the run ends.
    pub follow: bool,
    /// Begin this many lines before the end.
    pub tail_lines: Option<u64>,
    /// Leave out what was written before this time.
    pub since: Option<Timestamp>,
    /// Read a container of this DaemonSet, given as `namespace/name`, that runs beside the pod. An empty name is its first.
    pub daemon_set: Option<String>,
}

/// One line of a log with its newline, or a part of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogRecord {
    /// When it was written.
    pub time: Timestamp,
    /// Its exact bytes.
    pub data: Bytes,
}

/// A log, oldest record first.
pub type LogStream = BoxStream<'static, Result<LogRecord, LifecycleError>>;

/// Bytes from a client. They are read only as fast as they can be passed on.
pub type ByteStream = BoxStream<'static, Bytes>;

/// Bytes from a port of a pod. The stream ends when the pod closes the connection; dropping it closes it too.
pub type Connection = BoxStream<'static, Result<Bytes, LifecycleError>>;

/// A request to run a command in a container, or to attach to it.
#[non_exhaustive]
pub struct SessionRequest {
    /// The container's name.
    pub container: String,
    /// The command; with none, attach to the container's own process.
    pub command: Vec<String>,
    /// Whether the client sends standard input.
    pub stdin: bool,
    /// Whether it wants standard output.
    pub stdout: bool,
    /// Whether it wants standard error.
    pub stderr: bool,
    /// Whether it wants a terminal.
    pub tty: bool,
    /// What it sends.
    pub input: BoxStream<'static, SessionInput>,
}

impl SessionRequest {
    /// A session with both outputs, no input and no terminal.
    pub fn new(container: impl Into<String>, command: Vec<String>) -> Self {
        let input = Box::pin(futures::stream::empty());
        Self { container: container.into(), command, stdin: false, stdout: true, stderr: true, tty: false, input }
    }
}

/// What a client sends to a session.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SessionInput {
    /// Standard input.
    Stdin(Bytes),
    /// The end of standard input.
    CloseStdin,
    /// The terminal's new size.
    Resize {
        /// Its width.
        columns: u16,
        /// Its height.
        rows: u16,
    },
}

/// What a session sends to its client.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SessionOutput {
    /// Standard output, or the terminal's.
    Stdout(Bytes),
    /// Standard error.
    Stderr(Bytes),
    /// The exit code, which comes last.
    Exit(i32),
}

/// A session's output. One that ends without [`SessionOutput::Exit`] has failed. Dropping it hangs up.
pub type Session = BoxStream<'static, Result<SessionOutput, LifecycleError>>;

/// One reading of what a running container uses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ContainerUsage {
    /// The container's name.
    pub name: String,
    /// When it started.
    pub started_at: Timestamp,
    /// When the reading was taken.
    pub read_at: Timestamp,
    /// The CPU time that it has used in all.
    pub cpu_nanos: u64,
    /// The CPU time of its whole pod, ended containers included, if the provider knows that.
    pub pod_cpu_nanos: Option<u64>,
    /// Its memory, less the file cache that can be dropped.
    pub memory_working_set_bytes: u64,
    /// The persistent volumes of its pod. One container's reading is enough for each.
    pub volumes: Vec<crate::stats::VolumeStats>,
    /// What its cgroup counts, if it has one.
    pub cgroup: Option<CgroupUsage>,
    /// What its pod has received and sent. One container's reading is enough.
    pub network: Option<[NetworkCounters; 2]>,
    /// Its pod's disk. One container's reading is enough.
    pub disk: Option<crate::stats::FsStats>,
}

/// A container's counters, as the kernel keeps them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CgroupUsage {
    /// All its memory.
    pub memory_bytes: u64,
    /// The part that no file backs.
    pub memory_rss_bytes: u64,
    /// Its file cache.
    pub memory_cache_bytes: u64,
    /// The periods in which its CPU limit applied.
    pub cpu_periods: u64,
    /// Those in which it was throttled.
    pub cpu_throttled_periods: u64,
    /// For how long it was.
    pub cpu_throttled_nanos: u64,
    /// Its reads from disks.
    pub reads: u64,
    /// Its writes to disks.
    pub writes: u64,
    /// The size of those reads.
    pub read_bytes: u64,
    /// The size of those writes.
    pub written_bytes: u64,
}

/// One direction of a pod's traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NetworkCounters {
    /// Its size.
    pub bytes: u64,
    /// Its packets.
    pub packets: u64,
    /// Those that failed.
    pub errors: u64,
    /// Those that were dropped.
    pub dropped: u64,
}
