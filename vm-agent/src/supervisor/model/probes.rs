//! When probes run, and what follows from their results.

use std::time::Duration;

use vm_agent_proto::v1::{Container, Probe};

use super::messages::{Effect, ProbeKind, ProbeResult};
use super::pod::{PodModel, container, run_id};
use super::progress::Probing;
use crate::runtime::RunId;
use crate::state::record::KillReason;
use crate::time::{MILLISECOND, Nanos, seconds};

const SHORTEST_EARLY_PAUSE: Nanos = 25 * MILLISECOND;

fn probe(container: &Container, kind: ProbeKind) -> Option<&Probe> {
    match kind {
        ProbeKind::Startup => container.startup_probe.as_ref(),
        ProbeKind::Readiness => container.readiness_probe.as_ref(),
        ProbeKind::Liveness => container.liveness_probe.as_ref(),
    }
}

fn period(probe: &Probe) -> Nanos {
    seconds(probe.period_seconds.max(1))
}

impl PodModel {
    pub(super) fn advance_probes(&mut self, container: &Container) {
        let Some(run) = self.live(&container.name).filter(|run| run.hooked) else { return };
        run.started |= container.startup_probe.is_none();
        run.ready |= run.started && container.readiness_probe.is_none();
        let kinds: &[ProbeKind] = match (run.started, run.kill.is_some()) {
            (false, false) => &[ProbeKind::Startup],
            (false, true) => &[],
            (true, false) => &[ProbeKind::Readiness, ProbeKind::Liveness],
            (true, true) => &[ProbeKind::Readiness],
        };
        let (id, started_at) = (run_id(&container.name, run), run.started_at);
        for &kind in kinds {
            if let Some(probe) = probe(container, kind) {
                self.advance_probe(&id, started_at, kind, probe);
            }
        }
    }

    fn advance_probe(&mut self, run: &RunId, started_at: Nanos, kind: ProbeKind, probe: &Probe) {
        let now = self.now;
        let probing = self.work(&run.container).probing.entry(kind).or_insert_with(|| {
            let delay = seconds(probe.initial_delay_seconds);
            let failures_count_from = started_at + delay.max(period(probe));
            let first_try = now.max(if kind == ProbeKind::Liveness { failures_count_from } else { started_at + delay });
            Probing { due: Some(first_try), last_try: 0, first_try, failures_count_from, passes: 0, failures: 0 }
        });
        match probing.due {
            Some(due) if due <= now => {
                (probing.due, probing.last_try) = (None, now);
                let action = probe.action.clone().unwrap_or_default();
                let limit = Duration::from_secs(probe.timeout_seconds.max(1).into());
                self.plan.effects.push(Effect::Probe { run: run.clone(), kind, action, limit });
            }
            Some(due) => self.wake_at(due),
            None => {}
        }
    }

    pub(super) fn probed(&mut self, id: &RunId, kind: ProbeKind, result: ProbeResult) {
        let (spec, name, now) = (self.spec.clone(), &id.container, self.now);
        let Some(container) = container(&spec, name) else { return };
        let (Some(_), Some(probe)) = (self.live_run(id), probe(container, kind)) else { return };
        let Some(probing) = self.work(name).probing.get_mut(&kind) else { return };
        probing.due = Some(probing.last_try + period(probe));
        match result {
            ProbeResult::Passed => {
                (probing.passes, probing.failures) = (probing.passes.saturating_add(1), 0);
                let passed = probing.passes >= probe.success_threshold;
                match (kind, self.live(name).filter(|_| passed)) {
                    (ProbeKind::Startup, Some(run)) => run.started = true,
                    (ProbeKind::Readiness, Some(run)) => run.ready = true,
                    _ => {}
                }
            }
            _ if probing.last_try < probing.failures_count_from => {
                let pause = ((now - probing.first_try) / 2).max(SHORTEST_EARLY_PAUSE);
                probing.due = Some(probing.failures_count_from.min(now + pause));
            }
            ProbeResult::Errored(why) => {
                self.warn(name, "Unhealthy", format!("{kind:?} probe errored and resulted in unknown state: {why}"));
            }
            ProbeResult::Failed(why) => {
                (probing.passes, probing.failures) = (0, probing.failures.saturating_add(1));
                let failed = probing.failures >= probe.failure_threshold;
                self.warn(name, "Unhealthy", format!("{kind:?} probe failed: {why}"));
                if failed {
                    self.probe_failed(container, kind, probe);
                }
            }
        }
    }

    fn probe_failed(&mut self, container: &Container, kind: ProbeKind, probe: &Probe) {
        let name = &container.name;
        let which = match kind {
            ProbeKind::Startup => "startup",
            ProbeKind::Liveness => "liveness",
            ProbeKind::Readiness => {
                if let Some(run) = self.live(name) {
                    run.ready = false;
                }
                return;
            }
        };
        let sequel = if self.runs_once(container) { "" } else { ", will be restarted" };
        let message = format!("Container {name} failed {which} probe{sequel}");
        self.begin_kill(container, KillReason::FailedProbe, probe.termination_grace_seconds, message);
    }
}
