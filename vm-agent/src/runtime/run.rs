//! The agent's handle on a run, which talks to the run's monitor.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use vm_agent_proto::v1::SessionStart;

use super::api::{Error, Exit, Run, RunId, Session, Signal, Usage};
use super::backend::Backend;
use super::files::{RunFiles, StartRecord};
use super::request::request;
use super::session;
use super::wire::{self, Frame, Message};
use crate::blocking::blocking;
use crate::time::now;

const RETRY_DELAY: Duration = Duration::from_millis(20);

pub(super) struct MonitoredRun {
    id: RunId,
    files: RunFiles,
    record: StartRecord,
    backend: Arc<dyn Backend>,
    exit: watch::Receiver<Option<Exit>>,
    _watcher: AbortOnDropHandle<()>,
}

impl MonitoredRun {
    pub fn follow(id: RunId, files: RunFiles, record: StartRecord, backend: Arc<dyn Backend>) -> Self {
        let (sender, exit) = watch::channel(None);
        let ended = wait_for_exit(id.clone(), files.clone(), backend.clone());
        let watcher = tokio::spawn(async move {
            sender.send_replace(Some(ended.await));
        });
        Self { id, files, record, backend, exit, _watcher: AbortOnDropHandle::new(watcher) }
    }

    fn check_running(&self) -> Result<(), Error> {
        if self.exit.borrow().is_some() { Err(Error::NotRunning) } else { Ok(()) }
    }
}

/// Repeats a request until the monitor accepts it or is known to be gone.
/// No other error will do: taking a live monitor for dead would end its container.
async fn retry_until_accepted(files: &RunFiles, message: impl Fn() -> Message) -> Option<UnixStream> {
    loop {
        if let Ok(stream) = request(files, message()).await {
            let mut stream = stream?;
            if wire::read(&mut stream).await.is_ok() {
                return Some(stream);
            }
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

pub(super) async fn watch(files: &RunFiles) -> Option<UnixStream> {
    retry_until_accepted(files, || Message::Watch).await
}

/// Returns when the monitor has cleaned up, or is gone.
pub(super) async fn kill_and_wait(files: &RunFiles) {
    retry_until_accepted(files, || Message::Signal(Signal::Kill)).await;
    if let Some(mut stream) = watch(files).await {
        while wire::read(&mut stream).await.is_ok() {}
    }
}

async fn wait_for_exit(id: RunId, files: RunFiles, backend: Arc<dyn Backend>) -> Exit {
    while let Some(mut stream) = watch(&files).await {
        if let Ok(Frame::Message(Message::Exited(exit))) = wire::read(&mut stream).await {
            return exit;
        }
    }
    let read_exit = move || {
        files.recorded_exit().unwrap_or_else(|| {
            // With nobody to read its output or see its end, the container must not go on.
            if let Err(error) = backend.clean_up(&id, &files) {
                tracing::warn!(run = %id, %error, "cannot clean up after a lost monitor");
            }
            let exit = lost();
            files.record_exit(&exit);
            exit
        })
    };
    tokio::task::spawn_blocking(read_exit).await.unwrap_or_else(|_| lost())
}

fn lost() -> Exit {
    Exit { code: 255, oom_killed: false, lost: true, finished_at: now() }
}

#[async_trait]
impl Run for MonitoredRun {
    fn container_id(&self) -> &str {
        &self.record.container_id
    }

    fn started_at(&self) -> i64 {
        self.record.started_at
    }

    async fn wait(&self) -> Exit {
        match self.exit.clone().wait_for(Option::is_some).await.ok().and_then(|exit| *exit) {
            Some(exit) => exit,
            // The agent is shutting down, which says nothing about the run.
            None => std::future::pending().await,
        }
    }

    async fn signal(&self, signal: Signal) -> Result<(), Error> {
        if self.check_running().is_ok() {
            retry_until_accepted(&self.files, || Message::Signal(signal)).await;
        }
        Ok(())
    }

    async fn session(&self, start: SessionStart) -> Result<Session, Error> {
        self.check_running()?;
        session::open(&self.files, start).await
    }

    async fn usage(&self) -> Result<Usage, Error> {
        self.check_running()?;
        let (backend, id, files) = (self.backend.clone(), self.id.clone(), self.files.clone());
        match blocking(move || backend.usage(&id, &files)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::NotRunning),
            usage => usage.map_err(Error::io("read the container's usage")),
        }
    }

    async fn termination_message(&self) -> String {
        let files = self.files.clone();
        blocking(move || files.read_termination_message()).await.unwrap_or_default()
    }
}
