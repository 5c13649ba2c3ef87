//! The `ResourceProvider` of `vpc.amazonaws.com/pod-eni`.

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use provider_core::PodUid;
use provider_core::node::{Detail, InstanceDetails, ManagedNode, Reconciled, ResourceError, ResourceProvider, Support};
use serde_json::Value;
use tokio::time::Instant;

use super::allocator::sync_pod;
use super::context::Context;
use super::limits::BranchLimits;
use super::reconcile::{reconcile, reconcile_listing};
use super::trunk::ensure_trunk;
use super::trunk_state::TrunkState;
use crate::POD_ENI_RESOURCE;

/// Passes each call of the node manager to the part that does the work.
pub(super) struct BranchProvider {
    pub(super) context: Context,
    pub(super) limits: BranchLimits,
}

#[async_trait]
impl ResourceProvider for BranchProvider {
    fn resource(&self) -> &'static str {
        POD_ENI_RESOURCE
    }

    fn supports(&self, instance: &InstanceDetails) -> Support {
        self.limits.support(instance)
    }

    async fn initialise(&self, node: &ManagedNode) -> Result<(), ResourceError> {
        let (listed_at, limit) = (Instant::now(), self.limits.get(&node.instance.instance_type));
        let context = &self.context;
        let listing = context.describe.interfaces(&node.instance.id).await?;
        let trunk = ensure_trunk(context, node, &listing).await?;
        context.trunks.initialise(TrunkState::new(node.clone(), trunk, limit, context.settings.cool_down.0))?;
        reconcile_listing(context, node, listing, listed_at).await.map(drop)
    }

    async fn update(&self, node: &ManagedNode) -> Result<(), ResourceError> {
        self.context.trunks.with(node, |trunk| trunk.update_node(node))
    }

    /// The trunk stays, and is deleted with its instance. Each branch stays for as long as its pod does.
    async fn deinitialise(&self, node: &ManagedNode) -> Result<(), ResourceError> {
        let branches = self.context.trunks.with(node, TrunkState::deinitialise).unwrap_or_default();
        self.context.queue_deletion(node, &branches);
        self.context.trunks.remove_if_finished(&node.instance.id);
        self.context.trunks.count_missing_branches();
        Ok(())
    }

    fn capacity(&self, node: &ManagedNode) -> u32 {
        self.limits.get(&node.instance.instance_type).into()
    }

    async fn allocate(&self, node: &ManagedNode, pod: &Pod, count: u32) -> Result<(), ResourceError> {
        sync_pod(&self.context, node, pod, count as usize).await
    }

    async fn release(&self, node: &ManagedNode, pod: &PodUid) -> Result<(), ResourceError> {
        let released = self.context.trunks.with(node, |trunk| trunk.release(pod, Instant::now()))?;
        if released.is_empty() {
            // Its annotation alone may have held a slot.
            node.retry_pods();
        }
        self.context.queue_deletion(node, &released);
        if self.context.trunks.missing_branches.get() > 0 {
            self.context.trunks.count_missing_branches();
        }
        Ok(())
    }

    async fn reconcile(&self, node: &ManagedNode) -> Result<Reconciled, ResourceError> {
        reconcile(&self.context, node).await
    }

    fn introspect(&self, node: &ManagedNode, detail: Detail) -> Value {
        self.context.trunks.with(node, |trunk| trunk.introspect(detail, Instant::now())).unwrap_or_default()
    }

    /// A stuck lock in the cache stops the work on a pod or a deletion, so it needs no check of its own.
    fn health(&self) -> Result<(), ResourceError> {
        if self.context.deletions.longest_running() > self.context.settings.manager().stuck_after {
            return Err(ResourceError::other("the deletion of a branch is stuck"));
        }
        Ok(())
    }
}
