//! [`ComputeManager`] on EC2.
//!
//! Instances are launched in batches and belong to no pod until one claims them, so a cold start and a warm one take
//! the same path. `model` knows and decides everything, `controller` is its one owner, and `workers` do the I/O.

mod cluster;
mod controller;
mod meter;
mod metrics;
#[cfg(any(test, feature = "mock"))]
mod mock;
mod model;
mod status;
#[cfg(test)]
mod tests;
mod workers;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use prometheus_client::registry::Registry;
use provider_core::cloud::Gate;
use provider_core::pod::PodEvent;
use provider_core::{
    Allocatable, Clock, ComputeError, ComputeManager, GroupSource, Instance, InstanceId, NodeTopology, PodUid,
    Presence, Progress, VirtualNode, pass_on_panic,
};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

#[cfg(any(test, feature = "mock"))]
pub use cluster::MockCluster;
pub use cluster::{Cluster, KubeCluster, PodRecord};
pub use meter::Meter;
#[cfg(any(test, feature = "mock"))]
pub use mock::{MockAccount, RunningFleet};
pub(crate) use model::InstanceContext;
#[cfg(feature = "ec2")]
pub(crate) use model::{Launch, Offering};
pub use status::{FleetStatus, InstancePhase, InstanceStatus, PendingPod};

use self::controller::{Controller, EventSink};
use self::model::Model;
use self::workers::obtain::WaitingPod;
use self::workers::{Context, adopt, classes, dispatch, garbage_collection, groups, prices, records, sync};
use crate::agent::Agents;
use crate::archive::LogArchive;
use crate::cache::Caches;
use crate::class::{DaemonSetSource, ParameterStore};
use crate::cost::PriceList;
use crate::daemon_sets::DaemonSets;
use crate::ec2::{Ec2, Ec2Client};
pub use crate::settings::{AgentDownload, AgentSettings, FleetSettings, SettingsError};

const MAX_BOOTSTRAPS: usize = 512;

/// What a [`Fleet`] works with.
pub struct FleetParts {
    ec2: Arc<dyn Ec2>,
    agents: Arc<dyn Agents>,
    cluster: Arc<dyn Cluster>,
    ca_pem: String,
    groups: Option<Arc<dyn GroupSource>>,
    namespaces: Option<kube::Client>,
    parameters: Option<Arc<dyn ParameterStore>>,
    daemon_sets: Option<Arc<dyn DaemonSetSource>>,
    prices: Option<Arc<dyn PriceList>>,
    records: Option<(LogArchive, Duration)>,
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
        Self {
            ec2,
            agents,
            cluster,
            ca_pem,
            groups: None,
            namespaces: None,
            parameters: None,
            daemon_sets: None,
            prices: None,
            records: None,
            events,
            gate: Gate::default(),
            clock: Clock::default(),
        }
    }

    /// Gives instances the security groups of their pods' policies. `source` is shown a pod's name, namespace, labels
    /// and service account.
    pub fn groups(self, source: Arc<dyn GroupSource>) -> Self {
        Self { groups: Some(source), ..self }
    }

    /// Lets a namespace name the class of its pods, in the label or annotation `solopod.io/class`. `client` lists and
    /// watches the namespaces.
    pub fn namespace_classes(self, client: kube::Client) -> Self {
        Self { namespaces: Some(client), ..self }
    }

    /// Lets classes name images by SSM parameter, or name none. `aws_sdk_ssm::Client` is such a store.
    pub fn parameters(self, store: Arc<dyn ParameterStore>) -> Self {
        Self { parameters: Some(store), ..self }
    }

    /// Lets classes name DaemonSets. Give them to `InstancePodsBuilder::daemon_sets` too.
    pub fn daemon_sets(self, source: DaemonSets) -> Self {
        Self { daemon_sets: Some(Arc::new(source)), ..self }
    }

    /// Has the cheapest type launched. Without it, types go by size and a class with a budget launches nothing.
    pub fn prices(self, source: Arc<dyn PriceList>) -> Self {
        Self { prices: Some(source), ..self }
    }

    /// Keeps a [`Record`](crate::cost::Record) of each instance in `archive`, until `keep_for` after its end.
    pub fn records(self, archive: LogArchive, keep_for: Duration) -> Self {
        Self { records: Some((archive, keep_for)), ..self }
    }

    /// Tells `record`, which must not block, what happens to the instances of running pods.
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
    context: Arc<Context>,
    parameters: Option<Arc<dyn ParameterStore>>,
    daemon_sets: Option<Arc<dyn DaemonSetSource>>,
    prices: Option<Arc<dyn PriceList>>,
    records: Option<(LogArchive, Duration)>,
    stopped: CancellationToken,
}

impl Fleet {
    /// Makes no call.
    ///
    /// # Errors
    /// If a setting cannot work.
    pub fn new(settings: FleetSettings, parts: FleetParts) -> Result<Self, SettingsError> {
        settings.validate()?;
        let (
            settings,
            FleetParts {
                ec2,
                agents,
                cluster,
                ca_pem,
                groups,
                namespaces,
                parameters,
                daemon_sets,
                prices,
                records,
                events,
                gate,
                clock,
            },
        ) = (Arc::new(settings), parts);
        let mut model = Model::new(settings.clone(), ca_pem, rand::random(), Instant::now());
        namespaces.iter().for_each(|_| model.await_namespaces());
        records.iter().for_each(|_| model.await_records());
        let controller = Controller::new(model, clock, events);
        let (ec2, bootstraps) = (Ec2Client::new(ec2, gate), Semaphore::new(MAX_BOOTSTRAPS));
        let (bootstrap_pacer, claim_pacer, planned, boot_failure_turn, stopped) = Default::default();
        let context = Context {
            controller,
            settings,
            ec2,
            agents,
            cluster,
            groups,
            namespaces,
            bootstraps,
            bootstrap_pacer,
            claim_pacer,
            planned,
            boot_failure_turn,
        };
        Ok(Self { context: Arc::new(context), parameters, daemon_sets, prices, records, stopped })
    }

    /// Does the fleet's work, and never returns. Only one process may run a node's fleet at a time.
    ///
    /// Dropping the future stops the fleet for good and leaves all instances as they are, for the next to adopt.
    pub async fn run(&self) {
        let _stop = self.stopped.clone().drop_guard();
        // Each is a task, so that reading a long listing does not hold up a pod's start.
        let (mut tasks, context) = (JoinSet::new(), self.context.clone());
        tasks.spawn(dispatch::run(context.clone()));
        tasks.spawn(classes::watch(context.clone()));
        tasks.spawn(classes::watch_namespaces(context.clone()));
        tasks.spawn(classes::list_instance_types(context.clone()));
        tasks.spawn(classes::look_up_images(context.clone(), self.parameters.clone()));
        tasks.spawn(classes::watch_daemon_sets(context.clone(), self.daemon_sets.clone()));
        tasks.spawn(classes::write_status(context.clone()));
        tasks.spawn(groups::watch_policies(context.clone()));
        tasks.spawn(garbage_collection::run(context.clone()));
        tasks.spawn(sync::correct_owner_tags(context.clone()));
        tasks.spawn(prices::follow_reservations(context.clone()));
        if let Some(source) = self.prices.clone() {
            tasks.spawn(prices::follow_prices(context.clone(), source));
        }
        if let Some((archive, keep_for)) = self.records.clone() {
            tasks.spawn(records::run(context.clone(), archive, keep_for));
        }
        tasks.spawn(async move { context.ec2.run().await });
        while let Some(ended) = tasks.join_next().await {
            pass_on_panic(ended);
        }
    }

    /// Registers its metrics.
    pub fn register_metrics(&self, registry: &mut Registry) {
        self.context.controller.metrics.register(registry);
        self.context.ec2.gate.register_metrics(registry);
    }

    /// What [`InstancePods`](crate::InstancePods) needs for prices, lifetimes and records.
    pub fn meter(&self) -> Meter {
        Meter(self.context.clone())
    }

    /// What [`InstancePods`](crate::InstancePods) needs for caches. Call it once, and run the result.
    pub fn caches(&self) -> Arc<Caches> {
        let Context { ec2, settings, .. } = &*self.context;
        Arc::new(Caches::new(ec2.api.clone(), ec2.gate.clone(), settings.clone(), self.meter()))
    }

    /// Its classes, instances and waiting pods.
    pub fn status(&self) -> FleetStatus {
        self.context.controller.read(Model::status)
    }

    /// A node's zones, and the types and capacity types that its pods may select, for `Kubelet::topology`. It waits until
    /// [`run`](Self::run) has asked EC2.
    pub fn topology(&self, node: &VirtualNode) -> impl Future<Output = NodeTopology> + use<> {
        let (context, node) = (self.context.clone(), node.clone());
        async move {
            let mut changes = context.controller.watch_all_pods();
            loop {
                match context.controller.read(|model| model.topology(&node)) {
                    Some(topology) => return topology,
                    None => drop(changes.changed().await),
                }
            }
        }
    }

    async fn while_running<T>(&self, work: impl Future<Output = Result<T, ComputeError>>) -> Result<T, ComputeError> {
        self.stopped.run_until_cancelled(work).await.unwrap_or(Err(ComputeError::Stopped))
    }
}

#[async_trait]
impl ComputeManager for Fleet {
    async fn obtain(&self, pod: Arc<Pod>, progress: Progress) -> Result<Instance, ComputeError> {
        let uid = uid_of(&pod)?;
        self.while_running(async { Ok(WaitingPod::new(&self.context, &pod, uid, progress).obtain().await) }).await
    }

    async fn find(&self, pod: Arc<Pod>, id: &InstanceId, fresh: bool) -> Result<Presence, ComputeError> {
        self.while_running(adopt::find(&self.context, &pod, &uid_of(&pod)?, id, fresh)).await
    }

    async fn release(&self, pod: &PodUid, id: &InstanceId) -> Result<(), ComputeError> {
        self.while_running(adopt::release(&self.context, pod, id)).await
    }

    async fn allocatable(&self, pod: Arc<Pod>, id: &InstanceId) -> Result<Option<Allocatable>, ComputeError> {
        self.while_running(adopt::allocatable(&self.context, &pod, id)).await
    }
}

fn uid_of(pod: &Pod) -> Result<PodUid, ComputeError> {
    PodUid::of(pod).map_err(|error| ComputeError::Cloud(error.into()))
}
