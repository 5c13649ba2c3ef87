//! EBS snapshots, and the volumes that calls make from them.

use super::{Cloud, Event, Resource};
use crate::ec2::wire::{ApiError, ApiResult};
use crate::ec2::{EbsSnapshot, Tags, Volume, VolumeSeed, prices};

impl Cloud {
    pub fn create_snapshot(&mut self, volume_id: &str, tags: Tags) -> ApiResult<String> {
        let size_gib = self.visible::<Volume>(volume_id)?.spec.size_gib;
        let (id, volume_id, start_time) = (self.new_id(EbsSnapshot::PREFIX), volume_id.to_owned(), self.stamp());
        let snapshot = EbsSnapshot { id: id.clone(), volume_id, size_gib, start_time, is_completed: false, tags };
        self.all.ebs_snapshots.insert(id.clone(), snapshot);
        self.billing.start(&id, prices::SNAPSHOTS * f64::from(size_gib) / 730.0, 0.0, self.now);
        self.schedule(self.settings.delays.snapshot, Event::EbsSnapshot(id.clone()));
        self.hide(&id);
        Ok(id)
    }

    pub(super) fn complete_snapshot(&mut self, id: &str) {
        self.all.ebs_snapshots.get_mut(id).into_iter().for_each(|snapshot| snapshot.is_completed = true);
    }

    pub fn delete_snapshot(&mut self, id: &str) -> ApiResult {
        self.visible::<EbsSnapshot>(id)?;
        self.all.ebs_snapshots.remove(id);
        self.billing.stop(id, self.now);
        Ok(())
    }

    /// Unlike a seeded one, it is billed, and its snapshot must exist.
    pub fn create_billed_volume(&mut self, seed: VolumeSeed) -> ApiResult<String> {
        let source = seed.snapshot_id.as_deref().map(|id| self.visible::<EbsSnapshot>(id)).transpose()?.cloned();
        if let Some(EbsSnapshot { id, size_gib, is_completed, .. }) = &source {
            if !is_completed {
                return Err(ApiError::new("IncorrectState", format!("Snapshot '{id}' is not 'completed'.")));
            }
            if seed.size_gib < *size_gib {
                return Err(ApiError::invalid(format!("Volume is smaller than snapshot '{id}', of {size_gib}GiB.")));
            }
        }
        let Volume { id, spec, .. } = self.add_volume(seed)?;
        self.get_mut::<Volume>(&id)?.source_volume_id = source.map(|snapshot| snapshot.volume_id);
        self.billing.start(&id, prices::volume(&spec.volume_type, spec.size_gib), 0.0, self.now);
        self.hide(&id);
        Ok(id)
    }
}
