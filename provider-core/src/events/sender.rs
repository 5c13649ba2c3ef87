//! Turns occurrences into Event objects.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::cache::GenerationalCache;
use crate::error_chain;
use crate::pod::{Cause, EventKind};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const SECONDS_BEFORE_ATTEMPT: [u64; 6] = [0, 1, 2, 4, 8, 15];
/// Leaves room for the suffix within the 253 bytes of a name.
const MAX_NAME_PREFIX: usize = 230;

pub(super) struct Occurrence {
    pub(super) object: ObjectReference,
    pub(super) kind: EventKind,
    pub(super) cause: Cause,
    pub(super) time: Timestamp,
}

pub(super) struct Sender {
    client: Client,
    component: String,
    series: GenerationalCache<Series>,
    last_suffix: i128,
}

/// The occurrences that share one Event.
struct Series {
    suffix: i128,
    first: Time,
    count: i32,
}

impl Sender {
    pub(super) fn new(client: Client, component: &str) -> Self {
        Self { client, component: component.to_owned(), series: GenerationalCache::default(), last_suffix: 0 }
    }

    /// Tells whether the event was stored.
    pub(super) async fn send(&mut self, occurrence: Occurrence) -> bool {
        let event = self.count(occurrence);
        for seconds in SECONDS_BEFORE_ATTEMPT {
            if seconds > 0 {
                sleep(Duration::from_secs(seconds)).await;
            }
            match timeout(REQUEST_TIMEOUT, self.store(&event)).await {
                Ok(Ok(())) => return true,
                // An earlier attempt arrived, though its reply did not.
                Ok(Err(kube::Error::Api(status))) if status.is_already_exists() => return true,
                Ok(Err(kube::Error::Api(status))) if status.code < 500 && status.code != 429 => {
                    tracing::debug!(event = event.name_any(), error = status.message, "an event was refused");
                    return false;
                }
                Ok(Err(error)) => tracing::debug!(error = error_chain(&error), "cannot send an event"),
                Err(_) => tracing::debug!("sending an event timed out"),
            }
        }
        tracing::warn!(event = event.name_any(), reason = event.reason, "dropped an event that could not be sent");
        false
    }

    fn count(&mut self, Occurrence { object, kind, cause, time }: Occurrence) -> Event {
        let type_ = match kind {
            EventKind::Normal => "Normal",
            EventKind::Warning => "Warning",
        };
        let part = object.field_path.as_deref().unwrap_or_default();
        let key = format!("{} {part} {type_} {} {}", identity(&object), cause.reason, cause.message);
        self.last_suffix = time.as_nanosecond().max(self.last_suffix + 1);
        let series = self.series.entry(key, || Series { suffix: self.last_suffix, first: Time(time), count: 0 });
        series.count = series.count.saturating_add(1);

        let name = object.name.as_deref().unwrap_or("event");
        let prefix = name[..name.floor_char_boundary(MAX_NAME_PREFIX)].trim_end_matches(['-', '.']);
        Event {
            metadata: ObjectMeta {
                name: Some(format!("{prefix}.{:x}", series.suffix)),
                namespace: Some(object.namespace.clone().unwrap_or_else(|| "default".into())),
                ..ObjectMeta::default()
            },
            involved_object: object,
            type_: Some(type_.into()),
            reason: Some(cause.reason),
            message: Some(cause.message),
            count: Some(series.count),
            first_timestamp: Some(series.first.clone()),
            last_timestamp: Some(Time(time)),
            source: Some(EventSource { component: Some(self.component.clone()), host: None }),
            reporting_component: Some(self.component.clone()),
            ..Event::default()
        }
    }

    async fn store(&self, event: &Event) -> Result<(), kube::Error> {
        let api = Api::<Event>::namespaced(self.client.clone(), &event.namespace().unwrap_or_default());
        if event.count > Some(1) {
            let patch = Patch::Merge(json!({ "count": event.count, "lastTimestamp": event.last_timestamp }));
            match api.patch(&event.name_any(), &PatchParams::default(), &patch).await {
                // Events expire.
                Err(kube::Error::Api(status)) if status.is_not_found() => {}
                outcome => return outcome.map(drop),
            }
        }
        api.create(&PostParams::default(), event).await.map(drop)
    }
}

pub(super) fn identity(object: &ObjectReference) -> String {
    [&object.kind, &object.namespace, &object.name, &object.uid]
        .map(|part| part.as_deref().unwrap_or_default())
        .join("/")
}
