//! One trunk's branches and VLANs. It decides, and does no I/O.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::node::{Detail, ManagedNode, RequestingPods};
use provider_core::{EniId, PodUid};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::annotation;
use super::tags::{self, Place};
use crate::ec2::{Interface, Tags};
use crate::{POD_ENI_RESOURCE, VlanId};

/// A deleted branch that is listed for longer is still there: EC2 answers "not found" for one that is too new, too.
const STALE_LISTING_LIMIT: Duration = Duration::from_mins(2);

/// A branch that this installation made.
#[derive(Clone, Debug)]
pub(super) struct Branch {
    pub(super) interface: Interface,
    pub(super) place: Place,
    pub(super) pod: PodUid,
    /// As EC2 gave it.
    pub(super) association: Option<String>,
    /// As the pod's annotation gave it, which is to be checked before use.
    pub(super) claimed_association: Option<String>,
    /// Set once no pod needs it.
    pub(super) delete_at: Option<Instant>,
    /// When this process last made or changed it.
    pub(super) changed_at: Option<Instant>,
}

impl Branch {
    pub(super) fn new(interface: Interface, place: Place, pod: PodUid) -> Self {
        let interface = Interface { tags: Tags::new(), ..interface };
        Self { interface, place, pod, association: None, claimed_association: None, delete_at: None, changed_at: None }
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

#[derive(Debug)]
pub(super) struct Ledger {
    pub(super) node: ManagedNode,
    pub(super) trunk: EniId,
    /// The node is de-initialised. The ledger stays until its last branch is deleted.
    pub(super) is_retired: bool,
    pub(super) branches: BTreeMap<EniId, Branch>,
    /// The pods whose branch has been deleted by someone else.
    pub(super) missing_branch: BTreeSet<PodUid>,
    limit: usize,
    /// The VLANs of other controllers' branches.
    foreign: BTreeSet<VlanId>,
    /// The VLANs that pods' annotations name, whether or not EC2 has shown their branches.
    annotated: BTreeMap<PodUid, Vec<VlanId>>,
    reserved: BTreeSet<VlanId>,
    /// The VLANs that have been used, in the order in which they were freed.
    freed: Vec<VlanId>,
    /// Lately deleted branches, which a listing may still show.
    deleted: VecDeque<(EniId, Instant)>,
    attempts: BTreeMap<PodUid, u32>,
}

impl Ledger {
    pub(super) fn new(node: ManagedNode, trunk: EniId, limit: u16) -> Self {
        let (branches, missing_branch, foreign, annotated, reserved, freed, deleted, attempts) = Default::default();
        let limit = limit.into();
        Self {
            node,
            trunk,
            is_retired: false,
            branches,
            missing_branch,
            limit,
            foreign,
            annotated,
            reserved,
            freed,
            deleted,
            attempts,
        }
    }

    /// Takes in a complete listing of the interfaces that are tagged for the instance or named by its `pods`.
    ///
    /// A node has one branch controller, so every branch that Solopod made on it is ours, under whatever name.
    pub(super) fn observe_listing(&mut self, listing: &[Interface], pods: &[Arc<Pod>]) {
        self.foreign.clear();
        self.deleted.retain(|(_, time)| time.elapsed() < STALE_LISTING_LIMIT);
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
            let as_named = || named.map(|(_, vlan)| Place { trunk: self.trunk.clone(), vlan: *vlan });
            let Some(place) = Place::of(interface).or_else(as_named) else { continue };
            if let Some(pod) = pod {
                self.branches.entry(interface.id.clone()).or_insert_with(|| Branch::new(interface.clone(), place, pod));
            } else if place.trunk == self.trunk && !self.branches.contains_key(&interface.id) {
                self.foreign.insert(place.vlan);
            }
        }
    }

    /// Takes in a pod's annotation. A forged one holds no more VLANs than the pod was scheduled with.
    pub(super) fn observe_pod(&mut self, uid: &PodUid, pod: &Pod) {
        let mut entries = annotation::entries(pod);
        entries.truncate(RequestingPods::requested(pod, POD_ENI_RESOURCE) as usize);
        if !entries.is_empty() {
            self.annotated.insert(uid.clone(), entries.iter().map(|entry| entry.vlan_id).collect());
        }
        for entry in entries {
            if let Some(branch) = self.branches.get_mut(&entry.eni_id).filter(|branch| branch.pod == *uid) {
                branch.claimed_association = Some(entry.association_id).filter(|id| !id.is_empty());
            }
        }
    }

    /// Takes in all the node's pods, and dooms the branches that none of them needs.
    pub(super) fn observe_pods(&mut self, pods: &[Arc<Pod>], delete_at: Instant) -> Vec<EniId> {
        let pods: BTreeMap<_, _> = pods.iter().filter_map(|pod| Some((PodUid::of(pod).ok()?, &**pod))).collect();
        self.annotated.retain(|uid, _| pods.contains_key(uid));
        self.attempts.retain(|uid, _| pods.contains_key(uid));
        pods.iter().for_each(|(uid, pod)| self.observe_pod(uid, pod));
        let is_needed = |branch: &Branch| pods.get(&branch.pod).is_some_and(|pod| self.needs(pod, branch));
        let unneeded: Vec<_> = self.held().filter(|it| !is_needed(it)).map(|it| it.interface.id.clone()).collect();
        self.doom(&unneeded, delete_at);
        unneeded
    }

    /// A live pod needs each branch made for it, unless its annotation clearly prefers others that were.
    fn needs(&self, pod: &Pod, branch: &Branch) -> bool {
        let entries = annotation::entries(pod);
        let is_sibling = |id| self.branches.get(id).is_some_and(|other| other.pod == branch.pod);
        entries.iter().any(|it| it.eni_id == branch.interface.id) || !entries.iter().any(|it| is_sibling(&it.eni_id))
    }

    /// Dooms the branches of a pod that has finished or is gone.
    pub(super) fn release(&mut self, pod: &PodUid, delete_at: Instant) -> Vec<EniId> {
        self.attempts.remove(pod);
        self.missing_branch.remove(pod);
        self.annotated.remove(pod).into_iter().flatten().for_each(|vlan| self.mark_freed(vlan));
        let ids: Vec<_> = self.held_by(pod).map(|branch| branch.interface.id.clone()).collect();
        self.doom(&ids, delete_at);
        ids
    }

    pub(super) fn doom(&mut self, ids: &[EniId], delete_at: Instant) {
        for branch in self.branches.values_mut().filter(|branch| ids.contains(&branch.interface.id)) {
            branch.delete_at = Some(delete_at);
        }
    }

    /// Dooms the branches that earlier tries made for a waiting pod and that it cannot use, as they may fill the trunk.
    pub(super) fn doom_unusable(&mut self, pod: &PodUid, delete_at: Instant) -> Vec<EniId> {
        self.annotated.remove(pod);
        let ids: Vec<_> =
            self.held_by(pod).filter(|it| !self.is_usable(it)).map(|it| it.interface.id.clone()).collect();
        if !ids.is_empty() {
            self.doom(&ids, delete_at);
            self.spend_tokens(pod);
        }
        ids
    }

    /// Finds room for all `count` branches of a pod, or for none.
    pub(super) fn reserve(&mut self, pod: &PodUid, count: usize) -> Option<Reservation> {
        self.annotated.remove(pod);
        let adopted: Vec<_> = self.held_by(pod).filter(|it| self.is_usable(it)).take(count).cloned().collect();
        let (used, missing) = (self.used(), count - adopted.len());
        if missing > self.limit.saturating_sub(used.len()) {
            return None;
        }
        let never_used = VlanId::all().filter(|vlan| !self.freed.contains(vlan));
        let free = never_used.chain(self.freed.iter().copied()).filter(|vlan| !used.contains(vlan));
        let vlans: Vec<_> = free.take(missing).collect();
        self.reserved.extend(&vlans);
        let attempt = self.attempts.get(pod).copied().unwrap_or(0);
        Some(Reservation { trunk: self.trunk.clone(), adopted, vlans, attempt })
    }

    /// Ends a reservation. Its VLANs stay in use if branches have been added on them.
    pub(super) fn unreserve(&mut self, reservation: &Reservation) {
        self.reserved.retain(|vlan| !reservation.vlans.contains(vlan));
    }

    pub(super) fn spend_tokens(&mut self, pod: &PodUid) {
        *self.attempts.entry(pod.clone()).or_default() += 1;
    }

    /// Frees the VLAN and the slot of a branch that EC2 has deleted.
    pub(super) fn forget(&mut self, id: &EniId) {
        let Some(branch) = self.branches.remove(id) else { return };
        self.mark_freed(branch.place.vlan);
        self.deleted.truncate(usize::from(VlanId::COUNT) - 1);
        self.deleted.push_front((branch.interface.id, Instant::now()));
    }

    pub(super) fn held_by(&self, pod: &PodUid) -> impl Iterator<Item = &Branch> {
        self.held().filter(move |branch| branch.pod == *pod)
    }

    pub(super) fn free_slots(&self) -> usize {
        self.limit.saturating_sub(self.used().len())
    }

    pub(super) fn introspect(&self, detail: Detail) -> Value {
        let held = self.held().count();
        let mut state = json!({
            "trunk": self.trunk,
            "freeSlots": self.free_slots(),
            "held": held,
            "deleting": self.branches.len() - held,
            "foreign": self.foreign.len(),
        });
        if detail == Detail::Full {
            let describe = |it: &Branch| {
                let Interface { id, ipv4, ipv6, groups, .. } = &it.interface;
                let seconds = it.delete_at.map(|time| time.saturating_duration_since(Instant::now()).as_secs());
                json!({ "id": id, "pod": it.pod, "vlan": it.place.vlan, "ipv4": ipv4, "ipv6": ipv6, "groups": groups, "deleteInSeconds": seconds })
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
        branch.place.trunk == self.trunk && branch.interface.subnet == self.node.subnet.id && self.has_own_vlan(branch)
    }

    /// A branch whose creation went unanswered can turn up after its VLAN was given to another.
    fn has_own_vlan(&self, branch: &Branch) -> bool {
        let vlan = branch.place.vlan;
        let is_rival = |other: &Branch| other.place.vlan == vlan && other.interface.id != branch.interface.id;
        branch.association.is_some() || !(self.branches.values().any(is_rival) || self.others().any(|it| it == vlan))
    }

    /// Each VLAN in use takes one of the trunk's slots.
    fn used(&self) -> BTreeSet<VlanId> {
        self.branches.values().map(|branch| branch.place.vlan).chain(self.others()).collect()
    }

    fn others(&self) -> impl Iterator<Item = VlanId> {
        self.foreign.iter().chain(&self.reserved).chain(self.annotated.values().flatten()).copied()
    }

    fn mark_freed(&mut self, vlan: VlanId) {
        self.freed.retain(|other| *other != vlan);
        self.freed.push(vlan);
    }
}

#[cfg(test)]
mod tests {
    use provider_core::node::{InstanceDetails, Subnet};

    use super::*;
    use crate::branch::Owner;

    fn owner() -> Owner {
        Owner::new("c", "r")
    }

    fn ledger(limit: u16) -> Ledger {
        let subnet = Subnet::new("subnet-1".parse().unwrap(), None, None);
        let instance = InstanceDetails::new("i-1".parse().unwrap(), "m5.large", subnet.id.clone());
        Ledger::new(ManagedNode::new("n", instance, subnet), "eni-trunk".parse().unwrap(), limit)
    }

    fn branch(owner: &Owner, id: &str, vlan: u16, pod: &str) -> Interface {
        let place = Place { trunk: "eni-trunk".parse().unwrap(), vlan: vlan.try_into().unwrap() };
        let tags = owner.branch_tags(&"i-1".parse().unwrap(), &place, &pod.parse().unwrap());
        Interface { tags, ..Interface::new(id.parse().unwrap(), "subnet-1".parse().unwrap()) }
    }

    fn pod(uid: &str, annotation: &str) -> Arc<Pod> {
        let container = json!({ "name": "a", "resources": { "requests": { POD_ENI_RESOURCE: "1" } } });
        let metadata = json!({ "uid": uid, "annotations": { crate::POD_ENI_ANNOTATION: annotation } });
        serde_json::from_value(json!({ "metadata": metadata, "spec": { "containers": [container] } })).unwrap()
    }

    fn reserve(ledger: &mut Ledger, pod: &str, count: usize) -> Option<Vec<u16>> {
        Some(ledger.reserve(&pod.parse().unwrap(), count)?.vlans.into_iter().map(u16::from).collect())
    }

    #[test]
    fn the_vlan_that_has_been_free_longest_is_next() {
        let mut ledger = ledger(120);
        ledger
            .observe_listing(&Vec::from_iter((1..=119).map(|n| branch(&owner(), &format!("eni-{n}"), n, "old"))), &[]);
        for id in ["eni-50", "eni-3", "eni-70"] {
            ledger.forget(&id.parse().unwrap());
        }
        assert_eq!(reserve(&mut ledger, "new", 5), None);
        assert_eq!(reserve(&mut ledger, "new", 4), Some(vec![120, 50, 3, 70]));
    }

    #[test]
    fn foreign_branches_and_annotations_hold_vlans_and_are_never_doomed() {
        let mut ledger = ledger(3);
        let mut theirs = branch(&owner(), "eni-1", 1, "gone");
        theirs.tags.retain(|key, _| !key.starts_with("solopod.io/"));
        ledger.observe_listing(&[theirs], &[pod("forger", r#"[{"eniId": "eni-1", "vlanId": 1}]"#)]);
        let greedy = pod("a", r#"[{"eniId": "eni-x", "vlanId": 2}, {"eniId": "eni-y", "vlanId": 3}]"#);
        assert_eq!(ledger.observe_pods(&[greedy], Instant::now()), []);
        assert_eq!(reserve(&mut ledger, "new", 1), Some(vec![3]));
        assert_eq!(reserve(&mut ledger, "another", 1), None);
    }

    #[test]
    fn only_a_missing_pod_or_a_true_annotation_dooms_a_branch() {
        for (pods, doomed) in [
            (vec![], vec!["eni-1", "eni-2"]),
            (vec![pod("a", r#"[{"eniId": "eni-2", "vlanId": 2}]"#)], vec!["eni-1"]),
            (vec![pod("a", r#"[{"eniId": "eni-forged", "vlanId": 2}]"#)], vec![]),
            (vec![pod("a", "[]")], vec![]),
            (vec![pod("a", "{broken")], vec![]),
        ] {
            let mut ledger = ledger(9);
            ledger.observe_listing(&[branch(&owner(), "eni-1", 1, "a"), branch(&owner(), "eni-2", 2, "a")], &pods);
            let found = ledger.observe_pods(&pods, Instant::now());
            assert_eq!(found.iter().map(EniId::as_str).collect::<Vec<_>>(), doomed, "{pods:?}");
        }
    }

    #[test]
    fn no_edit_of_a_tag_takes_a_branch_from_its_pod() {
        let (original, pods) = (branch(&owner(), "eni-1", 1, "a"), [pod("a", r#"[{"eniId": "eni-1", "vlanId": 1}]"#)]);
        for (key, value) in original.tags.keys().flat_map(|key| [(key, Some("edited")), (key, None)]) {
            let (mut ledger, mut edited) = (ledger(9), original.clone());
            edited.tags.remove(key);
            edited.tags.extend(value.map(|value| (key.clone(), value.to_owned())));
            ledger.observe_listing(&[edited], &pods);
            assert_eq!(ledger.observe_pods(&pods, Instant::now()), [], "{key}");
            assert_eq!(ledger.release(&"a".parse().unwrap(), Instant::now()).len(), 1, "{key}");
        }
    }

    #[test]
    fn a_late_branch_is_not_adopted_on_a_vlan_that_another_has() {
        let mut ledger = ledger(9);
        let listing = [("eni-1", 1, "a"), ("eni-2", 1, "b"), ("eni-3", 2, "c")];
        ledger.observe_listing(&listing.map(|(id, vlan, pod)| branch(&owner(), id, vlan, pod)), &[]);
        assert_eq!(reserve(&mut ledger, "a", 1), Some(vec![3]));
        assert_eq!(reserve(&mut ledger, "c", 1), Some(vec![]));
    }

    #[test]
    fn branches_that_share_a_vlan_do_not_fill_the_trunk_for_ever() {
        let mut ledger = ledger(2);
        let listing = [("eni-1", 1, "a"), ("eni-2", 1, "b"), ("eni-3", 2, "c")];
        ledger.observe_listing(&listing.map(|(id, vlan, pod)| branch(&owner(), id, vlan, pod)), &[]);
        assert_eq!(reserve(&mut ledger, "a", 1), None);

        let doomed = ["a", "c"].map(|pod| ledger.doom_unusable(&pod.parse().unwrap(), Instant::now())).concat();
        assert_eq!(doomed.iter().map(EniId::as_str).collect::<Vec<_>>(), ["eni-1"]);
        ledger.forget(&doomed[0]);
        assert_eq!(reserve(&mut ledger, "b", 1), Some(vec![]));
    }

    #[tokio::test(start_paused = true)]
    async fn a_deleted_branch_comes_back_only_if_it_is_listed_long_after() {
        let (mut ledger, listing) = (ledger(1), vec![branch(&owner(), "eni-1", 1, "a")]);
        ledger.observe_listing(&listing, &[]);
        ledger.forget(&listing[0].id);
        ledger.observe_listing(&listing, &[]);
        assert_eq!(ledger.free_slots(), 1);

        tokio::time::advance(STALE_LISTING_LIMIT).await;
        ledger.observe_listing(&listing, &[]);
        assert_eq!(ledger.observe_pods(&[], Instant::now()), [listing[0].id.clone()]);
    }
}
