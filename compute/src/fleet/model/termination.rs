//! Whether an instance may be terminated. [`grace`] decides it for every instance, whoever asks.

use std::collections::BTreeMap;
use std::time::Duration;

use provider_core::{InstanceId, PodUid};
use tokio::time::Instant;

use super::effects::Effect;
use super::instances::ClaimState::{Accepted, Adopted, Assigned, Recorded, Reported};
use super::instances::Role;
use super::state::Model;
use crate::fleet::cluster::PodRecord;

/// Time to pick up a claim, or to save a finished pod's logs, after a restart.
const RESTART_GRACE: Duration = Duration::from_mins(1);
/// Time for a caller that has an instance to release it by itself.
const RELEASE_GRACE: Duration = Duration::from_mins(5);
/// The same for a finished pod, whose logs may wait their turn behind thousands of others.
const ARCHIVING_GRACE: Duration = Duration::from_mins(30);

/// What raises the question. A text is the reason for the log.
#[derive(Clone, Copy)]
pub enum Trigger<'a> {
    /// It has no pod and is of no use, or is kept for a failed pod and is in the way.
    Unneeded(&'a str),
    /// This pod was to get it, and will not.
    Abandoned(&'a PodUid, &'a str),
    Released(&'a PodUid),
    /// Garbage collection has listed the pods of its node.
    Listed(&'a Pods),
}

/// How long after it lost its purpose an instance is terminated; `None` if it must stay.
fn grace(id: &InstanceId, role: &Role, trigger: Trigger, now: Instant) -> Option<Duration> {
    let claim = match (role, trigger) {
        (Role::Unclaimed(_), Trigger::Unneeded(_)) => return Some(Duration::ZERO),
        (Role::Unclaimed(_) | Role::Terminating, _) => return None,
        (Role::Claimed(claim), _) => claim,
    };
    let if_claimed_by = |pod| (claim.pod.as_ref() == Some(pod)).then_some(Duration::ZERO);
    let pods = match (trigger, claim.state) {
        (Trigger::Released(pod), _) | (Trigger::Abandoned(pod, _), Assigned | Accepted) => return if_claimed_by(pod),
        (Trigger::Unneeded(_), _) => return claim.kept_until.map(|_| Duration::ZERO),
        (Trigger::Abandoned(..), _) => return None,
        (Trigger::Listed(pods), _) => pods,
    };
    let named_by = pods.naming(id, claim.pod.as_ref());
    let pod = claim.pod.as_ref().and_then(|uid| pods.by_uid.get(uid));
    let is_live = |pod: Option<&PodRecord>| pod.is_some_and(|pod| !pod.is_finished);
    match claim.state {
        _ if is_live(named_by) => None,
        Assigned | Accepted | Adopted if is_live(pod) => None,
        _ if pod.is_some() && claim.kept_until.is_some_and(|end| now < end) => None,
        Assigned | Accepted | Adopted if pod.is_some() => Some(ARCHIVING_GRACE),
        Assigned | Accepted | Adopted => Some(RELEASE_GRACE),
        Reported | Recorded if named_by.is_some() || is_live(pod) || claim.pod.is_none() => Some(RESTART_GRACE),
        Reported | Recorded => Some(Duration::ZERO),
    }
}

impl Model {
    /// Terminates an instance if [`grace`] allows it now. Returns when it will, if that is later.
    pub fn terminate(&mut self, id: &InstanceId, trigger: Trigger) -> Option<Instant> {
        let (grace, now) = (grace(id, &self.instances.get(id)?.role, trigger, self.now), self.now);
        let why = match trigger {
            Trigger::Unneeded(why) | Trigger::Abandoned(_, why) => grace.map(|_| why)?,
            Trigger::Released(_) => grace.map(|_| "its pod has released it")?,
            Trigger::Listed(_) => {
                let due = self.instances.edit_claim(id, |claim| {
                    claim.orphaned_since = grace.map(|_| claim.orphaned_since.unwrap_or(now));
                    Some(claim.orphaned_since? + grace?)
                })??;
                if due > now {
                    return Some(due);
                }
                self.effects.push(Effect::OrphanFound);
                "no pod owns it"
            }
        };
        self.effects.push(Effect::Terminating(id.clone(), why.to_owned()));
        self.instances.set_role(id, Role::Terminating);
        None
    }
}

/// The pods, as garbage collection listed them.
#[derive(Default)]
pub struct Pods {
    pub(super) by_uid: BTreeMap<PodUid, PodRecord>,
    /// The pods whose status names an instance.
    by_instance: BTreeMap<InstanceId, Vec<PodRecord>>,
}

impl Pods {
    pub fn add(&mut self, pod: PodRecord) {
        if let Some(id) = &pod.instance {
            self.by_instance.entry(id.clone()).or_default().push(pod.clone());
        }
        self.by_uid.insert(pod.uid.clone(), pod);
    }

    /// The pod whose status names an instance. Of several, it is a live one, and the `likely` one if that is live.
    pub(super) fn naming(&self, id: &InstanceId, likely: Option<&PodUid>) -> Option<&PodRecord> {
        self.by_instance.get(id)?.iter().max_by_key(|pod| (!pod.is_finished, Some(&pod.uid) == likely))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::model::instances::Claim;

    #[test]
    fn only_its_own_pod_ends_an_instance_that_a_live_pod_names() {
        let (id, [own, other]) =
            ("i-1".parse::<InstanceId>().unwrap(), ["a", "b"].map(|uid| uid.parse::<PodUid>().unwrap()));
        let mut pods = Pods::default();
        let instance = Some(id.clone());
        pods.add(PodRecord {
            uid: own.clone(),
            instance,
            is_finished: false,
            namespace: String::new(),
            class: None,
            is_provisioning: false,
            has_succeeded: false,
            group: None,
        });
        for state in [Assigned, Accepted, Reported, Recorded, Adopted] {
            let grace =
                |trigger| grace(&id, &Role::Claimed(Claim::new(Some(own.clone()), state)), trigger, Instant::now());
            for trigger in [
                Trigger::Unneeded(""),
                Trigger::Abandoned(&other, ""),
                Trigger::Released(&other),
                Trigger::Listed(&pods),
            ] {
                assert_eq!(grace(trigger), None, "{state:?}");
            }
            assert_eq!(grace(Trigger::Released(&own)), Some(Duration::ZERO));
            assert_eq!(grace(Trigger::Abandoned(&own, "")).is_some(), matches!(state, Assigned | Accepted));
        }
    }
}
