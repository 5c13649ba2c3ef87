//! One test's account, nodes, pods and controller.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use eni::branch::{BranchController, BranchHandle, BranchSettings, Installation, Owner};
use eni::ec2::SdkEc2;
use eni::vpc_cni::{CniNode, EniConfig};
use eni::{POD_ENI_ANNOTATION, POD_ENI_RESOURCE};
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::runtime::wait::{await_condition, conditions};
use kube::{Api, Client, CustomResourceExt, ResourceExt};
use provider_core::cloud::Gate;
use provider_core::events::Recorder;
use provider_core::{BoxError, Clock, GroupSource, HumanDuration, SecurityGroupId};
use serde_json::{Value, json};
use testkit::control_plane::ControlPlane;
use testkit::ec2::{Instance, InstanceSeed, Interface, Simulator, account};
use testkit::sandbox::audit::Audit;
use testkit::workers;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::relay::{self, Faults};

const TIMEOUT: Duration = Duration::from_secs(120);

/// Gives every pod the same groups.
pub struct Groups(watch::Sender<()>, parking_lot::Mutex<Vec<SecurityGroupId>>);

impl Groups {
    pub fn set(&self, ids: &[&str]) {
        *self.1.lock() = ids.iter().map(|id| id.parse().unwrap()).collect();
        self.0.send_replace(());
    }
}

#[async_trait]
impl GroupSource for Groups {
    async fn groups_for(&self, pod: &Pod) -> Result<Vec<SecurityGroupId>, BoxError> {
        let has_branch = pod.annotations().contains_key(POD_ENI_ANNOTATION);
        assert!(has_branch || pod.status.is_some(), "a source catches up only for a pod that it sees to be Pending");
        Ok(self.1.lock().clone())
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.0.subscribe()
    }
}

pub struct Running {
    pub handle: BranchHandle,
    task: AbortOnDropHandle<()>,
}

impl Running {
    pub async fn kill(self) {
        self.task.abort();
        assert!(self.task.await.unwrap_err().is_cancelled());
    }
}

pub struct World {
    pub ec2: Simulator,
    pub client: Client,
    pub groups: Arc<Groups>,
    pub faults: Arc<Faults>,
    pub settings: BranchSettings,
    /// The namespace, and the start of each node's name.
    pub name: String,
}

impl World {
    pub async fn new() -> Self {
        let plane = ControlPlane::shared().await.unwrap();
        let client = plane.client().await.unwrap();
        let definitions = Api::<CustomResourceDefinition>::all(client.clone());
        for crd in [CniNode::crd(), EniConfig::crd()] {
            // Another test may have been first.
            let _ = definitions.create(&Default::default(), &crd).await;
            await_condition(definitions.clone(), &crd.name_any(), conditions::is_crd_established()).await.unwrap();
        }
        let mut settings = BranchSettings::default();
        let moment = HumanDuration(Duration::from_millis(300));
        (settings.cool_down, settings.deleted_node_delay) = (moment, moment);
        (settings.reconcile_interval, settings.sweep_interval) =
            (HumanDuration::from_secs(3600), HumanDuration::from_secs(3600));
        let groups = Arc::new(Groups(watch::Sender::new(()), Default::default()));
        groups.set(&[account::GROUP_WEB]);
        let name = plane.create_namespace().await.unwrap();
        Self { ec2: Simulator::default(), client, groups, faults: Arc::default(), settings, name }
    }

    pub fn own_client(&self) -> Client {
        relay::client(self.client.clone(), self.name.clone(), self.faults.clone())
    }

    pub fn start(&self) -> Running {
        self.start_with(|controller| controller)
    }

    pub fn start_with(&self, extend: impl FnOnce(BranchController) -> BranchController) -> Running {
        let client = self.own_client();
        let (clock, settings) = (Clock::default(), self.settings.clone());
        let recorder = Recorder::new(client.clone(), "solopod", clock);
        let controller =
            BranchController::new(client, self.sdk(), self.groups.clone(), recorder.clone(), clock, owner(), settings);
        let (handle, controller) = (controller.handle(), extend(controller));
        let task = tokio::spawn(async move {
            tokio::join!(controller.run(), recorder.run());
        });
        Running { handle, task: AbortOnDropHandle::new(task) }
    }

    pub fn installation(&self) -> Installation {
        Installation::new(self.sdk(), owner())
    }

    fn sdk(&self) -> Arc<SdkEc2> {
        Arc::new(SdkEc2::new(&self.ec2.client(), Gate::default()))
    }

    pub fn node_name(&self, short: &str) -> String {
        format!("{}-{short}", self.name)
    }

    /// A managed node with nine slots.
    pub async fn add_node(&self, short: &str) -> Instance {
        self.add_node_with(short, "m5.large", json!({})).await
    }

    pub async fn add_node_with(&self, short: &str, instance_type: &str, patch: Value) -> Instance {
        let instance = self.ec2.add_instance(InstanceSeed::new(instance_type)).unwrap();
        let mut node = workers::node(&self.node_name(short), &instance);
        node["metadata"]["labels"]["test"] = json!(self.name);
        json_patch::merge(&mut node, &patch);
        workers::register(&self.client, node).await.unwrap();
        instance
    }

    pub fn nodes(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }

    pub async fn patch_node(&self, short: &str, patch: Value) {
        let (name, params, change) = (self.node_name(short), PatchParams::default(), Patch::Merge(&patch));
        match patch.get("status") {
            Some(_) => self.nodes().patch_status(&name, &params, &change).await.unwrap(),
            None => self.nodes().patch(&name, &params, &change).await.unwrap(),
        };
    }

    pub async fn capacity(&self, short: &str) -> Value {
        json!(self.nodes().get(&self.node_name(short)).await.unwrap().status)["capacity"][POD_ENI_RESOURCE].clone()
    }

    pub async fn await_capacity(&self, short: &str, expected: Value) {
        self.until("the capacity", async || self.capacity(short).await, |found| *found == expected).await;
    }

    pub fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.name)
    }

    pub async fn add_pod(&self, name: &str, node: &str, branches: u32) {
        self.add_pod_requesting(name, node, POD_ENI_RESOURCE, branches).await;
    }

    pub async fn add_pod_requesting(&self, name: &str, node: &str, resource: &str, count: u32) {
        let resources = json!({"limits": {resource: count.to_string()}});
        let pod = json!({
            "metadata": {"name": name, "labels": {"test": self.name}},
            "spec": {"nodeName": self.node_name(node), "containers": [{"name": "a", "image": "a", "resources": resources}]},
        });
        self.pods().create(&Default::default(), &serde_json::from_value(pod).unwrap()).await.unwrap();
    }

    /// Adds a pod with one branch, and gives that branch's id.
    pub async fn run_pod(&self, name: &str, node: &str) -> String {
        self.add_pod(name, node, 1).await;
        self.entries(name).await[0]["eniId"].as_str().unwrap().to_owned()
    }

    pub async fn delete_pod(&self, name: &str) {
        self.pods().delete(name, &DeleteParams::default().grace_period(0)).await.unwrap();
    }

    pub async fn annotate(&self, name: &str, text: &str) {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {POD_ENI_ANNOTATION: text}}}));
        self.pods().patch(name, &Default::default(), &patch).await.unwrap();
    }

    pub async fn annotation(&self, pod: &str) -> Option<String> {
        self.pods().get(pod).await.unwrap().annotations().get(POD_ENI_ANNOTATION).cloned()
    }

    /// Waits for a pod's annotation.
    pub async fn entries(&self, pod: &str) -> Vec<Value> {
        let text = self.until("an annotation", async || self.annotation(pod).await, Option::is_some);
        serde_json::from_str(&text.await.unwrap()).unwrap()
    }

    /// Waits for an event about a pod, or a node by its short name, and gives its type and message.
    pub async fn event(&self, object: &str, reason: &str) -> String {
        let look = async || {
            let only = kube::api::ListParams::default().fields(&format!("reason={reason}"));
            let events = Api::<Event>::all(self.client.clone()).list(&only).await.unwrap();
            events.into_iter().find(|event| match &event.involved_object.namespace {
                Some(namespace) => *namespace == self.name && event.involved_object.name.as_deref() == Some(object),
                None => event.involved_object.name == Some(self.node_name(object)),
            })
        };
        let event = self.until(&format!("{reason} on {object}"), look, Option::is_some).await.unwrap();
        format!("{}: {}", event.type_.unwrap(), event.message.unwrap())
    }

    /// The interfaces that the controller made as `trunk` or `branch`.
    pub fn made(&self, role: &str) -> Vec<Interface> {
        let all = self.ec2.snapshot();
        let is_ours =
            |it: &&Interface| it.description == format!("aws-k8s-{role}-eni") && !all.foreign.contains(&it.id);
        all.interfaces.values().filter(is_ours).cloned().collect()
    }

    pub fn exists(&self, interface: &str) -> bool {
        self.ec2.snapshot().interfaces.contains_key(interface)
    }

    pub async fn await_calls(&self, action: &str, count: u64) {
        self.until(action, async || self.ec2.call_count(action), |calls| *calls >= count).await;
    }

    pub async fn await_clean_audit(&self) {
        let audit = async || {
            let (account, writes) = (self.ec2.snapshot(), self.ec2.foreign_writes());
            let pods = self.pods().list(&Default::default()).await.unwrap().items;
            Audit::new(&account, &pods).foreign_writes(&writes).findings()
        };
        self.until("a clean audit", audit, Vec::is_empty).await;
        let unlisted: Vec<_> =
            self.ec2.call_counts().into_keys().filter(|it| !eni::ec2::ACTIONS.contains(&&**it)).collect();
        assert_eq!(unlisted, [""; 0]);
    }

    pub async fn until<T: Debug>(&self, what: &str, mut look: impl AsyncFnMut() -> T, holds: impl Fn(&T) -> bool) -> T {
        let mut last = None;
        let found = testkit::poll(TIMEOUT, async || {
            last = Some(look().await);
            last.take_if(|seen| holds(seen))
        });
        let found = found.await;
        let failed = self.ec2.calls().into_iter().filter_map(|call| Some((call.action, call.error?))).take(20);
        found.unwrap_or_else(|| panic!("gave up on {what}: {last:?}; {:?}", failed.collect::<Vec<_>>()))
    }
}

fn owner() -> Owner {
    Owner::new("test", "solopod")
}
