//! Ending containers, and the pod.

use vm_agent_proto::v1::{Container, ContainerKind};

use super::messages::{Effect, Hook};
use super::pod::{PodModel, reference, run_id};
use crate::runtime::Signal;
use crate::state::record::{Cause, Kill, KillReason, KillStage};
use crate::time::{Nanos, SECOND, seconds};

/// A container always has this long between its stop signal and SIGKILL.
const LEAST_GRACE: Nanos = 2 * SECOND;
/// SIGKILL is sent again after this long, in case it could not be delivered.
const KILL_RETRY: Nanos = 5 * SECOND;

impl PodModel {
    pub(super) fn stop_by(&mut self, grace_ends: Nanos) {
        self.record.stop_by = Some(self.record.stop_by.map_or(grace_ends, |earlier| earlier.min(grace_ends)));
    }

    /// When the containers' grace period ends, if all are to stop.
    pub(super) fn stopping_by(&self) -> Option<Nanos> {
        self.record.stop_by.into_iter().chain(self.disruption.shutdown_by).min()
    }

    pub(super) fn fail(&mut self, warning: bool, cause: Cause, grace_ends: Nanos) {
        self.event(warning, "", cause.clone());
        self.record.failure = Some(cause);
        self.stop_by(grace_ends);
    }

    pub(super) fn begin_stop_if_due(&mut self) {
        if self.record.stop_by.is_some() {
            return;
        }
        let grace_ends = self.now + seconds(self.spec.termination_grace_seconds);
        if self.work_is_over() {
            self.stop_by(grace_ends);
        } else if self.spec.deadline != 0 && self.reached(self.spec.deadline) {
            let message = "Pod was active on the node longer than the specified deadline";
            self.fail(false, Cause::new("DeadlineExceeded", message), grace_ends);
        } else if self.spec.lifetime_ends != 0 && self.reached(self.spec.lifetime_ends) {
            let message = "The pod has run for the maxLifetime of its InstanceClass";
            self.fail(true, Cause::new("MaxLifetimeExceeded", message), grace_ends);
        }
    }

    /// The controller can then release the instance, knowing that nothing runs twice. A slow pull is no error.
    pub(super) fn give_up_if_stuck(&mut self) {
        if self.spec.start_timeout_seconds == 0 || self.has_run() || self.stopping_by().is_some() {
            return;
        }
        let of_containers = self.spec.containers.iter().filter_map(|container| self.waiting_cause(container).cloned());
        let error = of_containers.chain(self.problem()).find(|cause| !cause.message.is_empty());
        let Some(Cause { reason, message, .. }) = error else { return self.sandbox.stuck_since = None };
        let since = *self.sandbox.stuck_since.get_or_insert(self.now);
        if self.reached(since + seconds(self.spec.start_timeout_seconds)) && !self.is_pulling() {
            let message =
                format!("No container has started in {} s ({reason}: {message})", self.spec.start_timeout_seconds);
            self.fail(false, Cause::new(vm_agent_proto::START_TIMEOUT, message), self.now);
        }
    }

    pub(super) fn has_run(&self) -> bool {
        self.is_active() || self.record.containers.values().any(|history| history.latest.is_some())
    }

    pub(super) fn finish_if_due(&mut self) {
        if self.record.stop_by.is_some() && !self.is_active() {
            self.record.finished = true;
            self.plan.effects.push(Effect::Release);
        }
    }

    pub(super) fn begin_kill_if_due(&mut self, container: &Container) {
        let name = &container.name;
        let outdated = self.history(name).live().is_some_and(|run| run.launch.reference != reference(container));
        if self.stopping_by().is_some() {
            let is_for_shutdown = self.record.stop_by.is_none();
            self.live(name).into_iter().for_each(|run| run.stopped_by_shutdown |= is_for_shutdown);
            self.begin_kill(container, KillReason::PodStopping, None, format!("Stopping container {name}"));
        } else if outdated && matches!(container.kind(), ContainerKind::App | ContainerKind::Sidecar) {
            let message = format!("Container {name} definition changed, will be restarted");
            self.begin_kill(container, KillReason::NewImage, None, message);
        }
    }

    /// Does nothing to a run that is being killed already.
    pub(super) fn begin_kill(&mut self, container: &Container, why: KillReason, grace: Option<u64>, message: String) {
        let own_grace_ends = self.now + seconds(grace.unwrap_or(self.spec.termination_grace_seconds));
        let grace_ends = self.stopping_by().unwrap_or(own_grace_ends);
        let Some(run) = self.live(&container.name).filter(|run| run.kill.is_none()) else { return };
        run.kill = Some(Kill { why, grace_ends, stage: KillStage::PreStop });
        self.note(&container.name, "Killing", message);
    }

    pub(super) fn advance_kill(&mut self, index: usize, container: &Container) {
        let name = &container.name;
        let Some(run) = self.history(name).live() else { return };
        let Some(Kill { why, grace_ends, mut stage }) = run.kill else { return };
        let id = run_id(name, run);
        let grace_ends = self.stopping_by().map_or(grace_ends, |stop_by| stop_by.min(grace_ends));

        if stage == KillStage::PreStop {
            match container.pre_stop.clone() {
                Some(action) if !self.reached(grace_ends) => {
                    if self.work(name).hook.replace(Hook::PreStop) != Some(Hook::PreStop) {
                        self.plan.effects.push(Effect::Hook { run: id.clone(), hook: Hook::PreStop, action });
                    }
                }
                _ => stage = KillStage::AwaitingTurn,
            }
        }
        if stage == KillStage::AwaitingTurn
            && (why != KillReason::PodStopping || self.may_be_signalled(index) || self.reached(grace_ends))
        {
            stage = KillStage::Signalled(self.now);
            self.plan.effects.push(Effect::Signal(id.clone(), Signal::Stop));
        }
        let kill_at = match stage {
            KillStage::PreStop | KillStage::AwaitingTurn => None,
            KillStage::Signalled(at) => Some(grace_ends.max(at + LEAST_GRACE)),
            KillStage::Killed(at) => Some(at + KILL_RETRY),
        };
        if kill_at.is_some_and(|time| self.reached(time)) {
            stage = KillStage::Killed(self.now);
            self.plan.effects.push(Effect::Signal(id, Signal::Kill));
            self.wake_at(self.now + KILL_RETRY);
        }
        if let Some(run) = self.live(name) {
            run.kill = Some(Kill { why, grace_ends, stage });
        }
    }
}
