//! A virtual kubelet that drives any [`PodLifecycle`].
//!
//! [`Kubelet`] registers virtual nodes, hands their pods to the provider with all inputs looked up, and writes what the
//! provider reports to each pod's status. [`api`] serves logs and sessions; either runs without the other.
//!
//! | Resource | Verbs that [`Kubelet`] needs |
//! |---|---|
//! | nodes | get, list, watch, create, patch; delete for Nodes that are no longer needed |
//! | nodes/status, pods/status | patch |
//! | leases in `kube-node-lease`, events | create, patch |
//! | pods | get, list, watch, delete; patch if a node is for Macs |
//! | configmaps, secrets, services | list, watch |
//! | serviceaccounts/token | create |

pub mod api;

mod inputs;
mod metrics;
mod node;
mod observed;
mod pods;
mod resources;
mod settings;
mod shared_inputs;
mod status;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use prometheus_client::registry::Registry;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::inputs::{Environment, InputStore};
use self::metrics::Metrics;
use self::node::{Demand, NodeController, Registered};
pub use self::node::{NodeChange, ReleaseNodes};
use self::pods::{PodStore, PodWatch, WorkerContext};
pub use self::settings::KubeletSettings;
pub use self::shared_inputs::{FollowedInputs, SharedInputs};
use crate::events::Recorder;
use crate::requests::ConcurrencyLimit;
use crate::{Clock, NodeTopology, PodLifecycle, PodUid, VirtualNode, pass_on_panic};

/// The kubelet of one or more virtual nodes.
///
/// ```no_run
/// # use provider_core::kubelet::{Kubelet, KubeletSettings};
/// # async fn serve(client: kube::Client, provider: std::sync::Arc<dyn provider_core::PodLifecycle>) {
/// let node = provider_core::VirtualNode::new("mine");
/// Kubelet::new(client, provider, KubeletSettings::default()).node(node).run().await;
/// # }
/// ```
#[must_use]
pub struct Kubelet {
    client: Client,
    provider: Arc<dyn PodLifecycle>,
    settings: KubeletSettings,
    nodes: BTreeMap<String, VirtualNode>,
    topologies: BTreeMap<String, BoxFuture<'static, NodeTopology>>,
    release: Option<String>,
    registry_mirrors: BTreeMap<String, String>,
    heartbeats: Option<(Handle, Client)>,
    address: Option<IpAddr>,
    clock: Clock,
    recorder: Option<Recorder>,
    shared_inputs: SharedInputs,
    handle: KubeletHandle,
}

impl Kubelet {
    /// A kubelet with no node yet.
    pub fn new(client: Client, provider: Arc<dyn PodLifecycle>, settings: KubeletSettings) -> Self {
        let (pods, demand, listed, synced) = Default::default();
        Self {
            client,
            provider,
            settings,
            nodes: BTreeMap::new(),
            topologies: BTreeMap::new(),
            release: None,
            registry_mirrors: BTreeMap::new(),
            heartbeats: None,
            address: None,
            clock: Clock::default(),
            recorder: None,
            shared_inputs: SharedInputs::default(),
            handle: KubeletHandle { pods, demand, metrics: Metrics::new(), listed, synced },
        }
    }

    /// Adds a node, in place of any earlier one of its name.
    pub fn node(mut self, node: VirtualNode) -> Self {
        self.nodes.insert(node.name.clone(), node);
        self
    }

    /// Gives a node a Node in each zone that `look_up` finds. Until it has, the Nodes stay as they are.
    pub fn topology(mut self, node: &str, look_up: impl Future<Output = NodeTopology> + Send + 'static) -> Self {
        self.topologies.insert(node.to_owned(), Box::pin(look_up));
        self
    }

    /// Marks the Nodes as this release's, so that no other serves them. See [`ReleaseNodes`].
    pub fn release(mut self, release: impl Into<String>) -> Self {
        self.release = Some(release.into());
        self
    }

    /// Names the mirror of each registry, so that pull secrets for the mirror are passed on too. Both are a host with an
    /// optional port. A mirror may also have a path, which goes before the name of each repository.
    pub fn registry_mirrors(mut self, mirrors: BTreeMap<String, String>) -> Self {
        self.registry_mirrors = mirrors;
        self
    }

    /// Renews the Nodes' Leases on another runtime, with a client that was made there, so that no amount of
    /// work on pods can make a node look dead.
    pub fn heartbeats(mut self, runtime: Handle, client: Client) -> Self {
        self.heartbeats = Some((runtime, client));
        self
    }

    /// Sets where the API server finds the nodes' kubelet API. Without it the nodes have no address.
    pub fn address(mut self, address: IpAddr) -> Self {
        self.address = Some(address);
        self
    }

    /// Sets the source of wall time.
    pub fn clock(mut self, clock: Clock) -> Self {
        self.clock = clock;
        self
    }

    /// Records events through `recorder` in place of one of its own. The kubelet runs it unless something else does.
    pub fn recorder(mut self, recorder: Recorder) -> Self {
        self.recorder = Some(recorder);
        self
    }

    /// Lets the provider look up the inputs of pods of its own.
    pub fn share_inputs(mut self, inputs: SharedInputs) -> Self {
        self.shared_inputs = inputs;
        self
    }

    /// A view of this kubelet that works while it runs.
    pub fn handle(&self) -> KubeletHandle {
        self.handle.clone()
    }

    /// Runs until it is dropped, which leaves nodes and pods as they are. Every failure is logged and retried.
    pub async fn run(self) {
        let Self { client, provider, settings, nodes, mut topologies, address, clock, recorder, handle, .. } = self;
        let recorder = recorder.unwrap_or_else(|| Recorder::new(client.clone(), "solopod", clock));
        let concurrency = settings.max_concurrent_requests.get().into();
        let requests = ConcurrencyLimit::new(concurrency);
        // A pod's start makes more events than status writes, and only the writes hold it up.
        recorder.yield_to(requests.clone());
        let context = Arc::new(WorkerContext {
            client: client.clone(),
            provider,
            clock,
            recorder: recorder.clone(),
            requests,
            inputs: Arc::new(InputStore::new(
                client.clone(),
                clock,
                concurrency,
                settings.max_watched_objects.into(),
                &handle.metrics,
            )),
            store: handle.pods.clone(),
            metrics: handle.metrics.clone(),
        });

        let (heartbeats, heartbeat_client) = self.heartbeats.unwrap_or_else(|| (Handle::current(), client.clone()));
        let (mut tasks, (sender, mut registered)) = (JoinSet::new(), watch::channel(Registered::default()));
        let leases = node::renew_leases(heartbeat_client, registered.clone(), clock, handle.metrics.clone());
        tasks.spawn_on(leases, &heartbeats);
        let environment = |node| Environment::new(node, &settings, self.registry_mirrors.clone());
        let pod_watch = PodWatch {
            context: context.clone(),
            environments: nodes.iter().map(|(name, node)| (name.clone(), environment(node))).collect(),
            demand: handle.demand.clone(),
            registered: registered.clone(),
            listed: handle.listed.clone(),
            held_back: BTreeMap::new(),
            workers: JoinSet::new(),
        };
        self.shared_inputs.provide((context.inputs.clone(), pod_watch.environments.clone()));
        tasks.spawn(pod_watch.run());
        for name in nodes.keys() {
            topologies.entry(name.clone()).or_insert_with(|| Box::pin(async { NodeTopology::default() }));
        }
        let controller = NodeController {
            client,
            groups: nodes.values().cloned().collect(),
            release: self.release,
            address,
            max_nodes: settings.max_nodes_per_group.into(),
            clock,
            recorder: recorder.clone(),
            demand: handle.demand.clone(),
            registered: sender,
        };
        tasks.spawn(controller.run(topologies));
        tasks.spawn(pods::relay_notices(context.clone()));
        tasks.spawn(async move { context.inputs.run().await });
        tasks.spawn(async move { recorder.run().await });
        tasks.spawn(async move {
            let mut listed = handle.listed.subscribe();
            for name in nodes.into_keys() {
                tokio::select! {
                    _ = listed.wait_for(|nodes| nodes.contains(&name)) => {}
                    _ = registered.wait_for(|it| it.absent_groups.contains(&name)) => {}
                }
            }
            handle.synced.send_replace(true);
        });
        while let Some(ended) = tasks.join_next().await {
            pass_on_panic(ended);
        }
    }
}

/// A view of a [`Kubelet`], cheap to clone.
#[derive(Clone)]
pub struct KubeletHandle {
    pods: Arc<PodStore>,
    demand: Arc<Demand>,
    metrics: Metrics,
    /// The nodes whose pods have been listed in full.
    listed: watch::Sender<BTreeSet<String>>,
    synced: watch::Sender<bool>,
}

impl KubeletHandle {
    /// Whether the pods of `node` have been listed in full.
    pub fn has_listed(&self, node: &str) -> bool {
        self.listed.borrow().contains(node)
    }

    /// Whether every node has been registered and its pods listed in full, apart from those whose name is taken.
    pub fn is_synced(&self) -> bool {
        *self.synced.borrow()
    }

    /// Waits until [`is_synced`](Self::is_synced).
    pub async fn synced(&self) {
        let _ = self.synced.subscribe().wait_for(|is_synced| *is_synced).await;
    }

    /// The UIDs of the pods that are bound to the Nodes of `node`, even to one that is not registered now.
    pub fn bound_uids(&self, node: &str) -> BTreeSet<PodUid> {
        self.demand.bound_to(node)
    }

    /// The pods that it has taken on from the Nodes of `node`.
    pub fn pods(&self, node: &str) -> Vec<Arc<Pod>> {
        self.pods.in_group(node)
    }

    /// Adds the kubelet's metrics to `registry`.
    pub fn register_metrics(&self, registry: &mut Registry) {
        self.metrics.register(registry);
    }
}
