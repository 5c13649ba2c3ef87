//! A kubelet with a node and a namespace of its own, and with only the rights that its documentation lists.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Event, Pod};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use kube::api::{DeleteParams, Patch};
use kube::{Api, Client, Resource};
use prometheus_client::registry::Registry;
use provider_core::kubelet::{Kubelet, KubeletHandle, KubeletSettings};
use provider_core::pod::{Placement, PodReport};
use provider_core::{PodUid, VirtualNode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use testkit::control_plane::ControlPlane;
use tokio_util::task::AbortOnDropHandle;

use crate::provider::{FakePod, FakeProvider};

pub trait Object: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned> Object for K {}

pub struct Rig {
    pub admin: Client,
    /// Of both the node and the namespace.
    pub name: String,
    pub provider: Arc<FakeProvider>,
    pub client: Client,
    pub settings: KubeletSettings,
    running: Option<(KubeletHandle, AbortOnDropHandle<()>)>,
}

impl Rig {
    pub async fn new() -> Self {
        let mut rig = Self::stopped(ControlPlane::shared().await.unwrap()).await;
        rig.start([10, 0, 0, 1]).await;
        rig
    }

    pub async fn stopped(plane: &ControlPlane) -> Self {
        let (admin, name) = (plane.client().await.unwrap(), plane.create_namespace().await.unwrap());
        let rules = [
            ("", "nodes", "get list watch create patch"),
            ("", "nodes/status pods/status", "patch"),
            ("coordination.k8s.io", "leases", "create patch"),
            ("", "events", "create patch"),
            ("", "pods", "get list watch delete"),
            ("", "configmaps secrets services", "list watch"),
            ("", "serviceaccounts/token", "create"),
        ];
        let words = |text: &str| text.split(' ').map(String::from).collect::<Vec<_>>();
        let rules = rules.map(
            |(group, kinds, verbs)| json!({ "apiGroups": [group], "resources": words(kinds), "verbs": words(verbs) }),
        );
        create(&Api::<ClusterRole>::all(admin.clone()), &name, json!({ "rules": rules })).await;
        let binding = json!({
            "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name },
            "subjects": [{ "kind": "ServiceAccount", "namespace": name, "name": "default" }],
        });
        create(&Api::<ClusterRoleBinding>::all(admin.clone()), &name, binding).await;
        let mut config = plane.config().await.unwrap();
        config.auth_info = Default::default();
        config.auth_info.token = Some(plane.token(&name, "default").await.unwrap().into());
        Self {
            admin,
            name,
            provider: Arc::default(),
            client: config.try_into().unwrap(),
            settings: KubeletSettings::default(),
            running: None,
        }
    }

    pub async fn start(&mut self, address: [u8; 4]) {
        self.stop().await;
        let kubelet = Kubelet::new(self.client.clone(), self.provider.clone(), self.settings.clone())
            .node(VirtualNode::new(&self.name))
            .address(address.into());
        self.running = Some((kubelet.handle(), AbortOnDropHandle::new(tokio::spawn(kubelet.run()))));
        until("the kubelet has synced", async || self.handle().is_synced()).await;
    }

    pub async fn stop(&mut self) {
        if let Some((_, task)) = self.running.take() {
            task.abort();
            assert!(task.await.unwrap_err().is_cancelled());
        }
    }

    pub fn handle(&self) -> &KubeletHandle {
        &self.running.as_ref().unwrap().0
    }

    /// The UID of the pod of this name that the kubelet has.
    pub fn kubelet_pod(&self, name: &str) -> Option<PodUid> {
        let pods = self.handle().pods(&self.name);
        pods.iter().find(|pod| pod.metadata.name.as_deref() == Some(name)).map(|pod| PodUid::of(pod).unwrap())
    }

    pub fn metric(&self, name: &str) -> u64 {
        let (mut registry, mut text) = (Registry::default(), String::new());
        self.handle().register_metrics(&mut registry);
        prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
        text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap()
    }

    pub fn api<K: Object + Resource<Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.admin.clone(), &self.name)
    }

    /// Creates a pod with the container `a`, with `extra` laid over it.
    pub async fn create_pod(&self, name: &str, extra: Value) -> PodUid {
        let mut pod = json!({ "spec": { "nodeName": self.name, "containers": [{ "name": "a", "image": "img" }] } });
        json_patch::merge(&mut pod, &extra);
        PodUid::of(&create(&self.api(), name, pod).await).unwrap()
    }

    pub async fn run_pod(&self, name: &str, extra: Value) -> PodUid {
        let uid = self.create_pod(name, extra).await;
        self.provider_pod_where(&uid, |_| true).await;
        self.provider.report(&uid, |report| {
            place(report, "m1");
            set_state(report, json!({ "running": { "startedAt": "2001-02-03T04:05:06.789Z" } }));
        });
        self.pod_where(name, is_ready).await;
        uid
    }

    pub fn finish(&self, uid: &PodUid, code: i32) {
        self.provider.report(uid, |report| {
            set_state(report, json!({ "terminated": { "exitCode": code } }));
            report.finished = true;
        });
    }

    pub async fn delete_pod(&self, name: &str, grace: u32) {
        self.api::<Pod>().delete(name, &DeleteParams::default().grace_period(grace)).await.unwrap();
    }

    pub async fn pod_where(&self, name: &str, holds: impl Fn(&Value) -> bool) -> Value {
        object_where(&self.api::<Pod>(), name, holds).await
    }

    pub async fn provider_pod_where(&self, uid: &PodUid, holds: impl Fn(&FakePod) -> bool) -> FakePod {
        until("the provider has the expected pod", async || self.provider.pod(uid).is_some_and(|pod| holds(&pod)))
            .await;
        self.provider.pod(uid).unwrap()
    }

    pub async fn forgotten(&self, uid: &PodUid) {
        until("the provider has forgotten the pod", async || self.provider.pod(uid).is_none()).await;
    }

    pub async fn event(&self, reason: &str, count: i32) -> Event {
        let mut found = None;
        until(reason, async || {
            let mut events = self.api::<Event>().list(&Default::default()).await.unwrap().into_iter();
            found = events.find(|event| event.reason.as_deref() == Some(reason) && event.count == Some(count));
            found.is_some()
        })
        .await;
        found.unwrap()
    }
}

pub fn place(report: &mut PodReport, machine: &str) {
    report.placement = Some(Placement { id: machine.into(), replaces: None });
    report.ip = Some([10, 0, 0, 7].into());
    report.annotations.insert("example.com/machine".into(), machine.into());
}

pub fn set_state(report: &mut PodReport, state: Value) {
    report.containers = vec![serde_json::from_value(json!({ "name": "a", "ready": true, "state": state })).unwrap()];
}

pub fn condition<'a>(object: &'a Value, type_: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == type_).map_or(&Value::Null, |condition| &condition["status"])
}

pub fn is_ready(object: &Value) -> bool {
    condition(object, "Ready") == "True"
}

pub async fn create<K: Object>(api: &Api<K>, name: &str, mut object: Value) -> K {
    object["metadata"]["name"] = name.into();
    api.create(&Default::default(), &serde_json::from_value(object).unwrap()).await.unwrap()
}

pub async fn patch<K: Object>(api: &Api<K>, name: &str, change: Value) {
    let (params, is_status) = (Default::default(), change.get("status").is_some());
    let change = Patch::Strategic(change);
    if is_status { api.patch_status(name, &params, &change).await } else { api.patch(name, &params, &change).await }
        .unwrap();
}

/// Waits for the object to meet a condition. One that does not exist is `null`.
pub async fn object_where<K: Object>(api: &Api<K>, name: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let mut object = Value::Null;
    let is_met = eventually(async || {
        object = json!(api.get_opt(name).await.unwrap());
        holds(&object)
    })
    .await;
    assert!(is_met, "timed out with {object:#}");
    object
}

pub async fn until(what: &str, holds: impl AsyncFnMut() -> bool) {
    assert!(eventually(holds).await, "timed out waiting until {what}");
}

async fn eventually(mut holds: impl AsyncFnMut() -> bool) -> bool {
    testkit::poll(Duration::from_secs(90), async || holds().await.then_some(())).await.is_some()
}
