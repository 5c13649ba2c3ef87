//! Node timings, against the EC2 simulator.

use std::sync::Arc;
use std::time::Duration;

use compute::ec2::SdkEc2;
use compute::timings::{Report, TimingError, measure, measure_available, publish};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};
use testkit::ec2::{InstanceSeed, Simulator};
use tokio_util::task::AbortOnDropHandle;

use crate::support::{TestNamespace, object, outcome};

const AMAZON: &str = "Amazon Linux 2023.6.20241010";

/// A node on a new instance, with times in seconds after its launch.
fn node(ec2: &Simulator, image: &str, registered: i64, ready: i64) -> Value {
    let instance = ec2.add_instance(InstanceSeed::new("m5.large")).unwrap();
    let after = |seconds| Timestamp::from_second(instance.launch_time.as_second() + seconds).unwrap();
    let mut system = serde_json::to_value(k8s_openapi::api::core::v1::NodeSystemInfo::default()).unwrap();
    json_patch::merge(&mut system, &json!({"osImage": image, "operatingSystem": "linux", "architecture": "amd64"}));
    let conditions = json!([{"type": "Ready", "status": "True", "lastTransitionTime": after(ready)}]);
    json!({
        "metadata": {"creationTimestamp": after(registered)},
        "spec": {"providerID": format!("aws:///us-east-1a/{}", instance.id)},
        "status": {"nodeInfo": system, "conditions": conditions},
    })
}

async fn report(ec2: &Simulator, nodes: Vec<Value>) -> Report {
    let (nodes, mut report) = (nodes.into_iter().map(object).collect::<Vec<Node>>(), Report::default());
    publish(&measure(&nodes, Arc::new(SdkEc2::new(&ec2.client()))).await.unwrap(), &mut report);
    report
}

#[tokio::test]
async fn times_are_summed_up_by_the_full_and_the_reduced_set() {
    let ec2 = Simulator::default();
    let nodes = [(AMAZON, 20, 35), (AMAZON, 25, 31), ("Amazon Linux 2023.7.20250331", 90, 99), ("Plan 9", 7, 8)];
    let report =
        report(&ec2, nodes.map(|(image, registered, ready)| node(&ec2, image, registered, ready)).into()).await;
    let expected = "\
DISTRIBUTION       TYPE      ARCH   OS     OS IMAGE                      LAUNCH TO     NODES  MIN  MEDIAN  MAX
-                  m5.large  amd64  linux  Plan 9                        registration  1      7s   7s      7s
-                  m5.large  amd64  linux  Plan 9                        ready         1      8s   8s      8s
Amazon Linux 2023  m5.large  amd64  *      *                             registration  3      20s  25s     90s
Amazon Linux 2023  m5.large  amd64  *      *                             ready         3      31s  35s     99s
Amazon Linux 2023  m5.large  amd64  linux  Amazon Linux 2023.6.20241010  registration  2      20s  22.5s   25s
Amazon Linux 2023  m5.large  amd64  linux  Amazon Linux 2023.6.20241010  ready         2      31s  33s     35s
Amazon Linux 2023  m5.large  amd64  linux  Amazon Linux 2023.7.20250331  registration  1      90s  90s     90s
Amazon Linux 2023  m5.large  amd64  linux  Amazon Linux 2023.7.20250331  ready         1      99s  99s     99s
";
    assert_eq!(report.table(), expected);
}

#[tokio::test]
async fn instances_are_described_in_batches() {
    let ec2 = Simulator::default();
    let report = report(&ec2, (0..201).map(|_| node(&ec2, AMAZON, 1, 2)).collect()).await;
    assert_eq!((&json!(report)[0]["nodes"], ec2.call_count("DescribeInstances")), (&json!(201), 2));
}

#[tokio::test]
async fn a_time_that_cannot_be_known_is_left_out() {
    let ec2 = Simulator::default();
    let [restarted, mut unready, mut unknown] = [-500, 5, 5].map(|registered| node(&ec2, AMAZON, registered, 9));
    unready["status"]["conditions"][0]["status"] = json!("Unknown");
    unknown["spec"]["providerID"] = json!("aws:///us-east-1a/i-0123456789abcdef0");
    let timings = measure(&[restarted, unready, unknown].map(object), Arc::new(SdkEc2::new(&ec2.client()))).await;
    let seconds = |time: Option<Duration>| time.map(|time| time.as_secs());
    let times: Vec<_> = timings.unwrap().iter().map(|t| (seconds(t.to_registration), seconds(t.to_ready))).collect();
    assert_eq!(times, [(None, Some(9)), (Some(5), None), (None, None)]);
}

#[tokio::test]
async fn a_node_that_is_no_instance_is_reported_and_the_others_are_timed() {
    let ec2 = Simulator::default();
    let hybrid = json!({"metadata": {"name": "hybrid"}, "spec": {"providerID": "eks-hybrid:///us-east-1/east/mi-1"}});
    let nodes = [hybrid, node(&ec2, AMAZON, 5, 9)].map(object);
    let client = Arc::new(SdkEc2::new(&ec2.client()));
    let measured = measure_available(&nodes, client.clone()).await.unwrap();
    assert_eq!(measured.timings.iter().map(|it| it.to_ready).collect::<Vec<_>>(), [Some(Duration::from_secs(9))]);
    assert_eq!(measured.skipped.unwrap().to_string(), "node hybrid: the providerID does not begin with aws://");
    assert!(matches!(measure(&nodes, client).await, Err(TimingError::ProviderIds(_))));
}

#[tokio::test]
async fn the_command_prints_json_and_names_every_node_that_is_no_instance() {
    let (namespace, ec2) = (TestNamespace::new().await, Simulator::default());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut command = namespace.nodes_command("timings --output json --region us-east-1");
    command.env("AWS_ENDPOINT_URL", format!("http://{}", listener.local_addr().unwrap()));
    command.env("AWS_ACCESS_KEY_ID", "dummy").env("AWS_SECRET_ACCESS_KEY", "dummy");
    let _server = AbortOnDropHandle::new(tokio::spawn(ec2.serve(listener)));
    namespace.add_node("real", true, node(&ec2, AMAZON, 0, 40)).await;
    namespace.add_node("virtual", true, json!({"metadata": {"labels": {"type": "virtual-kubelet"}}})).await;

    let (is_ok, rows, errors) = outcome(&mut command).await;
    assert!(is_ok, "{errors}");
    let rows: Vec<Value> = serde_json::from_str(&rows).unwrap();
    let reduced = json!({"distribution": "Amazon Linux 2023", "instanceType": "m5.large", "architecture": "amd64"});
    let ready = json!({"metric": "ready", "dimensions": reduced, "nodes": 1,
        "minSeconds": 40.0, "medianSeconds": 40.0, "maxSeconds": 40.0});
    assert_eq!((rows.len(), &rows[1]), (4, &ready));

    namespace.add_node("bare", true, json!({})).await;
    namespace.add_node("other", true, json!({"spec": {"providerID": "gce://p/z/n"}})).await;
    let (is_ok, later_rows, errors) = outcome(&mut command).await;
    let both =
        errors.contains("-bare: the providerID is not set") && errors.contains("-other: the providerID does not");
    assert!(!is_ok && both, "{errors}");
    assert_eq!(serde_json::from_str::<Vec<Value>>(&later_rows).unwrap(), rows);
}
