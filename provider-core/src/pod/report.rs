//! What a provider says about a pod.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{ContainerStatus, Pod};

use crate::PodUid;

/// The type of the pod condition whose message names the machine that the pod is placed on.
pub const PLACED_CONDITION: &str = "solopod.io/Placed";

/// What the pod's machine can give it, as in `cpu=2,memory=4Gi`. A provider that reports it with the placement has an
/// unset limit read as that.
pub const ALLOCATABLE_ANNOTATION: &str = "solopod.io/allocatable";

/// The reason for waiting of a pod whose machine is on its way. Its containers show any other in `kubectl get pods`.
pub const PROVISIONING: &str = "Provisioning";

/// The machine that the pod's status names.
pub fn recorded_placement(pod: &Pod) -> Option<&str> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|condition| condition.type_ == PLACED_CONDITION)?.message.as_deref()
}

/// The name of the node that the pod is bound to; empty if it is not scheduled yet.
pub fn node_name(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).unwrap_or_default()
}

/// Whether the pod's status says Succeeded or Failed.
pub fn is_terminal(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

/// Whether the pod's status says Succeeded.
pub fn has_succeeded(pod: &Pod) -> bool {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Succeeded")
}

/// What is known of a pod. The kubelet works out the phase and the conditions from it.
///
/// The default report says nothing, and leaves a recorded status as it is.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PodReport {
    /// The machine that the provider wants recorded.
    pub placement: Option<Placement>,
    /// The pod's address, which is also its host's. With a placement, it is recorded only together with that.
    pub ip: Option<IpAddr>,
    /// Whether the pod's volumes and network are in place, if that is known.
    pub sandbox_ready: Option<bool>,
    /// Containers of any kind, by name. One that is missing keeps its recorded status, or is waiting if it has none.
    pub containers: Vec<ContainerStatus>,
    /// Nothing runs, and nothing will. A container that is still shown as running counts as lost.
    pub finished: bool,
    /// Once it has finished, an exec may still be tried among the files of its containers.
    pub is_kept: bool,
    /// Why the whole pod is held up; shown as the reason and message of its status.
    pub waiting: Option<Cause>,
    /// It waits for capacity, as an unscheduled pod does. So it gets no `startTime`, and its deadline does not begin.
    pub is_queued: bool,
    /// Why the pod is Failed once it has finished, whatever its exit codes.
    pub failure: Option<Cause>,
    /// Why the pod is ending through no fault of its own; shown as the condition `DisruptionTarget`. It is not Ready.
    pub disruption: Option<Cause>,
    /// Asks the kubelet to remove the pod from the cluster, so that its owner replaces it without waiting for its end.
    pub removal: Option<Removal>,
    /// Why the pod cannot be seen for now, which makes it not Ready.
    pub unreachable: Option<Cause>,
    /// Annotations to put on the pod, for people to read.
    pub annotations: BTreeMap<String, String>,
    /// The containers that wait to have their variables resolved anew, by name.
    pub env_requests: BTreeMap<String, EnvRequest>,
    /// Why the containers do not have the resources of the pod's spec. It counts only beside `containers`.
    pub resize: Option<Resize>,
}

/// Asks for a container's variables as they are now. The kubelet reads their sources from the API server again, and
/// answers in [`ResolvedContainer::env_request`](super::ResolvedContainer::env_request).
#[derive(Clone, Default, PartialEq, Eq)]
pub struct EnvRequest {
    /// Differs from that of the container's last request.
    pub id: u64,
    /// For each of the container's `env_file_keys`: its value, `None` if the file or the key is missing, or an error.
    pub file_values: Vec<Result<Option<String>, String>>,
}

impl fmt::Debug for EnvRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EnvRequest").field("id", &self.id).finish_non_exhaustive()
    }
}

/// How a pod is removed from the cluster. Either way it gets its grace period.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Removal {
    /// It is ending anyway, so it is deleted.
    Delete,
    /// Through the Eviction API, which is asked again for as long as a PodDisruptionBudget forbids it.
    Evict,
}

/// A resize that has not been carried out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resize {
    /// The machine has no room, as the message says. It is shown as the condition `PodResizePending`.
    Infeasible(String),
    /// It is not known yet whether there is room. It is shown as the same condition.
    Deferred(String),
    /// It is under way, and shown as `PodResizeInProgress`.
    InProgress,
    /// The same, but the last try has failed with this message.
    Failing(String),
}

/// A pod's place on a machine.
///
/// The kubelet writes it to the status, conditional on the pod's resourceVersion, and only if that names no machine
/// or the one to be replaced. So a provider that waits to see it in [`recorded_placement`] never runs a pod twice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The machine.
    pub id: String,
    /// The machine that the pod has lost.
    pub replaces: Option<String>,
}

/// A reason in CamelCase and a message, for people.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cause {
    /// One word that programs can match.
    pub reason: String,
    /// What happened, and what to do about it.
    pub message: String,
}

impl Cause {
    /// A cause with this reason and message.
    pub fn new(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into() }
    }
}

/// One item of [`PodLifecycle::watch_pods`](super::PodLifecycle::watch_pods).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PodNotice {
    /// The pod's report may have changed.
    Changed(PodUid),
    /// Something happened to the pod.
    Event(PodUid, PodEvent),
}

/// An event's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum EventKind {
    /// For information.
    Normal,
    /// Something may be wrong.
    Warning,
}

/// A Kubernetes event on a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PodEvent {
    /// Its type.
    pub kind: EventKind,
    /// Its reason and message.
    pub cause: Cause,
    /// The container that it is about.
    pub container: Option<String>,
}

impl PodEvent {
    /// A Normal event of the whole pod.
    pub fn normal(cause: Cause) -> Self {
        Self { kind: EventKind::Normal, cause, container: None }
    }

    /// A Warning event of the whole pod.
    pub fn warning(cause: Cause) -> Self {
        Self { kind: EventKind::Warning, cause, container: None }
    }
}
