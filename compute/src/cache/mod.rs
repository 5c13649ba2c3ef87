//! Caches between jobs. A pod's cache is an EBS volume that is made from a snapshot, and that leaves one if the pod
//! succeeds. The tags are the only record, so a restart loses nothing. Only the pod's instance ever mounts a volume.

mod retention;
mod sweep;
mod tagging;
#[cfg(test)]
mod tests;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use provider_core::VolumeId;
use provider_core::cloud::{Batcher, Gate};
use tokio::sync::Notify;

pub(crate) use self::tagging::is_of_installation;
pub(crate) use self::volumes::{CacheOrder, CacheVolume};
use crate::ec2::{Ec2, Ec2Client, MAX_FILTER_VALUES, Volume, action};
use crate::fleet::Meter;
use crate::settings::FleetSettings;

/// What [`InstancePods`](crate::InstancePods) needs to give pods their caches. It is from
/// [`Fleet::caches`](crate::fleet::Fleet::caches).
pub struct Caches {
    ec2: Ec2Client,
    settings: Arc<FleetSettings>,
    meter: Meter,
    describe: Batcher<VolumeId, Volume>,
    volume_released: Notify,
    snapshot_taken: Notify,
}

impl Caches {
    pub(crate) fn new(ec2: Arc<dyn Ec2>, gate: Gate, settings: Arc<FleetSettings>, meter: Meter) -> Self {
        let describe = Batcher::new(action::DESCRIBE_VOLUMES, MAX_FILTER_VALUES, Duration::from_millis(50));
        let (volume_released, snapshot_taken) = Default::default();
        Self { ec2: Ec2Client::new(ec2, gate), settings, meter, describe, volume_released, snapshot_taken }
    }

    /// Serves the look-ups of volumes, and deletes the volumes and snapshots that have had their time. It never returns.
    pub async fn run(self: Arc<Self>) {
        let Ec2Client { api, gate, .. } = &self.ec2;
        let describe = |ids: Vec<VolumeId>| async move {
            let found = gate.call(action::DESCRIBE_VOLUMES, || api.describe_volumes(&ids)).await?;
            Ok(found.into_iter().map(|volume| (volume.id.clone(), volume)).collect())
        };
        tokio::join!(self.describe.run(describe), self.sweep_volumes(), self.sweep_snapshots());
    }
}
