//! What pods cost, what is remembered of them, and the guards against paying for nothing.

use serde_json::{Value, json};
use testkit::sandbox::BUSYBOX;

use crate::harness::pods::{IDLE, condition, first, instance, pod, spec, with};
use crate::harness::{Cluster, TestNamespace, node_agent};

async fn printed(space: &TestNamespace, arguments: &[&str]) -> Value {
    let output = node_agent(&space.sandbox, &[arguments, &["-o", "json"]].concat()).await;
    serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:#?}"))
}

async fn history(space: &TestNamespace, name: &str) -> Value {
    let text = format!("{}/{name}", space.name);
    let look = async || Some(printed(space, &["history", &text]).await["pods"][0].clone()).filter(Value::is_object);
    space.eventually("the pod's record", look).await
}

#[tokio::test]
async fn a_pod_has_a_price_and_leaves_a_record() {
    let space = TestNamespace::new().await;
    let fills = format!("head -c 30000000 /dev/zero >/dev/shm/f; touch /tmp/up; {IDLE}");
    space.apply(with(pod("steady", spec(&fills)), json!({"metadata": {"labels": {"team": space.name}}}))).await;
    space.apply(pod("failing", spec("exit 3"))).await;
    space.ready("steady").await;
    space.exec("steady", "until [ -e /tmp/up ]; do sleep 0.1; done").await;
    let price = |pod: &Value| pod["metadata"]["annotations"]["solopod.io/hourly-price"].as_str()?.parse::<f64>().ok();
    let steady = space.pod_where("steady", "get a price", |pod| price(pod).is_some()).await;
    let report = printed(&space, &["cost", "--by", "label:team"]).await;
    let row = report["labels"].as_array().unwrap().iter().find(|row| row["label"] == space.name).unwrap();
    assert_eq!(row["hourly"].as_f64(), price(&steady));

    space.delete("steady").await;
    let (deleted, failed) = (history(&space, "steady").await, history(&space, "failing").await);
    assert_eq!([&deleted["reason"], &deleted["instance"]], [&json!("Deleted"), &json!(instance(&steady))]);
    assert!(
        deleted["peakMemoryBytes"].as_u64() > Some(30_000_000) && deleted["cost"].as_f64() > Some(0.0),
        "{deleted}"
    );
    assert_eq!([&failed["reason"], &failed["message"]], ["Error", "container main exited with 3"]);
}

#[tokio::test]
async fn a_pod_is_stopped_gracefully_at_its_classs_lifetime() {
    let space = TestNamespace::new().await;
    let script =
        with(spec("trap 'echo saved; exit 0' TERM; sleep 3600 & wait"), json!({"terminationGracePeriodSeconds": 60}));
    space.apply(with(pod("forgotten", script), space.own_class(json!({})).await)).await;
    let running = space.ready("forgotten").await;
    space
        .kubectl(&["patch", "instanceclass", &space.name, "--type=merge", "-p", r#"{"spec":{"maxLifetime":"1s"}}"#])
        .await;
    assert_eq!(space.ended("forgotten", "Failed").await["status"]["reason"], "MaxLifetimeExceeded");
    assert_eq!(space.logs("forgotten").await, "saved\n");
    space.terminated(&instance(&running)).await;
}

#[tokio::test]
async fn pods_that_cannot_start_have_no_instance_until_they_can() {
    let cluster = Cluster::with_settings(json!({"pods": {"startTimeout": "2s"}}), &[]).await;
    let space = cluster.space().await;
    let edited = |name, fields| {
        let mut spec = spec("echo ran");
        spec["containers"][0] = with(spec["containers"][0].take(), fields);
        pod(name, spec)
    };
    space.apply(edited("needs-secret", json!({"envFrom": [{"secretRef": {"name": "late"}}]}))).await;
    space.apply(edited("bad-name", json!({"image": "UPPER::1"}))).await;
    for (name, reason) in [("needs-secret", "CreateContainerConfigError"), ("bad-name", "InvalidImageName")] {
        space.pod_where(name, reason, |pod| first(pod)["state"]["waiting"]["reason"] == reason).await;
    }
    space.apply(edited("no-image", json!({"image": "sandbox.test/none:1"}))).await;
    let paused = space.pod_where("no-image", "give up", |pod| pod["status"]["reason"] == "StartTimeout").await;
    assert!(paused["status"]["message"].as_str().unwrap().contains("sandbox.test/none:1"), "{paused:#}");
    let [only] = &cluster.launched().await[..] else { panic!("{:?}", cluster.launched().await) };
    space.terminated(&only.id).await;
    assert_eq!(paused["status"]["phase"], "Pending", "{:#}", condition(&paused, "Ready"));

    space.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "late"}})).await;
    for name in ["no-image", "bad-name"] {
        space.kubectl(&["set", "image", &format!("pod/{name}"), &format!("main={BUSYBOX}")]).await;
    }
    for name in ["needs-secret", "no-image", "bad-name"] {
        assert_eq!(first(&space.ended(name, "Succeeded").await)["restartCount"], 0);
    }
    cluster.finish().await;
}
