//! What the pods' workers and the fleet tell each other about cost and classes.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use provider_core::InstanceId;
use tokio::sync::watch;

use super::model::Terms;
use super::workers::Context;
use crate::class::KnownDaemonSets;
use crate::cost::Ending;

/// Gives pods their prices and what their classes say of their lives, and records how they end. It is from
/// [`Fleet::meter`](super::Fleet::meter), for [`InstancePodsBuilder::meter`](crate::InstancePodsBuilder::meter).
#[derive(Clone)]
pub struct Meter(pub(super) Arc<Context>);

impl Meter {
    pub(crate) fn terms(&self, id: &InstanceId) -> Terms {
        self.0.controller.read(|model| model.terms(id))
    }

    pub(crate) fn daemon_sets(&self, id: &InstanceId) -> Option<KnownDaemonSets> {
        self.0.controller.read(|model| model.daemon_sets_of(id))
    }

    /// Changes when any terms may have.
    pub(crate) fn watch(&self) -> watch::Receiver<()> {
        self.0.controller.watch_all_pods()
    }

    pub(crate) fn spot_interrupted(&self, id: &InstanceId) {
        self.0.controller.update(|model| model.spot_interrupted(id));
    }

    pub(crate) fn pod_ended(&self, pod: &Pod, instance: Option<&InstanceId>, ending: Ending) {
        self.0.controller.update(|model| model.pod_ended(pod, instance, ending));
    }
}
