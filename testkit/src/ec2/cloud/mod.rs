//! The account's state and how it changes. Nothing here waits or does I/O.

mod addresses;
mod billing;
mod hosts;
mod ids;
mod instances;
mod interfaces;
mod launch;
mod limits;
mod machines;
mod seeding;
mod snapshots;
mod throttling;
mod timers;
mod tokens;
mod volumes;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use jiff::Timestamp;
use rand::{SeedableRng, rngs::StdRng};
use tokio::time::Instant;

use self::addresses::AddressPool;
pub(super) use self::hosts::HostSpec;
pub(super) use self::ids::Resource;
pub(super) use self::interfaces::InterfaceSpec;
pub(super) use self::launch::{LaunchSpec, Placement};
use self::limits::Usage;
use self::machines::Machines;
pub(super) use self::machines::Step;
use self::throttling::Levels;
use self::timers::{Event, Timers};
pub(super) use self::tokens::ClientToken;
use self::tokens::{Receipt, TokenKey};
use super::calls::CallLog;
use super::faults::Faults;
use super::{CapacityPool, Settings, Snapshot, account};

/// How long terminated instances and released hosts are still listed.
const LISTED_AFTER_END: Duration = Duration::from_hours(1);

pub(super) struct Cloud {
    pub settings: Settings,
    pub all: Snapshot,
    pub capacity: BTreeMap<CapacityPool, u32>,
    pub faults: Faults,
    pub log: CallLog,
    /// Set for the length of a call whose instances must never run.
    pub doom_launches: bool,
    /// What ECR holds, and where its layers are served.
    pub ecr: Option<(crate::registry::Registry, std::net::SocketAddr)>,
    /// New resources that the API does not show yet.
    hidden: BTreeSet<String>,
    /// Pending instances that will never run.
    doomed: BTreeSet<String>,
    addresses: BTreeMap<String, AddressPool>,
    instance_by_address: BTreeMap<Ipv4Addr, String>,
    interface_by_attachment: BTreeMap<String, String>,
    /// Association ids by trunk and VLAN.
    vlans: BTreeMap<String, BTreeMap<u16, String>>,
    usage: Usage,
    billing: billing::Billing,
    levels: Levels,
    receipts: BTreeMap<TokenKey, Receipt>,
    machines: Option<Machines>,
    timers: Timers,
    rng: StdRng,
    origin: (Instant, Timestamp),
    now: Instant,
}

impl Cloud {
    pub fn new(settings: Settings) -> Self {
        let now = Instant::now();
        let all = Snapshot {
            subnets: account::subnets().map(|subnet| (subnet.id.clone(), subnet)).collect(),
            groups: account::groups().map(|group| (group.id.clone(), group)).into(),
            images: account::images().map(|image| (image.id.clone(), image)).into(),
            ..Snapshot::default()
        };
        Self {
            capacity: BTreeMap::new(),
            // A stream of its own, so that adding a fault changes no id.
            faults: Faults::new(StdRng::seed_from_u64(!settings.seed)),
            log: CallLog::default(),
            doom_launches: false,
            ecr: None,
            hidden: BTreeSet::new(),
            doomed: BTreeSet::new(),
            addresses: all.subnets.values().map(|subnet| (subnet.id.clone(), AddressPool::new(subnet))).collect(),
            instance_by_address: BTreeMap::new(),
            interface_by_attachment: BTreeMap::new(),
            vlans: BTreeMap::new(),
            usage: Usage::default(),
            billing: billing::Billing::default(),
            levels: Levels::default(),
            receipts: BTreeMap::new(),
            machines: None,
            timers: Timers::default(),
            rng: StdRng::seed_from_u64(settings.seed),
            origin: (now, settings.start_time.unwrap_or_else(Timestamp::now)),
            now,
            all,
            settings,
        }
    }

    pub fn wall_time(&self) -> Timestamp {
        self.origin.1 + (self.now - self.origin.0)
    }

    /// The wall time in whole seconds, as EC2 records it.
    fn stamp(&self) -> Timestamp {
        let time = self.wall_time();
        Timestamp::from_second(time.as_second()).unwrap_or(time)
    }

    /// Plays all that has come due, each event at its own time, so the outcome does not depend on who looks when.
    pub fn catch_up(&mut self) {
        let now = Instant::now().max(self.now);
        while let Some((due, event)) = self.timers.pop_due(now) {
            self.now = due;
            match event {
                Event::Instance(id) => self.settle_instance(&id),
                Event::Interruption(id) => self.end_interrupted(&id),
                Event::Maintenance(id) => self.begin_maintenance(&id),
                Event::Attachment(id) => self.settle_attachment(&id),
                Event::VolumeAttachment(id) => self.settle_volume(&id),
                Event::EbsSnapshot(id) => self.complete_snapshot(&id),
                Event::Host(id) => self.settle_host(&id),
                Event::Reveal(id) => drop(self.hidden.remove(&id)),
                Event::Token(key) => drop(self.receipts.remove(&key)),
            }
        }
        self.now = now;
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.next_due()
    }

    /// Replaces any earlier timer for the same event. A delay too long for the clock never ends.
    fn schedule(&mut self, delay: Duration, event: Event) {
        const NEVER: Duration = Duration::from_hours(24 * 365 * 30);
        self.timers.set(self.now + delay.min(NEVER), event);
    }

    /// Keeps a new resource out of the API's sight for the set time.
    pub fn hide(&mut self, id: &str) {
        if !self.settings.delays.visibility.is_zero() {
            self.hidden.insert(id.to_owned());
            self.schedule(self.settings.delays.visibility, Event::Reveal(id.to_owned()));
        }
    }

    pub fn is_hidden(&self, id: &str) -> bool {
        self.hidden.contains(id)
    }
}
