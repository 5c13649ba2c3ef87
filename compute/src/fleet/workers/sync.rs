//! Keeps the tags and security groups of instances as they should be, whoever changes them or their pods.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::InstanceId;
use provider_core::cloud::Backoff;
use provider_core::pod::{Cause, PodEvent};
use tokio::time::timeout;

use super::context::{Context, InstanceWorker, RETRY};
use super::groups;
use crate::ec2::{InstanceState, Tags, action, explain};
use crate::fleet::model::Model;
use crate::tags;

/// One mistake in a policy can fail thousands of pods, whose retries must leave room for other pods' calls.
const SLOW_RETRY: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_mins(3));

/// Syncs a pod's instance, and again for each time that it is woken meanwhile.
pub async fn run(mut worker: InstanceWorker<'_>) -> Option<()> {
    let (mut backoff, mut last_warning) = (SLOW_RETRY, None);
    loop {
        worker.handle.signal.mark_unchanged();
        let pod = worker.read(|_, instance| instance.pod().cloned())??;
        let groups = sync_groups(worker.context, worker.id(), &pod, &mut last_warning).await;
        // An instance without the tag for its port gets it, so that the setting may change later.
        if worker.read(|_, instance| instance.owner.agent_port.is_none())? && worker.bootstrap().await.is_ok() {
            worker.update(Model::port_confirmed);
        }
        match groups.and(sync_tags(&worker, &pod).await) {
            Ok(()) => worker.context.controller.stop_if_idle(&worker.handle),
            Err(cause) => {
                tracing::warn!(instance = %worker.id(), "cannot update tags or groups: {}", cause.message);
                let _ = timeout(backoff.step(), worker.handle.signal.changed()).await;
            }
        }
    }
}

/// What is no longer granted comes off, even if what should replace it cannot go on.
async fn sync_groups(
    context: &Context,
    id: &InstanceId,
    pod: &Pod,
    last_warning: &mut Option<Cause>,
) -> Result<(), Cause> {
    let Err(cause) = groups::apply(context, id, pod).await else { return Ok(()) };
    let granted = groups::of_policies(context, pod).await.ok().or_else(|| context.groups.as_ref()?.still_granted(pod));
    let Some(granted) = granted else { return Err(cause) };
    let outcome = match groups::revoke(context, id, granted).await {
        Ok(()) => "The pod keeps only those of its groups that are still granted",
        Err(_) => "The pod still has a group that is not granted, and this is tried again",
    };
    let warning = Cause::new(&cause.reason, format!("{}. {outcome}", cause.message.trim_end_matches('.')));
    if last_warning.replace(warning.clone()).as_ref() != Some(&warning) {
        (context.controller.events)(pod, PodEvent::warning(warning));
    }
    Err(cause)
}

async fn sync_tags(worker: &InstanceWorker<'_>, pod: &Pod) -> Result<(), Cause> {
    let missing = worker.read(|model, it| (model.missing_tags(it, pod), it.observed.volumes.clone()));
    let Some((tags, mut volumes)) = missing.filter(|(tags, _)| !tags.is_empty()) else { return Ok(()) };
    // The reply to a launch does not name the volumes.
    if volumes.is_empty() {
        let seen = worker.context.refresh(worker.id()).await.map_err(|error| explain(&error))?;
        let seen = seen.filter(|seen| seen.state != InstanceState::Pending || !seen.volumes.is_empty());
        volumes = seen.ok_or_else(|| groups::not_yet_listed(worker.id()))?.volumes;
    }
    set_tags(worker.context, worker.id(), volumes, tags).await
}

async fn set_tags(context: &Context, id: &InstanceId, mut parts: Vec<String>, tags: Tags) -> Result<(), Cause> {
    parts.push(id.to_string());
    let result = context.ec2.gate.call(action::CREATE_TAGS, || context.ec2.api.create_tags(&parts, &tags)).await;
    result.map_err(|error| explain(&error))?;
    context.controller.update(|model| model.tagged(id, tags));
    Ok(())
}

/// After each garbage collection, corrects the tags that say whose an instance is. IAM goes by them, and may refuse.
pub async fn correct_owner_tags(context: Arc<Context>) {
    loop {
        context.controller.correct_tags.notified().await;
        let mut backoff = RETRY;
        for id in context.controller.read(Model::mistagged) {
            if let Err(cause) = correct(&context, &id).await {
                tracing::warn!(instance = %id, "{}", cause.message);
                backoff.wait().await;
            }
        }
    }
}

async fn correct(context: &Context, id: &InstanceId) -> Result<(), Cause> {
    let wrong = context.controller.read(|model| {
        let instance = model.instance(id)?;
        Some((model.tag_corrections(instance)?, instance.observed.clone(), instance.pod().cloned()))
    });
    let Some((tags, observed, pod)) = wrong else { return Ok(()) };
    let (keys, mut parts) = (Vec::from_iter(tags.keys().cloned()), observed.volumes);
    parts.extend(observed.interface.filter(|_| tags.contains_key(tags::CLUSTER)).map(|id| id.to_string()));
    let outcome = set_tags(context, id, parts, tags).await.map_err(|cause| {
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
    pod.iter().for_each(|pod| (context.controller.events)(pod, event.clone()));
    outcome
}
