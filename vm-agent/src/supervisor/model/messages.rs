//! What the model asks for, and what it is told in return.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use vm_agent_proto::v1;

use crate::image::LocalImage;
use crate::metadata::Notices;
use crate::runtime::{Resource, RunId, Signal};
use crate::state::record::{Allocation, Cause, End};
use crate::time::Nanos;

/// Each is carried out with the spec that is in force.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Effect {
    /// Set up or update network rules, volumes and shared namespaces.
    SyncSandbox,
    InspectResources,
    /// Replaces an earlier search for the same user, which is a container or an image volume.
    FindImage {
        user: String,
        request: v1::Image,
    },
    ReadEnvFiles {
        container: String,
    },
    Start {
        run: RunId,
        images: Images,
        /// It must never run twice, so its start marker has to be on disk first.
        once: bool,
    },
    Hook {
        run: RunId,
        hook: Hook,
        action: v1::Action,
    },
    Probe {
        run: RunId,
        kind: ProbeKind,
        action: v1::Action,
        limit: Duration,
    },
    Resize(RunId),
    Signal(RunId, Signal),
    /// Delete a run that no status mentions any more.
    Remove(RunId),
    /// Nothing will run again.
    Release,
}

/// What a run is made from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Images {
    pub root: Arc<LocalImage>,
    /// By the name of the volume.
    pub volumes: BTreeMap<String, Arc<LocalImage>>,
}

#[derive(Debug)]
pub(crate) enum Outcome {
    SandboxSynced { generation: u64, result: Result<(), Cause> },
    NetworkSynced(NetworkState),
    Notices(Notices),
    ShuttingDown,
    Inspected { disk_full: bool, over_limit: Option<String>, exhausted: Option<Resource> },
    VolumesGrown(BTreeMap<String, Result<u64, String>>),
    Exhausted(Resource),
    Pulling { user: String, reference: String },
    ImageFound { user: String, request: v1::Image, result: Result<Image, Cause> },
    EnvFilesRead { container: String, values: Vec<v1::EnvFileValue> },
    Started { container: String, container_id: String, at: Nanos },
    Unapplied { container: String, warning: String },
    NotStarted { container: String, failure: StartFailure },
    Hooked { run: RunId, hook: Hook, result: Result<(), String> },
    Probed { run: RunId, kind: ProbeKind, result: ProbeResult },
    Resized { run: RunId, allocation: Allocation, result: Result<(), String> },
    Ended { run: RunId, end: End },
}

/// Of the Service rules and the NetworkPolicy.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum NetworkState {
    #[default]
    Awaited,
    Loaded,
    /// A policy selects a pod that has no network of its own.
    Unenforceable,
    Failed(Cause),
}

#[derive(Debug)]
pub(crate) enum Image {
    /// The runtime runs commands with no image.
    Unneeded,
    Present(Arc<LocalImage>),
    Pulled(Arc<LocalImage>, Duration),
}

#[derive(Debug)]
pub(crate) enum StartFailure {
    /// Nothing ran. The container waits for this reason, and is tried again.
    Wait(Cause),
    /// The command cannot be run, which counts as a run.
    Command(String),
    /// The agent died before the start had any effect.
    Abandoned,
    /// The instance rebooted, and nobody knows whether the command ran.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Hook {
    PostStart,
    PreStop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ProbeKind {
    Startup,
    Readiness,
    Liveness,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ProbeResult {
    Passed,
    Failed(String),
    /// The check could not be made, which says nothing about the container.
    Errored(String),
}
