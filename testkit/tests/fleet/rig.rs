//! A fleet with a simulated EC2, and fakes for the agents and the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use compute::agent::{Agent, AgentError, Agents, MockAgent};
use compute::archive::LogArchive;
use compute::class::{Classes, InstanceClass, InstanceClassStatus};
use compute::cost::AwsPriceList;
use compute::ec2::SdkEc2;
use compute::fleet::{Cluster, Fleet, FleetParts, FleetSettings, InstancePhase, PodRecord};
use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use provider_core::pod::{Cause, PodEvent};
use provider_core::{
    BoxError, Clock, ComputeError, ComputeManager, GroupSource, InstanceId, Presence, Progress, SecurityGroupId,
    VirtualNode,
};
use serde_json::{Value, json};
use testkit::ec2::account::{GROUP_AGENT, IMAGE_X86_64, SUBNETS};
use testkit::ec2::{Instance, InstanceState, Settings, Simulator};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use vm_agent_proto::v1::Description;

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_mins(1);
pub const HOUR: Duration = Duration::from_hours(1);

/// What stands around the fleet, and outlives a restart.
#[derive(Default)]
pub struct World {
    pub ec2: Simulator,
    pub agents: Arc<Mutex<AgentStates>>,
    classes: watch::Sender<Classes>,
    statuses: Mutex<BTreeMap<String, InstanceClassStatus>>,
    /// What the watch shows before the next write of a status is answered.
    pub overtaking_status: Mutex<Option<InstanceClassStatus>>,
    pods: Mutex<BTreeMap<String, PodRecord>>,
    /// The groups that policies give to all pods; `None` while they cannot be told.
    pub policy: watch::Sender<Option<Vec<&'static str>>>,
    policy_changes: watch::Sender<()>,
    /// Fleets that join from now on know prices, and keep their records here.
    pub archive: OnceLock<LogArchive>,
    /// The events of running pods.
    events: Mutex<Vec<Cause>>,
}

#[derive(Default)]
pub struct AgentStates {
    pub by_instance: BTreeMap<String, Description>,
    /// Instances and images whose agents do not answer.
    pub silent: BTreeSet<String>,
    pub refuse_claims: bool,
}

#[async_trait]
impl Agents for World {
    async fn bootstrap(&self, id: &InstanceId, address: SocketAddr) -> Result<Description, AgentError> {
        let mut agents = self.agents.lock();
        let is_up = self.ec2.instance(id.as_str()).is_some_and(|it| {
            let is_silent = agents.silent.contains(&it.id) || agents.silent.contains(&it.image_id);
            it.state == InstanceState::Running && it.private_ip == address.ip() && !is_silent
        });
        let description = is_up.then(|| agents.by_instance.entry(id.to_string()).or_default().clone());
        description.ok_or_else(|| AgentError::Unreachable("no route".into()))
    }

    fn agent(&self, id: &InstanceId, _: SocketAddr) -> Arc<dyn Agent> {
        let mut agent = MockAgent::new();
        let (agents, name) = (self.agents.clone(), id.to_string());
        agent.expect_claim().returning(move |pod| {
            let mut agents = agents.lock();
            if agents.refuse_claims || agents.silent.contains(&name) {
                return Err(AgentError::Unreachable("no route".into()));
            }
            let claim = &mut agents.by_instance.entry(name.clone()).or_default().pod_uid;
            if claim.is_empty() {
                *claim = pod.to_string();
            }
            if claim == pod.as_str() { Ok(()) } else { Err(AgentError::Taken) }
        });
        let (agents, name) = (self.agents.clone(), id.to_string());
        agent.expect_pull_images().returning(move |images| {
            if images.iter().any(|image| image == "missing") {
                return Err(AgentError::Failed("no such image".into()));
            }
            agents.lock().by_instance.entry(name.clone()).or_default().pulled_images = images;
            Ok(())
        });
        Arc::new(agent)
    }
}

#[async_trait]
impl Cluster for World {
    fn watch_classes(&self) -> BoxStream<'static, Result<Classes, BoxError>> {
        tokio_stream::wrappers::WatchStream::new(self.classes.subscribe()).map(Ok).boxed()
    }

    async fn write_class_status(&self, class: &str, status: &InstanceClassStatus) -> Result<(), BoxError> {
        self.statuses.lock().insert(class.into(), status.clone());
        let overtaking = self.overtaking_status.lock().take();
        if overtaking.is_some() {
            self.classes.send_modify(|all| all.get_mut(class).unwrap().as_mut().unwrap().status = overtaking);
            sleep(SECOND / 10).await;
        }
        Ok(())
    }

    async fn list_pods(&self, _: &str) -> Result<Vec<PodRecord>, BoxError> {
        Ok(self.pods.lock().values().cloned().collect())
    }
}

#[async_trait]
impl GroupSource for World {
    async fn groups_for(&self, _: &Pod) -> Result<Vec<SecurityGroupId>, BoxError> {
        let groups = self.policy.borrow().clone().ok_or("policies are not listed yet")?;
        Ok(groups.into_iter().map(str::parse).collect::<Result<_, _>>()?)
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.policy_changes.subscribe()
    }
}

pub struct Rig {
    pub world: Arc<World>,
    pub ec2: Simulator,
    pub fleet: Fleet,
    pub settings: FleetSettings,
    running: AbortOnDropHandle<()>,
}

pub fn settings() -> FleetSettings {
    let mut node = VirtualNode::new("node");
    node.subnets = SUBNETS.map(|id| id.parse().unwrap()).into();
    let mut settings = FleetSettings::new("test", vec![node]);
    settings.kubernetes_version = Some("1.34".into());
    settings.agent.security_group = GROUP_AGENT.parse().ok();
    settings
}

pub fn pod(name: &str, annotations: Value, requests: Value) -> Pod {
    let pod = json!({
        "metadata": {"name": name, "namespace": "team", "uid": name, "annotations": annotations},
        "spec": {"nodeName": "node", "containers": [{"name": "main", "resources": {"requests": requests}}]},
    });
    serde_json::from_value(pod).unwrap()
}

pub fn plain(name: &str) -> Pod {
    pod(name, json!({}), json!({}))
}

/// Waits, in steps that grow with the wait, for at most two days.
pub async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    assert!(testkit::poll(48 * HOUR, async || holds().then_some(())).await.is_some(), "waited in vain until {what}");
}

impl Rig {
    /// With EC2's throttles, a boot of three seconds, and a default class with these fields.
    pub fn new(class: Value) -> Self {
        Self::with(settings(), class)
    }

    pub fn with(settings: FleetSettings, class: Value) -> Self {
        let world = Arc::new(World { ec2: Simulator::new(Settings::realistic()), ..World::default() });
        world.policy.send_replace(Some(Vec::new()));
        let rig = Self::join(world, settings);
        rig.set_class("default", class);
        rig
    }

    pub fn join(world: Arc<World>, settings: FleetSettings) -> Self {
        let ec2 = world.ec2.clone();
        let parts = FleetParts::new(Arc::new(SdkEc2::new(&ec2.client())), world.clone(), world.clone(), "CA");
        let (parts, listener) =
            (parts.parameters(Arc::new(aws_sdk_ssm::Client::new(&ec2.sdk_config()))), world.clone());
        let parts = parts.events(move |_, event| listener.events.lock().push(event.cause));
        let parts = world.archive.get().into_iter().fold(parts, |parts, archive| {
            parts.prices(Arc::new(AwsPriceList::new(&ec2.sdk_config()))).records(archive.clone(), 1000 * HOUR)
        });
        let fleet =
            Fleet::new(settings.clone(), parts.groups(world.clone()).clock(Clock::starting_at(ec2.now()))).unwrap();
        let runner = fleet.clone();
        let running = AbortOnDropHandle::new(tokio::spawn(async move { runner.run().await }));
        Self { world, ec2, fleet, settings, running }
    }

    pub async fn restart(self) -> Self {
        self.running.abort();
        assert!(self.running.await.unwrap_err().is_cancelled());
        Self::join(self.world, self.settings)
    }

    pub fn set_class(&self, name: &str, mut spec: Value) {
        for (key, default) in [("images", json!({"amd64": IMAGE_X86_64})), ("instanceTypes", json!(["m5.*"]))] {
            spec.as_object_mut().unwrap().entry(key).or_insert(default);
        }
        let class = InstanceClass::new(name, serde_json::from_value(spec).unwrap());
        self.world.classes.send_modify(|classes| drop(classes.insert(name.into(), Ok(class))));
    }

    pub fn remove_class(&self, name: &str) {
        self.world.classes.send_modify(|classes| drop(classes.remove(name)));
    }

    pub fn set_policy(&self, groups: Option<Vec<&'static str>>) {
        self.world.policy.send_replace(groups);
        self.world.policy_changes.send_replace(());
    }

    /// Creates a pod, and records its instance once it has one.
    pub fn submit(&self, pod: Pod) -> Submitted {
        let (fleet, world) = (self.fleet.clone(), self.world.clone());
        let (cause, events) = (Arc::new(Mutex::new(None)), Arc::new(Mutex::new(Vec::new())));
        let (last, all) = (cause.clone(), events.clone());
        let progress = Progress::new(move |cause| *last.lock() = Some(cause), move |event| all.lock().push(event));
        let mut record = PodRecord::of(&pod).unwrap();
        world.pods.lock().insert(record.uid.to_string(), record.clone());
        let task = tokio::spawn(async move {
            let instance = fleet.obtain(pod.into(), progress).await.unwrap();
            record.instance = Some(instance.id.clone());
            world.pods.lock().insert(record.uid.to_string(), record);
            world.ec2.instance(instance.id.as_str()).unwrap()
        });
        Submitted { task: AbortOnDropHandle::new(task), cause, events }
    }

    /// Runs a plain pod.
    pub async fn run(&self, name: &str) -> Instance {
        self.submit(plain(name)).instance().await
    }

    /// As if the write of the pod's instance had not been made.
    pub fn unrecord(&self, name: &str) {
        self.world.pods.lock().get_mut(name).unwrap().instance = None;
    }

    /// Deletes a pod without telling the fleet.
    pub fn forget(&self, name: &str) -> PodRecord {
        self.world.pods.lock().remove(name).unwrap()
    }

    pub async fn delete(&self, name: &str) {
        let pod = self.forget(name);
        self.fleet.release(&pod.uid, &pod.instance.unwrap()).await.unwrap();
    }

    pub fn live(&self) -> Vec<Instance> {
        self.ec2.snapshot().live_instances().cloned().collect()
    }

    pub fn ids(&self, state: InstancePhase) -> Vec<String> {
        self.fleet.status().instances.iter().filter(|it| it.state == state).map(|it| it.id.to_string()).collect()
    }

    /// Waits until the pools have this size, and EC2 has nothing else but pods' instances.
    pub async fn pools_reach(&self, warm: usize, stopped: usize) {
        until("the pools have their size", || {
            let counts =
                [InstancePhase::Warm, InstancePhase::Stopped, InstancePhase::InUse].map(|it| self.ids(it).len());
            counts[..2] == [warm, stopped] && self.live().len() == counts.iter().sum::<usize>()
        })
        .await;
    }

    /// The default class's status, once the reason of its condition is `reason`.
    pub async fn class_status(&self, reason: &str) -> InstanceClassStatus {
        sleep(2 * SECOND).await;
        until(reason, || self.written_status().is_some_and(|status| status.conditions[0].reason == reason)).await;
        self.written_status().unwrap()
    }

    pub fn written_status(&self) -> Option<InstanceClassStatus> {
        self.world.statuses.lock().get("default").cloned()
    }

    /// Waits for an event of a running pod, and returns its message.
    pub async fn event(&self, reason: &str) -> String {
        let find = || self.world.events.lock().iter().find(|cause| cause.reason == reason).cloned();
        until(reason, || find().is_some()).await;
        find().unwrap().message
    }

    pub async fn find(&self, name: &str, id: &str) -> Result<Presence, ComputeError> {
        self.fleet.find(plain(name).into(), &id.parse().unwrap(), false).await
    }

    pub fn launches(&self) -> u64 {
        self.ec2.call_count("RunInstances")
    }

    pub fn metrics(&self) -> String {
        let (mut registry, mut text) = (prometheus_client::registry::Registry::default(), String::new());
        self.fleet.register_metrics(&mut registry);
        prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
        text
    }
}

/// Dropping it gives up the wait.
pub struct Submitted {
    task: AbortOnDropHandle<Instance>,
    cause: Arc<Mutex<Option<Cause>>>,
    events: Arc<Mutex<Vec<PodEvent>>>,
}

impl Submitted {
    pub async fn instance(self) -> Instance {
        tokio::time::timeout(48 * HOUR, self.task).await.unwrap_or_else(|_| panic!("{:?}", self.cause.lock())).unwrap()
    }

    pub fn is_done(&self) -> bool {
        self.task.is_finished()
    }

    /// Waits until its status and an event give this reason, and returns the message.
    pub async fn waits_for(&self, reason: &str) -> String {
        let cause = || self.cause.lock().clone().filter(|cause| cause.reason == reason);
        until(reason, || {
            assert!(!self.is_done(), "it did not wait for {reason}: {:?}", self.events.lock());
            cause().is_some()
        })
        .await;
        let message = cause().unwrap().message;
        let is_told =
            |it: &PodEvent| it.cause.reason == reason && message.starts_with(it.cause.message.trim_end_matches('.'));
        assert!(self.events.lock().iter().any(is_told));
        message
    }

    pub fn event_count(&self) -> usize {
        self.events.lock().len()
    }
}
