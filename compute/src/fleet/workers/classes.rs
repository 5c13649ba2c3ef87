//! Follows the classes and EC2's instance types, and keeps the classes' status and the gauges current.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, ResourceExt};
use provider_core::pod::Cause;
use provider_core::{Watch, error_chain};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_stream::StreamMap;

use super::context::{Context, RETRY};
use crate::class::{DaemonSetSource, KnownImages, ParameterStore, annotations, look_up};
use crate::ec2::explain;
use crate::fleet::model::Model;

const REFRESH_TYPES: Duration = Duration::from_hours(12);
const REFRESH_IMAGES: Duration = Duration::from_hours(1);
const STATUS_PAUSE: Duration = Duration::from_secs(1);
const WRITE_TIME_LIMIT: Duration = Duration::from_secs(30);

pub async fn watch(context: Arc<Context>) {
    let mut changes = context.cluster.watch_classes();
    while let Some(change) = changes.next().await {
        let change = change.map_err(|error| format!("cannot watch InstanceClasses: {}", error_chain(&*error)));
        let change =
            change.inspect_err(|why| tracing::warn!("{why}")).map_err(|why| Cause::new("ClassesUnavailable", why));
        context.controller.update(|model| model.classes_listed(change));
    }
}

pub async fn watch_namespaces(context: Arc<Context>) {
    let Some(client) = context.namespaces.clone() else { return };
    let mut changes =
        Watch::new(Api::<Namespace>::all(client), None, |it| (it.name_any(), annotations::class_of_namespace(&it)));
    loop {
        let change = changes.next().await;
        context.controller.update(|model| model.namespace_changed(change));
    }
}

pub async fn list_instance_types(context: Arc<Context>) {
    let subnets: Vec<_> = context.settings.nodes.iter().flat_map(|node| node.subnets.clone()).collect();
    let mut backoff = RETRY;
    loop {
        let result = tokio::try_join!(context.ec2.instance_types(), context.ec2.zones(&subnets));
        let result = result.inspect_err(|error| tracing::warn!("{error}")).map_err(|error| explain(&error));
        let pause = if result.is_ok() { REFRESH_TYPES } else { backoff.step() };
        context.controller.update(|model| model.types_listed(result));
        sleep(pause).await;
    }
}

pub async fn look_up_images(context: Arc<Context>, store: Option<Arc<dyn ParameterStore>>) {
    let (controller, mut backoff, mut due) = (&context.controller, RETRY, Instant::now());
    let mut changes = controller.watch_all_pods();
    loop {
        let (is_due, mut images) = (Instant::now() >= due, KnownImages::new());
        for (name, _) in
            controller.read(Model::image_parameters).into_iter().filter(|(_, was_asked)| is_due || !was_asked)
        {
            let found = match &store {
                Some(store) => timeout(WRITE_TIME_LIMIT, look_up(&**store, &name))
                    .await
                    .unwrap_or_else(|late| Err(late.to_string())),
                None => Err("this controller reads no parameters".into()),
            };
            images.insert(name.clone(), found.inspect_err(|why| tracing::warn!(parameter = name, "no image: {why}")));
        }
        if images.values().any(Result::is_err) {
            due = Instant::now() + backoff.step();
        } else if is_due {
            (due, backoff) = (Instant::now() + REFRESH_IMAGES, RETRY);
        }
        controller.update(|model| model.images_looked_up(images));
        let _ = timeout_at(due, changes.changed()).await;
        // Each new namespace is a change too.
        sleep(Duration::from_millis(100)).await;
    }
}

pub async fn watch_daemon_sets(context: Arc<Context>, source: Option<Arc<dyn DaemonSetSource>>) {
    let (controller, mut watches) = (&context.controller, StreamMap::new());
    let mut changes = controller.watch_all_pods();
    loop {
        let named = controller.read(Model::daemon_set_names);
        for name in watches.keys().filter(|name| !named.contains(name)).cloned().collect::<Vec<_>>() {
            watches.remove(&name);
            controller.update(|model| model.daemon_set_read(name, None));
        }
        for name in named.into_iter().filter(|name| !watches.contains_key(name)).collect::<Vec<_>>() {
            let refusal = || stream::iter([Err("this controller runs none".into())]).chain(stream::pending()).boxed();
            watches.insert(name.clone(), source.as_ref().map_or_else(refusal, |source| source.watch(&name)));
        }
        tokio::select! {
            biased;
            Some((name, lookup)) = watches.next() => controller.update(|model| model.daemon_set_read(name, Some(lookup))),
            _ = changes.changed() => {}
        }
    }
}

pub async fn write_status(context: Arc<Context>) {
    let mut backoff = RETRY;
    loop {
        set_gauges(&context);
        let mut has_failed = false;
        for (name, old, status) in context.controller.read(Model::outdated_statuses) {
            let mut patch = status.clone();
            patch.releases.retain(|name, _| name == context.settings.status_key());
            let result = timeout(WRITE_TIME_LIMIT, context.cluster.write_class_status(&name, &patch)).await;
            if let Err(error) = result.unwrap_or_else(|late| Err(late.into())) {
                tracing::warn!(class = name, "cannot write the class's status: {}", error_chain(&*error));
                has_failed = true;
            } else {
                context.controller.update(|model| model.status_written(&name, old, status));
            }
        }
        if has_failed {
            backoff.wait().await;
        } else {
            backoff = RETRY;
            tokio::join!(context.planned.notified(), sleep(STATUS_PAUSE));
        }
    }
}

fn set_gauges(Context { controller, ec2, .. }: &Context) {
    let (readings, metrics) = (controller.read(Model::readings), &controller.metrics);
    // A rate needs the zero before the first.
    readings
        .instances
        .keys()
        .for_each(|[class, _]| drop(metrics.interruptions.get_or_create(std::array::from_ref(class))));
    metrics.instances.replace(readings.instances);
    metrics.hourly.replace(readings.hourly);
    metrics.pool_targets.replace(readings.pool_targets);
    let depths = [readings.pods, readings.launches, ec2.describe.depth(), ec2.terminate.depth()];
    for (queue, depth) in ["pods", "launch", "describe", "terminate"].into_iter().zip(depths) {
        metrics.queues.get_or_create(&[("queue", queue)]).set(depth as i64);
    }
}
