//! Compares EC2's listing with the pods: adds the instances that are ours, and terminates orphans.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use provider_core::InstanceId;
use provider_core::pod::Cause;
use tokio::time::Instant;

use super::effects::Effect;
use super::instances::{Claim, ClaimState, ManagedInstance, Role};
use super::offerings::Offering;
use super::planner::{Stage, Unclaimed};
use super::state::Model;
use super::termination::{Pods, Trigger};
use crate::ec2::{Instance, InstanceState, VISIBLE_WITHIN};
use crate::ownership::Ownership;
use crate::tags::OwnerTags;

/// What was launched for a pod that no listing showed is kept this long, for that pod to ask.
const KEEP_ADOPTED: Duration = Duration::from_secs(10);

/// What a listing of EC2 leaves to be compared with the pods.
#[derive(Default)]
pub struct Listing {
    /// Ours, but not known yet.
    found: BTreeMap<InstanceId, (OwnerTags, Instance)>,
    /// The node of each claimed instance.
    claimed: BTreeMap<InstanceId, String>,
    /// Known, but not listed.
    pub unlisted: Vec<InstanceId>,
    pub of_other_cluster: Vec<InstanceId>,
}

impl Listing {
    pub fn nodes(&self) -> BTreeSet<String> {
        self.claimed.values().chain(self.found.values().map(|(owner, _)| &owner.node)).cloned().collect()
    }

    /// Leaves the instances of a node whose pods are unknown to the next collection.
    pub fn skip(&mut self, node: &str) {
        self.claimed.retain(|_, own| own != node);
        self.found.retain(|_, (owner, _)| owner.node != node);
    }
}

impl Model {
    /// Brings the known instances up to date, from a listing that began at `began`.
    pub fn instances_listed(&mut self, mut listed: BTreeMap<InstanceId, Instance>, began: Instant) -> Listing {
        let mut listing = Listing::default();
        for id in self.instances.iter().map(|it| it.observed.id.clone()).collect::<Vec<_>>() {
            let Some(seen) = listed.remove(&id) else {
                listing.unlisted.push(id);
                continue;
            };
            self.observe(&id, Some(&seen));
            self.observe_drift(&seen, began);
        }
        let claimed = self.instances.iter().filter(|it| it.claim().is_some());
        listing.claimed.extend(claimed.map(|it| (it.observed.id.clone(), it.owner.node.clone())));
        // A launch that is being repeated will report its own instances.
        listed.retain(|id, seen| {
            !seen.state.is_final() && !self.is_known(id) && !self.launches.contains_key(&seen.client_token)
        });
        for (id, seen) in listed {
            match Ownership::of(&seen.tags, &seen.client_token, &self.settings) {
                Ownership::Ours(owner) => drop(listing.found.insert(id, (owner, seen))),
                Ownership::OtherCluster => listing.of_other_cluster.push(id),
                Ownership::NotOurs => {}
            }
        }
        listing
    }

    pub fn listing_failed(&mut self, cause: Cause) {
        if !self.has_listed() {
            self.listing_error = Some(cause);
            self.effects.push(Effect::WakeAllPods);
        }
    }

    /// `pods` must have been listed after EC2: a pod is older than its claim, so one that is not listed then is gone.
    /// Returns when the next orphan is due.
    pub fn collect_garbage(
        &mut self,
        listing: Listing,
        pods: &Pods,
        has_all_nodes: bool,
        began: Instant,
    ) -> Option<Instant> {
        if has_all_nodes {
            self.restart.observe(pods.by_uid.values(), &self.catalog, self.now);
            self.groups.pods_listed(pods.by_uid.values(), began);
        } else if !self.has_listed() {
            return None;
        }
        let mut candidates: Vec<_> = listing.claimed.into_keys().collect();
        for (id, (owner, instance)) in listing.found {
            if !self.is_known(&id) {
                self.add_found(owner, instance, pods);
                candidates.push(id);
            }
        }
        self.unconfirmed.retain(|_, launch| launch.count > 0 && began < launch.since + VISIBLE_WITHIN);
        if !self.has_listed() {
            (self.listed_at, self.listing_error) = (Some(began), None);
            self.effects.push(Effect::WakeAllPods);
        }
        self.effects.push(Effect::CorrectTags);
        candidates.iter().filter_map(|id| self.check_orphan(id, pods)).min()
    }

    fn add_found(&mut self, owner: OwnerTags, instance: Instance, pods: &Pods) {
        if let Some(launch) = self.unconfirmed.get_mut(&instance.client_token) {
            launch.count = launch.count.saturating_sub(1);
        }
        let recorded = pods.naming(&instance.id, owner.pod.as_ref()).map(|pod| pod.uid.clone());
        if recorded.is_none() && self.is_synced {
            self.restart.found(&owner.class);
        }
        let role = match (recorded.or(owner.pod.clone()), instance.subnet.clone()) {
            (None, Some(subnet)) => Role::Unclaimed(Unclaimed {
                id: instance.id.clone(),
                class: owner.class.clone(),
                spec_hash: owner.spec_hash.clone(),
                image: instance.image.clone(),
                offering: Offering { instance_type: instance.instance_type.clone(), market: instance.market, subnet },
                stage: match instance.state {
                    InstanceState::Stopping => Stage::Stopping,
                    InstanceState::Stopped => Stage::Stopped,
                    _ => Stage::Adopting,
                },
                for_pods: false,
                is_adopted: true,
                images: Vec::new(),
                age: instance
                    .launched_at
                    .and_then(|it| self.wall_time.duration_since(it).try_into().ok())
                    .unwrap_or_default(),
                seen_at: self.now,
                kept_until: self.now + KEEP_ADOPTED,
            }),
            (pod, _) => Role::Claimed(Claim::new(pod, ClaimState::Reported)),
        };
        self.instances.add(ManagedInstance::new(instance, owner, role, self.now));
    }

    fn check_orphan(&mut self, id: &InstanceId, pods: &Pods) -> Option<Instant> {
        self.instances.edit_claim(id, |claim| {
            // A pod's status counts for more than a tag or an agent's word.
            if let Some(pod) = pods.naming(id, claim.pod.as_ref()).filter(|_| !claim.has_caller()) {
                (claim.state, claim.pod) = (ClaimState::Recorded, Some(pod.uid.clone()));
            }
        })?;
        self.instances.edit(id, |instance| {
            let pod = instance.claim().and_then(|claim| pods.by_uid.get(claim.pod.as_ref()?));
            instance.namespace = pod.map(|pod| pod.namespace.clone()).or(instance.namespace.take());
            // A caller knows better, as the listing may be older than the pod's end.
            if instance.claim().is_some_and(|claim| !claim.has_caller()) {
                instance.group = pod.filter(|pod| !pod.is_finished).and_then(|pod| pod.group.clone());
            }
        });
        self.terminate(id, Trigger::Listed(pods))
    }
}
