//! What the planner keeps while it makes one plan.

use std::collections::{BTreeMap, BTreeSet};

use provider_core::pod::Cause;

use super::types::{Headroom, Plan, Snapshot, Stage, Step, Unclaimed};
use crate::fleet::model::offerings::Offering;

/// An instance that no pod has, or one that a launch will bring.
#[derive(Clone, Copy)]
pub struct Supply<'a> {
    pub unclaimed: Option<&'a Unclaimed>,
    pub spec_hash: &'a str,
    pub offering: &'a Offering,
    pub stage: Stage,
    for_pods: bool,
    pub last_error: Option<&'a Cause>,
}

impl Supply<'_> {
    /// Lower is sooner; `None` if a pod cannot have it.
    pub fn rank(&self) -> Option<u8> {
        match self.stage {
            Stage::Ready => Some(0),
            Stage::Preparing => Some(1),
            Stage::Starting | Stage::Booting if self.for_pods => Some(2),
            Stage::Stopped => Some(3),
            Stage::Adopting | Stage::Starting | Stage::Booting => Some(4),
            Stage::Unreachable | Stage::Stopping => None,
        }
    }
}

pub struct Planner<'a> {
    pub snapshot: Snapshot<'a>,
    /// What has not been given a use yet.
    pub supply: Vec<Supply<'a>>,
    /// The launch specs of the instances that are booting or being launched.
    pub booting: BTreeSet<String>,
    /// By class, the hosts that are on their way and that nothing counts on yet.
    pub coming_hosts: BTreeMap<String, u32>,
    pub plan: Plan,
}

impl<'a> Planner<'a> {
    pub fn new(snapshot: Snapshot<'a>) -> Self {
        let unclaimed = snapshot.unclaimed.iter().map(|&unclaimed| {
            let Unclaimed { spec_hash, offering, stage, for_pods, .. } = unclaimed;
            Supply {
                unclaimed: Some(unclaimed),
                spec_hash,
                offering,
                stage: *stage,
                for_pods: *for_pods,
                last_error: None,
            }
        });
        let launched = snapshot.launches.iter().flat_map(|&launch| {
            let (spec_hash, offering, last_error) =
                (launch.launch_spec.spec_hash(), &launch.offering, launch.last_error.as_ref());
            let supply = Supply {
                unclaimed: None,
                spec_hash,
                offering,
                stage: Stage::Booting,
                for_pods: launch.for_pods,
                last_error,
            };
            std::iter::repeat_n(supply, launch.count as usize)
        });
        let mut supply: Vec<_> = unclaimed.chain(launched).collect();
        supply.sort_by_key(Supply::rank);
        let booting = supply.iter().filter(|it| it.stage == Stage::Booting).map(|it| it.spec_hash.to_owned()).collect();
        Self { snapshot, supply, booting, coming_hosts: BTreeMap::new(), plan: Plan::default() }
    }

    pub fn terminate(&mut self, unclaimed: &Unclaimed, why: &'static str) {
        self.plan.steps.push(Step::Terminate(unclaimed.id.clone(), why));
        self.change_headroom(&unclaimed.class, |room| room.soon += 1);
    }

    pub fn change_headroom(&mut self, class: &str, change: impl Fn(&mut Headroom)) {
        change(&mut self.snapshot.headroom);
        self.snapshot.class_headroom.get_mut(class).map(change);
    }
}

pub fn within(count: u32, room: i64) -> u32 {
    count.min(room.max(0).try_into().unwrap_or(u32::MAX))
}
