//! Authentication and authorization of requests.

mod cache;
mod client_ca;

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::request::Parts;
use http::{HeaderMap, Method, StatusCode, header};
use k8s_openapi::api::authentication::v1::{TokenReview, UserInfo};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::Semaphore;

use self::cache::TtlCache;
use self::client_ca::ClientCa;
use super::error::HttpError;
use crate::tls::PeerCertificates;
use crate::{BoxError, error_chain};

const AUTHENTICATED_TTL: Duration = Duration::from_secs(120);
const ALLOWED_TTL: Duration = Duration::from_secs(300);
const DENIED_TTL: Duration = Duration::from_secs(30);
const REVIEW_LIMIT: Duration = Duration::from_secs(30);
/// Anyone can send a token, so their reviews must not swamp the API server.
const MAX_TOKEN_REVIEWS: usize = 16;
const MAX_TOKEN: usize = 32 * 1024;

pub(super) struct Authenticator {
    client: Client,
    node: String,
    client_ca: ClientCa,
    token_reviews: Semaphore,
    tokens: TtlCache<Option<UserInfo>>,
    permissions: TtlCache<bool>,
}

/// Middleware for every route, the fallback included.
pub(super) async fn guard(State(authenticator): State<Arc<Authenticator>>, request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    let Some(user) = authenticator.authenticate(&head).await else {
        return (StatusCode::UNAUTHORIZED, [(header::CONNECTION, "close")], "Unauthorized").into_response();
    };
    match authenticator.authorize(user, &head).await {
        Ok(()) => next.run(Request::from_parts(head, body)).await,
        Err(error) => error.into_response(),
    }
}

impl Authenticator {
    pub fn new(client: Client, node: String) -> Self {
        Self {
            client,
            node,
            client_ca: ClientCa::default(),
            token_reviews: Semaphore::new(MAX_TOKEN_REVIEWS),
            tokens: TtlCache::new(),
            permissions: TtlCache::new(),
        }
    }

    pub async fn follow_client_ca(&self, file: Option<&Path>) -> Infallible {
        match file {
            Some(file) => self.client_ca.follow_file(file).await,
            None => self.client_ca.follow_cluster(self.client.clone()).await,
        }
    }

    async fn authenticate(&self, head: &Parts) -> Option<UserInfo> {
        let PeerCertificates(chain) = head.extensions.get().cloned().unwrap_or_default();
        if let Some(user) = self.client_ca.identify(&chain).await {
            return Some(user);
        }
        let review = tokio::time::timeout(REVIEW_LIMIT, self.review_token(bearer_token(&head.headers)?)).await;
        review.unwrap_or_else(|elapsed| Err(elapsed.into())).unwrap_or_else(|error| {
            tracing::warn!(error = error_chain(&*error), "could not review a token");
            None
        })
    }

    async fn review_token(&self, token: &str) -> Result<Option<UserInfo>, BoxError> {
        if let Some(user) = self.tokens.get(token) {
            return Ok(user);
        }
        let _permit = self.token_reviews.acquire().await?;
        let mut review = TokenReview::default();
        #[allow(clippy::useless_conversion, reason = "the fields are optional in some versions of Kubernetes")]
        let token_field = token.to_owned().into();
        review.spec.token = token_field;
        let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await?;
        let status = review.status.unwrap_or_default();
        let user = status.user.filter(|_| status.authenticated == Some(true));
        self.tokens.insert(token, user.clone(), if user.is_some() { AUTHENTICATED_TTL } else { DENIED_TTL });
        Ok(user)
    }

    async fn authorize(&self, user: UserInfo, head: &Parts) -> Result<(), HttpError> {
        let (verb, subresources) = (verb(&head.method), subresources(head.uri.path()));
        let name = user.username.as_deref().unwrap_or_default();
        let subject =
            format!("(user={name}, verb={verb}, resource=nodes, subresource(s)=[{}])", subresources.join(" "));
        for subresource in subresources {
            match self.is_allowed(user.clone(), verb, subresource).await {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) => {
                    tracing::warn!(error = error_chain(&*error), "could not review access {subject}");
                    return Err(HttpError::new(
                        StatusCode::INTERNAL_SERVER_ERROR,
                        format!("Authorization error {subject}"),
                    ));
                }
            }
        }
        Err(HttpError::new(StatusCode::FORBIDDEN, format!("Forbidden {subject}")))
    }

    async fn is_allowed(&self, user: UserInfo, verb: &str, subresource: &str) -> Result<bool, BoxError> {
        let attributes = ResourceAttributes {
            verb: Some(verb.to_owned()),
            version: Some("v1".to_owned()),
            resource: Some("nodes".to_owned()),
            subresource: Some(subresource.to_owned()),
            name: Some(self.node.clone()),
            ..Default::default()
        };
        let UserInfo { username, uid, groups, extra } = user;
        let resource_attributes = Some(attributes);
        let spec =
            SubjectAccessReviewSpec { user: username, uid, groups, extra, resource_attributes, ..Default::default() };
        let cache_key = serde_json::to_string(&spec)?;
        if let Some(allowed) = self.permissions.get(&cache_key) {
            return Ok(allowed);
        }
        let (api, review) = (Api::all(self.client.clone()), SubjectAccessReview { spec, ..Default::default() });
        let review = tokio::time::timeout(REVIEW_LIMIT, api.create(&PostParams::default(), &review)).await??;
        let allowed = review.status.is_some_and(|status| status.allowed);
        self.permissions.insert(&cache_key, allowed, if allowed { ALLOWED_TTL } else { DENIED_TTL });
        Ok(allowed)
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.trim().split_once(' ')?;
    (scheme.eq_ignore_ascii_case("bearer") && token.len() <= MAX_TOKEN).then_some(token)
}

fn verb(method: &Method) -> &'static str {
    match *method {
        Method::GET => "get",
        Method::POST => "create",
        Method::PUT => "update",
        Method::PATCH => "patch",
        Method::DELETE => "delete",
        _ => "",
    }
}

/// A right to any one of these subresources of the Node admits a request for `path`.
fn subresources(path: &str) -> &'static [&'static str] {
    match path.split('/').nth(1).unwrap_or_default() {
        "stats" => &["stats"],
        "metrics" => &["metrics"],
        "logs" => &["log"],
        "pods" | "runningpods" => &["pods", "proxy"],
        "healthz" => &["healthz", "proxy"],
        "configz" => &["configz", "proxy"],
        _ => &["proxy"],
    }
}
