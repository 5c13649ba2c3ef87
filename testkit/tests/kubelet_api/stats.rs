//! `/stats/summary`, `/metrics/resource` and `/pods`.

use std::process::Stdio;

use k8s_openapi::List;
use k8s_openapi::api::core::v1::Pod;
use provider_core::stats::Summary;
use tokio::io::AsyncWriteExt;

use crate::node::TestNode;

#[tokio::test]
async fn metrics_have_the_form_that_metrics_server_reads() {
    let node = TestNode::start().await;
    let (_, metrics) = node.get("/metrics/resource").await;
    let labels = format!(r#"{{container="main",namespace="{}",pod="p"}}"#, node.name);
    for sample in [
        format!("\ncontainer_cpu_usage_seconds_total{labels} 2.5 1010000\n"),
        format!("\ncontainer_memory_working_set_bytes{labels} 4096 1010000\n"),
        format!("\ncontainer_start_time_seconds{labels} 1000\n"),
        "\nnode_cpu_usage_seconds_total 2.5 ".to_owned(),
        "\nnode_memory_working_set_bytes 4096 ".to_owned(),
        "\nresource_scrape_error 0\n".to_owned(),
    ] {
        assert!(metrics.contains(&sample), "no {sample} in {metrics}");
    }
    let mut promtool = tokio::process::Command::new(testkit::tools::find("promtool").unwrap());
    let mut promtool = promtool.args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
    promtool.stdin.take().unwrap().write_all(metrics.as_bytes()).await.unwrap();
    assert!(promtool.wait().await.unwrap().success());
}

#[tokio::test]
async fn silent_pods_cost_thousands_of_others_nothing() {
    let node = TestNode::start().await;
    for number in 0..2000 {
        let name = format!("{}-{number}", if number < 50 { "silent" } else { "pod" });
        node.add_pod(&name, |pod| pod.metadata.name = Some(name.clone()));
    }
    let summary: Summary = serde_json::from_str(&node.get("/stats/summary").await.1).unwrap();
    assert_eq!((summary.node.node_name.as_str(), summary.pods.len()), (node.name.as_str(), 1951));
    assert_eq!(summary.pods[0].containers[0].cpu.as_ref().unwrap().usage_nano_cores, Some(250_000_000));
    let pods: List<Pod> = serde_json::from_str(&node.get("/pods").await.1).unwrap();
    assert_eq!(pods.items.len(), 2001);
}
