//! Deletes what no pod will use again. The rules hold for any release, so each sweeps the whole cluster's.

use std::time::Duration;

use provider_core::InstanceId;
use provider_core::cloud::{Backoff, CloudError, ErrorClass};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::tagging::{cluster_digest, is_known_format, is_of_installation};
use super::{Caches, retention};
use crate::ec2::{SnapshotState, VISIBLE_WITHIN, Volume, explain};
use crate::tags;

/// What has just been made or released may not be listed so yet, and so the first sweeps follow each other quickly.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LEAST_VOLUME_PAUSE: Duration = Duration::from_secs(1);
const LEAST_SNAPSHOT_PAUSE: Duration = Duration::from_secs(5);

impl Caches {
    pub(super) async fn sweep_volumes(&self) {
        self.repeat(&self.volume_released, LEAST_VOLUME_PAUSE, || self.delete_volumes()).await;
    }

    pub(super) async fn sweep_snapshots(&self) {
        self.repeat(&self.snapshot_taken, LEAST_SNAPSHOT_PAUSE, || self.delete_snapshots()).await;
    }

    /// `sweep` says how soon it will have more to do, if it knows.
    async fn repeat<F>(&self, wake: &Notify, least_pause: Duration, sweep: impl Fn() -> F)
    where
        F: Future<Output = Result<Option<Duration>, CloudError>>,
    {
        let interval = self.settings.sweep_interval.0;
        let mut pauses = Backoff::new(interval, interval);
        loop {
            let due = match sweep().await {
                Ok(due) => due,
                Err(error) if error.class == ErrorClass::Denied && !self.meter.has_class_with_cache() => None,
                Err(error) => {
                    tracing::warn!("cannot sweep the caches: {}", explain(&error).message);
                    None
                }
            };
            sleep(least_pause).await;
            if timeout(pauses.step().min(due.unwrap_or(interval)), wake.notified()).await.is_ok() {
                pauses = Backoff::new(FIRST_PAUSE, interval);
            }
        }
    }

    async fn delete_volumes(&self) -> Result<Option<Duration>, CloudError> {
        let mut volumes = self.ec2.tagged_volumes(tags::CACHE_CLUSTER, &cluster_digest(&self.settings)).await?;
        volumes.retain(|volume| volume.is_available && is_known_format(&volume.tags));
        let instance_of = |volume: &Volume| volume.tags.get(tags::CACHE_INSTANCE)?.parse::<InstanceId>().ok();
        let instances = self.ec2.instances_by_id(&Vec::from_iter(volumes.iter().filter_map(instance_of))).await?;
        let mut outcome = Ok(None);
        for volume in &volumes {
            // That also covers a volume that its running pod has given up on.
            let is_old = self.meter.now().duration_since(volume.created_at).unsigned_abs() > VISIBLE_WITHIN;
            if is_old || instance_of(volume).and_then(|id| instances.get(&id)).is_some_and(|it| it.state.is_final()) {
                outcome = self.ec2.delete_volume(&volume.id).await.and(outcome);
            }
        }
        outcome
    }

    async fn delete_snapshots(&self) -> Result<Option<Duration>, CloudError> {
        let mut listed = self.ec2.snapshots(tags::CACHE_CLUSTER, &[cluster_digest(&self.settings)]).await?;
        listed.retain(|snapshot| is_known_format(&snapshot.tags));
        let (now, mut deleted, mut outcome) = (self.meter.now(), Vec::new(), Ok(()));
        for snapshot in retention::surplus(&listed, now) {
            let result = self.ec2.delete_snapshot(&snapshot.id).await;
            deleted.extend(result.is_ok().then(|| snapshot.id.clone()));
            outcome = outcome.and(result);
        }
        let next_expiry = listed.iter().map(retention::expiry).filter(|expiry| *expiry > now).min();
        listed.retain(|it| it.state != SnapshotState::Error && is_of_installation(&it.tags, &self.settings));
        self.meter.snapshots_listed(&listed, &deleted);
        outcome.map(|()| next_expiry.map(|expiry| expiry.duration_since(now).unsigned_abs()))
    }
}
