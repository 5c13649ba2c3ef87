//! The pods that wait for an instance, and their queue, which is grouped by requirements.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use provider_core::pod::PodEvent;
use provider_core::{InstanceId, PodUid};
use tokio::time::Instant;

use super::planner::{Demand, Ticket, Wait};
use crate::class::{GroupKey, Requirements};
use crate::fleet::metrics::Source;
use crate::fleet::status::PendingPod;

const EXACT_PLACES: usize = 10;

/// Lower is served first.
pub type Turn = (Reverse<i32>, Ticket);

#[derive(Clone, Debug, PartialEq)]
pub enum WaitStatus {
    Queued,
    /// An instance is on its way.
    Provisioning,
    Blocked(PodEvent),
    Assigned(InstanceId, Source),
    /// It is picking up a claim from before a restart.
    Resumed(InstanceId),
}

/// Far back it is rounded, or each pod that starts would have the status of every other written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    ahead: usize,
}

impl Place {
    fn behind(count: usize) -> Self {
        let unit = if count < EXACT_PLACES { 1 } else { 10_usize.pow(count.ilog10()) };
        Self { ahead: count - count % unit }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "number {}{}", self.ahead + 1, if self.ahead < EXACT_PLACES { "" } else { " or later" })
    }
}

pub struct Waiter {
    pub pod: PodUid,
    pub priority: i32,
    pub since: Instant,
    pub status: WaitStatus,
    pub place: Option<Place>,
    pub shown_place: Option<Place>,
    pub shown: PendingPod,
}

struct Bucket {
    requirements: Arc<Requirements>,
    priority: i32,
    tickets: BTreeSet<Ticket>,
    admission: Option<Admission>,
    /// How many of the pods may be served, and why not the others.
    held: Option<(usize, PodEvent)>,
}

/// How members of a group are served in one plan.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    /// All or none, and before every other pod. Lower comes first.
    Together(u64),
    /// Enough of the group have started.
    Singly,
}

pub type Members = BTreeMap<Ticket, Arc<Requirements>>;

#[derive(Default)]
pub struct PendingPods {
    pub all: BTreeMap<Ticket, Waiter>,
    buckets: Vec<Bucket>,
    /// The pods that start together. They are in a bucket only for a plan that admits them.
    pub members: BTreeMap<GroupKey, Members>,
    /// The launch specs whose pods have left the queue since the last plan.
    pub left_specs: BTreeSet<String>,
    changed: Vec<Ticket>,
    arrivals: u64,
}

impl PendingPods {
    pub fn add(&mut self, waiter: Waiter, created: Timestamp) -> Ticket {
        self.arrivals += 1;
        let ticket = Ticket(created, self.arrivals);
        self.all.insert(ticket, waiter);
        ticket
    }

    /// Returns the status that it had.
    pub fn set_status(&mut self, ticket: Ticket, status: WaitStatus) -> Option<WaitStatus> {
        Some(std::mem::replace(&mut self.all.get_mut(&ticket)?.status, status))
    }

    pub fn turn(&self, ticket: Ticket) -> Turn {
        (Reverse(self.all.get(&ticket).map_or(0, |waiter| waiter.priority)), ticket)
    }

    pub fn enqueue(&mut self, ticket: Ticket, requirements: &Arc<Requirements>) {
        match &requirements.group {
            Some(group) => {
                drop(self.members.entry(group.key.clone()).or_default().insert(ticket, requirements.clone()))
            }
            None => self.admit(ticket, requirements, None),
        }
    }

    pub fn admit(&mut self, ticket: Ticket, requirements: &Arc<Requirements>, admission: Option<Admission>) {
        let (Reverse(priority), _) = self.turn(ticket);
        let is_same =
            |it: &&mut Bucket| (it.priority, it.admission) == (priority, admission) && it.requirements == *requirements;
        match self.buckets.iter_mut().find(is_same) {
            Some(bucket) => bucket.tickets.extend([ticket]),
            None => {
                let (requirements, tickets) = (requirements.clone(), [ticket].into());
                self.buckets.push(Bucket { requirements, priority, tickets, admission, held: None });
            }
        }
    }

    /// Undoes what the last plan's groups did to the queue.
    pub fn reset_admissions(&mut self) {
        self.buckets.retain(|bucket| bucket.admission.is_none());
        self.buckets.iter_mut().for_each(|bucket| bucket.held = None);
        self.members.retain(|_, members| !members.is_empty());
    }

    /// The class of each pod that is in a bucket, and that will have an instance before a group with this turn.
    pub fn ahead_of(&self, turn: Turn) -> impl Iterator<Item = &str> {
        self.buckets.iter().flat_map(move |bucket| {
            let is_ahead = move |ticket: &&Ticket| match self.all.get(ticket).map(|waiter| &waiter.status) {
                _ if matches!(bucket.admission, Some(Admission::Together(_))) => true,
                Some(WaitStatus::Provisioning) => true,
                Some(WaitStatus::Blocked(why)) if why.cause.reason != "InstanceCapReached" => false,
                _ => self.turn(**ticket) < turn,
            };
            bucket.tickets.iter().filter(is_ahead).map(|_| bucket.requirements.class())
        })
    }

    /// What the groups that have been admitted need, and how many of each.
    pub fn admitted(&self) -> impl Iterator<Item = (&Requirements, u32)> {
        let together = self.buckets.iter().filter(|it| matches!(it.admission, Some(Admission::Together(_))));
        together.map(|bucket| (&*bucket.requirements, bucket.tickets.len() as u32))
    }

    /// Keeps the pods behind a group from taking the room that it waits for, in one class or in all.
    pub fn hold_behind(&mut self, turn: Turn, class: Option<&str>, why: &PodEvent) {
        let is_affected =
            |it: &&mut Bucket| it.held.is_none() && class.is_none_or(|own| own == it.requirements.class());
        for bucket in self.buckets.iter_mut().filter(is_affected) {
            let goes_on = |ticket: &&Ticket| {
                matches!(bucket.admission, Some(Admission::Together(_)))
                    || (Reverse(bucket.priority), **ticket) < turn
                    || self.all.get(ticket).is_some_and(|waiter| waiter.status == WaitStatus::Provisioning)
            };
            bucket.held = Some((bucket.tickets.iter().take_while(goes_on).count(), why.clone()));
        }
    }

    pub fn dequeue(&mut self, ticket: Ticket) {
        let left = self.buckets.iter_mut().find_map(|it| it.tickets.remove(&ticket).then_some(&it.requirements));
        self.left_specs.extend(left.map(|requirements| requirements.launch_spec.spec_hash().to_owned()));
        self.members.values_mut().find_map(|members| members.remove(&ticket));
    }

    pub fn dequeue_class(&mut self, class: &str) {
        let left = self.buckets.extract_if(.., |bucket| bucket.requirements.class() == class);
        self.left_specs.extend(left.map(|bucket| bucket.requirements.launch_spec.spec_hash().to_owned()));
        self.members.values_mut().for_each(|members| members.retain(|_, it| it.class() != class));
    }

    pub fn is_queued(&self, ticket: Ticket) -> bool {
        self.buckets.iter().any(|bucket| bucket.tickets.contains(&ticket))
            || self.members.values().any(|members| members.contains_key(&ticket))
    }

    /// The buckets, in the order in which they are served. Their indexes hold until the next call.
    pub fn demands(&mut self) -> Vec<Demand> {
        let group =
            |it: &Bucket| if let Some(Admission::Together(serial)) = it.admission { Some(serial) } else { None };
        self.buckets.retain(|bucket| !bucket.tickets.is_empty());
        self.buckets
            .sort_by_key(|it| (group(it).unwrap_or(u64::MAX), Reverse(it.priority), it.tickets.first().copied()));
        let demand = |it: &Bucket| Demand {
            requirements: it.requirements.clone(),
            priority: it.priority,
            pods: it.held.as_ref().map_or(it.tickets.len(), |(count, _)| *count) as u32,
            tickets: it.tickets.iter().copied().collect(),
            group: group(it),
        };
        self.buckets.iter().map(demand).collect()
    }

    pub fn pop(&mut self, demand: usize) -> Option<(Ticket, &mut Waiter, Arc<Requirements>)> {
        let bucket = self.buckets.get_mut(demand)?;
        let ticket = bucket.tickets.pop_first()?;
        bucket.held.iter_mut().for_each(|(count, _)| *count = count.saturating_sub(1));
        bucket.requirements.group.as_ref().and_then(|group| self.members.get_mut(&group.key)?.remove(&ticket));
        Some((ticket, self.all.get_mut(&ticket)?, bucket.requirements.clone()))
    }

    /// For a member of a group that is in no bucket.
    pub fn block(&mut self, ticket: Ticket, why: &PodEvent) {
        let status = WaitStatus::Blocked(why.clone());
        if self.set_status(ticket, status.clone()).is_some_and(|old| old != status) {
            self.changed.push(ticket);
        }
    }

    /// Returns the pods whose status or place has changed.
    pub fn set_waits(&mut self, waits: Vec<Wait>) -> Vec<Ticket> {
        for (bucket, wait) in self.buckets.iter().zip(waits) {
            let (not_held, hold) = bucket.held.clone().map_or((usize::MAX, None), |(count, why)| (count, Some(why)));
            let [served, others, held] = [wait.last_error.map(PodEvent::warning), wait.blocked, hold]
                .map(|event| event.map_or(WaitStatus::Provisioning, WaitStatus::Blocked));
            for (place, ticket) in bucket.tickets.iter().enumerate() {
                let status = match place {
                    _ if place < wait.served as usize => &served,
                    _ if place < not_held => &others,
                    _ => &held,
                };
                if let Some(waiter) = self.all.get_mut(ticket).filter(|waiter| waiter.status != *status) {
                    waiter.status = status.clone();
                    self.changed.push(*ticket);
                }
            }
        }
        self.set_places();
        std::mem::take(&mut self.changed)
    }

    fn set_places(&mut self) {
        let mut waiters: Vec<_> = self.all.iter_mut().collect();
        waiters.sort_by_key(|(_, waiter)| Reverse(waiter.priority));
        let mut lengths = BTreeMap::<&str, usize>::new();
        for (ticket, Waiter { status, place, shown, .. }) in waiters {
            let is_out_of_line =
                |why: &PodEvent| matches!(&*why.cause.reason, "WaitingForGroup" | "GroupTooLarge" | "NoCommonZone");
            let now = matches!(status, WaitStatus::Blocked(why) if !is_out_of_line(why)).then(|| {
                let length = lengths.entry(shown.class.as_str()).or_default();
                Place::behind(std::mem::replace(length, *length + 1))
            });
            self.changed.extend((std::mem::replace(place, now) != now).then_some(*ticket));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_exact_near_the_front_and_never_too_far_back() {
        let shown = [0, 9, 10, 19, 20, 345].map(|ahead| Place::behind(ahead).to_string());
        let later = |number| format!("number {number} or later");
        assert_eq!(shown, ["number 1".into(), "number 10".into(), later(11), later(11), later(21), later(301)]);
    }
}
