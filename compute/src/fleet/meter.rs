//! What the pods' workers and the fleet tell each other about cost and classes.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::{InstanceId, SnapshotId};
use tokio::sync::watch;

use super::model::{InstanceContext, Model, Terms};
use super::workers::Context;
use crate::class::KnownDaemonSets;
use crate::cost::Ending;
use crate::ec2::Snapshot;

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

    pub(crate) fn now(&self) -> jiff::Timestamp {
        self.0.controller.now()
    }

    /// Waits until the classes and zones are known. `None` if the instance or its class is gone.
    pub(crate) async fn context_of(&self, id: &InstanceId) -> Option<InstanceContext> {
        let mut changes = self.watch();
        while !self.0.controller.read(Model::has_catalog) {
            let _ = changes.changed().await;
        }
        self.0.controller.read(|model| model.context_of(id))
    }

    pub(crate) fn has_class_with_cache(&self) -> bool {
        self.0.controller.read(Model::has_class_with_cache)
    }

    pub(crate) fn snapshots_listed(&self, listed: &[Snapshot], deleted: &[SnapshotId]) {
        self.0.controller.update(|model| model.snapshots_listed(listed, deleted));
    }

    /// Keeps a failed pod's instance for up to `length`. Returns when it has given way to another pod, or has ended.
    pub(crate) async fn keep(&self, id: &InstanceId, length: Duration) {
        let mut changes = self.0.controller.watch_kept();
        self.0.controller.update(|model| model.keep(id, length));
        while self.0.controller.read(|model| model.is_kept(id)) {
            let _ = changes.changed().await;
        }
    }

    pub(crate) fn spot_interrupted(&self, id: &InstanceId) {
        self.0.controller.update(|model| model.spot_interrupted(id));
    }

    pub(crate) fn images_used(&self, id: &InstanceId, images: Vec<image_reference::Reference>) {
        self.0.controller.update(|model| model.images_used(id, images));
    }

    pub(crate) fn pod_is_stopping(&self, id: &InstanceId) {
        self.0.controller.update(|model| model.leave_group(id));
    }

    pub(crate) fn pod_ended(&self, pod: &Pod, instance: Option<&InstanceId>, ending: Ending) {
        self.0.controller.update(|model| model.pod_ended(pod, instance, ending));
    }
}
