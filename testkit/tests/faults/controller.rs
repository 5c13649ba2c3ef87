//! The controllers, put together as `node-agent` does, and started again when they die.

use std::sync::Arc;
use std::time::Duration;

use compute::archive::LogArchive;
use compute::ec2::SdkEc2;
use compute::fleet::{Fleet, FleetParts, FleetSettings, KubeCluster};
use compute::volumes::Volumes;
use compute::{InstancePods, PodSettings};
use eni::branch::{BranchController, BranchSettings, Owner};
use parking_lot::Mutex;
use provider_core::cloud::Gate;
use provider_core::events::Recorder;
use provider_core::kubelet::{Kubelet, KubeletSettings};
use provider_core::{HumanDuration, PodLifecycle, VirtualNode, services};
use testkit::ec2::account;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::agents::ModelAgents;
use crate::sabotage::{Hasty, Sabotage};
use crate::wire::Wire;
use crate::workers::{BRANCH_LIMIT, Policies, WORKER_TYPE};
use crate::world::World;
use crate::{api, cloud};

pub const CLUSTER: &str = "simulated";
pub const NODE: &str = "virtual";
/// A fifth of the default, which saves many polls of EC2.
pub const GIVE_UP_AFTER: Duration = Duration::from_secs(120);

pub fn first_settings() -> FleetSettings {
    let mut node = VirtualNode::new(NODE);
    node.subnets = account::SUBNETS[..2].iter().map(|subnet| subnet.parse().unwrap()).collect();
    let mut settings = FleetSettings::new(CLUSTER, vec![node]);
    (settings.cluster_uid, settings.release) = (Some("a-uid".into()), Some("release".into()));
    settings
}

pub struct Controllers {
    world: Arc<World>,
    pub archive: LogArchive,
    /// Of all that were ever started, in order.
    wires: Mutex<Vec<Arc<Wire>>>,
}

impl Controllers {
    pub fn new(world: Arc<World>) -> Arc<Self> {
        Arc::new(Self { world, archive: LogArchive::in_memory(), wires: Mutex::default() })
    }

    pub fn living(&self) -> Vec<Arc<Wire>> {
        self.wires.lock().iter().filter(|wire| !wire.death.is_cancelled()).cloned().collect()
    }

    /// Starts one. If none is left some time after its death, another takes its place.
    pub fn start(self: &Arc<Self>) {
        let mut wires = self.wires.lock();
        let wire = Wire::new(self.world.clone(), wires.len() + 1);
        wires.push(wire.clone());
        wire.note("starts");
        let this = self.clone();
        tokio::spawn(async move {
            wire.death.run_until_cancelled(run(&wire, this.archive.clone())).await;
            let dice = &this.world.dice;
            sleep(dice.millis(0..dice.one_of([100, 3000, 20_000]))).await;
            if this.living().is_empty() {
                this.start();
            }
        });
    }
}

async fn run(wire: &Arc<Wire>, archive: LogArchive) {
    let (kube, ec2, clock) = (api::client(wire), cloud::client(wire), wire.world.clock);
    let agents = Arc::new(ModelAgents(wire.clone()));
    let fleet_settings = wire.world.settings.lock().clone();
    let node = fleet_settings.nodes[0].clone();

    let cluster = Arc::new(KubeCluster::new(kube.clone()));
    let parts = FleetParts::new(Arc::new(SdkEc2::new(&ec2)), agents.clone(), cluster, "a certificate").clock(clock);
    let parts = parts.prices(Arc::new(cloud::Prices(wire.clone()))).records(archive.clone(), Duration::from_hours(24));
    let policies = wire.world.has_policies.then(|| Arc::new(Policies(watch::Sender::new(()))));
    let parts = policies.iter().fold(parts, |parts, policies| parts.groups(policies.clone()));
    let fleet = Fleet::new(fleet_settings, parts).unwrap();
    let (routes, watch_routes) = services::watch(kube.clone());
    let mut settings = PodSettings::default();
    settings.give_up_after = HumanDuration(GIVE_UP_AFTER);
    let pods = InstancePods::builder(Arc::new(fleet.clone()), agents, archive).settings(settings).meter(fleet.meter());
    let volumes = Arc::new(Volumes::new(kube.clone(), Arc::new(SdkEc2::new(&ec2)), Gate::default(), None));
    let caches = fleet.caches();
    let pods = pods.caches(caches.clone());
    let mut pods: Arc<dyn PodLifecycle> = Arc::new(pods.volumes(volumes.clone()).routes(routes).clock(clock).build());
    if wire.world.suffers(Sabotage::PlacementsCountAsRecorded) {
        pods = Arc::new(Hasty::new(pods));
    }

    let mut tasks = JoinSet::new();
    tasks.spawn(watch_routes);
    tasks.spawn(volumes.run());
    tasks.spawn(caches.run());
    let topology = fleet.topology(&node);
    tasks.spawn(async move { fleet.run().await });
    let recorder = Recorder::new(kube.clone(), "solopod", clock);
    if let Some(policies) = policies {
        let (ec2, owner) = (eni::ec2::SdkEc2::new(&ec2, Gate::default()), Owner::new(CLUSTER, "release"));
        let mut settings = BranchSettings::default();
        settings.branch_limits.insert(WORKER_TYPE.into(), BRANCH_LIMIT);
        settings.sweep_interval = HumanDuration::from_secs(600);
        let branches =
            BranchController::new(kube.clone(), Arc::new(ec2), policies, recorder.clone(), clock, owner, settings);
        tasks.spawn(branches.run());
    }
    let kubelet = Kubelet::new(kube, pods, KubeletSettings::default()).clock(clock).recorder(recorder);
    tasks.spawn(kubelet.topology(NODE, topology).node(node).run());
    panic!("a task of the controller ended: {:?}", tasks.join_next().await);
}
