//! Which pods of this controller have, or are about to get, each volume.
//!
//! It saves a second pod the instance that it would wait on. Safety does not rest on it.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use provider_core::{PodUid, VolumeId};
use tokio::sync::Notify;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Holder {
    pub uid: PodUid,
    pub namespace: String,
    pub name: String,
}

#[derive(Default)]
pub(super) struct Holds {
    /// After a restart, two pods that have instances may both want a volume.
    by_volume: Mutex<BTreeMap<VolumeId, Vec<Holder>>>,
    pub dropped: Notify,
}

/// A pod's hold on all its volumes.
pub(crate) struct Hold {
    holds: Arc<Holds>,
    pod: PodUid,
    volumes: Vec<VolumeId>,
}

impl Holds {
    /// Takes all or none, so that two pods never wait for each other. A pod that `is_placed` always gets them.
    pub fn take(
        self: &Arc<Self>,
        pod: &Holder,
        volumes: Vec<VolumeId>,
        is_placed: bool,
    ) -> Result<Hold, (VolumeId, Holder)> {
        let mut all = self.by_volume.lock();
        let other = |id: &VolumeId| Some((id.clone(), all.get(id)?.iter().find(|it| it.uid != pod.uid)?.clone()));
        if let Some(held) = volumes.iter().find_map(other).filter(|_| !is_placed) {
            return Err(held);
        }
        volumes.iter().for_each(|id| all.entry(id.clone()).or_default().push(pod.clone()));
        Ok(Hold { holds: self.clone(), pod: pod.uid.clone(), volumes })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut all = self.holds.by_volume.lock();
        for id in &self.volumes {
            let Some(holders) = all.get_mut(id) else { continue };
            holders.iter().position(|it| it.uid == self.pod).map(|index| holders.remove(index));
            if holders.is_empty() {
                all.remove(id);
            }
        }
        self.holds.dropped.notify_waiters();
    }
}
