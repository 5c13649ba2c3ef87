//! Removing pods: from a queue, or on a condition.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{DeleteParams, Preconditions};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::writes::{Target, Writes};
use super::{ClusterError, DeleteCondition};
use crate::cloud::Backoff;
use crate::requests::ConcurrencyLimit;
use crate::{Clock, PodUid, error_chain};

/// The annotation that a pod gets before it is deleted, with the time as its value. It tells a deletion that a
/// controller wanted from one by somebody else.
pub const DELETION_MARK: &str = "solopod.io/marked-for-deletion";

const RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(1));

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) concurrency: usize,
    pub(super) capacity: usize,
    pub(super) repeat_after: Duration,
    pub(super) kill_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        let (repeat_after, kill_timeout) = (Duration::from_mins(2), Duration::from_mins(5));
        Self { concurrency: 8, capacity: 100_000, repeat_after, kill_timeout }
    }
}

/// As much of a pod as its deletion needs.
struct PendingDeletion {
    uid: PodUid,
    target: Target,
    is_marked: bool,
}

pub(super) struct Deleter {
    writes: Writes,
    limits: Limits,
    clock: Clock,
    requests: ConcurrencyLimit,
    /// The pods that are queued, in progress or recently deleted. Its capacity also bounds `queue`.
    known: Mutex<BTreeSet<PodUid>>,
    queue: mpsc::UnboundedSender<PendingDeletion>,
}

impl Deleter {
    /// Also returns the task that serves the queue.
    pub(super) fn new(writes: Writes, limits: Limits, clock: Clock) -> (Arc<Self>, impl Future<Output = ()> + Send) {
        let (queue, queued) = mpsc::unbounded_channel();
        let requests = ConcurrencyLimit::new(limits.concurrency);
        let deleter = Arc::new(Self { writes, limits, clock, requests, known: Mutex::default(), queue });
        let worker = deleter.clone();
        (deleter, UnboundedReceiverStream::new(queued).for_each_concurrent(None, move |pod| worker.clone().remove(pod)))
    }

    pub(super) fn enqueue(&self, pod: &Pod) -> Result<(), ClusterError> {
        let pod = self.prepare(pod)?;
        let mut known = self.known.lock();
        if known.contains(&pod.uid) {
            return Ok(());
        }
        if known.len() >= self.limits.capacity {
            return Err(ClusterError::QueueFull(known.len()));
        }
        known.insert(pod.uid.clone());
        self.queue.send(pod).map_err(|_| ClusterError::NotRunning)
    }

    pub(super) async fn delete_if(&self, pod: &Pod, condition: DeleteCondition) -> Result<(), ClusterError> {
        let pod = self.prepare(pod)?;
        self.mark(&pod).await?;
        let Some(current) = self.writes.reread(&pod.target).await? else { return Ok(()) };
        if !condition.holds(&current) {
            return Err(ClusterError::ConditionNotMet(pod.target.to_string()));
        }
        let resource_version = current.resource_version().filter(|_| condition.pins_version());
        let mut params = DeleteParams::default().preconditions(Preconditions { uid: None, resource_version });
        if self.time_to_force(&current) == Some(Duration::ZERO) {
            params = params.grace_period(0);
        }
        match self.writes.delete::<Pod>(&pod.target, params).await {
            Err(error) if error.status_code() == Some(409) => Err(ClusterError::Conflict(pod.target.to_string())),
            result => result.map(drop),
        }
    }

    fn prepare(&self, pod: &Pod) -> Result<PendingDeletion, ClusterError> {
        let target = self.writes.target(pod)?;
        let no_uid = |_| ClusterError::Invalid(format!("pod {target} has no UID to tell it from a later one"));
        let uid = PodUid::of(pod).map_err(no_uid)?;
        Ok(PendingDeletion { uid, target, is_marked: pod.annotations().contains_key(DELETION_MARK) })
    }

    /// Tells whether the pod may still exist.
    async fn mark(&self, pod: &PendingDeletion) -> Result<bool, ClusterError> {
        if pod.is_marked {
            return Ok(true);
        }
        let mark = [(DELETION_MARK.to_owned(), format!("{:.0}", self.clock.now()))];
        match self.writes.annotate(&pod.target, mark.into()).await {
            Err(ClusterError::Gone(_)) => Ok(false),
            result => result.map(|()| true),
        }
    }

    async fn remove(self: Arc<Self>, pod: PendingDeletion) {
        // With no grace period named, the API server takes the pod's own.
        let delete = |params| self.writes.delete::<Pod>(&pod.target, params);
        let mut force_after = None;
        if self.retry(|| self.mark(&pod)).await {
            force_after = self.retry(|| delete(DeleteParams::default())).await.and_then(|pod| self.time_to_force(&pod));
        }
        if let Some(force_after) = force_after {
            sleep(force_after).await;
            if self.retry(|| delete(DeleteParams::default().grace_period(0))).await.is_some() {
                tracing::warn!(pod = %pod.target, "force-deleted a pod that remained past its grace period");
            }
        }
        sleep(self.limits.repeat_after).await;
        self.known.lock().remove(&pod.uid);
    }

    /// Repeats a request until it succeeds. It holds no permit between tries.
    async fn retry<T, F>(&self, request: impl Fn() -> F) -> T
    where
        F: Future<Output = Result<T, ClusterError>>,
    {
        let mut backoff = RETRIES;
        loop {
            match self.requests.admit(&request).await {
                Ok(reply) => return reply,
                Err(error) => tracing::warn!(error = error_chain(&error), "a pod's deletion will be tried again"),
            }
            backoff.wait().await;
        }
    }

    /// `None` unless the pod is being deleted with a grace period, which is all that a forced deletion skips.
    fn time_to_force(&self, pod: &Pod) -> Option<Duration> {
        let grace = u64::try_from(pod.metadata.deletion_grace_period_seconds?).ok().filter(|seconds| *seconds > 0)?;
        let extra = Duration::from_secs(grace).saturating_add(self.limits.kill_timeout);
        Some(self.clock.until(pod.metadata.deletion_timestamp.as_ref()?.0.checked_add(extra).ok()?))
    }
}
