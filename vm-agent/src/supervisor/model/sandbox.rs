//! What all containers need before any may start.

use std::collections::BTreeMap;

use super::messages::{Effect, NetworkState};
use super::pod::PodModel;
use super::progress::Sandbox;
use crate::state::record::Cause;
use crate::time::{MILLISECOND, Nanos, SECOND};

const FIRST_RETRY: Nanos = 500 * MILLISECOND;
const LONGEST_RETRY: Nanos = 30 * SECOND;

impl PodModel {
    pub(super) fn advance_sandbox(&mut self) {
        if self.spec.generation == 0 {
            return;
        }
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
    pub(super) fn sandbox_allows_start(&self) -> bool {
        let Sandbox { ready, syncing, tried, problem, network, .. } = &self.sandbox;
        *ready && !syncing && *tried == self.spec.generation && problem.is_none() && *network == NetworkState::Loaded
    }

    pub(super) fn network_synced(&mut self, state: NetworkState) {
        if std::mem::replace(&mut self.sandbox.network, state) != self.sandbox.network
            && let Some(problem) = self.network_problem()
        {
            self.event(true, "", problem);
        }
    }

    pub(super) fn network_problem(&self) -> Option<Cause> {
        let unenforceable =
            "A NetworkPolicy selects the pod, and its runtime has no network namespace in which to enforce one";
        match &self.sandbox.network {
            NetworkState::Awaited | NetworkState::Loaded => None,
            NetworkState::Unenforceable => Some(Cause::new("NetworkPolicyUnsupported", unenforceable)),
            NetworkState::Failed(cause) => Some(cause.clone()),
        }
    }

    pub(super) fn sandbox_synced(&mut self, generation: u64, result: Result<(), Cause>) {
        let sandbox = &mut self.sandbox;
        (sandbox.syncing, sandbox.tried, sandbox.problem) = (false, generation, result.err());
        if let Some(problem) = sandbox.problem.clone() {
            sandbox.retry_after = (sandbox.retry_after * 2).clamp(FIRST_RETRY, LONGEST_RETRY);
            sandbox.retry_at = self.now + sandbox.retry_after;
            // With no message, a volume is only on its way.
            if !problem.message.is_empty() {
                self.event(true, "", problem);
            }
        } else {
            (sandbox.ready, sandbox.retry_after) = (true, 0);
        }
    }

    pub(super) fn volumes_grown(&mut self, sizes: BTreeMap<String, Result<u64, String>>) {
        for (name, size) in &sizes {
            if let Some(why) = size.as_ref().err().filter(|_| self.sandbox.volume_sizes.get(name) != Some(size)) {
                self.warn("", "FileSystemResizeFailed", format!("The volume {name:?} cannot be grown: {why}"));
            }
        }
        self.sandbox.volume_sizes = sizes;
    }
}
