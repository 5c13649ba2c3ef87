//! The reading half of the distribution protocol.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query, RawQuery, State};
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use axum::{Json, Router};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures::StreamExt;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::ECR_PASSWORD;
use super::{Auth, Fault, HOST, Link, PASSWORD, Registry, Repository, USERNAME};

const DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");
/// The query of a signed URL. It has escapes, which a client must pass on as they are.
pub(super) const SIGNATURE: &str = "credential=key%2Fregion&signature=a%2Bb~%3D";

pub(super) async fn serve(registry: Registry, listener: TcpListener) -> io::Result<()> {
    let mut connections = JoinSet::new();
    loop {
        let (stream, _) = listener.accept().await?;
        // A client that has already gone is no reason to stop.
        stream.set_nodelay(true).ok();
        connections.spawn(serve_connection(registry.clone(), stream));
        while connections.try_join_next().is_some() {}
    }
}

pub(crate) async fn serve_connection(registry: Registry, stream: impl AsyncRead + AsyncWrite + Unpin) {
    let router = Router::new()
        .route("/token", get(token))
        .route("/v2/", get(Json(json!({}))))
        .route("/v2/{*path}", get(content))
        .route("/storage/{*path}", get(stored))
        .with_state(registry);
    let service = TowerToHyperService::new(router);
    hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service).await.ok();
}

fn text(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn is_login(authorization: &str) -> bool {
    let basic = |(user, password)| format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")));
    [(USERNAME, PASSWORD), ("AWS", ECR_PASSWORD)].into_iter().any(|login| basic(login) == authorization)
}

fn token_for(scope: &str) -> String {
    hex::encode(format!("{PASSWORD} {scope}"))
}

fn refusal(status: StatusCode, code: &str, message: &str) -> Response {
    (status, Json(json!({"errors": [{"code": code, "message": message}]}))).into_response()
}

/// Like public registries, gives a stranger a token that opens nothing.
async fn token(Query(query): Query<BTreeMap<String, String>>, headers: HeaderMap) -> Response {
    let token = match (text(&headers, header::AUTHORIZATION), query.get("scope")) {
        (given, Some(scope)) if is_login(given) => token_for(scope),
        ("", _) => "anonymous".to_owned(),
        _ => return refusal(StatusCode::UNAUTHORIZED, "UNAUTHORIZED", "incorrect username or password"),
    };
    Json(json!({"token": token})).into_response()
}

/// The answer to a request that may not read the repository.
fn challenge(auth: Auth, repository: &str, headers: &HeaderMap) -> Option<Response> {
    let scope = format!("repository:{repository}:pull");
    let given = text(headers, header::AUTHORIZATION);
    let (admitted, challenge) = match auth {
        Auth::Basic => (is_login(given), format!(r#"Basic realm="{HOST}""#)),
        Auth::Bearer => (
            given == format!("Bearer {}", token_for(&scope)),
            format!(r#"Bearer realm="http://{}/token",service="{HOST}",scope="{scope}""#, text(headers, header::HOST)),
        ),
    };
    (repository.starts_with("private/") && !admitted).then(|| {
        let body = refusal(StatusCode::UNAUTHORIZED, "UNAUTHORIZED", "authentication required");
        ([(header::WWW_AUTHENTICATE, challenge)], body).into_response()
    })
}

async fn content(
    State(registry): State<Registry>,
    Path(path): Path<String>,
    method: Method,
    headers: HeaderMap,
) -> Response {
    let mut parts = path.rsplitn(3, '/');
    let (Some(reference), Some(kind @ ("manifests" | "blobs")), Some(name)) =
        (parts.next(), parts.next(), parts.next())
    else {
        return refusal(StatusCode::NOT_FOUND, "UNSUPPORTED", "the operation is unsupported");
    };
    let state = &mut *registry.state.lock();
    if let Some(response) = challenge(state.auth, name, &headers) {
        return response;
    }
    let Some(repository) = state.repositories.get_mut(name) else {
        return refusal(StatusCode::NOT_FOUND, "NAME_UNKNOWN", "repository name not known to registry");
    };
    if kind == "manifests" {
        repository.pulls += u64::from(!reference.contains(':'));
        repository.manifest_downloads += u64::from(method == Method::GET);
        return manifest(repository, reference);
    }
    repository.downloads += 1;
    if let Some(storage) = state.storage {
        return Redirect::temporary(&Registry::signed_url(storage, name, reference)).into_response();
    }
    match repository.blobs.get(reference) {
        Some(bytes) => blob(bytes.clone(), state.faults.remove(reference), state.link, &headers),
        None => refusal(StatusCode::NOT_FOUND, "BLOB_UNKNOWN", "blob unknown to registry"),
    }
}

async fn stored(
    State(registry): State<Registry>,
    Path(path): Path<String>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
) -> Response {
    if headers.contains_key(header::AUTHORIZATION) {
        return StatusCode::BAD_REQUEST.into_response();
    }
    if query.as_deref() != Some(SIGNATURE) {
        return StatusCode::FORBIDDEN.into_response();
    }
    let (name, digest) = path.rsplit_once('/').unwrap_or_default();
    let state = &mut *registry.state.lock();
    match state.repositories.get(name).and_then(|repository| repository.blobs.get(digest)) {
        Some(bytes) => blob(bytes.clone(), state.faults.remove(digest), state.link, &headers),
        None => StatusCode::NOT_FOUND.into_response(),
    }
}

fn manifest(repository: &Repository, reference: &str) -> Response {
    match repository.manifests.get(reference) {
        Some(found) => {
            ([(header::CONTENT_TYPE, found.media_type), (DIGEST, &found.digest)], found.bytes.clone()).into_response()
        }
        None => refusal(StatusCode::NOT_FOUND, "MANIFEST_UNKNOWN", "manifest unknown"),
    }
}

fn blob(bytes: Bytes, fault: Option<Fault>, link: Link, headers: &HeaderMap) -> Response {
    let length = bytes.len();
    let range = text(headers, header::RANGE).strip_prefix("bytes=").and_then(|range| range.split_once('-'));
    let range = range.filter(|_| !link.ignores_ranges).and_then(|(first, last)| {
        Some(first.parse().ok()?..last.parse().map_or(length, |last: usize| last.saturating_add(1).min(length)))
    });
    match (fault, range.filter(|range| !range.is_empty())) {
        (None, None) => paced(bytes, link),
        (None, Some(range)) => {
            let header = [(header::CONTENT_RANGE, format!("bytes {}-{}/{length}", range.start, range.end - 1))];
            (StatusCode::PARTIAL_CONTENT, header, paced(bytes.slice(range), link)).into_response()
        }
        (Some(Fault::Unavailable), _) => refusal(StatusCode::SERVICE_UNAVAILABLE, "UNAVAILABLE", "try again later"),
        (Some(Fault::Throttled), _) => {
            let body = refusal(StatusCode::TOO_MANY_REQUESTS, "TOOMANYREQUESTS", "too many requests");
            ([(header::RETRY_AFTER, "1")], body).into_response()
        }
        (Some(Fault::Cut), _) => {
            let half = futures::stream::iter([io::Result::Ok(bytes.slice(..length / 2))]);
            // Yielding lets the first half out before the error closes the connection.
            let cut = futures::stream::once(async {
                tokio::task::yield_now().await;
                Err(io::ErrorKind::ConnectionReset.into())
            });
            Body::from_stream(half.chain(cut)).into_response()
        }
        (Some(Fault::Corrupt), _) => {
            let mut bytes = bytes.to_vec();
            if let Some(byte) = bytes.get_mut(length / 2) {
                *byte ^= 1;
            }
            bytes.into_response()
        }
    }
}

fn paced(bytes: Bytes, link: Link) -> Response {
    const STEP: usize = 256 << 10;
    let Some(rate) = link.bytes_per_second else { return bytes.into_response() };
    let (began, length) = (tokio::time::Instant::now(), bytes.len());
    let steps = futures::stream::iter((0..length).step_by(STEP)).then(move |start| {
        let end = length.min(start + STEP);
        let (step, due) = (bytes.slice(start..end), began + Duration::from_secs_f64(end as f64 / rate.get() as f64));
        async move { io::Result::Ok((tokio::time::sleep_until(due).await, step).1) }
    });
    ([(header::CONTENT_LENGTH, length)], Body::from_stream(steps)).into_response()
}
