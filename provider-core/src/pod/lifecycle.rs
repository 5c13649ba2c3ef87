//! The trait that runs pods.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::Pod;

use super::{
    ByteStream, Connection, ContainerUsage, DesiredPod, LifecycleError, LogOptions, LogStream, PodNotice, PodReport,
    Session, SessionRequest,
};
use crate::PodUid;

/// Runs the pods of a virtual node.
///
/// The kubelet makes the calls that change one pod one after another, and those for different pods at once. They
/// should record the desired state and return; the outcome is reported through [`watch_pods`](Self::watch_pods). A call that
/// fails is repeated with back-off, so each must be safe to repeat.
#[cfg_attr(any(test, feature = "mock"), mockall::automock)]
#[async_trait]
pub trait PodLifecycle: Send + Sync {
    /// Accepts a pod. After a restart this is called for every pod of the node, also for those that already run,
    /// are being deleted or have finished: the pod's status tells which.
    ///
    /// # Errors
    /// If the pod cannot be accepted now. The kubelet records a Warning event on it, and tries again.
    async fn create_pod(&self, pod: DesiredPod) -> Result<(), LifecycleError>;

    /// Passes on a change to the pod, its inputs or its recorded status. A terminal phase in that status means that
    /// the outcome is safely stored, so the machine that the pod ran on may be released.
    ///
    /// # Errors
    /// [`LifecycleError::NotFound`] for an unknown pod, which the kubelet then creates again.
    async fn update_pod(&self, pod: DesiredPod) -> Result<(), LifecycleError>;

    /// Begins to stop the pod for good, killing what still runs after `grace`. A repeat may shorten `grace`.
    /// The stop is over when the pod's report says [`finished`](PodReport::finished).
    ///
    /// # Errors
    /// [`LifecycleError::NotFound`] for an unknown pod. Any other error is retried.
    async fn delete_pod(&self, uid: &PodUid, grace: Duration) -> Result<(), LifecycleError>;

    /// Drops all that is left of a pod that the API server no longer has, its logs included.
    ///
    /// # Errors
    /// If something could not be dropped. [`LifecycleError::NotFound`] counts as success.
    async fn forget_pod(&self, uid: &PodUid) -> Result<(), LifecycleError>;

    /// The pod as it was last passed in.
    ///
    /// # Errors
    /// [`LifecycleError::NotFound`] for an unknown pod.
    async fn get_pod(&self, uid: &PodUid) -> Result<Arc<Pod>, LifecycleError>;

    /// Every pod that was accepted and not forgotten. Those that the API server no longer has are stopped.
    ///
    /// # Errors
    /// If the pods cannot be listed now.
    async fn list_pods(&self) -> Result<Vec<Arc<Pod>>, LifecycleError>;

    /// Those of [`list_pods`](Self::list_pods) that have this name. A provider of many pods should keep an index.
    ///
    /// # Errors
    /// If the pods cannot be listed now.
    async fn pods_named(&self, namespace: &str, name: &str) -> Result<Vec<Arc<Pod>>, LifecycleError> {
        let mut pods = self.list_pods().await?;
        pods.retain(|pod| pod.metadata.namespace.as_deref() == Some(namespace));
        pods.retain(|pod| pod.metadata.name.as_deref() == Some(name));
        Ok(pods)
    }

    /// What is known of the pod now.
    ///
    /// # Errors
    /// [`LifecycleError::NotFound`] for an unknown pod, which the kubelet then creates again.
    async fn pod_status(&self, uid: &PodUid) -> Result<PodReport, LifecycleError>;

    /// Tells which pods have a new report, and what happened to them. If the stream ends, the kubelet asks for
    /// another and rereads every report.
    fn watch_pods(&self) -> BoxStream<'static, PodNotice>;

    /// Reads a container's log.
    ///
    /// # Errors
    /// If the pod or the log does not exist. By default, [`LifecycleError::Unsupported`].
    async fn logs(&self, uid: &PodUid, container: &str, options: LogOptions) -> Result<LogStream, LifecycleError> {
        let _ = (uid, container, options);
        Err(LifecycleError::Unsupported("logs"))
    }

    /// Runs a command in a container, or attaches to it.
    ///
    /// # Errors
    /// If the session cannot start. By default, [`LifecycleError::Unsupported`].
    async fn open_session(&self, uid: &PodUid, request: SessionRequest) -> Result<Session, LifecycleError> {
        let _ = (uid, request);
        Err(LifecycleError::Unsupported("exec and attach"))
    }

    /// Connects to a TCP port of the pod, and sends it `input`. The end of `input` half-closes the connection.
    ///
    /// # Errors
    /// If the connection fails. By default, [`LifecycleError::Unsupported`].
    async fn forward_port(&self, uid: &PodUid, port: u16, input: ByteStream) -> Result<Connection, LifecycleError> {
        let _ = (uid, port, input);
        Err(LifecycleError::Unsupported("port forwarding"))
    }

    /// What each running container of the pod uses.
    ///
    /// # Errors
    /// If there is no reading now. The pod is then left out of the stats.
    async fn usage(&self, uid: &PodUid) -> Result<Vec<ContainerUsage>, LifecycleError> {
        let _ = uid;
        Ok(Vec::new())
    }
}
