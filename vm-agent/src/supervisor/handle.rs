//! The server's handle on the executor: requests go in, and views of the pod come out.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot, watch};
use vm_agent_proto::v1::{PodSpec, PodStatus};

use super::model::Refusal;
use crate::metadata::SpotNotice;
use crate::runtime::{Run, RunId};
use crate::state::{Disk, StateError};
use crate::time::Nanos;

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
    Interrupt(SpotNotice),
    ServicesArrived,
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

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<View>> {
        self.view.clone()
    }
}
