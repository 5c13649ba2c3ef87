//! Garbage collection of interfaces that no node manages, such as those of a node that went while no controller ran.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use prometheus_client::metrics::counter::Counter;
use provider_core::node::{OperationMetrics, RequestingPods, ResourceError};
use provider_core::{EniId, error_chain};
use tokio::time::sleep;

use super::installation::Installation;
use super::trunk_cache::TrunkCache;
use super::{annotation, tags};
use crate::POD_ENI_RESOURCE;
use crate::ec2::Interface;

pub(super) struct OrphanCollector {
    pub(super) installation: Installation,
    pub(super) trunks: Arc<TrunkCache>,
    pub(super) operations: OperationMetrics,
    pub(super) leaks: Counter,
    pub(super) cool_down: Duration,
    pub(super) interval: Duration,
}

impl OrphanCollector {
    /// Deletes what is an orphan in two listings in a row, which are a cool-down or more apart.
    pub(super) async fn run(&self, pods: &RequestingPods) {
        let soon = self.cool_down.max(Duration::from_secs(1));
        let (mut candidates, mut pause) = (BTreeSet::new(), soon);
        loop {
            sleep(pause).await;
            pause = match self.operations.measure(POD_ENI_RESOURCE, "sweep", self.collect(pods, &mut candidates)).await
            {
                Ok(()) if candidates.is_empty() => self.interval,
                Ok(()) => soon,
                Err(error) => {
                    tracing::warn!(error = error_chain(&error), "the garbage collection of interfaces did not finish");
                    soon
                }
            };
        }
    }

    async fn collect(&self, pods: &RequestingPods, candidates: &mut BTreeSet<EniId>) -> Result<(), ResourceError> {
        let listing = self.installation.interfaces().await?;
        let earlier = std::mem::take(candidates);
        let mut outcome = Ok(());
        for interface in listing.iter().filter(|interface| self.is_orphan(interface, pods)) {
            if earlier.contains(&interface.id) {
                match self.installation.remove(interface).await {
                    Ok(()) => {
                        tracing::info!(interface = %interface.id, "deleted a leaked interface");
                        self.leaks.inc();
                        continue;
                    }
                    Err(error) => outcome = Err(error.into()),
                }
            }
            candidates.insert(interface.id.clone());
        }
        outcome
    }

    fn is_orphan(&self, interface: &Interface, pods: &RequestingPods) -> bool {
        let is_managed =
            tags::instance_of(interface).and_then(|id| self.trunks.with_instance(&id, |it| it.manages(interface)));
        if interface.attachment.is_some() || is_managed == Some(true) {
            return false;
        }
        let has_no_pod = tags::pod_of(interface).is_none_or(|uid| pods.get(&uid).is_none());
        let is_named = |pod: &Arc<Pod>| annotation::entries(pod).iter().any(|entry| entry.eni_id == interface.id);
        interface.is_trunk || (has_no_pod && !pods.all().iter().any(is_named))
    }
}
