//! What the agent remembers of its pod. It holds nothing of the spec's secrets.

use std::collections::{BTreeMap, VecDeque};
use std::error::Error;
use std::{io, iter};

use serde::{Deserialize, Serialize};
use vm_agent_proto::v1;

use crate::time::Nanos;

/// Version 1 of the stored state. New fields need a default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Record {
    /// The claiming pod.
    pub pod_uid: Option<String>,
    pub containers: BTreeMap<String, History>,
    /// When the grace period of the pod's stop ends.
    pub stop_by: Option<Nanos>,
    pub failure: Option<Cause>,
    pub interruption: Option<Cause>,
    pub finished: bool,
    /// The last number given to a status or an event.
    pub sequence: u64,
    pub events: VecDeque<Event>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct History {
    /// The start marker: a run that may have begun.
    pub starting: Option<Launch>,
    pub latest: Option<Run>,
    /// The run before `latest`.
    pub previous: Option<Run>,
}

/// What is decided before a run begins.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Launch {
    /// The restart count.
    pub attempt: u32,
    /// As the spec had it.
    pub reference: String,
    pub image: String,
    pub image_id: String,
    /// How long after its end the next run may begin.
    pub back_off: Nanos,
    /// As last applied.
    pub allocation: Option<Allocation>,
}

/// The resources that can be resized.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Allocation {
    /// The request and the limit.
    pub cpu_millis: [u64; 2],
    pub memory_bytes: [u64; 2],
}

impl Allocation {
    pub fn of(container: &v1::Container) -> Self {
        let wanted = container.resources.unwrap_or_default();
        Self {
            cpu_millis: [wanted.cpu_request_millis, wanted.cpu_limit_millis],
            memory_bytes: [wanted.memory_request_bytes, wanted.memory_limit_bytes],
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Run {
    pub launch: Launch,
    /// `runtime://id`; empty if the command never ran.
    pub container_id: String,
    pub started_at: Nanos,
    /// The postStart hook has passed, or there is none.
    pub hooked: bool,
    /// The startup probe has passed, or there is none.
    pub started: bool,
    pub ready: bool,
    pub kill: Option<Kill>,
    pub end: Option<End>,
    pub before_reboot: bool,
    pub stopped_by_shutdown: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Kill {
    pub why: KillReason,
    pub grace_ends: Nanos,
    pub stage: KillStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum KillReason {
    PodStopping,
    FailedProbe,
    FailedHook,
    NewImage,
    Resize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum KillStage {
    PreStop,
    /// A sidecar waits here for the containers that it serves.
    AwaitingTurn,
    Signalled(Nanos),
    Killed(Nanos),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct End {
    pub exit_code: i32,
    pub reason: String,
    pub message: String,
    pub finished_at: Nanos,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_peak_memory_bytes: Option<u64>,
}

impl End {
    /// Nobody saw how the run ended.
    pub fn lost(finished_at: Nanos) -> Self {
        let message = "The container could not be located when the pod was terminated".into();
        Self {
            exit_code: 137,
            reason: "ContainerStatusUnknown".into(),
            message,
            finished_at,
            pod_peak_memory_bytes: None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cause {
    pub reason: String,
    pub message: String,
    #[serde(skip)]
    pub disk_full: bool,
    /// The compressed size of the image that the disk had no room for, or 0.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub image_bytes: u64,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Event {
    pub sequence: u64,
    pub warning: bool,
    pub cause: Cause,
    pub container: String,
    pub time: Nanos,
}

impl Cause {
    /// Keeps a status within the size that the controller accepts.
    const MAX_MESSAGE_BYTES: usize = 2048;

    pub fn new(reason: impl Into<String>, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(Self::MAX_MESSAGE_BYTES));
        Self { reason: reason.into(), message, ..Self::default() }
    }

    /// Notes whether a full disk is behind `error`.
    pub fn caused_by(self, error: &(dyn Error + 'static)) -> Self {
        let mut io_errors = iter::successors(Some(error), |&it| it.source()).filter_map(|it| it.downcast_ref());
        Self { disk_full: io_errors.any(|it: &io::Error| it.kind() == io::ErrorKind::StorageFull), ..self }
    }
}

impl From<v1::Cause> for Cause {
    fn from(cause: v1::Cause) -> Self {
        Self::new(cause.reason, cause.message)
    }
}

impl From<Cause> for v1::Cause {
    fn from(Cause { reason, message, .. }: Cause) -> Self {
        Self { reason, message }
    }
}

impl History {
    /// The latest run, unless it has ended.
    pub fn live(&self) -> Option<&Run> {
        self.latest.as_ref().filter(|run| run.end.is_none())
    }

    pub fn is_active(&self) -> bool {
        self.starting.is_some() || self.live().is_some()
    }
}

impl Record {
    /// The part that must outlive a reboot. The rest changes often, and is not worth a write to disk.
    pub fn durable(&self) -> Self {
        let durable = |run: &Run| Run { hooked: false, started: false, ready: false, kill: None, ..run.clone() };
        let containers = self.containers.iter().map(|(name, history)| {
            let (latest, previous) = (history.latest.as_ref().map(durable), history.previous.as_ref().map(durable));
            (name.clone(), History { starting: history.starting.clone(), latest, previous })
        });
        Self {
            pod_uid: self.pod_uid.clone(),
            containers: containers.filter(|(_, history)| *history != History::default()).collect(),
            failure: self.failure.clone(),
            interruption: self.interruption.clone(),
            sequence: 0,
            events: VecDeque::new(),
            ..*self
        }
    }
}
