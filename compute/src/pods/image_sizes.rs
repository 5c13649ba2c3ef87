//! How much disk a pod's images need. The controller asks no registry, so it learns that from an instance that had too little.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use parking_lot::Mutex;
use provider_core::pod::declared_containers;

use crate::class::annotations::{self, IMAGE_SIZE};

/// Layers seldom grow by more when they are unpacked.
const EXPANSION: u64 = 3;
/// An agent's word must not buy a disk of any size.
const MOST_BYTES: u64 = 500 << 30;
const MAX_ENTRIES: usize = 4096;

/// By namespace and images, so that no pod affects another team's.
#[derive(Default)]
pub(super) struct ImageSizes(Mutex<BTreeMap<Vec<String>, u64>>);

fn key(pod: &Pod) -> Vec<String> {
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    let volumes = volumes.filter_map(|volume| volume.image.as_ref()?.reference.clone());
    pod.namespace()
        .into_iter()
        .chain(declared_containers(pod).map(|(_, image)| image.to_owned()))
        .chain(volumes)
        .collect()
}

impl ImageSizes {
    /// The pod as the compute manager should see it.
    pub fn annotate(&self, pod: &Arc<Pod>) -> Arc<Pod> {
        let (learnt, mut pod) = (self.0.lock().get(&key(pod)).copied(), pod.clone());
        if let Some(bytes) = learnt.filter(|learnt| annotations::image_size(&pod).is_ok_and(|own| own < *learnt)) {
            Arc::make_mut(&mut pod).annotations_mut().insert(IMAGE_SIZE.into(), bytes.to_string());
        }
        pod
    }

    /// Layers of this compressed size did not fit on a disk that was sized for `tried`. Returns whether the next is larger.
    pub fn learn(&self, pod: &Pod, tried: u64, compressed_bytes: u64) -> bool {
        let wanted = compressed_bytes.saturating_mul(EXPANSION).max(tried.saturating_mul(2)).clamp(8 << 30, MOST_BYTES);
        let mut all = self.0.lock();
        if all.len() >= MAX_ENTRIES {
            all.pop_first();
        }
        all.entry(key(pod)).and_modify(|known| *known = wanted.max(*known)).or_insert(wanted);
        wanted > tried
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pods::fixtures::pod;

    #[test]
    fn each_try_has_more_room_up_to_a_limit_and_other_namespaces_are_left_alone() {
        let with = |namespace| {
            Arc::new(pod(
                json!({"metadata": {"namespace": namespace}, "spec": {"containers": [{"name": "c", "image": "big"}]}}),
            ))
        };
        let (sizes, mut tried) = (ImageSizes::default(), Vec::new());
        let gib = |namespace| annotations::image_size(&sizes.annotate(&with(namespace))).unwrap() >> 30;
        while sizes.learn(&with("a"), gib("a") << 30, 30 << 30) {
            tried.push(gib("a"));
        }
        assert_eq!((tried, gib("b")), (vec![90, 180, 360, 500], 0));
    }
}
