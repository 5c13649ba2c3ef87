//! The webhook that gives a pod what the runtime class `solopod` would. The API server asks it only in labelled namespaces.

use anyhow::{Context, Result};
use axum::extract::DefaultBodyLimit;
use axum::{Json, Router};
use k8s_openapi::ByteString;
use provider_core::tls::{self, ServingCertificate};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::settings::NamespaceWebhookSettings;

/// The API server takes objects of up to 3 MiB.
const MAX_BODY_BYTES: usize = 4 << 20;

/// Returns only with an error.
pub async fn serve(settings: &NamespaceWebhookSettings) -> Result<()> {
    let listener = TcpListener::bind(settings.address).await;
    let listener =
        listener.with_context(|| format!("cannot listen on namespaceWebhook.address {}", settings.address))?;
    let handler = async |Json(review): Json<Value>| Json(answer(&review["request"]));
    let router = Router::new().fallback(axum::routing::post(handler)).layer(DefaultBodyLimit::max(MAX_BODY_BYTES));
    let certificate = ServingCertificate::default();
    tokio::select! {
        biased;
        never = certificate.follow_files(&settings.certificate_file, &settings.key_file) => match never {},
        never = tls::serve(listener, certificate.clone(), router) => match never {},
    }
}

fn answer(request: &Value) -> Value {
    let patch = ByteString(json!(patch(&request["object"]["spec"])).to_string().into_bytes());
    let response = json!({"uid": request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}

/// A pod that selects another `type` keeps it, and the admission policy then refuses it.
fn patch(spec: &Value) -> Vec<Value> {
    let add = |path: &str, value: Value| json!({"op": "add", "path": path, "value": value});
    let selector = match &spec["nodeSelector"] {
        Value::Object(labels) if labels.contains_key("type") => None,
        Value::Object(_) => Some(add("/spec/nodeSelector/type", json!("virtual-kubelet"))),
        _ => Some(add("/spec/nodeSelector", json!({"type": "virtual-kubelet"}))),
    };
    let wanted = json!({"key": "virtual-kubelet.io/provider", "operator": "Exists", "effect": "NoSchedule"});
    let toleration = match &spec["tolerations"] {
        Value::Array(all) if all.contains(&wanted) => None,
        Value::Array(_) => Some(add("/spec/tolerations/-", wanted)),
        _ => Some(add("/spec/tolerations", json!([wanted]))),
    };
    selector.into_iter().chain(toleration).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_pod_has_stays_and_nothing_is_added_twice() {
        let paths = |spec| Vec::from_iter(patch(&spec).iter().map(|step| step["path"].clone()));
        assert_eq!(paths(json!({})), ["/spec/nodeSelector", "/spec/tolerations"]);
        assert_eq!(
            paths(json!({"nodeSelector": {}, "tolerations": []})),
            ["/spec/nodeSelector/type", "/spec/tolerations/-"]
        );
        let tolerations = patch(&Value::Null)[1]["value"].clone();
        assert!(paths(json!({"nodeSelector": {"type": "gpu"}, "tolerations": tolerations})).is_empty());
    }
}
