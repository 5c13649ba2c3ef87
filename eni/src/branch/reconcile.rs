//! Compares a node's interfaces in EC2 with its pods, to delete leaks and undo drift.

use provider_core::events::{self, EventKind};
use provider_core::node::{ManagedNode, Reconciled, ResourceError};
use tokio::time::Instant;

use super::annotation;
use super::context::Context;
use super::trunk_state::Drift;
use crate::ec2::Interface;

pub(super) async fn reconcile(context: &Context, node: &ManagedNode) -> Result<Reconciled, ResourceError> {
    let listed_at = Instant::now();
    let listing = context.describe.background_interfaces(&node.instance.id).await?;
    let has_trunk = has_trunk(context, node, &listing).await?;
    Ok(match reconcile_listing(context, node, listing, listed_at).await? {
        _ if !has_trunk => Reconciled::Lost,
        0 => Reconciled::Clean,
        _ => Reconciled::Leaked,
    })
}

/// Compares a listing that began at `listed_at` with the node's pods, and returns how many branches had leaked.
pub(super) async fn reconcile_listing(
    context: &Context,
    node: &ManagedNode,
    mut listing: Vec<Interface>,
    listed_at: Instant,
) -> Result<usize, ResourceError> {
    let earlier_pods = node.pods();
    let unlisted =
        annotation::by_interface(&earlier_pods).into_keys().filter(|id| listing.iter().all(|it| it.id != *id));
    listing.extend(context.describe.find_interfaces(unlisted.collect()).await?);
    let (leaked, has_more_room, drift) = context.trunks.with(node, |trunk| {
        // The pods are read under the lock, so no branch here is newer than they are.
        let (pods, free_before, now) = (node.pods(), trunk.free_slots(), Instant::now());
        trunk.observe_listing(&listing, &pods, now);
        let drift = trunk.observe_drift(&listing, &earlier_pods, listed_at, &context.owner);
        (trunk.observe_pods(&pods, now), trunk.free_slots() > free_before, drift)
    })?;
    if has_more_room {
        node.retry_pods();
    }
    context.leaks.inc_by(leaked.len() as u64);
    context.queue_deletion(node, &leaked);
    context.trunks.count_missing_branches();
    undo_drift(context, node, drift).await;
    Ok(leaked.len())
}

async fn has_trunk(context: &Context, node: &ManagedNode, listing: &[Interface]) -> Result<bool, ResourceError> {
    let trunk = context.trunks.with(node, |trunk| trunk.trunk().clone())?;
    if listing.iter().any(|interface| interface.id == trunk && interface.attachment.is_some()) {
        return Ok(true);
    }
    let instance = context.describe.find_instance(&node.instance.id).await?;
    Ok(instance.and_then(|instance| instance.trunk).is_some_and(|(id, _)| id == trunk))
}

async fn undo_drift(context: &Context, node: &ManagedNode, drift: Drift) {
    let pods = node.pods();
    for (uid, cause) in drift.warnings {
        if let Some(pod) = pods.iter().find(|pod| pod.metadata.uid.as_deref() == Some(uid.as_str())) {
            context.recorder.record(events::reference(&**pod), EventKind::Warning, cause);
        }
    }
    if drift.has_new_groups {
        node.retry_pods();
    }
    for (id, tags) in drift.wrong_tags {
        let keys: Vec<_> = tags.keys().collect();
        match context.ec2.set_tags(&id, &tags).await {
            Ok(()) => tracing::info!(interface = %id, "corrected the tags {keys:?}"),
            Err(error) => {
                tracing::warn!(interface = %id, %error, "it is still managed, but its tags {keys:?} are wrong")
            }
        }
    }
}
