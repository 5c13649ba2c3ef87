//! The pods that request a provider's resource.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::api::ObjectMeta;
use parking_lot::RwLock;

use crate::pod::is_terminal;
use crate::{ParsedQuantity, PodUid, WorkQueue};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// A node's name and one of its pods.
pub(super) type PodKey = (String, PodUid);

/// The cluster's bound, unfinished pods that request a provider's resource. Clones share one cache.
///
/// It changes only on a complete list or a watch event. Of each pod it keeps the identity, labels, annotations,
/// service account, node and containers' extended resources.
#[derive(Clone, Default)]
pub struct RequestingPods(Arc<CacheAndQueue>);

#[derive(Default)]
struct CacheAndQueue {
    cache: RwLock<PodCache>,
    queue: WorkQueue<PodKey>,
}

#[derive(Default)]
struct PodCache {
    by_uid: BTreeMap<PodUid, Arc<Pod>>,
    by_node: BTreeMap<String, BTreeSet<PodUid>>,
}

impl fmt::Debug for RequestingPods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestingPods").finish_non_exhaustive()
    }
}

impl RequestingPods {
    /// A pod, unless it has finished or is gone.
    pub fn get(&self, uid: &PodUid) -> Option<Arc<Pod>> {
        self.0.cache.read().by_uid.get(uid).cloned()
    }

    /// Those of all nodes.
    pub fn all(&self) -> Vec<Arc<Pod>> {
        self.0.cache.read().by_uid.values().cloned().collect()
    }

    /// Queues every pod for another allocation.
    pub fn retry_all(&self) {
        for (uid, pod) in &self.0.cache.read().by_uid {
            self.0.queue.add((crate::pod::node_name(pod).to_owned(), uid.clone()));
        }
    }

    /// How much of an extended resource `pod` requests, as the scheduler counts it.
    pub fn requested(pod: &Pod, resource: &str) -> u32 {
        let of = |container: &Container| {
            let quantity = container.resources.as_ref()?.requests.as_ref()?.get(resource)?;
            Some(quantity.0.parse::<ParsedQuantity>().ok()?.units())
        };
        let Some(spec) = &pod.spec else { return 0 };
        let (mut sidecars, mut peak) = (0u64, 0);
        for container in spec.init_containers.iter().flatten() {
            let with_it = sidecars.saturating_add(of(container).unwrap_or(0));
            peak = peak.max(with_it);
            if container.restart_policy.as_deref() == Some("Always") {
                sidecars = with_it;
            }
        }
        let running = spec.containers.iter().filter_map(of).fold(sidecars, u64::saturating_add);
        running.max(peak).try_into().unwrap_or(u32::MAX)
    }

    pub(super) fn queue(&self) -> &WorkQueue<PodKey> {
        &self.0.queue
    }

    pub(super) fn on(&self, node: &str) -> Vec<Arc<Pod>> {
        let cache = self.0.cache.read();
        cache.by_node.get(node).into_iter().flatten().filter_map(|uid| cache.by_uid.get(uid).cloned()).collect()
    }

    pub(super) fn retry_on(&self, node: &str) {
        for uid in self.0.cache.read().by_node.get(node).into_iter().flatten() {
            self.0.queue.add_unless_backing_off((node.to_owned(), uid.clone()));
        }
    }

    pub(super) fn apply(&self, snapshot: PodSnapshot, resources: &[&str]) {
        let Some(uid) = snapshot.uid else { return };
        let is_ours = |pod: &Arc<Pod>| resources.iter().any(|resource| Self::requested(pod, resource) > 0);
        let Some(pod) = snapshot.pod.filter(is_ours) else { return self.remove(&uid) };
        let mut cache = self.0.cache.write();
        if cache.by_uid.insert(uid.clone(), pod.clone()).as_ref() != Some(&pod) {
            cache.by_node.entry(crate::pod::node_name(&pod).to_owned()).or_default().insert(uid.clone());
            self.0.queue.add((crate::pod::node_name(&pod).to_owned(), uid));
        }
    }

    pub(super) fn remove(&self, uid: &PodUid) {
        let mut cache = self.0.cache.write();
        let Some(pod) = cache.by_uid.remove(uid) else { return };
        let node = crate::pod::node_name(&pod);
        if cache.by_node.get_mut(node).is_some_and(|uids| uids.remove(uid) && uids.is_empty()) {
            cache.by_node.remove(node);
        }
        self.0.queue.add((node.to_owned(), uid.clone()));
    }

    pub(super) fn replace(&self, listed: Vec<PodSnapshot>, resources: &[&str]) {
        let present: BTreeSet<_> = listed.iter().filter_map(|snapshot| snapshot.uid.as_ref()).collect();
        let gone: Vec<_> = self.0.cache.read().by_uid.keys().filter(|uid| !present.contains(uid)).cloned().collect();
        gone.iter().for_each(|uid| self.remove(uid));
        listed.into_iter().for_each(|snapshot| self.apply(snapshot, resources));
    }
}

/// A pod as the watch saw it, with `pod` left out if no provider can have work with it.
pub(super) struct PodSnapshot {
    pub(super) uid: Option<PodUid>,
    pod: Option<Arc<Pod>>,
}

impl PodSnapshot {
    pub(super) fn of(pod: Pod) -> Self {
        let uid = PodUid::of(&pod).ok();
        let is_live = !is_terminal(&pod) && !crate::pod::node_name(&pod).is_empty();
        Self { uid, pod: is_live.then(|| trim(pod)).flatten().map(Arc::new) }
    }
}

fn trim(pod: Pod) -> Option<Pod> {
    let trim_all = |containers: Vec<Container>| containers.into_iter().filter_map(trim_container).collect::<Vec<_>>();
    let PodSpec { containers, init_containers, node_name, service_account_name, host_network, .. } = pod.spec?;
    let (containers, init_containers) = (trim_all(containers), init_containers.map(trim_all));
    containers.iter().chain(init_containers.iter().flatten()).next()?;
    let ObjectMeta { name, namespace, uid, labels, mut annotations, deletion_timestamp, .. } = pod.metadata;
    annotations.as_mut().map(|all| all.remove(LAST_APPLIED));
    Some(Pod {
        metadata: ObjectMeta { name, namespace, uid, labels, annotations, deletion_timestamp, ..Default::default() },
        spec: Some(PodSpec {
            containers,
            init_containers,
            node_name,
            service_account_name,
            host_network,
            ..Default::default()
        }),
        status: None,
    })
}

fn trim_container(container: Container) -> Option<Container> {
    let Container { name, mut resources, restart_policy, .. } = container;
    let kept = resources.as_mut()?;
    kept.limits = None;
    let requests = kept.requests.as_mut()?;
    requests.retain(|resource, _| resource.contains('/'));
    (!requests.is_empty()).then(|| Container { name, resources, restart_policy, ..Default::default() })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(phase: &str) -> Pod {
        let asks = |count: &str| json!({ "requests": { "a.io/x": count, "cpu": "1" } });
        serde_json::from_value(json!({
            "metadata": { "uid": "u" },
            "spec": {
                "nodeName": "n",
                "initContainers": [
                    { "name": "once", "resources": asks("3") },
                    { "name": "sidecar", "restartPolicy": "Always", "resources": asks("1") },
                ],
                "containers": [{ "name": "a", "resources": asks("1") }, { "name": "b", "resources": asks("2") }],
            },
            "status": { "phase": phase },
        }))
        .unwrap()
    }

    #[test]
    fn a_pod_is_kept_while_it_is_unfinished_and_requests_a_known_resource() {
        let pods = RequestingPods::default();
        pods.apply(PodSnapshot::of(pod("Running")), &["a.io/other"]);
        assert!(pods.on("n").is_empty());
        pods.apply(PodSnapshot::of(pod("Running")), &["a.io/x"]);
        assert_eq!(RequestingPods::requested(&pods.on("n")[0], "a.io/x"), 4);
        pods.apply(PodSnapshot::of(pod("Succeeded")), &["a.io/x"]);
        assert!(pods.on("n").is_empty());
    }

    #[test]
    fn a_pod_that_a_new_list_lacks_is_gone() {
        let pods = RequestingPods::default();
        pods.replace(vec![PodSnapshot::of(pod("Pending"))], &["a.io/x"]);
        assert!(pods.get(&"u".parse().unwrap()).is_some());
        pods.replace(Vec::new(), &["a.io/x"]);
        assert!(pods.get(&"u".parse().unwrap()).is_none());
    }
}
