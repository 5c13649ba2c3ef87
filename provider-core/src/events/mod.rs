//! Kubernetes events, sent in the background.

mod cache;
mod limit;
mod sender;
#[cfg(test)]
mod tests;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::{Client, Resource};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use tokio::sync::mpsc;

use self::limit::RateLimit;
use self::sender::{Occurrence, Sender, identity};
use crate::Clock;
pub use crate::pod::{Cause, EventKind};
use crate::requests::ConcurrencyLimit;

/// With one shard, events fall a minute behind when many pods start beside a busy API server.
const SHARDS: usize = 8;
const MAX_QUEUED_PER_SHARD: usize = 1024;
/// The last places in a queue are kept for warnings.
const KEPT_FOR_WARNINGS: usize = MAX_QUEUED_PER_SHARD / 8;
const MAX_REASON_BYTES: usize = 128;
const MAX_MESSAGE_BYTES: usize = 2048;

/// Names `object` as the subject of an event. Set `field_path` to point at a part of it.
pub fn reference<K: Resource<DynamicType = ()>>(object: &K) -> ObjectReference {
    object.object_ref(&())
}

/// Records events on any object. Clones share the queues, which [`run`](Self::run) empties.
///
/// A repeat raises the count of the earlier event. An object gets 25 events of one reason at once and then one a
/// minute, and 100 in all and then one in ten seconds. Events past those limits are dropped, as are those past 8,192
/// unsent ones; the last eighth of that room is for warnings.
#[derive(Clone)]
pub struct Recorder(Arc<EventQueues>);

struct EventQueues {
    clock: Clock,
    limit: Mutex<RateLimit>,
    queues: Vec<mpsc::Sender<Occurrence>>,
    shards: tokio::sync::Mutex<Vec<(mpsc::Receiver<Occurrence>, Sender)>>,
    /// The limit of the requests that take priority over events.
    priority_requests: Mutex<Option<ConcurrencyLimit>>,
    sent: Counter,
    dropped: Counter,
}

impl Recorder {
    /// A recorder whose events name `component` as their source.
    pub fn new(client: Client, component: &str, clock: Clock) -> Self {
        let shard = |_| {
            let (queue, queued) = mpsc::channel(MAX_QUEUED_PER_SHARD);
            (queue, (queued, Sender::new(client.clone(), component)))
        };
        let (queues, shards): (Vec<_>, Vec<_>) = (0..SHARDS).map(shard).unzip();
        Self(Arc::new(EventQueues {
            clock,
            limit: Mutex::default(),
            queues,
            shards: tokio::sync::Mutex::new(shards),
            priority_requests: Mutex::default(),
            sent: Counter::default(),
            dropped: Counter::default(),
        }))
    }

    /// Queues an event and returns at once. A message is cut at 2 KiB.
    pub fn record(&self, object: ObjectReference, kind: EventKind, mut cause: Cause) {
        cause.reason.truncate(cause.reason.floor_char_boundary(MAX_REASON_BYTES));
        cause.message.truncate(cause.message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let is_allowed = self.0.limit.lock().admit(&identity(&object), &cause.reason);
        let queue = &self.0.queues[shard_of(&object)];
        let has_room = kind == EventKind::Warning || queue.capacity() > KEPT_FOR_WARNINGS;
        if !is_allowed
            || !has_room
            || queue.try_send(Occurrence { object, kind, cause, time: self.0.clock.now() }).is_err()
        {
            self.0.dropped.inc();
        }
    }

    /// Holds each event back until the requests that then wait for `limit` have been sent.
    pub(crate) fn yield_to(&self, limit: ConcurrencyLimit) {
        *self.0.priority_requests.lock() = Some(limit);
    }

    /// Sends each object's events in order, and at most eight at a time, so as not to crowd out other requests.
    /// It never returns.
    /// Further calls, on clones too, wait until this one is dropped.
    pub async fn run(&self) {
        let mut shards = self.0.shards.lock().await;
        let mut draining = Vec::new();
        for (queued, sender) in shards.iter_mut() {
            draining.push(self.drain(queued, sender));
        }
        futures::future::join_all(draining).await;
    }

    async fn drain(&self, queued: &mut mpsc::Receiver<Occurrence>, sender: &mut Sender) {
        while let Some(occurrence) = queued.recv().await {
            let priority_requests = self.0.priority_requests.lock().clone();
            if let Some(limit) = priority_requests {
                limit.admit(|| async {}).await;
            }
            let outcome = if sender.send(occurrence).await { &self.0.sent } else { &self.0.dropped };
            outcome.inc();
        }
    }

    /// Adds the recorder's metrics to `registry`.
    pub fn register_metrics(&self, registry: &mut Registry) {
        registry.register("events_sent", "Kubernetes events that the API server took", self.0.sent.clone());
        let help = "Kubernetes events lost to a rate limit, a full queue or a failed request";
        registry.register("events_dropped", help, self.0.dropped.clone());
    }
}

/// Objects whose events could get the same name share a shard, which keeps those names apart.
fn shard_of(object: &ObjectReference) -> usize {
    let mut hasher = DefaultHasher::new();
    (object.namespace.as_deref().unwrap_or("default"), &object.name).hash(&mut hasher);
    hasher.finish() as usize % SHARDS
}
