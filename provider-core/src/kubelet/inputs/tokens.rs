//! Service account tokens, bound to a pod and renewed.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use k8s_openapi::api::authentication::v1::{BoundObjectReference, TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::PostParams;
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::sources::{FetchState, TokenKey};
use super::subscription::Subscription;
use crate::kubelet::status::Phase;
use crate::requests::{ConcurrencyLimit, RETRY};
use crate::{Clock, error_chain};

const SOONEST_RENEWAL: Duration = Duration::from_secs(30);
const LATEST_RENEWAL: Duration = Duration::from_secs(24 * 3600);
const BACKGROUND_REQUESTS: usize = 4;

#[derive(Clone)]
pub(super) struct Tokens {
    client: Client,
    clock: Clock,
    /// For pods that cannot start without the token.
    urgent: ConcurrencyLimit,
    /// For pods that have one, of which a restart brings thousands at once.
    background: ConcurrencyLimit,
}

/// Whom a token is for.
struct Subject {
    namespace: String,
    account: String,
    pod_name: String,
    /// With none, the token is bound to no pod.
    pod_uid: Option<String>,
    key: TokenKey,
}

impl Tokens {
    pub(super) fn new(client: Client, clock: Clock, concurrency: usize) -> Self {
        Self {
            client,
            clock,
            urgent: ConcurrencyLimit::new(concurrency),
            background: ConcurrencyLimit::new(BACKGROUND_REQUESTS),
        }
    }

    pub(super) fn subscribe(&self, pod: &Pod, key: &TokenKey, is_bound: bool) -> Subscription<Bytes> {
        let account = pod.spec.as_ref().and_then(|spec| spec.service_account_name.clone());
        let subject = Subject {
            namespace: pod.namespace().unwrap_or_default(),
            account: account.unwrap_or_else(|| "default".into()),
            pod_name: pod.name_any(),
            pod_uid: is_bound.then(|| pod.uid().unwrap_or_default()),
            key: key.clone(),
        };
        let is_urgent = Phase::of(pod.status.as_ref()) == Phase::Pending;
        let (sender, value) = watch::channel(FetchState::Loading);
        let task = tokio::spawn(self.clone().keep_fresh(subject, is_urgent, sender));
        Subscription { value, _task: Some(Arc::new(AbortOnDropHandle::new(task))) }
    }

    async fn keep_fresh(self, subject: Subject, mut is_urgent: bool, sender: watch::Sender<FetchState<Bytes>>) {
        let mut backoff = RETRY;
        loop {
            let limit = if is_urgent { &self.urgent } else { &self.background };
            let delay = match limit.send(|| self.request(&subject)).await {
                Ok(Some((token, life))) => {
                    FetchState::Ready(token).publish(&sender);
                    is_urgent = false;
                    backoff = RETRY;
                    renewal_delay(life)
                }
                failure => {
                    let error = failure.err().map_or_else(|| "the reply held none".into(), |error| error_chain(&error));
                    tracing::warn!(namespace = subject.namespace, pod = subject.pod_name, error, "cannot get a token");
                    FetchState::Failed(error).publish(&sender);
                    backoff.step()
                }
            };
            sleep(delay).await;
        }
    }

    /// A token, and how long it is good for.
    #[allow(clippy::useless_conversion, reason = "the fields are optional in some versions of Kubernetes")]
    #[allow(clippy::needless_update, reason = "later versions of Kubernetes have more fields")]
    async fn request(&self, subject: &Subject) -> kube::Result<Option<(Bytes, Duration)>> {
        let spec = TokenRequestSpec {
            audiences: subject.key.audience.iter().cloned().collect::<Vec<_>>().into(),
            // Nothing revokes one that is bound to no pod.
            expiration_seconds: subject.key.seconds.map(|it| if subject.pod_uid.is_some() { it } else { it.min(3600) }),
            bound_object_ref: subject.pod_uid.clone().map(|uid| BoundObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Pod".into()),
                name: Some(subject.pod_name.clone()),
                uid: Some(uid),
            }),
            ..TokenRequestSpec::default()
        };
        let api = Api::<ServiceAccount>::namespaced(self.client.clone(), &subject.namespace);
        let request = TokenRequest { spec: spec.into(), ..TokenRequest::default() };
        let reply = api.create_token_request(&subject.account, &PostParams::default(), &request).await?;
        Ok(reply.status.and_then(|status| {
            let (token, end): (Option<String>, Option<Time>) =
                (status.token.into(), status.expiration_timestamp.into());
            Some((token?.into(), self.clock.until(end?.0)))
        }))
    }
}

fn renewal_delay(life: Duration) -> Duration {
    (life / 5 * 4).clamp(SOONEST_RENEWAL, LATEST_RENEWAL)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use http::{Request, Response};
    use jiff::Timestamp;
    use kube::client::Body;
    use serde_json::json;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_token_is_renewed_at_four_fifths_of_its_life_and_outlasts_an_outage() {
        let clock = Clock::starting_at(Timestamp::UNIX_EPOCH);
        let service = tower::service_fn(move |_: Request<Body>| async move {
            let now = clock.now();
            let code = if (1_500..1_700).contains(&now.as_second()) { 500 } else { 201 };
            let status = json!({ "token": now.as_second().to_string(), "expirationTimestamp": now + Duration::from_secs(1_000) });
            let body = Body::from(json!({ "status": status }).to_string().into_bytes());
            Ok::<_, Infallible>(Response::builder().status(code).body(body).unwrap())
        });
        let tokens = Tokens::new(Client::new(service, "default"), clock, 1);
        let pod = serde_json::from_value(json!({ "metadata": { "name": "p", "namespace": "ns" } })).unwrap();
        let mut subscription = tokens.subscribe(&pod, &TokenKey { audience: None, seconds: None }, true);
        for expected in [0..1, 800..801, 1_700..1_710] {
            subscription.changed().await;
            let FetchState::Ready(token) = subscription.read() else { panic!("the token was lost") };
            assert!(expected.contains(&str::from_utf8(&token).unwrap().parse().unwrap()), "{token:?}");
        }
    }
}
