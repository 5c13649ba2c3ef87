//! A namespace of one's own, and ways to fill and watch it.

use std::process::Output;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::rbac::v1::RoleBinding;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::client::Body;
use kube::core::Selector;
use kube::{Api, Client, Resource, ResourceExt};
use provider_core::cluster::{ClusterContext, ClusterIdentity, KubeContext, KubeContextBuilder, Owner};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use testkit::control_plane::ControlPlane;

pub const TIMEOUT: Duration = Duration::from_secs(120);

pub fn object<K: DeserializeOwned>(json: Value) -> K {
    serde_json::from_value(json).unwrap()
}

/// A pod on a node that has no kubelet, so that it stays when it is deleted gracefully.
pub fn pod(name: &str, labels: Value) -> Pod {
    let containers = json!([{"name": "main", "image": "none"}]);
    let spec = json!({"nodeName": "nowhere", "terminationGracePeriodSeconds": 600, "containers": containers});
    object(json!({"metadata": {"name": name, "labels": labels}, "spec": spec}))
}

pub fn managed() -> Selector {
    Selector::from_iter([("managed", "yes")])
}

pub fn names<K: Resource>(objects: Vec<Arc<K>>) -> Vec<String> {
    objects.iter().map(|object| object.name_any()).collect()
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    assert!(
        testkit::poll(TIMEOUT, async || holds().await.then_some(())).await.is_some(),
        "gave up waiting until {what}"
    );
}

pub async fn started(builder: KubeContextBuilder) -> KubeContext {
    let context = builder.build();
    context.start().await.unwrap();
    context
}

/// A client that awaits `hook` with each request's method and URI before it passes the request on.
pub fn with_request_hook<F>(client: &Client, hook: impl Fn(String) -> F + Send + 'static) -> Client
where
    F: Future<Output = ()> + Send + 'static,
{
    let client = client.clone();
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let (client, hooked) = (client.clone(), hook(format!("{} {}", request.method(), request.uri())));
        async move {
            hooked.await;
            client.send(request).await
        }
    });
    Client::new(service, "default")
}

#[derive(Clone)]
pub struct TestNamespace {
    pub client: Client,
    pub name: String,
    kubeconfig: std::path::PathBuf,
}

impl TestNamespace {
    pub async fn new() -> Self {
        Self::on(ControlPlane::shared().await.unwrap()).await
    }

    pub async fn on(plane: &ControlPlane) -> Self {
        let (client, name) = (plane.client().await.unwrap(), plane.create_namespace().await.unwrap());
        Self { client, name, kubeconfig: plane.kubeconfig() }
    }

    pub fn context(&self) -> KubeContextBuilder {
        self.context_through(self.client.clone())
    }

    pub fn context_through(&self, client: Client) -> KubeContextBuilder {
        KubeContext::builder(client, ClusterIdentity::new("east", "cpu")).namespace(&self.name)
    }

    pub fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.name)
    }

    pub async fn create<K>(&self, object: K) -> K
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + std::fmt::Debug + serde::Serialize + DeserializeOwned,
    {
        self.api().create(&PostParams::default(), &object).await.unwrap()
    }

    pub async fn pod(&self, name: &str) -> Option<Pod> {
        self.api().get_opt(name).await.unwrap()
    }

    pub async fn patch_pod(&self, name: &str, patch: Value) {
        self.api::<Pod>().patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.unwrap();
    }

    pub async fn force_delete(&self, name: &str) {
        self.api::<Pod>().delete(name, &DeleteParams::default().grace_period(0)).await.unwrap();
    }

    /// Lets a `User` or a `Group` do anything in this namespace, and waits until that has taken effect.
    pub async fn grant_admin(&self, kind: &str, name: &str) {
        let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"});
        let subjects = json!([{"kind": kind, "name": name}]);
        self.create::<RoleBinding>(object(json!({"metadata": {"name": name}, "roleRef": role, "subjects": subjects})))
            .await;
        let owner = if kind == "User" { Owner::new(name) } else { Owner::new("anyone").group(name) };
        let (context, invalid) = (self.context().build(), object::<Pod>(json!({"metadata": {"name": "invalid"}})));
        let refusal = async || context.submit_pod(invalid.clone(), &owner).await.unwrap_err().status_code();
        until("the binding counts", async || refusal().await == Some(422)).await;
    }

    /// Selects the nodes of [`Self::add_node`].
    pub fn node_selector(&self) -> String {
        format!("test={}", self.name)
    }

    pub fn node_name(&self, name: &str) -> String {
        format!("{}-{name}", self.name)
    }

    pub async fn add_node(&self, name: &str, is_ready: bool, more: Value) -> Node {
        let metadata = json!({"name": self.node_name(name), "labels": {"test": self.name}});
        let mut node = json!({"metadata": metadata, "status": readiness(is_ready)});
        json_patch::merge(&mut node, &more);
        Api::all(self.client.clone()).create(&PostParams::default(), &object(node)).await.unwrap()
    }

    pub async fn set_ready(&self, name: &str, is_ready: bool) {
        let (nodes, patch) = (Api::<Node>::all(self.client.clone()), json!({"status": readiness(is_ready)}));
        nodes.patch_status(&self.node_name(name), &PatchParams::default(), &Patch::Merge(patch)).await.unwrap();
    }

    pub async fn remove_node(&self, name: &str) {
        Api::<Node>::all(self.client.clone()).delete(&self.node_name(name), &DeleteParams::default()).await.unwrap();
    }

    /// `node-agent nodes …` on this namespace's nodes, with nothing of the machine's environment.
    pub fn nodes_command(&self, arguments: &str) -> tokio::process::Command {
        let mut command = tokio::process::Command::new(testkit::tools::find_own("node-agent").unwrap());
        command.env_clear().env("AWS_EC2_METADATA_DISABLED", "true").kill_on_drop(true);
        command.arg("nodes").args(arguments.split(' ')).args(["--selector", &self.node_selector()]);
        command.arg("--kubeconfig").arg(&self.kubeconfig);
        command
    }
}

/// Whether it succeeded, its standard output and its standard error.
pub async fn outcome(command: &mut tokio::process::Command) -> (bool, String, String) {
    let Output { status, stdout, stderr } = command.output().await.unwrap();
    (status.success(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

fn readiness(is_ready: bool) -> Value {
    json!({"conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]})
}
