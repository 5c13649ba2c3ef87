//! Deletes branches once they have cooled down.

use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::gauge::Gauge;
use provider_core::node::{ManagedNode, OperationMetrics, RequestingPods, ResourceError};
use provider_core::{Action, EniId, InstanceId, WorkQueue, error_chain};
use tokio::time::Instant;

use super::retry::delete_branch;
use super::trunk_cache::TrunkCache;
use super::trunk_state::{Branch, Deletion};
use crate::POD_ENI_RESOURCE;
use crate::ec2::InterfaceApi;

/// Enough to use up EC2's five deletes a second.
const WORKERS: usize = 8;

pub(super) struct DeleteQueue {
    pub(super) ec2: Arc<dyn InterfaceApi>,
    pub(super) trunks: Arc<TrunkCache>,
    pub(super) operations: OperationMetrics,
    /// How often to check whether a pod on a de-initialised node has ended.
    pub(super) poll_interval: Duration,
    pub(super) queue: WorkQueue<(InstanceId, EniId)>,
    pub(super) depth: Gauge,
}

impl DeleteQueue {
    pub(super) fn add(&self, node: &ManagedNode, ids: &[EniId]) {
        ids.iter().for_each(|id| self.queue.add((node.instance.id.clone(), id.clone())));
    }

    pub(super) fn add_first(&self, node: &ManagedNode, ids: &[EniId]) {
        ids.iter().for_each(|id| self.queue.add_first((node.instance.id.clone(), id.clone())));
    }

    pub(super) async fn run(&self, pods: &RequestingPods) {
        let work = |(instance, id)| async move {
            let outcome = self.process(&instance, &id, pods).await;
            let depth = self.queue.depth() - usize::from(outcome == Action::Done);
            self.depth.set(depth.try_into().unwrap_or(i64::MAX));
            outcome
        };
        self.queue.run(WORKERS, work).await;
    }

    async fn process(&self, instance: &InstanceId, id: &EniId, pods: &RequestingPods) -> Action {
        let now = Instant::now();
        let branch = match self.trunks.with_instance(instance, |it| it.check_deletion(id, |uid| pods.get(uid), now)) {
            Some(Deletion::Due(branch)) => *branch,
            Some(Deletion::CoolingDown(end)) => return Action::RequeueAt(end),
            Some(Deletion::AwaitingPod) => return Action::RequeueAt(now + self.poll_interval),
            Some(Deletion::Cancelled) | None => return Action::Done,
        };
        if let Err(error) = self.operations.measure(POD_ENI_RESOURCE, "delete", self.delete(branch)).await {
            tracing::warn!(branch = %id, error = error_chain(&error), "will try to delete the branch again");
            return Action::Failed;
        }
        self.trunks.with_instance(instance, |trunk| {
            trunk.mark_deleted(id, Instant::now());
            trunk.node().retry_pods();
        });
        self.trunks.remove_if_finished(instance);
        Action::Done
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
