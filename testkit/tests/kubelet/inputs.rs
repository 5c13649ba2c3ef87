use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use serde_json::{Value, json};

use crate::provider::FakePod;
use crate::rig::{Rig, create, patch, until};

fn mounting(mut volume: Value) -> Value {
    volume["name"] = "v".into();
    let container = json!({ "name": "a", "image": "img", "volumeMounts": [{ "name": "v", "mountPath": "/v" }] });
    json!({ "spec": { "containers": [container], "volumes": [volume] } })
}

fn contents(pod: &FakePod) -> Option<Vec<Bytes>> {
    Some(pod.desired.inputs.volumes.get("v")?.as_ref().ok()?.iter().map(|file| file.content.clone()).collect())
}

fn variable(pod: &FakePod, name: &str) -> Option<String> {
    let container = pod.desired.inputs.containers.first().filter(|container| container.blocked.is_none())?;
    let own = container.spec.env.iter().flatten().find(|variable| variable.name == name);
    own.map_or(pod.desired.inputs.service_links.get(name), |own| own.value.as_deref()).map(String::from)
}

#[tokio::test]
async fn a_container_waits_for_its_secret() {
    let rig = Rig::new().await;
    let container = json!({ "name": "a", "image": "img", "envFrom": [{ "secretRef": { "name": "late" } }] });
    let uid = rig.create_pod("p", json!({ "spec": { "containers": [container] } })).await;
    assert_eq!(rig.event("Failed", 1).await.message.unwrap(), r#"Error: secret "late" not found"#);
    let blocked = rig.provider.pod(&uid).unwrap().desired.inputs.containers[0].blocked.clone();
    assert_eq!(blocked.unwrap().reason, "CreateContainerConfigError");
    create(&rig.api::<Secret>(), "late", json!({ "stringData": { "A": "here" } })).await;
    rig.provider_pod_where(&uid, |pod| variable(pod, "A").is_some_and(|value| value == "here")).await;
}

#[tokio::test]
async fn past_the_limit_an_object_is_read_without_a_watch_until_one_is_free() {
    let mut rig = Rig::stopped(testkit::control_plane::ControlPlane::shared().await.unwrap()).await;
    rig.settings.max_watched_objects = 1;
    rig.start([10, 0, 0, 1]).await;
    let maps = rig.api::<ConfigMap>();
    let mut uids = Vec::new();
    for name in ["first", "second"] {
        create(&maps, name, json!({ "data": { "a": name } })).await;
        let uid = rig.run_pod(name, mounting(json!({ "configMap": { "name": name } }))).await;
        rig.provider_pod_where(&uid, |pod| contents(pod).is_some_and(|found| found == [name])).await;
        uids.push(uid);
    }
    assert_eq!(rig.metric("watched_pod_inputs"), 1);

    rig.finish(&uids[0], 0);
    rig.pod_where("first", |pod| pod["status"]["phase"] == "Succeeded").await;
    patch(&maps, "second", json!({ "data": { "a": "new" } })).await;
    rig.provider_pod_where(&uids[1], |pod| contents(pod).is_some_and(|found| found == ["new"])).await;
    until("the watch has passed on", async || rig.metric("watched_pod_inputs") == 1).await;
}

#[tokio::test]
async fn pods_share_one_watch_until_they_finish() {
    let rig = Rig::new().await;
    let maps = rig.api::<ConfigMap>();
    let pod = mounting(json!({ "configMap": { "name": "m", "optional": true } }));
    let uids = [rig.run_pod("p", pod.clone()).await, rig.run_pod("q", pod).await];
    let shown = async |expected: &[&'static [u8]]| {
        let mut addresses = Vec::new();
        for uid in &uids {
            let pod = rig.provider_pod_where(uid, |pod| contents(pod).is_some_and(|found| found == expected)).await;
            addresses.push(contents(&pod).unwrap().first().map(|content| content.as_ptr()));
        }
        assert_eq!(addresses[0], addresses[1], "each pod has a copy of its own");
    };
    shown(&[]).await;
    create(&maps, "m", json!({ "data": { "a": "old" }, "binaryData": { "b": "AP8=" } })).await;
    shown(&[b"old", b"\x00\xff"]).await;
    patch(&maps, "m", json!({ "data": { "a": "new" } })).await;
    shown(&[b"new", b"\x00\xff"]).await;
    maps.delete("m", &Default::default()).await.unwrap();
    shown(&[]).await;

    assert_eq!(rig.metric("watched_pod_inputs"), 1);
    uids.iter().for_each(|uid| rig.finish(uid, 0));
    until("the watch has ended", async || rig.metric("watched_pod_inputs") == 0).await;
    rig.provider_pod_where(&uids[0], |pod| pod.desired.inputs.containers.is_empty()).await;
}

#[tokio::test]
async fn a_token_is_bound_to_its_pod_and_audience() {
    let rig = Rig::new().await;
    let sources =
        json!([{ "serviceAccountToken": { "path": "token", "audience": "vault", "expirationSeconds": 900 } }]);
    let mut pod = mounting(json!({ "projected": { "sources": sources } }));
    pod["spec"]["serviceAccountName"] = "default".into();
    let uid = rig.create_pod("p", pod).await;
    let token = contents(&rig.provider_pod_where(&uid, |pod| contents(pod).is_some()).await).unwrap().remove(0);
    let claims = URL_SAFE_NO_PAD.decode(token.split(|byte| *byte == b'.').nth(1).unwrap()).unwrap();
    let claims: Value = serde_json::from_slice(&claims).unwrap();
    assert_eq!([&claims["aud"][0], &claims["kubernetes.io"]["pod"]["uid"]], ["vault", uid.as_str()]);
    assert_eq!(claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap(), 900);
}

#[tokio::test]
async fn service_links_follow_the_namespace_unless_switched_off() {
    let rig = Rig::new().await;
    let linked = rig.create_pod("linked", json!({})).await;
    rig.provider_pod_where(&linked, |pod| variable(pod, "KUBERNETES_SERVICE_PORT").is_some()).await;
    let service = create(&rig.api::<Service>(), "my-db", json!({ "spec": { "ports": [{ "port": 5432 }] } })).await;
    let address = service.spec.unwrap().cluster_ip;
    rig.provider_pod_where(&linked, |pod| variable(pod, "MY_DB_SERVICE_HOST") == address).await;

    let plain = rig.create_pod("plain", json!({ "spec": { "enableServiceLinks": false } })).await;
    let pod = rig.provider_pod_where(&plain, |pod| variable(pod, "KUBERNETES_SERVICE_PORT").is_some()).await;
    assert_eq!(variable(&pod, "MY_DB_SERVICE_HOST"), None);
    rig.api::<Service>().delete("my-db", &Default::default()).await.unwrap();
    rig.provider_pod_where(&linked, |pod| variable(pod, "MY_DB_SERVICE_HOST").is_none()).await;
}
