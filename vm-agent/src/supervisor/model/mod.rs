//! Every decision about the pod, with no I/O and no clock.
//!
//! Requests and [`Outcome`]s go in. [`PodModel::advance`] then says what to do now, and when to ask again.

mod disruption;
mod env;
mod eviction;
mod images;
mod messages;
mod order;
mod pod;
mod probes;
mod progress;
mod requests;
mod resize;
mod sandbox;
mod start;
mod status;
mod stop;
#[cfg(test)]
mod tests;

use vm_agent_proto::v1::Container;

pub(crate) use self::messages::{Effect, Image, Images, NetworkState, Outcome, ProbeResult, StartFailure};
use self::pod::Plan;
pub(crate) use self::pod::{PodModel, container, run_id};
pub(crate) use self::requests::Refusal;
use crate::time::Nanos;

impl PodModel {
    pub fn observe(&mut self, outcome: Outcome, now: Nanos) {
        self.now = now;
        match outcome {
            Outcome::SandboxSynced { generation, result } => self.sandbox_synced(generation, result),
            Outcome::NetworkSynced(state) => self.network_synced(state),
            Outcome::Notices(notices) => self.take_notices(notices),
            Outcome::ShuttingDown => self.shut_down(),
            Outcome::VolumesGrown(sizes) => self.volumes_grown(sizes),
            Outcome::Inspected { disk_full, over_limit, exhausted } => self.inspected(disk_full, over_limit, exhausted),
            Outcome::Exhausted(resource) => self.exhausted(resource),
            Outcome::Pulling { user, reference } => self.pulling(&user, &reference),
            Outcome::ImageFound { user, request, result } => self.image_found(&user, &request, result),
            Outcome::EnvFilesRead { container, values } => self.request_env(&container, values),
            Outcome::Started { container, container_id, at } => self.started(&container, container_id, at),
            Outcome::Unapplied { container, warning } => self.warn(&container, "NotApplied", warning),
            Outcome::NotStarted { container, failure } => self.not_started(&container, failure),
            Outcome::Hooked { run, hook, result } => self.hooked(&run, hook, result),
            Outcome::Probed { run, kind, result } => self.probed(&run, kind, result),
            Outcome::Resized { run, allocation, result } => self.resized(&run, allocation, result),
            Outcome::Ended { run, end } => {
                if let Some(run) = self.live_run(&run) {
                    run.end = Some(end);
                }
            }
        }
    }

    pub fn advance(&mut self, now: Nanos) -> Plan {
        self.now = now;
        if !self.record.finished {
            let spec = self.spec.clone();
            self.begin_stop_if_due();
            self.advance_maintenance();
            self.advance_sandbox();
            self.advance_inspection();
            // In order, since a container that has just counted as started lets the next one go.
            for (index, container) in spec.containers.iter().enumerate() {
                if self.history(&container.name).live().is_some() {
                    self.advance_run(index, container);
                } else if self.stopping_by().is_none() {
                    self.advance_start(index, container);
                }
            }
            self.give_up_if_stuck();
            self.finish_if_due();
        }
        std::mem::take(&mut self.plan)
    }

    fn advance_run(&mut self, index: usize, container: &Container) {
        self.begin_kill_if_due(container);
        self.advance_resize(container);
        self.advance_post_start(container);
        self.advance_probes(container);
        self.advance_kill(index, container);
    }
}
