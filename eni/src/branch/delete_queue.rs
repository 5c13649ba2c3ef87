//! Deletes branches once they have cooled down.

use provider_core::node::{RequestingPods, ResourceError};
use provider_core::{Action, EniId, InstanceId, error_chain};
use tokio::time::Instant;

use super::context::Context;
use super::retry::delete_branch;
use super::trunk_state::{Branch, Deletion};
use crate::POD_ENI_RESOURCE;

/// Enough to use up EC2's five deletes a second.
const WORKERS: usize = 8;

pub(super) async fn run(context: &Context, pods: &RequestingPods) {
    let work = |(instance, id)| async move {
        let outcome = process(context, &instance, &id, pods).await;
        let depth = context.deletions.depth() - usize::from(outcome == Action::Done);
        context.deletion_depth.set(depth.try_into().unwrap_or(i64::MAX));
        outcome
    };
    context.deletions.run(WORKERS, work).await;
}

async fn process(context: &Context, instance: &InstanceId, id: &EniId, pods: &RequestingPods) -> Action {
    let now = Instant::now();
    let branch = match context.trunks.with_instance(instance, |it| it.check_deletion(id, |uid| pods.get(uid), now)) {
        Some(Deletion::Due(branch)) => *branch,
        Some(Deletion::CoolingDown(end)) => return Action::RequeueAt(end),
        Some(Deletion::AwaitingPod) => return Action::RequeueAt(now + context.settings.reconcile_interval.0),
        Some(Deletion::Cancelled) | None => return Action::Done,
    };
    if let Err(error) = context.operations.measure(POD_ENI_RESOURCE, "delete", delete(context, branch)).await {
        tracing::warn!(branch = %id, error = error_chain(&error), "will try to delete the branch again");
        return Action::Failed;
    }
    context.trunks.with_instance(instance, |trunk| {
        trunk.mark_deleted(id, Instant::now());
        trunk.node().retry_pods();
    });
    context.trunks.remove_if_finished(instance);
    Action::Done
}

async fn delete(context: &Context, branch: Branch) -> Result<(), ResourceError> {
    let id = &branch.interface.id;
    let association = match (branch.association, branch.claimed_association) {
        (None, claimed @ Some(_)) => context.ec2.association_of(id, claimed).await?,
        (known, _) => known,
    };
    Ok(delete_branch(&*context.ec2, id, association.as_deref()).await?)
}
