//! When an instance ran, and at which rates. Its cost follows from these, so a time that EC2 tells late corrects it.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::dollars::Dollars;

/// EC2 bills at least this after each start.
const LEAST_BILLED: Duration = Duration::from_mins(1);
/// EC2 does not promise that its calls agree on a launch time to the second.
const SAME_LAUNCH_WITHIN: Duration = Duration::from_secs(2);

/// For an hour.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rates {
    /// Paid while it runs.
    pub instance: Dollars,
    /// Paid while it exists.
    pub volumes: Dollars,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Run {
    started_at: Timestamp,
    stopped_at: Option<Timestamp>,
    /// Its start is by our clock, as EC2 has not shown it yet.
    is_estimate: bool,
}

impl Run {
    fn began_at(&self, launched_at: Timestamp) -> bool {
        let is_near = self.started_at.duration_since(launched_at).unsigned_abs() <= SAME_LAUNCH_WITHIN;
        let is_within = self.stopped_at.is_none_or(|stop| launched_at < stop);
        !self.is_estimate && (self.started_at == launched_at || is_near && is_within)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Usage {
    /// Oldest first.
    runs: Vec<Run>,
    /// On a dedicated host there is no least time.
    is_hosted: bool,
    rates: Option<Rates>,
    /// At each change of rates, what the time until then comes to at the old ones and at the new, summed.
    at_old_rates: Dollars,
    at_new_rates: Dollars,
}

pub(super) fn between(start: Timestamp, end: Timestamp) -> Duration {
    end.duration_since(start).try_into().unwrap_or_default()
}

impl Usage {
    pub fn new(is_hosted: bool) -> Self {
        Self { is_hosted, ..Self::default() }
    }

    /// We have started it.
    pub fn start(&mut self, now: Timestamp) {
        self.add(Run { started_at: now, stopped_at: None, is_estimate: true });
    }

    /// Takes in what EC2 says, which may be out of date. A run is known by its launch time.
    pub fn observe(&mut self, launched_at: Timestamp, stopped_at: Option<Timestamp>) {
        self.add(Run { started_at: launched_at, stopped_at, is_estimate: false });
    }

    /// Takes in what another process has seen.
    pub fn merge(&mut self, later: &Self) {
        later.runs.iter().for_each(|run| self.add(*run));
    }

    fn add(&mut self, run: Run) {
        let is_later = self.runs.iter().all(|known| known.is_estimate || known.started_at < run.started_at);
        if run.is_estimate {
            self.runs.extend(self.running_since().is_none().then_some(run));
        } else if let Some(known) = self.runs.iter_mut().find(|known| known.began_at(run.started_at)) {
            known.stopped_at = known.stopped_at.into_iter().chain(run.stopped_at).min();
        } else if is_later {
            self.runs.pop_if(|last| last.is_estimate);
            // If nobody saw it stop, it counts as having run until it started again.
            self.runs.last_mut().into_iter().for_each(|last| _ = last.stopped_at.get_or_insert(run.started_at));
            self.runs.push(run);
        }
    }

    pub fn running_since(&self) -> Option<Timestamp> {
        self.runs.last().filter(|run| run.stopped_at.is_none()).map(|run| run.started_at)
    }

    pub fn stopped_since(&self) -> Option<Timestamp> {
        self.runs.last()?.stopped_at
    }

    pub fn last_change(&self) -> Option<Timestamp> {
        self.runs.last().map(|run| run.stopped_at.unwrap_or(run.started_at))
    }

    pub fn hourly(&self) -> Option<Dollars> {
        self.rates.map(|it| it.volumes + self.running_since().map(|_| it.instance).unwrap_or_default())
    }

    pub fn rates(&self) -> Option<Rates> {
        self.rates
    }

    /// The first rates hold for the time before them too.
    pub fn set_rates(&mut self, rates: Rates, created_at: Timestamp, now: Timestamp) {
        if let Some(old) = self.rates.replace(rates) {
            self.at_old_rates = self.at_old_rates + self.at(old, created_at, now, false);
            self.at_new_rates = self.at_new_rates + self.at(rates, created_at, now, false);
        }
    }

    /// They were wrong from the beginning.
    pub fn forget_rates(&mut self) {
        (self.rates, self.at_old_rates, self.at_new_rates) = Default::default();
    }

    /// What it has cost by `time`, at which it `has_ended` or goes on.
    pub fn cost(&self, created_at: Timestamp, time: Timestamp, has_ended: bool) -> Dollars {
        let at_present_rates = self.rates.map(|rates| self.at(rates, created_at, time, has_ended));
        at_present_rates.unwrap_or_default() + self.at_old_rates - self.at_new_rates
    }

    fn at(&self, rates: Rates, created_at: Timestamp, time: Timestamp, has_ended: bool) -> Dollars {
        let billed = |start, stop: Option<Timestamp>| {
            let stop = stop.filter(|stop| *stop <= time);
            let least = Some(LEAST_BILLED).filter(|_| !self.is_hosted && (has_ended || stop.is_some()));
            between(start, stop.unwrap_or(time)).max(least.unwrap_or_default())
        };
        let runs = self.runs.iter().filter(|run| has_ended || run.started_at <= time);
        rates.instance.over(runs.map(|run| billed(run.started_at, run.stopped_at)).sum())
            + rates.volumes.over(billed(created_at, None))
    }
}
