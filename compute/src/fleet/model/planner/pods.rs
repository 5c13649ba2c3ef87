//! Serves the waiting pods, within the caps.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use provider_core::pod::{Cause, PodEvent};

use super::state::{Planner, within};
use super::types::{Plan, Snapshot, Stage, Step, Unclaimed, Wait};
use crate::class::Requirements;

impl Planner<'_> {
    pub fn serve_pods(&mut self) {
        let demands = self.snapshot.demands.clone();
        self.plan.waits = vec![Wait::default(); demands.len()];
        // Large and zonal pods choose first, or another could take the only instance that they can use.
        let mut by_size: Vec<_> = demands.iter().enumerate().collect();
        by_size.sort_by_key(|(_, it)| {
            (
                it.group.unwrap_or(u64::MAX),
                Reverse((it.priority, it.requirements.size())),
                it.requirements.subnets.len(),
            )
        });
        let mut unmet = vec![0; demands.len()];
        for (index, demand) in by_size {
            unmet[index] = self.take_supply(index, &demand.requirements, demand.pods);
        }
        self.hold_incomplete_groups(&unmet);
        // Calls are few. Pods whose instances are booting must not keep their like ahead of those that have none.
        let mut by_turn: Vec<_> = demands.iter().enumerate().filter(|(index, _)| unmet[*index] > 0).collect();
        by_turn.sort_by_key(|(index, it)| {
            (it.group.unwrap_or(u64::MAX), Reverse(it.priority), it.tickets.get((it.pods - unmet[*index]) as usize))
        });
        for (index, demand) in by_turn {
            let (served, blocked) = self.launch_for_pods(&demand.requirements, unmet[index]);
            self.plan.waits[index].served += served;
            self.plan.waits[index].blocked = blocked;
            self.plan.waits[index].fits_budget_alone = self.snapshot.fits_budget_alone(&demand.requirements);
        }
    }

    /// A ready instance stays unclaimed, and nobody else's, until all of its group are ready.
    fn hold_incomplete_groups(&mut self, unmet: &[u32]) {
        let (demands, Plan { steps, waits, .. }) = (&self.snapshot.demands, &mut self.plan);
        let waiting = (0..demands.len()).filter(|index| unmet[*index] > 0 || waits[*index].served > 0);
        let incomplete: BTreeSet<_> = waiting.filter_map(|index| demands[index].group).collect();
        steps.retain(|step| match step {
            Step::Assign(index, _) if demands[*index].group.is_some_and(|group| incomplete.contains(&group)) => {
                waits[*index].served += 1;
                false
            }
            _ => true,
        });
    }

    /// Returns how many of the pods are left without.
    fn take_supply(&mut self, index: usize, requirements: &Requirements, mut pods: u32) -> u32 {
        let Self { snapshot, supply, plan, .. } = self;
        supply.sort_by_key(|supply| (supply.rank(), !requirements.is_preferred(&supply.offering.subnet)));
        supply.retain(|supply| {
            let cannot_start =
                || supply.stage == Stage::Stopped && snapshot.insufficient_capacity(supply.offering).is_some();
            if pods == 0
                || supply.rank().is_none()
                || !requirements.accepts(supply.spec_hash, supply.offering)
                || cannot_start()
                || snapshot.affordable(requirements, supply.offering) == 0
            {
                return true;
            }
            pods -= 1;
            snapshot.spend(requirements, supply.offering, 1);
            match (supply.unclaimed, supply.stage) {
                (Some(unclaimed), Stage::Ready | Stage::Preparing) => {
                    plan.steps.push(Step::Assign(index, unclaimed.id.clone()));
                    return false;
                }
                (Some(unclaimed), Stage::Stopped) => plan.steps.push(Step::Start(unclaimed.id.clone())),
                _ => {}
            }
            let wait = &mut plan.waits[index];
            wait.served += 1;
            wait.last_error = wait.last_error.take().or_else(|| supply.last_error.cloned());
            false
        });
        pods
    }

    /// Returns for how many pods an instance is on its way, and why not for the others.
    fn launch_for_pods(&mut self, requirements: &Requirements, pods: u32) -> (u32, Option<PodEvent>) {
        let (wanted, held_back) = self.launchable(requirements, pods);
        // Those that the budget leaves out have no claim on room under a cap.
        let offerings =
            requirements.budget.as_ref().and_then(|_| self.snapshot.offerings(requirements, &self.snapshot.load).ok());
        let affordable = offerings.iter().flatten().map(|it| self.snapshot.affordable(requirements, it)).max();
        let over_budget = affordable.filter(|affordable| *affordable < wanted);
        let wanted = over_budget.unwrap_or(wanted);
        let class_headroom = self.snapshot.class_headroom.get(requirements.class()).copied();
        let class_allows = class_headroom.map_or(wanted, |room| within(wanted, room.now));
        let allowed = within(class_allows, self.snapshot.headroom.now);
        let (served, unplaced) = self.place(requirements, allowed, None);

        // The others keep a claim on the room that evictions make, so that no pool takes it.
        let waiting = i64::from(wanted - allowed);
        let mut claim = waiting;
        if let Some(room) = self.snapshot.class_headroom.get_mut(requirements.class()) {
            room.soon -= waiting;
            claim = (waiting + self.evict(Some(requirements.class()))).max(0);
        }
        self.snapshot.headroom.soon -= claim;

        let capped = (allowed < wanted).then(|| cap_reached(requirements.class(), allowed == class_allows));
        let problem = unplaced.or(held_back.map(PodEvent::warning));
        let over_budget = over_budget.and_then(|_| self.snapshot.over_budget(requirements, &offerings?));
        // One namespace's budget is no fault of the class.
        if let Some(problem) = problem.as_ref().filter(|it| it.cause.reason != "BudgetExceeded") {
            self.plan.problems.insert(requirements.class().into(), problem.cause.clone());
        }
        (served, problem.or(capped.or(over_budget).map(PodEvent::warning)))
    }

    pub fn enforce_caps(&mut self) {
        for class in self.snapshot.class_headroom.keys().copied().collect::<Vec<_>>() {
            self.evict(Some(class));
        }
        self.evict(None);
    }

    /// Terminates unclaimed and then kept instances until the cap of a class, or the global one, will hold. Returns the room still missing,
    /// as a negative number.
    fn evict(&mut self, class: Option<&str>) -> i64 {
        let soon = |snapshot: &Snapshot| {
            class.and_then(|class| snapshot.class_headroom.get(class)).unwrap_or(&snapshot.headroom).soon
        };
        let can_go = |unclaimed: &Unclaimed| {
            unclaimed.stage != Stage::Adopting && class.is_none_or(|class| unclaimed.class == class)
        };
        while soon(&self.snapshot) < 0
            && let Some(index) = self.supply.iter().rposition(|supply| supply.unclaimed.is_some_and(can_go))
            && let Some(unclaimed) = self.supply.remove(index).unclaimed
        {
            self.terminate(unclaimed, "a cap on instances leaves no room for it");
        }
        while soon(&self.snapshot) < 0
            && let Some(index) = self.snapshot.kept.iter().position(|(_, own)| class.is_none_or(|class| class == *own))
        {
            let (id, class) = self.snapshot.kept.remove(index);
            self.plan.steps.push(Step::Terminate(id.clone(), "its pod has failed, and a cap leaves no room for it"));
            self.change_headroom(class, |room| room.soon += 1);
        }
        soon(&self.snapshot).min(0)
    }
}

fn cap_reached(class: &str, by_class: bool) -> Cause {
    let message = match by_class {
        true => format!("InstanceClass {class} has as many instances as its spec.maxInstances allows"),
        false => "there are as many instances as the setting maxInstances allows".into(),
    };
    Cause::new("InstanceCapReached", message)
}
