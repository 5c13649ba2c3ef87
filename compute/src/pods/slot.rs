//! Where one pod's task meets the kubelet's calls.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use provider_core::PodUid;
use provider_core::pod::{DesiredPod, PodEvent, PodNotice, PodReport, is_terminal};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::shared::Shared;
use crate::agent::Agent;
use crate::archive::Entry;

/// What the kubelet wants.
#[derive(Clone)]
pub(super) struct Wish {
    pub desired: DesiredPod,
    /// When the grace period ends, once the pod is to stop.
    pub stop_by: Option<Instant>,
    pub forgotten: bool,
}

impl Wish {
    /// Whether nothing of the pod should start any more.
    pub fn is_ending(&self) -> bool {
        let pod = &self.desired.pod;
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
    Archive,
}

pub(super) struct Slot {
    pub shared: Arc<Shared>,
    pub uid: PodUid,
    pub wish: watch::Sender<Wish>,
    pub source: watch::Sender<Source>,
    /// Open logs and sessions, which get a moment to drain before the instance goes.
    pub readers: TaskTracker,
    report: Mutex<PodReport>,
    was_adopted_finished: bool,
}

impl Slot {
    pub fn new(shared: Arc<Shared>, desired: DesiredPod) -> Self {
        Self {
            shared,
            uid: desired.uid.clone(),
            was_adopted_finished: is_terminal(&desired.pod),
            wish: watch::Sender::new(Wish { desired, stop_by: None, forgotten: false }),
            source: watch::Sender::new(Source::Unknown),
            readers: TaskTracker::new(),
            report: Mutex::default(),
        }
    }

    pub fn pod(&self) -> Arc<Pod> {
        self.wish.borrow().desired.pod.clone()
    }

    /// Whether the pod had finished before this process took it on.
    pub fn was_adopted_finished(&self) -> bool {
        self.was_adopted_finished
    }

    /// Waits until `pick` makes something of the wish.
    pub async fn when<T>(&self, mut pick: impl FnMut(&Wish) -> Option<T>) -> T {
        let mut wishes = self.wish.subscribe();
        loop {
            if let Some(picked) = pick(&wishes.borrow_and_update()) {
                return picked;
            }
            // The sender is ours, so it is still there.
            let _ = wishes.changed().await;
        }
    }

    pub async fn until(&self, holds: impl Fn(&Wish) -> bool) {
        self.when(|wish| holds(wish).then_some(())).await;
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
        let _ = self.shared.notices.send(notice);
    }

    pub fn archive_entry(&self) -> Entry {
        let pod = self.pod();
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref());
        self.shared.parts.archive.entry(node.unwrap_or_default(), &self.uid)
    }
}
