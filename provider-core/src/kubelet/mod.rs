//! A virtual kubelet that drives any [`PodLifecycle`].
//!
//! [`Kubelet`] registers virtual nodes, hands their pods to the provider with all inputs looked up, and writes what the
//! provider reports to each pod's status. [`api`] serves logs and sessions; either runs without the other.
//!
//! | Resource | Verbs that [`Kubelet`] needs |
//! |---|---|
//! | nodes | get, list, watch, create, patch; delete for a draining node |
//! | nodes/status, pods/status | patch |
//! | leases in `kube-node-lease`, events | create, patch |
//! | pods | get, list, watch, delete |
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
mod status;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use prometheus_client::registry::Registry;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::inputs::{Environment, InputStore};
use self::metrics::Metrics;
pub use self::node::{NodeChange, ReleaseNodes};
use self::node::{NodeState, Registration, Zone};
use self::pods::{PodStore, WorkerContext};
pub use self::settings::KubeletSettings;
use crate::events::Recorder;
use crate::requests::ConcurrencyLimit;
use crate::{Clock, PodLifecycle, VirtualNode, pass_on_panic};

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
    zones: BTreeMap<String, BoxFuture<'static, Option<String>>>,
    release: Option<String>,
    registry_mirrors: BTreeMap<String, String>,
    heartbeats: Option<(Handle, Client)>,
    address: Option<IpAddr>,
    clock: Clock,
    recorder: Option<Recorder>,
    handle: KubeletHandle,
}

impl Kubelet {
    /// A kubelet with no node yet.
    pub fn new(client: Client, provider: Arc<dyn PodLifecycle>, settings: KubeletSettings) -> Self {
        let (pods, listed, synced) = Default::default();
        Self {
            client,
            provider,
            settings,
            nodes: BTreeMap::new(),
            zones: BTreeMap::new(),
            release: None,
            registry_mirrors: BTreeMap::new(),
            heartbeats: None,
            address: None,
            clock: Clock::default(),
            recorder: None,
            handle: KubeletHandle { pods, metrics: Metrics::new(), listed, synced },
        }
    }

    /// Adds a node, in place of any earlier one of its name.
    pub fn node(mut self, node: VirtualNode) -> Self {
        self.nodes.insert(node.name.clone(), node);
        self
    }

    /// Labels a node with the zone that `look_up` finds, if any. Until it has, the Node keeps the zone that it had.
    pub fn zone(mut self, node: &str, look_up: impl Future<Output = Option<String>> + Send + 'static) -> Self {
        self.zones.insert(node.to_owned(), Box::pin(look_up));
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

    /// Keeps the Nodes and their Leases on another runtime, with a client that was made there, so that no amount of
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

    /// A view of this kubelet that works while it runs.
    pub fn handle(&self) -> KubeletHandle {
        self.handle.clone()
    }

    /// Runs until it is dropped, which leaves nodes and pods as they are. Every failure is logged and retried.
    pub async fn run(self) {
        let Self { client, provider, settings, nodes, mut zones, address, clock, recorder, handle, .. } = self;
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
            inputs: InputStore::new(
                client.clone(),
                clock,
                concurrency,
                settings.max_watched_objects.into(),
                &handle.metrics,
            ),
            store: handle.pods.clone(),
            metrics: handle.metrics.clone(),
        });

        let (heartbeats, heartbeat_client) = self.heartbeats.unwrap_or_else(|| (Handle::current(), client.clone()));
        let (mut tasks, mut states) = (JoinSet::new(), Vec::new());
        for node in nodes.into_values() {
            let (name, (state_sender, state)) = (node.name.clone(), watch::channel(NodeState::Unknown));
            let environment = Environment::new(&node, &settings, self.registry_mirrors.clone());
            let (zone_sender, zone) = watch::channel(Zone::Unknown);
            let look_up = zones.remove(&name).unwrap_or_else(|| Box::pin(async { None }));
            tasks.spawn(async move { drop(zone_sender.send(look_up.await.map_or(Zone::None, Zone::One))) });
            if node.is_draining {
                let (handle, node) = (handle.clone(), name.clone());
                let is_empty =
                    move || handle.has_listed(&node) && handle.pods(&node).iter().all(|it| pods::is_of_daemon_set(it));
                tasks.spawn(node::delete_when_empty(Api::all(client.clone()), name.clone(), state.clone(), is_empty));
            }
            let (api, release) = (Api::all(heartbeat_client.clone()), self.release.clone());
            tasks.spawn_on(
                Registration { api, node, release, address, zone, clock }.maintain(state_sender),
                &heartbeats,
            );
            let metrics = handle.metrics.clone();
            let renew = node::renew_lease(heartbeat_client.clone(), name.clone(), state.clone(), clock, metrics);
            tasks.spawn_on(renew, &heartbeats);
            let listed = handle.listed.clone();
            tasks.spawn(pods::serve_node(context.clone(), name.clone(), environment, state.clone(), listed));
            states.push((name, state));
        }
        tasks.spawn(pods::relay_notices(context.clone()));
        tasks.spawn(async move { context.inputs.run().await });
        tasks.spawn(async move { recorder.run().await });
        tasks.spawn(async move {
            let mut listed = handle.listed.subscribe();
            for (name, mut state) in states {
                tokio::select! {
                    _ = listed.wait_for(|nodes| nodes.contains(&name)) => {}
                    _ = state.wait_for(|state| *state == NodeState::Absent) => {}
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

    /// The pods that are bound to `node`.
    pub fn pods(&self, node: &str) -> Vec<Arc<Pod>> {
        self.pods.on_node(node)
    }

    /// Adds the kubelet's metrics to `registry`.
    pub fn register_metrics(&self, registry: &mut Registry) {
        self.metrics.register(registry);
    }
}
