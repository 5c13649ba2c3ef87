//! Decides which instance goes to which pod, and what is launched, stopped or terminated.

mod budgets;
mod placing;
mod pods;
mod pools;
mod ranking;
mod state;
#[cfg(test)]
mod tests;
mod types;
mod zones;

use state::Planner;
pub use types::*;

/// Pods first, then caps, then pools; what is left over is terminated.
pub fn plan(snapshot: Snapshot) -> Plan {
    let mut planner = Planner::new(snapshot);
    planner.count_launches();
    planner.serve_pods();
    planner.enforce_caps();
    for pool in planner.snapshot.pools.clone() {
        planner.keep_pool(pool);
    }
    let now = planner.snapshot.now;
    for unclaimed in std::mem::take(&mut planner.supply).into_iter().filter_map(|supply| supply.unclaimed) {
        if unclaimed.stage != Stage::Adopting && unclaimed.kept_until <= now {
            planner.terminate(unclaimed, "no pod or pool needs it");
        }
    }
    planner.release_hosts();
    planner.plan
}
