//! Slows down the replacement of pods that keep failing. A Job does that itself; a ReplicaSet or a StatefulSet does not.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use parking_lot::Mutex;
use provider_core::cloud::Backoff;
use tokio::time::Instant;
use vm_agent_proto::v1::RestartPolicy;

use super::spec::restart_policy;

const PAUSES: Backoff = Backoff::new(Duration::from_secs(20), Duration::from_mins(5));
/// An owner whose pods have not failed for this long starts afresh.
const FORGET_AFTER: Duration = Duration::from_mins(15);

/// By the owner's UID.
#[derive(Default)]
pub(super) struct Replacements(Mutex<BTreeMap<String, Failures>>);

struct Failures {
    last: Instant,
    next_start: Instant,
    pauses: Backoff,
}

fn owner(pod: &Pod) -> Option<&str> {
    let owner = pod.owner_references().iter().find(|owner| owner.controller == Some(true))?;
    (restart_policy(pod) == RestartPolicy::Always).then_some(&owner.uid)
}

impl Replacements {
    /// Pods that ran at the same time count once. The first replacement does not wait.
    pub fn failed(&self, pod: &Pod, started: Instant, now: Instant) {
        let (Some(owner), mut all) = (owner(pod), self.0.lock()) else { return };
        all.retain(|_, failures| now < failures.last + FORGET_AFTER);
        let failures = all.entry(owner.to_owned()).or_insert(Failures { last: now, next_start: now, pauses: PAUSES });
        if started > failures.last {
            (failures.last, failures.next_start) = (now, now + failures.pauses.step());
        }
    }

    /// When a new pod may get an instance, if that is later.
    pub fn next_start(&self, pod: &Pod, now: Instant) -> Option<Instant> {
        Some(self.0.lock().get(owner(pod)?)?.next_start).filter(|time| *time > now)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pods::fixtures::pod;

    fn of(owner: &str, policy: &str) -> Pod {
        let owners = [json!({"apiVersion": "", "kind": "", "name": "", "uid": owner, "controller": true})];
        pod(json!({"metadata": {"ownerReferences": owners}, "spec": {"containers": [], "restartPolicy": policy}}))
    }

    #[test]
    fn only_the_replacement_of_a_replacement_waits_and_only_for_its_own_owner() {
        let (all, start) = (Replacements::default(), Instant::now());
        let (at, pods) = (|seconds| start + Duration::from_secs(seconds), [of("a", "Always"), of("job", "Never")]);
        for (started, failed, waits) in [(0, 10, false), (1, 11, false), (12, 20, true), (2000, 2010, false)] {
            pods.iter().for_each(|pod| all.failed(pod, at(started), at(failed)));
            assert_eq!(all.next_start(&pods[0], at(failed)).is_some(), waits, "{failed}");
            assert_eq!(
                [all.next_start(&pods[1], at(failed)), all.next_start(&of("b", "Always"), at(failed))],
                [None, None]
            );
        }
    }
}
