//! What an earlier process left half done. EC2 may not list its launches yet, and its pods may not have asked again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use provider_core::{InstanceId, PodUid};
use tokio::time::Instant;

use super::catalog::Catalog;
use super::instances::Instances;
use crate::ec2::VISIBLE_WITHIN;
use crate::fleet::cluster::PodRecord;

/// What was launched for waiting pods is kept until they have all asked again, or for this long.
const AWAIT_PODS: Duration = Duration::from_mins(10);
/// How long room under the caps is kept for launches of which only a pod's or a class's status tells.
const AWAIT_LISTING: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct Restart {
    /// The first listing.
    began: Option<Instant>,
    /// The pods that had no instance then, and have not asked for one since.
    awaited: BTreeSet<PodUid>,
    /// The class of each instance that a pod's status names.
    recorded: BTreeMap<InstanceId, String>,
    /// By class, how many instances were on their way or in a pool, less those that have been found.
    unfound: BTreeMap<String, u32>,
}

impl Restart {
    /// Takes in a complete listing of the pods.
    pub fn observe<'a>(&mut self, pods: impl Iterator<Item = &'a PodRecord> + Clone, catalog: &Catalog, now: Instant) {
        let live = pods.filter(|pod| !pod.is_finished);
        let class =
            |pod: &PodRecord| pod.class.clone().unwrap_or_else(|| catalog.default_class(&pod.namespace).to_owned());
        let waiting = live.clone().filter(|pod| pod.instance.is_none());
        if self.began.is_some() {
            let waiting: BTreeSet<_> = waiting.map(|pod| &pod.uid).collect();
            return self.awaited.retain(|uid| waiting.contains(uid));
        }
        self.began = Some(now);
        self.awaited = waiting.clone().map(|pod| pod.uid.clone()).collect();
        self.recorded = live.filter_map(|pod| Some((pod.instance.clone()?, class(pod)))).collect();
        waiting.filter(|pod| pod.is_provisioning).for_each(|pod| *self.unfound.entry(class(pod)).or_default() += 1);
    }

    /// The pod has said what it needs, or needs nothing.
    pub fn has_asked(&mut self, pod: &PodUid) {
        self.awaited.remove(pod);
    }

    pub fn awaits_pods(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// An instance that no pod's status names has been listed.
    pub fn found(&mut self, class: &str) {
        self.unfound.entry(class.to_owned()).and_modify(|count| *count = count.saturating_sub(1));
    }

    pub fn expire(&mut self, now: Instant) {
        let has_passed = |time| self.began.is_some_and(|began| now >= began + time);
        if has_passed(AWAIT_LISTING) {
            self.unfound.clear();
        }
        if has_passed(VISIBLE_WITHIN) {
            self.recorded.clear();
        }
        if has_passed(AWAIT_PODS) {
            self.awaited.clear();
        }
    }

    pub fn deadlines(&self) -> impl Iterator<Item = Instant> {
        self.began.into_iter().flat_map(|began| [AWAIT_LISTING, VISIBLE_WITHIN, AWAIT_PODS].map(|time| began + time))
    }

    /// By class, the instances that count against caps although EC2 has not listed them.
    pub fn unlisted(&self) -> impl Iterator<Item = (&String, u32)> {
        self.unlisted_of_pods().chain(self.unfound.iter().map(|(class, count)| (class, *count)))
    }

    pub fn unlisted_of_pods(&self) -> impl Iterator<Item = (&String, u32)> {
        self.recorded.values().map(|class| (class, 1))
    }

    /// Whether a pod of this class runs on an instance that EC2 has not listed.
    pub fn misses_instance_of(&self, class: &str) -> bool {
        self.recorded.values().any(|own| own == class)
    }

    pub fn forget_known(&mut self, instances: &Instances) {
        self.recorded.retain(|id, _| !instances.is_known(id));
    }

    /// A class's status tells of this many pool members.
    pub fn expect(&mut self, class: &str, count: u32) {
        *self.unfound.entry(class.to_owned()).or_default() += count;
    }
}
