//! Takes on the instance that a pod's status names.

use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::{is_terminal, node_name};
use provider_core::{InstanceId, PodUid, Presence, SecurityGroupId, node_group};

use super::drift::pod_details;
use super::instances::{Claim, ClaimState, ManagedInstance, Role};
use super::lifecycle::with_reason;
use super::state::Model;
use crate::class::GroupKey;
use crate::client_token::ClientToken;
use crate::ec2::{Instance, InstanceState, VISIBLE_WITHIN};
use crate::ownership::{Ownership, trusted_tags};
use crate::tags::OwnerTags;

/// What follows from EC2's answer about an instance that a pod's status names.
pub enum LookUp {
    /// The model has the instance, or its tombstone.
    Known,
    Decided(Presence),
    /// Its tags do not say that it is ours, so its agent must.
    Unverified(Box<(Instance, OwnerTags)>),
}

fn was_stopped(instance: &Instance) -> Presence {
    Presence::Ended(with_reason(&format!("instance {} was stopped", instance.id), instance))
}

impl Model {
    pub fn looked_up(&mut self, pod: &PodUid, id: &InstanceId, seen: Option<Instance>) -> LookUp {
        if let Some(seen) = seen.as_ref().filter(|seen| seen.state.is_final() && !self.is_known(id)) {
            self.meter_seen(seen);
            self.mark_terminated(id, &with_reason("was terminated", seen));
        }
        // An instance gets its tombstone as soon as it is bound to end, but its pod may run a little longer.
        let may_run = seen.as_ref().is_some_and(|seen| seen.state != InstanceState::Terminated);
        let seen = match seen {
            _ if may_run && self.instances.tombstone(id).is_some() => return LookUp::Decided(Presence::Uncertain),
            _ if self.is_known(id) => return LookUp::Known,
            Some(seen) => seen,
            // We know what we launched ourselves, so this one is older than the first listing.
            None if self.listed_at.is_some_and(|time| self.now >= time + VISIBLE_WITHIN) => {
                return LookUp::Decided(Presence::Ended(format!("instance {id} is not known to EC2")));
            }
            None => return LookUp::Decided(Presence::Uncertain),
        };
        match (Ownership::of(&seen.tags, &seen.client_token, &self.settings).ours(), seen.state) {
            (Some(owner), _) => self.add_verified(pod, seen, owner),
            (None, InstanceState::Stopped) => return LookUp::Decided(was_stopped(&seen)),
            (None, _) => {
                let owner = trusted_tags(&seen.tags, &seen.client_token, &self.settings);
                return LookUp::Unverified(Box::new((seen, owner)));
            }
        }
        LookUp::Known
    }

    pub fn add_verified(&mut self, pod: &PodUid, seen: Instance, owner: OwnerTags) {
        let role = Role::Claimed(Claim::new(Some(pod.clone()), ClaimState::Reported));
        self.instances.add(ManagedInstance::new(seen, owner, role, self.now));
    }

    /// The instance, if it runs and another pod lays claim to it.
    pub fn contested(&self, pod: &PodUid, id: &InstanceId) -> Option<&ManagedInstance> {
        let is_anothers = |claim: &Claim| claim.state != ClaimState::Reported && claim.pod.as_ref() != Some(pod);
        let is_up = |it: &Instance| matches!(it.state, InstanceState::Pending | InstanceState::Running);
        self.instances.get(id).filter(|it| is_up(&it.observed) && it.claim().is_some_and(is_anothers))
    }

    pub fn contest_won(&mut self, pod: &PodUid, id: &InstanceId) {
        self.instances.edit_claim(id, |claim| claim.pod = Some(pod.clone()));
    }

    /// The instance, if it has no client token to bear out its tags and has not been adopted yet.
    pub fn with_unconfirmed_tags(&self, id: &InstanceId) -> Option<&ManagedInstance> {
        let lacks_token = |it: &&ManagedInstance| ClientToken::parse(&it.observed.client_token).is_none();
        self.instances.get(id).filter(lacks_token).filter(|it| it.claim().is_some_and(|claim| !claim.has_caller()))
    }

    pub fn tags_confirmed(&mut self, id: &InstanceId, agent_port: Option<u16>, groups: Vec<SecurityGroupId>) {
        self.instances.edit(id, |it| (it.owner.agent_port, it.owner.groups) = (agent_port, groups));
    }

    /// An edit of its tags has hidden what an instance was launched with, so it goes by what its pod would get now.
    pub fn recover_tags(&mut self, id: &InstanceId, mut owner: OwnerTags) {
        self.instances.edit(id, |it| {
            // The class may have come to grant a profile since, and this instance's may be for its agent alone.
            let is_exact = ClientToken::parse(&it.observed.client_token).is_some_and(|token| token.confirms(&owner));
            owner.pod_has_profile &= is_exact || OwnerTags::read(&it.observed.tags).pod_has_profile;
            it.owner = OwnerTags { agent_port: it.owner.agent_port, pod: it.owner.pod.take(), ..owner };
        });
    }

    /// Keeps an instance for the pod whose status names it, and says what is known of it.
    pub fn adopt(&mut self, pod: &Pod, uid: &PodUid, id: &InstanceId, was_looked_up: bool) -> Presence {
        let instance = match (self.instances.tombstone(id), self.instances.get(id)) {
            // A tombstone means the end only after a look-up, as the instance may still be shutting down.
            (Some(why), _) if was_looked_up => return Presence::Ended(why.into()),
            (None, Some(instance)) if !instance.is_terminating() => instance,
            _ => return Presence::Uncertain,
        };
        let presence = match instance.observed.state {
            InstanceState::Stopped => was_stopped(&instance.observed),
            _ => instance.running().map_or(Presence::Uncertain, Presence::Running),
        };
        if instance.unclaimed().is_some() {
            self.instances.set_role(id, Role::Claimed(Claim::new(None, ClaimState::Adopted)));
        }
        self.instances.edit(id, |instance| {
            instance.owner.node = node_group(node_name(pod)).to_owned();
            instance.group = GroupKey::of(pod)
                .ok()
                .flatten()
                .filter(|_| !is_terminal(pod) && pod.metadata.deletion_timestamp.is_none());
        });
        let details = Some(pod_details(pod));
        let is_news = self.instances.edit_claim(id, |claim| {
            (claim.pod, claim.state) = (Some(uid.clone()), ClaimState::Adopted);
            std::mem::replace(&mut claim.details, details.clone()) != details
        });
        if is_news == Some(true) {
            self.instances.sync(id);
        }
        presence
    }
}
