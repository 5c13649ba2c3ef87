//! Ending a pod that has passed its storage limits, or used up its instance.

use super::messages::Effect;
use super::pod::PodModel;
use super::progress::ImageState;
use crate::runtime::Resource;
use crate::state::record::Cause;
use crate::time::{Nanos, SECOND};

const INSPECTION_PERIOD: Nanos = 10 * SECOND;

impl PodModel {
    pub(super) fn advance_inspection(&mut self) {
        if self.spec.generation == 0 {
            return;
        }
        let inspect_at = *self.sandbox.inspect_at.get_or_insert(self.now + INSPECTION_PERIOD);
        if !self.sandbox.inspecting && self.reached(inspect_at) {
            self.sandbox.inspecting = true;
            self.plan.effects.push(Effect::InspectResources);
        }
    }

    pub(super) fn inspected(&mut self, full: bool, over_limit: Option<String>, exhausted: Option<Resource>) {
        (self.sandbox.inspecting, self.sandbox.inspect_at) = (false, None);
        if full && !self.sandbox.disk_full {
            self.event(true, "", disk_full());
        }
        self.sandbox.disk_full = full;
        over_limit.into_iter().for_each(|message| self.evict(message));
        exhausted.into_iter().for_each(|resource| self.exhausted(resource));
    }

    pub(super) fn exhausted(&mut self, resource: Resource) {
        let has_run = self.record.containers.values().any(|history| history.latest.is_some());
        // An image that does not fit fails its pull, which gives the space back.
        let is_pulling = self.work.values().any(|work| matches!(work.preparation.image, ImageState::Searching));
        let (name, detail) = match resource {
            _ if !has_run => return,
            Resource::EphemeralStorage if is_pulling => return,
            Resource::EphemeralStorage => ("ephemeral-storage", "The pod has filled its instance's disk."),
            Resource::Memory => ("memory", "The pod's memory volumes have taken all that its instance can give."),
            Resource::Pids => ("pids", "The pod has used all the process ids that its instance can give."),
        };
        self.evict(format!("The node was low on resource: {name}. {detail} "));
    }

    fn evict(&mut self, message: String) {
        if self.stopping_by().is_none() {
            // A kubelet evicts with no grace period.
            self.fail(true, Cause::new("Evicted", message), self.now);
        }
    }
}

pub(super) fn disk_full() -> Cause {
    Cause::new("DiskFull", "The instance's disk is full: images, containers and logs cannot be written")
}
