//! Whose instance counts, and what becomes of a pod that loses its own. Pure.

use k8s_openapi::api::core::v1::Pod;
use provider_core::InstanceId;
use provider_core::pod::{Cause, PodReport, recorded_placement};
use vm_agent_proto::v1::RestartPolicy;

use super::spec::restart_policy;

/// What the pod's status says about where it runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Binding {
    /// No instance, or one that has ended.
    Unbound {
        replaces: Option<String>,
    },
    Bound(InstanceId),
}

/// A placement that is no instance id counts as ended, as nothing can run there.
pub(super) fn binding(pod: &Pod, ended: &[InstanceId]) -> Binding {
    let placement = recorded_placement(pod);
    match placement.and_then(|text| text.parse().ok()) {
        Some(id) if !ended.contains(&id) => Binding::Bound(id),
        _ => Binding::Unbound { replaces: placement.map(str::to_owned) },
    }
}

/// Whether a pod that has run goes on elsewhere when its instance ends. Any other is left to its owner, or ran once.
pub(super) fn moves(pod: &Pod) -> bool {
    let mut containers = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers));
    restart_policy(pod) == RestartPolicy::Always
        && containers.all(|container| container.restart_policy.as_deref().is_none_or(|own| own == "Always"))
        && !has_owner(pod)
}

/// Whether the pod's owner makes a new one as soon as it is deleted. A Job must see how its pod ended.
pub(super) fn is_replaced(pod: &Pod) -> bool {
    restart_policy(pod) == RestartPolicy::Always && has_owner(pod)
}

fn has_owner(pod: &Pod) -> bool {
    pod.metadata.owner_references.iter().flatten().any(|owner| owner.controller == Some(true))
}

pub(super) fn mark_disrupted(report: &mut PodReport, why: &Cause) {
    report.disruption.get_or_insert_with(|| Cause::new("TerminationByKubelet", why.message.clone()));
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pods::fixtures::pod;

    #[test]
    fn only_a_bare_pod_that_always_restarts_moves() {
        let owned = |controller: bool| json!({ "metadata": { "ownerReferences": [{ "apiVersion": "v1", "kind": "K", "name": "o", "uid": "o", "controller": controller }] } });
        assert!(moves(&pod(json!({}))));
        assert!(moves(&pod(owned(false))));
        assert!(!moves(&pod(owned(true))));
        assert!(!moves(&pod(json!({ "spec": { "initContainers": [{ "name": "once", "restartPolicy": "Never" }] } }))));
        assert!(!moves(&pod(json!({ "spec": { "restartPolicy": "OnFailure" } }))));
    }
}
