//! Leaks that no node's ledger will find, such as those of a node that went while no controller ran.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::node::{RequestingPods, ResourceError};
use provider_core::{EniId, error_chain};
use tokio::time::sleep;

use super::provider::BranchProvider;
use super::{Installation, annotation, tags};
use crate::POD_ENI_RESOURCE;
use crate::ec2::Interface;

impl BranchProvider {
    /// Deletes what looks leaked in two listings in a row, which are a cool-down or more apart.
    pub(super) async fn run_sweeps(&self, pods: &RequestingPods) {
        let installation = Installation::new(self.ec2.clone(), self.owner.clone());
        let soon = self.settings.cool_down.0.max(Duration::from_secs(1));
        let (mut suspects, mut pause) = (BTreeSet::new(), soon);
        loop {
            sleep(pause).await;
            let sweep = self.sweep(&installation, pods, &mut suspects);
            pause = match self.operations.measure(POD_ENI_RESOURCE, "sweep", sweep).await {
                Ok(()) if suspects.is_empty() => self.settings.sweep_interval.0,
                Ok(()) => soon,
                Err(error) => {
                    tracing::warn!(error = error_chain(&error), "the sweep of interfaces did not finish");
                    soon
                }
            };
        }
    }

    async fn sweep(
        &self,
        installation: &Installation,
        pods: &RequestingPods,
        suspects: &mut BTreeSet<EniId>,
    ) -> Result<(), ResourceError> {
        let listing = installation.interfaces().await?;
        let earlier = std::mem::take(suspects);
        let mut outcome = Ok(());
        for interface in listing.iter().filter(|interface| self.looks_leaked(interface, pods)) {
            if earlier.contains(&interface.id) {
                match installation.remove(interface).await {
                    Ok(()) => {
                        tracing::info!(interface = %interface.id, "deleted a leaked interface");
                        self.leaks.inc();
                        continue;
                    }
                    Err(error) => outcome = Err(error.into()),
                }
            }
            suspects.insert(interface.id.clone());
        }
        outcome
    }

    fn looks_leaked(&self, interface: &Interface, pods: &RequestingPods) -> bool {
        let ledgers = self.ledgers.lock();
        let ledger = tags::instance_of(interface).and_then(|id| ledgers.get(&id));
        if interface.is_trunk {
            return interface.attachment.is_none() && ledger.is_none_or(|it| it.is_retired || it.trunk != interface.id);
        }
        let has_no_pod = tags::pod_of(interface).is_none_or(|uid| pods.get(&uid).is_none());
        let is_untended = ledger.is_none_or(|it| it.is_retired && !it.branches.contains_key(&interface.id));
        let is_named = |pod: &Arc<Pod>| annotation::entries(pod).iter().any(|entry| entry.eni_id == interface.id);
        interface.attachment.is_none() && has_no_pod && is_untended && !pods.all().iter().any(is_named)
    }
}
