//! Giving a running container the resources that the spec has for it now.

use vm_agent_proto::v1::{Container, Resources};

use super::messages::Effect;
use super::pod::{PodModel, run_id};
use super::progress::ResizeFailure;
use crate::runtime::RunId;
use crate::state::record::{Allocation, KillReason};
use crate::time::{Nanos, SECOND};

const RETRY: Nanos = 2 * SECOND;

impl PodModel {
    pub(super) fn advance_resize(&mut self, container: &Container) {
        let (name, wanted) = (&container.name, Allocation::of(container));
        let Some(run) = self.live(name).filter(|run| run.kill.is_none()) else { return };
        // A run that an older agent started has the resources of the spec that was stored with it.
        let (id, held) = (run_id(name, run), *run.launch.allocation.get_or_insert(wanted));
        let work = self.work(name);
        work.resize_failure.take_if(|failure| failure.allocation != wanted);
        if held == wanted || work.is_resizing {
            return;
        }
        let retry_at = work.resize_failure.as_ref().map_or(0, |failure| failure.at + RETRY);
        if container.restart_on_cpu_resize && held.cpu_millis != wanted.cpu_millis
            || container.restart_on_memory_resize && held.memory_bytes != wanted.memory_bytes
        {
            self.begin_kill(container, KillReason::Resize, None, format!("Container {name} resize requires restart"));
        } else if self.reached(retry_at) {
            self.work(name).is_resizing = true;
            self.plan.effects.push(Effect::Resize(id));
        }
    }

    pub(super) fn resized(&mut self, id: &RunId, allocation: Allocation, result: Result<(), String>) {
        let Some(run) = self.live_run(id) else { return };
        if result.is_ok() {
            run.launch.allocation = Some(allocation);
        }
        let (at, work) = (self.now, self.work(&id.container));
        work.is_resizing = false;
        work.resize_failure = result.err().map(|message| ResizeFailure { at, allocation, message });
    }

    /// What the running container has, or else what its next run gets.
    pub(super) fn applied_resources(&self, container: &Container) -> Resources {
        let held = self.history(&container.name).live().and_then(|run| run.launch.allocation);
        let Allocation { cpu_millis, memory_bytes } = held.unwrap_or_else(|| Allocation::of(container));
        let mut resources = container.resources.unwrap_or_default();
        [resources.cpu_request_millis, resources.cpu_limit_millis] = cpu_millis;
        [resources.memory_request_bytes, resources.memory_limit_bytes] = memory_bytes;
        resources
    }

    pub(super) fn resize_error(&self, name: &str) -> Option<&str> {
        self.history(name).live()?;
        Some(&self.work.get(name)?.resize_failure.as_ref()?.message)
    }
}
