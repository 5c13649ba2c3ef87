//! The API's paths, and the handlers of those that describe the whole node.

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use http::{StatusCode, header};
use k8s_openapi::api::core::v1::Pod;
use serde::Serialize;

use super::context::ApiContext;
use super::error::HttpError;
use super::logs;
use super::stats::collector::Reading;
use super::stats::{cadvisor, exposition, kubelet_metrics};
use super::streaming::{forward, session};

pub(super) fn routes() -> Router<Arc<ApiContext>> {
    let exec = get(session::exec).post(session::exec);
    let attach = get(session::attach).post(session::attach);
    let port_forward = get(forward::port_forward).post(forward::port_forward);
    Router::new()
        .route("/healthz", get("ok"))
        .route("/pods", get(list_pods))
        .route("/pods/", get(list_pods))
        .route("/stats/summary", get(summary))
        .route("/metrics", get(|context| metrics(context, kubelet_metrics::render)))
        .route("/metrics/cadvisor", get(|context| metrics(context, cadvisor::render)))
        .route(
            "/metrics/resource",
            get(|context| metrics(context, |it| exposition::render(&it.summary, it.incomplete))),
        )
        .route("/containerLogs/{namespace}/{name}/{container}", get(logs::container_logs))
        .route("/exec/{namespace}/{name}/{container}", exec.clone())
        .route("/exec/{namespace}/{name}/{uid}/{container}", exec)
        .route("/attach/{namespace}/{name}/{container}", attach.clone())
        .route("/attach/{namespace}/{name}/{uid}/{container}", attach)
        .route("/portForward/{namespace}/{name}", port_forward.clone())
        .route("/portForward/{namespace}/{name}/{uid}", port_forward)
        .fallback((StatusCode::NOT_FOUND, "404 page not found"))
}

async fn list_pods(State(context): State<Arc<ApiContext>>) -> Result<Response, HttpError> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct PodList {
        kind: &'static str,
        api_version: &'static str,
        metadata: kube::api::ListMeta,
        items: Vec<Arc<Pod>>,
    }

    let items = context.pods.list().await?.into_iter().map(|known| known.pod).collect();
    Ok(Json(PodList { kind: "PodList", api_version: "v1", metadata: Default::default(), items }).into_response())
}

async fn summary(State(context): State<Arc<ApiContext>>) -> Result<Response, HttpError> {
    Ok(Json(&context.usage.read(&context.pods).await?.summary).into_response())
}

async fn metrics(
    State(context): State<Arc<ApiContext>>,
    render: fn(&Reading) -> String,
) -> Result<Response, HttpError> {
    let text = render(&*context.usage.read(&context.pods).await?);
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}
