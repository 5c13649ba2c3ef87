//! From a container that should run to one that does: back-off, start and the postStart hook.

use vm_agent_proto::v1::Container;

use super::messages::{Effect, Hook, StartFailure};
use super::pod::{CREATE_RETRY, FAILURE_SHOWN, PodModel, container, next_back_off, reference, run_id};
use super::progress::{ImageState, Refused, Work};
use crate::runtime::RunId;
use crate::state::record::{Allocation, Cause, End, KillReason, KillStage, Launch, Run};
use crate::time::{Nanos, SECOND};

impl PodModel {
    pub(super) fn advance_start(&mut self, index: usize, container: &Container) {
        if !self.wants_run(container) || !self.back_off_is_over(container) {
            return;
        }
        // All images are fetched at once, whoever's turn it is.
        let Some(images) = self.advance_images(container) else { return };
        if !self.is_released(index) || self.waits_for_earlier_app(index) || !self.sandbox_allows_start() {
            return;
        }
        if !self.env_is_current(index, container) {
            return;
        }
        let name = &container.name;
        if let Some(blocked) = &container.blocked {
            let blocked = Cause::from(blocked.clone());
            let is_new = self.work(name).preparation.waiting.replace(blocked.clone()).as_ref() != Some(&blocked);
            // With no message, an input is only on its way.
            if is_new && !blocked.message.is_empty() {
                self.warn(name, "Failed", format!("Error: {}", blocked.message));
            }
            return;
        }
        if let Some(Refused { at, generation }) = self.work(name).preparation.refused
            && generation == self.spec.generation
        {
            if self.reached(at + CREATE_RETRY) {
                // Under the pull policy Always, the fix may be a new image with the same tag.
                let preparation = &mut self.work(name).preparation;
                (preparation.refused, preparation.image) = (None, ImageState::Unknown);
                self.advance_images(container);
            }
            return;
        }
        let latest = self.history(name).latest.as_ref();
        let launch = Launch {
            attempt: latest.map_or(container.first_restart_count, |run| run.launch.attempt.saturating_add(1)),
            reference: reference(container).to_owned(),
            image: images.root.reference.clone(),
            image_id: images.root.id.clone(),
            allocation: Some(Allocation::of(container)),
            back_off: latest.map_or(0, |_| next_back_off(self.back_off(container))),
        };
        let run = RunId { container: name.clone(), attempt: launch.attempt };
        self.record.containers.entry(name.clone()).or_default().starting = Some(launch);
        self.plan.effects.push(Effect::Start { run, images, once: self.runs_once(container) });
    }

    fn back_off_is_over(&mut self, container: &Container) -> bool {
        let name = &container.name;
        let back_off = self.back_off(container);
        let ended_at = self.history(name).latest.as_ref().and_then(|run| run.end.as_ref()).map(|end| end.finished_at);
        let Some(ended_at) = ended_at.filter(|_| back_off > 0) else { return true };
        if self.reached(ended_at + back_off) {
            return true;
        }
        if self.work(name).preparation.waiting.is_none() && self.reached(ended_at + FAILURE_SHOWN) {
            let pod = format!("{}_{}({})", self.spec.name, self.spec.namespace, self.spec.uid);
            let message = format!("back-off {} restarting failed container={name} pod={pod}", go_seconds(back_off));
            self.work(name).preparation.waiting = Some(Cause::new("CrashLoopBackOff", message));
            self.warn(name, "BackOff", format!("Back-off restarting failed container {name} in pod {pod}"));
        }
        false
    }

    pub(super) fn started(&mut self, name: &str, container_id: String, started_at: Nanos) {
        self.begin_run(name, Run { container_id, started_at, ..Run::default() });
        self.note(name, "Created", format!("Created container: {name}"));
        self.note(name, "Started", format!("Started container {name}"));
    }

    pub(super) fn not_started(&mut self, name: &str, failure: StartFailure) {
        match failure {
            StartFailure::Command(message) => {
                let Cause { reason, message, .. } = Cause::new("StartError", message);
                self.note(name, "Created", format!("Created container: {name}"));
                self.warn(name, "Failed", format!("Error: {message}"));
                let end = End { exit_code: 128, reason, message, finished_at: self.now, ..End::default() };
                return self.begin_run(name, Run { end: Some(end), ..Run::default() });
            }
            StartFailure::Lost => {
                return self.begin_run(name, Run { end: Some(End::lost(self.now)), ..Run::default() });
            }
            StartFailure::Wait(cause) => {
                self.warn(name, "Failed", format!("Error: {}", cause.message));
                let refused = Refused { at: self.now, generation: self.spec.generation };
                let preparation = &mut self.work(name).preparation;
                (preparation.refused, preparation.waiting) = (Some(refused), Some(cause));
            }
            StartFailure::Abandoned => {}
        }
        if let Some(history) = self.record.containers.get_mut(name) {
            history.starting = None;
        }
    }

    /// Turns the start marker into the latest run.
    fn begin_run(&mut self, name: &str, run: Run) {
        let Some(history) = self.record.containers.get_mut(name) else { return };
        let Some(launch) = history.starting.take() else { return };
        let previous = history.latest.replace(Run { launch, ..run });
        if let Some(forgotten) = std::mem::replace(&mut history.previous, previous) {
            self.plan.effects.push(Effect::Remove(run_id(name, &forgotten)));
        }
        *self.work(name) = Work::default();
    }

    pub(super) fn advance_post_start(&mut self, container: &Container) {
        let name = &container.name;
        let Some(run) = self.live(name).filter(|run| !run.hooked && run.kill.is_none()) else { return };
        let Some(action) = container.post_start.clone() else {
            run.hooked = true;
            return;
        };
        let run = run_id(name, run);
        if self.work(name).hook.replace(Hook::PostStart).is_none() {
            self.plan.effects.push(Effect::Hook { run, hook: Hook::PostStart, action });
        }
    }

    pub(super) fn hooked(&mut self, id: &RunId, hook: Hook, result: Result<(), String>) {
        let (spec, name) = (self.spec.clone(), &id.container);
        let (Some(run), Some(container)) = (self.live_run(id), container(&spec, name)) else { return };
        match hook {
            Hook::PostStart => run.hooked = result.is_ok(),
            Hook::PreStop => {
                if let Some(kill) = run.kill.as_mut().filter(|kill| kill.stage == KillStage::PreStop) {
                    kill.stage = KillStage::AwaitingTurn;
                }
            }
        }
        let Err(message) = result else { return };
        // As on a kubelet, the event leaves out the hook's output, which may hold secrets.
        self.warn(name, &format!("Failed{hook:?}Hook"), format!("{hook:?}Hook failed"));
        if hook == Hook::PostStart {
            self.work(name).hook_failure = Some(Cause::new("PostStartHookError", message));
            self.begin_kill(container, KillReason::FailedHook, None, "FailedPostStartHook".into());
        }
    }
}

/// Whole seconds as Go prints them: `40s`, `1m20s`, `5m0s`.
fn go_seconds(span: Nanos) -> String {
    match span / SECOND {
        seconds @ ..60 => format!("{seconds}s"),
        seconds => format!("{}m{}s", seconds / 60, seconds % 60),
    }
}
