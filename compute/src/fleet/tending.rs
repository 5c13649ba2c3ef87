//! Keeps the tags and security groups of instances as they should be, whoever changes them or their pods.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::api::ObjectMeta;
use provider_core::InstanceId;
use provider_core::cloud::Backoff;
use provider_core::pod::{Cause, PodEvent};
use tokio::time::{Instant, timeout};

use super::machines::{Machine, Role};
use super::shortages::explain;
use super::state::State;
use super::tasks::Task;
use super::{Shared, patience, tags};
use crate::class::annotations;
use crate::ec2::{Instance, InstanceState, Tags, action};

/// One mistake in a policy can fail thousands of pods, whose retries must leave room for other pods' calls.
const RETRY: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_mins(3));
/// For this long after a change of ours, EC2 may still list the tags and groups from before it.
const STALE_FOR: Duration = Duration::from_secs(10);

/// As much of a pod as its tags and groups depend on. Thousands are kept.
pub(super) fn details(pod: &Pod) -> Arc<Pod> {
    let ObjectMeta { name, namespace, uid, labels, .. } = pod.metadata.clone();
    let annotations =
        annotations::get(pod, annotations::TAGS).map(|text| [(annotations::TAGS.into(), text.into())].into());
    let spec = pod.spec.as_ref().map(|spec| PodSpec {
        node_name: spec.node_name.clone(),
        service_account_name: spec.service_account_name.clone(),
        host_network: spec.host_network,
        ..PodSpec::default()
    });
    let metadata = ObjectMeta { name, namespace, uid, labels, annotations, ..ObjectMeta::default() };
    Arc::new(Pod { metadata, spec, status: None })
}

/// The pod's tags that its instance lacks.
fn missing_tags(state: &State, machine: &Machine, pod: &Pod) -> Tags {
    let mut wanted = Tags::new();
    if let Some(Ok(spec)) = state.catalog.classes.get(&machine.marks.class).map(|class| &class.spec) {
        // A label that was taken off leaves an empty tag.
        let stale = spec.label_tags.iter().filter(|key| machine.facts.tags.contains_key(*key));
        wanted.extend(stale.map(|key| (key.clone(), String::new())));
        wanted.extend(spec.pod_tags(pod));
    }
    let ObjectMeta { uid, namespace, name, .. } = &pod.metadata;
    for (key, value) in [(tags::POD_UID, uid), (tags::POD_NAMESPACE, namespace), (tags::POD_NAME, name)] {
        wanted.insert(key.into(), value.clone().unwrap_or_default());
    }
    wanted.retain(|key, value| machine.facts.tags.get(key) != Some(value));
    wanted
}

pub(super) fn not_yet_listed(id: &InstanceId) -> Cause {
    Cause::new("CloudUnavailable", format!("EC2 does not describe instance {id} in full yet"))
}

impl Task {
    pub async fn tend(&self) -> Option<()> {
        let (mut backoff, mut told) = (RETRY, None);
        loop {
            let (pod, wanted) = self.update(|state| {
                state.machines.edit_hold(&self.id, |hold| {
                    hold.needs_tending = false;
                    Some((hold.details.clone()?, hold.tending_wanted.clone()))
                })
            })???;
            let groups = self.update_groups(&pod, &mut told).await;
            self.learn_port().await;
            if let Err(cause) = groups.and(self.apply_tags(&pod).await) {
                tracing::warn!(instance = %self.id, "cannot update tags or groups: {}", cause.message);
                let _ = timeout(backoff.step(), wanted.notified()).await;
                continue;
            }
            self.update(|state| {
                if state.machines.edit_hold(&self.id, |hold| hold.needs_tending) != Some(true) {
                    state.machines.end_task(&self.id);
                }
            });
        }
    }

    /// What is no longer granted comes off, even if what should replace it cannot go on.
    async fn update_groups(&self, pod: &Pod, told: &mut Option<Cause>) -> Result<(), Cause> {
        let Err(cause) = self.shared.apply_groups(&self.id, pod).await else { return Ok(()) };
        let Some(granted) = self.shared.granted_groups(pod).await else { return Err(cause) };
        let outcome = match self.shared.revoke_groups(&self.id, granted).await {
            Ok(()) => "The pod keeps only those of its groups that are still granted",
            Err(_) => "The pod still has a group that is not granted, and this is tried again",
        };
        let warning = Cause::new(&cause.reason, format!("{}. {outcome}", cause.message.trim_end_matches('.')));
        if told.replace(warning.clone()).as_ref() != Some(&warning) {
            (self.shared.events)(pod, PodEvent::warning(warning));
        }
        Err(cause)
    }

    /// Records the port of an instance that was launched without a record, so that the setting may change later.
    async fn learn_port(&self) {
        if self.read(|_, machine| machine.marks.agent_port.is_none()) == Some(true) && self.enrol().await.is_ok() {
            let port = Some(self.shared.settings.agent.port);
            self.update(|state| state.machines.edit(&self.id, |machine| machine.marks.agent_port = port));
            self.shared.swept.notify_one();
        }
    }

    async fn apply_tags(&self, pod: &Pod) -> Result<(), Cause> {
        let look = |state: &State, it: &Machine| (missing_tags(state, it, pod), it.facts.volumes.clone());
        let Some((tags, mut volumes)) = self.read(look).filter(|(tags, _)| !tags.is_empty()) else { return Ok(()) };
        // The reply to a launch does not name the volumes.
        if volumes.is_empty() {
            let seen = self.shared.refresh(&self.id).await.map_err(|error| explain(&error))?;
            let seen = seen.filter(|seen| seen.state != InstanceState::Pending || !seen.volumes.is_empty());
            volumes = seen.ok_or_else(|| not_yet_listed(&self.id))?.volumes;
        }
        self.shared.set_tags(&self.id, volumes, tags).await
    }
}

impl Shared {
    async fn set_tags(&self, id: &InstanceId, mut parts: Vec<String>, tags: Tags) -> Result<(), Cause> {
        parts.push(id.to_string());
        let result = self.cloud.gate.call(action::CREATE_TAGS, || self.cloud.ec2.create_tags(&parts, &tags)).await;
        result.map_err(|error| explain(&error))?;
        self.state.lock().machines.edit(id, |machine| {
            machine.facts.tags.extend(tags);
            machine.changed_at = Some(Instant::now());
        });
        Ok(())
    }

    /// After each sweep, puts right the tags that say whose an instance is. IAM goes by them, and may refuse.
    pub async fn keep_correcting_tags(&self) {
        loop {
            self.swept.notified().await;
            let is_wrong = |it: &&Machine| !it.marks.corrections(&it.facts.tags, &self.settings).is_empty();
            let wrong: Vec<_> =
                self.state.lock().machines.iter().filter(is_wrong).map(|it| it.facts.id.clone()).collect();
            let mut backoff = patience();
            for id in wrong {
                if let Err(cause) = self.correct_tags(&id).await {
                    tracing::warn!(instance = %id, "{}", cause.message);
                    backoff.wait().await;
                }
            }
        }
    }

    async fn correct_tags(&self, id: &InstanceId) -> Result<(), Cause> {
        let look = |machine: &Machine| {
            let pod = machine.hold().and_then(|hold| hold.details.clone());
            // A pod's instance may turn out to be another node's or class's once that pod asks for it.
            let is_settled = pod.is_some() || matches!(machine.role, Role::Spare(_));
            let tags = machine.marks.corrections(&machine.facts.tags, &self.settings);
            (is_settled && !tags.is_empty()).then(|| (tags, machine.facts.clone(), pod))
        };
        let Some((tags, facts, pod)) = self.state.lock().machines.get(id).and_then(look) else { return Ok(()) };
        let keys: Vec<_> = tags.keys().cloned().collect();
        let mut parts = facts.volumes;
        parts.extend(facts.interface.filter(|_| tags.contains_key(tags::CLUSTER)).map(|id| id.to_string()));
        let outcome = self.set_tags(id, parts, tags).await.map_err(|cause| {
            let message = format!("instance {id} is still managed, but its tags {keys:?} are wrong: {}", cause.message);
            Cause::new("InstanceTagsWrong", message)
        });
        let event = match &outcome {
            Ok(()) => {
                tracing::info!(instance = %id, "corrected the tags {keys:?}");
                PodEvent::normal(Cause::new("InstanceTagsCorrected", format!("set the tags {keys:?} of instance {id}")))
            }
            Err(cause) => PodEvent::warning(cause.clone()),
        };
        pod.iter().for_each(|pod| (self.events)(pod, event.clone()));
        outcome
    }

    /// Takes in the groups and our own tags from a listing that began at `asked`, and has any difference undone.
    pub fn observe_drift(&self, state: &mut State, seen: &Instance, asked: Instant) {
        let is_own = |key: &String| key.starts_with(tags::PREFIX);
        let own_tags = |tags: &Tags| tags.clone().into_iter().filter(|(key, _)| is_own(key)).collect::<Tags>();
        let Some(machine) = state.machines.get(&seen.id) else { return };
        if machine.changed_at.is_some_and(|time| asked < time + STALE_FOR) || asked < machine.known_since {
            return;
        }
        let has_new_groups = !seen.groups.is_empty() && seen.groups != machine.facts.groups;
        let has_new_tags = own_tags(&seen.tags) != own_tags(&machine.facts.tags);
        if !has_new_groups && !has_new_tags {
            return;
        }
        let pod = machine.hold().and_then(|hold| hold.details.as_ref());
        if let Some(pod) = pod.filter(|_| has_new_groups && !machine.are_groups_in_doubt) {
            let (id, before, now) = (&seen.id, &machine.facts.groups, &seen.groups);
            let message =
                format!("someone changed the groups of instance {id} from {before:?} to {now:?}; undoing that");
            (self.events)(pod, PodEvent::warning(Cause::new("SecurityGroupsChanged", message)));
        }
        state.machines.edit(&seen.id, |machine| {
            machine.facts.tags.retain(|key, _| !is_own(key));
            machine.facts.tags.extend(own_tags(&seen.tags));
            if has_new_groups {
                machine.facts.groups.clone_from(&seen.groups);
            }
        });
        state.machines.tend(&seen.id);
    }
}

impl State {
    pub fn tend_all(&mut self) {
        let held = self.machines.iter().filter(|machine| machine.hold().is_some());
        for id in held.map(|machine| machine.facts.id.clone()).collect::<Vec<_>>() {
            self.machines.tend(&id);
        }
    }
}
