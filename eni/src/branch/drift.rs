//! What others have done to a node's branches: changed their groups or tags, or deleted them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::events::{self, Cause, EventKind};
use provider_core::node::ManagedNode;
use provider_core::{EniId, PodUid};
use tokio::time::Instant;

use super::ledger::{Branch, Ledger};
use super::provider::BranchProvider;
use super::{Owner, annotation, tags};
use crate::ec2::{Interface, Tags};

/// For this long after a change of ours, EC2 may still list what was there before it.
const STALE_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Drift {
    warnings: Vec<(PodUid, Cause)>,
    has_new_groups: bool,
    wrong_tags: Vec<(EniId, Tags)>,
}

impl Drift {
    fn check_tags(&mut self, seen: &Interface, mut wanted: Tags) {
        wanted.retain(|key, value| seen.tags.get(key) != Some(value));
        self.wrong_tags.extend((!wanted.is_empty()).then(|| (seen.id.clone(), wanted)));
    }
}

impl Ledger {
    /// Compares a listing that began at `asked` with what is known, and takes in the groups that it shows.
    /// `pods` are the node's from before that, and all that they name has been looked for.
    pub(super) fn observe_drift(
        &mut self,
        listing: &[Interface],
        pods: &[Arc<Pod>],
        asked: Instant,
        owner: &Owner,
    ) -> Drift {
        let is_settled = |branch: &Branch| branch.changed_at.is_none_or(|time| asked >= time + STALE_FOR);
        let mut drift = Drift::default();
        for seen in listing {
            if seen.id == self.trunk && tags::is_made_by_solopod(seen) {
                drift.check_tags(seen, owner.trunk_tags(Some(&self.node.instance.id)));
            }
            let Some(branch) = self.branches.get_mut(&seen.id).filter(|it| is_settled(it)) else { continue };
            drift.check_tags(seen, owner.branch_tags(&self.node.instance.id, &branch.place, &branch.pod));
            let (id, now) = (&seen.id, &seen.groups);
            let before = std::mem::replace(&mut branch.interface.groups, now.clone());
            drift.has_new_groups |= before != *now;
            if before != *now && !before.is_empty() {
                let message = format!("Someone changed the groups of {id} from {before:?} to {now:?}; undoing that");
                drift.warnings.push((branch.pod.clone(), Cause::new("SecurityGroupsChanged", message)));
            }
        }
        self.missing_branch = BTreeSet::new();
        for (id, (pod, _)) in annotation::by_interface(pods) {
            if listing.iter().all(|seen| seen.id != id) && self.branches.get(&id).is_none_or(is_settled) {
                let message =
                    format!("The branch interface {id} has been deleted, so the pod has no network. Recreate the pod");
                self.missing_branch.insert(pod.clone());
                drift.warnings.push((pod, Cause::new("BranchENIMissing", message)));
            }
        }
        drift
    }
}

impl BranchProvider {
    pub(super) async fn undo_drift(&self, node: &ManagedNode, drift: Drift) {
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
