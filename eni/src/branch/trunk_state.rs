//! One trunk's branches and VLANs. It does no I/O, and reads no clock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::events::Cause;
use provider_core::node::{Detail, ManagedNode, RequestingPods, ResourceError};
use provider_core::{EniId, PodUid, SecurityGroupId};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::annotation;
use super::tags::{self, Owner, TrunkVlan};
use crate::ec2::{Interface, Tags};
use crate::{POD_ENI_RESOURCE, VlanId};

/// A deleted branch that is listed for longer is still there: EC2 answers "not found" for one that is too new, too.
const STALE_LISTING_LIMIT: Duration = Duration::from_mins(2);
/// For this long after a change of ours, EC2 may still list what was there before it.
const STALE_CHANGE_LIMIT: Duration = Duration::from_secs(10);

/// A branch that this installation made.
#[derive(Clone, Debug)]
pub(super) struct Branch {
    pub(super) interface: Interface,
    pub(super) trunk_vlan: TrunkVlan,
    pub(super) pod: PodUid,
    /// As EC2 gave it.
    pub(super) association: Option<String>,
    /// As the pod's annotation gave it, which is to be checked before use.
    pub(super) claimed_association: Option<String>,
    /// Set once no pod needs it.
    delete_at: Option<Instant>,
    /// When this process last made or changed it.
    changed_at: Option<Instant>,
}

impl Branch {
    fn new(interface: Interface, trunk_vlan: TrunkVlan, pod: PodUid) -> Self {
        let interface = Interface { tags: Tags::new(), ..interface };
        Self {
            interface,
            trunk_vlan,
            pod,
            association: None,
            claimed_association: None,
            delete_at: None,
            changed_at: None,
        }
    }
}

/// What an allocation has to work with.
#[derive(Debug)]
pub(super) struct Reservation {
    pub(super) trunk: EniId,
    /// Branches that an earlier try made for the pod.
    pub(super) adopted: Vec<Branch>,
    /// VLANs for new branches.
    pub(super) vlans: Vec<VlanId>,
    /// How many tries have ended in a way that used up their client tokens.
    pub(super) attempt: u32,
}

/// Whether a queued branch is to be deleted.
#[derive(Debug)]
pub(super) enum Deletion {
    Due(Box<Branch>),
    CoolingDown(Instant),
    /// Its pod lives on a de-initialised node, so no release will be called when the pod ends.
    AwaitingPod,
    Cancelled,
}

/// What others have done to a node's interfaces: changed their groups or tags, or deleted them.
#[derive(Default)]
pub(super) struct Drift {
    pub(super) warnings: Vec<(PodUid, Cause)>,
    pub(super) has_new_groups: bool,
    pub(super) wrong_tags: Vec<(EniId, Tags)>,
}

impl Drift {
    fn check_tags(&mut self, seen: &Interface, mut wanted: Tags) {
        wanted.retain(|key, value| seen.tags.get(key) != Some(value));
        self.wrong_tags.extend((!wanted.is_empty()).then(|| (seen.id.clone(), wanted)));
    }
}

/// What is known of a trunk's VLANs, apart from those of its branches.
#[derive(Debug, Default)]
struct Vlans {
    /// Those of other controllers' branches.
    foreign: BTreeSet<VlanId>,
    /// Those that pods' annotations name, whether or not EC2 has shown their branches.
    annotated: BTreeMap<PodUid, Vec<VlanId>>,
    reserved: BTreeSet<VlanId>,
    /// Those that have been used, in the order in which they were freed.
    freed: Vec<VlanId>,
}

impl Vlans {
    fn taken(&self) -> impl Iterator<Item = VlanId> {
        self.foreign.iter().chain(&self.reserved).chain(self.annotated.values().flatten()).copied()
    }

    fn mark_freed(&mut self, vlan: VlanId) {
        self.freed.retain(|other| *other != vlan);
        self.freed.push(vlan);
    }
}

#[derive(Debug)]
pub(super) struct TrunkState {
    node: ManagedNode,
    trunk: EniId,
    cool_down: Duration,
    /// The state outlives the node until its last branch is deleted.
    is_deinitialised: bool,
    branches: BTreeMap<EniId, Branch>,
    /// The pods whose branch has been deleted by someone else.
    missing_branch: BTreeSet<PodUid>,
    limit: usize,
    vlans: Vlans,
    /// Recently deleted branches, which a listing may still show.
    deleted: VecDeque<(EniId, Instant)>,
    attempts: BTreeMap<PodUid, u32>,
}

impl TrunkState {
    pub(super) fn new(node: ManagedNode, trunk: EniId, limit: u16, cool_down: Duration) -> Self {
        let (is_deinitialised, branches, missing_branch, vlans, deleted, attempts) = Default::default();
        let limit = limit.into();
        Self { node, trunk, cool_down, is_deinitialised, branches, missing_branch, limit, vlans, deleted, attempts }
    }

    pub(super) fn node(&self) -> &ManagedNode {
        &self.node
    }

    pub(super) fn trunk(&self) -> &EniId {
        &self.trunk
    }

    /// Fails if the instance belongs to another node that is still initialised.
    pub(super) fn initialise(&mut self, node: &ManagedNode, trunk: EniId) -> Result<(), ResourceError> {
        let ManagedNode { name, instance, .. } = &self.node;
        if *name != node.name && !self.is_deinitialised {
            return Err(ResourceError::other(format!("the node {name} has the instance {} too", instance.id)));
        }
        (self.node, self.trunk, self.is_deinitialised) = (node.clone(), trunk, false);
        Ok(())
    }

    pub(super) fn update_node(&mut self, node: &ManagedNode) {
        self.node = node.clone();
    }

    /// Returns every branch, each of which is to be deleted once its pod has ended.
    pub(super) fn deinitialise(&mut self) -> Vec<EniId> {
        self.is_deinitialised = true;
        self.branches.keys().cloned().collect()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.is_deinitialised && self.branches.is_empty()
    }

    /// Whether the node's reconciliation or the delete queue sees to an interface that is tagged for the instance.
    pub(super) fn manages(&self, interface: &Interface) -> bool {
        match interface.is_trunk {
            true => !self.is_deinitialised && self.trunk == interface.id,
            false => !self.is_deinitialised || self.branches.contains_key(&interface.id),
        }
    }

    pub(super) fn pods_missing_branch(&self) -> usize {
        if self.is_deinitialised { 0 } else { self.missing_branch.len() }
    }

    /// Records a complete listing of the interfaces that are tagged for the instance or named by its `pods`.
    ///
    /// A node has one branch controller, so every branch that Solopod made on it is ours, under whatever name.
    pub(super) fn observe_listing(&mut self, listing: &[Interface], pods: &[Arc<Pod>], now: Instant) {
        self.vlans.foreign.clear();
        self.deleted.retain(|(_, time)| now - *time < STALE_LISTING_LIMIT);
        let named = annotation::by_interface(pods);
        let is_live = |uid: &PodUid| pods.iter().any(|pod| pod.metadata.uid.as_deref() == Some(uid.as_str()));
        for interface in listing.iter().filter(|interface| self.deleted.iter().all(|(id, _)| *id != interface.id)) {
            let (named, tagged) = (named.get(&interface.id), tags::pod_of(interface));
            let (named_by, is_made_by_us) =
                (named.map(|(pod, _)| pod.clone()), tags::is_made_by_solopod(interface) && !interface.is_trunk);
            // An annotation can be forged and a tag edited, so neither alone takes a branch from a pod or a controller.
            let pod = match tagged {
                Some(pod) if self.node.is_elsewhere(&pod) => continue,
                Some(pod) if named_by.as_ref() == Some(&pod) || (is_made_by_us && is_live(&pod)) => Some(pod),
                tagged => named_by.or(tagged).filter(|_| is_made_by_us),
            };
            let as_named = || named.map(|(_, vlan)| TrunkVlan { trunk: self.trunk.clone(), vlan: *vlan });
            let Some(trunk_vlan) = TrunkVlan::of(interface).or_else(as_named) else { continue };
            if let Some(pod) = pod {
                self.branches
                    .entry(interface.id.clone())
                    .or_insert_with(|| Branch::new(interface.clone(), trunk_vlan, pod));
            } else if trunk_vlan.trunk == self.trunk && !self.branches.contains_key(&interface.id) {
                self.vlans.foreign.insert(trunk_vlan.vlan);
            }
        }
    }

    /// Compares a listing that began at `listed_at` with what is known, and records the groups that it shows.
    /// `pods` are the node's from before that, and all that they name has been looked for.
    pub(super) fn observe_drift(
        &mut self,
        listing: &[Interface],
        pods: &[Arc<Pod>],
        listed_at: Instant,
        owner: &Owner,
    ) -> Drift {
        let is_settled = |branch: &Branch| branch.changed_at.is_none_or(|time| listed_at >= time + STALE_CHANGE_LIMIT);
        let mut drift = Drift::default();
        for seen in listing {
            if seen.id == self.trunk && tags::is_made_by_solopod(seen) {
                drift.check_tags(seen, owner.trunk_tags(Some(&self.node.instance.id)));
            }
            let Some(branch) = self.branches.get_mut(&seen.id).filter(|it| is_settled(it)) else { continue };
            drift.check_tags(seen, owner.branch_tags(&self.node.instance.id, &branch.trunk_vlan, &branch.pod));
            let (id, after) = (&seen.id, &seen.groups);
            let before = std::mem::replace(&mut branch.interface.groups, after.clone());
            drift.has_new_groups |= before != *after;
            if before != *after && !before.is_empty() {
                let message = format!("Someone changed the groups of {id} from {before:?} to {after:?}; undoing that");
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

    /// Records a pod's annotation. A forged one holds no more VLANs than the pod was scheduled with.
    pub(super) fn observe_pod(&mut self, uid: &PodUid, pod: &Pod) {
        let mut entries = annotation::entries(pod);
        entries.truncate(RequestingPods::requested(pod, POD_ENI_RESOURCE) as usize);
        if !entries.is_empty() {
            self.vlans.annotated.insert(uid.clone(), entries.iter().map(|entry| entry.vlan_id).collect());
        }
        for entry in entries {
            if let Some(branch) = self.branches.get_mut(&entry.eni_id).filter(|branch| branch.pod == *uid) {
                branch.claimed_association = Some(entry.association_id).filter(|id| !id.is_empty());
            }
        }
    }

    /// Records all the node's pods, and schedules the deletion of the branches that none of them needs.
    pub(super) fn observe_pods(&mut self, pods: &[Arc<Pod>], now: Instant) -> Vec<EniId> {
        let pods: BTreeMap<_, _> = pods.iter().filter_map(|pod| Some((PodUid::of(pod).ok()?, &**pod))).collect();
        self.vlans.annotated.retain(|uid, _| pods.contains_key(uid));
        self.attempts.retain(|uid, _| pods.contains_key(uid));
        pods.iter().for_each(|(uid, pod)| self.observe_pod(uid, pod));
        let is_needed = |branch: &Branch| pods.get(&branch.pod).is_some_and(|pod| self.needs(pod, branch));
        let unneeded: Vec<_> = self.held().filter(|it| !is_needed(it)).map(|it| it.interface.id.clone()).collect();
        self.schedule_deletion(&unneeded, now + self.cool_down);
        unneeded
    }

    /// A live pod needs each branch made for it, unless its annotation clearly prefers others that were.
    fn needs(&self, pod: &Pod, branch: &Branch) -> bool {
        let entries = annotation::entries(pod);
        let is_sibling = |id| self.branches.get(id).is_some_and(|other| other.pod == branch.pod);
        entries.iter().any(|it| it.eni_id == branch.interface.id) || !entries.iter().any(|it| is_sibling(&it.eni_id))
    }

    /// Schedules the deletion of the branches of a pod that has finished or is gone.
    pub(super) fn release(&mut self, pod: &PodUid, now: Instant) -> Vec<EniId> {
        self.attempts.remove(pod);
        self.missing_branch.remove(pod);
        self.vlans.annotated.remove(pod).into_iter().flatten().for_each(|vlan| self.vlans.mark_freed(vlan));
        let ids: Vec<_> = self.held_by(pod).map(|branch| branch.interface.id.clone()).collect();
        self.schedule_deletion(&ids, now + self.cool_down);
        ids
    }

    fn schedule_deletion(&mut self, ids: &[EniId], delete_at: Instant) {
        for branch in self.branches.values_mut().filter(|branch| ids.contains(&branch.interface.id)) {
            branch.delete_at = Some(delete_at);
        }
    }

    /// Releases the branches that earlier tries made for a waiting pod and that it cannot use, as they may fill the trunk.
    pub(super) fn release_unusable(&mut self, pod: &PodUid, now: Instant) -> Vec<EniId> {
        self.vlans.annotated.remove(pod);
        let ids: Vec<_> =
            self.held_by(pod).filter(|it| !self.is_usable(it)).map(|it| it.interface.id.clone()).collect();
        if !ids.is_empty() {
            self.schedule_deletion(&ids, now + self.cool_down);
            self.rotate_tokens(pod);
        }
        ids
    }

    /// Finds room for all `count` branches of a pod, or for none.
    pub(super) fn reserve(&mut self, pod: &PodUid, count: usize) -> Option<Reservation> {
        self.vlans.annotated.remove(pod);
        let adopted: Vec<_> = self.held_by(pod).filter(|it| self.is_usable(it)).take(count).cloned().collect();
        let (used, missing) = (self.used(), count - adopted.len());
        if missing > self.limit.saturating_sub(used.len()) {
            return None;
        }
        let never_used = VlanId::all().filter(|vlan| !self.vlans.freed.contains(vlan));
        let free = never_used.chain(self.vlans.freed.iter().copied()).filter(|vlan| !used.contains(vlan));
        let vlans: Vec<_> = free.take(missing).collect();
        self.vlans.reserved.extend(&vlans);
        let attempt = self.attempts.get(pod).copied().unwrap_or(0);
        Some(Reservation { trunk: self.trunk.clone(), adopted, vlans, attempt })
    }

    /// Records a branch that EC2 has just created on a reserved VLAN.
    pub(super) fn add_branch(
        &mut self,
        interface: Interface,
        trunk_vlan: TrunkVlan,
        pod: PodUid,
        now: Instant,
    ) -> Branch {
        let branch = Branch { changed_at: Some(now), ..Branch::new(interface, trunk_vlan, pod) };
        self.branches.insert(branch.interface.id.clone(), branch.clone());
        branch
    }

    pub(super) fn record_association(&mut self, id: &EniId, association: &str) {
        if let Some(branch) = self.branches.get_mut(id) {
            branch.association = Some(association.to_owned());
        }
    }

    /// No `groups` means that they are unknown.
    pub(super) fn record_groups(&mut self, id: &EniId, groups: &[SecurityGroupId], now: Instant) {
        if let Some(branch) = self.branches.get_mut(id) {
            (branch.interface.groups, branch.changed_at) = (groups.to_vec(), Some(now));
        }
    }

    /// Goes back to a branch as it was `before` a change that EC2 refused.
    pub(super) fn roll_back(&mut self, before: &Branch) {
        if let Some(branch) = self.branches.get_mut(&before.interface.id) {
            *branch = Branch { delete_at: branch.delete_at, ..before.clone() };
        }
    }

    /// Ends a reservation, whose VLANs stay in use if branches were added on them. The `failed` ones need no cool-down.
    pub(super) fn unreserve(&mut self, reservation: &Reservation, failed: &[EniId], now: Instant) {
        self.vlans.reserved.retain(|vlan| !reservation.vlans.contains(vlan));
        self.schedule_deletion(failed, now);
    }

    /// Gives the pod's next allocation new client tokens, as the last ones name deleted branches.
    pub(super) fn rotate_tokens(&mut self, pod: &PodUid) {
        *self.attempts.entry(pod.clone()).or_default() += 1;
    }

    /// Checks a queued branch against its pod as it is now, which `live_pod` finds.
    pub(super) fn check_deletion(
        &mut self,
        id: &EniId,
        live_pod: impl FnOnce(&PodUid) -> Option<Arc<Pod>>,
        now: Instant,
    ) -> Deletion {
        let Some(branch) = self.branches.get_mut(id) else { return Deletion::Cancelled };
        match live_pod(&branch.pod) {
            Some(pod) if annotation::entries(&pod).iter().any(|entry| entry.eni_id == *id) => branch.delete_at = None,
            Some(_) => {}
            None => branch.delete_at = branch.delete_at.or(Some(now + self.cool_down)),
        }
        match branch.delete_at {
            Some(time) if time <= now => Deletion::Due(Box::new(branch.clone())),
            Some(time) => Deletion::CoolingDown(time),
            None if self.is_deinitialised => Deletion::AwaitingPod,
            None => Deletion::Cancelled,
        }
    }

    /// Frees the VLAN and the slot of a branch that EC2 has deleted.
    pub(super) fn mark_deleted(&mut self, id: &EniId, now: Instant) {
        let Some(branch) = self.branches.remove(id) else { return };
        self.vlans.mark_freed(branch.trunk_vlan.vlan);
        self.deleted.truncate(usize::from(VlanId::COUNT) - 1);
        self.deleted.push_front((branch.interface.id, now));
    }

    pub(super) fn held_by(&self, pod: &PodUid) -> impl Iterator<Item = &Branch> {
        self.held().filter(move |branch| branch.pod == *pod)
    }

    pub(super) fn free_slots(&self) -> usize {
        self.limit.saturating_sub(self.used().len())
    }

    pub(super) fn introspect(&self, detail: Detail, now: Instant) -> Value {
        let held = self.held().count();
        let mut state = json!({
            "trunk": self.trunk,
            "freeSlots": self.free_slots(),
            "held": held,
            "deleting": self.branches.len() - held,
            "foreign": self.vlans.foreign.len(),
        });
        if detail == Detail::Full {
            let describe = |it: &Branch| {
                let Interface { id, ipv4, ipv6, groups, .. } = &it.interface;
                let seconds = it.delete_at.map(|time| time.saturating_duration_since(now).as_secs());
                json!({ "id": id, "pod": it.pod, "vlan": it.trunk_vlan.vlan, "ipv4": ipv4, "ipv6": ipv6, "groups": groups, "deleteInSeconds": seconds })
            };
            state["branches"] = self.branches.values().map(describe).collect();
            state["usedVlans"] = json!(self.used());
        }
        state
    }

    fn held(&self) -> impl Iterator<Item = &Branch> {
        self.branches.values().filter(|branch| branch.delete_at.is_none())
    }

    fn is_usable(&self, branch: &Branch) -> bool {
        let is_in_subnet = self.node.subnet.as_ref().is_some_and(|subnet| subnet.id == branch.interface.subnet);
        branch.trunk_vlan.trunk == self.trunk && is_in_subnet && self.has_own_vlan(branch)
    }

    /// A branch whose creation went unanswered can turn up after its VLAN was given to another.
    fn has_own_vlan(&self, branch: &Branch) -> bool {
        let vlan = branch.trunk_vlan.vlan;
        let shares_vlan = |other: &Branch| other.trunk_vlan.vlan == vlan && other.interface.id != branch.interface.id;
        branch.association.is_some()
            || !(self.branches.values().any(shares_vlan) || self.vlans.taken().any(|it| it == vlan))
    }

    /// Each VLAN in use takes one of the trunk's slots.
    fn used(&self) -> BTreeSet<VlanId> {
        self.branches.values().map(|branch| branch.trunk_vlan.vlan).chain(self.vlans.taken()).collect()
    }
}

#[cfg(test)]
mod tests {
    use provider_core::node::{InstanceDetails, Subnet};

    use super::*;

    const COOL_DOWN: Duration = Duration::from_secs(60);

    fn owner() -> Owner {
        Owner::new("c", "r")
    }

    fn trunk(limit: u16) -> TrunkState {
        let subnet = Subnet::new("subnet-1".parse().unwrap(), None, None);
        let instance = InstanceDetails::new("i-1".parse().unwrap(), "m5.large", subnet.id.clone());
        TrunkState::new(ManagedNode::new("n", instance, Some(subnet)), "eni-trunk".parse().unwrap(), limit, COOL_DOWN)
    }

    fn branch(owner: &Owner, id: &str, vlan: u16, pod: &str) -> Interface {
        let trunk_vlan = TrunkVlan { trunk: "eni-trunk".parse().unwrap(), vlan: vlan.try_into().unwrap() };
        let tags = owner.branch_tags(&"i-1".parse().unwrap(), &trunk_vlan, &pod.parse().unwrap());
        Interface { tags, ..Interface::new(id.parse().unwrap(), "subnet-1".parse().unwrap()) }
    }

    fn pod(uid: &str, annotation: &str) -> Arc<Pod> {
        let container = json!({ "name": "a", "resources": { "requests": { POD_ENI_RESOURCE: "1" } } });
        let metadata = json!({ "uid": uid, "annotations": { crate::POD_ENI_ANNOTATION: annotation } });
        serde_json::from_value(json!({ "metadata": metadata, "spec": { "containers": [container] } })).unwrap()
    }

    fn reserve(trunk: &mut TrunkState, pod: &str, count: usize) -> Option<Vec<u16>> {
        Some(trunk.reserve(&pod.parse().unwrap(), count)?.vlans.into_iter().map(u16::from).collect())
    }

    #[test]
    fn the_vlan_that_has_been_free_longest_is_next() {
        let mut trunk = trunk(120);
        trunk.observe_listing(
            &Vec::from_iter((1..=119).map(|n| branch(&owner(), &format!("eni-{n}"), n, "old"))),
            &[],
            Instant::now(),
        );
        for id in ["eni-50", "eni-3", "eni-70"] {
            trunk.mark_deleted(&id.parse().unwrap(), Instant::now());
        }
        assert_eq!(reserve(&mut trunk, "new", 5), None);
        assert_eq!(reserve(&mut trunk, "new", 4), Some(vec![120, 50, 3, 70]));
    }

    #[test]
    fn foreign_branches_and_annotations_hold_vlans_and_are_never_deleted() {
        let mut trunk = trunk(3);
        let mut theirs = branch(&owner(), "eni-1", 1, "gone");
        theirs.tags.retain(|key, _| !key.starts_with("solopod.io/"));
        trunk.observe_listing(&[theirs], &[pod("forger", r#"[{"eniId": "eni-1", "vlanId": 1}]"#)], Instant::now());
        let greedy = pod("a", r#"[{"eniId": "eni-x", "vlanId": 2}, {"eniId": "eni-y", "vlanId": 3}]"#);
        assert_eq!(trunk.observe_pods(&[greedy], Instant::now()), []);
        assert_eq!(reserve(&mut trunk, "new", 1), Some(vec![3]));
        assert_eq!(reserve(&mut trunk, "another", 1), None);
    }

    #[test]
    fn only_a_missing_pod_or_a_true_annotation_releases_a_branch() {
        for (pods, released) in [
            (vec![], vec!["eni-1", "eni-2"]),
            (vec![pod("a", r#"[{"eniId": "eni-2", "vlanId": 2}]"#)], vec!["eni-1"]),
            (vec![pod("a", r#"[{"eniId": "eni-forged", "vlanId": 2}]"#)], vec![]),
            (vec![pod("a", "[]")], vec![]),
            (vec![pod("a", "{broken")], vec![]),
        ] {
            let mut trunk = trunk(9);
            trunk.observe_listing(
                &[branch(&owner(), "eni-1", 1, "a"), branch(&owner(), "eni-2", 2, "a")],
                &pods,
                Instant::now(),
            );
            let found = trunk.observe_pods(&pods, Instant::now());
            assert_eq!(found.iter().map(EniId::as_str).collect::<Vec<_>>(), released, "{pods:?}");
        }
    }

    #[test]
    fn no_edit_of_a_tag_takes_a_branch_from_its_pod() {
        let (original, pods) = (branch(&owner(), "eni-1", 1, "a"), [pod("a", r#"[{"eniId": "eni-1", "vlanId": 1}]"#)]);
        for (key, value) in original.tags.keys().flat_map(|key| [(key, Some("edited")), (key, None)]) {
            let (mut trunk, mut edited) = (trunk(9), original.clone());
            edited.tags.remove(key);
            edited.tags.extend(value.map(|value| (key.clone(), value.to_owned())));
            trunk.observe_listing(&[edited], &pods, Instant::now());
            assert_eq!(trunk.observe_pods(&pods, Instant::now()), [], "{key}");
            assert_eq!(trunk.release(&"a".parse().unwrap(), Instant::now()).len(), 1, "{key}");
        }
    }

    #[test]
    fn a_late_branch_is_not_adopted_on_a_vlan_that_another_has() {
        let mut trunk = trunk(9);
        let listing = [("eni-1", 1, "a"), ("eni-2", 1, "b"), ("eni-3", 2, "c")];
        trunk.observe_listing(&listing.map(|(id, vlan, pod)| branch(&owner(), id, vlan, pod)), &[], Instant::now());
        assert_eq!(reserve(&mut trunk, "a", 1), Some(vec![3]));
        assert_eq!(reserve(&mut trunk, "c", 1), Some(vec![]));
    }

    #[test]
    fn branches_that_share_a_vlan_do_not_fill_the_trunk_for_ever() {
        let mut trunk = trunk(2);
        let listing = [("eni-1", 1, "a"), ("eni-2", 1, "b"), ("eni-3", 2, "c")];
        trunk.observe_listing(&listing.map(|(id, vlan, pod)| branch(&owner(), id, vlan, pod)), &[], Instant::now());
        assert_eq!(reserve(&mut trunk, "a", 1), None);

        let released = ["a", "c"].map(|pod| trunk.release_unusable(&pod.parse().unwrap(), Instant::now())).concat();
        assert_eq!(released.iter().map(EniId::as_str).collect::<Vec<_>>(), ["eni-1"]);
        trunk.mark_deleted(&released[0], Instant::now());
        assert_eq!(reserve(&mut trunk, "b", 1), Some(vec![]));
    }

    #[test]
    fn a_deleted_branch_comes_back_only_if_it_is_listed_long_after() {
        let (mut trunk, listing, now) = (trunk(1), vec![branch(&owner(), "eni-1", 1, "a")], Instant::now());
        trunk.observe_listing(&listing, &[], now);
        trunk.mark_deleted(&listing[0].id, now);
        trunk.observe_listing(&listing, &[], now);
        assert_eq!(trunk.free_slots(), 1);

        let later = now + STALE_LISTING_LIMIT;
        trunk.observe_listing(&listing, &[], later);
        assert_eq!(trunk.observe_pods(&[], later), [listing[0].id.clone()]);
    }

    #[test]
    fn a_branch_is_deleted_a_cool_down_after_its_pod_and_never_before() {
        let (mut trunk, listing, now) = (trunk(1), vec![branch(&owner(), "eni-1", 1, "a")], Instant::now());
        let (id, live) = (&listing[0].id, |_: &PodUid| Some(pod("a", r#"[{"eniId": "eni-1", "vlanId": 1}]"#)));
        trunk.observe_listing(&listing, &[], now);
        trunk.observe_pods(&[], now);
        assert!(matches!(trunk.check_deletion(id, live, now + COOL_DOWN), Deletion::Cancelled));
        trunk.deinitialise();
        assert!(matches!(trunk.check_deletion(id, live, now), Deletion::AwaitingPod));
        assert!(
            matches!(trunk.check_deletion(id, |_| None, now), Deletion::CoolingDown(end) if end == now + COOL_DOWN)
        );
        assert!(matches!(trunk.check_deletion(id, |_| None, now + COOL_DOWN), Deletion::Due(_)));
        assert!(!trunk.is_finished());
        trunk.mark_deleted(id, now + COOL_DOWN);
        assert!(trunk.is_finished());
    }
}
