//! Watches nodes and pods, and drives the providers.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::core::{Expression, Selector};
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::desired::{DesiredNode, NodeSnapshot};
use super::handle::{ManagerState, NodeManagerHandle};
use super::managed::InstanceSource;
use super::pods::{PodKey, PodSnapshot};
use super::provider::ResourceProvider;
use super::selector::{AffectedNodes, NodeSelector};
use super::settings::NodeManagerSettings;
use super::store::ObjectStore;
use super::task::{NodeTask, TaskContext};
use crate::Action;
use crate::events::Recorder;
use crate::requests::ConcurrencyLimit;
use crate::watch::{Change, Watch};

const CONCURRENT_NODE_WRITES: usize = 16;
const DEFAULT_LABEL: &str = "vpc.amazonaws.com/has-trunk-attached";

/// Drives [`ResourceProvider`]s for every managed node.
///
/// Choose those with [`node_selector`](Self::node_selector). Without one, they are the nodes that have the label
/// `vpc.amazonaws.com/has-trunk-attached`.
pub struct NodeManager {
    context: TaskContext,
}

impl NodeManager {
    /// A manager without providers. The caller runs `recorder`.
    pub fn new(
        client: Client,
        instances: Arc<dyn InstanceSource>,
        recorder: Recorder,
        settings: NodeManagerSettings,
    ) -> Self {
        let mut manager = Self::without_ec2(client, recorder, settings);
        manager.context.instances = Some(instances);
        manager
    }

    /// The same for providers that need nothing from EC2. Of each instance, only the id and the type that its Node
    /// names are filled in, and no node has a subnet.
    pub fn without_ec2(client: Client, recorder: Recorder, settings: NodeManagerSettings) -> Self {
        let state = Arc::new(ManagerState { stuck_after: settings.stuck_after, ..ManagerState::default() });
        let selector = Arc::new(Selector::from(Expression::Exists(DEFAULT_LABEL.to_owned())));
        let writes = ConcurrencyLimit::new(CONCURRENT_NODE_WRITES);
        Self { context: TaskContext { client, instances: None, selector, recorder, settings, state, writes } }
    }

    /// Manages the nodes that `selector` chooses, such as a label [`Selector`].
    #[must_use]
    pub fn node_selector(mut self, selector: impl NodeSelector + 'static) -> Self {
        self.context.selector = Arc::new(selector);
        self
    }

    /// Adds a provider. They are initialised in this order.
    #[must_use]
    pub fn provider(self, provider: Arc<dyn ResourceProvider>) -> Self {
        self.context.state.providers.lock().list.push(provider);
        self
    }

    /// For nodes' state, health, metrics and introspection.
    pub fn handle(&self) -> NodeManagerHandle {
        NodeManagerHandle(self.context.state.clone())
    }

    /// Works until it is dropped.
    pub async fn run(self) {
        let context = Arc::new(self.context);
        let (pods_listed, listed) = watch::channel(false);
        let workers = context.state.pods.queue().run(context.settings.workers, |key| sync_pod(&context.state, key));
        tokio::join!(watch_pods(&context, pods_listed), watch_nodes(&context, listed), workers);
    }
}

async fn watch_pods(context: &TaskContext, listed: watch::Sender<bool>) {
    let (pods, resources) = (&context.state.pods, context.state.providers.lock().resources());
    let mut changes = Watch::new(Api::<Pod>::all(context.client.clone()), None, PodSnapshot::of);
    loop {
        match changes.next().await {
            Change::Listed(all) => {
                pods.replace(all, &resources);
                listed.send_replace(true);
            }
            Change::Applied(snapshot) => pods.apply(snapshot, &resources),
            Change::Deleted(snapshot) => snapshot.uid.iter().for_each(|uid| pods.remove(uid)),
            Change::Failed(error) => tracing::warn!(error, "cannot watch pods"),
        }
    }
}

/// A pod on a node that is not initialised is dropped here, and queued again once the node is.
async fn sync_pod(state: &ManagerState, (name, uid): PodKey) -> Action {
    state.queue_depth.set(state.pods.queue().depth().saturating_sub(1).try_into().unwrap_or(i64::MAX));
    let Some(entry) = state.entry(&name) else { return Action::Done };
    let _guard = entry.lock.read().await;
    let Some(initialised) = entry.initialised() else { return Action::Done };
    let result = match state.pods.get(&uid) {
        Some(pod) => initialised.providers.allocate(&initialised.node, &pod).await,
        None => initialised.providers.release(&initialised.node, &uid).await,
    };
    let Err(error) = result else { return Action::Done };
    tracing::warn!(node = name, pod = %uid, %error, "will try the pod again");
    Action::Failed
}

/// Gives each node a task, and sends it the node's desired state.
async fn watch_nodes(context: &Arc<TaskContext>, mut pods_listed: watch::Receiver<bool>) {
    let state = &context.state;
    let mut changes = Watch::new(Api::<Node>::all(context.client.clone()), None, NodeSnapshot::of);
    let mut selector_changes = context.selector.watch().fuse();
    let (mut nodes, mut tasks, mut is_synced) = (ObjectStore::default(), JoinSet::<String>::new(), false);
    loop {
        let mut affected = tokio::select! {
            biased;
            Some(ended) = tasks.join_next() => {
                // Only a provider can panic here, and its node would otherwise go unserved in silence.
                let name = ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
                state.entries.lock().remove(&name);
                BTreeSet::from([name])
            }
            Ok(()) = pods_listed.changed(), if !is_synced => BTreeSet::new(),
            Some(affected) = selector_changes.next() => match affected {
                AffectedNodes::All => nodes.names(),
                AffectedNodes::Named(names) => names,
            },
            change = changes.next() => nodes.apply(change, "nodes"),
        };
        if !is_synced {
            is_synced = nodes.is_synced() && context.selector.is_synced() && *pods_listed.borrow();
            if !is_synced {
                continue;
            }
            affected = nodes.names();
            state.synced.send_replace(true);
        }
        for name in affected {
            let desired = nodes.get(&name).map(|node| DesiredNode::new(&name, node.clone(), &*context.selector));
            if let Some(entry) = state.entry(&name) {
                entry.desired.send_if_modified(|known| std::mem::replace(known, desired) != *known);
            } else if desired.is_some() {
                let entry = state.entries.lock().entry(name.clone()).or_default().clone();
                entry.desired.send_replace(desired);
                tasks.spawn(NodeTask::new(context.clone(), name, entry).run());
            }
        }
    }
}
