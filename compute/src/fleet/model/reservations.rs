//! The capacity reservations that classes name.

use std::collections::BTreeSet;

use provider_core::CapacityReservationId;
use provider_core::cloud::CloudError;

use super::effects::Effect;
use super::state::Model;
use crate::ec2::{CapacityReservation, explain};

impl Model {
    pub fn named_reservations(&self) -> BTreeSet<CapacityReservationId> {
        let specs = self.catalog.classes.values().filter_map(|class| class.spec.as_ref().ok());
        specs.flat_map(|spec| spec.capacity_reservations.clone()).collect()
    }

    pub fn has_unasked_reservation(&self) -> bool {
        self.named_reservations().iter().any(|id| !self.reservations.contains_key(id))
    }

    /// After an error, launches go on with what was known, or without a reservation.
    pub fn reservations_listed(
        &mut self,
        asked: BTreeSet<CapacityReservationId>,
        result: Result<Vec<CapacityReservation>, CloudError>,
    ) {
        self.effects.extend(result.as_ref().err().map(|error| Effect::Warn(explain(error))));
        let found = |id: &CapacityReservationId| match &result {
            Ok(listed) => listed.iter().find(|reservation| reservation.id == *id).cloned(),
            Err(_) => self.reservations.get(id).cloned().flatten(),
        };
        self.reservations = asked.into_iter().map(|id| (id.clone(), found(&id))).collect();
    }
}
