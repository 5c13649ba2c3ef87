//! Takes in what EC2 and the agents say of an instance, from its boot to its end.

use std::time::Duration;

use provider_core::InstanceId;
use provider_core::pod::Cause;
use vm_agent_proto::v1::Description;

use super::effects::Effect;
use super::instances::{Claim, ClaimState, Role};
use super::offerings::Offering;
use super::planner::Stage;
use super::state::Model;
use super::termination::Trigger;
use crate::ec2::{Instance, InstanceState, StateReason};

/// For this long after a start or a stop, EC2 may still report the state before it.
const STALE_FOR: Duration = Duration::from_mins(1);

pub fn with_reason(what: &str, instance: &Instance) -> String {
    if instance.state_reason.is_empty() { what.into() } else { format!("{what} ({})", instance.state_reason) }
}

impl Model {
    /// Takes in what EC2 says of an instance that we know, or that it says nothing.
    pub fn observe(&mut self, id: &InstanceId, seen: Option<&Instance>) {
        seen.into_iter().for_each(|seen| self.meter_seen(seen));
        let Some(instance) = self.instances.get(id) else { return };
        let seen = match seen {
            None if instance.is_new(self.now) => return,
            None => return self.lose(id, "is no longer known to EC2", StateReason::Other),
            Some(seen) if seen.state.is_final() => {
                return self.lose(id, &with_reason("was terminated", seen), StateReason::of(seen));
            }
            Some(seen) => seen,
        };
        let is_off = matches!(seen.state, InstanceState::Stopping | InstanceState::Stopped);
        let stage = instance.unclaimed().map(|unclaimed| unclaimed.stage);
        let is_unexpected = match stage {
            Some(Stage::Starting | Stage::Stopping) => false,
            Some(Stage::Stopped) => !is_off,
            Some(_) | None => is_off,
        };
        if is_unexpected && instance.switched_at.is_some_and(|time| self.now < time + STALE_FOR) {
            return;
        }
        self.instances.edit(id, |instance| {
            let observed = &mut instance.observed;
            (observed.state, observed.state_reason) = (seen.state, seen.state_reason.clone());
            observed.ip = seen.ip.or(observed.ip);
            observed.interface = seen.interface.clone().or(observed.interface.take());
            if !seen.volumes.is_empty() {
                observed.volumes = seen.volumes.clone();
            }
        });
        if is_unexpected && stage == Some(Stage::Booting) {
            self.boot_failed(id, &with_reason("stopped", seen), StateReason::of(seen));
        } else if is_unexpected {
            self.terminate(id, Trigger::Unneeded("someone else stopped or started it"));
        }
    }

    fn lose(&mut self, id: &InstanceId, what: &str, reason: StateReason) {
        let booting = self.instances.get(id).and_then(|it| it.unclaimed()).filter(|it| it.stage == Stage::Booting);
        match (booting.map(|it| it.offering.clone()), reason) {
            (Some(offering), StateReason::InsufficientCapacity) => {
                self.mark_insufficient_capacity(&offering, &format!("instance {id} {what}"));
            }
            (Some(_), _) => self.count_boot_failure(id, &format!("{what} while booting"), reason),
            (None, _) => {}
        }
        if reason == StateReason::InsufficientCapacity {
            self.spot_interrupted(id);
        }
        self.mark_terminated(id, what);
    }

    pub fn mark_terminated(&mut self, id: &InstanceId, what: &str) {
        self.ledger.end(id.as_str(), self.wall_time, self.wall_time);
        if let Some(instance) = self.instances.remove(id, format!("instance {id} {what}")) {
            self.unavailable.ended(&instance.owner.spec_hash, id);
        }
    }

    pub fn boot_failed(&mut self, id: &InstanceId, why: &str, reason: StateReason) {
        self.count_boot_failure(id, why, reason);
        self.terminate(id, Trigger::Unneeded("it did not boot"));
    }

    pub fn would_report_boot_failure(&self, id: &InstanceId) -> bool {
        self.instances.get(id).is_some_and(|it| {
            let earlier = self.unavailable.boot_failure(&it.owner.spec_hash);
            earlier.is_none_or(|failure| !failure.covers(it.switched_at.unwrap_or(it.known_since)))
        })
    }

    pub(super) fn count_boot_failure(&mut self, id: &InstanceId, why: &str, reason: StateReason) {
        let Some(instance) = self.instances.get(id) else { return };
        let (owner, began) = (&instance.owner, instance.switched_at.unwrap_or(instance.known_since));
        let why = match reason {
            StateReason::UnusableKmsKey => format!(
                "{why}. Check that the controller may use the KMS key of its volumes (`node-agent iam-policy --kms-key`), \
                 and for Spot that the role AWSServiceRoleForEC2Spot has a grant on it"
            ),
            _ => format!(
                "{why}. Check the image, userData and bootTimeout of InstanceClass {}, and that the agent's port can be \
                 reached",
                owner.class
            ),
        };
        self.effects.extend(self.unavailable.boot_failed(owner, id, began, &why, self.now).map(Effect::Warn));
    }

    pub fn boot_timeout(&self, id: &InstanceId) -> Duration {
        let resolved =
            self.instances.get(id).and_then(|it| self.catalog.resolved(&it.owner.class, &it.owner.node).ok());
        // Without its class it is surplus, and the planner terminates it.
        resolved.map_or(Duration::from_mins(30), |resolved| resolved.boot_timeout())
    }

    pub fn agent_answered(&mut self) {
        self.last_answer = Some(self.now);
    }

    /// The agent of an unclaimed instance has said whether it has a pod.
    pub fn agent_described(&mut self, id: &InstanceId, description: Description) {
        self.instances.edit(id, |instance| {
            instance.ready_since.get_or_insert(self.now);
            self.unavailable.booted(&instance.owner.spec_hash);
        });
        if description.pod_uid.is_empty() {
            return self.instances.set_stage(id, Stage::Ready, |it| it.images = description.pulled_images);
        }
        self.instances.set_role(id, Role::Claimed(Claim::new(description.pod_uid.parse().ok(), ClaimState::Reported)));
        self.effects.extend([Effect::WakeAllPods, Effect::CollectGarbage]);
    }

    pub fn set_stage(&mut self, id: &InstanceId, stage: Stage) {
        self.instances.set_stage(id, stage, |_| {});
    }

    /// We have started or stopped it.
    pub fn switched(&mut self, id: &InstanceId, state: InstanceState, stage: Stage) {
        self.instances
            .edit(id, |it| (it.observed.state, it.switched_at, it.ready_since) = (state, Some(self.now), None));
        if state == InstanceState::Pending {
            self.meter_start(id);
        }
        self.set_stage(id, stage);
    }

    pub fn start_lacked_capacity(&mut self, id: &InstanceId, offering: &Offering, code: &str) {
        self.mark_insufficient_capacity(offering, code);
        self.set_stage(id, Stage::Stopped);
    }

    /// Shows a pool member's error in the status of its class.
    pub fn set_pool_error(&mut self, id: &InstanceId, error: Option<Cause>) {
        if let Some(class) = self.instances.get(id).and_then(|it| self.catalog.classes.get_mut(&it.owner.class)) {
            class.pool_error = error;
        }
    }
}
