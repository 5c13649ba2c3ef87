//! Metrics, traces, alert rules and the dashboard.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::process::Command;
use std::sync::Arc;

use axum::body::Bytes;
use parking_lot::Mutex;
use serde_json::{Value, json};
use testkit::sandbox::{Output, Sandbox};
use testkit::tools;

use crate::harness::{Cluster, TestNamespace, pods};
use crate::reference;

const ALERTS: &str = "node-agent/chart/files/alerts.yaml";
const DASHBOARD: &str = "node-agent/chart/files/dashboard.json";

#[track_caller]
fn promtool(arguments: &[&str], input: &str) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(input.as_bytes()).unwrap();
    let mut command = Command::new(tools::find("promtool").unwrap());
    let output = command.args(arguments).current_dir(reference::ROOT).stdin(file.reopen().unwrap()).output().unwrap();
    assert!(output.status.success(), "{:#?}", Output::from(output));
}

#[test]
fn the_alerts_fire_when_they_should() {
    promtool(&["check", "rules", ALERTS], "");
    let cases = "testkit/tests/e2e/fixtures/alert-cases.yaml";
    promtool(&["test", "rules", cases], "");
    for name in reference::read(ALERTS).lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(reference::read(cases).contains(&format!("\"{name}\"")), "{name} has no case");
    }
}

#[test]
fn the_dashboards_queries_parse() {
    let dashboard: Value = serde_json::from_str(&reference::read(DASHBOARD)).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = targets.map(|target| target["expr"].as_str().unwrap().replace("$__rate_interval", "1m"));
    let rules: Vec<_> =
        queries.enumerate().map(|(n, query)| json!({"record": format!("query{n}"), "expr": query})).collect();
    promtool(&["check", "rules", "/dev/stdin"], &json!({"groups": [{"name": "all", "rules": rules}]}).to_string());
}

#[tokio::test]
async fn a_pods_start_shows_in_metrics_and_traces() {
    let settings = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&settings, "otlpEndpoint: http://10.0.255.1:4317\nsummaryInterval: 1s").unwrap();
    let cluster =
        Cluster::start(&["--warm", "1", "--workers", "1", "--config", settings.path().to_str().unwrap()]).await;
    let traces = collect_traces(&cluster).await;
    let space = cluster.space().await;
    let pod = space.start("web", pods::spec(pods::IDLE)).await;
    let uid = pod["metadata"]["uid"].as_str().unwrap();
    let has_arrived = async || {
        let seen = String::from_utf8_lossy(&traces.lock()).into_owned();
        ["pod_start", "obtain_instance", "start_containers", uid].iter().all(|it| seen.contains(it)).then_some(())
    };
    space.eventually("the spans of the pod's start", has_arrived).await;

    let log = cluster.logs().join("node-agent-0.log");
    let is_logged = async || std::fs::read_to_string(&log).unwrap().contains("instances: 1 in use, ").then_some(());
    space.eventually("a summary in the log", is_logged).await;
    let probe = ["curl", "-fsS", "http://127.0.0.1:9090/healthz"];
    assert_eq!(cluster.exec("node-agent-0", &probe).await.unwrap().stdout, "ok");

    look_up_a_group(&space).await;
    let expected = [
        r#"solopod_instance_obtain_seconds_count{stage="total",source="running"} 1"#,
        "solopod_container_start_seconds_count 1",
        "solopod_pod_start_duration_seconds_count 1",
        r#"solopod_ec2_calls_total{action="RunInstances",result="ok"} 2"#,
        r#"solopod_instances{class="default",state="warm"} 1"#,
        r#"solopod_pool_target{class="default",state="warm"} 1"#,
        "solopod_agents_answering 1",
        r#"solopod_fleet_queue_depth{queue="pods"} 0"#,
        "solopod_swept_instances_total 0",
        "solopod_group_lookup_ec2_calls_total{",
        "solopod_admission_reviews_total{",
        "solopod_resource_operation_errors_total{",
    ];
    let is_complete =
        |text: &String| expected.iter().all(|it| text.contains(it)) && !text.contains("events_sent_total 0");
    let text =
        match testkit::poll(crate::harness::TIMEOUT, async || Some(scrape(&cluster).await).filter(is_complete)).await {
            Some(text) => text,
            None => panic!("one of {expected:#?} is missing from:\n{}", scrape(&cluster).await),
        };
    promtool(&["check", "metrics"], &text);

    let served: BTreeSet<_> = text.lines().filter_map(|line| line.split(['{', ' ']).next()).collect();
    let named = reference::read(ALERTS) + &reference::read(DASHBOARD);
    for name in named.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("solopod_")) {
        assert!(served.contains(name), "the alerts or the dashboard name {name}, which is not served");
    }
    reference::keep_current("metrics.md", &metrics_page(&text));
    cluster.finish().await;
}

/// An OTLP collector that keeps the bytes it gets. Protobuf leaves names as they are.
async fn collect_traces(sandbox: &Sandbox) -> Arc<Mutex<Vec<u8>>> {
    let traces = Arc::new(Mutex::new(Vec::new()));
    let kept = traces.clone();
    let export = async move |body: Bytes| {
        kept.lock().extend(body);
        ([("content-type", "application/grpc"), ("grpc-status", "0")], [0u8; 5])
    };
    let path = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
    let routes = axum::Router::new().route(path, axum::routing::post(export));
    tokio::spawn(axum::serve(sandbox.offer(4317).await.unwrap(), routes).into_future());
    traces
}

/// A metric with labels is served only once it has counted something.
async fn look_up_a_group(space: &TestNamespace) {
    let metadata = json!({"name": "web", "annotations": {"solopod.io/security-group-names": "web"}});
    let (version, spec) = ("vpcresources.k8s.aws/v1beta1", json!({"podSelector": {"matchLabels": {"app": "none"}}}));
    space
        .apply(json!({"apiVersion": version, "kind": "SecurityGroupPolicy", "metadata": metadata, "spec": spec}))
        .await;
    let metadata = json!({"name": "ordinary"});
    let spec = json!({"containers": [pods::container("main", pods::IDLE)]});
    space.apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})).await;
}

async fn scrape(sandbox: &Sandbox) -> String {
    let curl = ["curl", "-fsS", "http://127.0.0.1:9090/metrics"];
    sandbox.exec("node-agent-0", &curl).await.unwrap().stdout
}

fn metrics_page(exposition: &str) -> String {
    let mut rows = BTreeMap::<&str, (&str, &str, BTreeSet<&str>)>::new();
    let mut current = "";
    for line in exposition.lines() {
        if let Some((name, help)) = line.strip_prefix("# HELP ").and_then(|rest| rest.split_once(' ')) {
            current = name;
            assert!(rows.insert(name, (help, "", BTreeSet::new())).is_none(), "{name} is registered twice");
        } else if let Some((_, kind)) = line.strip_prefix("# TYPE ").and_then(|rest| rest.split_once(' ')) {
            rows.get_mut(current).unwrap().1 = kind;
        } else if let Some((_, labels)) = line.split_once('{') {
            let keys = labels.split("\",").filter_map(|pair| Some(pair.split_once('=')?.0));
            rows.get_mut(current).unwrap().2.extend(keys.filter(|key| *key != "le"));
        }
    }
    let mut page =
        "# Metrics\n\nEach replica serves `/metrics` at `metricsAddress`. Most metrics come from the leader alone, \
        and start again from zero\nwhen another replica takes over. A job that is off serves none, and a metric with \
        labels appears with its first value.\n\n| Name | Type | Labels | Meaning |\n|---|---|---|---|\n"
            .to_owned();
    for (name, (help, kind, labels)) in rows {
        page += &format!("| `{name}` | {kind} | {} | {help} |\n", Vec::from_iter(labels).join(", "));
    }
    page
}
