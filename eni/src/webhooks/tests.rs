use axum::body::{Body, to_bytes};
use axum::http::{Request, StatusCode};
use k8s_openapi::api::core::v1::Pod;
use provider_core::policy::{Policies, PolicySettings};
use serde_json::{Value, json};
use tower::ServiceExt;

use super::server::MAX_BODY_BYTES;
use super::*;
use crate::{POD_ENI_ANNOTATION, POD_ENI_RESOURCE};

fn pod(patch: Value) -> Value {
    let mut pod = json!({ "metadata": { "name": "p" }, "spec": { "containers": [{ "name": "a" }] } });
    json_patch::merge(&mut pod, &patch);
    pod
}

fn typed(pod: &Value) -> Pod {
    serde_json::from_value(pod.clone()).unwrap()
}

async fn post(path: &str, body: Body) -> (StatusCode, Value) {
    let router = Webhooks::new(Policies::new(PolicySettings::default())).router();
    let reply = router.oneshot(Request::post(path).body(body).unwrap()).await.unwrap();
    let status = reply.status();
    (status, serde_json::from_slice(&to_bytes(reply.into_body(), usize::MAX).await.unwrap()).unwrap_or_default())
}

#[test]
fn the_patch_fits_any_shape_of_resources_and_keeps_them() {
    let cpu = json!({ "cpu": "1" });
    for resources in
        [json!(null), json!({}), json!({ "limits": cpu }), json!({ "requests": cpu, "limits": {}, "new": 1 })]
    {
        let mut pod = pod(json!({ "spec": { "containers": [{ "name": "a", "resources": resources }] } }));
        let patch: json_patch::Patch = serde_json::from_value(decide::request_patch(&typed(&pod))).unwrap();
        json_patch::patch(&mut pod, &patch).unwrap();
        let mut expected = resources;
        json_patch::merge(
            &mut expected,
            &json!({ "requests": { POD_ENI_RESOURCE: "1" }, "limits": { POD_ENI_RESOURCE: "1" } }),
        );
        assert_eq!(pod["spec"]["containers"][0]["resources"], expected);
        assert!(!decide::lacks_request(&typed(&pod)), "a second pass must change nothing");
    }
}

#[test]
fn pods_that_cannot_use_a_branch_or_ask_for_their_own_are_left_alone() {
    assert!(decide::lacks_request(&typed(&pod(json!({})))));
    let asks = json!({ "name": "b", "resources": { "limits": { POD_ENI_RESOURCE: "2" } } });
    for patch in [
        json!({ "spec": { "hostNetwork": true } }),
        json!({ "spec": { "os": { "name": "windows" } } }),
        json!({ "spec": { "nodeSelector": { "kubernetes.io/os": "windows" } } }),
        json!({ "spec": { "nodeSelector": { "beta.kubernetes.io/os": "windows" } } }),
        json!({ "spec": { "containers": [] } }),
        json!({ "spec": { "containers": [asks, { "name": "a" }] } }),
        json!({ "metadata": { "annotations": { MIRROR_ANNOTATION: "" } } }),
    ] {
        assert!(!decide::lacks_request(&typed(&pod(patch.clone()))), "{patch}");
    }
}

#[test]
fn a_request_counts_only_on_the_first_container() {
    let asks = json!({ "name": "b", "resources": { "limits": { POD_ENI_RESOURCE: "1" } } });
    for spec in [json!({ "containers": [{ "name": "a" }, asks] }), json!({ "initContainers": [asks] })] {
        assert!(decide::lacks_request(&typed(&pod(json!({ "spec": spec })))), "{spec}");
    }
}

#[test]
fn a_pod_avoids_ordinary_nodes_only_by_what_keeps_it_off_them() {
    for (patch, avoids) in [
        (json!({ "spec": { "schedulerName": "fargate-scheduler" } }), true),
        (json!({ "spec": { "schedulerName": "fargate-scheduler", "nodeName": "worker" } }), false),
        (json!({ "metadata": { "labels": { "eks.amazonaws.com/fargate-profile": "p" } } }), false),
        (json!({ "spec": { "nodeSelector": { "type": "virtual-kubelet" } } }), true),
    ] {
        assert_eq!(decide::avoids_ordinary_nodes(&typed(&pod(patch.clone()))), avoids, "{patch}");
    }
}

#[test]
fn only_a_change_of_the_annotation_counts() {
    let with = |value: &str| json!({ "metadata": { "annotations": { POD_ENI_ANNOTATION: value } } });
    let mirror = json!({ "metadata": { "annotations": { POD_ENI_ANNOTATION: "a", MIRROR_ANNOTATION: "m" } } });
    for (kind, new, old, touches) in [
        ("Pod", with(""), json!(null), true),
        ("Pod", with("b"), with("a"), true),
        ("Pod", pod(json!({})), with("a"), true),
        ("Pod", with("a"), with("a"), false),
        ("Pod", pod(json!({})), json!(null), false),
        ("Pod", mirror.clone(), json!(null), false),
        ("Binding", mirror, json!(null), true),
    ] {
        assert_eq!(decide::touches_annotation(kind, &new, &old), touches, "{kind} {old} -> {new}");
    }
}

#[tokio::test(start_paused = true)]
async fn before_policies_are_listed_a_pod_gets_no_mark_and_a_marked_one_is_refused() {
    let review =
        json!({ "request": { "uid": "u", "kind": { "kind": "Pod" }, "object": pod(json!({})), "oldObject": null } });
    let response = &post(MUTATE_PATH, review.to_string().into()).await.1["response"];
    assert_eq!((&response["uid"], &response["allowed"], &response["patch"]), (&json!("u"), &json!(true), &json!(null)));
    assert!(response["warnings"][0].as_str().unwrap().contains("cannot tell yet"));
    assert_eq!(post(CONFIRM_PATH, review.to_string().into()).await.1["response"]["allowed"], false);
}

#[tokio::test(start_paused = true)]
async fn bad_bodies_are_refused() {
    let nested = format!(
        r#"{{"request":{{"uid":"u","kind":{{"kind":"Pod"}},"object":{}{}}}}}"#,
        "[".repeat(9999),
        "]".repeat(9999)
    );
    for path in [MUTATE_PATH, VALIDATE_PATH, CONFIRM_PATH] {
        for text in ["", "{}", r#"{"request":{"uid":7}}"#, &nested] {
            assert_eq!(post(path, text.to_owned().into()).await.0, StatusCode::BAD_REQUEST);
        }
        assert_eq!(post(path, vec![b' '; MAX_BODY_BYTES + 1].into()).await.0, StatusCode::PAYLOAD_TOO_LARGE);
        let silent = Body::from_stream(futures::stream::pending::<std::io::Result<Vec<u8>>>());
        assert_eq!(post(path, silent).await.0, StatusCode::REQUEST_TIMEOUT);
    }
}
