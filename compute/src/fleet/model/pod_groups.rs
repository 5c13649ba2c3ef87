//! Admits the pods that start together: those that a group lacks, all at once and in one zone.
//!
//! A group gets instances only if the caps have room for all that it lacks, so two cannot each hold a part. Those stay
//! unclaimed until the last is ready, and so a group gives them back just by leaving the planner's queue.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use provider_core::cloud::Backoff;
use provider_core::pod::{Cause, PodEvent};
use provider_core::{HumanDuration, InstanceId, PodUid};
use tokio::time::Instant;

use super::offerings::zone_of;
use super::pending::{Admission, Turn};
use super::planner::{Demand, Ticket};
use super::state::Model;
use crate::class::{GroupKey, Requirements};
use crate::fleet::cluster::PodRecord;

/// How long a group that has run out of time lets others go first.
const PAUSES: Backoff = Backoff::new(Duration::from_secs(30), Duration::from_mins(10));
const LONGEST_TIMEOUT: Duration = Duration::from_hours(366 * 24);

type Member = (Ticket, Arc<Requirements>);

#[derive(Default)]
pub struct PodGroups {
    waiting: BTreeMap<GroupKey, WaitingGroup>,
    /// The members that have succeeded, and when we learnt that. Their owner does not replace them.
    succeeded: BTreeMap<GroupKey, BTreeMap<PodUid, Instant>>,
    admissions: u64,
}

struct WaitingGroup {
    state: State,
    pauses: Backoff,
    /// The zones that were sold out since its last pause.
    left_zones: BTreeSet<String>,
}

#[derive(Clone)]
enum State {
    Idle,
    /// It has started, and too few pods have come to make it whole again.
    AwaitingMembers {
        until: Instant,
    },
    /// It keeps later pods from the room that comes free.
    AwaitingRoom {
        until: Instant,
        missing: usize,
    },
    Admitted {
        serial: u64,
        zone: String,
        until: Instant,
    },
    Paused {
        until: Instant,
    },
}

/// The members that have an instance.
#[derive(Default)]
struct Running {
    count: u32,
    zone: Option<String>,
}

enum Shortage {
    /// It would not fit even if nothing else ran.
    TooLarge(Cause),
    /// So many instances, under the cap of this class or else under the global one.
    NoRoom(usize, Option<String>),
}

impl PodGroups {
    pub fn member_succeeded(&mut self, key: GroupKey, pod: PodUid, now: Instant) {
        self.succeeded.entry(key).or_default().insert(pod, now);
    }

    /// Takes in a complete listing. A pod that is gone still counts while its group has any other.
    pub fn pods_listed<'a>(&mut self, pods: impl Iterator<Item = &'a PodRecord>, began: Instant) {
        let mut live = BTreeSet::new();
        for (key, pod) in pods.filter_map(|pod| Some((pod.group.as_ref()?, pod))) {
            live.insert(key);
            if pod.has_succeeded {
                self.member_succeeded(key.clone(), pod.uid.clone(), began);
            }
        }
        self.succeeded.retain(|key, pods| live.contains(key) || pods.values().any(|since| *since >= began));
        for (key, pods) in &mut self.succeeded {
            while pods.len() > key.size as usize && pods.pop_first().is_some() {}
        }
    }

    pub fn deadlines(&self) -> impl Iterator<Item = Instant> {
        self.waiting.values().filter_map(|group| match group.state {
            State::Idle => None,
            State::AwaitingMembers { until }
            | State::AwaitingRoom { until, .. }
            | State::Admitted { until, .. }
            | State::Paused { until } => Some(until),
        })
    }
}

impl Model {
    /// Its pod is ending, so the pod that replaces it starts together with the other replacements.
    pub fn leave_group(&mut self, id: &InstanceId) {
        self.instances.edit(id, |instance| instance.group = None);
    }

    /// Puts into the planner's queue the members that may have instances now, and tells the others why not.
    pub(super) fn admit_groups(&mut self) {
        self.pending.reset_admissions();
        let mut waiting = std::mem::take(&mut self.groups.waiting);
        if self.pending.members.is_empty() {
            return;
        }
        let (mut running, mut line) = (self.running_members(), Vec::new());
        for (key, members) in &self.pending.members {
            let new = || WaitingGroup { state: State::Idle, pauses: PAUSES, left_zones: BTreeSet::new() };
            let (group, running) = (waiting.remove(key).unwrap_or_else(new), running.remove(key).unwrap_or_default());
            let turn = members.keys().map(|ticket| self.pending.turn(*ticket)).min().unwrap_or_default();
            // Its running members have been waiting since before any pod of their priority.
            let turn = if running.count > 0 { (turn.0, Ticket::default()) } else { turn };
            let members: Vec<Member> = members.clone().into_iter().collect();
            line.push((turn, key.clone(), group, running, members));
        }
        // Those that have been admitted keep their room, and next come those whose other members already wait for them.
        line.sort_by_key(|(turn, _, group, running, _)| match group.state {
            State::Admitted { serial, .. } => (serial, false, *turn),
            _ => (u64::MAX, running.count == 0, *turn),
        });
        let mut holds = Vec::new();
        for (turn, key, mut group, running, members) in line {
            let succeeded = self.groups.succeeded.get(&key).map_or(0, BTreeMap::len);
            let lacking = (key.size as usize).saturating_sub(running.count as usize + succeeded);
            let is_short = members.len() < lacking && lacking < key.size as usize;
            // Its owner may never make the rest, as when a Job has fewer completions left.
            let has_waited = matches!(group.state, State::AwaitingMembers { until } if self.now >= until);
            let lacking = if is_short && has_waited { 0 } else { lacking };
            let (first, others) = members.split_at(lacking.min(members.len()));
            if lacking == 0 {
                self.admit_in(running.zone.as_deref(), others, Admission::Singly);
                self.groups.waiting.extend(has_waited.then_some((key, group)));
                continue;
            }
            match self.admit_group(&mut group, turn, (first, lacking), &running, &mut holds) {
                Ok((serial, zone)) => self.admit_in(Some(&zone), first, Admission::Together(serial)),
                Err(why) => first.iter().for_each(|(ticket, _)| self.pending.block(*ticket, &why)),
            }
            let why =
                Cause::new("WaitingForGroup", format!("the first {} pods of its group have yet to start", key.size));
            others.iter().for_each(|(ticket, _)| self.pending.block(*ticket, &PodEvent::normal(why.clone())));
            self.groups.waiting.insert(key, group);
        }
        for (turn, class) in holds {
            self.pending.hold_behind(turn, class.as_deref(), &behind_group());
        }
    }

    fn running_members(&self) -> BTreeMap<GroupKey, Running> {
        let mut all = BTreeMap::<_, Running>::new();
        for instance in self.instances.iter().filter(|it| it.claim().is_some() && !it.is_interrupted) {
            if let Some((key, subnet)) = instance.group.as_ref().zip(instance.observed.subnet.as_ref()) {
                let running = all.entry(key.clone()).or_default();
                (running.count, running.zone) = (running.count + 1, Some(zone_of(&self.catalog.zones, subnet).into()));
            }
        }
        all
    }

    /// Returns the serial of the group's admission and its zone, or why `members` wait.
    fn admit_group(
        &mut self,
        group: &mut WaitingGroup,
        turn: Turn,
        (members, lacking): (&[Member], usize),
        running: &Running,
        holds: &mut Vec<(Turn, Option<String>)>,
    ) -> Result<(u64, String), PodEvent> {
        let timeouts = members.iter().filter_map(|(_, it)| Some(it.group.as_ref()?.timeout));
        let (now, timeout) = (self.now, timeouts.max().unwrap_or_default().min(LONGEST_TIMEOUT));
        let shortage = self.shortage(members, lacking, turn);
        let before = std::mem::replace(&mut group.state, State::Idle);
        if let Some(Shortage::TooLarge(cause)) = shortage {
            return Err(PodEvent::warning(cause));
        }
        if members.len() < lacking {
            let until = if let State::AwaitingMembers { until } = before { until } else { now + timeout };
            group.state = State::AwaitingMembers { until };
            let message = "fewer pods of its owner can start than solopod.io/start-together asks for";
            return Err(PodEvent::normal(Cause::new("WaitingForGroup", message)));
        }
        let before = match before {
            State::AwaitingRoom { until, .. } | State::Admitted { until, .. } if now >= until => {
                group.left_zones.clear();
                State::Paused { until: now + group.pauses.step() }
            }
            state => state,
        };
        if matches!(before, State::Paused { until } if now < until) {
            group.state = before;
            let limit = HumanDuration(timeout);
            let message =
                format!("its group did not get all its instances in {limit}, and lets others go first for a while");
            return Err(PodEvent::warning(Cause::new("GroupTimedOut", message)));
        }
        let zones = self.zones_for(members, running.zone.as_deref());
        if let State::Admitted { serial, zone, until } = before {
            let is_open = zones.as_ref().is_ok_and(|zones| zones.contains(&zone));
            let next = zones.into_iter().flatten().find(|other| *other != zone && !group.left_zones.contains(other));
            let zone = match next.filter(|_| !is_open && !self.has_supply(members, &zone)) {
                Some(next) => {
                    group.left_zones.insert(zone);
                    next
                }
                None => zone,
            };
            group.state = State::Admitted { serial, zone: zone.clone(), until };
            return Ok((serial, zone));
        }
        // A group that could not use the room keeps nobody from it.
        let zone = zones.map_err(PodEvent::warning)?.into_iter().next().unwrap_or_default();
        let is_held = |(_, class): &(Turn, Option<String>)| {
            class.as_ref().is_none_or(|class| members.iter().any(|(_, it)| it.class() == class))
        };
        if holds.iter().any(is_held) {
            return Err(behind_group());
        }
        if let Some(Shortage::NoRoom(missing, class)) = shortage {
            group.state = match before {
                State::AwaitingRoom { missing: fewest, .. } if fewest <= missing => before,
                _ => State::AwaitingRoom { until: now + timeout, missing },
            };
            let message =
                format!("its group needs {lacking} instances at once, and {} leaves too few", limit(class.as_deref()));
            holds.push((turn, class));
            return Err(PodEvent::warning(Cause::new("InstanceCapReached", message)));
        }
        self.groups.admissions += 1;
        group.state = State::Admitted { serial: self.groups.admissions, zone: zone.clone(), until: now + timeout };
        Ok((self.groups.admissions, zone))
    }

    /// Members that have not come yet are taken to be of the first one's class.
    fn shortage(&self, members: &[Member], lacking: usize, turn: Turn) -> Option<Shortage> {
        let mut wanted = BTreeMap::<Option<&str>, usize>::from([(None, lacking)]);
        let classes = members.iter().map(|(_, it)| it.class());
        for class in classes.clone().chain(classes.take(1).cycle()).take(lacking) {
            *wanted.entry(Some(class)).or_default() += 1;
        }
        let capped = wanted.iter().rev().filter_map(|(&class, &count)| {
            let of_class = |name| self.catalog.classes.get(name)?.spec.as_ref().ok()?.max_instances;
            Some((class, count, class.map_or(Some(self.settings.max_instances), of_class)? as usize))
        });
        if let Some((class, count, cap)) = capped.clone().find(|(_, count, cap)| count > cap) {
            let message = format!("its group needs {count} instances at once, and {} is {cap}", limit(class));
            return Some(Shortage::TooLarge(Cause::new("GroupTooLarge", message)));
        }
        capped.clone().find_map(|(class, count, cap)| {
            let counts_here = |name: &str| class.is_none_or(|class| class == name);
            let claimed = self.instances.by_class().iter().map(|(name, counts)| (name, counts.claimed));
            let claimed: u32 =
                claimed.chain(self.restart.unlisted_of_pods()).filter(|it| counts_here(it.0)).map(|it| it.1).sum();
            let kept = self.instances.kept().filter(|it| counts_here(&it.owner.class)).count();
            let ahead = self.pending.ahead_of(turn).filter(|name| counts_here(name)).count();
            let missing = ((claimed as usize).saturating_sub(kept) + ahead + count).saturating_sub(cap);
            (missing > 0).then(|| Shortage::NoRoom(missing, class.map(str::to_owned)))
        })
    }

    /// The zones in which all could be had, best first. It is never empty.
    fn zones_for(&self, members: &[Member], fixed: Option<&str>) -> Result<Vec<String>, Cause> {
        let (zones, demands) = (&self.catalog.zones, demands_of(members));
        let zones_of =
            |it: &Demand| BTreeSet::from_iter(it.requirements.subnets.iter().map(|it| zone_of(zones, it).to_owned()));
        let common = demands.iter().map(zones_of).reduce(|all, own| &all & &own).unwrap_or_default();
        let mut common: Vec<_> = common.into_iter().filter(|zone| fixed.is_none_or(|fixed| fixed == zone)).collect();
        // Groups that were admitted before this one will spend their part of a budget.
        let mut snapshot = self.snapshot(demands.clone(), 0);
        snapshot.spent = self.spent(&demands, false);
        self.pending.admitted().for_each(|(requirements, count)| _ = snapshot.reserve(requirements, count));
        common.sort_by_cached_key(|zone| snapshot.rank_zone(&demands, zone));
        let mut cause = None;
        common.retain(|zone| {
            let mut snapshot = snapshot.clone();
            let reserved =
                demands.iter().try_for_each(|it| snapshot.reserve(&self.in_zone(&it.requirements, zone), it.pods));
            let is_open = reserved
                .as_ref()
                .err()
                .is_none_or(|why| why.reason != "BudgetExceeded" && self.has_supply(members, zone));
            cause = cause.take().or(reserved.err());
            is_open
        });
        let apart = || Cause::new("NoCommonZone", "the pods of its group select different zones");
        if common.is_empty() { Err(cause.unwrap_or_else(apart)) } else { Ok(common) }
    }

    /// Whether the zone has enough instances for them, even if EC2 has no more.
    fn has_supply(&self, members: &[Member], zone: &str) -> bool {
        let unclaimed = self.instances.unclaimed().filter(|it| !it.cannot_start(&self.unavailable, zone));
        let unclaimed = unclaimed.map(|it| (it.spec_hash.as_str(), &it.offering, 1));
        let launching = self.launches.values().map(|it| (it.launch_spec.spec_hash(), &it.offering, it.count as usize));
        let here = unclaimed.chain(launching).filter(|(_, it, _)| zone_of(&self.catalog.zones, &it.subnet) == zone);
        let usable =
            here.filter(|(spec_hash, offering, _)| members.iter().any(|(_, it)| it.accepts(spec_hash, offering)));
        usable.map(|(.., count)| count).sum::<usize>() >= members.len()
    }

    fn in_zone(&self, requirements: &Requirements, zone: &str) -> Requirements {
        let mut narrowed = requirements.clone();
        narrowed.subnets.retain(|subnet| zone_of(&self.catalog.zones, subnet) == zone);
        narrowed
    }

    fn admit_in(&mut self, zone: Option<&str>, members: &[Member], admission: Admission) {
        for alike in members.chunk_by(|(_, a), (_, b)| a == b) {
            let requirements = &alike[0].1;
            // One that cannot be in the zone of the others still runs, as they do not wait for it.
            let narrowed = zone.map(|zone| self.in_zone(requirements, zone)).filter(|it| !it.subnets.is_empty());
            let narrowed = narrowed.map_or_else(|| requirements.clone(), Arc::new);
            alike.iter().for_each(|(ticket, _)| self.pending.admit(*ticket, &narrowed, Some(admission)));
        }
    }
}

fn limit(class: Option<&str>) -> String {
    class.map_or("the setting maxInstances".into(), |class| format!("spec.maxInstances of InstanceClass {class}"))
}

fn behind_group() -> PodEvent {
    PodEvent::warning(Cause::new(
        "InstanceCapReached",
        "an earlier group of pods waits for room under a cap on instances",
    ))
}

fn demands_of(members: &[Member]) -> Vec<Demand> {
    let mut demands = Vec::<Demand>::new();
    for (_, requirements) in members {
        match demands.iter_mut().find(|it| it.requirements == *requirements) {
            Some(demand) => demand.pods += 1,
            None => demands.push(Demand {
                requirements: requirements.clone(),
                priority: 0,
                pods: 1,
                tickets: Arc::default(),
                group: None,
            }),
        }
    }
    demands
}
