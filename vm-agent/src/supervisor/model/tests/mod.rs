//! The model in a world where every effect takes no time.

mod disruption;
mod env;
mod eviction;
mod lifecycle;
mod probes;
mod recovery;
mod resize;
mod stopping;
mod waiting;

use std::collections::BTreeSet;
use std::sync::Arc;

use vm_agent_proto::v1::container_state::State;
use vm_agent_proto::v1::{self, ContainerKind, PodSpec, RestartPolicy};

use super::messages::ProbeKind;
use super::*;
use crate::runtime::RunId;
use crate::runtime::Signal;
use crate::state::record::{Allocation, Cause, End, Record};
use crate::time::{MILLISECOND, SECOND};

const BEGINNING: Nanos = 1_800_000_000 * SECOND;

struct World {
    model: PodModel,
    now: Nanos,
    wake_at: Option<Nanos>,
    /// What was done to containers: seconds since the beginning, and words such as `start app`.
    actions: Vec<(f64, String)>,
    /// Actions that fail.
    failing: BTreeSet<String>,
    /// Actions that do not end until [`World::release`].
    held: BTreeSet<String>,
    pending: Vec<Outcome>,
    /// What a failing start fails with.
    start_failure: fn() -> StartFailure,
}

fn of_kind(name: &str, kind: ContainerKind) -> Container {
    let image = Some(v1::Image { reference: "busybox:1".into(), ..Default::default() });
    Container { name: name.into(), kind: kind.into(), image, ..Default::default() }
}

fn app(name: &str) -> Container {
    of_kind(name, ContainerKind::App)
}

fn init(name: &str) -> Container {
    of_kind(name, ContainerKind::Init)
}

fn sidecar(name: &str) -> Container {
    of_kind(name, ContainerKind::Sidecar)
}

fn action() -> Option<v1::Action> {
    Some(v1::Action::default())
}

/// With the API server's defaults.
fn probe() -> v1::Probe {
    let (period_seconds, timeout_seconds, success_threshold, failure_threshold) = (10, 1, 1, 3);
    v1::Probe { period_seconds, timeout_seconds, success_threshold, failure_threshold, ..Default::default() }
}

fn pod(policy: RestartPolicy, containers: impl Into<Vec<Container>>) -> PodSpec {
    PodSpec {
        generation: 1,
        uid: "uid".into(),
        namespace: "ns".into(),
        name: "p".into(),
        restart_policy: policy.into(),
        termination_grace_seconds: 30,
        containers: containers.into(),
        ..Default::default()
    }
}

impl World {
    fn claimed() -> Self {
        let mut model = PodModel::new(Record::default(), None);
        model.claim("uid").unwrap();
        model.observe(Outcome::NetworkSynced(NetworkState::Loaded), BEGINNING);
        Self {
            model,
            now: BEGINNING,
            wake_at: None,
            actions: Vec::new(),
            failing: BTreeSet::new(),
            held: BTreeSet::new(),
            pending: Vec::new(),
            start_failure: || StartFailure::Command("no such file".into()),
        }
    }

    fn running(spec: PodSpec) -> Self {
        Self::claimed().applying(spec)
    }

    fn failing(mut self, entry: &str) -> Self {
        self.failing.insert(entry.into());
        self
    }

    fn holding(mut self, entry: &str) -> Self {
        self.held.insert(entry.into());
        self
    }

    fn applying(mut self, spec: PodSpec) -> Self {
        self.apply(spec);
        self
    }

    fn apply(&mut self, spec: PodSpec) {
        assert_eq!(self.model.check(&spec), Ok(true));
        self.model.apply(spec);
        self.settle();
    }

    fn edit(&mut self, change: impl FnOnce(&mut PodSpec)) {
        let mut spec = PodSpec::clone(self.model.spec());
        change(&mut spec);
        spec.generation += 1;
        self.apply(spec);
    }

    fn stop(&mut self, grace_seconds: i64) {
        self.model.stop("uid", self.now + grace_seconds * SECOND).unwrap();
        self.settle();
    }

    fn exit(&mut self, name: &str, exit_code: i32) {
        let run = run_id(name, self.model.history(name).live().unwrap_or_else(|| panic!("{name} does not run")));
        self.tell(Outcome::Ended { run, end: End { exit_code, finished_at: self.now, ..End::default() } });
    }

    fn tell(&mut self, outcome: Outcome) {
        self.model.observe(outcome, self.now);
        self.settle();
    }

    fn release(&mut self) {
        self.held.clear();
        std::mem::take(&mut self.pending).into_iter().for_each(|outcome| self.tell(outcome));
    }

    /// Wakes the model only when it asked to be woken.
    fn pass(&mut self, seconds: impl Into<f64>) {
        let end = self.now + (seconds.into() * 1000.0) as Nanos * MILLISECOND;
        while let Some(time) = self.wake_at.filter(|&time| time <= end) {
            assert!(time > self.now, "the model would spin");
            self.now = time;
            self.settle();
        }
        self.now = end;
    }

    fn settle(&mut self) {
        loop {
            let plan = self.model.advance(self.now);
            self.wake_at = plan.wake_at;
            let outcomes: Vec<_> = plan.effects.into_iter().filter_map(|effect| self.carry_out(effect)).collect();
            if outcomes.is_empty() {
                return assert_eq!(self.model.advance(self.now).effects, [], "one pass must do all that is due");
            }
            outcomes.into_iter().for_each(|outcome| self.model.observe(outcome, self.now));
        }
    }

    fn carry_out(&mut self, effect: Effect) -> Option<Outcome> {
        let entry = match &effect {
            Effect::InspectResources => {
                return Some(Outcome::Inspected { disk_full: false, over_limit: None, exhausted: None });
            }
            Effect::SyncSandbox => "sync".into(),
            Effect::FindImage { user, .. } => format!("find {user}"),
            Effect::ReadEnvFiles { container } => format!("read {container}"),
            Effect::Resize(run) => format!("resize {}", run.container),
            Effect::Start { run, .. } => format!("start {}", run.container),
            Effect::Hook { run, hook, .. } => format!("{hook:?} {}", run.container),
            Effect::Probe { run, kind, .. } => format!("{kind:?} {}", run.container),
            Effect::Signal(run, Signal::Stop) => format!("term {}", run.container),
            Effect::Signal(run, Signal::Kill) => format!("kill {}", run.container),
            Effect::Remove(run) => format!("remove {run}"),
            Effect::Release => "release".into(),
        };
        self.actions.push(((self.now - BEGINNING) as f64 / 1e9, entry.clone()));
        let fails = self.failing.contains(&entry);
        let result = |reason| if fails { Err(Cause::new(reason, "no")) } else { Ok(()) };
        let outcome = match effect {
            Effect::SyncSandbox => {
                Outcome::SandboxSynced { generation: self.model.spec().generation, result: result("FailedMount") }
            }
            Effect::ReadEnvFiles { container } => Outcome::EnvFilesRead { container, values: vec![Default::default()] },
            Effect::Resize(run) => Outcome::Resized {
                allocation: Allocation::of(container(self.model.spec(), &run.container).unwrap()),
                run,
                result: result("").map_err(|no| no.message),
            },
            Effect::FindImage { user, request } => {
                let result = result("ErrImagePull").map(|()| Image::Present(Arc::default()));
                Outcome::ImageFound { user, request, result }
            }
            Effect::Start { run, .. } if fails => {
                Outcome::NotStarted { container: run.container, failure: (self.start_failure)() }
            }
            Effect::Start { run, .. } => {
                Outcome::Started { container_id: format!("test://{run}"), container: run.container, at: self.now }
            }
            Effect::Hook { run, hook, .. } => {
                Outcome::Hooked { run, hook, result: result("").map_err(|no| no.message) }
            }
            Effect::Probe { run, kind, .. } => Outcome::Probed {
                run,
                kind,
                result: if fails { ProbeResult::Failed("no".into()) } else { ProbeResult::Passed },
            },
            _ => return None,
        };
        if self.held.contains(&entry) {
            self.pending.push(outcome);
            return None;
        }
        Some(outcome)
    }

    /// When an entry was done.
    fn times(&self, entry: &str) -> Vec<f64> {
        self.actions.iter().filter(|(_, done)| done == entry).map(|&(time, _)| time).collect()
    }

    /// To whom something was done, in order.
    fn objects(&self, verb: &str) -> Vec<&str> {
        self.actions.iter().filter_map(|(_, entry)| entry.strip_prefix(verb)?.strip_prefix(' ')).collect()
    }

    fn status(&self, name: &str) -> v1::ContainerStatus {
        self.model.status().containers.into_iter().find(|status| status.name == name).unwrap()
    }

    /// A waiting reason, `running`, or `exit N`.
    fn state(&self, name: &str) -> String {
        match self.status(name).state.unwrap().state.unwrap() {
            State::Waiting(cause) => cause.reason,
            State::Running(_) => "running".into(),
            State::Terminated(end) => format!("exit {}", end.exit_code),
        }
    }

    fn finished(&self) -> bool {
        self.model.status().finished
    }

    fn events(&self) -> Vec<String> {
        self.model.status().events.iter().map(|event| format!("{}: {}", event.reason, event.message)).collect()
    }

    #[track_caller]
    fn assert_event(&self, event: &str) {
        assert!(self.events().iter().any(|said| said == event), "{event:?} is not in {:#?}", self.events());
    }
}
