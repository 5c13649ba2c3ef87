//! The model's data, and the helpers that all its decisions use.

use std::collections::BTreeMap;
use std::sync::Arc;

use vm_agent_proto::MAX_EVENTS;
use vm_agent_proto::v1::{Container, PodSpec};

use super::messages::Effect;
use super::progress::{Disruption, Sandbox, Work};
use crate::runtime::RunId;
use crate::state::record::{Cause, Event, History, Record, Run};
use crate::time::{Nanos, SECOND};

/// How long a failure is shown as it is before the status says "back-off", as between two syncs of a kubelet.
pub(super) const FAILURE_SHOWN: Nanos = SECOND;
/// How long a container that could not be created waits for its next try.
pub(super) const CREATE_RETRY: Nanos = 10 * SECOND;

pub(crate) struct PodModel {
    pub(super) record: Record,
    /// Empty, with generation 0, until one is applied.
    pub(super) spec: Arc<PodSpec>,
    pub(super) sandbox: Sandbox,
    pub(super) disruption: Disruption,
    /// By container. An image volume has an entry too, for its image.
    pub(super) work: BTreeMap<String, Work>,
    pub(super) now: Nanos,
    pub(super) plan: Plan,
}

#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub effects: Vec<Effect>,
    /// When to advance again if nothing comes in before.
    pub wake_at: Option<Nanos>,
}

impl PodModel {
    pub fn new(record: Record, spec: Option<PodSpec>) -> Self {
        let spec = Arc::new(spec.unwrap_or_default());
        Self {
            record,
            spec,
            sandbox: Sandbox::default(),
            disruption: Disruption::default(),
            work: BTreeMap::new(),
            now: 0,
            plan: Plan::default(),
        }
    }

    /// To be called once the model has been told what became of the runs in its record.
    pub fn resume(&mut self, rebooted: bool) {
        for run in self.record.containers.values_mut().filter_map(|history| history.latest.as_mut()) {
            run.before_reboot |= rebooted;
        }
        self.sandbox = Sandbox::resume(&self.record);
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn spec(&self) -> &Arc<PodSpec> {
        &self.spec
    }

    /// Gives out rising numbers. They follow the clock, so that they also rise across a reboot.
    pub fn next_sequence(&mut self) -> u64 {
        self.record.sequence = (self.record.sequence + 1).max(self.now.unsigned_abs() / 1000);
        self.record.sequence
    }

    /// Whether `time` has come. If not, the model asks to be woken then.
    pub(super) fn reached(&mut self, time: Nanos) -> bool {
        if time > self.now {
            self.wake_at(time);
        }
        time <= self.now
    }

    pub(super) fn wake_at(&mut self, time: Nanos) {
        self.plan.wake_at = Some(self.plan.wake_at.map_or(time, |other| other.min(time)));
    }

    pub(super) fn history(&self, container: &str) -> &History {
        static NONE: History = History { starting: None, latest: None, previous: None };
        self.record.containers.get(container).unwrap_or(&NONE)
    }

    pub(super) fn work(&mut self, container: &str) -> &mut Work {
        self.work.entry(container.to_owned()).or_default()
    }

    pub(super) fn live(&mut self, container: &str) -> Option<&mut Run> {
        self.record.containers.get_mut(container)?.latest.as_mut().filter(|run| run.end.is_none())
    }

    /// `None` for a run that is over, so that its late outcomes change nothing.
    pub(super) fn live_run(&mut self, id: &RunId) -> Option<&mut Run> {
        self.live(&id.container).filter(|run| run.launch.attempt == id.attempt)
    }

    pub(super) fn note(&mut self, container: &str, reason: &str, message: impl Into<String>) {
        self.event(false, container, Cause::new(reason, message));
    }

    pub(super) fn warn(&mut self, container: &str, reason: &str, message: impl Into<String>) {
        self.event(true, container, Cause::new(reason, message));
    }

    pub(super) fn event(&mut self, warning: bool, container: &str, cause: Cause) {
        let sequence = self.next_sequence();
        if self.record.events.len() >= MAX_EVENTS {
            self.record.events.pop_front();
        }
        self.record.events.push_back(Event { sequence, warning, cause, container: container.into(), time: self.now });
    }
}

pub(crate) fn run_id(container: &str, run: &Run) -> RunId {
    RunId { container: container.to_owned(), attempt: run.launch.attempt }
}

pub(crate) fn container<'a>(spec: &'a PodSpec, name: &str) -> Option<&'a Container> {
    spec.containers.iter().find(|container| container.name == name)
}

pub(super) fn reference(container: &Container) -> &str {
    container.image.as_ref().map_or("", |image| &image.reference)
}

/// The kubelet's back-off, for crashes and for pulls: 10 s, doubling up to 5 min.
pub(super) fn next_back_off(last: Nanos) -> Nanos {
    (last * 2).clamp(10 * SECOND, 300 * SECOND)
}
