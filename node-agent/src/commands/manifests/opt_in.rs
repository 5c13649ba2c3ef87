//! What lets a pod come to virtual nodes by its runtime class, or by its namespace's label.

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::settings::Settings;

pub fn objects(settings: &Settings) -> Result<Vec<Value>> {
    if settings.nodes.is_empty() {
        return Ok(Vec::new());
    }
    let Settings { namespace: home, release, .. } = settings;
    let (name, quoted_home) = (json!(format!("{home}-{release}-namespaces")).to_string(), json!(home).to_string());
    let read = |text: &str| serde_saphyr::from_str::<Value>(&text.replace("NAME", &name).replace("HOME", &quoted_home));
    let mut objects = vec![
        read(include_str!("../../../chart/opt-in/runtime-class.yaml"))?,
        read(include_str!("../../../chart/opt-in/policy.yaml"))?,
        read(include_str!("../../../chart/opt-in/binding.yaml"))?,
    ];
    if let Some(server) = &settings.namespace_webhook {
        let service = || json!({"service": {"namespace": home, "name": format!("{release}-webhooks"), "port": 444}});
        let mut client = server.url.as_ref().map_or_else(service, |url| json!({"url": url}));
        if let Some(file) = &server.ca_file {
            client["caBundle"] = json!(ByteString(std::fs::read(file).context("namespaceWebhook.caFile")?));
        }
        let mut webhook = read(include_str!("../../../chart/opt-in/webhook.yaml"))?;
        webhook["webhooks"][0]["clientConfig"] = client;
        objects.push(webhook);
    }
    Ok(objects)
}
