//! A runtime whose containers do nothing until they are told to stop.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use vm_agent::runtime::{Error, Exit, Run, RunId, Runtime, Session, Signal, StartRequest, Usage};
use vm_agent_proto::v1::{PodSpec, ServiceChanges, SessionStart};

use crate::sandbox::control::NetworkChanges;

pub struct NoOpRuntime {
    /// An empty directory, which is every run's log.
    pub logs: PathBuf,
    /// Shared by all agents.
    pub network_changes: Arc<Mutex<NetworkChanges>>,
}

#[async_trait]
impl Runtime for NoOpRuntime {
    fn name(&self) -> &'static str {
        "no-op"
    }

    fn uses_images(&self) -> bool {
        false
    }

    async fn prepare_pod(&self, _: &PodSpec) -> Result<(), Error> {
        Ok(())
    }

    /// Nothing runs, so nothing escapes a policy.
    async fn apply_network(&self, _: &ServiceChanges) -> bool {
        let mut all = self.network_changes.lock();
        *all = NetworkChanges { count: all.count + 1, last: Some(SystemTime::now()) };
        true
    }

    async fn start(&self, _: StartRequest) -> Result<Arc<dyn Run>, Error> {
        Ok(Arc::new(NoOpRun { id: hex::encode(rand::random::<[u8; 32]>()), started_at: now(), exit: SetOnce::new() }))
    }

    async fn adopt(&self, _: &RunId) -> Result<Option<Arc<dyn Run>>, Error> {
        Ok(None)
    }

    fn log_dir(&self, _: &RunId) -> PathBuf {
        self.logs.clone()
    }

    async fn remove(&self, _: &RunId) -> Result<(), Error> {
        Ok(())
    }

    async fn release_pod(&self) -> Result<(), Error> {
        Ok(())
    }
}

struct NoOpRun {
    id: String,
    started_at: i64,
    exit: SetOnce<Exit>,
}

#[async_trait]
impl Run for NoOpRun {
    fn container_id(&self) -> &str {
        &self.id
    }

    fn started_at(&self) -> i64 {
        self.started_at
    }

    async fn wait(&self) -> Exit {
        *self.exit.wait().await
    }

    async fn signal(&self, _: Signal) -> Result<(), Error> {
        // Only the first signal counts.
        let _ = self.exit.set(Exit { code: 0, oom_killed: false, lost: false, finished_at: now() });
        Ok(())
    }

    async fn session(&self, _: SessionStart) -> Result<Session, Error> {
        Err(Error::Session("a no-op agent runs no command".to_owned()))
    }

    async fn usage(&self) -> Result<Usage, Error> {
        Ok(Usage::default())
    }

    async fn termination_message(&self) -> String {
        String::new()
    }
}

fn now() -> i64 {
    jiff::Timestamp::now().as_nanosecond() as i64
}
