//! What all containers need before any may start.

use super::messages::Effect;
use super::pod::PodModel;
use super::progress::Sandbox;
use crate::state::record::Cause;
use crate::time::{MILLISECOND, Nanos, SECOND};

/// How long the first start waits for Service rules. Without them, a program's first connection may fail.
const SERVICES_TIMEOUT: Nanos = 500 * MILLISECOND;
const FIRST_RETRY: Nanos = 500 * MILLISECOND;
const LONGEST_RETRY: Nanos = 30 * SECOND;

impl PodModel {
    pub(super) fn advance_sandbox(&mut self) {
        if self.spec.generation == 0 {
            return;
        }
        self.sandbox.services_due.get_or_insert(self.now + SERVICES_TIMEOUT);
        // Volumes are still updated during the grace period: a token may run out.
        let wanted = self.record.stop_by.is_none() || self.is_active();
        if wanted
            && !self.sandbox.syncing
            && (self.sandbox.tried != self.spec.generation
                || self.sandbox.problem.is_some() && self.reached(self.sandbox.retry_at))
        {
            self.sandbox.syncing = true;
            self.plan.effects.push(Effect::SyncSandbox);
        }
    }

    /// Whether a container that starts now finds all that the spec promises.
    pub(super) fn sandbox_allows_start(&mut self) -> bool {
        let Sandbox { ready, syncing, tried, services_arrived, services_due, .. } = self.sandbox;
        ready
            && !syncing
            && tried == self.spec.generation
            && self.sandbox.problem.is_none()
            && (services_arrived || services_due.is_some_and(|due| self.reached(due)))
    }

    pub(super) fn sandbox_synced(&mut self, generation: u64, result: Result<(), Cause>) {
        let sandbox = &mut self.sandbox;
        (sandbox.syncing, sandbox.tried, sandbox.problem) = (false, generation, result.err());
        if let Some(problem) = sandbox.problem.clone() {
            sandbox.retry_after = (sandbox.retry_after * 2).clamp(FIRST_RETRY, LONGEST_RETRY);
            sandbox.retry_at = self.now + sandbox.retry_after;
            self.event(true, "", problem);
        } else {
            (sandbox.ready, sandbox.retry_after) = (true, 0);
        }
    }
}
