//! What happened in a run, and what should not have.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Invariant {
    OneInstancePerPod,
    OnePodPerInstance,
    RunOnce,
    TerminalPhaseStays,
    NothingOwnerless,
    NoSharedVlan,
    NothingForeignTouched,
    HealthyPodKeepsInstance,
    HealthyPodKeepsBranch,
    PodKeepsNode,
    ZoneIsKept,
    OneWriterPerVolume,
    UnmountBeforeDetach,
    DataIsNotFormatted,
    ClaimKeepsVolume,
    OnlyWholeCachesAreSaved,
    GroupsStartWhole,
    TrueOutcome,
    TrueCost,
    Liveness,
    NoPanicOrSpin,
}

pub type Violation = (Invariant, String);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Report {
    pub violations: Vec<Violation>,
    pub trace: String,
    /// How often each kind of thing happened.
    pub tally: BTreeMap<String, u64>,
}

impl Report {
    pub fn verdict(&self) -> String {
        let lines: Vec<_> = self.violations.iter().map(|(invariant, how)| format!("{invariant:?}: {how}")).collect();
        lines.join("; ")
    }
}

#[derive(Clone)]
pub struct Journal {
    began: Instant,
    report: Arc<Mutex<Report>>,
}

impl Journal {
    /// It also takes the controllers' logs and any panic, so a process can have only one.
    pub fn open() -> Self {
        let journal = Self { began: Instant::now(), report: Arc::default() };
        let ours = Targets::new().with_targets(["compute", "eni", "provider_core"].map(|name| (name, Level::INFO)));
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(journal.clone()).with(ours))
            .unwrap();
        let (witness, usual) = (journal.clone(), std::panic::take_hook());
        std::panic::set_hook(Box::new(move |panic| {
            usual(panic);
            witness.violate(Invariant::NoPanicOrSpin, panic);
        }));
        journal
    }

    pub fn note(&self, who: impl Display, what: impl Display) {
        let line = format!("{:9.3} {:8} {what}", self.began.elapsed().as_secs_f64(), who.to_string());
        writeln!(self.report.lock().trace, "{line}").unwrap();
    }

    pub fn count(&self, what: impl Display) {
        *self.report.lock().tally.entry(what.to_string()).or_default() += 1;
    }

    pub fn violate(&self, invariant: Invariant, how: impl Display) {
        self.note("WRONG", format_args!("{invariant:?}: {how}"));
        self.report.lock().violations.push((invariant, how.to_string()));
    }

    pub fn has_violations(&self) -> bool {
        !self.report.lock().violations.is_empty()
    }

    pub fn report(&self) -> Report {
        self.report.lock().clone()
    }
}

impl<S: Subscriber> Layer<S> for Journal {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => write!(line, "{value:?}").unwrap(),
            name => write!(line, " {name}={value:?}").unwrap(),
        });
        self.note("log", line);
    }
}
