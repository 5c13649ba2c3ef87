//! The check that ends every scenario: nothing has leaked, nothing runs twice and nothing foreign was touched.
//!
//! It is a pure function of an account and a list of pods, and shares no decision with the controllers it judges.
//! Work in progress, such as a launch for a pod that is not yet placed, shows as a finding: let things settle first.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use provider_core::pod::{is_terminal, recorded_placement};
use serde::{Deserialize, Serialize};

use crate::ec2::{Call, Instance, Snapshot};

const POD_TAG: &str = "solopod.io/pod-uid";
const CLASS_TAG: &str = "solopod.io/class";
const NODE_TAG: &str = "solopod.io/node";
const CACHE_TAG: &str = "solopod.io/cache-key";
const BRANCH_ANNOTATION: &str = "vpc.amazonaws.com/pod-eni";

/// Something that is wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Finding {
    /// This instance is live, but no unfinished pod has it and no pool has room for it.
    OwnerlessInstance(String),
    /// This interface is attached to no instance, and no unfinished pod names it.
    OwnerlessInterface(String),
    /// This volume came with a launch or is a cache, and is attached to no instance.
    OwnerlessVolume(String),
    /// This volume was made by itself, as for a claim, and was deleted with an instance.
    LostVolume(String),
    /// This pod has all of these live instances.
    PodWithTwoInstances(String, BTreeSet<String>),
    /// This instance is the place of all of these unfinished pods.
    InstanceWithTwoPods(String, BTreeSet<String>),
    /// On this trunk or node, this VLAN is used by all of these interfaces.
    SharedVlan(String, u16, BTreeSet<String>),
    /// This call tried to change someone else's resource.
    ForeignResourceTouched(String),
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |names: &BTreeSet<String>| names.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
        match self {
            Self::OwnerlessInstance(id) => write!(f, "instance {id} has no pod, and no pool has room for it"),
            Self::OwnerlessInterface(id) => write!(f, "interface {id} has no instance and no pod"),
            Self::OwnerlessVolume(id) => write!(f, "volume {id} has no instance"),
            Self::LostVolume(id) => write!(f, "volume {id} was deleted with an instance"),
            Self::PodWithTwoInstances(pod, ids) => write!(f, "pod {pod} has several instances: {}", list(ids)),
            Self::InstanceWithTwoPods(id, pods) => write!(f, "instance {id} has several pods: {}", list(pods)),
            Self::SharedVlan(place, vlan, ids) => write!(f, "VLAN {vlan} of {place} is shared by {}", list(ids)),
            Self::ForeignResourceTouched(call) => write!(f, "a foreign resource was touched by {call}"),
        }
    }
}

/// The findings as lines for people.
pub fn report(findings: &[Finding]) -> String {
    if findings.is_empty() {
        return "audit: nothing leaked, nothing runs twice, nothing foreign was touched".to_owned();
    }
    findings.iter().map(|finding| format!("audit: {finding}")).collect::<Vec<_>>().join("\n")
}

/// What is to be judged.
#[derive(Debug)]
#[must_use]
pub struct Audit<'a> {
    account: &'a Snapshot,
    pods: &'a [Pod],
    pools: BTreeMap<String, usize>,
    foreign_writes: &'a [Call],
}

/// An entry of a pod's branch interface annotation.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Branch {
    eni_id: String,
    vlan_id: u16,
}

impl<'a> Audit<'a> {
    /// An account, and all pods of the cluster.
    pub fn new(account: &'a Snapshot, pods: &'a [Pod]) -> Self {
        Self { account, pods, pools: BTreeMap::new(), foreign_writes: &[] }
    }

    /// How many instances each class may keep waiting on each node, running and stopped together. By default none.
    pub fn pools(self, pools: BTreeMap<String, usize>) -> Self {
        Self { pools, ..self }
    }

    /// What [`Simulator::foreign_writes`](crate::ec2::Simulator::foreign_writes) recorded.
    pub fn foreign_writes(self, foreign_writes: &'a [Call]) -> Self {
        Self { foreign_writes, ..self }
    }

    /// All that is wrong.
    pub fn findings(&self) -> Vec<Finding> {
        let touched = self.foreign_writes.iter().map(|call| {
            let named = call.params.values().filter(|value| self.account.foreign.contains(*value));
            Finding::ForeignResourceTouched(named.fold(call.action.clone(), |text, id| format!("{text} {id}")))
        });
        [self.instances(), self.loose_parts(), self.vlans(), touched.collect()].concat()
    }

    fn unfinished_pods(&self) -> impl Iterator<Item = &'a Pod> {
        self.pods.iter().filter(|pod| !is_terminal(pod))
    }

    fn instances(&self) -> Vec<Finding> {
        let by_uid: BTreeMap<_, _> = self.unfinished_pods().filter_map(|pod| Some((pod.uid()?, name(pod)))).collect();
        let placed = group(self.unfinished_pods().filter_map(|pod| Some((recorded_placement(pod)?, name(pod)))));
        let is_ours = |instance: &&Instance| !instance.seeded && !self.account.foreign.contains(&instance.id);

        let (mut findings, mut held, mut pooled) = (Vec::new(), Vec::new(), BTreeMap::new());
        for instance in self.account.live_instances().filter(is_ours) {
            let mut pods = placed.get(instance.id.as_str()).cloned().unwrap_or_default();
            pods.extend(instance.tags.get(POD_TAG).and_then(|uid| by_uid.get(uid)).cloned());
            held.extend(pods.iter().map(|pod| (pod.clone(), instance.id.clone())));
            if pods.len() > 1 {
                findings.push(Finding::InstanceWithTwoPods(instance.id.clone(), pods));
            } else if pods.is_empty() && !self.fits_in_pool(instance, &mut pooled) {
                findings.push(Finding::OwnerlessInstance(instance.id.clone()));
            }
        }
        let doubled = group(held).into_iter().filter(|(_, instances)| instances.len() > 1);
        findings.extend(doubled.map(|(pod, instances)| Finding::PodWithTwoInstances(pod, instances)));
        findings
    }

    /// Counts the instance into `pooled`, unless it has held a pod or has a claim's volume.
    fn fits_in_pool(&self, instance: &'a Instance, pooled: &mut BTreeMap<(&'a String, &'a String), usize>) -> bool {
        let [None, Some(class), Some(node)] = [POD_TAG, CLASS_TAG, NODE_TAG].map(|key| instance.tags.get(key)) else {
            return false;
        };
        if instance.volumes.values().filter_map(|id| self.account.volumes.get(id)).any(|volume| volume.standalone) {
            return false;
        }
        let members = pooled.entry((class, node)).or_default();
        *members += 1;
        self.pools.get(class).is_some_and(|size| *members <= *size)
    }

    fn loose_parts(&self) -> Vec<Finding> {
        let Snapshot { interfaces, volumes, foreign, .. } = self.account;
        let named: BTreeSet<_> = self.unfinished_pods().flat_map(branches).map(|branch| branch.eni_id).collect();
        let interfaces = interfaces.values().filter(|it| it.attachment.is_none() && !named.contains(&it.id));
        // A virtual node may be named after one interface, which is never attached.
        let mut nodes = BTreeSet::new();
        let interfaces =
            interfaces.filter(|it| it.tags.get("solopod.io/node-identity").is_none_or(|node| !nodes.insert(node)));
        let interfaces = interfaces.map(|it| &it.id).filter(|id| !foreign.contains(*id));
        let volumes = volumes.values().filter(|it| !it.standalone || it.tags.contains_key(CACHE_TAG));
        let volumes = volumes.filter(|it| it.instance_id.is_none() && !foreign.contains(&it.id));
        let volumes = volumes.map(|it| Finding::OwnerlessVolume(it.id.clone()));
        let lost = self.account.lost_volumes.iter().cloned().map(Finding::LostVolume);
        interfaces.cloned().map(Finding::OwnerlessInterface).chain(volumes).chain(lost).collect()
    }

    /// As EC2 has them on each trunk, and as the pods of each node were told.
    fn vlans(&self) -> Vec<Finding> {
        let associated =
            self.account.associations.values().map(|it| ((it.trunk_id.clone(), it.vlan), it.branch_id.clone()));
        let annotated = self.unfinished_pods().flat_map(|pod| {
            let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone()).unwrap_or_default();
            branches(pod).into_iter().map(move |branch| ((node.clone(), branch.vlan_id), branch.eni_id))
        });
        let shared = group(associated.chain(annotated)).into_iter().filter(|(_, users)| users.len() > 1);
        shared.map(|((place, vlan), users)| Finding::SharedVlan(place, vlan, users)).collect()
    }
}

fn name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

fn branches(pod: &Pod) -> Vec<Branch> {
    pod.annotations().get(BRANCH_ANNOTATION).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

fn group<K: Ord>(pairs: impl IntoIterator<Item = (K, String)>) -> BTreeMap<K, BTreeSet<String>> {
    let mut groups = BTreeMap::<K, BTreeSet<String>>::new();
    for (key, member) in pairs {
        groups.entry(key).or_default().insert(member);
    }
    groups
}

#[cfg(test)]
mod tests;
