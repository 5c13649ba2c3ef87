//! Runs a pod's containers: as OCI containers under `runc`, or as plain processes.
//!
//! Each run has a monitor process of its own, which outlives the agent, writes the log and records the exit.

mod api;
mod backend;
#[cfg(target_os = "linux")]
mod container;
mod files;
mod invocation;
mod monitor;
mod os;
mod plan;
mod process;
mod request;
mod run;
mod runc;
mod runs;
mod session;
mod settings;
mod stdio;
mod stop_signal;
mod wire;

use std::process::ExitCode;
use std::sync::Arc;

pub use api::{Error, Exit, HostMount, Resource, Run, RunId, RunImage, Runtime, Session, Signal, StartRequest, Usage};
pub use settings::Settings;

/// The runtime that runs images under `runc`.
///
/// # Errors
/// If the directories cannot be created, or `/proc` or the cgroups cannot be read.
#[cfg(target_os = "linux")]
pub fn container(settings: Settings) -> Result<Arc<dyn Runtime>, Error> {
    let backend = container::Containers::new(settings.clone())?;
    Ok(Arc::new(runs::Runs::new(settings, backend)?))
}

/// The runtime that runs images under `runc`, which only Linux has.
///
/// # Errors
/// Always.
#[cfg(not(target_os = "linux"))]
pub fn container(_: Settings) -> Result<Arc<dyn Runtime>, Error> {
    Err(Error::Config("the container runtime needs Linux; use the process runtime".into()))
}

/// The runtime that runs each container's command directly on the host.
///
/// # Errors
/// If the directories cannot be created.
pub fn process(settings: Settings) -> Result<Arc<dyn Runtime>, Error> {
    let backend = process::Processes::new(&settings);
    Ok(Arc::new(runs::Runs::new(settings, backend)?))
}

/// Does a helper's work if a runtime started this process as one. Call it first in `main`, before any thread exists.
pub fn run_helper() -> Option<ExitCode> {
    match std::env::args_os().nth(1)?.to_str()? {
        monitor::ARGUMENT => Some(monitor::main()),
        #[cfg(target_os = "linux")]
        container::pause::ARGUMENT => Some(container::pause::main()),
        _ => None,
    }
}
