//! Watches nodes and pods, and drives the providers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::{Api, Client, Resource};
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::pods::{PodKey, Sighting};
use super::providers::Providers;
use super::task::{NodeTask, Slot};
use super::view::{self, NodeFacts, View};
use super::{
    CniNode, EniConfig, InstanceSource, NodeManagerSettings, OperationMetrics, RequestingPods, ResourceError,
    ResourceProvider,
};
use crate::Action;
use crate::events::Recorder;
use crate::requests::ConcurrencyLimit;
use crate::watch::{Change, Watch};

const CONCURRENT_NODE_WRITES: usize = 16;

/// Drives [`ResourceProvider`]s for every managed node.
///
/// A node is managed while it has the label `vpc.amazonaws.com/has-trunk-attached`, or its `CNINode` has the feature
/// `SecurityGroupsForPods`. The two custom resources need not be installed.
pub struct NodeManager {
    context: Context,
}

/// Looks into a [`NodeManager`] from outside.
#[derive(Clone)]
pub struct NodeManagerHandle(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) slots: Mutex<BTreeMap<String, Arc<Slot>>>,
    pub(super) providers: Mutex<Providers>,
    pods: RequestingPods,
    settings: NodeManagerSettings,
    synced: watch::Sender<bool>,
    queue_depth: Gauge,
}

/// What all nodes' tasks work with.
pub(super) struct Context {
    pub(super) client: Client,
    pub(super) instances: Arc<dyn InstanceSource>,
    pub(super) recorder: Recorder,
    pub(super) settings: NodeManagerSettings,
    pub(super) providers: Providers,
    pub(super) pods: RequestingPods,
    pub(super) lane: ConcurrencyLimit,
    shared: Arc<Shared>,
}

impl NodeManager {
    /// A manager without providers. The caller runs `recorder`.
    pub fn new(
        client: Client,
        instances: Arc<dyn InstanceSource>,
        recorder: Recorder,
        settings: NodeManagerSettings,
    ) -> Self {
        let (providers, pods) = (Providers::default(), RequestingPods::default());
        let shared = Arc::new(Shared {
            slots: Mutex::default(),
            providers: Mutex::new(providers.clone()),
            pods: pods.clone(),
            settings: settings.clone(),
            synced: watch::Sender::new(false),
            queue_depth: Gauge::default(),
        });
        let lane = ConcurrencyLimit::new(CONCURRENT_NODE_WRITES);
        Self { context: Context { client, instances, recorder, settings, providers, pods, lane, shared } }
    }

    /// Adds a provider. They are initialised in this order.
    #[must_use]
    pub fn provider(mut self, provider: Arc<dyn ResourceProvider>) -> Self {
        self.context.providers.list.push(provider);
        *self.context.shared.providers.lock() = self.context.providers.clone();
        self
    }

    /// For health, metrics and introspection.
    pub fn handle(&self) -> NodeManagerHandle {
        NodeManagerHandle(self.context.shared.clone())
    }

    /// Works until it is dropped.
    pub async fn run(self) {
        let context = Arc::new(self.context);
        let (pods_listed, listed) = watch::channel(false);
        let workers = context.pods.queue().run(context.settings.workers, |key| context.work_on(key));
        tokio::join!(context.follow_pods(pods_listed), follow_nodes(&context, listed), workers);
    }
}

impl Context {
    async fn follow_pods(&self, listed: watch::Sender<bool>) {
        let resources = self.providers.resources();
        let mut changes = Watch::new(Api::<Pod>::all(self.client.clone()), None, Sighting::of);
        loop {
            match changes.next().await {
                Change::Listed(all) => {
                    self.pods.replace(all, &resources);
                    listed.send_replace(true);
                }
                Change::Applied(sighting) => self.pods.apply(sighting, &resources),
                Change::Deleted(sighting) => sighting.uid.iter().for_each(|uid| self.pods.remove(uid)),
                Change::Failed(error) => tracing::warn!(error, "cannot watch pods"),
            }
        }
    }

    /// A pod on a node that is not initialised is dropped here, and queued again once the node is.
    async fn work_on(&self, (name, uid): PodKey) -> Action {
        self.shared.queue_depth.set(self.pods.queue().depth().saturating_sub(1).try_into().unwrap_or(i64::MAX));
        let Some(slot) = self.shared.slots.lock().get(&name).cloned() else { return Action::Done };
        let _guard = slot.lock.read().await;
        let Some(active) = slot.active() else { return Action::Done };
        let result = match self.pods.get(&uid) {
            Some(pod) => active.providers.allocate(&active.node, &pod).await,
            None => active.providers.release(&active.node, &uid).await,
        };
        let Err(error) = result else { return Action::Done };
        tracing::warn!(node = name, pod = %uid, %error, "will try the pod again");
        Action::Failed
    }

    fn custom<K: Resource<DynamicType = ()>>(&self) -> Api<DynamicObject> {
        Api::all_with(self.client.clone(), &ApiResource::erase::<K>(&()))
    }

    /// Counts a kind that is not installed as having no objects.
    async fn or_empty<K: Resource<DynamicType = ()>, T>(&self, change: Change<T>) -> Change<T> {
        if !matches!(change, Change::Failed(_)) {
            return change;
        }
        let (api, params) = (self.custom::<K>(), ListParams::default().limit(1));
        match self.lane.send(|| api.list(&params)).await {
            Err(error) if error.code() == Some(404) => Change::Listed(Vec::new()),
            _ => change,
        }
    }
}

/// Gives each node a task, and tells it what is asked of the node.
async fn follow_nodes(context: &Arc<Context>, mut pods_listed: watch::Receiver<bool>) {
    let mut nodes = Watch::new(Api::<Node>::all(context.client.clone()), None, NodeFacts::of);
    let mut cni_nodes = Watch::new(context.custom::<CniNode>(), None, view::parse);
    let mut eni_configs = Watch::new(context.custom::<EniConfig>(), None, view::parse);
    let (mut view, mut tasks, mut is_synced) = (View::default(), JoinSet::<String>::new(), false);
    loop {
        let mut affected = tokio::select! {
            biased;
            Some(ended) = tasks.join_next() => {
                // Only a provider can panic here, and its node would otherwise go unserved in silence.
                let name = ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
                context.shared.slots.lock().remove(&name);
                BTreeSet::from([name])
            }
            Ok(()) = pods_listed.changed(), if !is_synced => BTreeSet::new(),
            change = eni_configs.next() => {
                let changed = apply(&mut view.eni_configs, context.or_empty::<EniConfig, _>(change).await, "ENIConfigs");
                if changed.is_empty() { changed } else { node_names(&view) }
            }
            change = cni_nodes.next() => {
                let is_found = matches!(change, Change::Listed(_)) && !view.has_cni_node_kind;
                view.has_cni_node_kind |= is_found;
                let changed = apply(&mut view.cni_nodes, context.or_empty::<CniNode, _>(change).await, "CNINodes");
                if is_found { node_names(&view) } else { changed }
            }
            change = nodes.next() => apply(&mut view.nodes, change, "nodes"),
        };
        if !is_synced {
            is_synced = view.is_synced() && *pods_listed.borrow();
            if !is_synced {
                continue;
            }
            affected = node_names(&view);
            context.shared.synced.send_replace(true);
        }
        let mut slots = context.shared.slots.lock();
        for name in affected {
            let wish = view.wish(&name);
            if let Some(slot) = slots.get(&name) {
                slot.wish.send_if_modified(|known| std::mem::replace(known, wish) != *known);
            } else if wish.is_some() {
                let slot = slots.entry(name.clone()).or_default();
                slot.wish.send_replace(wish);
                tasks.spawn(NodeTask::new(context.clone(), name, slot.clone()).run());
            }
        }
    }
}

fn node_names(view: &View) -> BTreeSet<String> {
    view.nodes.iter().flatten().map(|(name, _)| name.clone()).collect()
}

/// Gives the names of the objects that may have changed.
fn apply<T>(known: &mut Option<BTreeMap<String, T>>, change: Change<(String, T)>, kind: &str) -> BTreeSet<String> {
    match change {
        Change::Listed(all) => {
            let former = known.replace(all.into_iter().collect()).unwrap_or_default();
            former.into_keys().chain(known.iter().flatten().map(|(name, _)| name.clone())).collect()
        }
        Change::Applied((name, object)) => {
            known.as_mut().map(|all| all.insert(name.clone(), object));
            BTreeSet::from([name])
        }
        Change::Deleted((name, _)) => {
            known.as_mut().map(|all| all.remove(&name));
            BTreeSet::from([name])
        }
        Change::Failed(error) => {
            tracing::warn!(error, "cannot watch {kind}");
            BTreeSet::new()
        }
    }
}

impl NodeManagerHandle {
    /// Whether pods, nodes and the custom resources have all been listed.
    pub fn is_synced(&self) -> bool {
        *self.0.synced.borrow()
    }

    /// The pods that request a provider's resource. This waits until all have been listed.
    pub async fn pods(&self) -> RequestingPods {
        let _ = self.0.synced.subscribe().wait_for(|is_synced| *is_synced).await;
        self.0.pods.clone()
    }

    /// Fails if the queue of pods, a node's lock or a provider is stuck.
    pub fn health(&self) -> Result<(), ResourceError> {
        let limit = self.0.settings.stuck_after;
        if self.0.pods.queue().longest_running() > limit {
            return Err(ResourceError::other(format!("work on a pod has taken over {limit:?}")));
        }
        let is_stuck = |slot: &Slot| slot.locking_since.lock().is_some_and(|since| since.elapsed() > limit);
        if let Some((name, _)) = self.0.slots.lock().iter().find(|(_, slot)| is_stuck(slot)) {
            return Err(ResourceError::other(format!("the lock of node {name} has been awaited for over {limit:?}")));
        }
        self.0.providers.lock().list.iter().try_for_each(|provider| provider.health())
    }

    /// The figures that [`register_metrics`](Self::register_metrics) shows.
    pub fn operations(&self) -> OperationMetrics {
        self.0.providers.lock().metrics.clone()
    }

    /// Adds the manager's metrics to `registry`.
    pub fn register_metrics(&self, registry: &mut Registry) {
        self.operations().register(registry);
        let help = "Pods that waited for an allocation or a release when work on one last began";
        registry.register("resource_queue_depth", help, self.0.queue_depth.clone());
    }
}
