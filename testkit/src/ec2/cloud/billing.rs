//! The account's own meter, for all that calls have launched or allocated.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::Cloud;
use crate::ec2::{InstanceState, catalog, prices};

const LEAST_BILLED_HOURS: f64 = 1.0 / 60.0;

#[derive(Default)]
pub(super) struct Billing {
    paid: BTreeMap<String, f64>,
    /// By resource: its hourly price, since when, and the fewest hours that are billed.
    running: BTreeMap<String, (f64, Instant, f64)>,
}

impl Billing {
    pub fn start(&mut self, id: &str, hourly: f64, least_hours: f64, now: Instant) {
        self.running.entry(id.to_owned()).or_insert((hourly, now, least_hours));
    }

    pub fn stop(&mut self, id: &str, now: Instant) {
        if let Some((hourly, since, least_hours)) = self.running.remove(id) {
            *self.paid.entry(id.to_owned()).or_default() += hourly * hours(since, now).max(least_hours);
        }
    }
}

fn hours(since: Instant, now: Instant) -> f64 {
    (now - since).as_secs_f64() / 3600.0
}

impl Cloud {
    pub fn bill(&self) -> BTreeMap<String, f64> {
        let mut bill = self.billing.paid.clone();
        for (id, (hourly, since, _)) in &self.billing.running {
            *bill.entry(id.clone()).or_default() += hourly * hours(*since, self.now);
        }
        bill
    }

    /// Follows a launch or a change of state.
    pub(super) fn bill_instance(&mut self, id: &str) {
        let Some(instance) = self.all.instances.get(id).filter(|instance| !instance.seeded) else { return };
        if matches!(instance.state, InstanceState::Pending | InstanceState::Running) && instance.host_id.is_none() {
            let hourly = prices::instance(&catalog::TYPES[&instance.instance_type], instance.market, &instance.zone);
            self.billing.start(id, hourly, LEAST_BILLED_HOURS, self.now);
        } else {
            self.billing.stop(id, self.now);
        }
        for volume in instance.volumes.values().filter_map(|id| self.all.volumes.get(id)).filter(|it| !it.standalone) {
            let hourly = prices::volume(&volume.spec.volume_type, volume.spec.size_gib);
            match instance.state.is_live() {
                true => self.billing.start(&volume.id, hourly, LEAST_BILLED_HOURS, self.now),
                false => self.billing.stop(&volume.id, self.now),
            }
        }
    }
}
