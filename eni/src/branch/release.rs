//! The delete queue.

use provider_core::node::{ManagedNode, RequestingPods, ResourceError};
use provider_core::{Action, EniId, InstanceId, error_chain};
use tokio::time::Instant;

use super::annotation;
use super::ledger::Branch;
use super::provider::BranchProvider;
use super::repeat::delete_branch;
use crate::POD_ENI_RESOURCE;

/// Enough to use up EC2's five deletes a second.
const WORKERS: usize = 8;

impl BranchProvider {
    pub(super) fn queue_deletions(&self, node: &ManagedNode, ids: &[EniId]) {
        ids.iter().for_each(|id| self.deletions.add((node.instance.id.clone(), id.clone())));
    }

    pub(super) fn drop_if_spent(&self, instance: &InstanceId) {
        let mut ledgers = self.ledgers.lock();
        if ledgers.get(instance).is_some_and(|ledger| ledger.is_retired && ledger.branches.is_empty()) {
            ledgers.remove(instance);
        }
    }

    pub(super) async fn run_deletions(&self, pods: &RequestingPods) {
        let work = |(instance, id)| async move {
            let outcome = self.work_on(&instance, &id, pods).await;
            let depth = self.deletions.depth() - usize::from(outcome == Action::Done);
            self.deletion_depth.set(depth.try_into().unwrap_or(i64::MAX));
            outcome
        };
        self.deletions.run(WORKERS, work).await;
    }

    async fn work_on(&self, instance: &InstanceId, id: &EniId, pods: &RequestingPods) -> Action {
        let branch = match self.due(instance, id, pods) {
            Ok(branch) => branch,
            Err(outcome) => return outcome,
        };
        if let Err(error) = self.operations.measure(POD_ENI_RESOURCE, "delete", self.delete(branch)).await {
            tracing::warn!(branch = %id, error = error_chain(&error), "will try to delete the branch again");
            return Action::Failed;
        }
        if let Some(ledger) = self.ledgers.lock().get_mut(instance) {
            ledger.forget(id);
            ledger.node.retry_pods();
        }
        self.drop_if_spent(instance);
        Action::Done
    }

    /// The branch if it is to be deleted now, and otherwise when to look again.
    fn due(&self, instance: &InstanceId, id: &EniId, pods: &RequestingPods) -> Result<Branch, Action> {
        let mut ledgers = self.ledgers.lock();
        let ledger = ledgers.get_mut(instance).ok_or(Action::Done)?;
        let branch = ledger.branches.get_mut(id).ok_or(Action::Done)?;
        match pods.get(&branch.pod) {
            Some(pod) if annotation::entries(&pod).iter().any(|entry| entry.eni_id == *id) => branch.delete_at = None,
            Some(_) => {}
            None => branch.delete_at = branch.delete_at.or(Some(self.end_of_cool_down())),
        }
        match branch.delete_at {
            Some(time) if time <= Instant::now() => Ok(branch.clone()),
            Some(time) => Err(Action::RequeueAt(time)),
            // No release is called for the pods of a de-initialised node.
            None if ledger.is_retired => Err(Action::RequeueAt(Instant::now() + self.settings.reconcile_interval.0)),
            None => Err(Action::Done),
        }
    }

    async fn delete(&self, branch: Branch) -> Result<(), ResourceError> {
        let id = &branch.interface.id;
        let association = match (branch.association, branch.claimed_association) {
            (None, claimed @ Some(_)) => self.ec2.association_of(id, claimed).await?,
            (known, _) => known,
        };
        Ok(delete_branch(&*self.ec2, id, association.as_deref()).await?)
    }
}
