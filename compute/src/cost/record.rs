//! What is kept of an instance and its pod. This is the stored format.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::dollars::Dollars;
use super::usage::{Rates, Usage, between};
use crate::ec2::CapacityType;

pub(crate) const FORMAT_VERSION: u32 = 1;
/// The reason of an ending that nobody saw.
pub(super) const UNKNOWN: &str = "Unknown";

/// An instance with its pod, a dedicated host, a cache's snapshot, or a pod that never had an instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Record {
    /// The version of this format: 1.
    pub version: u32,
    /// The id of the instance, the host or the snapshot, or else the pod's UID.
    pub id: String,
    /// The InstanceClass.
    pub class: String,
    /// The instance's type, or that of a host's instances. Empty for a pod that had none.
    pub instance_type: String,
    /// How the instance was bought.
    pub market: CapacityType,
    /// Its availability zone.
    pub zone: String,
    /// Its root volume.
    pub disk: Option<Disk>,
    /// The size of its pod's cache volume in GiB; 0 if there is none.
    #[serde(rename = "cacheGiB", skip_serializing_if = "is_zero")]
    pub cache_gib: u32,
    /// The namespace whose cache a snapshot holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_of: Option<String>,
    /// When it was launched or allocated.
    pub started_at: Timestamp,
    /// When it was given to its pod, if it had waited in a pool.
    pub claimed_at: Option<Timestamp>,
    /// When its billing ended.
    pub ended_at: Option<Timestamp>,
    /// Its price, with the disk. That of a host is what its instances leave of it. `None` if it is not known.
    pub hourly: Option<Dollars>,
    /// What it had cost by `accrued_at`.
    pub accrued: Dollars,
    /// When its price last changed, or it ended.
    pub accrued_at: Timestamp,
    /// What it had cost by `claimed_at`.
    pub pool_cost: Dollars,
    /// When it was last started, while it runs.
    pub running_since: Option<Timestamp>,
    /// Its pod.
    pub pod: Option<RecordedPod>,
    /// How that pod's time on it ended.
    pub ending: Option<Ending>,
    /// An instance's prices and costs above are worked out from this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) usage: Option<Usage>,
}

/// An EBS volume, as far as its price goes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Disk {
    /// Its size in GiB.
    #[serde(rename = "sizeGiB")]
    pub size_gib: u32,
    /// Such as `gp3`.
    #[serde(rename = "type")]
    pub volume_type: String,
}

/// Which pod it was.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RecordedPod {
    /// Its UID.
    pub uid: String,
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its controller, as `Kind/name`.
    pub owner: Option<String>,
    /// Its latest labels.
    pub labels: BTreeMap<String, String>,
}

/// Why a pod left its instance.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Ending {
    /// In one word, such as `Completed`, `OOMKilled`, `Deleted` or `SpotInterruption`.
    pub reason: String,
    /// More about it; may be empty.
    pub message: String,
    /// The most memory that the pod held, page cache included, if its agent could say.
    pub peak_memory_bytes: Option<u64>,
}

impl RecordedPod {
    /// What a record says of `pod`.
    pub fn of(pod: &Pod) -> Self {
        let owner = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
        Self {
            uid: pod.uid().unwrap_or_default(),
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            owner: owner.map(|owner| format!("{}/{}", owner.kind, owner.name)),
            labels: pod.labels().clone(),
        }
    }
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

impl Record {
    /// One that has cost nothing yet.
    pub fn new(id: impl ToString, started_at: Timestamp) -> Self {
        Self { version: FORMAT_VERSION, id: id.to_string(), started_at, accrued_at: started_at, ..Self::default() }
    }

    /// Whether it is of a dedicated host.
    pub fn is_host(&self) -> bool {
        self.id.starts_with("h-")
    }

    /// All that it has cost.
    pub fn cost(&self, now: Timestamp) -> Dollars {
        self.accrued + self.present_price().over(between(self.accrued_at, now))
    }

    /// The part of that which is its pod's. A pod that waited for a boot pays for it.
    pub fn pod_cost(&self, now: Timestamp) -> Dollars {
        if self.pod.is_some() { self.cost(now) - self.pool_cost } else { Dollars::default() }
    }

    /// For an hour; nothing once it has ended.
    pub fn present_price(&self) -> Dollars {
        self.hourly.filter(|_| self.ended_at.is_none()).unwrap_or_default()
    }

    /// How long its pod has had it.
    pub fn pod_time(&self, now: Timestamp) -> Duration {
        between(self.claimed_at.unwrap_or(self.started_at), self.ended_at.unwrap_or(now))
    }

    /// Of a host or a snapshot. The first price that is known holds for the time before it too.
    pub(crate) fn set_price(&mut self, hourly: Option<Dollars>, now: Timestamp) {
        if self.hourly.is_some() && hourly.is_some() && self.hourly != hourly {
            (self.accrued, self.accrued_at) = (self.cost(now), now.max(self.accrued_at));
        }
        self.hourly = hourly.or(self.hourly);
    }

    /// Of an instance. Once it has ended, only its first rates count.
    pub(crate) fn set_rates(&mut self, rates: Option<Rates>, now: Timestamp) {
        let (Some(usage), Some(rates)) = (&mut self.usage, rates) else { return };
        let old = usage.rates();
        if old == Some(rates) || old.is_some() && self.ended_at.is_some() {
            return;
        }
        usage.set_rates(rates, self.started_at, now);
        match old {
            Some(_) => self.accrued_at = self.accrued_at.max(now),
            None => self.set_claim(self.claimed_at),
        }
        self.derive_from_usage();
    }

    /// What it has cost until then is the pool's.
    pub(crate) fn set_claim(&mut self, time: Option<Timestamp>) {
        let cost = time.zip(self.usage.as_ref()).map(|(time, usage)| usage.cost(self.started_at, time, false));
        (self.claimed_at, self.pool_cost) = (time, cost.unwrap_or_default());
    }

    pub(crate) fn lacks_price(&self) -> bool {
        self.hourly.is_none() && self.usage.is_some()
    }

    pub(crate) fn edit_usage(&mut self, change: impl FnOnce(&mut Usage)) {
        let Some(usage) = &mut self.usage else { return };
        change(usage);
        self.derive_from_usage();
    }

    fn derive_from_usage(&mut self) {
        let Some(usage) = &self.usage else { return };
        self.accrued_at = self.ended_at.unwrap_or(self.accrued_at.max(usage.last_change().unwrap_or(self.started_at)));
        self.accrued = usage.cost(self.started_at, self.accrued_at, self.ended_at.is_some());
        (self.hourly, self.running_since) = (usage.hourly(), usage.running_since().filter(|_| self.ended_at.is_none()));
    }

    /// Of an instance's ends, the earliest counts.
    pub(crate) fn end(&mut self, time: Timestamp) {
        if self.usage.is_some() {
            self.ended_at = Some(self.ended_at.map_or(time, |known| known.min(time)).max(self.started_at));
            self.derive_from_usage();
        } else if self.ended_at.is_none() {
            let time = time.max(self.accrued_at);
            (self.accrued, self.accrued_at, self.ended_at) = (self.cost(time), time, Some(time));
        }
    }

    /// Takes in what a process recorded before it had read this.
    pub(crate) fn merge(&mut self, later: Self, now: Timestamp) {
        match &later.usage {
            Some(usage) => {
                self.usage.get_or_insert_default();
                self.edit_usage(|own| own.merge(usage));
            }
            None => self.set_price(later.hourly, later.ended_at.unwrap_or(now)),
        }
        if self.pod.is_none() {
            self.set_claim(later.claimed_at);
        }
        (self.pod, self.ending) = (later.pod.or(self.pod.take()), self.ending.take().or(later.ending));
        self.cache_gib = self.cache_gib.max(later.cache_gib);
        later.ended_at.into_iter().for_each(|time| self.end(time));
    }

    /// Whether its pod has nothing more to add.
    pub(crate) fn is_complete(&self) -> bool {
        self.ended_at.is_some() && (self.pod.is_none() || self.ending.is_some())
    }
}

/// One record for each id, from versions in the order in which they were written. The earliest end counts, and no version
/// takes away a price or a reason.
pub(crate) fn latest(versions: impl IntoIterator<Item = Record>) -> BTreeMap<String, Record> {
    let rank = |record: &Record| record.ended_at.map(|end| (Reverse(end), record.hourly.is_some()));
    let mut all = BTreeMap::<String, Record>::new();
    for mut record in versions {
        if let Some(mut other) = all.remove(&record.id) {
            if rank(&other) > rank(&record) {
                std::mem::swap(&mut record, &mut other);
            }
            if record.ending.as_ref().is_none_or(|ending| ending.reason == UNKNOWN) {
                record.ending = other.ending.or(record.ending);
            }
        }
        all.insert(record.id.clone(), record);
    }
    all
}
