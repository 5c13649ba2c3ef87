//! The `ResourceProvider` of `vpc.amazonaws.com/pod-eni`.

use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use provider_core::PodUid;
use provider_core::node::{Detail, InstanceDetails, ManagedNode, Reconciled, ResourceError, ResourceProvider, Support};
use serde_json::Value;
use tokio::time::Instant;

use super::allocator::Allocator;
use super::delete_queue::DeleteQueue;
use super::describe::DescribeBatcher;
use super::limits::BranchLimits;
use super::reconcile::Reconciler;
use super::settings::BranchSettings;
use super::trunk::TrunkAttacher;
use super::trunk_cache::TrunkCache;
use super::trunk_state::TrunkState;
use crate::POD_ENI_RESOURCE;

/// Passes each call of the node manager to the part that does the work.
pub(super) struct BranchProvider {
    pub(super) settings: BranchSettings,
    pub(super) limits: BranchLimits,
    pub(super) describe: Arc<DescribeBatcher>,
    pub(super) trunks: Arc<TrunkCache>,
    pub(super) attacher: TrunkAttacher,
    pub(super) allocator: Allocator,
    pub(super) reconciler: Reconciler,
    pub(super) deletions: Arc<DeleteQueue>,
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
        let listing = self.describe.interfaces(&node.instance.id).await?;
        let trunk = self.attacher.ensure_trunk(node, &listing).await?;
        self.trunks.initialise(TrunkState::new(node.clone(), trunk, limit, self.settings.cool_down.0))?;
        self.reconciler.reconcile_listing(node, listing, listed_at).await.map(drop)
    }

    async fn update(&self, node: &ManagedNode) -> Result<(), ResourceError> {
        self.trunks.with(node, |trunk| trunk.update_node(node))
    }

    /// The trunk stays, and is deleted with its instance. Each branch stays for as long as its pod does.
    async fn deinitialise(&self, node: &ManagedNode) -> Result<(), ResourceError> {
        self.deletions.add(node, &self.trunks.with(node, TrunkState::deinitialise).unwrap_or_default());
        self.trunks.remove_if_finished(&node.instance.id);
        self.trunks.count_missing_branches();
        Ok(())
    }

    fn capacity(&self, node: &ManagedNode) -> u32 {
        self.limits.get(&node.instance.instance_type).into()
    }

    async fn allocate(&self, node: &ManagedNode, pod: &Pod, count: u32) -> Result<(), ResourceError> {
        self.allocator.sync_pod(node, pod, count as usize).await
    }

    async fn release(&self, node: &ManagedNode, pod: &PodUid) -> Result<(), ResourceError> {
        let released = self.trunks.with(node, |trunk| trunk.release(pod, Instant::now()))?;
        if released.is_empty() {
            // Its annotation alone may have held a slot.
            node.retry_pods();
        }
        self.deletions.add(node, &released);
        if self.trunks.missing_branches.get() > 0 {
            self.trunks.count_missing_branches();
        }
        Ok(())
    }

    async fn reconcile(&self, node: &ManagedNode) -> Result<Reconciled, ResourceError> {
        self.reconciler.reconcile(node).await
    }

    fn introspect(&self, node: &ManagedNode, detail: Detail) -> Value {
        self.trunks.with(node, |trunk| trunk.introspect(detail, Instant::now())).unwrap_or_default()
    }

    /// A stuck lock in the cache stops the work on a pod or a deletion, so it needs no check of its own.
    fn health(&self) -> Result<(), ResourceError> {
        if self.deletions.queue.longest_running() > self.settings.manager().stuck_after {
            return Err(ResourceError::other("the deletion of a branch is stuck"));
        }
        Ok(())
    }
}
