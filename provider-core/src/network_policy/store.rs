//! All that is known of policies, peers and our own pods. It reworks only what a change concerns, and does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::ResourceExt;
use tokio::sync::watch::Sender;

use super::PodPolicy;
use super::resolve::{Cluster, Resolved};
use super::rule::{Labels, Peer, Policy, PolicyPod};
use crate::Change;

/// A namespace and a name.
type Key = (String, String);
/// A namespace, and a number for each subscription.
pub(super) type SubjectId = (String, u64);

fn key(object: &impl ResourceExt) -> Key {
    (object.namespace().unwrap_or_default(), object.name_any())
}

pub(super) fn policy_entry(policy: NetworkPolicy) -> (Key, Policy) {
    (key(&policy), Policy::of(policy))
}

pub(super) fn peer_entry(pod: Pod) -> (Key, Option<Peer>) {
    (key(&pod), Peer::of(&pod))
}

pub(super) fn namespace_entry(namespace: Namespace) -> (String, Labels) {
    (namespace.name_any(), namespace.metadata.labels.unwrap_or_default())
}

struct Entry {
    policy: Policy,
    /// `None` until a pod needs it, and again when it is out of date.
    resolved: Option<Resolved>,
}

/// A pod whose policy is wanted.
struct Subject {
    pod: PolicyPod,
    sender: Sender<Option<Arc<PodPolicy>>>,
}

#[derive(Default)]
pub(super) struct Store {
    /// By namespace, and then by name.
    policies: BTreeMap<String, BTreeMap<String, Entry>>,
    cluster: Cluster,
    has_listed_policies: bool,
    has_listed_peers: bool,
    has_listed_namespaces: bool,
    subjects: BTreeMap<SubjectId, Subject>,
    last_subject: u64,
    outdated: BTreeSet<SubjectId>,
    /// Some subject has needed the cluster's pods. Most clusters are spared that watch.
    pub needs_peers: bool,
}

impl Store {
    pub fn apply_policy(&mut self, change: Change<(Key, Policy)>) {
        match change {
            Change::Listed(all) => {
                self.has_listed_policies = true;
                self.policies.clear();
                all.into_iter().for_each(|(key, policy)| self.set_policy(key, Some(policy)));
                self.outdate_all();
            }
            Change::Applied((key, policy)) => self.set_policy(key, Some(policy)),
            Change::Deleted((key, _)) => self.set_policy(key, None),
            Change::Failed(error) => tracing::warn!(error, "cannot watch NetworkPolicies"),
        }
    }

    fn set_policy(&mut self, (namespace, name): Key, new: Option<Policy>) {
        let old = self.policies.get_mut(&namespace).and_then(|policies| policies.remove(&name));
        for policy in old.iter().map(|old| &old.policy).chain(&new) {
            self.outdated.extend(selected(&self.subjects, &namespace, policy));
        }
        match new {
            Some(policy) => {
                drop(self.policies.entry(namespace).or_default().insert(name, Entry { policy, resolved: None }))
            }
            None => self.policies.retain(|_, policies| !policies.is_empty()),
        }
    }

    pub fn apply_peer(&mut self, change: Change<(Key, Option<Peer>)>) {
        match change {
            Change::Listed(all) => {
                self.has_listed_peers = true;
                self.cluster.peers.clear();
                for ((namespace, name), peer) in all {
                    self.cluster.peers.entry(namespace).or_default().extend(peer.map(|peer| (name, peer)));
                }
                self.outdate_all();
            }
            Change::Applied((key, peer)) => self.set_peer(key, peer),
            Change::Deleted((key, _)) => self.set_peer(key, None),
            Change::Failed(error) => tracing::warn!(error, "cannot watch the pods that NetworkPolicies name"),
        }
    }

    fn set_peer(&mut self, (namespace, name): Key, new: Option<Peer>) {
        let old = self.cluster.peers.get_mut(&namespace).and_then(|peers| peers.remove(&name));
        if old != new {
            let versions = || old.iter().chain(&new);
            self.outdate(|cluster, home, policy| {
                versions().any(|peer| cluster.depends_on(home, policy, &namespace, peer))
            });
        }
        match new {
            Some(peer) => drop(self.cluster.peers.entry(namespace).or_default().insert(name, peer)),
            None => self.cluster.peers.retain(|_, peers| !peers.is_empty()),
        }
    }

    pub fn apply_namespace(&mut self, change: Change<(String, Labels)>) {
        let namespaces = &mut self.cluster.namespaces;
        match change {
            Change::Listed(all) => {
                (*namespaces, self.has_listed_namespaces) = (all.into_iter().collect(), true);
                return self.outdate_all();
            }
            Change::Applied((name, labels)) if namespaces.get(&name) == Some(&labels) => return,
            Change::Applied((name, labels)) => drop(namespaces.insert(name, labels)),
            Change::Deleted((name, _)) => drop(namespaces.remove(&name)),
            Change::Failed(error) => {
                return tracing::warn!(error, "cannot watch the namespaces that NetworkPolicies name");
            }
        }
        self.outdate(|_, _, policy| policy.rules().flat_map(|rule| &rule.pods).any(|peers| peers.namespaces.is_some()));
    }

    fn outdate(&mut self, is_concerned: impl Fn(&Cluster, &str, &Policy) -> bool) {
        for (home, policies) in &mut self.policies {
            for Entry { policy, resolved } in policies.values_mut() {
                if resolved.take_if(|_| is_concerned(&self.cluster, home, policy)).is_some() {
                    self.outdated.extend(selected(&self.subjects, home, policy));
                }
            }
        }
    }

    fn outdate_all(&mut self) {
        self.policies.values_mut().flat_map(BTreeMap::values_mut).for_each(|entry| entry.resolved = None);
        self.outdated = self.subjects.keys().cloned().collect();
    }

    /// Whether it knows these policies of a namespace, and no other.
    pub fn has_exactly(&self, namespace: &str, listed: &BTreeMap<String, Policy>) -> bool {
        let known = self.policies.get(namespace).into_iter().flatten().map(|(name, entry)| (name, &entry.policy));
        self.has_listed_policies && known.eq(listed)
    }

    pub fn add_subject(&mut self, pod: &Pod, sender: Sender<Option<Arc<PodPolicy>>>) -> SubjectId {
        self.last_subject += 1;
        let id = (pod.namespace().unwrap_or_default(), self.last_subject);
        self.subjects.insert(id.clone(), Subject { pod: PolicyPod::of(pod), sender });
        self.publish(&id);
        id
    }

    pub fn update_subject(&mut self, id: &SubjectId, pod: &Pod) {
        if let Some(subject) = self.subjects.get_mut(id).filter(|subject| subject.pod.labels != *pod.labels()) {
            subject.pod = PolicyPod::of(pod);
            self.publish(id);
        }
    }

    pub fn remove_subject(&mut self, id: &SubjectId) {
        self.subjects.remove(id);
    }

    pub fn is_due(&self) -> bool {
        !self.outdated.is_empty()
    }

    /// Returns how many pods it looked at.
    pub fn publish_outdated(&mut self) -> usize {
        let outdated = std::mem::take(&mut self.outdated);
        outdated.iter().for_each(|id| self.publish(id));
        outdated.len()
    }

    /// If a listing is missing it does nothing, since every subject is outdated when one arrives.
    fn publish(&mut self, id: &SubjectId) {
        let Some(Subject { pod, sender }) = self.subjects.get(id).filter(|_| self.has_listed_policies) else { return };
        let (home, mut sum) = (&id.0, PodPolicy::default());
        let entries = self.policies.get_mut(home).into_iter().flat_map(BTreeMap::values_mut);
        for Entry { policy, resolved } in entries.filter(|entry| entry.policy.selects(pod)) {
            self.needs_peers |= policy.has_peers();
            if policy.has_peers() && !(self.has_listed_peers && self.has_listed_namespaces) {
                return;
            }
            resolved.get_or_insert_with(|| self.cluster.resolve(home, policy)).add_to(&mut sum, policy, pod);
        }
        sender.send_if_modified(|known| {
            let differs = known.as_deref() != Some(&sum);
            if differs {
                *known = Some(Arc::new(sum));
            }
            differs
        });
    }
}

fn selected(subjects: &BTreeMap<SubjectId, Subject>, namespace: &str, policy: &Policy) -> Vec<SubjectId> {
    let in_namespace = subjects.range((namespace.to_owned(), 0)..=(namespace.to_owned(), u64::MAX));
    in_namespace.filter(|(_, subject)| policy.selects(&subject.pod)).map(|(id, _)| id.clone()).collect()
}
