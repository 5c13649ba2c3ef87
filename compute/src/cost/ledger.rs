//! The records that can still change, and what has yet to be written and logged. Pure.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use jiff::{SignedDuration, Timestamp};

use super::dollars::Dollars;
use super::record::{Ending, Record};

/// An instance can be seen to end before its pod's worker has said why.
const AWAIT_ENDING: SignedDuration = SignedDuration::from_mins(1);
/// While the archive takes none, the oldest go. Each has been logged.
const MAX_UNWRITTEN: usize = 50_000;
const MAX_UNPRICED: usize = 2000;

#[derive(Default)]
pub(crate) struct Ledger {
    records: BTreeMap<String, Record>,
    changed: BTreeSet<String>,
    /// Those that will not change again, and have not been written.
    complete: VecDeque<Record>,
    /// When each record that lacks only its ending was seen to end.
    awaiting: BTreeMap<String, Timestamp>,
    /// Open in the archive, and not yet seen by this process.
    inherited: BTreeSet<String>,
    /// For records that may still come from the archive. `None` once it has been read.
    early_endings: Option<BTreeMap<String, Ending>>,
    /// Complete, but for a price that was not known yet.
    unpriced: Vec<Record>,
    unlogged: Vec<Record>,
    is_archived: bool,
}

impl Ledger {
    /// Keeps what must be written, and expects [`load`](Self::load).
    pub fn await_archive(&mut self) {
        (self.is_archived, self.early_endings) = (true, Some(BTreeMap::new()));
    }

    pub fn get(&self, id: &str) -> Option<&Record> {
        self.records.get(id)
    }

    pub fn open_records(&self) -> impl Iterator<Item = &Record> {
        self.records.values().filter(|record| record.ended_at.is_none())
    }

    pub fn inherited(&self) -> impl Iterator<Item = &str> {
        self.inherited.iter().map(String::as_str)
    }

    /// Adds it, unless there is one with its id.
    pub fn open(&mut self, id: &str, new: impl FnOnce() -> Record) {
        self.inherited.remove(id);
        if !self.records.contains_key(id) {
            self.records.insert(id.to_owned(), new());
            self.mark_changed(id);
        }
    }

    pub fn edit(&mut self, id: &str, change: impl FnOnce(&mut Record)) {
        let Some(record) = self.records.get_mut(id) else { return };
        let before = record.clone();
        change(record);
        if *record != before {
            self.mark_changed(id);
        }
    }

    pub fn end(&mut self, id: &str, time: Timestamp, now: Timestamp) {
        self.inherited.remove(id);
        self.edit(id, |record| record.end(time));
        self.complete_if_due(id, now);
    }

    /// The first ending counts.
    pub fn set_ending(&mut self, id: &str, ending: Ending, now: Timestamp) {
        if self.records.contains_key(id) {
            self.edit(id, |record| _ = record.ending.get_or_insert(ending));
            self.complete_if_due(id, now);
        } else if let Some(early) = self.early_endings.as_mut().filter(|early| early.len() < MAX_UNWRITTEN) {
            early.entry(id.to_owned()).or_insert(ending);
        }
    }

    /// Completes the records whose pods nobody has spoken for.
    pub fn expire(&mut self, now: Timestamp) {
        let overdue = self.awaiting.iter().filter(|(_, since)| now.duration_since(**since) >= AWAIT_ENDING);
        for id in overdue.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            let message = "The pod or its instance went while no controller followed it".into();
            self.set_ending(&id, Ending { reason: "Unknown".into(), message, ..Ending::default() }, now);
        }
    }

    /// Takes in what earlier processes wrote. They know the past better, and this one the present.
    pub fn load(&mut self, stored: BTreeMap<String, Record>, now: Timestamp) {
        let mut early = self.early_endings.take().unwrap_or_default();
        let (known, new): (VecDeque<_>, _) = self.complete.drain(..).partition(|it| stored.contains_key(&it.id));
        self.complete = new;
        self.records.extend(known.into_iter().map(|record| (record.id.clone(), record)));
        for (id, mut record) in stored {
            let (own, is_final) = (self.records.remove(&id), record.is_complete());
            self.awaiting.remove(&id);
            if is_final && own.as_ref().is_none_or(|own| own.ended_at.is_some()) {
                self.keep_if_unpriced(&record);
                continue;
            }
            record.ending = record.ending.or(early.remove(&id));
            match own {
                Some(own) => {
                    let changed_at =
                        if own.accrued_at == own.started_at || own.ended_at.is_some() { now } else { own.accrued_at };
                    let was_stopped = record.running_since.is_none() && record.ended_at.is_none();
                    if was_stopped && own.started_at > record.accrued_at && own.hourly.is_some() {
                        // Its latest start was never written.
                        record.accrued = record.cost(own.started_at) + own.accrued;
                        (record.accrued_at, record.running_since) = (own.accrued_at, own.running_since);
                        record.hourly = own.hourly;
                    }
                    record.set_price(own.hourly, changed_at.min(own.ended_at.unwrap_or(now)));
                    if record.pod.is_none() && own.claimed_at.is_some() {
                        (record.pool_cost, record.claimed_at) =
                            (record.cost(own.claimed_at.unwrap_or(now)), own.claimed_at);
                    }
                    (record.pod, record.ending) = (own.pod.or(record.pod), record.ending.or(own.ending));
                    record.cache_gib = record.cache_gib.max(own.cache_gib);
                    own.ended_at.into_iter().for_each(|time| record.end(time));
                    self.mark_changed(&id);
                }
                None if record.ended_at.is_none() => drop(self.inherited.insert(id.clone())),
                None => self.mark_changed(&id),
            }
            self.records.insert(id.clone(), record);
            self.complete_if_due(&id, now);
        }
    }

    /// Prices the instances that ended before their price was known.
    pub fn price_ended(&mut self, price: impl Fn(&Record) -> Option<Dollars>) {
        let mend = |record: &mut Record| price(record).map(|hourly| record.price_ended(hourly)).is_some();
        self.complete.extend(self.unpriced.extract_if(.., mend));
        for id in self.awaiting.keys().cloned().collect::<Vec<_>>() {
            self.edit(&id, |record| _ = record.lacks_price() && mend(record));
        }
    }

    fn keep_if_unpriced(&mut self, record: &Record) {
        if self.is_archived && record.lacks_price() && self.unpriced.len() < MAX_UNPRICED {
            self.unpriced.push(record.clone());
        }
    }

    pub fn has_unwritten(&self) -> bool {
        !self.changed.is_empty() || !self.complete.is_empty()
    }

    pub fn take_unwritten(&mut self) -> Vec<Record> {
        let changed = std::mem::take(&mut self.changed).into_iter().filter_map(|id| self.records.get(&id).cloned());
        std::mem::take(&mut self.complete).into_iter().chain(changed).collect()
    }

    pub fn take_unlogged(&mut self) -> Vec<Record> {
        std::mem::take(&mut self.unlogged)
    }

    fn mark_changed(&mut self, id: &str) {
        self.changed.extend(self.is_archived.then(|| id.to_owned()));
    }

    fn complete_if_due(&mut self, id: &str, now: Timestamp) {
        let Some(record) = self.records.get(id).filter(|record| record.ended_at.is_some()) else { return };
        if !record.is_complete() {
            self.awaiting.entry(id.to_owned()).or_insert(now);
        } else if let Some(record) = self.records.remove(id) {
            self.awaiting.remove(id);
            self.changed.remove(id);
            self.keep_if_unpriced(&record);
            self.unlogged.extend(record.pod.is_some().then(|| record.clone()));
            if self.complete.len() >= MAX_UNWRITTEN {
                self.complete.pop_front();
            }
            self.complete.extend(self.is_archived.then_some(record));
        }
    }
}

impl Record {
    /// Whether it will not change again.
    pub(crate) fn is_complete(&self) -> bool {
        self.ended_at.is_some() && (self.pod.is_none() || self.ending.is_some())
    }
}
