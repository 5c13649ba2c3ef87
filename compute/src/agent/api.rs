//! The traits behind which the network, TLS and gRPC stay.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use provider_core::{BoxError, InstanceId, PodUid};
use vm_agent_proto::v1;

/// A stream of replies from an agent.
pub type Replies<T> = BoxStream<'static, Result<T, AgentError>>;

/// Reaches the agents of an installation.
#[cfg_attr(any(test, feature = "mock"), mockall::automock)]
#[async_trait]
pub trait Agents: Send + Sync {
    /// Makes one try to reach the agent at the address that EC2 reports for `id`, and sees to it that the agent holds
    /// a current certificate for that id. Repeatable, also for an agent that is bootstrapped or claimed.
    async fn bootstrap(&self, id: &InstanceId, address: SocketAddr) -> Result<v1::Description, AgentError>;

    /// A handle on an bootstrapped agent. It connects when it is used, and only to an agent that proves to be `id`.
    fn agent(&self, id: &InstanceId, address: SocketAddr) -> Arc<dyn Agent>;
}

/// One bootstrapped agent. `vm-agent-proto` describes each call. Those that should be quick have a time limit.
#[cfg_attr(any(test, feature = "mock"), mockall::automock)]
#[async_trait]
pub trait Agent: Send + Sync {
    /// Pulls images ahead of a claim, however long that takes.
    async fn pull_images(&self, references: Vec<String>) -> Result<(), AgentError>;

    /// Has the agent begin to fetch layers that its pod may want. By default nothing happens.
    async fn prefetch_images(&self, _references: Vec<String>) -> Result<(), AgentError> {
        Ok(())
    }

    /// Gives the instance to a pod, or fails with [`AgentError::Taken`].
    async fn claim(&self, pod: &PodUid) -> Result<(), AgentError>;

    /// Replaces the desired state.
    async fn apply(&self, spec: v1::PodSpec) -> Result<(), AgentError>;

    /// Begins the graceful stop.
    async fn stop(&self, pod: &PodUid, grace: Duration) -> Result<(), AgentError>;

    /// The current status and each later one. The stream fails soon after the agent stops answering.
    async fn watch_status(&self) -> Result<Replies<v1::PodStatus>, AgentError>;

    /// Sends Service changes until the stream or the connection ends.
    async fn sync_services(&self, changes: BoxStream<'static, v1::ServiceChanges>) -> Result<(), AgentError>;

    /// Reads one run's log.
    async fn read_log(&self, request: v1::LogRequest) -> Result<Replies<v1::LogBatch>, AgentError>;

    /// Runs a command in a container, or attaches to it.
    async fn session(
        &self,
        input: BoxStream<'static, v1::SessionInput>,
    ) -> Result<Replies<v1::SessionOutput>, AgentError>;

    /// Relays one TCP connection.
    async fn forward(&self, input: BoxStream<'static, v1::ForwardInput>) -> Result<Replies<v1::Chunk>, AgentError>;

    /// Reads the use of CPU, memory and persistent volumes.
    async fn read_usage(&self) -> Result<v1::Usage, AgentError>;

    /// Ends the pod within `grace` if it has not ended, and unmounts its persistent volumes, however long that takes.
    async fn release_volumes(&self, _pod: &PodUid, _grace: Duration) -> Result<(), AgentError> {
        Err(AgentError::Failed("this agent cannot unmount volumes".into()))
    }

    /// Unmounts the cache of a pod that has ended, and returns whether it is fit for a snapshot.
    async fn release_cache(&self) -> Result<bool, AgentError> {
        Ok(false)
    }

    /// Runs the pods of DaemonSets beside the instance's own.
    async fn apply_daemon_sets(&self, _pods: v1::DaemonSetPods) -> Result<(), AgentError> {
        Err(AgentError::Failed("this agent runs no DaemonSets".into()))
    }

    /// Their current statuses and each later one.
    async fn watch_daemon_sets(&self) -> Result<Replies<v1::DaemonSetStatuses>, AgentError> {
        Err(AgentError::Failed("this agent runs no DaemonSets".into()))
    }
}

/// Why a call to an agent failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AgentError {
    /// No answer came, or none from the right agent. The call may have had its effect.
    #[error("the agent cannot be reached")]
    Unreachable(#[source] BoxError),
    /// The agent holds a certificate for its instance from a CA that is not known here.
    #[error("its agent trusts a CA that this release does not have; restore the CA Secret from a backup")]
    UnknownAuthority,
    /// The agent has no pod, and speaks this revision of the protocol.
    #[error(
        "its agent speaks revision {0} of the protocol, and the controller revision {ours}; update agent.downloads, or \
         the agent in the image",
        ours = vm_agent_proto::PROTOCOL_REVISION
    )]
    OtherRevision(u32),
    /// Another pod has the instance.
    #[error("the instance belongs to another pod")]
    Taken,
    /// The agent has no such container or run.
    #[error("{0}")]
    NotFound(String),
    /// The agent refused or failed, for this reason.
    #[error("{0}")]
    Failed(String),
}
