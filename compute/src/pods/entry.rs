//! One pod, as its worker and the kubelet's calls share it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use provider_core::network_policy::PodPolicy;
use provider_core::pod::{DesiredPod, PodEvent, PodNotice, PodReport, is_terminal, node_name};
use provider_core::{ComputeError, InstanceId, PodUid, Presence, node_group};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use vm_agent_proto::v1;

use super::context::Context;
use super::volume_state::VolumeState;
use crate::agent::Agent;
use crate::archive::ArchivedPod;
use crate::volumes;

/// What the kubelet wants.
#[derive(Clone)]
pub(super) struct DesiredState {
    pub spec: DesiredPod,
    /// When the grace period ends, once the pod is to stop.
    pub stop_by: Option<Instant>,
    pub forgotten: bool,
    /// That of its class.
    pub max_lifetime: Option<Duration>,
    pub keeps_failed: bool,
    /// The name of the `emptyDir` that is its cache, unless that is to be a plain one.
    pub cache: Option<Arc<(String, v1::Cache)>>,
    /// The labels that the manager last saw, from which the instance's tags and groups follow.
    pub synced_labels: Arc<Option<BTreeMap<String, String>>>,
}

impl DesiredState {
    /// Whether nothing of the pod should start any more.
    pub fn is_ending(&self) -> bool {
        let pod = &self.spec.pod;
        self.stop_by.is_some() || pod.metadata.deletion_timestamp.is_some() || is_terminal(pod)
    }
}

/// Where logs and streams come from.
#[derive(Clone)]
pub(super) enum Source {
    /// The pod's instance is being looked up, as after a restart.
    Unknown,
    Nowhere,
    Agent(Arc<dyn Agent>),
    /// The pod has failed. Its logs are in the archive, and its files are still on its instance.
    Kept(Arc<dyn Agent>),
    Archive,
}

pub(super) struct PodEntry {
    pub context: Arc<Context>,
    pub uid: PodUid,
    pub desired: watch::Sender<DesiredState>,
    pub source: watch::Sender<Source>,
    /// `None` until it is known.
    pub policy: watch::Sender<Option<Arc<PodPolicy>>>,
    /// `None` unless it has persistent volumes that it can be given.
    pub volumes: Option<Box<VolumeState>>,
    /// Open logs and sessions, which get a moment to drain before the instance goes.
    pub readers: TaskTracker,
    /// Whether the pod had finished before this process took it on.
    pub was_adopted_finished: bool,
    /// On its present instance; 0 if unknown.
    pub peak_memory_bytes: AtomicU64,
    report: Mutex<PodReport>,
}

impl PodEntry {
    pub fn new(context: Arc<Context>, desired: DesiredPod) -> Self {
        let mut report = PodReport::default();
        report.is_queued = desired.pod.status.as_ref().is_none_or(|status| status.start_time.is_none());
        let has_volumes = desired.pod.spec.iter().flat_map(volumes::used_by).next().is_some();
        Self {
            volumes: context.parts.volumes.clone().filter(|_| has_volumes).map(|it| Box::new(VolumeState::new(it))),
            context,
            uid: desired.uid.clone(),
            was_adopted_finished: is_terminal(&desired.pod),
            desired: watch::Sender::new(DesiredState {
                spec: desired,
                stop_by: None,
                forgotten: false,
                max_lifetime: None,
                keeps_failed: false,
                cache: None,
                synced_labels: Arc::default(),
            }),
            source: watch::Sender::new(Source::Unknown),
            policy: watch::Sender::new(None),
            readers: TaskTracker::new(),
            peak_memory_bytes: AtomicU64::new(0),
            report: Mutex::new(report),
        }
    }

    pub fn pod(&self) -> Arc<Pod> {
        self.desired.borrow().spec.pod.clone()
    }

    /// Waits until `pick` returns something for the desired state.
    pub async fn when<T>(&self, mut pick: impl FnMut(&DesiredState) -> Option<T>) -> T {
        let mut updates = self.desired.subscribe();
        loop {
            if let Some(picked) = pick(&updates.borrow_and_update()) {
                return picked;
            }
            // The sender is ours, so it is still there.
            let _ = updates.changed().await;
        }
    }

    pub async fn until(&self, holds: impl Fn(&DesiredState) -> bool) {
        self.when(|desired| holds(desired).then_some(())).await;
    }

    pub async fn find_instance(&self, id: &InstanceId, fresh: bool) -> Result<Presence, ComputeError> {
        let pod = self.pod();
        self.context.parts.compute.find(pod.clone(), id, fresh).await.inspect(|_| self.labels_synced(&pod))
    }

    /// The manager has taken in this version of the pod, which may have been relabelled during the call.
    pub fn labels_synced(&self, pod: &Pod) {
        self.desired.send_if_modified(|desired| {
            desired.synced_labels = Arc::new(pod.metadata.labels.clone());
            pod.metadata.labels != desired.spec.pod.metadata.labels
        });
    }

    pub fn report(&self) -> PodReport {
        self.report.lock().clone()
    }

    /// Edits the report, and wakes the kubelet if that changed it.
    pub fn edit_report(&self, edit: impl FnOnce(&mut PodReport)) {
        let mut report = self.report.lock();
        let before = report.clone();
        edit(&mut report);
        if *report != before {
            self.notify(PodNotice::Changed(self.uid.clone()));
        }
    }

    pub fn event(&self, event: PodEvent) {
        self.notify(PodNotice::Event(self.uid.clone(), event));
    }

    fn notify(&self, notice: PodNotice) {
        // A kubelet that begins to listen later reads every report.
        let _ = self.context.notices.send(notice);
    }

    pub fn archive_entry(&self) -> ArchivedPod {
        self.context.parts.archive.entry(node_group(node_name(&self.pod())), &self.uid)
    }
}
