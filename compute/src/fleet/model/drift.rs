//! What an instance's tags and security groups should be, and how they have drifted from that.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::api::ObjectMeta;
use provider_core::cloud::CloudError;
use provider_core::pod::{Cause, PodEvent};
use provider_core::{InstanceId, SecurityGroupId};
use tokio::time::Instant;

use super::effects::Effect;
use super::instances::ManagedInstance;
use super::state::Model;
use crate::class::annotations;
use crate::ec2::{Instance, Tags};
use crate::tags;

/// For this long after a change of ours, EC2 may still list the tags and groups from before it.
const STALE_FOR: Duration = Duration::from_secs(10);

/// As much of a pod as its tags, its groups and its record depend on. Thousands are kept.
pub fn pod_details(pod: &Pod) -> Arc<Pod> {
    let ObjectMeta { name, namespace, uid, labels, owner_references, .. } = pod.metadata.clone();
    let annotations =
        annotations::get(pod, annotations::TAGS).map(|text| [(annotations::TAGS.into(), text.into())].into());
    let spec = pod.spec.as_ref().map(|spec| PodSpec {
        node_name: spec.node_name.clone(),
        service_account_name: spec.service_account_name.clone(),
        host_network: spec.host_network,
        ..PodSpec::default()
    });
    let metadata = ObjectMeta { name, namespace, uid, labels, annotations, owner_references, ..ObjectMeta::default() };
    Arc::new(Pod { metadata, spec, status: None })
}

impl Model {
    /// The pod's tags that its instance lacks.
    pub fn missing_tags(&self, instance: &ManagedInstance, pod: &Pod) -> Tags {
        let mut wanted = Tags::new();
        if let Some(Ok(spec)) = self.catalog.classes.get(&instance.owner.class).map(|class| &class.spec) {
            // A label that was taken off leaves an empty tag.
            let stale = spec.label_tags.iter().filter(|key| instance.observed.tags.contains_key(*key));
            wanted.extend(stale.map(|key| (key.clone(), String::new())));
            wanted.extend(spec.pod_tags(pod));
        }
        let ObjectMeta { uid, namespace, name, .. } = &pod.metadata;
        for (key, value) in [(tags::POD_UID, uid), (tags::POD_NAMESPACE, namespace), (tags::POD_NAME, name)] {
            wanted.insert(key.into(), value.clone().unwrap_or_default());
        }
        wanted.retain(|key, value| instance.observed.tags.get(key) != Some(value));
        wanted
    }

    /// The owner tags to set on an instance, if there are any.
    pub fn tag_corrections(&self, instance: &ManagedInstance) -> Option<Tags> {
        // A pod's instance may turn out to be another node's or class's once that pod asks for it.
        let is_certain = instance.pod().is_some() || instance.unclaimed().is_some();
        Some(instance.owner.corrections(&instance.observed.tags, &self.settings))
            .filter(|it| is_certain && !it.is_empty())
    }

    pub fn mistagged(&self) -> Vec<InstanceId> {
        let wrong =
            self.instances.iter().filter(|it| !it.owner.corrections(&it.observed.tags, &self.settings).is_empty());
        wrong.map(|it| it.observed.id.clone()).collect()
    }

    pub fn tagged(&mut self, id: &InstanceId, tags: Tags) {
        self.instances.edit(id, |instance| {
            instance.observed.tags.extend(tags);
            instance.changed_at = Some(self.now);
        });
    }

    /// Its agent has answered on the port of the settings.
    pub fn port_confirmed(&mut self, id: &InstanceId) {
        self.instances.edit(id, |instance| instance.owner.agent_port = Some(self.settings.agent.port));
        self.effects.push(Effect::CorrectTags);
    }

    /// `None` if the instance has these groups; else whether an earlier change is unconfirmed too.
    pub fn begin_group_change(&mut self, id: &InstanceId, wanted: &[SecurityGroupId]) -> Option<bool> {
        self.instances.edit(id, |it| {
            let differs = !wanted.is_empty() && (it.are_groups_unconfirmed || wanted != it.observed.groups);
            differs.then(|| std::mem::replace(&mut it.are_groups_unconfirmed, true))
        })?
    }

    pub fn end_group_change(
        &mut self,
        id: &InstanceId,
        result: Result<&[SecurityGroupId], &CloudError>,
        was_unconfirmed: bool,
    ) {
        self.instances.edit(id, |it| match result {
            Ok(groups) => {
                (it.observed.groups, it.are_groups_unconfirmed, it.changed_at) =
                    (groups.to_vec(), false, Some(self.now))
            }
            Err(error) => it.are_groups_unconfirmed = was_unconfirmed || error.class.is_transient(),
        });
    }

    pub fn policies_changed(&mut self) {
        self.instances.sync_all();
        self.effects.push(Effect::WakeAllPods);
    }

    /// Takes in the groups and our own tags from a listing that began at `asked`, and has any difference undone.
    pub fn observe_drift(&mut self, seen: &Instance, asked: Instant) {
        let is_own = |key: &String| key.starts_with(tags::PREFIX);
        let own_tags = |tags: &Tags| tags.clone().into_iter().filter(|(key, _)| is_own(key)).collect::<Tags>();
        let Some(instance) = self.instances.get(&seen.id) else { return };
        let is_stale = instance.changed_at.is_some_and(|time| asked < time + STALE_FOR) || asked < instance.known_since;
        let has_new_groups = !seen.groups.is_empty() && seen.groups != instance.observed.groups;
        if is_stale || !has_new_groups && own_tags(&seen.tags) == own_tags(&instance.observed.tags) {
            return;
        }
        if let Some(pod) = instance.pod().filter(|_| has_new_groups && !instance.are_groups_unconfirmed) {
            let (id, before, now) = (&seen.id, &instance.observed.groups, &seen.groups);
            let message =
                format!("someone changed the groups of instance {id} from {before:?} to {now:?}; undoing that");
            let event = PodEvent::warning(Cause::new("SecurityGroupsChanged", message));
            self.effects.push(Effect::Event(pod.clone(), event));
        }
        self.instances.edit(&seen.id, |instance| {
            instance.observed.tags.retain(|key, _| !is_own(key));
            instance.observed.tags.extend(own_tags(&seen.tags));
            if has_new_groups {
                instance.observed.groups.clone_from(&seen.groups);
            }
        });
        self.instances.sync(&seen.id);
    }
}
