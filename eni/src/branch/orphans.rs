//! Garbage collection of interfaces that no node manages, such as those of a node that went while no controller ran.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::node::{RequestingPods, ResourceError};
use provider_core::{EniId, error_chain};
use tokio::time::sleep;

use super::context::Context;
use super::installation::Installation;
use super::{annotation, tags};
use crate::POD_ENI_RESOURCE;
use crate::ec2::Interface;

/// Deletes what is an orphan in two listings in a row, which are a cool-down or more apart.
pub(super) async fn run(context: &Context, pods: &RequestingPods) {
    let soon = context.settings.cool_down.0.max(Duration::from_secs(1));
    let (mut candidates, mut pause) = (BTreeSet::new(), soon);
    loop {
        sleep(pause).await;
        let collecting = collect(context, pods, &mut candidates);
        pause = match context.operations.measure(POD_ENI_RESOURCE, "sweep", collecting).await {
            Ok(()) if candidates.is_empty() => context.settings.sweep_interval.0,
            Ok(()) => soon,
            Err(error) => {
                tracing::warn!(error = error_chain(&error), "the garbage collection of interfaces did not finish");
                soon
            }
        };
    }
}

async fn collect(
    context: &Context,
    pods: &RequestingPods,
    candidates: &mut BTreeSet<EniId>,
) -> Result<(), ResourceError> {
    let installation = Installation::new(context.ec2.clone(), context.owner.clone());
    let listing = installation.interfaces().await?;
    let earlier = std::mem::take(candidates);
    let mut outcome = Ok(());
    for interface in listing.iter().filter(|interface| is_orphan(context, interface, pods)) {
        if earlier.contains(&interface.id) {
            match installation.remove(interface).await {
                Ok(()) => {
                    tracing::info!(interface = %interface.id, "deleted a leaked interface");
                    context.leaks.inc();
                    continue;
                }
                Err(error) => outcome = Err(error.into()),
            }
        }
        candidates.insert(interface.id.clone());
    }
    outcome
}

fn is_orphan(context: &Context, interface: &Interface, pods: &RequestingPods) -> bool {
    let is_managed =
        tags::instance_of(interface).and_then(|id| context.trunks.with_instance(&id, |it| it.manages(interface)));
    if interface.attachment.is_some() || is_managed == Some(true) {
        return false;
    }
    let has_no_pod = tags::pod_of(interface).is_none_or(|uid| pods.get(&uid).is_none());
    let is_named = |pod: &Arc<Pod>| annotation::entries(pod).iter().any(|entry| entry.eni_id == interface.id);
    interface.is_trunk || (has_no_pod && !pods.all().iter().any(is_named))
}
