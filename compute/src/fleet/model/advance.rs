//! Shows the planner the model, and applies its plan.

use std::collections::BTreeMap;
use std::time::Duration;

use provider_core::pod::Cause;
use tokio::time::Instant;

use super::effects::{Effect, Job};
use super::hosts::SET_UP;
use super::instances::{Claim, ClaimState, Counts, Role};
use super::offerings::Unavailable;
use super::pending::WaitStatus;
use super::planner::{self, Demand, Headroom, Snapshot, Stage, Step, Unclaimed};
use super::state::Model;
use super::termination::Trigger;
use crate::client_token::ClientToken;
use crate::fleet::metrics::Source;
use crate::tags::OwnerTags;

/// A launch for this many pods or more is a burst: the next waits, longer for a larger one, and takes more pods.
const BURST: u32 = 5;
const BURST_PAUSE_PER_POD: Duration = Duration::from_millis(100);
const LONGEST_BURST_PAUSE: Duration = Duration::from_secs(1);
const REJOIN_WITHIN: Duration = Duration::from_secs(1);

impl Model {
    /// Makes and applies one plan. The rate limit allows `calls` launch calls now, and one more after `next_call`.
    /// Returns when a plan may next differ, if nothing else changes.
    pub fn advance(&mut self, calls: u32, next_call: Duration) -> Option<Instant> {
        if !self.is_synced {
            let is_adopting = self.instances.unclaimed().any(|it| it.stage == Stage::Adopting);
            if !self.has_listed() || is_adopting || !self.catalog.has_classes || self.catalog.types.is_none() {
                return None;
            }
            self.mark_synced();
        }
        let now = self.now;
        self.unavailable.expire(now);
        self.ledger.expire(self.wall_time);
        self.restart.expire(now);
        self.restart.forget_known(&self.instances);
        self.keep_for_returning_pods();
        self.admit_groups();
        let demands = self.pending.demands();
        let plan = planner::plan(self.snapshot(demands.clone(), if self.next_launch > now { 0 } else { calls }));
        // A group's other members may follow those that have just been given instances.
        let has_group_started =
            plan.steps.iter().any(|it| matches!(it, Step::Assign(index, _) if demands[*index].group.is_some()));
        plan.steps.into_iter().for_each(|step| self.apply(step));
        self.give_way(&demands, &plan.waits);
        self.effects.extend(self.pending.set_waits(plan.waits).into_iter().map(Effect::WakePod));
        self.problems = plan.problems;

        let hosts_due = self.hosts.listing_due(plan.wants_hosts, self.settings.sweep_interval.0, now);
        if hosts_due.is_some_and(|due| due <= now) {
            self.hosts.begin_listing(now);
            self.effects.push(Effect::Run(Job::ListHosts));
        }
        let next_call = if self.next_launch > now { self.next_launch } else { now + next_call };
        // The ages of pool members and hosts are left to the plan that follows each garbage collection.
        let kept = self.instances.unclaimed().map(|unclaimed| unclaimed.kept_until);
        let deadlines = self.unavailable.deadlines().chain(self.restart.deadlines()).chain(kept).chain(hosts_due);
        let deadlines = deadlines.chain(self.groups.deadlines()).chain([self.next_giving_way]);
        let deadlines = deadlines.chain(has_group_started.then_some(now + Duration::from_millis(1)));
        deadlines.chain(plan.wants_calls.then_some(next_call)).filter(|deadline| *deadline > now).min()
    }

    /// The waiting pods and unclaimed instances, each of which a plan looks at.
    pub fn plan_size(&self) -> usize {
        self.pending.all.len() + self.instances.unclaimed().count()
    }

    /// The pools, as their classes' status last had them, may exist although EC2 does not list them yet.
    fn mark_synced(&mut self) {
        self.is_synced = true;
        for (name, class) in &self.catalog.classes {
            let usage = class.status.as_ref().and_then(|status| status.releases.get(self.settings.status_key()));
            self.restart.expect(name, usage.map_or(0, |it| it.warm + it.stopped));
        }
        let unrecorded = self.instances.iter().filter(|it| it.claim().is_none_or(|claim| !claim.is_recorded()));
        unrecorded.for_each(|instance| self.restart.found(&instance.owner.class));
        self.effects.push(Effect::WakeAllPods);
    }

    /// Keeps instances a moment longer for pods that are about to join the queue again, after an edit or a restart.
    fn keep_for_returning_pods(&mut self) {
        let (specs, awaits_pods) = (std::mem::take(&mut self.pending.left_specs), self.restart.awaits_pods());
        let is_expected = |it: &&Unclaimed| {
            (it.is_adopted && (awaits_pods || self.catalog.awaits_lookup(&it.class)))
                || (matches!(it.stage, Stage::Starting | Stage::Booting | Stage::Ready)
                    && specs.contains(&it.spec_hash))
        };
        let kept = self.instances.unclaimed().filter(|it| it.kept_until <= self.now).filter(is_expected);
        for id in kept.map(|it| it.id.clone()).collect::<Vec<_>>() {
            self.instances.edit(&id, |instance| {
                if let Role::Unclaimed(unclaimed) = &mut instance.role {
                    unclaimed.kept_until = self.now + REJOIN_WITHIN;
                }
            });
        }
    }

    pub(super) fn snapshot(&self, demands: Vec<Demand>, calls: u32) -> Snapshot<'_> {
        let mut used: BTreeMap<&str, Counts> =
            self.instances.by_class().iter().map(|(class, counts)| (class.as_str(), *counts)).collect();
        let launching = self.launches.values().map(|launch| (&launch.launch_spec.owner.class, launch.count));
        let unconfirmed = self.unconfirmed.values().map(|launch| (&launch.class, launch.count));
        for (class, count) in launching.chain(unconfirmed).chain(self.restart.unlisted()) {
            used.entry(class).or_default().all += count;
        }
        let headroom = |cap: u32, class: Option<&str>| {
            let counted = used.iter().filter(|(name, _)| class.is_none_or(|class| class == **name));
            counted.fold(Headroom { now: cap.into(), soon: cap.into() }, |room, (_, counts)| Headroom {
                now: room.now - i64::from(counts.all),
                soon: room.soon - i64::from(counts.all - counts.terminating),
            })
        };
        let class_headroom = self.catalog.classes.iter().filter_map(|(name, class)| {
            Some((name.as_str(), headroom(class.spec.as_ref().ok()?.max_instances?, Some(name))))
        });
        Snapshot {
            now: self.now,
            spent: self.spent(&demands, true),
            demands,
            pools: self.catalog.pools().collect(),
            unclaimed: self.instances.unclaimed().collect(),
            kept: self.kept_in_order().into_iter().map(|it| (&it.observed.id, it.owner.class.as_str())).collect(),
            launches: self.launches.values().collect(),
            headroom: headroom(self.settings.max_instances, None),
            class_headroom: class_headroom.collect(),
            calls,
            batch_size: self.batch_size,
            unavailable: &self.unavailable,
            zones: &self.catalog.zones,
            load: self.instances.by_subnet().clone(),
            hosts: self.hosts.snapshot(self.wall_time),
            hosts_are_fresh: self.hosts.are_fresh(self.now),
            allocations: self.hosts.allocations.values().collect(),
            prices: &self.prices,
            price_error: self.price_error.as_ref(),
            image_sizes: &self.image_sizes,
            spot_load: self.instances.by_spot_offering().clone(),
            reservations: self.reservations.clone(),
        }
    }

    fn apply(&mut self, step: Step) {
        match step {
            Step::Assign(demand, id) => {
                let Some(((ticket, waiter, requirements), instance)) =
                    self.pending.pop(demand).zip(self.instances.get(&id))
                else {
                    return;
                };
                let source = match instance.ready_since {
                    Some(ready) if ready <= waiter.since => Source::Running,
                    _ if instance.switched_at.is_some() => Source::Stopped,
                    _ => Source::Cold,
                };
                self.instances.set_role(&id, Role::Claimed(Claim::new(Some(waiter.pod.clone()), ClaimState::Assigned)));
                self.instances.edit(&id, |instance| {
                    instance.namespace = Some(waiter.shown.namespace.clone());
                    instance.group = requirements.group.as_ref().map(|group| group.key.clone());
                });
                waiter.status = WaitStatus::Assigned(id.clone(), source);
                self.meter_claim(&id, source, requirements.cache_gib);
                self.effects.push(Effect::WakePod(ticket));
            }
            Step::Start(id) => self.instances.set_stage(&id, Stage::Starting, |it| it.for_pods = true),
            Step::Prepare(id, images) => self.instances.set_stage(&id, Stage::Preparing, |it| it.images = images),
            Step::Stop(id) => self.set_stage(&id, Stage::Stopping),
            Step::Terminate(id, why) => _ = self.terminate(&id, Trigger::Unneeded(why)),
            Step::Launch(launch) => {
                if launch.for_pods && launch.count >= BURST {
                    self.next_launch = self.now + LONGEST_BURST_PAUSE.min(BURST_PAUSE_PER_POD * launch.count);
                }
                let token = self.next_token(&launch.launch_spec.owner);
                self.launches.insert(token.clone(), launch.clone());
                self.effects.push(Effect::Run(Job::Launch(token, launch)));
            }
            Step::Allocate(allocation) => {
                let token = self.next_token(&allocation.owner());
                self.hosts.allocations.insert(token.clone(), allocation.clone());
                self.effects.push(Effect::Run(Job::AllocateHost(token, allocation)));
            }
            Step::Release(id) => {
                // This keeps the planner off the host during its release, and for a while if that fails.
                let cause = Cause::new("HostReleased", format!("releasing dedicated host {id}, which is idle"));
                self.mark_unavailable(Unavailable::Host(id.clone()), SET_UP, cause);
                self.effects.push(Effect::Run(Job::ReleaseHost(id)));
            }
        }
    }

    fn next_token(&mut self, owner: &OwnerTags) -> String {
        self.serial = self.serial.wrapping_add(1);
        ClientToken::generate(&self.settings, owner, self.serial)
    }
}
