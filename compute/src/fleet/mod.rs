//! [`ComputeManager`](provider_core::ComputeManager) on EC2.
//!
//! Instances are launched in batches and belong to no pod until one claims them, so a cold start and a warm one take
//! the same path. After each change a pure planner decides what to assign, launch, stop or end; each instance has a
//! task that does what its present role calls for; and a periodic sweep compares all that with EC2 and the pods.

mod checkup;
mod classes;
mod client_token;
pub(crate) mod cloud;
mod cluster;
mod driver;
mod groups;
mod hosts;
mod inventory;
mod launch;
mod machines;
mod manager;
mod metrics;
mod obtain;
mod ownership;
mod permissions;
mod plan;
mod queue;
mod reporting;
mod restart;
mod settings;
mod shortages;
mod state;
mod status;
mod sweep;
pub mod tags;
mod tasks;
mod tending;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use provider_core::cloud::{Backoff, CloudError, Gate};
use provider_core::pod::PodEvent;
use provider_core::{Clock, GroupSource, Pacer, VirtualNode, pass_on_panic};
use tokio::sync::{Notify, Semaphore, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

pub use checkup::Preflight;
#[cfg(any(test, feature = "mock"))]
pub use cluster::MockCluster;
pub use cluster::{Classes, Cluster, KubeCluster, PodRecord};
pub use inventory::{Inventory, OwnedResources};
pub use permissions::Permissions;
pub use settings::{AgentDownload, AgentSettings, FleetSettings, SettingsError};
pub use status::{FleetStatus, InstancePhase, InstanceStatus, PendingPod};

use crate::agent::Agents;
use crate::ec2::Ec2;

const MAX_ENROLMENTS: usize = 512;

type EventSink = Box<dyn Fn(&Pod, PodEvent) + Send + Sync>;

/// What a [`Fleet`] works with.
pub struct FleetParts {
    ec2: Arc<dyn Ec2>,
    agents: Arc<dyn Agents>,
    cluster: Arc<dyn Cluster>,
    ca_pem: String,
    groups: Option<Arc<dyn GroupSource>>,
    events: EventSink,
    gate: Gate,
    clock: Clock,
}

impl FleetParts {
    /// `ca_pem` is the certificate by which agents know the controller.
    pub fn new(
        ec2: Arc<dyn Ec2>,
        agents: Arc<dyn Agents>,
        cluster: Arc<dyn Cluster>,
        ca_pem: impl Into<String>,
    ) -> Self {
        let (ca_pem, events) = (ca_pem.into(), Box::new(|_: &Pod, _| ()));
        Self { ec2, agents, cluster, ca_pem, groups: None, events, gate: Gate::default(), clock: Clock::default() }
    }

    /// Gives instances the security groups of their pods' policies. `source` is shown a pod's name, namespace, labels
    /// and service account.
    pub fn groups(self, source: Arc<dyn GroupSource>) -> Self {
        Self { groups: Some(source), ..self }
    }

    /// Tells `record`, which must not block, what befalls the instances of running pods.
    pub fn events(self, record: impl Fn(&Pod, PodEvent) + Send + Sync + 'static) -> Self {
        Self { events: Box::new(record), ..self }
    }

    /// Paces EC2 calls with `gate`, which the account's other callers in this process should share.
    pub fn gate(self, gate: Gate) -> Self {
        Self { gate, ..self }
    }

    /// Takes the wall time from `clock`.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }
}

/// An installation's EC2 instances. It does nothing until [`run`](Self::run) is called. Clones share it.
#[derive(Clone)]
pub struct Fleet {
    shared: Arc<Shared>,
}

struct Shared {
    settings: FleetSettings,
    ca_pem: String,
    cloud: cloud::Cloud,
    agents: Arc<dyn Agents>,
    cluster: Arc<dyn Cluster>,
    groups: Option<Arc<dyn GroupSource>>,
    events: EventSink,
    clock: Clock,
    metrics: metrics::Metrics,
    state: Mutex<state::State>,
    /// Wakes the planner.
    changed: Notify,
    /// The planner has run.
    passed: Notify,
    sweep_wanted: Notify,
    /// A sweep has compared the tags.
    swept: Notify,
    /// Changes when a waiting pod should think again about what it needs.
    revision: watch::Sender<()>,
    enrolments: Semaphore,
    enrolment_pacer: Pacer,
    claim_pacer: Pacer,
    stopped: CancellationToken,
}

impl Shared {
    fn update<T>(&self, change: impl FnOnce(&mut state::State) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.changed.notify_one();
        result
    }
}

/// The pauses between tries of something that has to succeed in the end.
fn patience() -> Backoff {
    Backoff::new(Duration::from_millis(500), Duration::from_secs(30))
}

impl Fleet {
    /// Checks the settings, and makes no call.
    pub fn new(settings: FleetSettings, parts: FleetParts) -> Result<Self, SettingsError> {
        settings.validate()?;
        let FleetParts { ec2, agents, cluster, ca_pem, groups, events, gate, clock } = parts;
        let shared = Shared {
            settings,
            ca_pem,
            cloud: cloud::Cloud::new(ec2, gate),
            agents,
            cluster,
            groups,
            events,
            clock,
            metrics: metrics::Metrics::new(),
            state: Mutex::new(state::State::new()),
            changed: Notify::new(),
            passed: Notify::new(),
            sweep_wanted: Notify::new(),
            swept: Notify::new(),
            revision: watch::Sender::new(()),
            enrolments: Semaphore::new(MAX_ENROLMENTS),
            enrolment_pacer: Pacer::default(),
            claim_pacer: Pacer::default(),
            stopped: CancellationToken::new(),
        };
        Ok(Self { shared: Arc::new(shared) })
    }

    /// Does the fleet's work, and never returns. Only one process may run a node's fleet at a time.
    ///
    /// Dropping the future stops the fleet for good and leaves all instances as they are, for the next to adopt.
    pub async fn run(&self) {
        let _stop = self.shared.stopped.clone().drop_guard();
        // Each is a task, so that reading a long listing does not hold up a pod's start.
        let mut tasks = JoinSet::new();
        macro_rules! spawn {
            ($($work:ident).+) => {
                let shared = self.shared.clone();
                tasks.spawn(async move { shared.$($work).+().await });
            };
        }
        spawn!(drive);
        spawn!(cloud.run);
        spawn!(follow_classes);
        spawn!(follow_types);
        spawn!(follow_groups);
        spawn!(keep_sweeping);
        spawn!(keep_correcting_tags);
        spawn!(keep_reporting);
        while let Some(ended) = tasks.join_next().await {
            pass_on_panic(ended);
        }
    }

    /// Registers its metrics.
    pub fn register_metrics(&self, registry: &mut Registry) {
        self.shared.metrics.register(registry);
        self.shared.cloud.gate.register_metrics(registry);
    }

    /// Its classes, instances and waiting pods.
    pub fn status(&self) -> FleetStatus {
        self.shared.state.lock().status()
    }

    /// The zone that all of a node's subnets are in, if there is one. This works before [`run`](Self::run).
    pub async fn zone_of(&self, node: &VirtualNode) -> Result<Option<String>, CloudError> {
        let zones = self.shared.cloud.zones(&node.subnets).await?;
        let first = zones.values().next();
        Ok(first.filter(|_| node.subnets.iter().all(|subnet| zones.get(subnet) == first)).cloned())
    }
}
