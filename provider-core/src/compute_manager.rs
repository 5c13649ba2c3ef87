//! The trait that finds machines for pods.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;

use crate::pod::{Cause, PodEvent};
use crate::{BoxError, InstanceId, PodUid};

/// Gives each pod a machine of its own, and ends that machine afterwards.
#[cfg_attr(any(test, feature = "mock"), mockall::automock)]
#[async_trait]
pub trait ComputeManager: Send + Sync {
    /// Returns an instance that is this pod's and no other's. It may still be booting, unless [`Instance::is_claimed`].
    ///
    /// It waits for as long as that takes, a lack of capacity and an invalid class included, and tells `progress`
    /// why. If the pod has claimed an instance that is not yet in its status, as after a crash, that one is returned.
    /// Dropping the future gives up the wait and leaks nothing.
    async fn obtain(&self, pod: Arc<Pod>, progress: Progress) -> Result<Instance, ComputeError>;

    /// Finds the instance that the status of `pod` names, and keeps it for the pod until it is released.
    ///
    /// It asks the cloud, unless a recent listing shows the instance running and `fresh` is false. Call it again when
    /// the pod's labels change.
    async fn find(&self, pod: Arc<Pod>, id: &InstanceId, fresh: bool) -> Result<Presence, ComputeError>;

    /// Ends an instance of this pod, and returns once the cloud has accepted that. Repeatable. After an error, or if
    /// the future is dropped, the manager goes on trying. An instance that is not the pod's is left alone.
    async fn release(&self, pod: &PodUid, id: &InstanceId) -> Result<(), ComputeError>;

    /// What the pod's instance can give it in all. A limit that the pod has not set reads as that, and a resize
    /// may raise its requests that far. With `None`, the default, they stay within those that it was obtained for.
    async fn allocatable(&self, pod: Arc<Pod>, id: &InstanceId) -> Result<Option<Allocatable>, ComputeError> {
        let _ = (pod, id);
        Ok(None)
    }
}

/// The most that a pod may request on a machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allocatable {
    /// In thousandths of a CPU.
    pub cpu_millis: u64,
    /// In MiB.
    pub memory_mib: u64,
    /// The size of its disk, if that is known.
    pub disk_gib: Option<u32>,
}

/// A machine that belongs to one pod.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Instance {
    /// Its id.
    pub id: InstanceId,
    /// Its private address, which is also the pod's.
    pub ip: IpAddr,
    /// Whether it has a cloud identity that the pod may use.
    pub has_profile: bool,
    /// The port that its agent was started with, if the manager knows it.
    pub agent_port: Option<u16>,
    /// Whether its agent has accepted the pod already. If not, the caller waits for the agent and claims it.
    pub is_claimed: bool,
}

impl Instance {
    /// An instance with no profile.
    pub fn new(id: InstanceId, ip: IpAddr) -> Self {
        Self { id, ip, has_profile: false, agent_port: None, is_claimed: false }
    }
}

/// What the cloud says of an instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It runs.
    Running(Instance),
    /// It may still run: it is stopping or shutting down, or is too new to be listed.
    Uncertain,
    /// It has stopped, is terminated, or has accepted another pod. The message says which, and why.
    Ended(String),
}

/// Why a [`ComputeManager`] call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ComputeError {
    /// The cloud could not be asked, or refused.
    #[error("the cloud call failed")]
    Cloud(#[source] BoxError),
    /// The instance runs, and nothing shows whose it is. The pod must wait: it may be running there.
    #[error("{}", .0.message)]
    Unverified(Cause),
    /// The manager is shutting down.
    #[error("the compute manager has stopped")]
    Stopped,
}

/// Where [`ComputeManager::obtain`] says why a pod waits.
#[derive(Clone)]
pub struct Progress {
    waiting: Arc<dyn Fn(Cause) + Send + Sync>,
    event: Arc<dyn Fn(PodEvent) + Send + Sync>,
}

impl Progress {
    /// Passes reasons for waiting and events to two functions, which must not block.
    pub fn new(
        waiting: impl Fn(Cause) + Send + Sync + 'static,
        event: impl Fn(PodEvent) + Send + Sync + 'static,
    ) -> Self {
        Self { waiting: Arc::new(waiting), event: Arc::new(event) }
    }

    /// Sets the reason and message of the pod's status.
    pub fn waiting(&self, cause: Cause) {
        (self.waiting)(cause);
    }

    /// Records an event on the pod.
    pub fn event(&self, event: PodEvent) {
        (self.event)(event);
    }
}

impl Default for Progress {
    /// Tells nobody.
    fn default() -> Self {
        Self::new(drop, drop)
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").finish_non_exhaustive()
    }
}
