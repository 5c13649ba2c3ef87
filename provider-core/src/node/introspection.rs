//! What the providers know, as JSON and over HTTP.

use std::io;

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use http::StatusCode;
use serde_json::{Map, Value, json};
use tokio::net::TcpListener;

use super::entry::InitialisedNode;
use super::handle::NodeManagerHandle;
use super::provider::Detail;

impl NodeManagerHandle {
    /// Every initialised node, by resource and then by name.
    pub fn resources(&self, detail: Detail) -> Value {
        let nodes: Vec<_> = self.0.entries.lock().values().filter_map(|entry| entry.initialised()).collect();
        let resources = self.0.providers.lock().resources();
        let mut all: Map<_, _> = resources.into_iter().map(|name| (name.to_owned(), json!({}))).collect();
        for initialised in nodes {
            for (resource, entry) in by_resource(&initialised, detail) {
                all.entry(resource).or_insert(Value::Null)[&initialised.node.name] = entry;
            }
        }
        all.into()
    }

    /// One initialised node: its instance, subnet and groups, and each resource.
    pub fn node(&self, name: &str) -> Option<Value> {
        let initialised = self.0.entry(name)?.initialised()?;
        Some(json!({ "node": initialised.node, "resources": by_resource(&initialised, Detail::Full) }))
    }

    /// Serves `/resources/all`, `/resources/summary` and `/node/<name>` until dropped. It asks for no credentials.
    ///
    /// # Errors
    ///
    /// If the HTTP server stops.
    pub async fn serve_introspection(&self, listener: TcpListener) -> io::Result<()> {
        let resources = |detail| get(move |State(handle): State<Self>| async move { Json(handle.resources(detail)) });
        let node = |State(handle): State<Self>, Path(name): Path<String>| async move {
            handle.node(&name).map(Json).ok_or((StatusCode::NOT_FOUND, "no initialised node has this name\n"))
        };
        let router = Router::new()
            .route("/resources/all", resources(Detail::Full))
            .route("/resources/summary", resources(Detail::Summary))
            .route("/node/{name}", get(node));
        axum::serve(listener, router.with_state(self.clone())).await
    }
}

fn by_resource(InitialisedNode { node, providers, .. }: &InitialisedNode, detail: Detail) -> Map<String, Value> {
    let entries = providers.list.iter().map(|provider| {
        let entry = json!({ "capacity": provider.capacity(node), "state": provider.introspect(node, detail) });
        (provider.resource().to_owned(), entry)
    });
    entries.collect()
}
