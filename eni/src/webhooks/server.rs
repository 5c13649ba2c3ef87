//! The webhooks' HTTP side.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use futures::StreamExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Pod;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use provider_core::policy::Policies;
use provider_core::tls::{self, ServingCertificate};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::{CONFIRM_PATH, MUTATE_PATH, VALIDATE_PATH, decide};
use crate::{POD_ENI_ANNOTATION, POD_ENI_RESOURCE};

/// A review holds two versions of an object, and the API server takes up to 3 MiB for each.
pub(super) const MAX_BODY_BYTES: usize = 7 << 20;
const MAX_BYTES_IN_FLIGHT: usize = 64 << 20;
const BODY_TIME_LIMIT: Duration = Duration::from_secs(5);
const UNDECIDED: &str = "Solopod cannot tell yet whether a SecurityGroupPolicy selects this pod";

type HttpError = (StatusCode, String);

/// The webhooks. They write nothing, so every replica can serve them. Clones share their metrics.
#[derive(Clone)]
pub struct Webhooks {
    policies: Policies,
    bytes_in_flight: Arc<Semaphore>,
    reviews: Family<[(&'static str, &'static str); 2], Counter>,
}

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    uid: String,
    kind: Kind,
    namespace: Option<String>,
    object: Box<RawValue>,
    old_object: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct Kind {
    kind: String,
}

#[derive(Clone, Copy)]
enum Hook {
    Mutate,
    Validate,
    Confirm,
}

enum Decision {
    Admitted,
    Patched(Value),
    Marked(Value),
    Undecided,
    Denied(String),
}

impl Webhooks {
    /// Webhooks that apply `policies`, which the caller runs.
    pub fn new(policies: Policies) -> Self {
        Self { policies, bytes_in_flight: Arc::new(Semaphore::new(MAX_BYTES_IN_FLIGHT)), reviews: Family::default() }
    }

    /// Adds the webhooks' metrics to `registry`.
    pub fn register_metrics(&self, registry: &mut Registry) {
        registry.register("admission_reviews", "Admission reviews by webhook and result", self.reviews.clone());
    }

    /// Serves over TLS until dropped. A body may be 7 MiB long and take 5 s, and all together may hold 64 MiB.
    ///
    /// Each write to the annotation that it is asked about is refused. Who may write it is said in the
    /// [`configurations`](super::configurations).
    pub async fn serve(&self, listener: TcpListener, certificate: ServingCertificate) -> Infallible {
        tls::serve(listener, certificate, self.router()).await
    }

    pub(super) fn router(&self) -> Router {
        let handler = |hook| {
            post(move |State(webhooks): State<Self>, body: Body| async move { webhooks.answer(hook, body).await })
        };
        Router::new()
            .route(MUTATE_PATH, handler(Hook::Mutate))
            .route(VALIDATE_PATH, handler(Hook::Validate))
            .route(CONFIRM_PATH, handler(Hook::Confirm))
            .with_state(self.clone())
    }

    async fn answer(&self, hook: Hook, body: Body) -> Result<Json<Value>, HttpError> {
        let outcome = self.review(hook, body).await;
        let webhook = match hook {
            Hook::Mutate => "mutate",
            Hook::Validate => "validate",
            Hook::Confirm => "confirm",
        };
        let result = outcome.as_ref().map_or("bad_request", |(_, decision)| decision.as_str());
        self.reviews.get_or_create(&[("webhook", webhook), ("result", result)]).inc();
        outcome.map(|(uid, decision)| Json(decision.into_review(&uid)))
    }

    async fn review(&self, hook: Hook, body: Body) -> Result<(String, Decision), HttpError> {
        let too_slow = |_| (StatusCode::REQUEST_TIMEOUT, "the body took too long".to_owned());
        let (bytes, _held) = timeout(BODY_TIME_LIMIT, self.read(body)).await.map_err(too_slow)??;
        let request = serde_json::from_slice::<Review>(&bytes).map_err(unreadable)?.request;
        let decision = match hook {
            Hook::Mutate => self.mutate(&request).await,
            Hook::Validate => validate(&request),
            Hook::Confirm => self.confirm(&request).await,
        };
        Ok((request.uid, decision.map_err(unreadable)?))
    }

    async fn read(&self, body: Body) -> Result<(Vec<u8>, SemaphorePermit<'_>), HttpError> {
        let hold = |bytes: usize| {
            let permit = self.bytes_in_flight.try_acquire_many(bytes as u32);
            permit.map_err(|_| (StatusCode::TOO_MANY_REQUESTS, "too many reviews are under way".to_owned()))
        };
        let (mut bytes, mut held) = (Vec::new(), hold(0)?);
        let mut chunks = body.into_data_stream();
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(unreadable)?;
            if bytes.len() + chunk.len() > MAX_BODY_BYTES {
                return Err((StatusCode::PAYLOAD_TOO_LARGE, format!("the body is longer than {MAX_BODY_BYTES} bytes")));
            }
            held.merge(hold(chunk.len())?);
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes, held))
    }

    /// The pod, unless it needs nothing of ours whatever the policies say. One that exists cannot be given a request.
    fn candidate(request: &Request) -> serde_json::Result<Option<Pod>> {
        let mut pod: Pod = serde_json::from_str(request.object.get())?;
        pod.metadata.namespace.clone_from(&request.namespace);
        let is_new = request.old_object.is_none();
        Ok(Some(pod).filter(|pod| is_new && decide::lacks_request(pod) && !decide::avoids_ordinary_nodes(pod)))
    }

    async fn mutate(&self, request: &Request) -> serde_json::Result<Decision> {
        let Some(pod) = Self::candidate(request)? else { return Ok(Decision::Admitted) };
        let policies = &self.policies;
        Ok(match policies.selects_after_sync(&pod).await {
            Some(true) => Decision::Patched(decide::request_patch(&pod)),
            Some(false) if request.namespace.as_deref().is_some_and(|namespace| policies.exist_in(namespace)) => {
                Decision::Marked(decide::reviewed_patch(&pod))
            }
            Some(false) => Decision::Admitted,
            None => Decision::Undecided,
        })
    }

    async fn confirm(&self, request: &Request) -> serde_json::Result<Decision> {
        let Some(pod) = Self::candidate(request)? else { return Ok(Decision::Admitted) };
        let refusal = match self.policies.selects_after_sync(&pod).await {
            Some(false) => return Ok(Decision::Admitted),
            Some(true) => format!("a SecurityGroupPolicy selects this pod, but it does not request {POD_ENI_RESOURCE}"),
            None => UNDECIDED.to_owned(),
        };
        Ok(Decision::Denied(format!("{refusal}; try again")))
    }
}

fn validate(request: &Request) -> serde_json::Result<Decision> {
    let new = serde_json::from_str(request.object.get())?;
    let old = serde_json::from_str(request.old_object.as_deref().map_or("null", RawValue::get))?;
    if !decide::touches_annotation(&request.kind.kind, &new, &old) {
        return Ok(Decision::Admitted);
    }
    Ok(Decision::Denied(format!("only Solopod may set, change or remove the annotation {POD_ENI_ANNOTATION}")))
}

fn unreadable(error: impl std::error::Error) -> HttpError {
    (StatusCode::BAD_REQUEST, format!("not an admission review of a pod: {error}"))
}

impl Decision {
    fn as_str(&self) -> &'static str {
        match self {
            Self::Admitted | Self::Marked(_) => "admitted",
            Self::Patched(_) => "patched",
            Self::Undecided => "undecided",
            Self::Denied(_) => "denied",
        }
    }

    fn into_review(self, uid: &str) -> Value {
        let mut response = json!({ "uid": uid, "allowed": !matches!(self, Self::Denied(_)) });
        match self {
            Self::Admitted => {}
            Self::Patched(patch) | Self::Marked(patch) => {
                response["patchType"] = json!("JSONPatch");
                response["patch"] = json!(ByteString(patch.to_string().into_bytes()));
            }
            Self::Undecided => response["warnings"] = json!([format!("{UNDECIDED}, and left it as it is")]),
            Self::Denied(message) => {
                response["status"] = json!({ "code": 403, "reason": "Forbidden", "message": message })
            }
        }
        json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response })
    }
}
