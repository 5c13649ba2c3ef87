//! Holds the chart to what `node-agent` prints: its schema, and the manifests that the sandbox applies too.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value, json};
use testkit::tools;

use crate::helm::{CHART, NAME, Objects, Release, output, text, values};

const REWRITE: &str = "SOLOPOD_REWRITE_DOCS";

/// Holds a generated file to `expected`, of which `text` is the written form.
fn keep_current(path: &str, expected: &Value, text: String) {
    if std::env::var_os(REWRITE).is_some() {
        std::fs::write(path, text).unwrap();
    }
    let stored: Value = serde_saphyr::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
    assert!(stored == *expected, "{path} is out of date; set {REWRITE}=1 to rewrite it");
}

async fn from_node_agent(release: &Release, rendered: &Objects) -> Objects {
    let mut command = Command::new(tools::find_own("node-agent").unwrap());
    let settings = release.write("config.yaml", rendered.settings_text());
    command.args(["manifests", "--shared-crds", "--service-account", NAME, "--config", &settings]);
    Objects::parse(&output(command).await.unwrap())
}

/// Accounts, RBAC and admission rules, less what may differ: labels, the order of rules and the authority.
fn rights_and_hooks(objects: &Objects) -> BTreeMap<String, Value> {
    let is_compared =
        |kind: &str| ["ServiceAccount", "Role", "Webhook", "Admission"].iter().any(|part| kind.contains(part));
    let mut found = BTreeMap::new();
    for mut object in objects.0.iter().filter(|object| is_compared(text(&object["kind"]))).cloned() {
        json_patch::merge(&mut object, &json!({"metadata": {"labels": null}}));
        if let Some(Value::Array(rules)) = object.get_mut("rules") {
            rules.iter_mut().for_each(Value::sort_all_objects);
            rules.sort_by_key(Value::to_string);
        }
        for webhook in object.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten() {
            json_patch::merge(webhook, &json!({"clientConfig": {"caBundle": null}}));
        }
        found.insert(
            format!("{} {} {}", object["kind"], object["metadata"]["namespace"], object["metadata"]["name"]),
            object,
        );
    }
    found
}

#[tokio::test]
async fn rights_and_webhooks_are_those_that_node_agent_asks_for() {
    let release = Release::offline();
    let request = |certificate: Value| json!({"kubeletApi": {"certificate": certificate}});
    for config in [
        json!({}),
        json!({"securityGroups": {"policies": {"enabled": false}}}),
        request(json!({"source": "request"})),
        request(json!({"source": "request", "approve": true})),
        request(json!({"source": "request", "approve": true, "signerName": "example.test/serving"})),
        request(json!({"source": "secret", "namespace": "certificates", "name": "kubelet"})),
        json!({"nodes": [], "kubeletApi": {"certificate": {"source": "request", "approve": true}}}),
        json!({"nodes": [], "securityGroups": {"branches": {"enabled": true}}}),
        json!({"nodes": [{"name": "mac", "subnets": ["subnet-1"], "os": "darwin"}]}),
        json!({"namespaceWebhook": {"url": "https://hooks.test:8444"}}),
        json!({"securityGroups": {"webhooks": {}}}),
        json!({"securityGroups": {"webhooks": {"url": "https://hooks.test:8443/", "annotationWriters": ["a<\"b"]}}}),
    ] {
        let rendered = release.render(&values(json!({"config": config})), &[]).await;
        let (ours, theirs) =
            (rights_and_hooks(&rendered), rights_and_hooks(&from_node_agent(&release, &rendered).await));
        assert!(theirs.len() >= 5, "{theirs:#?}");
        assert_eq!(ours, theirs, "{config}");
    }
}

#[tokio::test]
async fn the_definitions_are_current() {
    let release = Release::offline();
    let everything = values(json!({"config": {"securityGroups": {"branches": {"enabled": true}}}}));
    let printed = from_node_agent(&release, &release.render(&everything, &[]).await).await;
    let definitions: Vec<_> = printed.0.iter().filter(|object| object["kind"] == "CustomResourceDefinition").collect();
    for definition in &definitions {
        let dir = if definition["spec"]["group"] == "solopod.io" { "crds" } else { "shared-crds" };
        let path = format!("{CHART}/{dir}/{}.yaml", text(&definition["metadata"]["name"]));
        keep_current(&path, definition, serde_saphyr::to_string(definition).unwrap());
    }
    let count = |dir| std::fs::read_dir(format!("{CHART}/{dir}")).unwrap().count();
    assert_eq!(count("crds") + count("shared-crds"), definitions.len());
}

/// With it, Helm refuses a misspelt setting before any pod is replaced.
#[tokio::test]
async fn the_values_schema_holds_that_of_the_settings() {
    let mut command = Command::new(tools::find_own("node-agent").unwrap());
    command.arg("schema");
    let mut settings: Value = serde_json::from_str(&output(command).await.unwrap()).unwrap();
    let mut definitions = settings["$defs"].take();
    // The chart supplies the webhooks' files.
    json_patch::merge(
        &mut definitions,
        &json!({"WebhookSettings": {"required": null}, "NamespaceWebhookSettings": {"required": null}}),
    );
    let cluster = json!({"cluster": {"minLength": 1}});
    let changes = json!({"$schema": null, "$defs": null, "required": ["cluster"], "properties": cluster});
    json_patch::merge(&mut settings, &changes);

    let path = format!("{CHART}/values.schema.json");
    let mut schema: Value = serde_json::from_str(&std::fs::read_to_string(&path).unwrap()).unwrap();
    (schema["properties"]["config"], schema["$defs"]) = (settings, definitions);
    keep_current(&path, &schema, format!("{schema:#}\n"));
}

#[test]
fn the_chart_has_the_programs_version() {
    let chart: Value = serde_saphyr::from_str(include_str!("../../../node-agent/chart/Chart.yaml")).unwrap();
    assert_eq!([&chart["version"], &chart["appVersion"]], [env!("CARGO_PKG_VERSION"); 2]);
}
