//! The trait that runs pods.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::Pod;

use super::{
    ByteStream, Connection, ContainerUsage, DesiredPod, LogOptions, LogStream, PodNotice, PodReport, Session,
    SessionRequest,
};
use crate::{BoxError, PodUid};

/// Runs the pods of a virtual node.
///
/// The kubelet makes the calls that change one pod one after another, and those for different pods at once. They
/// should note the wish and return; what comes of it is told through [`watch_pods`](Self::watch_pods). A call that
/// fails is repeated with back-off, so each must be safe to repeat.
#[cfg_attr(any(test, feature = "mock"), mockall::automock)]
#[async_trait]
pub trait PodLifecycle: Send + Sync {
    /// Takes on a pod. After a restart this is called for every pod of the node, also for those that already run,
    /// are being deleted or have finished: the pod's status tells which.
    async fn create_pod(&self, pod: DesiredPod) -> Result<(), LifecycleError>;

    /// Passes on a change to the pod, its inputs or its recorded status. A terminal phase in that status means that
    /// the outcome is safely stored, so whatever the pod ran on may go.
    async fn update_pod(&self, pod: DesiredPod) -> Result<(), LifecycleError>;

    /// Begins to stop the pod for good, killing what still runs after `grace`. A repeat may bring the end nearer.
    /// The stop is over when the pod's report says [`finished`](PodReport::finished).
    async fn delete_pod(&self, uid: &PodUid, grace: Duration) -> Result<(), LifecycleError>;

    /// Drops all that is left of a pod that the API server no longer has, its logs included.
    async fn forget_pod(&self, uid: &PodUid) -> Result<(), LifecycleError>;

    /// The pod as it was last passed in.
    async fn get_pod(&self, uid: &PodUid) -> Result<Arc<Pod>, LifecycleError>;

    /// Every pod that was taken on and not forgotten. Those that the API server no longer has are stopped.
    async fn list_pods(&self) -> Result<Vec<Arc<Pod>>, LifecycleError>;

    /// Those of [`list_pods`](Self::list_pods) that have this name. A provider of many pods should keep an index.
    async fn pods_named(&self, namespace: &str, name: &str) -> Result<Vec<Arc<Pod>>, LifecycleError> {
        let mut pods = self.list_pods().await?;
        pods.retain(|pod| pod.metadata.namespace.as_deref() == Some(namespace));
        pods.retain(|pod| pod.metadata.name.as_deref() == Some(name));
        Ok(pods)
    }

    /// What is known of the pod now.
    async fn pod_status(&self, uid: &PodUid) -> Result<PodReport, LifecycleError>;

    /// Tells which pods have a new report, and what happened to them. If the stream ends, the kubelet asks for
    /// another and rereads every report.
    fn watch_pods(&self) -> BoxStream<'static, PodNotice>;

    /// Reads a container's log.
    async fn logs(&self, uid: &PodUid, container: &str, options: LogOptions) -> Result<LogStream, LifecycleError>;

    /// Runs a command in a container, or attaches to it.
    async fn open_session(&self, uid: &PodUid, request: SessionRequest) -> Result<Session, LifecycleError> {
        let _ = (uid, request);
        Err(LifecycleError::Unsupported("exec and attach"))
    }

    /// Connects to a TCP port of the pod, and sends it `input`. The end of `input` half-closes the connection.
    async fn forward_port(&self, uid: &PodUid, port: u16, input: ByteStream) -> Result<Connection, LifecycleError> {
        let _ = (uid, port, input);
        Err(LifecycleError::Unsupported("port forwarding"))
    }

    /// What each running container of the pod uses.
    async fn usage(&self, uid: &PodUid) -> Result<Vec<ContainerUsage>, LifecycleError> {
        let _ = uid;
        Ok(Vec::new())
    }
}

/// Why a [`PodLifecycle`] call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LifecycleError {
    /// There is no such pod.
    #[error("pod {0} is not known here")]
    NotFound(PodUid),
    /// The request makes no sense now, as for the log of a container that has not started. Users see the text.
    #[error("{0}")]
    Invalid(String),
    /// This provider lacks the feature.
    #[error("this node does not support {0}")]
    Unsupported(&'static str),
    /// Anything else.
    #[error(transparent)]
    Other(BoxError),
}

impl LifecycleError {
    /// Wraps any error as [`Other`](Self::Other).
    pub fn other(error: impl Into<BoxError>) -> Self {
        Self::Other(error.into())
    }
}
