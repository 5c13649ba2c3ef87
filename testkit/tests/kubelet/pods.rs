use k8s_openapi::api::core::v1::Pod;
use provider_core::PodLifecycle;
use provider_core::pod::{Cause, PodEvent, PodNotice, is_terminal, recorded_placement};
use serde_json::{Value, json};
use testkit::control_plane::ControlPlane;
use tokio_util::task::AbortOnDropHandle;

use crate::own_lifecycle;
use crate::provider::FakeProvider;
use crate::rig::{Rig, condition, is_ready, patch, place, set_state, until};

#[tokio::test]
async fn a_pod_is_placed_runs_stops_and_is_forgotten() {
    let rig = Rig::new().await;
    let uid = rig.create_pod("p", json!({})).await;
    rig.provider_pod_where(&uid, |_| true).await;
    rig.provider.report(&uid, |report| place(report, "m1"));
    let pod = rig.provider_pod_where(&uid, |pod| recorded_placement(&pod.desired.pod) == Some("m1")).await;
    assert!(pod.desired.inputs.hosts_file.ends_with("10.0.0.7\tp\n"));
    assert_eq!(pod.desired.pod.metadata.managed_fields, None);

    rig.provider.report(&uid, |report| set_state(report, json!({ "running": {} })));
    let pod = rig.pod_where("p", is_ready).await;
    assert_eq!([&pod["status"]["phase"], &pod["metadata"]["annotations"]["example.com/machine"]], ["Running", "m1"]);
    assert_eq!(rig.kubelet_pod("p"), Some(uid.clone()));

    rig.delete_pod("p", 300).await;
    rig.provider_pod_where(&uid, |pod| pod.grace_periods == [300]).await;
    rig.delete_pod("p", 100).await;
    rig.provider_pod_where(&uid, |pod| pod.grace_periods == [300, 100]).await;
    assert!(rig.api::<Pod>().get_opt("p").await.unwrap().is_some(), "the pod went before it had stopped");
    rig.finish(&uid, 0);
    rig.pod_where("p", Value::is_null).await;
    rig.forgotten(&uid).await;
    assert_eq!((rig.handle().pods(&rig.name).len(), rig.metric("pod_sync_failures_total")), (0, 0));
}

#[tokio::test]
async fn a_finalizer_sees_the_outcome() {
    let rig = Rig::new().await;
    let uid = rig.run_pod("p", json!({ "metadata": { "finalizers": ["example.com/keep"] } })).await;
    rig.delete_pod("p", 300).await;
    rig.finish(&uid, 3);
    let pod = rig.pod_where("p", |pod| pod["metadata"]["deletionGracePeriodSeconds"] == 0).await;
    assert_eq!(pod["status"]["phase"], "Failed");
    assert!(is_terminal(&rig.provider.pod(&uid).unwrap().desired.pod));
    patch(&rig.api::<Pod>(), "p", json!({ "metadata": { "finalizers": null } })).await;
    rig.forgotten(&uid).await;
}

#[tokio::test]
async fn a_force_deleted_pod_is_stopped_and_leaves_its_namesake_alone() {
    let rig = Rig::new().await;
    let old = rig.run_pod("p", json!({})).await;
    rig.delete_pod("p", 0).await;
    let new = rig.run_pod("p", json!({})).await;
    rig.provider_pod_where(&old, |pod| pod.grace_periods == [0]).await;
    assert_eq!(rig.kubelet_pod("p"), Some(new.clone()));
    rig.finish(&old, 137);
    rig.forgotten(&old).await;
    assert!(is_ready(&rig.pod_where("p", |_| true).await));
    assert!(rig.provider.pod(&new).unwrap().grace_periods.is_empty());
}

#[tokio::test]
async fn a_restart_writes_nothing_and_stops_only_what_was_deleted_meanwhile() {
    let mut rig = Rig::new().await;
    let (kept, deleted) = (rig.run_pod("kept", json!({})).await, rig.run_pod("deleted", json!({})).await);
    let before = rig.pod_where("kept", is_ready).await;
    rig.stop().await;
    rig.delete_pod("deleted", 0).await;
    rig.start([10, 0, 0, 1]).await;
    rig.provider_pod_where(&deleted, |pod| !pod.grace_periods.is_empty()).await;
    rig.finish(&deleted, 0);
    rig.forgotten(&deleted).await;
    assert_eq!(rig.pod_where("kept", is_ready).await, before);
    assert!(rig.provider.pod(&kept).unwrap().grace_periods.is_empty());
    assert_eq!((rig.metric("pod_status_writes_total"), rig.metric(r#"pods{phase="Running"}"#)), (0, 1));
}

#[tokio::test]
async fn of_two_kubelets_that_race_to_place_a_pod_one_wins() {
    let first = Rig::new().await;
    let mut second = Rig::stopped(ControlPlane::shared().await.unwrap()).await;
    second.name = first.name.clone();
    second.start([10, 0, 0, 1]).await;
    let uid = first.create_pod("p", json!({})).await;
    let rigs = [(&first, "m1"), (&second, "m2")];
    for (rig, _) in rigs {
        rig.provider_pod_where(&uid, |pod| pod.desired.pod.status.as_ref().unwrap().start_time.is_some()).await;
    }
    for (rig, machine) in rigs {
        rig.provider.report(&uid, |report| place(report, machine));
    }
    patch(&first.api::<Pod>(), "p", json!({ "metadata": { "labels": { "a": "b" } } })).await;
    let mut seen = Vec::new();
    for (rig, _) in rigs {
        let pod = rig.provider_pod_where(&uid, |pod| recorded_placement(&pod.desired.pod).is_some()).await;
        seen.extend(recorded_placement(&pod.desired.pod).map(String::from));
    }
    let pod = first.pod_where("p", |_| true).await;
    assert_eq!(seen, [pod["metadata"]["annotations"]["example.com/machine"].as_str().unwrap(); 2]);
}

#[tokio::test]
async fn readiness_is_repaired_and_foreign_conditions_stay() {
    let rig = Rig::new().await;
    rig.run_pod("p", json!({})).await;
    let conditions =
        json!([{ "type": "Ready", "status": "False" }, { "type": "example.com/theirs", "status": "True" }]);
    patch(&rig.api::<Pod>(), "p", json!({ "status": { "conditions": conditions } })).await;
    assert_eq!(condition(&rig.pod_where("p", is_ready).await, "example.com/theirs"), "True");
}

#[tokio::test]
async fn the_deadline_ends_a_pod_that_never_started() {
    let rig = Rig::new().await;
    let uid = rig.create_pod("p", json!({ "spec": { "activeDeadlineSeconds": 2 } })).await;
    rig.provider_pod_where(&uid, |pod| pod.grace_periods == [30]).await;
    rig.provider.report(&uid, |report| report.finished = true);
    let pod = rig.pod_where("p", |pod| pod["status"]["phase"] == "Failed").await;
    assert_eq!(pod["status"]["reason"], "DeadlineExceeded");
    rig.event("DeadlineExceeded", 1).await;
}

#[tokio::test]
async fn pods_that_cannot_be_taken_on_say_why_and_can_be_deleted() {
    let rig = Rig::new().await;
    let owner = json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1", "controller": true });
    let cases = [
        ("daemon", json!({ "metadata": { "ownerReferences": [owner] } }), "DaemonSetNotSupported"),
        ("unwanted", json!({}), "ProviderFailed"),
    ];
    for (name, extra, reason) in cases {
        let uid = rig.create_pod(name, extra).await;
        let phase = if name == "daemon" { "Running" } else { "Pending" };
        assert_eq!(rig.pod_where(name, |pod| pod["status"]["reason"] == reason).await["status"]["phase"], phase);
        assert!(rig.provider.pod(&uid).is_none());
        rig.delete_pod(name, 300).await;
        rig.pod_where(name, Value::is_null).await;
    }
    assert_eq!(rig.event("DaemonSetNotSupported", 1).await.type_.unwrap(), "Warning");
}

#[tokio::test]
async fn events_name_their_container_and_count_repeats() {
    let rig = Rig::new().await;
    let uid = rig.run_pod("p", json!({})).await;
    let mut event = PodEvent::warning(Cause::new("Unhealthy", "probe failed"));
    event.container = Some("a".into());
    (0..3).for_each(|_| rig.provider.notify(PodNotice::Event(uid.clone(), event.clone())));
    let object = rig.event("Unhealthy", 3).await.involved_object;
    assert_eq!((object.field_path.unwrap(), object.uid.unwrap()), ("spec.containers{a}".into(), uid.to_string()));
}

#[tokio::test]
async fn neither_a_broken_stream_nor_a_bad_annotation_holds_a_status_up() {
    let rig = Rig::new().await;
    let uid = rig.run_pod("p", json!({})).await;
    rig.provider.notices.lock().take();
    rig.provider.report(&uid, |report| drop(report.annotations.insert("not a key".into(), String::new())));
    rig.finish(&uid, 0);
    rig.pod_where("p", |pod| pod["status"]["phase"] == "Succeeded").await;
}

#[tokio::test]
async fn an_outage_of_the_api_server_stops_no_pod_and_loses_no_outcome() {
    let mut plane = ControlPlane::builder().start().await.unwrap();
    let mut rig = Rig::stopped(&plane).await;
    rig.start([10, 0, 0, 1]).await;
    let (kept, ending) = (rig.run_pod("kept", json!({})).await, rig.run_pod("ending", json!({})).await);
    plane.stop_api_server().await;
    rig.finish(&ending, 0);
    until("a write has failed", async || rig.metric("pod_sync_failures_total") > 0).await;
    plane.start_api_server().await.unwrap();
    rig.pod_where("ending", |pod| pod["status"]["phase"] == "Succeeded").await;
    rig.run_pod("later", json!({})).await;
    assert!(rig.provider.pod(&kept).unwrap().grace_periods.is_empty());
}

#[tokio::test]
async fn the_example_provider_runs_and_deletes_a_pod() {
    let rig = Rig::stopped(ControlPlane::shared().await.unwrap()).await;
    let _kubelet = AbortOnDropHandle::new(tokio::spawn(own_lifecycle::serve(rig.client.clone())));
    let inits = json!([{ "name": "i", "image": "img" }]);
    rig.create_pod("p", json!({ "spec": { "nodeName": "pretend", "initContainers": inits } })).await;
    assert_eq!(rig.pod_where("p", is_ready).await["status"]["phase"], "Running");
    rig.delete_pod("p", 300).await;
    rig.pod_where("p", Value::is_null).await;
}

#[tokio::test]
async fn a_provider_without_logs_says_so() {
    let refusal = FakeProvider::default().logs(&"u".parse().unwrap(), "a", Default::default()).await.err().unwrap();
    assert_eq!(refusal.to_string(), "this node does not support logs");
}
