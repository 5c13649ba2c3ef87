//! What becomes of the pod when its instance is about to end or reboot.

use vm_agent_proto::v1::{Container, ContainerKind};

use super::pod::PodModel;
use crate::metadata::{Notice, Notices};
use crate::state::record::Cause;
use crate::time::{Nanos, SECOND, seconds};

/// Left after an interrupted pod's grace period, for the kill, the last status and the logs.
const INTERRUPTION_MARGIN: Nanos = 15 * SECOND;
/// How long before a scheduled event, and its own grace period, a pod is evicted; and stopped, if it is still there.
const EVICTION_LEAD: Nanos = 3600 * SECOND;
const STOP_LEAD: Nanos = 300 * SECOND;
/// EC2 cuts the power four minutes into a reboot. The agent's unit waits a little longer than this.
const LONGEST_SHUTDOWN_GRACE: Nanos = 180 * SECOND;

impl PodModel {
    pub fn at_risk(&self) -> Option<&Cause> {
        self.disruption.notices.risk()
    }

    pub(super) fn take_notices(&mut self, notices: Notices) {
        let before = std::mem::replace(&mut self.disruption.notices, notices.clone());
        if let Some(Notice { cause, time }) = notices.spot {
            self.interrupt(cause, time.saturating_sub(INTERRUPTION_MARGIN));
        }
        if let Some(notice) = notices.scheduled.filter(|notice| before.scheduled.as_ref() != Some(notice)) {
            self.event(true, "", notice.cause);
        }
        if let Some(cause) = notices.rebalance.filter(|_| before.rebalance.is_none()) {
            self.event(true, "", cause);
        }
    }

    pub(super) fn advance_maintenance(&mut self) {
        let Some(notice) = self.disruption.notices.scheduled.clone().filter(|_| self.spec.generation > 0) else {
            return;
        };
        if self.reached(self.ahead_of(&notice, EVICTION_LEAD)) && self.reached(self.ahead_of(&notice, STOP_LEAD)) {
            // The date is only the earliest, so the pod gets all of its grace period.
            self.interrupt(notice.cause, Nanos::MAX);
        }
    }

    /// Why the controller should evict the pod now.
    pub(super) fn eviction(&self) -> Option<&Cause> {
        let notice = self.disruption.notices.scheduled.as_ref()?;
        (self.now >= self.ahead_of(notice, EVICTION_LEAD)).then_some(&notice.cause)
    }

    fn ahead_of(&self, notice: &Notice, lead: Nanos) -> Nanos {
        notice.time.saturating_sub(lead).saturating_sub(seconds(self.spec.termination_grace_seconds))
    }

    /// The instance may come back, so the pod ends only if a container that is cut short cannot run again.
    pub(super) fn shut_down(&mut self) {
        let grace_ends = self.now + seconds(self.spec.termination_grace_seconds).min(LONGEST_SHUTDOWN_GRACE);
        self.disruption.shutdown_by.get_or_insert(grace_ends);
        if self.record.pod_uid.is_none() || self.record.stop_by.is_some() {
            return;
        }
        let is_lost = |container: &Container| {
            container.kind() != ContainerKind::Ephemeral
                && self.runs_once(container)
                && self.history(&container.name).is_active()
        };
        if self.spec.containers.iter().any(is_lost) {
            // A kubelet's words.
            let message = "Pod was terminated in response to imminent node shutdown.";
            self.interrupt(Cause::new("Terminated", message), grace_ends);
        } else {
            self.event(true, "", shutting_down());
        }
    }

    /// Ends the pod through no fault of its own, with its grace period if that ends by `latest`.
    fn interrupt(&mut self, cause: Cause, latest: Nanos) {
        if self.record.finished || self.record.interruption.as_ref() == Some(&cause) {
            return;
        }
        if self.record.pod_uid.is_some() {
            self.stop_by(latest.min(self.now + seconds(self.spec.termination_grace_seconds)));
        }
        if self.record.interruption.is_none() {
            self.record.interruption = Some(cause.clone());
            self.event(true, "", cause);
        }
    }
}

pub(super) fn shutting_down() -> Cause {
    Cause::new("InstanceShutdown", "The pod's instance is shutting down. If it boots again, so do the containers")
}
