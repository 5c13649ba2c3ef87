//! Whose instance counts, and what becomes of a pod that loses its own. Pure.

use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::{ALLOCATABLE_ANNOTATION, Cause, PROVISIONING, PodReport, Removal, recorded_placement};
use provider_core::{Allocatable, InstanceId};
use vm_agent_proto::v1::container_state::State;
use vm_agent_proto::v1::{self, PolicyState, RestartPolicy};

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

/// Says why a pod has no instance. For these reasons it would still be unscheduled on an ordinary cluster.
pub(super) fn wait(report: &mut PodReport, cause: Cause) {
    const QUEUED: [&str; 15] = [
        PROVISIONING,
        "BudgetExceeded",
        "DaemonSetUnusable",
        "PriceUnknown",
        "ReplacementBackOff",
        "GroupTimedOut",
        "GroupTooLarge",
        "HostScrubbing",
        "InstanceCapReached",
        "InsufficientCapacity",
        "NoFreeHost",
        "QuotaExceeded",
        "SubnetFull",
        "WaitingForGroup",
        "WaitingForHost",
    ];
    (report.is_queued, report.waiting) = (QUEUED.contains(&cause.reason.as_str()), Some(cause));
}

pub(super) fn allocatable_annotation(
    Allocatable { cpu_millis, memory_mib, disk_gib }: Allocatable,
) -> (String, String) {
    let disk = disk_gib.map(|size| format!(",ephemeral-storage={size}Gi")).unwrap_or_default();
    (ALLOCATABLE_ANNOTATION.to_owned(), format!("cpu={cpu_millis}m,memory={memory_mib}Mi{disk}"))
}

/// What an agent has said that may call for its pod's removal from the cluster.
#[derive(Default)]
pub(super) struct Threats {
    is_interrupted: bool,
    is_due_for_eviction: bool,
    /// It runs, or would, with no regard for a NetworkPolicy.
    pub escapes_policy: bool,
}

impl Threats {
    pub fn of(status: &v1::PodStatus) -> Self {
        let runs = |it: &v1::ContainerStatus| {
            matches!(it.state.as_ref().and_then(|it| it.state.as_ref()), Some(State::Running(_)))
        };
        let escapes_policy = match status.policy() {
            PolicyState::Unknown => !status.finished,
            PolicyState::Unenforceable => status.containers.iter().any(runs),
            PolicyState::Enforced => false,
        };
        Self {
            is_interrupted: status.interruption.is_some(),
            is_due_for_eviction: status.eviction.is_some(),
            escapes_policy,
        }
    }

    pub fn removal(&self, pod: &Pod, is_isolated: bool) -> Option<Removal> {
        // Such an owner makes a new pod as soon as the old one is deleted. A Job must see how its pod ended.
        let is_replaced = restart_policy(pod) == RestartPolicy::Always && has_owner(pod);
        if is_replaced && self.is_interrupted {
            return Some(Removal::Delete);
        }
        (is_replaced && self.is_due_for_eviction || is_isolated && self.escapes_policy).then_some(Removal::Evict)
    }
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

    #[test]
    fn a_pod_is_evicted_for_a_policy_only_if_it_would_run_without_it() {
        let removal = |policy: PolicyState, state, is_isolated| {
            let containers = vec![v1::ContainerStatus {
                state: Some(v1::ContainerState { state: Some(state) }),
                ..Default::default()
            }];
            let status = v1::PodStatus { policy: policy.into(), containers, ..Default::default() };
            Threats::of(&status).removal(&pod(json!({})), is_isolated).is_some()
        };
        let (running, waiting) = (|| State::Running(Default::default()), || State::Waiting(Default::default()));
        assert!(removal(PolicyState::Unknown, waiting(), true) && removal(PolicyState::Unenforceable, running(), true));
        assert!(!removal(PolicyState::Unknown, running(), false) && !removal(PolicyState::Enforced, running(), true));
        assert!(!removal(PolicyState::Unenforceable, waiting(), true));
    }
}
