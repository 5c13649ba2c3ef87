//! All that the fleet knows. It is rebuilt from EC2, the agents and the API server after a restart.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use provider_core::pod::Cause;
use provider_core::{InstanceId, SubnetId};
use tokio::time::Instant;

use super::FleetSettings;
use super::classes::Catalog;
use super::client_token::ClientToken;
use super::cloud::MAX_BATCH;
use super::hosts::Hosts;
use super::machines::{Machines, Role};
use super::plan::{Launch, Offer, Spare, Stage};
use super::queue::Queue;
use super::restart::Restart;
use super::shortages::Shortages;
use super::status::PendingPod;
use super::tags::Marks;
use crate::ec2::{Instance, InstanceState};

const REJOIN_WITHIN: Duration = Duration::from_secs(1);

/// Instances that a launch may have made without telling us. They count against caps until a listing can be trusted.
pub(super) struct Doubt {
    pub class: String,
    pub count: u32,
    pub since: Instant,
}

pub(super) struct State {
    pub catalog: Catalog,
    pub machines: Machines,
    pub queue: Queue,
    /// Every pod that is in `obtain`, by ticket.
    pub pending: BTreeMap<u64, PendingPod>,
    pub shortages: Shortages,
    pub hosts: Hosts,
    /// By client token.
    pub launches: BTreeMap<String, Launch>,
    pub doubts: BTreeMap<String, Doubt>,
    pub restart: Restart,
    /// The shapes whose pods have left the queue since the last plan.
    left_shapes: BTreeSet<String>,
    /// Shrinks while EC2 throttles launches, as it also counts their instances.
    pub batch_size: u32,
    /// After a large launch, the next waits for more pods.
    pub next_launch: Instant,
    /// By class, as of the last plan.
    pub problems: BTreeMap<String, Cause>,
    /// When EC2 and the pods were first listed in full.
    pub adopted_at: Option<Instant>,
    /// Why that has not happened yet.
    pub adoption_trouble: Option<Cause>,
    /// The agents that were found then have been asked, so a pod's earlier claim is known.
    pub is_settled: bool,
    /// When any agent last answered.
    pub last_answer: Option<Instant>,
    serial: u64,
    token_offset: u64,
}

impl State {
    pub fn new() -> Self {
        Self {
            catalog: Catalog::default(),
            machines: Machines::default(),
            queue: Queue::default(),
            pending: BTreeMap::new(),
            shortages: Shortages::default(),
            hosts: Hosts::default(),
            launches: BTreeMap::new(),
            doubts: BTreeMap::new(),
            restart: Restart::default(),
            left_shapes: BTreeSet::new(),
            batch_size: MAX_BATCH as u32,
            next_launch: Instant::now(),
            problems: BTreeMap::new(),
            adopted_at: None,
            adoption_trouble: None,
            is_settled: false,
            last_answer: None,
            serial: 0,
            token_offset: rand::random(),
        }
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn next_token(&mut self, settings: &FleetSettings, marks: &Marks) -> String {
        ClientToken::new(settings, marks, self.next_serial().wrapping_add(self.token_offset)).to_string()
    }

    pub fn leave_queue(&mut self, ticket: u64) {
        self.left_shapes.extend(self.queue.leave(ticket).map(|need| need.template.shape().to_owned()));
    }

    /// Nothing more is launched from the old class: its pods join the queue again with what they need now.
    pub fn class_changed(&mut self, class: &str) {
        self.shortages.pardon(class);
        self.left_shapes.extend(self.queue.dismiss(class).iter().map(|need| need.template.shape().to_owned()));
    }

    /// Keeps spares a moment longer for pods that are about to join the queue again: after an edit, or after a restart.
    pub fn keep_spares_for_returning_pods(&mut self, now: Instant) {
        let (shapes, awaits_pods) = (std::mem::take(&mut self.left_shapes), self.restart.awaits_pods());
        let is_expected = |spare: &&Spare| {
            (awaits_pods && spare.is_adopted)
                || (matches!(spare.stage, Stage::Starting | Stage::Booting) && shapes.contains(&spare.shape))
        };
        let kept = self.machines.spares().filter(|spare| spare.kept_until <= now).filter(is_expected);
        for id in kept.map(|spare| spare.id.clone()).collect::<Vec<_>>() {
            self.machines.edit(&id, |machine| {
                if let Role::Spare(spare) = &mut machine.role {
                    spare.kept_until = now + REJOIN_WITHIN;
                }
            });
        }
    }

    pub fn add_sold_out(&mut self, offer: &Offer, detail: &str) {
        self.shortages.add_sold_out(offer, zone_of(&self.catalog.zones, &offer.subnet), detail);
    }

    /// Takes in what EC2 says of an instance that we know, or that it says nothing.
    pub fn observe(&mut self, id: &InstanceId, seen: Option<&Instance>) {
        let Some(machine) = self.machines.get(id) else { return };
        let seen = match seen {
            None if machine.is_new() => return,
            None => return self.lose(id, "is no longer known to EC2".into()),
            Some(seen) if seen.state.is_final() => return self.lose(id, with_reason("was terminated", seen)),
            Some(seen) => seen,
        };
        let is_off = matches!(seen.state, InstanceState::Stopping | InstanceState::Stopped);
        let is_unexpected = match machine.spare().map(|spare| spare.stage) {
            Some(Stage::Starting | Stage::Stopping) => false,
            Some(Stage::Stopped) => !is_off,
            Some(_) | None => is_off,
        };
        if is_unexpected && machine.was_just_switched() {
            return;
        }
        let stage = machine.spare().map(|spare| spare.stage);
        self.machines.edit(id, |machine| {
            let facts = &mut machine.facts;
            (facts.state, facts.state_reason) = (seen.state, seen.state_reason.clone());
            facts.ip = seen.ip.or(facts.ip);
            facts.interface = seen.interface.clone().or(facts.interface.take());
            if !seen.volumes.is_empty() {
                facts.volumes = seen.volumes.clone();
            }
        });
        match stage {
            Some(Stage::Booting) if is_unexpected => self.boot_failed(id, &with_reason("stopped", seen)),
            Some(_) if is_unexpected => self.machines.end(id, "someone else stopped or started it"),
            _ => {}
        }
    }

    fn lose(&mut self, id: &InstanceId, what: String) {
        let spare = self.machines.get(id).and_then(|machine| machine.spare());
        if let Some(spare) = spare.filter(|spare| spare.stage == Stage::Booting) {
            if what.contains("InsufficientInstanceCapacity") || what.contains("SpotInstance") {
                self.add_sold_out(&spare.offer.clone(), &format!("instance {id} {what}"));
            } else {
                self.boot_failed(id, &format!("{what} while booting"));
            }
        }
        self.bury(id, &what);
    }

    pub fn bury(&mut self, id: &InstanceId, what: &str) {
        if let Some(machine) = self.machines.bury(id, format!("instance {id} {what}")) {
            self.shortages.ended(&machine.marks.shape, id);
        }
    }

    pub fn boot_failed(&mut self, id: &InstanceId, why: &str) {
        if let Some(machine) = self.machines.get(id) {
            let began = machine.switched_at.unwrap_or(machine.known_since);
            self.shortages.boot_failed(&machine.marks.class, &machine.marks.shape, id, began, why);
            self.machines.end(id, "it did not boot");
        }
    }

    pub fn boot_timeout(&self, id: &InstanceId) -> Duration {
        let marks = self.machines.get(id).map(|machine| &machine.marks);
        let blueprint = marks.and_then(|marks| self.catalog.blueprint(&marks.class, &marks.node).ok());
        // Without its class it is surplus, and the planner ends it.
        blueprint.map_or(Duration::from_mins(30), |blueprint| blueprint.boot_timeout())
    }
}

/// A subnet that only an annotation names counts as a zone of its own.
pub(super) fn zone_of<'a>(zones: &'a BTreeMap<SubnetId, String>, subnet: &'a SubnetId) -> &'a str {
    zones.get(subnet).map_or(subnet.as_str(), String::as_str)
}

pub(super) fn with_reason(what: &str, instance: &Instance) -> String {
    if instance.state_reason.is_empty() { what.into() } else { format!("{what} ({})", instance.state_reason) }
}
