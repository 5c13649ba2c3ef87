//! What differs between the two built-in runtimes.

use std::io;

use vm_agent_proto::v1::{Container, PodSpec};

use super::api::{Error, Resource, RunId, StartRequest, Usage};
use super::files::RunFiles;
use super::plan::Launcher;

/// Its calls block.
pub(super) trait Backend: Send + Sync + 'static {
    fn name(&self) -> &'static str;
    fn uses_images(&self) -> bool;
    fn prepare_pod(&self, pod: &PodSpec) -> Result<(), Error>;
    /// Puts in place what a run needs, and says how its monitor is to start it.
    fn prepare_run(&self, request: &StartRequest, files: &RunFiles) -> Result<Launcher, Error>;
    fn unapplied(&self, pod: &PodSpec, container: &Container) -> Vec<String>;
    fn resize(&self, id: &RunId, pod: &PodSpec, container: &Container) -> Result<(), Error>;
    /// Does what a monitor does after the exit, for one that could not. Repeatable.
    fn clean_up(&self, id: &RunId, files: &RunFiles) -> io::Result<()>;
    fn usage(&self, id: &RunId, files: &RunFiles) -> io::Result<Usage>;
    fn pod_cpu_nanos(&self) -> Option<u64>;
    fn pod_peak_memory_bytes(&self) -> Option<u64> {
        None
    }
    /// Of what the pod's cgroup limits.
    fn exhausted(&self, after_failure: bool) -> Option<Resource>;
    fn release_pod(&self) -> Result<(), Error>;
}

/// Whether a CPU or memory limit is meant to hold for the container.
pub(super) fn is_limited(pod: &PodSpec, container: &Container) -> bool {
    let mut all = pod.resources.iter().chain(&container.resources);
    all.any(|resources| resources.cpu_limit_millis > 0 || resources.memory_limit_bytes > 0)
}
