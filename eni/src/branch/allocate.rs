//! Giving a pod its branches, and keeping their groups current.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use provider_core::cloud::CloudError;
use provider_core::events::{self, EventKind};
use provider_core::node::{ManagedNode, ResourceError};
use provider_core::pod::is_terminal;
use provider_core::{EniId, PodUid, SecurityGroupId, error_chain, without_revoked};
use serde_json::json;
use tokio::time::{Instant, timeout};

use super::annotation::{self, Entry};
use super::ledger::{Branch, Reservation};
use super::provider::BranchProvider;
use super::repeat::{creation_token, is_busy, is_unseen, persist, token};
use super::tags::Place;
use crate::POD_ENI_ANNOTATION;
use crate::ec2::{Interface, InterfaceSpec};

const REQUEST_LIMIT: Duration = Duration::from_secs(15);
/// A kubelet writes a new pod's status a few times while its branches are made.
const MAX_CONFLICTS: u32 = 5;
const ALLOCATION_FAILED: &str = "BranchAllocationFailed";

/// The work on one pod.
struct Allocation<'a> {
    provider: &'a BranchProvider,
    node: &'a ManagedNode,
    pod: &'a Pod,
    uid: PodUid,
    reference: ObjectReference,
    /// The branches to delete if the allocation fails.
    to_undo: Vec<EniId>,
}

impl BranchProvider {
    pub(super) async fn serve_pod(&self, node: &ManagedNode, pod: &Pod, count: usize) -> Result<(), ResourceError> {
        let uid = PodUid::of(pod).map_err(ResourceError::other)?;
        let mut work =
            Allocation { provider: self, node, pod, uid, reference: events::reference(pod), to_undo: Vec::new() };
        match annotation::read(pod) {
            None if pod.metadata.deletion_timestamp.is_some() => Ok(()),
            None => Box::pin(work.allocate(count)).await,
            Some(entries) => {
                if let Err(error) = entries {
                    let message =
                        format!("The annotation {POD_ENI_ANNOTATION} is malformed, and is left alone: {error}");
                    work.warn("InvalidBranchENIAnnotation", message);
                }
                self.ledger(node, |ledger| ledger.observe_pod(&work.uid, pod))?;
                work.follow_policies().await
            }
        }
    }
}

impl Allocation<'_> {
    async fn allocate(&mut self, count: usize) -> Result<(), ResourceError> {
        let (provider, node) = (self.provider, self.node);
        let Some(current) = self.read_if_waiting().await? else { return Ok(()) };
        let (version, groups) = (current.resource_version().unwrap_or_default(), self.choose_groups(&current).await?);
        let unusable = provider.ledger(node, |ledger| ledger.doom_unusable(&self.uid, provider.end_of_cool_down()))?;
        provider.queue_deletions(node, &unusable);
        let Some(reservation) = provider.ledger(node, |ledger| ledger.reserve(&self.uid, count))? else {
            self.warn(
                ALLOCATION_FAILED,
                "The node's trunk is full; the pod waits for a branch to be deleted".to_owned(),
            );
            return Err(ResourceError::Full);
        };
        let result = match self.make_branches(&reservation, &groups).await {
            Ok(entries) => self.annotate(&entries, version).await,
            Err(error) => {
                self.warn(
                    ALLOCATION_FAILED,
                    format!("Cannot give the pod a branch interface: {}", error_chain(&error)),
                );
                Err(error)
            }
        };
        let has_dead_token = matches!(&result, Err(ResourceError::Cloud(error)) if is_unseen(error));
        provider.ledger(node, |ledger| {
            ledger.unreserve(&reservation);
            ledger.doom(&self.to_undo, Instant::now());
            if has_dead_token || !self.to_undo.is_empty() {
                ledger.spend_tokens(&self.uid);
            }
        })?;
        self.to_undo.drain(..).for_each(|id| provider.deletions.add_first((node.instance.id.clone(), id)));
        result
    }

    /// The cache may not yet show an annotation that was just written.
    async fn read_if_waiting(&self) -> Result<Option<Pod>, ResourceError> {
        let found = timeout(REQUEST_LIMIT, self.api().get_opt(&self.pod.name_any())).await;
        let found = found.map_err(ResourceError::other)?.map_err(ResourceError::other)?;
        let is_waiting = |pod: &Pod| !is_terminal(pod) && annotation::read(pod).is_none();
        Ok(found.filter(|pod| pod.metadata.uid == self.pod.metadata.uid && is_waiting(pod)))
    }

    /// `current` has its phase, which the cached pod lacks and by which the source knows that it is about to start.
    async fn choose_groups(&self, current: &Pod) -> Result<Vec<SecurityGroupId>, ResourceError> {
        let groups = self.provider.groups.groups_for(current).await.map_err(|error| {
            self.warn(ALLOCATION_FAILED, format!("Cannot tell the pod's security groups: {}", error_chain(&*error)));
            ResourceError::Other(error)
        })?;
        if groups.is_empty() {
            let message =
                format!("No policy matches, so the pod gets its node's security groups {:?}", self.node.groups);
            self.warn("SecurityGroupRequested", message);
            return Ok(self.node.groups.clone());
        }
        self.note("SecurityGroupRequested", format!("The pod gets the security groups {groups:?}"));
        Ok(groups)
    }

    async fn make_branches(
        &mut self,
        reservation: &Reservation,
        groups: &[SecurityGroupId],
    ) -> Result<Vec<Entry>, ResourceError> {
        let (provider, node) = (self.provider, self.node);
        let mut entries = Vec::new();
        for branch in &reservation.adopted {
            let connected = async {
                self.set_groups(branch, groups).await?;
                self.connect(branch).await
            };
            match connected.await {
                Ok(entry) => entries.push(entry),
                Err(error) => {
                    let is_hopeless = matches!(&error, ResourceError::Cloud(error) if !error.class.is_transient());
                    self.to_undo.extend(is_hopeless.then(|| branch.interface.id.clone()));
                    return Err(error);
                }
            }
        }
        for &vlan in &reservation.vlans {
            let place = Place { trunk: reservation.trunk.clone(), vlan };
            let spec = InterfaceSpec {
                is_trunk: false,
                subnet: node.subnet.id.clone(),
                groups: groups.to_vec(),
                has_ipv6: node.subnet.ipv6.is_some(),
                tags: provider.owner.branch_tags(&node.instance.id, &place, &self.uid),
            };
            let interface =
                provider.ec2.create(&spec, &creation_token(&spec, &reservation.attempt.to_string())).await?;
            let branch = Branch { changed_at: Some(Instant::now()), ..Branch::new(interface, place, self.uid.clone()) };
            self.to_undo.push(branch.interface.id.clone());
            provider.ledger(node, |ledger| ledger.branches.insert(branch.interface.id.clone(), branch.clone()))?;
            entries.push(self.connect(&branch).await?);
        }
        Ok(entries)
    }

    async fn connect(&self, branch: &Branch) -> Result<Entry, ResourceError> {
        let association = match &branch.association {
            Some(known) => known.clone(),
            None => self.associate(branch).await?,
        };
        self.amend(branch, |known| known.association = Some(association.clone()))?;
        Ok(Entry::new(&branch.interface, branch.place.vlan, &self.node.subnet, association))
    }

    async fn associate(&self, Branch { interface, place, .. }: &Branch) -> Result<String, CloudError> {
        let (ec2, token) = (&self.provider.ec2, token(&["associate", interface.id.as_str()]));
        persist(is_unseen, || ec2.permit_attaching(interface)).await?;
        let is_too_new = |error: &CloudError| is_unseen(error) && !error.message.contains(place.trunk.as_str());
        match persist(is_too_new, || ec2.associate(&interface.id, &place.trunk, place.vlan, &token)).await {
            // It was associated so long ago that EC2 has forgotten the token.
            Err(error) if is_busy(&error) => ec2.association_of(&interface.id, None).await?.ok_or(error),
            result => result,
        }
    }

    /// The VPC CNI reads the annotation once, so one that was written since `version` must not be replaced.
    async fn annotate(&mut self, entries: &[Entry], mut version: String) -> Result<(), ResourceError> {
        let text = serde_json::to_string(entries).map_err(ResourceError::other)?;
        let (api, name, mut conflicts) = (self.api(), self.pod.name_any(), 0);
        let answer = loop {
            let annotations = json!({ POD_ENI_ANNOTATION: text });
            let patch =
                json!({ "metadata": { "uid": self.uid, "resourceVersion": version, "annotations": annotations } });
            let answer = timeout(REQUEST_LIMIT, api.patch(&name, &PatchParams::default(), &Patch::Merge(patch))).await;
            if !matches!(&answer, Ok(Err(kube::Error::Api(status))) if status.code == 409) {
                break answer;
            }
            // Another writer may have named these very branches.
            self.to_undo.clear();
            conflicts += 1;
            match self.read_if_waiting().await? {
                None => return Ok(()),
                Some(_) if conflicts == MAX_CONFLICTS => break answer,
                Some(newer) => version = newer.resource_version().unwrap_or_default(),
            }
        };
        // Short of a clear refusal the annotation may stand, and the pod may be using its branches.
        if !matches!(&answer, Ok(Err(kube::Error::Api(status))) if status.code < 500) {
            self.to_undo.clear();
        }
        let result = answer.map_err(ResourceError::other).and_then(|answer| answer.map_err(ResourceError::other));
        match &result {
            Ok(_) => self.note("ResourceAllocated", format!("Allocated {text} to the pod")),
            Err(error) => {
                self.warn("BranchENIAnnotationFailed", format!("Cannot annotate the pod: {}", error_chain(error)))
            }
        }
        result.map(drop)
    }

    /// What is no longer granted comes off, even if what should replace it cannot go on.
    async fn follow_policies(&self) -> Result<(), ResourceError> {
        if self.held()?.is_empty() {
            return Ok(());
        }
        let source = &self.provider.groups;
        let (granted, error) = match source.groups_for(self.pod).await {
            Ok(groups) => {
                let groups = if groups.is_empty() { self.node.groups.clone() } else { groups };
                let Err(error) = self.change_groups(|_| Some(groups.clone())).await else { return Ok(()) };
                (groups, error)
            }
            Err(error) => match source.still_granted(self.pod) {
                Some(granted) => (granted, ResourceError::Other(error)),
                None => return Err(ResourceError::Other(error)),
            },
        };
        let outcome = match self.change_groups(|current| without_revoked(current, &granted, &self.node.groups)).await {
            Ok(()) => "It keeps only those that are still granted, or else has its node's",
            Err(_) => "It may still have a group that is not granted, and this is tried again",
        };
        let why = error_chain(&error);
        self.warn(
            "SecurityGroupUpdateFailed",
            format!("Cannot update the pod's groups: {}. {outcome}", why.trim_end_matches('.')),
        );
        Err(error)
    }

    fn held(&self) -> Result<Vec<Branch>, ResourceError> {
        self.provider.ledger(self.node, |ledger| ledger.held_by(&self.uid).cloned().collect())
    }

    /// Gives each branch the groups that `wanted` chooses for its present ones.
    async fn change_groups(
        &self,
        wanted: impl Fn(&[SecurityGroupId]) -> Option<Vec<SecurityGroupId>>,
    ) -> Result<(), ResourceError> {
        for branch in self.held()? {
            let Interface { id, groups: current, .. } = &branch.interface;
            let Some(groups) = wanted(current).filter(|groups| !groups.is_empty() && groups != current) else {
                continue;
            };
            Box::pin(self.set_groups(&branch, &groups)).await?;
            self.note("SecurityGroupsUpdated", format!("{id} now has the security groups {groups:?}"));
        }
        Ok(())
    }

    async fn set_groups(&self, branch: &Branch, groups: &[SecurityGroupId]) -> Result<(), ResourceError> {
        if branch.interface.groups == groups {
            return Ok(());
        }
        let record = |groups: &[SecurityGroupId]| {
            self.amend(branch, |known| {
                (known.interface.groups, known.changed_at) = (groups.to_vec(), Some(Instant::now()))
            })
        };
        // If the call goes unanswered, nobody knows the groups until another succeeds.
        record(&[])?;
        match self.provider.ec2.set_groups(&branch.interface.id, groups).await {
            Ok(()) => record(groups),
            Err(error) if error.class.is_transient() => Err(error.into()),
            Err(error) => self
                .amend(branch, |known| *known = Branch { delete_at: known.delete_at, ..branch.clone() })
                .and(Err(error.into())),
        }
    }

    fn amend(&self, branch: &Branch, change: impl FnOnce(&mut Branch)) -> Result<(), ResourceError> {
        self.provider.ledger(self.node, |ledger| ledger.branches.get_mut(&branch.interface.id).map(change)).map(drop)
    }

    fn api(&self) -> Api<Pod> {
        Api::namespaced(self.provider.client.clone(), &self.pod.namespace().unwrap_or_default())
    }

    fn note(&self, reason: &str, message: String) {
        self.provider.record(&self.reference, EventKind::Normal, reason, message);
    }

    fn warn(&self, reason: &str, message: String) {
        self.provider.record(&self.reference, EventKind::Warning, reason, message);
    }
}
