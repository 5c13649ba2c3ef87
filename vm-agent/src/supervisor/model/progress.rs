//! What is under way for the sandbox and for each container. None of it is stored.

use std::collections::BTreeMap;
use std::sync::Arc;

use vm_agent_proto::v1;

use super::messages::{Hook, NetworkState, ProbeKind};
use crate::image::LocalImage;
use crate::metadata::Notices;
use crate::state::record::{Allocation, Cause, Record};
use crate::time::Nanos;

#[derive(Default)]
pub(super) struct Sandbox {
    /// It has been set up since the instance booted.
    pub ready: bool,
    pub problem: Option<Cause>,
    pub disk_full: bool,
    pub unfitting_image_bytes: u64,
    /// Since when errors have kept the first container from starting.
    pub stuck_since: Option<Nanos>,
    pub network: NetworkState,
    /// By EBS volume: its size, or why it has not grown.
    pub volume_sizes: BTreeMap<String, Result<u64, String>>,
    pub syncing: bool,
    /// The generation of the last try.
    pub tried: u64,
    pub retry_at: Nanos,
    pub retry_after: Nanos,
    pub inspecting: bool,
    pub inspect_at: Option<Nanos>,
}

impl Sandbox {
    pub fn resume(record: &Record) -> Self {
        let ready =
            record.containers.values().filter_map(|history| history.latest.as_ref()).any(|run| !run.before_reboot);
        Self { ready, network: if ready { NetworkState::Loaded } else { NetworkState::Awaited }, ..Self::default() }
    }
}

/// What threatens the instance.
#[derive(Default)]
pub(super) struct Disruption {
    pub notices: Notices,
    /// The instance is shutting down, and the containers' grace period ends then.
    pub shutdown_by: Option<Nanos>,
}

/// What is under way for one container. A restarted agent begins it afresh.
#[derive(Default)]
pub(super) struct Work {
    pub preparation: Preparation,
    /// The last hook begun for the latest run.
    pub hook: Option<Hook>,
    pub hook_failure: Option<Cause>,
    pub probing: BTreeMap<ProbeKind, Probing>,
    pub is_resizing: bool,
    pub resize_failure: Option<ResizeFailure>,
}

pub(super) struct ResizeFailure {
    pub at: Nanos,
    pub allocation: Allocation,
    pub message: String,
}

/// The steps before a container's next run.
#[derive(Default)]
pub(super) struct Preparation {
    /// What `image` is about.
    pub request: Option<v1::Image>,
    pub image: ImageState,
    pub pull_back_off: Nanos,
    /// Why the last start came to nothing.
    pub refused: Option<Refused>,
    /// Why the container waits, if it is more than its turn.
    pub waiting: Option<Cause>,
    pub waits_for_image: bool,
    pub env: EnvState,
}

#[derive(Default)]
pub(super) enum EnvState {
    #[default]
    NotRequested,
    ReadingFiles,
    Requested {
        at: Nanos,
        request: v1::EnvRequest,
    },
}

#[derive(Default)]
pub(super) enum ImageState {
    #[default]
    Unknown,
    Searching,
    Found(Arc<LocalImage>),
    Failed {
        at: Nanos,
        cause: Cause,
    },
}

pub(super) struct Refused {
    pub at: Nanos,
    pub generation: u64,
}

/// One probe of one run.
///
/// A kubelet's first try may come a whole period after the start. Until then, startup and readiness probes are tried
/// early and ever less often: a pass counts at once, and a failure not at all. So a container is ready no later than on
/// a kubelet, and killed no sooner.
pub(super) struct Probing {
    /// `None` while a try is under way.
    pub due: Option<Nanos>,
    pub last_try: Nanos,
    pub first_try: Nanos,
    pub failures_count_from: Nanos,
    pub passes: u32,
    pub failures: u32,
}
