//! Finds and releases the instance that a pod's status names.

use std::net::SocketAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::Cause;
use provider_core::{Allocatable, ComputeError, InstanceId, PodUid, Presence, error_chain};

use super::context::Context;
use crate::class::{LaunchSpec, USUAL_ROOT_GIB};
use crate::fleet::model::{LookUp, Model, Trigger};

const SYNC_TIME_LIMIT: Duration = Duration::from_secs(30);

pub async fn find(
    context: &Context,
    pod: &Pod,
    uid: &PodUid,
    id: &InstanceId,
    fresh: bool,
) -> Result<Presence, ComputeError> {
    let Context { controller, settings, .. } = context;
    wait_for(context, Model::has_listed).await?;
    let must_look_up = fresh || context.instance(id, |it| it.running().is_some() && !it.is_terminating()) != Some(true);
    if must_look_up && let Some(presence) = look_up(context, uid, id).await? {
        return Ok(presence);
    }
    // If two pods name an instance, its agent says whose it is.
    if let Some(agent) = controller.read(|model| model.contested(uid, id).map(|it| it.agent_address(settings))) {
        if !has_accepted(context, uid, id, agent).await? {
            return Ok(is_anothers(id));
        }
        controller.update(|model| model.contest_won(uid, id));
    }
    confirm_tags(context, pod, id).await?;
    if context.instance(id, |instance| instance.owner.spec_hash.is_empty()) == Some(true) {
        wait_for(context, Model::is_synced).await?;
        if let Ok(requirements) = context.requirements(pod) {
            controller.update(|model| model.recover_tags(id, requirements.launch_spec.owner.clone()));
        }
    }
    Ok(controller.update(|model| model.adopt(pod, uid, id, must_look_up)))
}

pub async fn release(context: &Context, pod: &PodUid, id: &InstanceId) -> Result<(), ComputeError> {
    let controller = &context.controller;
    wait_for(context, Model::has_listed).await?;
    let is_known = || controller.read(|model| model.is_known(id));
    // After an error here, garbage collection terminates the instance once it is listed.
    if !is_known() && look_up(context, pod, id).await? == Some(Presence::Uncertain) && !is_known() {
        return Err(ComputeError::Cloud(format!("EC2 does not list instance {id} yet").into()));
    }
    controller.update(|model| model.terminate(id, Trigger::Released(pod)));
    let is_terminating = context.instance(id, |instance| instance.is_terminating()) == Some(true);
    let Some(mut failures) = controller.watch_worker(id).filter(|_| is_terminating) else { return Ok(()) };
    let failure = failures.changed().await.ok().and_then(|()| failures.borrow().clone());
    failure.map_or(Ok(()), |error| Err(ComputeError::Cloud(error.into())))
}

pub async fn allocatable(context: &Context, pod: &Pod, id: &InstanceId) -> Result<Option<Allocatable>, ComputeError> {
    wait_for(context, Model::is_synced).await?;
    let disk_gib = context.requirements(pod).ok().map(|it| disk_gib(context, &it.launch_spec));
    Ok(context.controller.read(|model| model.allocatable(pod, id)).map(|it| Allocatable { disk_gib, ..it }))
}

/// A warm start is not worth a call, so after a restart the image's size may be a guess.
fn disk_gib(context: &Context, launch_spec: &LaunchSpec) -> u32 {
    let image = context.ec2.known_image_volumes(&launch_spec.image).map_or(USUAL_ROOT_GIB, |it| it.root_gib);
    launch_spec.root_volume(image).and_then(|volume| volume.size_gib?.try_into().ok()).unwrap_or(image)
}

fn is_anothers(id: &InstanceId) -> Presence {
    Presence::Ended(format!("instance {id} has accepted another pod"))
}

async fn wait_for(Context { controller, .. }: &Context, holds: fn(&Model) -> bool) -> Result<(), ComputeError> {
    let mut changes = controller.watch_all_pods();
    let held = async {
        while !controller.read(holds) {
            let _ = changes.changed().await;
        }
    };
    tokio::time::timeout(SYNC_TIME_LIMIT, held).await.map_err(|_| {
        let why = controller.read(|model| model.listing_error().map(|cause| cause.message.clone()));
        ComputeError::Cloud(why.unwrap_or_else(|| "EC2 has not been listed yet".into()).into())
    })
}

/// Asks EC2, and adds the instance if it is ours. Returns nothing if the model now has the answer.
async fn look_up(context: &Context, pod: &PodUid, id: &InstanceId) -> Result<Option<Presence>, ComputeError> {
    let seen = context.refresh(id).await.map_err(|error| ComputeError::Cloud(error.into()))?;
    let (seen, owner) = match context.controller.update(|model| model.looked_up(pod, id, seen)) {
        LookUp::Known => return Ok(None),
        LookUp::Decided(presence) => return Ok(Some(presence)),
        LookUp::Unverified(unverified) => *unverified,
    };
    let port = owner.agent_port.unwrap_or(context.settings.agent.port);
    if !has_accepted(context, pod, id, seen.ip.map(|ip| SocketAddr::new(ip, port))).await? {
        return Ok(Some(is_anothers(id)));
    }
    tracing::warn!(instance = %id, "its tags do not say that it is ours, but its agent has our pod");
    context.controller.update(|model| model.add_verified(pod, seen, owner));
    Ok(None)
}

/// Whether an instance's agent has accepted this pod, or else another. An agent answers only the holder of its CA.
async fn has_accepted(
    context: &Context,
    pod: &PodUid,
    id: &InstanceId,
    agent: Option<SocketAddr>,
) -> Result<bool, ComputeError> {
    let why = match context.bootstrap(id, agent).await {
        Ok(description) if !description.pod_uid.is_empty() => return Ok(description.pod_uid == pod.as_str()),
        Ok(_) => "its agent has no pod".to_owned(),
        Err(error) => error_chain(&error),
    };
    let message = format!(
        "instance {id} runs, but neither its tags nor its agent show that it is this pod's ({why}); \
         restore its solopod.io/ tags, or terminate it"
    );
    Err(ComputeError::Unverified(Cause::new("InstanceUnverified", message)))
}

/// Where no client token bears out an instance's tags, its agent and its class must.
async fn confirm_tags(context: &Context, pod: &Pod, id: &InstanceId) -> Result<(), ComputeError> {
    let look = |model: &Model| model.with_unconfirmed_tags(id).map(|it| (it.owner.clone(), it.observed.clone()));
    let Some((mut owner, observed)) = context.controller.read(look) else { return Ok(()) };
    let port = context.settings.agent.port;
    if owner.agent_port.is_some_and(|tagged| tagged != port)
        && context.bootstrap(id, observed.ip.map(|ip| SocketAddr::new(ip, port))).await.is_ok()
    {
        owner.agent_port = Some(port);
    }
    if !owner.groups.iter().all(|group| observed.groups.contains(group)) {
        wait_for(context, Model::is_synced).await?;
        owner.groups = context.requirements(pod).map(|it| it.launch_spec.owner.groups.clone()).unwrap_or_default();
    }
    context.controller.update(|model| model.tags_confirmed(id, owner.agent_port, owner.groups));
    Ok(())
}
