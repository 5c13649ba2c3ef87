//! Caches, their start and their stop.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Event, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::Ingress;
use kube::ResourceExt;
use kube::core::Selector;
use parking_lot::Mutex;
use provider_core::PodUid;
use provider_core::cluster::{ClusterContext, ClusterError, ClusterIdentity, KubeContext, PodChange, PodNotification};
use serde_json::{Value, json};
use testkit::control_plane::ControlPlane;

use crate::support::{TestNamespace, managed, names, object, pod, started, until, with_request_hook};

const ASSOCIATION: [&str; 3] = ["job", "queue", "number"];

#[tokio::test]
async fn reads_work_from_the_start_until_the_stop() {
    let namespace = TestNamespace::new().await;
    namespace.create(pod("ours", json!({"managed": "yes"}))).await;
    namespace.create(pod("theirs", json!({}))).await;
    namespace.add_node("a", true, json!({})).await;
    let context = namespace.context().nodes().all_pods().managed_pods(managed()).build();
    assert_eq!(context.identity(), &ClusterIdentity::new("east", "cpu"));
    assert!(matches!(context.all_pods(), Err(ClusterError::NotRunning)));

    context.start().await.unwrap();
    assert_eq!(names(context.all_pods().unwrap()), ["ours", "theirs"]);
    assert_eq!(names(context.active_managed_pods().unwrap()), ["ours"]);
    assert!(names(context.nodes().unwrap()).contains(&namespace.node_name("a")));
    assert_eq!(context.node(&namespace.node_name("a")).unwrap().unwrap().name_any(), namespace.node_name("a"));
    assert_eq!(context.node(&namespace.node_name("absent")).unwrap(), None);

    let mut changes = context.watch_pods().unwrap();
    context.stop().await;
    assert_eq!(changes.next().await, None);
    assert!(matches!(context.nodes(), Err(ClusterError::NotRunning)));
    assert!(matches!(context.start().await, Err(ClusterError::NotRunning)));
}

#[tokio::test]
async fn only_the_caches_that_were_asked_for_cost_anything() {
    let (namespace, requests) = (TestNamespace::new().await, Arc::new(Mutex::new(BTreeSet::new())));
    let log = requests.clone();
    let client = with_request_hook(&namespace.client, move |request| {
        log.lock().insert(request);
        async {}
    });
    let context = KubeContext::builder(client, ClusterIdentity::new("east", "cpu")).managed_pods(managed());
    let context = started(context).await;
    until("it watches", async || requests.lock().len() == 2).await;
    for request in requests.lock().iter() {
        assert!(request.starts_with("GET /api/v1/pods?") && request.contains("labelSelector=managed"), "{request}");
    }
    assert!(matches!(context.nodes(), Err(ClusterError::NotCached("nodes"))));
    assert!(matches!(context.node("a"), Err(ClusterError::NotCached("nodes"))));
    assert!(matches!(context.all_pods(), Err(ClusterError::NotCached("all_pods"))));
}

#[tokio::test]
async fn a_start_that_times_out_says_why() {
    let (namespace, plane) = (TestNamespace::new().await, ControlPlane::shared().await.unwrap());
    let mut config = plane.config().await.unwrap();
    config.auth_info.impersonate = Some("nobody".into());
    let context = namespace.context_through(config.try_into().unwrap()).nodes();
    let context = context.sync_timeout(Duration::from_millis(200)).build();
    let expected = r#"User "nobody" cannot list resource "nodes""#;
    until("it names the refusal", async || context.start().await.unwrap_err().to_string().contains(expected)).await;
    assert!(matches!(context.nodes(), Err(ClusterError::NotRunning)));
}

#[tokio::test]
async fn the_stream_tells_a_pods_life() {
    let namespace = TestNamespace::new().await;
    let context = started(namespace.context().managed_pods(managed())).await;
    let mut changes = context.watch_pods().unwrap();
    namespace.create(pod("theirs", json!({}))).await;
    let created = namespace.create(pod("p", json!({"managed": "yes"}))).await;
    context.annotate_pod(&created, [("note".into(), "one".into())].into()).await.unwrap();
    namespace.force_delete("p").await;
    assert!(matches!(changes.next().await, Some(PodChange::Added(pod)) if pod.uid() == created.uid()));
    assert!(matches!(changes.next().await, Some(PodChange::Updated(pod)) if pod.annotations()["note"] == "one"));
    while !matches!(changes.next().await.unwrap(), PodChange::Deleted(_)) {}
    assert!(context.managed_pods().unwrap().is_empty());
}

#[tokio::test]
async fn a_subscription_replays_existing_pods_and_gives_the_old_pod_with_an_update() {
    let namespace = TestNamespace::new().await;
    let created = namespace.create(pod("p", json!({"managed": "yes"}))).await;
    let context = namespace.context().managed_pods(managed()).build();
    let before_start = context.subscribe_pods().unwrap();
    context.start().await.unwrap();
    let mut subscriptions = [before_start, context.subscribe_pods().unwrap()];
    context.annotate_pod(&created, [("note".into(), "one".into())].into()).await.unwrap();
    for pods in &mut subscriptions {
        let Some(PodNotification::Added(existing)) = pods.next().await else { panic!("the pod was not replayed") };
        let Some(PodNotification::Updated { old, new }) = pods.next().await else { panic!("no update") };
        assert_eq!((existing.uid(), &old), (created.uid(), &existing));
        assert_eq!((old.annotations().get("note"), new.annotations()["note"].as_str()), (None, "one"));
    }
    context.stop().await;
    assert_eq!(subscriptions[0].next().await, None);
}

#[tokio::test]
async fn events_are_found_by_uid() {
    let namespace = TestNamespace::new().await;
    let context = started(namespace.context().pod_events()).await;
    for (name, uid) in [("earlier", "1"), ("first", "2"), ("second", "2")] {
        let about = json!({"kind": "Pod", "namespace": namespace.name, "name": "p", "uid": uid});
        namespace.create::<Event>(object(json!({"metadata": {"name": name}, "involvedObject": about}))).await;
    }
    let uid: PodUid = "2".parse().unwrap();
    until("both show", async || names(context.pod_events(&uid).unwrap()) == ["first", "second"]).await;
}

#[tokio::test]
async fn services_and_ingresses_belong_to_a_pod_by_all_its_labels() {
    let namespace = TestNamespace::new().await;
    let context = started(namespace.context().services(ASSOCIATION).ingresses(ASSOCIATION)).await;
    let labels = |number| json!({"job": "j", "queue": "q", "number": number});
    let service = |name: &str, labels: Value| -> Service {
        object(json!({"metadata": {"name": name, "labels": labels}, "spec": {"clusterIP": "None"}}))
    };
    context.submit_service(service("sibling", labels("1"))).await.unwrap();
    context.submit_service(service("partial", json!({"job": "j"}))).await.unwrap();
    let first = context.submit_service(service("own", labels("0"))).await.unwrap();
    let spec = json!({"defaultBackend": {"service": {"name": "own", "port": {"number": 80}}}});
    let ingress: Ingress = object(json!({"metadata": {"name": "door", "labels": labels("0")}, "spec": spec}));
    let ingress = context.submit_ingress(ingress).await.unwrap();

    let mut job = pod("p", labels("0"));
    let belonging = |pod| [names(context.services(pod).unwrap()), names(context.ingresses(pod).unwrap())].concat();
    until("they show", async || belonging(&job) == ["own", "door"]).await;
    let mut elsewhere = job.clone();
    elsewhere.metadata.namespace = Some("default".into());
    assert!(belonging(&elsewhere).is_empty());

    for _ in 0..2 {
        context.delete_service(&first).await.unwrap();
        context.delete_ingress(&ingress).await.unwrap();
    }
    until("they have gone", async || belonging(&job).is_empty()).await;
    context.submit_service(service("own", labels("0"))).await.unwrap();
    context.delete_service(&first).await.unwrap();
    assert!(namespace.api::<Service>().get_opt("own").await.unwrap().is_some());

    job.labels_mut().retain(|label, _| label == "queue");
    let error = context.services(&job).unwrap_err().to_string();
    assert_eq!(error, format!("pod {}/p lacks the association labels job, number", namespace.name));
}

#[tokio::test]
async fn endpoint_slices_are_found_by_label() {
    let namespace = TestNamespace::new().await;
    let context = started(namespace.context().endpoint_slices()).await;
    for name in ["db", "web"] {
        let metadata = json!({"name": name, "labels": {"app": name}});
        namespace
            .create::<EndpointSlice>(object(json!({"metadata": metadata, "addressType": "IPv4", "endpoints": []})))
            .await;
    }
    let web = Selector::from_iter([("app", "web")]);
    until("it shows", async || names(context.endpoint_slices(&namespace.name, &web).unwrap()) == ["web"]).await;
    assert!(context.endpoint_slices("default", &web).unwrap().is_empty());
}
