//! The instances that are kept after their pods have failed, and when they give way.

use std::time::Duration;

use provider_core::InstanceId;

use super::instances::ManagedInstance;
use super::offerings::REFUSED_FOR;
use super::planner::{Demand, Wait};
use super::state::Model;
use super::termination::Trigger;
use crate::ec2::Instance;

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
                "SubnetFull" if may_guess => {
                    let is_there =
                        |it: &Instance| it.subnet.as_ref().is_some_and(|it| requirements.subnets.contains(it));
                    kept.filter(|it| is_there(&it.observed)).take(unserved).collect()
                }
                "QuotaExceeded" if may_guess => {
                    let is_of = |it: &Instance, name| quota_of(name) == quota_of(&it.instance_type);
                    let shares = |it: &Instance| {
                        requirements.markets.contains(&it.market)
                            && requirements.all_types().any(|own| is_of(it, &own.name))
                    };
                    kept.filter(|it| shares(&it.observed)).take(unserved).collect()
                }
                _ => Vec::new(),
            };
            for id in going.into_iter().map(|it| it.observed.id.clone()).collect::<Vec<_>>() {
                self.next_giving_way = self.now + 2 * REFUSED_FOR;
                self.terminate(&id, Trigger::Unneeded(WHY));
            }
        }
    }
}

/// EC2 has one quota of vCPUs for the standard families, and one for each other kind.
fn quota_of(instance_type: &str) -> &str {
    let others = [
        ("dl", "DL"),
        ("hpc", "HPC"),
        ("inf", "Inf"),
        ("mac", "Mac"),
        ("trn", "Trn"),
        ("vt", "G"),
        ("g", "G"),
        ("f", "F"),
        ("p", "P"),
        ("u", "U"),
        ("x", "X"),
    ];
    others.into_iter().find(|(prefix, _)| instance_type.starts_with(prefix)).map_or("Standard", |(_, quota)| quota)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_standard_instance_frees_no_quota_for_an_accelerated_one() {
        let quotas = ["t3.small", "i4i.large", "inf2.xlarge", "g5.xlarge", "vt1.3xlarge", "p5.48xlarge"].map(quota_of);
        assert_eq!(quotas, ["Standard", "Standard", "Inf", "G", "G", "P"]);
    }
}
