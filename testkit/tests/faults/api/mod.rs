//! A model of the Kubernetes API server, behind a real `kube::Client`.

mod reading;
mod store;
mod writing;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use http::{Method, Request, Response};
use k8s_openapi::apimachinery::pkg::version::Info;
use serde_json::{Value, json};

pub use self::store::{ApiServer, Key, Object};
pub use self::writing::{create, delete, edit};
use crate::wire::{Traffic, Wire};
use crate::world::World;

/// An HTTP status, and why.
#[derive(Debug)]
pub struct Refusal(u16, String);

impl Refusal {
    fn status(&self) -> Value {
        let reason = match self.0 {
            404 => "NotFound",
            409 => "Conflict",
            410 => "Expired",
            422 => "Invalid",
            _ => "InternalError",
        };
        json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": self.0, "reason": reason, "message": self.1})
    }
}

struct Call {
    method: Method,
    /// The name is empty for a collection, and the namespace for all of them.
    key: Key,
    subresource: String,
    query: BTreeMap<String, String>,
    body: Value,
}

impl Call {
    fn parse(head: &http::request::Parts, body: &Bytes) -> Self {
        let path: Vec<_> = head.uri.path().split('/').filter(|part| !part.is_empty()).collect();
        let (namespace, rest) = match path.get(if path[0] == "api" { 2 } else { 3 }..).unwrap_or(&path) {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            rest => ("", rest),
        };
        let part = |index: usize| rest.get(index).copied().unwrap_or_default();
        Self {
            method: head.method.clone(),
            key: Key::new(part(0), namespace, part(1)),
            subresource: part(2).to_owned(),
            query: form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect(),
            body: serde_json::from_slice(body).unwrap_or_default(),
        }
    }

    fn answer(&self, world: &Arc<World>) -> Result<Body, Refusal> {
        let object = match (self.method.as_str(), self.key.resource.as_str()) {
            ("GET", "version") => Arc::new(json!(Info { git_version: "v1.34.3".into(), ..Info::default() })),
            ("GET", _) if self.query.contains_key("watch") => return Ok(reading::watch(world, self)),
            ("GET", _) if self.key.name.is_empty() => return reading::list(world, self),
            ("GET", _) => world.api.get(&self.key)?,
            // Nothing reads these, so they are not kept.
            (_, "csinodes" | "events" | "leases") => Arc::new(self.body.clone()),
            ("POST", _) => create(world, &self.key.resource, &self.key.namespace, self.body.clone())?,
            ("PATCH", _) => writing::patch(world, self)?,
            ("DELETE", resource) => {
                let deleted = delete(world, &self.key, &self.body)?;
                if resource == "nodes" {
                    crate::judge::node_deleted(world, &self.key.name);
                }
                deleted
            }
            (method, resource) => panic!("the model of the API server lacks {method} on {resource}"),
        };
        Ok(serde_json::to_vec(&object).unwrap().into())
    }
}

pub fn client(wire: &Arc<Wire>) -> kube::Client {
    let wire = wire.clone();
    let service = tower::service_fn(move |request: Request<kube::client::Body>| {
        let wire = wire.clone();
        async move {
            let (head, body) = request.into_parts();
            let call = Call::parse(&head, &body.collect_bytes().await.unwrap());
            let traffic = match call.key.resource.as_str() {
                "pods" | "nodes" => Traffic::Telling,
                _ => Traffic::Routine,
            };
            let caller = wire.clone();
            wire.call(traffic, async move { serve(&caller, &call) }).await
        }
    });
    kube::Client::new(service, "default")
}

fn serve(wire: &Wire, call: &Call) -> io::Result<Response<Body>> {
    let (world, weather) = (&wire.world, wire.world.weather());
    if weather.api_outage > 0 {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    let Key { resource, name, .. } = &call.key;
    let answer = call.answer(world);
    let is_lost = weather.api_loses_replies > 0 && world.dice.chance(0.3);
    if resource == "pods" {
        let verb = if call.query.contains_key("watch") { "WATCH" } else { call.method.as_str() };
        let outcome = answer.as_ref().map_or_else(|refusal| refusal.1.as_str(), |_| "ok");
        wire.note(format_args!("{verb} pods/{name} -> {outcome}{}", if is_lost { ", reply lost" } else { "" }));
    }
    let (code, body) = match answer {
        _ if is_lost => return Err(io::ErrorKind::ConnectionReset.into()),
        Ok(body) => (200, body),
        Err(refusal) => (refusal.0, refusal.status().to_string().into()),
    };
    Ok(Response::builder().status(code).body(body).unwrap())
}
