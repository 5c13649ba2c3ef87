//! What EC2 announces, and what an instance says when it does not boot.

use serde_json::{Value, json};
use testkit::ec2::EventCode;
use testkit::sandbox::{BUSYBOX, Fault};

use super::steady;
use crate::harness::TestNamespace;
use crate::harness::pods::{condition, instance, is_ready, pod, spec, with};

/// Makes a Deployment of one pod, and returns that pod when it is ready.
async fn deploy(space: &TestNamespace, template: Value) -> Value {
    let labels = json!({"app": "web"});
    let template = with(template, json!({"metadata": {"labels": labels}}));
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    space
        .apply(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec}))
        .await;
    another_ready(space, &Value::Null).await
}

async fn another_ready(space: &TestNamespace, old: &Value) -> Value {
    let is_new = |pod: &Value| is_ready(pod) && pod["metadata"]["name"] != old["metadata"]["name"];
    space.eventually("a new pod to be ready", async || space.list("v1", "Pod").await.into_iter().find(is_new)).await
}

fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}

async fn allow_no_disruption(space: &TestNamespace) {
    let spec = json!({"minAvailable": 1, "selector": {}});
    space
        .apply(
            json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "b"}, "spec": spec}),
        )
        .await;
}

#[tokio::test]
async fn a_spot_notice_stops_the_pod_gracefully_as_disrupted() {
    let space = TestNamespace::new().await;
    let on_spot = space.own_class(json!({"market": "Spot"})).await;
    let script = "trap 'echo saved; exit 0' TERM; sleep 3600 & wait";
    space.apply(with(pod("spot", with(spec(script), json!({"terminationGracePeriodSeconds": 600}))), on_spot)).await;
    let id = instance(&space.ready("spot").await);

    space.sandbox.inject(Fault::InterruptSpot { instance: id.clone() }).await.unwrap();

    let pod = space.ended("spot", "Failed").await;
    assert_eq!(condition(&pod, "DisruptionTarget")["status"], "True");
    space.terminated(&id).await;
    assert_eq!(space.logs("spot").await, "saved\n");
}

#[tokio::test]
async fn after_a_spot_notice_the_replacement_is_ready_while_the_pod_still_stops() {
    let space = TestNamespace::new().await;
    let mut slow = with(steady(), json!({"terminationGracePeriodSeconds": 100}));
    slow["containers"][0]["lifecycle"] = json!({"preStop": {"sleep": {"seconds": 90}}});
    let old = deploy(&space, with(json!({"spec": slow}), space.own_class(json!({"market": "Spot"})).await)).await;
    allow_no_disruption(&space).await;

    space.sandbox.inject(Fault::InterruptSpot { instance: instance(&old) }).await.unwrap();

    another_ready(&space, &old).await;
    let old = space.pod_where(name(&old), "leave its Services", |pod| !is_ready(pod)).await;
    assert_eq!(old["status"]["phase"], "Running");
    space.warning(name(&old), "will terminate the Spot instance").await;
}

#[tokio::test]
async fn a_scheduled_event_evicts_the_pod_once_its_budget_allows() {
    let space = TestNamespace::new().await;
    let old = deploy(&space, json!({"spec": steady()})).await;
    allow_no_disruption(&space).await;

    let event = Fault::ScheduleEvent { instance: instance(&old), code: EventCode::InstanceRetirement, after: 1800 };
    space.sandbox.inject(event).await.unwrap();

    space.warning(name(&old), "EC2 has scheduled instance-retirement").await;
    space.warning(name(&old), "disruption budget").await;
    assert_eq!(space.ready(name(&old)).await["metadata"]["deletionTimestamp"], Value::Null);
    space.kubectl(&["delete", "poddisruptionbudget", "b"]).await;
    another_ready(&space, &old).await;
    space.terminated(&instance(&old)).await;
}

#[tokio::test]
async fn a_bare_pod_moves_before_a_scheduled_reboot() {
    let space = TestNamespace::new().await;
    let old = instance(&space.start("bare", steady()).await);

    let event = Fault::ScheduleEvent { instance: old.clone(), code: EventCode::SystemReboot, after: 290 };
    space.sandbox.inject(event).await.unwrap();

    space.pod_where("bare", "move", |pod| is_ready(pod) && instance(pod) != old).await;
    space.terminated(&old).await;
}

#[tokio::test]
async fn a_pool_member_with_a_rebalance_recommendation_is_replaced() {
    let space = TestNamespace::new().await;
    space.own_class(json!({"market": "Spot", "warmPool": {"running": 1, "images": [BUSYBOX]}})).await;
    let member_other_than = async |old: &str| {
        let look = async || {
            let mut all = space.sandbox.snapshot().await.unwrap().instances.into_values();
            all.find(|it| it.state.is_live() && it.id != old && it.tags.values().any(|tag| *tag == space.name))
        };
        space.eventually("a member of the pool", look).await.id
    };
    let old = member_other_than("").await;

    space.sandbox.inject(Fault::RecommendRebalance { instance: old.clone() }).await.unwrap();

    space.terminated(&old).await;
    member_other_than(&old).await;
    space.kubectl(&["delete", "instanceclass", &space.name]).await;
}

#[tokio::test]
async fn a_failed_boot_is_explained_by_the_console() {
    let space = TestNamespace::new().await;
    let broken = json!({"userData": "#!/bin/sh\necho no route to the mirror >&2\nexit 1\n", "bootTimeout": "5s"});
    space.apply(with(pod("waits", steady()), space.own_class(broken).await)).await;
    space.warning("waits", r#"Its console says "no route to the mirror\nsolopod: the class's userData failed""#).await;
}
