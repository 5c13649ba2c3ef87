//! Makes a plan after each change, and carries it out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use provider_core::pass_on_panic;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::machines::{Counts, Hold, Role};
use super::metrics::Source;
use super::plan::{self, Demand, Room, Snapshot, Stage, Step};
use super::queue::Turn;
use super::state::State;
use super::{Shared, hosts};
use crate::ec2::action;

/// A pass looks at each waiting pod and unclaimed instance. With many of them, passes are this far apart for each.
const PAUSE_PER_ITEM: Duration = Duration::from_micros(20);
/// A launch for this many pods or more is a burst: the next waits, longer for a larger one, and takes more pods.
const BURST: u32 = 5;
const BURST_PAUSE_PER_POD: Duration = Duration::from_millis(100);
const LONGEST_BURST_PAUSE: Duration = Duration::from_secs(1);

impl Shared {
    pub async fn drive(self: &Arc<Self>) {
        let mut tasks = JoinSet::new();
        loop {
            let (deadline, items) = {
                let mut state = self.state.lock();
                let deadline = self.pass(&mut state, &mut tasks);
                for (id, token) in state.machines.take_due() {
                    tasks.spawn(self.clone().serve(id, token));
                }
                (deadline, state.pending.len() + state.machines.spares().count())
            };
            self.passed.notify_one();
            while let Some(ended) = tasks.try_join_next() {
                pass_on_panic(ended);
            }
            let pause = PAUSE_PER_ITEM * items.try_into().unwrap_or(u32::MAX);
            if pause >= Duration::from_millis(2) {
                tokio::time::sleep(pause).await;
            }
            let deadline = deadline.unwrap_or_else(|| Instant::now() + self.settings.sweep_interval.0);
            let _ = tokio::time::timeout_at(deadline, self.changed.notified()).await;
        }
    }

    /// Returns when a plan may next differ, if nothing else changes.
    fn pass(self: &Arc<Self>, state: &mut State, tasks: &mut JoinSet<()>) -> Option<Instant> {
        if !state.is_settled {
            let is_asking = state.machines.spares().any(|spare| spare.stage == Stage::Asking);
            if state.adopted_at.is_none() || is_asking || !state.catalog.is_loaded() {
                return None;
            }
            state.is_settled = true;
            state.doubt_earlier_launches(&self.settings);
            self.revision.send_replace(());
        }
        let now = Instant::now();
        state.shortages.expire(now);
        state.restart.expire(now);
        state.restart.forget_known(&state.machines);
        state.keep_spares_for_returning_pods(now);
        let demands = state.queue.demands();
        let plan = plan::plan(self.snapshot(state, demands, now));
        for step in plan.steps {
            self.execute(step, state, tasks);
        }
        state.queue.tell(plan.waits);
        state.problems = plan.problems;

        let hosts_due = state.hosts.listing_due(plan.wants_hosts, self.settings.sweep_interval.0);
        if hosts_due.is_some_and(|due| due <= Instant::now()) {
            state.hosts.begin_listing();
            let shared = self.clone();
            tasks.spawn(async move { shared.list_hosts().await });
        }
        let bucket = self.cloud.gate.bucket(action::RUN_INSTANCES);
        let next_call = match state.next_launch > now {
            true => state.next_launch,
            false => now + bucket.time_until(bucket.available() + 1).max(Duration::from_millis(1)),
        };
        // The ages of members and hosts are left to the pass that follows each sweep.
        let kept = state.machines.spares().map(|spare| spare.kept_until);
        let deadlines = state.shortages.deadlines().chain(state.restart.deadlines()).chain(kept).chain(hosts_due);
        deadlines.chain(plan.wants_calls.then_some(next_call)).filter(|deadline| *deadline > now).min()
    }

    fn snapshot<'a>(&self, state: &'a State, demands: Vec<Demand>, now: Instant) -> Snapshot<'a> {
        let mut used: BTreeMap<&str, Counts> =
            state.machines.by_class().iter().map(|(class, counts)| (class.as_str(), *counts)).collect();
        let launching = state.launches.values().map(|launch| (&launch.template.marks.class, launch.count));
        let doubts = state.doubts.values().map(|doubt| (&doubt.class, doubt.count));
        for (class, count) in launching.chain(doubts).chain(state.restart.unlisted()) {
            used.entry(class).or_default().all += count;
        }
        let room = |cap: u32, class: Option<&str>| {
            let counted = used.iter().filter(|(name, _)| class.is_none_or(|class| class == **name));
            counted.fold(Room { now: cap.into(), soon: cap.into() }, |room, (_, counts)| Room {
                now: room.now - i64::from(counts.all),
                soon: room.soon - i64::from(counts.all - counts.ending),
            })
        };
        let class_room = state.catalog.classes.iter().filter_map(|(name, class)| {
            Some((name.as_str(), room(class.spec.as_ref().ok()?.max_instances?, Some(name))))
        });
        Snapshot {
            now,
            demands,
            pools: state.catalog.pools().collect(),
            spares: state.machines.spares().collect(),
            launches: state.launches.values().collect(),
            room: room(self.settings.max_instances, None),
            class_room: class_room.collect(),
            calls: if state.next_launch > now { 0 } else { self.cloud.gate.bucket(action::RUN_INSTANCES).available() },
            batch_size: state.batch_size,
            shortages: &state.shortages,
            zones: &state.catalog.zones,
            load: state.machines.by_subnet().clone(),
            hosts: state.hosts.snapshot(&self.clock),
            hosts_are_fresh: state.hosts.are_fresh(),
            allocations: state.hosts.allocations.values().collect(),
        }
    }

    fn execute(self: &Arc<Self>, step: Step, state: &mut State, tasks: &mut JoinSet<()>) {
        let shared = self.clone();
        match step {
            Step::Assign(demand, id) => {
                let (Some(waiter), Some(machine)) = (state.queue.pop(demand), state.machines.get(&id)) else { return };
                let source = Source::of(machine, waiter.since);
                let hold = Hold { pod: Some(waiter.pod), is_attended: true, ..Hold::default() };
                state.machines.set_role(&id, Role::Held(hold));
                waiter.turn.send_replace(Turn::Assigned(id, source));
            }
            Step::Start(id) => state.machines.set_stage(&id, Stage::Starting, |spare| spare.for_pods = true),
            Step::Prepare(id, images) => state.machines.set_stage(&id, Stage::Preparing, |spare| spare.images = images),
            Step::Stop(id) => state.machines.set_stage(&id, Stage::Stopping, |_| {}),
            Step::Terminate(id, why) => state.machines.end(&id, why),
            Step::Launch(launch) => {
                self.cloud.gate.bucket(action::RUN_INSTANCES).take();
                if launch.for_pods && launch.count >= BURST {
                    state.next_launch = Instant::now() + LONGEST_BURST_PAUSE.min(BURST_PAUSE_PER_POD * launch.count);
                }
                let token = state.next_token(&self.settings, &launch.template.marks);
                state.launches.insert(token.clone(), launch.clone());
                tasks.spawn(async move { shared.launch(token, launch).await });
            }
            Step::Allocate(allocation) => {
                let token = state.next_token(&self.settings, &allocation.marks());
                state.hosts.allocations.insert(token.clone(), allocation.clone());
                tasks.spawn(async move { shared.allocate_host(token, allocation).await });
            }
            Step::Release(id) => {
                hosts::set_aside(&mut state.shortages, &id);
                tasks.spawn(async move { shared.release_host(id).await });
            }
        }
    }
}
