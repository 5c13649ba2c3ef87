//! Compares a node's interfaces in EC2 with its pods, to delete leaks and undo drift.

use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use provider_core::events::{self, EventKind, Recorder};
use provider_core::node::{ManagedNode, Reconciled, ResourceError};
use tokio::time::Instant;

use super::annotation;
use super::delete_queue::DeleteQueue;
use super::describe::DescribeBatcher;
use super::tags::Owner;
use super::trunk_cache::TrunkCache;
use super::trunk_state::Drift;
use crate::ec2::{Interface, InterfaceApi};

pub(super) struct Reconciler {
    pub(super) ec2: Arc<dyn InterfaceApi>,
    pub(super) describe: Arc<DescribeBatcher>,
    pub(super) recorder: Recorder,
    pub(super) owner: Owner,
    pub(super) trunks: Arc<TrunkCache>,
    pub(super) deletions: Arc<DeleteQueue>,
    pub(super) leaks: Counter,
}

impl Reconciler {
    pub(super) async fn reconcile(&self, node: &ManagedNode) -> Result<Reconciled, ResourceError> {
        let listed_at = Instant::now();
        let listing = self.describe.background_interfaces(&node.instance.id).await?;
        let has_trunk = self.has_trunk(node, &listing).await?;
        Ok(match self.reconcile_listing(node, listing, listed_at).await? {
            _ if !has_trunk => Reconciled::Lost,
            0 => Reconciled::Clean,
            _ => Reconciled::Leaked,
        })
    }

    /// Compares a listing that began at `listed_at` with the node's pods, and returns how many branches had leaked.
    pub(super) async fn reconcile_listing(
        &self,
        node: &ManagedNode,
        mut listing: Vec<Interface>,
        listed_at: Instant,
    ) -> Result<usize, ResourceError> {
        let earlier_pods = node.pods();
        let unlisted =
            annotation::by_interface(&earlier_pods).into_keys().filter(|id| listing.iter().all(|it| it.id != *id));
        listing.extend(self.describe.find_interfaces(unlisted.collect()).await?);
        let (leaked, has_more_room, drift) = self.trunks.with(node, |trunk| {
            // The pods are read under the lock, so no branch here is newer than they are.
            let (pods, free_before, now) = (node.pods(), trunk.free_slots(), Instant::now());
            trunk.observe_listing(&listing, &pods, now);
            let drift = trunk.observe_drift(&listing, &earlier_pods, listed_at, &self.owner);
            (trunk.observe_pods(&pods, now), trunk.free_slots() > free_before, drift)
        })?;
        if has_more_room {
            node.retry_pods();
        }
        self.leaks.inc_by(leaked.len() as u64);
        self.deletions.add(node, &leaked);
        self.trunks.count_missing_branches();
        self.undo_drift(node, drift).await;
        Ok(leaked.len())
    }

    async fn has_trunk(&self, node: &ManagedNode, listing: &[Interface]) -> Result<bool, ResourceError> {
        let trunk = self.trunks.with(node, |trunk| trunk.trunk().clone())?;
        if listing.iter().any(|interface| interface.id == trunk && interface.attachment.is_some()) {
            return Ok(true);
        }
        let instance = self.describe.find_instance(&node.instance.id).await?;
        Ok(instance.and_then(|instance| instance.trunk).is_some_and(|(id, _)| id == trunk))
    }

    async fn undo_drift(&self, node: &ManagedNode, drift: Drift) {
        let pods = node.pods();
        for (uid, cause) in drift.warnings {
            if let Some(pod) = pods.iter().find(|pod| pod.metadata.uid.as_deref() == Some(uid.as_str())) {
                self.recorder.record(events::reference(&**pod), EventKind::Warning, cause);
            }
        }
        if drift.has_new_groups {
            node.retry_pods();
        }
        for (id, tags) in drift.wrong_tags {
            let keys: Vec<_> = tags.keys().collect();
            match self.ec2.set_tags(&id, &tags).await {
                Ok(()) => tracing::info!(interface = %id, "corrected the tags {keys:?}"),
                Err(error) => {
                    tracing::warn!(interface = %id, %error, "it is still managed, but its tags {keys:?} are wrong")
                }
            }
        }
    }
}
