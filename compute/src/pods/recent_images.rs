//! Which images a pod has used. Pure.

use image_reference::Reference;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};

/// By their digests, once all have been pulled. The agent's word counts only within the repositories that the pod names.
pub(super) fn pulled(pod: &Pod, statuses: &[ContainerStatus]) -> Option<Vec<Reference>> {
    let spec = pod.spec.as_ref()?;
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let pinned = containers.map(|container| {
        let (_, digest) = statuses.iter().find(|it| it.name == container.name)?.image_id.rsplit_once('@')?;
        Some(container.image.as_ref()?.parse::<Reference>().ok()?.pinned(digest.to_owned().try_into().ok()?))
    });
    pinned.collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pods::fixtures::pod;

    #[test]
    fn an_agent_cannot_name_another_repository() {
        let (pod, digest) =
            (pod(json!({"spec": {"containers": [{"name": "c", "image": "a.test/app:1"}]}})), "0".repeat(64));
        let with = |image_id| pulled(&pod, &[ContainerStatus { name: "c".into(), image_id, ..Default::default() }]);
        assert_eq!(with(String::new()), None);
        assert_eq!(
            with(format!("b.test/other@sha256:{digest}")).unwrap()[0].to_string(),
            format!("a.test/app@sha256:{digest}")
        );
    }
}
