//! Giving a pod its branches, and keeping their groups current.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use provider_core::cloud::CloudError;
use provider_core::events::{self, Cause, EventKind};
use provider_core::node::{ManagedNode, ResourceError};
use provider_core::pod::is_terminal;
use provider_core::{EniId, PodUid, SecurityGroupId, error_chain, without_revoked};
use serde_json::json;
use tokio::time::{Instant, timeout};

use super::annotation::{self, BranchEntry};
use super::context::Context;
use super::retry::{creation_token, is_busy, is_eni_not_found, retry_while, token};
use super::tags::TrunkVlan;
use super::trunk::subnet_of;
use super::trunk_state::{Branch, Reservation, TrunkState};
use crate::ec2::{Interface, InterfaceSpec};
use crate::{POD_ENI_ANNOTATION, POD_ENI_RESOURCE};

const REQUEST_LIMIT: Duration = Duration::from_secs(15);
/// A kubelet writes a new pod's status a few times while its branches are made.
const MAX_CONFLICTS: u32 = 5;
const ALLOCATION_FAILED: &str = "BranchAllocationFailed";

/// The work on one pod.
struct Allocation<'a> {
    context: &'a Context,
    node: &'a ManagedNode,
    pod: &'a Pod,
    uid: PodUid,
    /// The branches to delete if the allocation fails.
    to_undo: Vec<EniId>,
}

pub(super) async fn sync_pod(
    context: &Context,
    node: &ManagedNode,
    pod: &Pod,
    count: usize,
) -> Result<(), ResourceError> {
    let uid = PodUid::of(pod).map_err(ResourceError::other)?;
    let mut work = Allocation { context, node, pod, uid, to_undo: Vec::new() };
    match annotation::read(pod) {
        None if pod.metadata.deletion_timestamp.is_some() => Ok(()),
        None => Box::pin(work.allocate(count)).await,
        Some(entries) => {
            if let Err(error) = entries {
                let message = format!("The annotation {POD_ENI_ANNOTATION} is malformed, and is left alone: {error}");
                work.warn("InvalidBranchENIAnnotation", message);
            }
            work.trunk(|trunk| trunk.observe_pod(&work.uid, pod))?;
            work.sync_groups().await
        }
    }
}

impl Allocation<'_> {
    async fn allocate(&mut self, count: usize) -> Result<(), ResourceError> {
        let (context, node) = (self.context, self.node);
        let Some(current) = self.read_if_waiting().await? else { return Ok(()) };
        let (version, groups) = (current.resource_version().unwrap_or_default(), self.choose_groups(&current).await?);
        let unusable = self.trunk(|trunk| trunk.release_unusable(&self.uid, Instant::now()))?;
        context.queue_deletion(node, &unusable);
        let Some(reservation) = self.trunk(|trunk| trunk.reserve(&self.uid, count))? else {
            self.warn(ALLOCATION_FAILED, "The node's trunk is full; the pod waits for a branch to be deleted");
            return Err(ResourceError::Full);
        };
        let result = match self.create_branches(&reservation, &groups).await {
            Ok(entries) => {
                context.operations.measure(POD_ENI_RESOURCE, "annotate", self.annotate(&entries, version)).await
            }
            Err(error) => {
                self.warn(
                    ALLOCATION_FAILED,
                    format!("Cannot give the pod a branch interface: {}", error_chain(&error)),
                );
                Err(error)
            }
        };
        let has_used_token = matches!(&result, Err(ResourceError::Cloud(error)) if is_eni_not_found(error));
        self.trunk(|trunk| {
            trunk.unreserve(&reservation, &self.to_undo, Instant::now());
            if has_used_token || !self.to_undo.is_empty() {
                trunk.rotate_tokens(&self.uid);
            }
        })?;
        self.to_undo.iter().for_each(|id| context.deletions.add_first((node.instance.id.clone(), id.clone())));
        result
    }

    /// The cache may not yet show an annotation that was just written.
    async fn read_if_waiting(&self) -> Result<Option<Pod>, ResourceError> {
        let found = timeout(REQUEST_LIMIT, self.api().get_opt(&self.pod.name_any())).await;
        let found = found.map_err(ResourceError::other)?.map_err(ResourceError::other)?;
        let is_waiting = |pod: &Pod| !is_terminal(pod) && annotation::read(pod).is_none();
        Ok(found.filter(|pod| pod.metadata.uid == self.pod.metadata.uid && is_waiting(pod)))
    }

    /// Takes the pod as just read: the cached one has no phase, which tells the source that it is about to start.
    async fn choose_groups(&self, current: &Pod) -> Result<Vec<SecurityGroupId>, ResourceError> {
        let groups = self.context.groups.groups_for(current).await.map_err(|error| {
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

    async fn create_branches(
        &mut self,
        reservation: &Reservation,
        groups: &[SecurityGroupId],
    ) -> Result<Vec<BranchEntry>, ResourceError> {
        let (operations, mut entries) = (&self.context.operations, Vec::new());
        for branch in &reservation.adopted {
            let connected = async {
                self.set_groups(branch, groups).await?;
                self.connect(branch).await
            };
            match connected.await {
                Ok(entry) => entries.push(entry),
                Err(error) => {
                    let is_permanent = matches!(&error, ResourceError::Cloud(error) if !error.class.is_transient());
                    self.to_undo.extend(is_permanent.then(|| branch.interface.id.clone()));
                    return Err(error);
                }
            }
        }
        for &vlan in &reservation.vlans {
            let trunk_vlan = TrunkVlan { trunk: reservation.trunk.clone(), vlan };
            let created = self.create(trunk_vlan, groups, reservation.attempt);
            entries.push(operations.measure(POD_ENI_RESOURCE, "create", created).await?);
        }
        Ok(entries)
    }

    async fn create(
        &mut self,
        trunk_vlan: TrunkVlan,
        groups: &[SecurityGroupId],
        attempt: u32,
    ) -> Result<BranchEntry, ResourceError> {
        let subnet = subnet_of(self.node)?;
        let spec = InterfaceSpec {
            is_trunk: false,
            subnet: subnet.id.clone(),
            groups: groups.to_vec(),
            has_ipv6: subnet.ipv6.is_some(),
            tags: self.context.owner.branch_tags(&self.node.instance.id, &trunk_vlan, &self.uid),
        };
        let interface = self.context.ec2.create(&spec, &creation_token(&spec, &attempt.to_string())).await?;
        self.to_undo.push(interface.id.clone());
        let branch = self.trunk(|trunk| trunk.add_branch(interface, trunk_vlan, self.uid.clone(), Instant::now()))?;
        self.connect(&branch).await
    }

    async fn connect(&self, branch: &Branch) -> Result<BranchEntry, ResourceError> {
        let association = match &branch.association {
            Some(known) => known.clone(),
            None => self.associate(branch).await?,
        };
        self.trunk(|trunk| trunk.record_association(&branch.interface.id, &association))?;
        Ok(BranchEntry::new(&branch.interface, branch.trunk_vlan.vlan, subnet_of(self.node)?, association))
    }

    async fn associate(&self, Branch { interface, trunk_vlan, .. }: &Branch) -> Result<String, CloudError> {
        let (ec2, token) = (&self.context.ec2, token(&["associate", interface.id.as_str()]));
        retry_while(is_eni_not_found, || ec2.permit_attaching(interface)).await?;
        let is_too_new =
            |error: &CloudError| is_eni_not_found(error) && !error.message.contains(trunk_vlan.trunk.as_str());
        match retry_while(is_too_new, || ec2.associate(&interface.id, &trunk_vlan.trunk, trunk_vlan.vlan, &token)).await
        {
            // It was associated so long ago that EC2 has forgotten the token.
            Err(error) if is_busy(&error) => ec2.association_of(&interface.id, None).await?.ok_or(error),
            result => result,
        }
    }

    /// The VPC CNI reads the annotation once, so one that was written since `version` must not be replaced.
    async fn annotate(&mut self, entries: &[BranchEntry], mut version: String) -> Result<(), ResourceError> {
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
        // Unless the patch was clearly refused it may have been applied, and the pod may be using its branches.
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

    /// Groups that are no longer granted are removed, even if the new ones cannot be set.
    async fn sync_groups(&self) -> Result<(), ResourceError> {
        if self.held()?.is_empty() {
            return Ok(());
        }
        let source = &self.context.groups;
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
        self.trunk(|trunk| trunk.held_by(&self.uid).cloned().collect())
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
        let id = &branch.interface.id;
        // If the call goes unanswered, the groups are unknown until another succeeds.
        self.trunk(|trunk| trunk.record_groups(id, &[], Instant::now()))?;
        match self.context.ec2.set_groups(id, groups).await {
            Ok(()) => self.trunk(|trunk| trunk.record_groups(id, groups, Instant::now())),
            Err(error) if error.class.is_transient() => Err(error.into()),
            Err(error) => self.trunk(|trunk| trunk.roll_back(branch)).and(Err(error.into())),
        }
    }

    fn trunk<T>(&self, work: impl FnOnce(&mut TrunkState) -> T) -> Result<T, ResourceError> {
        self.context.trunks.with(self.node, work)
    }

    fn api(&self) -> Api<Pod> {
        Api::namespaced(self.context.client.clone(), &self.pod.namespace().unwrap_or_default())
    }

    fn note(&self, reason: &str, message: impl Into<String>) {
        self.context.recorder.record(events::reference(self.pod), EventKind::Normal, Cause::new(reason, message));
    }

    fn warn(&self, reason: &str, message: impl Into<String>) {
        self.context.recorder.record(events::reference(self.pod), EventKind::Warning, Cause::new(reason, message));
    }
}
