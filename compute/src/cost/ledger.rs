//! The records that can still change, and what has yet to be written and logged. Pure.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use jiff::{SignedDuration, Timestamp};

use super::record::{Ending, Record, UNKNOWN};

/// An instance can be seen to end before its pod's worker has said why.
const AWAIT_ENDING: SignedDuration = SignedDuration::from_mins(1);
/// While the archive takes none, the oldest go. Each has been logged.
const MAX_UNWRITTEN: usize = 50_000;
const MAX_UNPRICED: usize = 2000;

#[derive(Default)]
pub(crate) struct Ledger {
    records: BTreeMap<String, Record>,
    changed: BTreeSet<String>,
    /// Those that are complete, and have not been written.
    complete: VecDeque<Record>,
    /// Complete, but their cost may yet be corrected: they lack a price, or EC2's word on their end.
    provisional: BTreeMap<String, Record>,
    /// When each record that lacks only its ending was seen to end.
    awaiting: BTreeMap<String, Timestamp>,
    /// Instances to ask EC2 about: ended by our clock, or read from the archive and not yet seen by this process.
    unconfirmed: BTreeSet<String>,
    /// For records that may still come from the archive. `None` once it has been read.
    early_endings: Option<BTreeMap<String, Ending>>,
    unlogged: Vec<Record>,
    is_archived: bool,
}

impl Ledger {
    /// Keeps what must be written, and expects [`load`](Self::load).
    pub fn await_archive(&mut self) {
        (self.is_archived, self.early_endings) = (true, Some(BTreeMap::new()));
    }

    pub fn get(&self, id: &str) -> Option<&Record> {
        self.records.get(id).or_else(|| self.provisional.get(id))
    }

    /// All that the archive may not have in their latest version.
    pub fn ids(&self) -> BTreeSet<&str> {
        let all = self.records.values().chain(self.provisional.values()).chain(&self.complete);
        all.map(|record| record.id.as_str()).collect()
    }

    pub fn open_records(&self) -> impl Iterator<Item = &Record> {
        self.records.values().filter(|record| record.ended_at.is_none())
    }

    pub fn unconfirmed(&self) -> impl Iterator<Item = &str> {
        self.unconfirmed.iter().map(String::as_str)
    }

    pub fn unpriced(&self) -> impl Iterator<Item = &Record> {
        self.records.values().chain(self.provisional.values()).filter(|record| record.lacks_price())
    }

    /// Adds it, unless there is one with its id.
    pub fn open(&mut self, id: &str, new: impl FnOnce() -> Record) {
        match self.get(id) {
            Some(record) if record.ended_at.is_none() => drop(self.unconfirmed.remove(id)),
            Some(_) => {}
            None => {
                self.records.insert(id.to_owned(), new());
                self.mark_changed(id);
            }
        }
    }

    pub fn edit(&mut self, id: &str, change: impl FnOnce(&mut Record)) {
        let Some(record) = self.records.get_mut(id).or_else(|| self.provisional.get_mut(id)) else { return };
        let before = record.clone();
        change(record);
        if *record == before {
            return;
        }
        match self.provisional.remove(id) {
            Some(record) => self.close(record),
            None => self.mark_changed(id),
        }
    }

    /// An instance's end stays [unconfirmed](Self::unconfirmed).
    pub fn end(&mut self, id: &str, time: Timestamp, now: Timestamp) {
        if self.is_archived && self.get(id).is_some_and(|it| it.usage.is_some() && it.ended_at.is_none()) {
            self.unconfirmed.insert(id.to_owned());
        }
        self.edit(id, |record| record.end(time));
        self.complete_if_due(id, now);
    }

    /// EC2 has no more to say of it.
    pub fn confirm(&mut self, id: &str) {
        self.unconfirmed.remove(id);
        if let Some(record) = self.provisional.remove(id) {
            self.keep_if_provisional(&record);
        }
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
            self.set_ending(&id, Ending { reason: UNKNOWN.into(), message, ..Ending::default() }, now);
        }
    }

    /// Takes in what earlier processes wrote. They know the past better, and this one the present.
    pub fn load(&mut self, stored: BTreeMap<String, Record>, now: Timestamp) {
        let mut early = self.early_endings.take().unwrap_or_default();
        let (known, new): (VecDeque<_>, _) = self.complete.drain(..).partition(|it| stored.contains_key(&it.id));
        self.complete = new;
        let logged = BTreeSet::from_iter(known.iter().map(|record| record.id.clone()));
        self.records.extend(known.into_iter().map(|record| (record.id.clone(), record)));
        for (id, mut record) in stored {
            let own = self.records.remove(&id);
            self.provisional.remove(&id);
            self.awaiting.remove(&id);
            let is_followed = own.as_ref().is_some_and(|own| own.ended_at.is_none());
            if record.ended_at.map_or(!is_followed, |_| record.usage.is_some()) {
                self.unconfirmed.insert(id.clone());
            }
            if record.is_complete() {
                self.keep_if_provisional(&record);
                continue;
            }
            record.ending = record.ending.or(early.remove(&id));
            if own.is_some() || record.ended_at.is_some() {
                self.mark_changed(&id);
            }
            own.into_iter().for_each(|own| record.merge(own, now));
            self.records.insert(id.clone(), record);
            self.complete_if_due(&id, now);
            self.unlogged.pop_if(|last| last.id == id && logged.contains(&id));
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
            self.unlogged.extend(record.pod.is_some().then(|| record.clone()));
            self.close(record);
        }
    }

    fn close(&mut self, record: Record) {
        self.keep_if_provisional(&record);
        if self.complete.len() >= MAX_UNWRITTEN {
            self.complete.pop_front();
        }
        self.complete.extend(self.is_archived.then_some(record));
    }

    /// Of a record that has ended, and has been written or is about to be.
    pub fn keep_if_provisional(&mut self, record: &Record) {
        let room = match self.unconfirmed.contains(&record.id) {
            true => MAX_UNWRITTEN,
            false if self.is_archived && record.lacks_price() => MAX_UNPRICED,
            false => return,
        };
        if self.provisional.len() < room {
            self.provisional.insert(record.id.clone(), record.clone());
        } else {
            self.unconfirmed.remove(&record.id);
        }
    }
}
