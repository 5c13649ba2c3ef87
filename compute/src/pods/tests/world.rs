//! A scripted cloud and scripted agents around [`InstancePods`], on paused time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::{FutureExt, StreamExt, stream};
use k8s_openapi::DeepMerge;
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use provider_core::pod::{PLACED_CONDITION, PodReport};
use provider_core::{
    Allocatable, ComputeError, ComputeManager, Instance, InstanceId, PodLifecycle, PodUid, Presence, Progress,
};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use vm_agent_proto::v1::{self, container_state::State};

use crate::InstancePods;
use crate::agent::{Agent, AgentError, MockAgent, MockAgents, Replies};
use crate::archive::LogArchive;
use crate::pods::fixtures::{desired, instance, pod};

#[derive(Default)]
pub struct Cloud {
    pub machines: Mutex<BTreeMap<String, Arc<Machine>>>,
    pub released: Mutex<BTreeSet<String>>,
    /// Whether the next look-up of an instance panics.
    pub panics: Mutex<bool>,
    /// How long the next look-up takes.
    pub delay: Mutex<Duration>,
    /// The pod as the last look-up to end saw it.
    pub last_seen: Mutex<Arc<Pod>>,
    /// If set, agents are left to the caller, and this many refuse their pod.
    pub refusals: Mutex<Option<usize>>,
    /// What each instance has; none while that cannot be found out.
    pub room: Mutex<Option<Allocatable>>,
}

pub struct Machine {
    /// None while the agent cannot be reached.
    pub status: watch::Sender<Option<v1::PodStatus>>,
    pub applied: Mutex<Vec<v1::PodSpec>>,
    pub stops: Mutex<Vec<Duration>>,
    pub has_ended: Mutex<bool>,
    pub trusts_another_ca: Mutex<bool>,
    pub log: Mutex<Log>,
}

#[derive(Clone, Copy, Default)]
pub enum Log {
    #[default]
    Short,
    Unreachable,
    /// This many numbered lines, each of which takes a second to send.
    Slow(u64),
}

impl Log {
    fn read(self, request: &v1::LogRequest) -> Result<Replies<v1::LogBatch>, AgentError> {
        let batch = |line: String| {
            Ok(v1::LogBatch { records: vec![v1::LogRecord { data: line.into(), ..Default::default() }] })
        };
        match self {
            Self::Short => Ok(stream::iter([batch("out\n".into())]).boxed()),
            Self::Unreachable => Err(AgentError::Unreachable("silence".into())),
            Self::Slow(lines) => {
                let numbers = stream::iter(lines - request.tail_lines.unwrap_or(lines)..lines);
                Ok(numbers.then(move |number| pass(1).map(move |()| batch(format!("{number}\n")))).boxed())
            }
        }
    }
}

impl Cloud {
    pub fn add(&self, pod: &str) -> String {
        let mut machines = self.machines.lock();
        let id = format!("i-{}", machines.len() + 1);
        let status = watch::Sender::new(Some(v1::PodStatus { pod_uid: pod.into(), ..Default::default() }));
        let (applied, stops, has_ended, trusts_another_ca, log) = Default::default();
        let machine = Machine { status, applied, stops, has_ended, trusts_another_ca, log };
        machines.insert(id.clone(), Arc::new(machine));
        id
    }

    pub fn machine(&self, id: &str) -> Arc<Machine> {
        self.machines.lock()[id].clone()
    }

    pub fn released(&self) -> Vec<String> {
        self.released.lock().iter().cloned().collect()
    }
}

#[async_trait]
impl ComputeManager for Cloud {
    async fn obtain(&self, pod: Arc<Pod>, _: Progress) -> Result<Instance, ComputeError> {
        let mut instance = instance(&self.add(pod.metadata.uid.as_ref().unwrap()));
        instance.is_claimed = self.refusals.lock().is_none();
        Ok(instance)
    }

    async fn find(&self, pod: Arc<Pod>, id: &InstanceId, _: bool) -> Result<Presence, ComputeError> {
        assert!(!std::mem::take(&mut *self.panics.lock()), "on purpose");
        let delay = std::mem::take(&mut *self.delay.lock());
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        *self.last_seen.lock() = pod;
        let has_ended = *self.machine(id.as_str()).has_ended.lock();
        Ok(if has_ended { Presence::Ended("terminated".into()) } else { Presence::Running(instance(id.as_str())) })
    }

    async fn allocatable(&self, _: Arc<Pod>, _: &InstanceId) -> Result<Option<Allocatable>, ComputeError> {
        self.room.lock().map(Some).ok_or_else(|| ComputeError::Cloud("EC2 is down".into()))
    }

    async fn release(&self, _: &PodUid, id: &InstanceId) -> Result<(), ComputeError> {
        self.released.lock().insert(id.to_string());
        self.machine(id.as_str()).status.send_replace(None);
        Ok(())
    }
}

impl Machine {
    pub fn say(&self, state: State, finished: bool) {
        self.edit(|status| {
            let state = Some(v1::ContainerState { state: Some(state) });
            status.containers = vec![v1::ContainerStatus { name: "c".into(), state, ..Default::default() }];
            status.finished = finished;
        });
    }

    pub fn edit(&self, edit: impl FnOnce(&mut v1::PodStatus)) {
        self.status.send_modify(|status| edit(status.as_mut().unwrap()));
    }

    pub fn end(&self) {
        *self.has_ended.lock() = true;
        self.status.send_replace(None);
    }

    fn agent(self: Arc<Self>) -> Arc<dyn Agent> {
        let unreachable = || AgentError::Unreachable("silence".into());
        let (mut agent, for_apply, for_stop, for_log) = (MockAgent::new(), self.clone(), self.clone(), self.clone());
        agent.expect_watch_status().returning(move || {
            if *self.trusts_another_ca.lock() {
                return Err(AgentError::UnknownAuthority);
            }
            Ok(WatchStream::new(self.status.subscribe()).map(move |status| status.ok_or_else(unreachable)).boxed())
        });
        agent.expect_apply().returning(move |spec| {
            for_apply.applied.lock().push(spec);
            Ok(())
        });
        agent.expect_stop().returning(move |_, grace| {
            for_stop.stops.lock().push(grace);
            Ok(())
        });
        agent.expect_claim().returning(|_| Ok(()));
        agent.expect_sync_services().returning(|_| Ok(()));
        agent.expect_read_log().returning(move |request| for_log.log.lock().read(&request));
        Arc::new(agent)
    }
}

pub struct World {
    pub cloud: Arc<Cloud>,
    pub archive: LogArchive,
    pub pods: InstancePods,
}

/// On paused time, a sleep ends only when every task has nothing left to do before then.
pub async fn pass(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds) + Duration::from_millis(1)).await;
}

pub fn uid() -> PodUid {
    "u".parse().unwrap()
}

pub fn placed_on(id: &str, mut changes: Value) -> Value {
    changes.merge_from(
        json!({ "status": { "conditions": [{ "type": PLACED_CONDITION, "status": "True", "message": id }] } }),
    );
    changes
}

impl World {
    pub fn new() -> Self {
        Self::around(Arc::default(), LogArchive::in_memory())
    }

    pub fn restarted(self) -> Self {
        Self::around(self.cloud, self.archive)
    }

    fn around(cloud: Arc<Cloud>, archive: LogArchive) -> Self {
        let (mut agents, machines) = (MockAgents::new(), cloud.clone());
        let refusing = cloud.clone();
        agents.expect_bootstrap().returning(move |_, _| match refusing.refusals.lock().as_mut().unwrap() {
            0 => Ok(v1::Description::default()),
            left => {
                *left -= 1;
                Err(AgentError::OtherRevision(0))
            }
        });
        agents.expect_agent().returning(move |id, _| machines.machine(id.as_str()).agent());
        Self { pods: InstancePods::builder(cloud.clone(), Arc::new(agents), archive.clone()).build(), cloud, archive }
    }

    pub async fn show(&self, changes: Value) {
        self.pods.create_pod(desired(pod(changes))).await.unwrap();
        pass(0).await;
    }

    /// Takes a pod as far as a running container on `i-1`.
    pub async fn start(&self, changes: Value) -> Arc<Machine> {
        self.show(changes.clone()).await;
        self.show(placed_on("i-1", changes)).await;
        let machine = self.cloud.machine("i-1");
        machine.say(State::Running(v1::Running::default()), false);
        pass(0).await;
        machine
    }

    pub async fn report(&self) -> PodReport {
        self.pods.pod_status(&uid()).await.unwrap()
    }
}
