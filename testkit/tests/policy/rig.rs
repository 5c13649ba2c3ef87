use std::sync::Arc;
use std::time::Duration;

use eni::{Ec2GroupLookup, Vpc};
use k8s_openapi::api::core::v1::{Event, Pod};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, CustomResourceExt};
use provider_core::cloud::Gate;
use provider_core::events::Recorder;
use provider_core::policy::{Policies, PolicySettings, SecurityGroupPolicy};
use provider_core::{Clock, GroupSource};
use serde_json::{Value, json};
use testkit::control_plane::ControlPlane;
use testkit::ec2::{Simulator, account};
use tokio::task::JoinSet;

/// A namespace, and a resolver that looks groups up in a simulator.
pub struct Rig {
    pub client: Client,
    pub namespace: String,
    pub ec2: Simulator,
    pub policies: Policies,
    pub recorder: Recorder,
    pub tasks: JoinSet<()>,
}

impl Rig {
    pub async fn shared() -> Self {
        let rig = Self::on(ControlPlane::shared().await.unwrap()).await;
        rig.install_definition().await;
        rig
    }

    pub async fn on(plane: &ControlPlane) -> Self {
        let (client, namespace) = (plane.client().await.unwrap(), plane.create_namespace().await.unwrap());
        let (ec2, policies) = (Simulator::default(), Policies::new(PolicySettings::default()));
        let recorder = Recorder::new(client.clone(), "test", Clock::default());
        let lookup = Arc::new(Ec2GroupLookup::new(&ec2.client(), Gate::default(), Vpc::Id(account::VPC.into())));
        let mut tasks = JoinSet::new();
        let parts = (policies.clone(), client.clone(), recorder.clone());
        tasks.spawn(async move {
            let (policies, client, recorder) = parts;
            tokio::join!(policies.run(client, Some(lookup)), policies.report(&recorder), recorder.run()).2
        });
        Self { client, namespace, ec2, policies, recorder, tasks }
    }

    pub async fn install_definition(&self) {
        let (definitions, definition) =
            (Api::<CustomResourceDefinition>::all(self.client.clone()), SecurityGroupPolicy::crd());
        let (name, params) = (SecurityGroupPolicy::crd_name(), PatchParams::apply("test"));
        eventually("the definition", async || definitions.patch(name, &params, &Patch::Apply(&definition)).await.ok())
            .await;
        eventually("its API", async || self.api::<SecurityGroupPolicy>().list(&ListParams::default()).await.ok()).await;
    }

    pub fn api<K>(&self) -> Api<K>
    where
        K: kube::Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub async fn apply_policy(&self, name: &str, annotations: Value, spec: Value) {
        let policy = json!({
            "apiVersion": "vpcresources.k8s.aws/v1beta1",
            "kind": "SecurityGroupPolicy",
            "metadata": { "name": name, "annotations": annotations },
            "spec": spec,
        });
        let params = PatchParams::apply("test").validation_strict();
        self.api::<SecurityGroupPolicy>().patch(name, &params, &Patch::Apply(policy)).await.unwrap();
    }

    /// Gives `group` to the pods labelled `app=web`.
    pub async fn give(&self, group: &str) {
        self.apply_policy("web", json!({}), json!({ "podSelector": web(), "securityGroups": { "groupIds": [group] } }))
            .await;
    }

    /// A pod labelled `app=web`, with `patch` laid over it.
    pub fn pod(&self, name: &str, patch: Value) -> Pod {
        let mut pod = json!({
            "metadata": { "name": name, "namespace": self.namespace, "labels": { "app": "web" } },
            "spec": { "containers": [{ "name": "main", "image": "none" }] },
        });
        json_patch::merge(&mut pod, &patch);
        serde_json::from_value(pod).unwrap()
    }

    /// Waits, on the change signal alone, until a pod labelled `app=web` would get `groups`.
    pub async fn gives(&self, groups: &[&str]) {
        let (pod, mut changes) = (self.pod("p", json!({})), self.policies.changes());
        let wait = async {
            while !self.policies.groups_for(&pod).await.is_ok_and(|found| json!(found) == json!(groups)) {
                changes.changed().await.unwrap();
            }
        };
        tokio::time::timeout(TIMEOUT, wait).await.unwrap_or_else(|_| panic!("the pod never got {groups:?}"));
    }

    pub async fn warning(&self, object: &str) -> Event {
        let about = ListParams::default().fields(&format!("type=Warning,involvedObject.name={object}"));
        eventually("a warning", async || self.api::<Event>().list(&about).await.unwrap().items.pop()).await
    }
}

const TIMEOUT: Duration = Duration::from_secs(120);

pub fn web() -> Value {
    json!({ "matchLabels": { "app": "web" } })
}

pub async fn eventually<T>(what: &str, look: impl AsyncFnMut() -> Option<T>) -> T {
    testkit::poll(TIMEOUT, look).await.unwrap_or_else(|| panic!("gave up waiting for {what}"))
}
