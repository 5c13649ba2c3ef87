use eni::webhooks::{Endpoint, MissingBranchAudit, Webhooks, configurations};
use eni::{POD_ENI_ANNOTATION, POD_ENI_RESOURCE};
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, Client};
use prometheus_client::registry::Registry;
use provider_core::tls::ServingCertificate;
use serde_json::{Value, json};
use testkit::control_plane::ControlPlane;
use testkit::ec2::account::GROUP_WEB;
use tokio::net::TcpListener;
use tokio::task::AbortHandle;

use crate::rig::{Rig, eventually};

const WRITER: &str = "the-controller";

/// Serves the webhooks for the rig's namespace, and waits until the API server calls both.
async fn serve(rig: &mut Rig) -> AbortHandle {
    let authority = ControlPlane::shared().await.unwrap().authority();
    let (identity, certificate) = (authority.server(&["127.0.0.1"]).unwrap(), ServingCertificate::default());
    certificate.set_pem(identity.certificate.as_bytes(), identity.key.as_bytes()).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = Endpoint::Url(format!("https://{}", listener.local_addr().unwrap()));
    let webhooks = Webhooks::new(rig.policies.clone());
    let server = rig.tasks.spawn(async move { match webhooks.serve(listener, certificate).await {} });

    let ca = authority.certificate();
    let (mut mutating, mut validating) =
        configurations(&rig.namespace, "home", &endpoint, Some(ca.as_bytes()), &[WRITER.into()]);
    let here = json!({ "matchLabels": { "kubernetes.io/metadata.name": rig.namespace } });
    mutating.webhooks.as_mut().unwrap()[0].namespace_selector = serde_json::from_value(here.clone()).unwrap();
    for webhook in validating.webhooks.iter_mut().flatten() {
        webhook.namespace_selector = serde_json::from_value(here.clone()).unwrap();
    }
    Api::all(rig.client.clone()).create(&PostParams::default(), &mutating).await.unwrap();
    Api::all(rig.client.clone()).create(&PostParams::default(), &validating).await.unwrap();
    rig.give(GROUP_WEB).await;
    eventually("a request", async || admit(rig, json!({})).await.ok().filter(|request| request == "1")).await;
    eventually("a refusal", async || admit(rig, forged()).await.err().filter(|error| error.contains("only Solopod")))
        .await;
    server
}

/// The interface request that a pod would have once created.
async fn admit(rig: &Rig, patch: Value) -> Result<Value, String> {
    let dry_run = PostParams { dry_run: true, ..Default::default() };
    let pod = rig.api::<Pod>().create(&dry_run, &rig.pod("dry-run", patch)).await.map_err(|error| error.to_string())?;
    Ok(json!(pod)["spec"]["containers"][0]["resources"]["requests"][POD_ENI_RESOURCE].clone())
}

fn forged() -> Value {
    json!({ "metadata": { "annotations": { POD_ENI_ANNOTATION: "[]" } } })
}

fn mirror() -> Value {
    let annotations = json!({ "kubernetes.io/config.mirror": "m", POD_ENI_ANNOTATION: "[]" });
    json!({ "metadata": { "annotations": annotations }, "spec": { "nodeName": "somewhere" } })
}

async fn writer(rig: &Rig) -> Api<Pod> {
    let mut config = ControlPlane::shared().await.unwrap().config().await.unwrap();
    config.auth_info.impersonate = Some(WRITER.into());
    config.auth_info.impersonate_groups = Some(vec!["system:masters".into()]);
    Api::namespaced(Client::try_from(config).unwrap(), &rig.namespace)
}

#[tokio::test]
async fn only_selected_pods_that_may_need_a_branch_get_the_request() {
    let mut rig = Rig::shared().await;
    serve(&mut rig).await;
    let tolerant = json!({ "spec": { "tolerations": [{ "operator": "Exists" }] } });
    assert_eq!(admit(&rig, tolerant).await.unwrap(), "1");
    for patch in [
        json!({ "metadata": { "labels": null } }),
        json!({ "spec": { "hostNetwork": true } }),
        json!({ "spec": { "nodeSelector": { "type": "virtual-kubelet" } } }),
        mirror(),
    ] {
        assert_eq!(admit(&rig, patch.clone()).await, Ok(Value::Null), "{patch}");
    }
}

#[tokio::test]
async fn the_annotation_is_guarded_on_every_path_that_writes_it() {
    let mut rig = Rig::shared().await;
    serve(&mut rig).await;
    let (pods, post, params) = (rig.api::<Pod>(), PostParams::default(), PatchParams::default());
    pods.create(&post, &rig.pod("p", json!({}))).await.unwrap();
    let binding = json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": { "name": "p", "annotations": { POD_ENI_ANNOTATION: "[]" } },
        "target": { "name": "somewhere" },
    });
    let bind = async |path: &str| {
        let request = http::Request::post(format!("/api/v1/namespaces/{}/{path}", rig.namespace));
        let request = request.header("content-type", "application/json").body(binding.to_string().into_bytes());
        rig.client.request_text(request.unwrap()).await.unwrap_err()
    };
    let mut errors = vec![
        pods.patch("p", &params, &Patch::Merge(forged())).await.unwrap_err(),
        pods.patch_status("p", &params, &Patch::Merge(forged())).await.unwrap_err(),
        bind("pods/p/binding").await,
        bind("bindings").await,
    ];
    writer(&rig).await.patch("p", &params, &Patch::Merge(forged())).await.unwrap();
    pods.patch("p", &params, &Patch::Merge(json!({ "metadata": { "annotations": { "note": "fine" } } })))
        .await
        .unwrap();
    errors.push(
        pods.patch("p", &params, &Patch::Merge(json!({ "metadata": { "annotations": null } }))).await.unwrap_err(),
    );
    for error in errors {
        assert!(error.to_string().contains("only Solopod may"), "{error}");
    }
}

#[tokio::test]
async fn with_the_webhooks_down_forgeries_are_still_refused() {
    let mut rig = Rig::shared().await;
    serve(&mut rig).await.abort();
    eventually("the server's end", async || admit(&rig, json!({})).await.unwrap().is_null().then_some(())).await;
    assert_eq!(admit(&rig, mirror()).await, Ok(Value::Null));
    assert!(admit(&rig, forged()).await.unwrap_err().contains("failed calling webhook"));
    let marked = json!({ "metadata": { "annotations": { eni::webhooks::REVIEWED_ANNOTATION: "true" } } });
    assert!(admit(&rig, marked).await.unwrap_err().contains("failed calling webhook"));
    rig.api::<Pod>().create(&PostParams::default(), &rig.pod("p", json!({}))).await.unwrap();
    writer(&rig).await.patch("p", &PatchParams::default(), &Patch::Merge(forged())).await.unwrap();
}

#[tokio::test]
async fn a_selected_pod_without_a_request_on_an_ordinary_node_is_reported() {
    let mut rig = Rig::shared().await;
    for (name, labels) in [("ordinary", json!({})), ("virtual", json!({ "type": "virtual-kubelet" }))] {
        let node: Node = serde_json::from_value(json!({ "metadata": { "name": name, "labels": labels } })).unwrap();
        Api::all(rig.client.clone()).create(&PostParams::default(), &node).await.unwrap();
    }
    let asks = json!([{ "name": "main", "image": "none", "resources": { "limits": { POD_ENI_RESOURCE: "1" } } }]);
    for (name, patch) in [
        ("on-virtual", json!({ "spec": { "nodeName": "virtual" } })),
        ("unrelated", json!({ "spec": { "nodeName": "ordinary" }, "metadata": { "labels": null } })),
        ("served", json!({ "spec": { "nodeName": "ordinary", "containers": asks } })),
        ("unserved", json!({ "spec": { "nodeName": "ordinary" } })),
    ] {
        rig.api::<Pod>().create(&PostParams::default(), &rig.pod(name, patch)).await.unwrap();
    }
    let (audit, mut registry) = (MissingBranchAudit::new(rig.policies.clone()), Registry::default());
    audit.register_metrics(&mut registry);
    let (client, recorder) = (rig.client.clone(), rig.recorder.clone());
    rig.tasks.spawn(async move { match audit.run(client, &recorder).await {} });
    let shows = |count: u8| {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
        text.contains(&format!("\npods_missing_security_groups {count}\n"))
    };
    rig.give(GROUP_WEB).await;
    assert_eq!(rig.warning("unserved").await.reason.as_deref(), Some("SecurityGroupsNotApplied"));
    assert!(shows(1));
    rig.api::<Pod>().delete("unserved", &DeleteParams::default().grace_period(0)).await.unwrap();
    eventually("the gauge to fall", async || shows(0).then_some(())).await;
    assert_eq!(rig.api::<Event>().list(&ListParams::default()).await.unwrap().items.len(), 1);
}
