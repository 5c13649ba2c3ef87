//! A provider that notes what it is told and reports what a test sets.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::stream::{BoxStream, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use provider_core::pod::{DesiredPod, LifecycleError, PodNotice, PodReport};
use provider_core::{PodLifecycle, PodUid};

#[derive(Default)]
pub struct FakeProvider {
    pods: Mutex<BTreeMap<PodUid, FakePod>>,
    /// Dropping it ends the stream of notices.
    pub notices: Mutex<Option<UnboundedSender<PodNotice>>>,
}

#[derive(Clone)]
pub struct FakePod {
    pub desired: DesiredPod,
    pub report: PodReport,
    pub grace_periods: Vec<u64>,
}

impl FakeProvider {
    pub fn pod(&self, uid: &PodUid) -> Option<FakePod> {
        self.pods.lock().get(uid).cloned()
    }

    pub fn report(&self, uid: &PodUid, change: impl FnOnce(&mut PodReport)) {
        self.with(uid, |pod| change(&mut pod.report)).unwrap();
        self.notify(PodNotice::Changed(uid.clone()));
    }

    pub fn notify(&self, notice: PodNotice) {
        if let Some(notices) = &*self.notices.lock() {
            let _ = notices.unbounded_send(notice);
        }
    }

    fn with<T>(&self, uid: &PodUid, action: impl FnOnce(&mut FakePod) -> T) -> Result<T, LifecycleError> {
        self.pods.lock().get_mut(uid).map(action).ok_or_else(|| LifecycleError::NotFound(uid.clone()))
    }
}

#[async_trait]
impl PodLifecycle for FakeProvider {
    async fn create_pod(&self, desired: DesiredPod) -> Result<(), LifecycleError> {
        if desired.pod.metadata.name.as_deref() == Some("unwanted") {
            return Err(LifecycleError::Invalid("not this one".into()));
        }
        let new = FakePod { desired: desired.clone(), report: PodReport::default(), grace_periods: Vec::new() };
        self.pods.lock().entry(desired.uid.clone()).or_insert(new);
        self.update_pod(desired).await
    }

    async fn update_pod(&self, desired: DesiredPod) -> Result<(), LifecycleError> {
        self.with(&desired.uid.clone(), |pod| pod.desired = desired)
    }

    async fn delete_pod(&self, uid: &PodUid, grace: Duration) -> Result<(), LifecycleError> {
        self.with(uid, |pod| pod.grace_periods.push(grace.as_secs()))
    }

    async fn forget_pod(&self, uid: &PodUid) -> Result<(), LifecycleError> {
        self.pods.lock().remove(uid);
        Ok(())
    }

    async fn get_pod(&self, uid: &PodUid) -> Result<Arc<Pod>, LifecycleError> {
        self.with(uid, |pod| pod.desired.pod.clone())
    }

    async fn list_pods(&self) -> Result<Vec<Arc<Pod>>, LifecycleError> {
        Ok(self.pods.lock().values().map(|pod| pod.desired.pod.clone()).collect())
    }

    async fn pod_status(&self, uid: &PodUid) -> Result<PodReport, LifecycleError> {
        self.with(uid, |pod| pod.report.clone())
    }

    fn watch_pods(&self) -> BoxStream<'static, PodNotice> {
        let (sender, notices) = unbounded();
        *self.notices.lock() = Some(sender);
        notices.boxed()
    }
}
