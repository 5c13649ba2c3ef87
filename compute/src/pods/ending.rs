//! Why a pod leaves its instance, for its record. Pure.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::{Cause, PodReport, is_terminal, recorded_containers};

/// `None` if it will go on elsewhere.
pub(super) fn cause(pod: &Pod, report: &PodReport, is_deleted: bool) -> Option<Cause> {
    let status = pod.status.clone().unwrap_or_default();
    let has_failed = status.phase.as_deref() == Some("Failed");
    let recorded = status.reason.filter(|_| has_failed).map(|it| Cause::new(it, status.message.unwrap_or_default()));
    if let Some(cause) = report.failure.clone().or(recorded) {
        return Some(cause);
    }
    if is_deleted || pod.metadata.deletion_timestamp.is_some() {
        return Some(Cause::new("Deleted", ""));
    }
    let failure = recorded_containers(pod).filter(|_| has_failed).find_map(|container| {
        let end = container.state.as_ref()?.terminated.as_ref().filter(|end| end.exit_code != 0)?;
        let message = format!("container {} exited with {}", container.name, end.exit_code);
        Some(Cause::new(end.reason.as_deref().unwrap_or("Error"), message))
    });
    failure.or_else(|| is_terminal(pod).then(|| Cause::new(if has_failed { "Error" } else { "Completed" }, "")))
}

/// When the last of its containers ended, on its agent's word.
pub(super) fn finished_at(pod: &Pod) -> Option<Timestamp> {
    let states = recorded_containers(pod).flat_map(|status| [&status.state, &status.last_state]).flatten();
    states.filter_map(|state| Some(state.terminated.as_ref()?.finished_at.as_ref()?.0)).max()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pods::fixtures::pod;

    #[test]
    fn the_pods_own_reason_comes_before_its_containers() {
        let state = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}});
        let killed =
            json!([{"name": "c", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state}]);
        for (status, is_deleted, expected) in [
            (json!({"phase": "Succeeded"}), false, Some("Completed")),
            (json!({"phase": "Failed", "containerStatuses": killed}), false, Some("OOMKilled")),
            (json!({"phase": "Failed", "reason": "Evicted", "containerStatuses": killed}), true, Some("Evicted")),
            (json!({"phase": "Pending", "reason": "BudgetExceeded"}), true, Some("Deleted")),
            (json!({"phase": "Running"}), false, None),
        ] {
            let found = cause(&pod(json!({"status": status})), &PodReport::default(), is_deleted);
            assert_eq!(found.as_ref().map(|it| &*it.reason), expected);
        }
    }
}
