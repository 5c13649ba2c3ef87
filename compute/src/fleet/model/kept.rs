//! The instances that are kept after their pods have failed, and when they give way.

use std::time::Duration;

use provider_core::InstanceId;

use super::instances::ManagedInstance;
use super::offerings::REFUSED_FOR;
use super::planner::{Demand, Wait};
use super::state::Model;
use super::termination::Trigger;

const WHY: &str = "a waiting pod needs its room";

impl Model {
    pub fn keep(&mut self, id: &InstanceId, length: Duration) {
        self.instances.edit_claim(id, |claim| claim.kept_until = Some(self.now + length));
    }

    pub fn is_kept(&self, id: &InstanceId) -> bool {
        self.instances.get(id).is_some_and(ManagedInstance::is_kept)
    }

    /// Those with the least time left come first.
    pub(super) fn kept_in_order(&self) -> Vec<&ManagedInstance> {
        let mut kept: Vec<_> = self.instances.kept().collect();
        kept.sort_by_key(|instance| instance.claim().and_then(|claim| claim.kept_until));
        kept
    }

    /// The planner sees to caps. How much a budget, a quota or a host lacks is not known, so these go step by step.
    pub(super) fn give_way(&mut self, demands: &[Demand], waits: &[Wait]) {
        let may_guess = self.now >= self.next_giving_way;
        for (Demand { requirements, pods, .. }, wait) in demands.iter().zip(waits) {
            let Some(why) = wait.blocked.as_ref().filter(|_| self.instances.kept().next().is_some()) else { continue };
            let is_of_class = |it: &&ManagedInstance| it.owner.class == requirements.class();
            let (kept, unserved) = (self.kept_in_order().into_iter(), pods.saturating_sub(wait.served) as usize);
            let going: Vec<_> = match &*why.cause.reason {
                "BudgetExceeded" if wait.fits_budget_alone => {
                    let namespace = requirements.budget.as_ref().map(|budget| &budget.namespace);
                    let is_theirs = |it: &&ManagedInstance| is_of_class(it) && it.namespace.as_ref() == namespace;
                    let is_under_way = self.instances.iter().filter(is_theirs).any(ManagedInstance::is_terminating);
                    kept.filter(is_theirs).take((!is_under_way).into()).collect()
                }
                "NoFreeHost" if may_guess => kept.filter(is_of_class).take(unserved).collect(),
                "QuotaExceeded" | "SubnetFull" if may_guess => kept.take(unserved).collect(),
                _ => Vec::new(),
            };
            for id in going.into_iter().map(|it| it.observed.id.clone()).collect::<Vec<_>>() {
                self.next_giving_way = self.now + 2 * REFUSED_FOR;
                self.terminate(&id, Trigger::Unneeded(WHY));
            }
        }
    }
}
