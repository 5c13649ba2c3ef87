//! The pods that wait for an instance, and their queue, which is grouped by requirements.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use provider_core::pod::PodEvent;
use provider_core::{InstanceId, PodUid};
use tokio::time::Instant;

use super::planner::{Demand, Wait};
use crate::class::Requirements;
use crate::fleet::metrics::Source;
use crate::fleet::status::PendingPod;

/// One call of `obtain`, in the order of arrival.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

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

pub struct Waiter {
    pub pod: PodUid,
    pub priority: i32,
    pub since: Instant,
    pub status: WaitStatus,
    pub shown: PendingPod,
}

struct Bucket {
    requirements: Arc<Requirements>,
    priority: i32,
    tickets: BTreeSet<Ticket>,
}

#[derive(Default)]
pub struct PendingPods {
    pub all: BTreeMap<Ticket, Waiter>,
    buckets: Vec<Bucket>,
    /// The launch specs whose pods have left the queue since the last plan.
    pub left_specs: BTreeSet<String>,
    last: Ticket,
}

impl PendingPods {
    pub fn add(&mut self, waiter: Waiter) -> Ticket {
        self.last.0 += 1;
        self.all.insert(self.last, waiter);
        self.last
    }

    /// Returns the status that it had.
    pub fn set_status(&mut self, ticket: Ticket, status: WaitStatus) -> Option<WaitStatus> {
        Some(std::mem::replace(&mut self.all.get_mut(&ticket)?.status, status))
    }

    pub fn enqueue(&mut self, ticket: Ticket, requirements: &Arc<Requirements>) {
        let priority = self.all.get(&ticket).map_or(0, |waiter| waiter.priority);
        match self.buckets.iter_mut().find(|bucket| bucket.priority == priority && bucket.requirements == *requirements)
        {
            Some(bucket) => bucket.tickets.extend([ticket]),
            None => {
                self.buckets.push(Bucket { requirements: requirements.clone(), priority, tickets: [ticket].into() })
            }
        }
    }

    pub fn dequeue(&mut self, ticket: Ticket) {
        let left = self.buckets.iter_mut().find_map(|it| it.tickets.remove(&ticket).then_some(&it.requirements));
        self.left_specs.extend(left.map(|requirements| requirements.launch_spec.spec_hash().to_owned()));
    }

    pub fn dequeue_class(&mut self, class: &str) {
        let left = self.buckets.extract_if(.., |bucket| bucket.requirements.class() == class);
        self.left_specs.extend(left.map(|bucket| bucket.requirements.launch_spec.spec_hash().to_owned()));
    }

    pub fn is_queued(&self, ticket: Ticket) -> bool {
        self.buckets.iter().any(|bucket| bucket.tickets.contains(&ticket))
    }

    /// The buckets, by priority and then longest waiting first. Their indexes hold until the next call.
    pub fn demands(&mut self) -> Vec<Demand> {
        self.buckets.retain(|bucket| !bucket.tickets.is_empty());
        self.buckets.sort_by_key(|bucket| (Reverse(bucket.priority), bucket.tickets.first().copied()));
        let demand = |it: &Bucket| Demand {
            requirements: it.requirements.clone(),
            priority: it.priority,
            pods: it.tickets.len() as u32,
        };
        self.buckets.iter().map(demand).collect()
    }

    pub fn pop(&mut self, demand: usize) -> Option<(Ticket, &mut Waiter)> {
        let ticket = self.buckets.get_mut(demand)?.tickets.pop_first()?;
        Some((ticket, self.all.get_mut(&ticket)?))
    }

    /// Returns the pods whose status has changed.
    pub fn set_waits(&mut self, waits: Vec<Wait>) -> Vec<Ticket> {
        let mut changed = Vec::new();
        for (bucket, wait) in self.buckets.iter().zip(waits) {
            let [served, others] = [wait.last_error.map(PodEvent::warning), wait.blocked]
                .map(|event| event.map_or(WaitStatus::Provisioning, WaitStatus::Blocked));
            for (place, ticket) in bucket.tickets.iter().enumerate() {
                let status = if place < wait.served as usize { &served } else { &others };
                if let Some(waiter) = self.all.get_mut(ticket).filter(|waiter| waiter.status != *status) {
                    waiter.status = status.clone();
                    changed.push(*ticket);
                }
            }
        }
        changed
    }
}
