//! Persistent volumes. The cluster's CSI drivers provision and delete them; this attaches, and the agent mounts.
//!
//! EC2 lets one instance attach a volume, and that is what keeps it to one writer. So a detach is never forced, and is
//! asked for only when the agent has unmounted. Otherwise the volume comes free when its instance has ended.

mod attachments;
mod claims;
mod holds;
mod sources;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use provider_core::VolumeId;
use provider_core::cloud::{Batcher, Gate};

pub(crate) use self::attachments::KnownUsers;
pub(crate) use self::holds::Hold;
use self::holds::Holds;
pub(crate) use self::sources::{PodVolume, is_persistent, used_by};
use crate::ec2::{Ec2, MAX_FILTER_VALUES, Volume, action};

/// What [`InstancePods`](crate::InstancePods) needs to give pods their claims.
pub struct Volumes {
    kube: kube::Client,
    ec2: Arc<dyn Ec2>,
    gate: Gate,
    region: Option<String>,
    describe: Batcher<VolumeId, Volume>,
    holds: Arc<Holds>,
}

impl Volumes {
    /// Share `gate` with the fleet. Without `region`, EFS is mounted only by its helper or by a mount target's address.
    pub fn new(kube: kube::Client, ec2: Arc<dyn Ec2>, gate: Gate, region: Option<String>) -> Self {
        let describe = Batcher::new(action::DESCRIBE_VOLUMES, MAX_FILTER_VALUES, Duration::from_millis(50));
        Self { kube, ec2, gate, region, describe, holds: Arc::default() }
    }

    /// Serves the look-ups of volumes, for ever.
    pub async fn run(self: Arc<Self>) {
        let this = &*self;
        let describe = |ids: Vec<VolumeId>| async move {
            let found = this.gate.call(action::DESCRIBE_VOLUMES, || this.ec2.describe_volumes(&ids)).await?;
            Ok(found.into_iter().map(|volume| (volume.id.clone(), volume)).collect())
        };
        this.describe.run(describe).await;
    }
}
