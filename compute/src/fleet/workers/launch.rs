//! Launches instances, and lists, allocates and releases dedicated hosts.

use std::time::Duration;

use provider_core::HostId;
use provider_core::cloud::{Backoff, CloudError, ErrorClass};
use tokio::time::Instant;

use super::context::{Context, RETRY};
use crate::ec2::{HostRequest, Instance, action, explain};
use crate::fleet::model::{Allocation, Launch};

const LAUNCH_RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(15));

/// The rate limit's token for the first try has been taken.
pub async fn run_instances(context: &Context, token: String, launch: Launch) {
    let mut was_unanswered = false;
    match send(context, &token, &launch, &mut was_unanswered).await {
        Ok(instances) => {
            let class = &launch.launch_spec.owner.class;
            tracing::info!(class, count = instances.len(), offering = ?launch.offering, "launched");
            context.controller.update(|model| model.launched(&token, instances));
        }
        Err(error) => context.controller.update(|model| model.launch_failed(token, &error, was_unanswered)),
    }
}

async fn send(
    context: &Context,
    token: &str,
    launch: &Launch,
    was_unanswered: &mut bool,
) -> Result<Vec<Instance>, CloudError> {
    let (ec2, mut backoff) = (&context.ec2, LAUNCH_RETRY);
    // The first launch of an image looks it up, and waits out an outage as the launch itself would.
    let request = loop {
        let groups = ec2.launch_groups(&context.settings, &launch.launch_spec.owner.groups);
        match async { Ok::<_, CloudError>((ec2.image_volumes(&launch.launch_spec.image).await?, groups.await?)) }.await
        {
            Err(error) if error.class.is_transient() => {
                tracing::warn!("{error}");
                context.controller.update(|model| model.launch_delayed(token, &error));
            }
            found => {
                let (volumes, groups) = found?;
                context.controller.update(|model| model.image_described(&launch.launch_spec.image, volumes.root_gib));
                break launch.request(&context.settings, token, volumes, groups);
            }
        }
        backoff.wait().await;
    };
    backoff = LAUNCH_RETRY;
    // Once a try may have had its effect, the same request is repeated until EC2 says what became of it.
    loop {
        match ec2.gate.send(action::RUN_INSTANCES, ec2.api.run_instances(&request)).await {
            Err(error) if error.class == ErrorClass::Unavailable || (*was_unanswered && error.class.is_transient()) => {
                tracing::warn!("{error}");
                // One lost reply is not worth an event.
                if std::mem::replace(was_unanswered, true) {
                    context.controller.update(|model| model.launch_delayed(token, &error));
                }
            }
            result => return result,
        }
        backoff.wait().await;
        ec2.gate.bucket(action::RUN_INSTANCES).acquire().await;
    }
}

pub async fn list_hosts(context: &Context) {
    let began = Instant::now();
    let result = context.ec2.hosts().await;
    context.controller.update(|model| model.hosts_listed(result, began));
}

pub async fn allocate_host(context: &Context, client_token: String, allocation: Allocation) {
    let (owner, Allocation { launch_spec, instance_type, zone }) = (allocation.owner(), allocation);
    let mut tags = launch_spec.tags.clone();
    tags.extend(owner.write(&context.settings));
    let (request, mut backoff) = (HostRequest { client_token, instance_type, zone, tags }, RETRY);
    let result = loop {
        match context.ec2.gate.call(action::ALLOCATE_HOSTS, || context.ec2.api.allocate_host(&request)).await {
            Err(error) if error.class.is_transient() => backoff.wait().await,
            result => break result,
        }
    };
    if let Ok(id) = &result {
        tracing::info!(host = %id, class = owner.class, "allocated a dedicated host");
    }
    context.controller.update(|model| model.host_allocated(request, result));
}

pub async fn release_host(context: &Context, id: HostId) {
    match context.ec2.release_host(&id).await {
        Err(error) => tracing::warn!(host = %id, "{}", explain(&error).message),
        Ok(()) => context.controller.update(|model| model.host_released(&id)),
    }
}
