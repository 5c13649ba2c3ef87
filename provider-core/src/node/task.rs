//! The one task that works on each node.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Map, Value, json};
use tokio::time::{Instant, timeout_at};

use super::desired::{DesiredNode, NodeSnapshot};
use super::entry::{InitialisedNode, NodeEntry};
use super::error::NodeError;
use super::handle::ManagerState;
use super::managed::{InstanceDetails, InstanceSource, ManagedNode};
use super::provider::{Reconciled, Support};
use super::resync::ResyncInterval;
use super::selector::{CustomNetwork, NodeSelector, Selection};
use super::settings::NodeManagerSettings;
use crate::cloud::Backoff;
use crate::events::{Cause, EventKind, Recorder};
use crate::requests::ConcurrencyLimit;
use crate::{InstanceId, error_chain};

const RETRY: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_mins(2));
const INSTANCE_TYPE_LABEL: &str = "node.kubernetes.io/instance-type";

/// What all nodes' tasks work with.
pub(super) struct TaskContext {
    pub(super) client: Client,
    pub(super) instances: Option<Arc<dyn InstanceSource>>,
    pub(super) selector: Arc<dyn NodeSelector>,
    pub(super) recorder: Recorder,
    pub(super) settings: NodeManagerSettings,
    pub(super) state: Arc<ManagerState>,
    pub(super) writes: ConcurrencyLimit,
}

pub(super) struct NodeTask {
    context: Arc<TaskContext>,
    name: String,
    entry: Arc<NodeEntry>,
    resync: ResyncInterval,
    deleted_at: Option<Instant>,
    /// A node that no longer serves pods, until its providers have de-initialised it.
    stopping: Option<Arc<InitialisedNode>>,
    /// Whether the Node may still have capacity that this task advertised.
    has_advertised: bool,
}

impl NodeTask {
    pub(super) fn new(context: Arc<TaskContext>, name: String, entry: Arc<NodeEntry>) -> Self {
        let resync = ResyncInterval::new(context.settings.reconcile_interval);
        Self { context, name, entry, resync, deleted_at: None, stopping: None, has_advertised: false }
    }

    /// Ends, with the node's name, when the node is deleted and de-initialised.
    pub(super) async fn run(mut self) -> String {
        let mut changes = self.entry.desired.subscribe();
        let mut retry = RETRY;
        loop {
            let desired = changes.borrow_and_update().clone();
            let outcome = match &desired {
                Some(desired) => Box::pin(self.sync(desired)).await,
                None => Box::pin(self.teardown()).await,
            };
            let wake_at = match &outcome {
                Ok(None) if desired.is_none() => return self.name,
                Ok(wake_at) => {
                    retry = RETRY;
                    *wake_at
                }
                Err(error) => {
                    let message = error_chain(error);
                    tracing::warn!(node = self.name, error = message, "will try the node again");
                    if let Some(desired) = &desired {
                        self.warn(&desired.node, Cause::new("NodeResourcesFailed", message));
                    }
                    Some(Instant::now() + retry.step())
                }
            };
            *self.entry.error.lock() = outcome.err().map(Arc::new);
            match wake_at {
                Some(time) => drop(timeout_at(time, changes.changed()).await),
                None => drop(changes.changed().await),
            }
        }
    }

    /// One pass over a node that exists. Returns the time of the next, if one is due without a change.
    async fn sync(&mut self, desired: &DesiredNode) -> Result<Option<Instant>, NodeError> {
        let (DesiredNode { node, selection, needs_set_up }, context) = (desired, &self.context);
        self.deleted_at = None;
        let set_up = if *needs_set_up {
            context.writes.admit(|| context.selector.set_up(&node.reference)).await
        } else {
            Ok(())
        };
        self.reconcile_if_due().await;
        let has_new_instance =
            self.entry.initialised().is_some_and(|it| node.instance.as_ref() != Ok(&it.node.instance.id));
        if *selection == Selection::Unmanaged || (matches!(selection, Selection::Managed(_)) && has_new_instance) {
            self.stop_serving().await;
        }
        self.deinitialise().await?;
        match (selection, &node.instance, self.entry.initialised()) {
            (Selection::Invalid(cause), ..) => self.warn(node, cause.clone()),
            (Selection::Managed(network), Ok(id), None) => self.initialise(node, id, network).await?,
            (Selection::Managed(network), _, Some(current)) => self.update(node, &current, network).await?,
            _ => {}
        }
        self.advertise(node, *selection == Selection::Unmanaged).await?;
        set_up.map(|()| self.entry.next_reconciliation()).map_err(NodeError::SetUp)
    }

    async fn teardown(&mut self) -> Result<Option<Instant>, NodeError> {
        let due = *self.deleted_at.get_or_insert_with(Instant::now) + self.context.settings.deleted_node_delay;
        if self.entry.initialised().is_some() && Instant::now() < due {
            return Ok(Some(due));
        }
        self.stop_serving().await;
        self.deinitialise().await.map(|()| None)
    }

    async fn initialise(
        &mut self,
        snapshot: &NodeSnapshot,
        id: &InstanceId,
        network: &Option<CustomNetwork>,
    ) -> Result<(), NodeError> {
        let labelled_type = || snapshot.labels.get(INSTANCE_TYPE_LABEL).cloned().unwrap_or_default();
        let instance = match &self.context.instances {
            Some(source) => source.instance(id).await.map_err(NodeError::LookUp)?,
            None => InstanceDetails::without_ec2(id.clone(), labelled_type()),
        };
        let mut providers = self.context.state.providers.lock().clone();
        providers.list.retain(|provider| {
            let name = &instance.instance_type;
            let why = match provider.supports(&instance) {
                Support::Yes => return true,
                Support::No => return false,
                Support::UnsupportedType => format!("the instance type {name} does not support it"),
                Support::UnknownType => format!("its limit on the instance type {name} is unknown"),
            };
            let message = format!("The node gets no {}: {why}", provider.resource());
            self.warn(snapshot, Cause::new("UnsupportedInstanceType", message));
            false
        });
        let node = self.describe(snapshot, instance, network).await?;
        providers.initialise(&node).await.map_err(NodeError::Initialise)?;
        *self.entry.reconcile_at.lock() = Some(Instant::now() + self.resync.reset());
        self.publish(InitialisedNode { node, providers, network: network.clone() });
        Ok(())
    }

    async fn update(
        &self,
        snapshot: &NodeSnapshot,
        current: &InitialisedNode,
        network: &Option<CustomNetwork>,
    ) -> Result<(), NodeError> {
        if current.network == *network && current.node.reference == snapshot.reference {
            return Ok(());
        }
        let node = self.describe(snapshot, current.node.instance.clone(), network).await?;
        let _guard = self.entry.exclude_pods().await;
        current.providers.update(&node).await.map_err(NodeError::Update)?;
        self.publish(InitialisedNode { node, providers: current.providers.clone(), network: network.clone() });
        Ok(())
    }

    async fn describe(
        &self,
        snapshot: &NodeSnapshot,
        instance: InstanceDetails,
        network: &Option<CustomNetwork>,
    ) -> Result<ManagedNode, NodeError> {
        let subnet = network.as_ref().map(|custom| &custom.subnet).or(instance.subnet.as_ref());
        let subnet = match self.context.instances.as_ref().zip(subnet) {
            Some((source, id)) => Some(source.subnet(id).await.map_err(NodeError::LookUp)?),
            None => None,
        };
        let mut node = ManagedNode::new(&self.name, instance, subnet);
        (node.reference, node.pods) = (snapshot.reference.clone(), self.context.state.pods.clone());
        if let Some(custom) = network.as_ref().filter(|custom| !custom.groups.is_empty()) {
            node.groups.clone_from(&custom.groups);
        }
        Ok(node)
    }

    fn publish(&self, initialised: InitialisedNode) {
        *self.entry.initialised.lock() = Some(Arc::new(initialised));
        self.context.state.pods.retry_on(&self.name);
    }

    async fn stop_serving(&mut self) {
        let _guard = self.entry.exclude_pods().await;
        self.stopping = self.entry.initialised.lock().take().or(self.stopping.take());
    }

    async fn deinitialise(&mut self) -> Result<(), NodeError> {
        if let Some(stopping) = &self.stopping {
            stopping.providers.deinitialise(&stopping.node).await.map_err(NodeError::Deinitialise)?;
        }
        self.stopping = None;
        Ok(())
    }

    async fn reconcile_if_due(&mut self) {
        let Some(current) = self.entry.initialised() else { return };
        if self.entry.reconcile_at.lock().take_if(|time| *time <= Instant::now()).is_none() {
            return;
        }
        let found = current.providers.reconcile(&current.node).await;
        match &found {
            Ok(Reconciled::Lost) => self.stop_serving().await,
            Ok(_) => {}
            Err(error) => tracing::warn!(node = self.name, %error, "cannot reconcile the node"),
        }
        let pause = if matches!(found, Ok(Reconciled::Clean)) { self.resync.increase() } else { self.resync.reset() };
        // A time that was set through the handle in the meantime is kept.
        self.entry.reconcile_at.lock().get_or_insert(Instant::now() + pause);
    }

    /// Sets the capacity of a ready node, and withdraws it from one that has stopped being managed.
    async fn advertise(&mut self, snapshot: &NodeSnapshot, is_unmanaged: bool) -> Result<(), NodeError> {
        let mut changes = Map::new();
        if let Some(current) = self.entry.initialised().filter(|_| snapshot.is_ready) {
            for provider in &current.providers.list {
                let capacity = provider.capacity(&current.node).to_string();
                if snapshot.capacity.get(provider.resource()) != Some(&capacity) {
                    changes.insert(provider.resource().to_owned(), capacity.into());
                }
            }
            self.has_advertised = true;
        } else if is_unmanaged && self.has_advertised {
            let resources = self.context.state.providers.lock().resources();
            changes.extend(resources.into_iter().map(|name| (name.to_owned(), Value::Null)));
        }
        if !changes.is_empty() {
            let status = json!({ "capacity": changes, "allocatable": changes });
            let patch = Patch::Merge(json!({ "metadata": { "uid": snapshot.reference.uid }, "status": status }));
            let (nodes, params) = (Api::<Node>::all(self.context.client.clone()), PatchParams::default());
            let sent = self.context.writes.send(|| nodes.patch_status(&self.name, &params, &patch)).await;
            sent.map_err(|error| NodeError::Advertise(error.into()))?;
        }
        self.has_advertised &= !is_unmanaged;
        Ok(())
    }

    fn warn(&self, snapshot: &NodeSnapshot, cause: Cause) {
        self.context.recorder.record(snapshot.reference.clone(), EventKind::Warning, cause);
    }
}
