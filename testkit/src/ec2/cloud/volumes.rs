//! The life of a volume that is made by itself.

use std::time::Duration;

use super::instances::require_state;
use super::{Cloud, Event, Resource, Step};
use crate::ec2::AttachmentState::{Attached, Attaching, Detaching};
use crate::ec2::InstanceState::{Running, ShuttingDown, Stopped};
use crate::ec2::wire::{ApiError, ApiResult};
use crate::ec2::{Instance, Volume, VolumeSeed, VolumeSpec, account, catalog};

const MAX_GIB: u32 = 65_536;
/// How often an instance is asked again to let go of a volume that it has mounted.
const BUSY_PERIOD: Duration = Duration::from_secs(1);

fn check_size(size_gib: u32, least: u32) -> ApiResult {
    if (least..=MAX_GIB).contains(&size_gib) {
        return Ok(());
    }
    Err(ApiError::invalid(format!("Volume of {size_gib}GiB is not between {least}GiB and {MAX_GIB}GiB.")))
}

impl Cloud {
    pub fn add_volume(&mut self, seed: VolumeSeed) -> ApiResult<Volume> {
        let VolumeSeed { zone, size_gib, volume_type, encrypted, snapshot_id, tags } = seed;
        check_size(size_gib, 1)?;
        if !account::ZONES.contains(&&*zone) {
            return Err(ApiError::new("InvalidZone.NotFound", format!("The zone '{zone}' does not exist.")));
        }
        let (device, kms_key_id, iops, throughput, delete_on_termination) = Default::default();
        let spec = VolumeSpec {
            device,
            size_gib,
            volume_type,
            encrypted,
            kms_key_id,
            iops,
            throughput,
            delete_on_termination,
        };
        let (id, create_time) = (self.new_id(Volume::PREFIX), self.stamp());
        let volume = Volume {
            id,
            zone,
            spec,
            create_time,
            instance_id: None,
            attachment: Attached,
            standalone: true,
            snapshot_id,
            source_volume_id: None,
            tags,
        };
        self.all.volumes.insert(volume.id.clone(), volume.clone());
        Ok(volume)
    }

    pub fn delete_volume(&mut self, id: &str) -> ApiResult {
        if let Some(instance) = &self.get::<Volume>(id)?.instance_id {
            return Err(ApiError::new("VolumeInUse", format!("Volume {id} is currently attached to {instance}")));
        }
        self.all.volumes.remove(id);
        self.billing.stop(id, self.now);
        Ok(())
    }

    pub fn grow_volume(&mut self, id: &str, size_gib: u32) -> ApiResult {
        let volume: &mut Volume = self.get_mut(id)?;
        check_size(size_gib, volume.spec.size_gib)?;
        volume.spec.size_gib = size_gib;
        self.show_volume(id);
        Ok(())
    }

    pub fn attach_volume(&mut self, id: &str, instance_id: &str, device: &str) -> ApiResult {
        let (volume, instance) = (self.get::<Volume>(id)?, self.get::<Instance>(instance_id)?);
        if volume.instance_id.is_some() {
            return Err(ApiError::new("VolumeInUse", format!("{id} is already attached to an instance")));
        }
        require_state(instance, &[Running, Stopped], "given a volume")
            .map_err(|_| ApiError::new("IncorrectState", format!("Instance '{instance_id}' is not 'running'.")))?;
        if volume.zone != instance.zone {
            let message = format!("The volume '{id}' is not in the same availability zone as instance '{instance_id}'");
            return Err(ApiError::new("InvalidVolume.ZoneMismatch", message));
        }
        if instance.volumes.contains_key(device) {
            return Err(ApiError::invalid(format!("Attachment point {device} is already in use")));
        }
        if instance.volumes.len() >= catalog::find(&instance.instance_type)?.max_volumes() as usize {
            return Err(ApiError::new(
                "AttachmentLimitExceeded",
                format!("'{instance_id}' can attach no more volumes"),
            ));
        }
        self.get_mut::<Instance>(instance_id)?.volumes.insert(device.to_owned(), id.to_owned());
        let volume: &mut Volume = self.get_mut(id)?;
        (volume.instance_id, volume.attachment) = (Some(instance_id.to_owned()), Attaching);
        (volume.spec.device, volume.spec.delete_on_termination) = (device.to_owned(), false);
        self.schedule(self.settings.delays.attach, Event::VolumeAttachment(id.to_owned()));
        Ok(())
    }

    /// With `force` it is free at once, whatever its instance still does with it.
    pub fn detach_volume(&mut self, id: &str, from: Option<&str>, force: bool) -> ApiResult {
        let volume: &mut Volume = self.get_mut(id)?;
        let Some(instance) = volume.instance_id.clone() else {
            return Err(ApiError::new("IncorrectState", format!("Volume '{id}' is in the 'available' state.")));
        };
        if from.is_some_and(|from| from != instance) {
            return Err(ApiError::new("InvalidAttachment.NotFound", format!("Volume '{id}' is not attached there.")));
        }
        if !volume.standalone {
            return Err(ApiError::new(
                "IncorrectState",
                format!("Unable to detach '{id}', which came with '{instance}'"),
            ));
        }
        if force {
            self.push_step(&instance, Step::DetachVolume(id.to_owned()));
            self.free_volume(id);
        } else if std::mem::replace(&mut volume.attachment, Detaching) != Detaching {
            self.schedule(self.settings.delays.detach, Event::VolumeAttachment(id.to_owned()));
        }
        Ok(())
    }

    pub(super) fn settle_volume(&mut self, id: &str) {
        let Some(volume) = self.all.volumes.get_mut(id) else { return };
        let Some(instance) = volume.instance_id.clone() else { return };
        let state = volume.attachment;
        match state {
            Attaching => {
                volume.attachment = Attached;
                self.show_volume(id);
            }
            // It may still write, and its end frees the volume.
            Detaching if self.all.instances.get(&instance).is_some_and(|it| it.state == ShuttingDown) => {}
            Detaching => {
                if !self.push_step(&instance, Step::DetachVolume(id.to_owned())) {
                    self.free_volume(id);
                }
            }
            Attached => {}
        }
    }

    /// The hypervisor has tried to take the volume from the instance.
    pub(super) fn finish_detach(&mut self, id: &str, instance: &str, has_let_go: bool) {
        let is_asked = |it: &Volume| it.attachment == Detaching && it.instance_id.as_deref() == Some(instance);
        match self.all.volumes.get(id).is_some_and(is_asked) {
            true if has_let_go => self.free_volume(id),
            true => self.schedule(BUSY_PERIOD, Event::VolumeAttachment(id.to_owned())),
            false => {}
        }
    }

    /// Tells the hypervisor of the volume, if its instance runs.
    pub(super) fn show_volume(&mut self, id: &str) {
        let Some(volume) = self.all.volumes.get(id).filter(|it| it.standalone && it.attachment == Attached) else {
            return;
        };
        let instance = volume.instance_id.as_ref().and_then(|id| self.all.instances.get(id));
        if let Some(instance) = instance.filter(|it| it.state == Running).map(|it| it.id.clone()) {
            self.push_step(&instance, Step::AttachVolume(Box::new(volume.clone())));
        }
    }

    fn free_volume(&mut self, id: &str) {
        let instance = self.all.volumes.get_mut(id).and_then(|volume| volume.instance_id.take());
        if let Some(instance) = instance.and_then(|instance| self.all.instances.get_mut(&instance)) {
            instance.volumes.retain(|_, volume| volume != id);
        }
    }
}
