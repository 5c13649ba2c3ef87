//! The server's handle on the executor: requests go in, and views of the pod come out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use vm_agent_proto::v1::{PodSpec, PodStatus};

use super::model::{NetworkState, Refusal};
use crate::error_chain::error_chain;
use crate::metadata::Notices;
use crate::runtime::{Run, RunId};
use crate::state::record::Cause;
use crate::state::{Disk, StateError};
use crate::time::Nanos;

/// In a shutdown, how long the controller gets to read the last status, and to copy the logs of a pod that has ended.
const STATUS_TIME: Duration = Duration::from_secs(1);
const ARCHIVE_TIME: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Supervisor {
    pub(super) requests: mpsc::Sender<(Request, oneshot::Sender<Result<(), RequestError>>)>,
    pub(super) view: watch::Receiver<Arc<View>>,
    pub(super) disk: Arc<Disk>,
}

pub(crate) enum Request {
    Claim { uid: String },
    Apply(Box<PodSpec>),
    Stop { uid: String, grace_ends: Nanos },
    Notices(Notices),
    ShutDown,
    NetworkSynced(NetworkState),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum RequestError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the request cannot be recorded")]
    State(#[from] StateError),
    #[error("the agent is shutting down")]
    ShuttingDown,
}

/// The pod at one moment.
#[derive(Default)]
pub(crate) struct View {
    pub status: PodStatus,
    /// Each container that has had a run.
    pub containers: BTreeMap<String, Runs>,
    /// Whether a container runs or is being started.
    pub is_active: bool,
    pub spec: Arc<PodSpec>,
    /// Why a new pod should go elsewhere.
    pub at_risk: Option<Cause>,
}

pub(crate) struct Runs {
    pub latest: RunId,
    /// The latest run, unless it has ended.
    pub live: Option<Arc<dyn Run>>,
    /// The run that `ContainerStatus.last` describes.
    pub last: Option<RunId>,
}

impl Supervisor {
    /// Returns when the request has been recorded, and the status shows it.
    pub async fn request(&self, request: Request) -> Result<(), RequestError> {
        let must_outlive_reboot = matches!(request, Request::Claim { .. });
        let (reply, answer) = oneshot::channel();
        self.requests.send((request, reply)).await.map_err(|_| RequestError::ShuttingDown)?;
        answer.await.map_err(|_| RequestError::ShuttingDown)??;
        if must_outlive_reboot {
            self.disk.clone().flush().await?;
        }
        Ok(())
    }

    /// Stops the pod because the instance is going down, and returns when the agent may go too.
    pub async fn shut_down(&self) {
        let before = self.view();
        if self.request(Request::ShutDown).await.is_err() {
            return;
        }
        let _ = self.watch().wait_for(|view| !view.is_active).await;
        if let Err(error) = self.disk.clone().flush().await {
            tracing::error!(error = error_chain(&error), "cannot store the pod's state");
        }
        if before.is_active {
            tokio::time::sleep(if self.view().status.finished { ARCHIVE_TIME } else { STATUS_TIME }).await;
        }
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<View>> {
        self.view.clone()
    }
}
