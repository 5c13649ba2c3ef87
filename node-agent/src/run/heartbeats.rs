//! A thread of its own for the Leases and the health checks, so that no amount of work on pods holds them up.

use anyhow::{Context, Result};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::task::AbortOnDropHandle;

pub struct Heartbeats {
    runtime: Option<Runtime>,
    pub handle: Handle,
    /// Has connections of its own, which that thread serves.
    pub client: kube::Client,
}

impl Heartbeats {
    pub fn start(cluster: kube::Config) -> Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).thread_name("heartbeats").enable_all().build()?;
        let handle = runtime.handle().clone();
        let _entered = handle.enter();
        match kube::Client::try_from(cluster) {
            Ok(client) => Ok(Self { runtime: Some(runtime), handle: handle.clone(), client }),
            Err(error) => {
                runtime.shutdown_background();
                Err(error.into())
            }
        }
    }

    /// Runs `work`, and the tasks that it spawns, on that thread.
    pub async fn run<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> Result<T> {
        AbortOnDropHandle::new(self.handle.spawn(work)).await.context("a task on the thread of the Leases failed")
    }
}

impl Drop for Heartbeats {
    fn drop(&mut self) {
        // A plain drop blocks, which asynchronous code may not.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
