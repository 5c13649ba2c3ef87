//! Joins the ledger to the archive, and corrects both by what EC2 says of instances that have ended.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use provider_core::InstanceId;

use super::state::Model;
use crate::cost::Record;
use crate::ec2::{Instance, VISIBLE_WITHIN};
use crate::ownership::Ownership;

impl Model {
    pub fn await_records(&mut self) {
        self.ledger.await_archive();
    }

    pub fn records_read(&mut self, stored: BTreeMap<String, Record>) {
        self.ledger.load(stored, self.wall_time);
        self.price_unpriced();
        self.instances.mark_all_changed();
    }

    pub fn take_unwritten_records(&mut self) -> Vec<Record> {
        self.ledger.take_unwritten()
    }

    /// Leaves out those that this process knows more of.
    pub fn retain_others(&self, records: &mut Vec<Record>) {
        let own = self.ledger.ids();
        records.retain(|record| !own.contains(&*record.id));
    }

    pub fn has_record(&self, id: &str) -> bool {
        self.ledger.get(id).is_some()
    }

    pub fn end_abandoned(&mut self, record: Record, seen: &Instance) {
        self.ledger.open(seen.id.as_str(), || record);
        self.meter_seen(seen);
    }

    pub fn price_abandoned(&mut self, ended: Vec<Record>) {
        ended.iter().for_each(|record| self.ledger.keep_if_provisional(record));
        self.price_unpriced();
    }

    /// An instance can end before any leader has written of it.
    pub fn record_missed(&mut self, ended: Vec<Instance>, archived: &BTreeSet<String>) {
        let own = self.ledger.ids();
        let is_missed = |seen: &Instance| {
            let id = seen.id.as_str();
            // A host has paid for its instances, and a launch that is being repeated will report its own.
            seen.state.is_final()
                && seen.host.is_none()
                && !(own.contains(id) || archived.contains(id) || self.launches.contains_key(&seen.client_token))
        };
        for seen in ended.into_iter().filter(is_missed).collect::<Vec<_>>() {
            if let Some(owner) = Ownership::of(&seen.tags, &seen.client_token, &self.settings).ours() {
                self.open_record(&seen, &owner, None);
                // Without a time it counts for the least that EC2 bills.
                self.meter_seen(&Instance { ended_at: seen.ended_at.or(seen.launched_at), ..seen });
            }
        }
    }

    pub fn unconfirmed_instances(&self) -> Vec<InstanceId> {
        self.ledger.unconfirmed().filter(|_| self.is_synced).filter_map(|id| id.parse().ok()).collect()
    }

    /// Where EC2 gives no time, one that an earlier process left open ended when that last wrote.
    pub fn unconfirmed_described(&mut self, id: &InstanceId, seen: Option<&Instance>, last_write: Timestamp) {
        let Some(record) = self.ledger.get(id.as_str()) else { return self.ledger.confirm(id.as_str()) };
        let (now, assumed_end) = (self.wall_time, record.ended_at.unwrap_or(last_write));
        let is_visible = match record.ended_at {
            Some(time) => now.duration_since(time).unsigned_abs() >= VISIBLE_WITHIN,
            None => self.listed_at.is_some_and(|time| self.now >= time + VISIBLE_WITHIN),
        };
        match seen {
            _ if self.instances.get(id).is_some() => {}
            Some(seen) if seen.state.is_final() => {
                self.meter_seen(&Instance { ended_at: seen.ended_at.or(Some(assumed_end)), ..seen.clone() });
            }
            _ if is_visible && (seen.is_none() || record.ended_at.is_some()) => {
                self.ledger.end(id.as_str(), assumed_end, now);
                self.ledger.confirm(id.as_str());
            }
            _ => {}
        }
    }
}
