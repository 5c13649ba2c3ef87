use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, PidfdFlags, Signal, getpid, getppid, pidfd_open, pidfd_send_signal};
use tokio::sync::watch;

const TAIL_BYTES: u64 = 4096;

/// Why a [`Process`] is not running.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProcessError {
    /// It could not be started.
    #[error("could not start {name}")]
    Start {
        /// The program.
        name: String,
        /// What the system said.
        #[source]
        source: io::Error,
    },
    /// It ended.
    #[error("{name} ended ({status}); its log ends:\n{log}")]
    Ended {
        /// The program.
        name: String,
        /// How it ended.
        status: ExitStatus,
        /// The end of its output.
        log: String,
    },
}

/// A server process that writes to a log file, and is killed when this is dropped or when we die.
///
/// It belongs to no tokio runtime, so tests can share one through a static.
#[derive(Debug)]
pub struct Process {
    name: String,
    log: PathBuf,
    id: u32,
    handle: OwnedFd,
    status: watch::Receiver<Option<ExitStatus>>,
    keeper: Option<JoinHandle<()>>,
}

impl Process {
    /// Starts `command` in a process group of its own, out of reach of Ctrl-C, appending its output to `log`.
    pub fn spawn(mut command: Command, log: impl Into<PathBuf>) -> Result<Self, ProcessError> {
        let name = Path::new(command.get_program()).file_name().unwrap_or_default().to_string_lossy().into_owned();
        let log = log.into();
        let started = File::options().create(true).append(true).open(&log).and_then(|output| {
            command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).process_group(0);
            die_with_parent(&mut command);
            Self::keep(name.clone(), log, move || command.spawn())
        });
        started.map_err(|source| ProcessError::Start { name, source })
    }

    /// Calls `start` on a new thread, which lives as long as the child: the kernel sends the
    /// parent-death signal when the spawning thread ends, not the process.
    pub(crate) fn keep(
        name: String,
        log: PathBuf,
        start: impl FnOnce() -> io::Result<Child> + Send + 'static,
    ) -> io::Result<Self> {
        let (report_start, started) = mpsc::channel();
        let (report_end, status) = watch::channel(None);
        let keeper = thread::Builder::new().spawn(move || match start() {
            Ok(mut child) => {
                let handle = pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
                let _ = report_start.send(handle.map(|handle| (child.id(), handle)).map_err(Into::into));
                report_end.send_replace(child.wait().ok());
            }
            Err(error) => drop(report_start.send(Err(error))),
        })?;
        let (id, handle) = started.recv().map_err(io::Error::other)??;
        Ok(Self { name, log, id, handle, status, keeper: Some(keeper) })
    }

    /// Its process id, unless it has ended.
    pub fn id(&self) -> Option<u32> {
        self.status.borrow().is_none().then_some(self.id)
    }

    /// Sends a signal, unless the process has ended.
    pub fn signal(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.handle, signal);
    }

    /// Waits for the process to end, and says how it did.
    pub fn ended(&self) -> impl Future<Output = ProcessError> + use<> {
        let (name, log, mut status) = (self.name.clone(), self.log.clone(), self.status.clone());
        async move {
            let status = status.wait_for(Option::is_some).await.ok().and_then(|status| *status).unwrap_or_default();
            ProcessError::Ended { name, status, log: log_tail(&log) }
        }
    }

    /// Sends SIGKILL and waits for the end, without blocking the thread as dropping does.
    pub async fn kill(self) {
        self.signal(Signal::KILL);
        self.ended().await;
    }

    /// The last lines of the output.
    pub fn log_tail(&self) -> String {
        log_tail(&self.log)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.keeper.take().map(JoinHandle::join);
    }
}

/// The last lines of a log file, or why they cannot be read.
pub fn log_tail(log: &Path) -> String {
    let read = || -> io::Result<String> {
        let mut file = File::open(log)?;
        let skipped = file.metadata()?.len().saturating_sub(TAIL_BYTES);
        file.seek(SeekFrom::Start(skipped))?;
        let mut bytes = Vec::new();
        file.take(TAIL_BYTES).read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        Ok(text.split_once('\n').filter(|_| skipped > 0).map_or(&*text, |(_, whole_lines)| whole_lines).to_owned())
    };
    read().unwrap_or_else(|error| format!("({}: {error})", log.display()))
}

/// Has the kernel kill the child when the thread that spawns it ends.
#[allow(unsafe_code)]
pub(crate) fn die_with_parent(command: &mut Command) {
    let parent = getpid();
    let arrange = move || {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(arrange) };
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, dir: &Path) -> Process {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Process::spawn(command, dir.join("log")).unwrap()
    }

    #[tokio::test]
    async fn an_end_is_reported_with_the_last_whole_lines() {
        let dir = tempfile::tempdir().unwrap();
        let message = shell("seq 100000; echo broken >&2; exit 3", dir.path()).ended_while_kept().await;
        assert!(message.starts_with("sh ended (exit status: 3); its log ends:\n99"), "{message}");
        assert!(message.ends_with("100000\nbroken\n"), "{message}");
    }

    #[tokio::test]
    async fn outlives_the_thread_that_started_it_but_not_its_handle() {
        let dir = tempfile::tempdir().unwrap();
        let spawn = || thread::scope(|scope| scope.spawn(|| shell("exec sleep 600", dir.path())).join().unwrap());
        let signalled = spawn();
        signalled.signal(Signal::TERM);
        assert!(signalled.ended_while_kept().await.contains("SIGTERM"));
        let ended = spawn().ended();
        assert!(ended.await.to_string().contains("SIGKILL"));
    }

    impl Process {
        async fn ended_while_kept(self) -> String {
            self.ended().await.to_string()
        }
    }
}
