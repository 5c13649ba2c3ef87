//! Feeds the builder from the API server, and publishes its tables.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client};
use tokio::sync::watch::{Receiver, Sender, channel};
use tokio::time::{Instant, sleep_until};

use super::RouteTable;
use super::builder::TableBuilder;
use crate::{error_chain, watch_config};

/// The least time between two tables, as each costs every pod an update. A lone change does not wait.
const SPACING: Duration = Duration::from_millis(100);

/// Watches the cluster's Services and EndpointSlices for as long as the returned future is polled.
///
/// The receiver holds `None` until both kinds have been listed. A burst of changes gives one table.
/// The future retries every error and never ends.
pub fn watch(client: Client) -> (Receiver<Option<Arc<RouteTable>>>, impl Future<Output = ()> + Send) {
    let (sender, receiver) = channel(None);
    let services = watcher(Api::all(client.clone()), watch_config()).default_backoff();
    let slices = watcher(Api::all(client), watch_config()).default_backoff();
    (receiver, publish(services, slices, sender))
}

pub(super) async fn publish(
    services: impl Stream<Item = watcher::Result<watcher::Event<Service>>>,
    slices: impl Stream<Item = watcher::Result<watcher::Event<EndpointSlice>>>,
    sender: Sender<Option<Arc<RouteTable>>>,
) {
    let (mut services, mut slices) = (pin!(services.fuse()), pin!(slices.fuse()));
    let mut builder = TableBuilder::default();
    let mut earliest = Instant::now();
    loop {
        tokio::select! {
            biased;
            () = sleep_until(earliest), if builder.is_due() => {
                if let Some(table) = builder.build() {
                    sender.send_replace(Some(table));
                    earliest = Instant::now() + SPACING;
                }
            }
            Some(event) = services.next() => match event {
                Ok(event) => builder.service_event(event),
                Err(error) => tracing::warn!(error = error_chain(&error), "cannot watch Services"),
            },
            Some(event) = slices.next() => match event {
                Ok(event) => builder.slice_event(event),
                Err(error) => tracing::warn!(error = error_chain(&error), "cannot watch EndpointSlices"),
            },
            else => return,
        }
    }
}
