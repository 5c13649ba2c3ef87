//! Feeds the builder from the API server, and publishes its tables.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use kube::{Api, Client};
use tokio::sync::watch::{Receiver, Sender, channel};
use tokio::time::{Instant, sleep_until};

use super::RouteTable;
use super::builder::{ServiceEntry, SliceEntry, TableBuilder, service_entry, slice_entry};
use crate::{Change, Watch};

/// The least time between two tables, as each costs every pod an update. A lone change does not wait.
const SPACING: Duration = Duration::from_millis(100);

/// Watches the cluster's Services and EndpointSlices for as long as the returned future is polled.
///
/// The receiver holds `None` until both kinds have been listed. A burst of changes gives one table.
/// The future retries every error and never ends.
pub fn watch(client: Client) -> (Receiver<Option<Arc<RouteTable>>>, impl Future<Output = ()> + Send) {
    let (sender, receiver) = channel(None);
    let services = Watch::new(Api::all(client.clone()), None, service_entry).into_stream();
    let slices = Watch::new(Api::all(client), None, slice_entry).into_stream();
    (receiver, publish(services, slices, sender))
}

pub(super) async fn publish(
    services: impl Stream<Item = Change<ServiceEntry>>,
    slices: impl Stream<Item = Change<SliceEntry>>,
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
            Some(change) = services.next() => builder.apply_service(change),
            Some(change) = slices.next() => builder.apply_slice(change),
            else => return,
        }
    }
}
