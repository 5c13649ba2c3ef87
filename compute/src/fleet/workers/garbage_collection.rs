//! Lists EC2 and then the pods, for the model to compare.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use provider_core::cloud::Backoff;
use provider_core::error_chain;
use provider_core::pod::Cause;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::context::{Context, RETRY};
use crate::ec2::{VISIBLE_WITHIN, explain};
use crate::fleet::model::Pods;
use crate::ownership::cluster_filters;

/// An earlier process may have launched what is not listed yet, so the first collections follow each other quickly.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LISTING_TIME_LIMIT: Duration = Duration::from_mins(5);

pub async fn run(context: Arc<Context>) {
    let mut pauses = Backoff::new(FIRST_PAUSE, context.settings.sweep_interval.0);
    let (mut retries, mut by_token_at) = (RETRY, Instant::now());
    loop {
        // Listing by token finds only instances that we do not know and whose tags were edited, so it can be rare.
        let began = Instant::now();
        let next = match collect(&context, began, began >= by_token_at).await {
            Ok(due) => {
                if began >= by_token_at {
                    by_token_at = began + VISIBLE_WITHIN;
                }
                retries = RETRY;
                let regular = Instant::now() + pauses.step();
                due.map_or(regular, |due| due.min(regular))
            }
            Err(cause) => {
                tracing::warn!("cannot collect garbage: {}", cause.message);
                context.controller.update(|model| model.listing_failed(cause));
                Instant::now() + retries.step()
            }
        };
        sleep(Duration::from_secs(1)).await;
        let _ = timeout_at(next, context.controller.collect_garbage.notified()).await;
    }
}

/// Returns when the next orphan is due.
async fn collect(context: &Context, began: Instant, by_token: bool) -> Result<Option<Instant>, Cause> {
    let Context { controller, settings, .. } = context;
    let listed = context.ec2.instances(&cluster_filters(settings, by_token)).await.map_err(|error| explain(&error))?;
    let mut listing = controller.update(|model| model.instances_listed(listed, began));
    for seen in join_all(listing.unlisted.iter().map(|id| context.refresh(id))).await.iter().flatten().flatten() {
        controller.update(|model| model.observe_drift(seen, began));
    }
    if let Some(id) = listing.of_other_cluster.first() {
        let (count, name) = (listing.of_other_cluster.len(), &settings.cluster);
        tracing::warn!("another cluster called {name} launched {count} instances, such as {id}; they are left alone");
    }

    let (mut nodes, mut pods, mut last_error) = (listing.nodes(), Pods::default(), None);
    nodes.extend(settings.nodes.iter().map(|node| node.name.clone()));
    for node in nodes {
        match timeout(LISTING_TIME_LIMIT, context.cluster.list_pods(&node))
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok(listed) => listed.into_iter().for_each(|pod| pods.add(pod)),
            Err(error) => {
                listing.skip(&node);
                let message = format!("cannot list the pods of {node}: {}", error_chain(&*error));
                last_error = Some(Cause::new("PodsUnavailable", message));
            }
        }
    }
    let due = controller.update(|model| model.collect_garbage(listing, &pods, last_error.is_none(), began));
    last_error.map_or(Ok(due), Err)
}
