//! Which containers should run, and whose turn it is.

use vm_agent_proto::v1::{Container, ContainerKind, RestartPolicy};

use super::pod::{PodModel, reference};
use crate::state::record::{KillReason, Run};
use crate::time::{Nanos, SECOND};

/// A run that lasts this long ends a crash loop.
const HEALTHY_RUN: Nanos = 600 * SECOND;

impl PodModel {
    pub fn is_active(&self) -> bool {
        self.record.containers.values().any(|history| history.is_active())
    }

    /// Whether a container that does not run should, leaving aside the pod's stop.
    pub(super) fn wants_run(&self, container: &Container) -> bool {
        let history = self.history(&container.name);
        !history.is_active() && history.latest.as_ref().is_none_or(|run| self.runs_again(container, run))
    }

    /// Whether another run follows this ended one.
    fn runs_again(&self, container: &Container, run: &Run) -> bool {
        let policy = self.restart_policy(container);
        let killed_for = run.kill.as_ref().map(|kill| kill.why);
        let is_init = match container.kind() {
            ContainerKind::Ephemeral => return false,
            ContainerKind::Sidecar => return true,
            kind => kind == ContainerKind::Init,
        };
        if run.stopped_by_shutdown && policy != RestartPolicy::Never {
            // Whatever its exit code, its work was not done.
            return true;
        }
        if is_init && succeeded(run) {
            // What it set up in memory is gone.
            return run.before_reboot && policy != RestartPolicy::Never;
        }
        matches!(killed_for, Some(KillReason::NewImage | KillReason::Resize))
            || killed_for == Some(KillReason::FailedProbe) && policy != RestartPolicy::Never
            || self.exit_brings_restart(container, run)
    }

    /// What the rules and the policy make of the run's exit code alone.
    pub(super) fn exit_brings_restart(&self, container: &Container, run: &Run) -> bool {
        let Some(end) = &run.end else { return false };
        container.restart_rules.iter().any(|rule| rule.exit_codes.contains(&end.exit_code) != rule.not_in)
            || match self.restart_policy(container) {
                RestartPolicy::Always => true,
                RestartPolicy::OnFailure => end.exit_code != 0,
                RestartPolicy::Never => false,
            }
    }

    pub(super) fn restart_policy(&self, container: &Container) -> RestartPolicy {
        match container.kind() {
            ContainerKind::Ephemeral => RestartPolicy::Never,
            ContainerKind::Sidecar => RestartPolicy::Always,
            _ if container.restart_policy.is_some() => container.restart_policy(),
            _ => self.spec.restart_policy(),
        }
    }

    /// Whether a container whose run was lost could stay ended.
    pub(super) fn runs_once(&self, container: &Container) -> bool {
        self.restart_policy(container) == RestartPolicy::Never
    }

    /// How long after the end of its latest run a container must wait.
    pub(super) fn back_off(&self, container: &Container) -> Nanos {
        let Some(run @ Run { end: Some(end), .. }) = &self.history(&container.name).latest else { return 0 };
        let healthy = run.started_at != 0 && end.finished_at - run.started_at > HEALTHY_RUN;
        let fresh_start = healthy || run.before_reboot || run.launch.reference != reference(container);
        if fresh_start { 0 } else { run.launch.back_off }
    }

    /// Whether the init containers and sidecars before this container let it start.
    pub(super) fn is_released(&self, index: usize) -> bool {
        let containers = &self.spec.containers;
        // Once passed, a step is not waited for again, even while a sidecar is down.
        let passed = || {
            let ordered = containers.iter().enumerate().filter(|(_, other)| other.kind() != ContainerKind::Ephemeral);
            ordered
                .filter(|&(at, other)| at >= index || other.kind() == ContainerKind::App)
                .any(|(_, other)| self.has_begun(other))
        };
        let satisfied = |(at, earlier): (usize, &Container)| match earlier.kind() {
            ContainerKind::Init => self.has_completed(earlier),
            ContainerKind::Sidecar => {
                self.history(&earlier.name).live().is_some_and(|run| run.started)
                    || containers[at + 1..index].iter().any(|later| self.has_begun(later))
            }
            ContainerKind::App | ContainerKind::Ephemeral => true,
        };
        containers[index].kind() == ContainerKind::Ephemeral
            || passed()
            || containers[..index].iter().enumerate().all(satisfied)
    }

    /// A kubelet starts containers one by one, and waits for each postStart hook. Charts rely on that for proxies.
    pub(super) fn waits_for_earlier_app(&self, index: usize) -> bool {
        let container = &self.spec.containers[index];
        let is_busy = |earlier: &Container| {
            let history = self.history(&earlier.name);
            let is_preparing = self.work.get(&earlier.name).is_some_and(|work| work.preparation.request.is_some())
                && self.waiting_cause(earlier).is_none();
            // One that reads files is blocked until it has asked for its variables.
            let may_start = earlier.blocked.is_none() || !earlier.env_file_keys.is_empty();
            history.starting.is_some()
                || history.live().is_some_and(|run| !run.hooked && run.kill.is_none())
                || is_preparing && may_start && !self.has_begun(earlier)
        };
        let mut apps = self.spec.containers[..index].iter().filter(|earlier| earlier.kind() == ContainerKind::App);
        container.kind() == ContainerKind::App && !self.has_begun(container) && apps.any(is_busy)
    }

    /// Whether only sidecars and ephemeral containers could still run.
    pub(super) fn work_is_over(&self) -> bool {
        let is_over = |container: &Container| !self.history(&container.name).is_active() && !self.wants_run(container);
        let of_kind = |kind| self.spec.containers.iter().filter(move |container| container.kind() == kind);
        self.spec.generation != 0
            && (of_kind(ContainerKind::App).all(is_over)
                || of_kind(ContainerKind::Init).any(|init| is_over(init) && !self.has_completed(init)))
    }

    /// Sidecars are signalled last, in reverse order and one by one.
    pub(super) fn may_be_signalled(&self, index: usize) -> bool {
        let containers = &self.spec.containers;
        let goes_first = |&(at, other): &(usize, &Container)| match other.kind() {
            ContainerKind::Sidecar => at > index,
            ContainerKind::App | ContainerKind::Init => true,
            ContainerKind::Ephemeral => false,
        };
        containers[index].kind() != ContainerKind::Sidecar
            || !containers.iter().enumerate().filter(goes_first).any(|(_, other)| self.history(&other.name).is_active())
    }

    /// Whether it has had a run, or is getting one, since the instance booted.
    fn has_begun(&self, container: &Container) -> bool {
        let history = self.history(&container.name);
        history.starting.is_some() || history.latest.as_ref().is_some_and(|run| !run.before_reboot)
    }

    fn has_completed(&self, init: &Container) -> bool {
        let history = self.history(&init.name);
        !history.is_active() && history.latest.as_ref().is_some_and(succeeded) && !self.wants_run(init)
    }
}

pub(super) fn succeeded(run: &Run) -> bool {
    run.end.as_ref().is_some_and(|end| end.exit_code == 0)
}
