//! The one task that works on each node.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio::sync::{RwLock, RwLockWriteGuard, watch};
use tokio::time::{Instant, timeout_at};

use super::cadence::Cadence;
use super::manager::Context;
use super::providers::{Failures, Providers};
use super::view::{CustomNetwork, NodeFacts, Role, Wish};
use super::{CniNode, CniNodeSpec, ManagedNode, Reconciled, ResourceError, Support};
use crate::cloud::Backoff;
use crate::events::{Cause, EventKind};
use crate::requests::RequestError;
use crate::{InstanceId, error_chain};

const RETRY: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_mins(2));

/// An initialised node, and the providers that serve it.
pub(super) struct Active {
    pub(super) node: ManagedNode,
    pub(super) providers: Providers,
    network: Option<CustomNetwork>,
}

/// What a node's task shares with the rest of the manager.
#[derive(Default)]
pub(super) struct Slot {
    /// `None` once the Node is deleted.
    pub(super) wish: watch::Sender<Option<Wish>>,
    /// Work on pods reads it; a change to an initialised node writes it.
    pub(super) lock: RwLock<()>,
    pub(super) locking_since: Mutex<Option<Instant>>,
    active: Mutex<Option<Arc<Active>>>,
}

impl Slot {
    pub(super) fn active(&self) -> Option<Arc<Active>> {
        self.active.lock().clone()
    }

    async fn exclude_pods(&self) -> RwLockWriteGuard<'_, ()> {
        *self.locking_since.lock() = Some(Instant::now());
        let guard = self.lock.write().await;
        *self.locking_since.lock() = None;
        guard
    }
}

#[derive(Debug, thiserror::Error)]
enum StepError {
    #[error("cannot look up the node's instance or subnet")]
    LookUp(#[source] ResourceError),
    #[error("cannot initialise the node")]
    Initialise(#[source] Failures),
    #[error("cannot update the node")]
    Update(#[source] Failures),
    #[error("cannot de-initialise the node")]
    Deinitialise(#[source] Failures),
    #[error("cannot advertise the node's capacity")]
    Advertise(#[source] RequestError),
    #[error("cannot create the node's CNINode")]
    CniNode(#[source] RequestError),
}

pub(super) struct NodeTask {
    context: Arc<Context>,
    name: String,
    slot: Arc<Slot>,
    cadence: Cadence,
    reconcile_at: Instant,
    deleted_at: Option<Instant>,
    /// A node that no longer serves pods, until its providers have let go of it.
    leaving: Option<Arc<Active>>,
    /// Whether capacity that this task advertised may still stand.
    has_advertised: bool,
}

impl NodeTask {
    pub(super) fn new(context: Arc<Context>, name: String, slot: Arc<Slot>) -> Self {
        let cadence = Cadence::new(context.settings.reconcile_interval);
        let reconcile_at = Instant::now();
        Self { context, name, slot, cadence, reconcile_at, deleted_at: None, leaving: None, has_advertised: false }
    }

    /// Ends, with the node's name, when the node is deleted and de-initialised.
    pub(super) async fn run(mut self) -> String {
        let mut wishes = self.slot.wish.subscribe();
        let mut retry = RETRY;
        loop {
            let wish = wishes.borrow_and_update().clone();
            let outcome = match &wish {
                Some(wish) => Box::pin(self.serve(wish)).await,
                None => Box::pin(self.wind_up()).await,
            };
            let wake_at = match outcome {
                Ok(None) if wish.is_none() => return self.name,
                Ok(wake_at) => {
                    retry = RETRY;
                    wake_at
                }
                Err(error) => {
                    let message = error_chain(&error);
                    tracing::warn!(node = self.name, error = message, "will try the node again");
                    if let Some(wish) = &wish {
                        self.warn(&wish.facts, Cause::new("NodeResourcesFailed", message));
                    }
                    Some(Instant::now() + retry.step())
                }
            };
            match wake_at {
                Some(time) => drop(timeout_at(time, wishes.changed()).await),
                None => drop(wishes.changed().await),
            }
        }
    }

    /// One pass over a node that exists. Gives the time of the next, if one is due without a change.
    async fn serve(&mut self, wish: &Wish) -> Result<Option<Instant>, StepError> {
        self.deleted_at = None;
        let created = if wish.lacks_cni_node { self.create_cni_node(&wish.facts).await } else { Ok(()) };
        if let Some(active) = self.slot.active().filter(|_| Instant::now() >= self.reconcile_at) {
            self.reconcile(&active).await;
        }
        let is_other = |id: &InstanceId| self.slot.active().is_some_and(|active| active.node.instance.id != *id);
        if wish.role == Role::Unmanaged || matches!(&wish.role, Role::Managed(id, _) if is_other(id)) {
            self.stop_serving().await;
        }
        self.deinitialise().await?;
        match (&wish.role, self.slot.active()) {
            (Role::Unmanaged, _) => {}
            (Role::Unclear(cause), _) => self.warn(&wish.facts, cause.clone()),
            (Role::Managed(id, network), None) => self.initialise(&wish.facts, id, network).await?,
            (Role::Managed(_, network), Some(active)) => self.update(&wish.facts, &active, network).await?,
        }
        self.advertise(wish).await?;
        created.map(|()| self.slot.active().map(|_| self.reconcile_at))
    }

    async fn wind_up(&mut self) -> Result<Option<Instant>, StepError> {
        let due = *self.deleted_at.get_or_insert_with(Instant::now) + self.context.settings.deleted_node_delay;
        if self.slot.active().is_some() && Instant::now() < due {
            return Ok(Some(due));
        }
        self.stop_serving().await;
        self.deinitialise().await.map(|()| None)
    }

    async fn initialise(
        &mut self,
        facts: &NodeFacts,
        id: &InstanceId,
        network: &Option<CustomNetwork>,
    ) -> Result<(), StepError> {
        let instance = self.context.instances.instance(id).await.map_err(StepError::LookUp)?;
        let mut providers = self.context.providers.clone();
        providers.list.retain(|provider| {
            let support = provider.supports(&instance);
            if support == Support::UnknownType {
                let (resource, name) = (provider.resource(), &instance.instance_type);
                let message = format!("The node gets no {resource}: its limit on the instance type {name} is unknown");
                self.warn(facts, Cause::new("UnsupportedInstanceType", message));
            }
            support == Support::Yes
        });
        let node = self.describe(facts, instance, network).await?;
        providers.initialise(&node).await.map_err(StepError::Initialise)?;
        self.publish(Active { node, providers, network: network.clone() });
        self.reconcile_at = Instant::now() + self.cadence.restart();
        Ok(())
    }

    async fn update(
        &self,
        facts: &NodeFacts,
        active: &Active,
        network: &Option<CustomNetwork>,
    ) -> Result<(), StepError> {
        if active.network == *network && active.node.reference == facts.reference {
            return Ok(());
        }
        let node = self.describe(facts, active.node.instance.clone(), network).await?;
        let _guard = self.slot.exclude_pods().await;
        active.providers.update(&node).await.map_err(StepError::Update)?;
        self.publish(Active { node, providers: active.providers.clone(), network: network.clone() });
        Ok(())
    }

    async fn describe(
        &self,
        facts: &NodeFacts,
        instance: super::InstanceDetails,
        network: &Option<CustomNetwork>,
    ) -> Result<ManagedNode, StepError> {
        let subnet = network.as_ref().map_or(&instance.subnet, |custom| &custom.subnet);
        let subnet = self.context.instances.subnet(subnet).await.map_err(StepError::LookUp)?;
        let mut node = ManagedNode::new(&self.name, instance, subnet);
        (node.reference, node.pods) = (facts.reference.clone(), self.context.pods.clone());
        if let Some(custom) = network.as_ref().filter(|custom| !custom.groups.is_empty()) {
            node.groups.clone_from(&custom.groups);
        }
        Ok(node)
    }

    fn publish(&self, active: Active) {
        *self.slot.active.lock() = Some(Arc::new(active));
        self.context.pods.retry_on(&self.name);
    }

    async fn stop_serving(&mut self) {
        let _guard = self.slot.exclude_pods().await;
        self.leaving = self.slot.active.lock().take().or(self.leaving.take());
    }

    async fn deinitialise(&mut self) -> Result<(), StepError> {
        if let Some(leaving) = &self.leaving {
            leaving.providers.deinitialise(&leaving.node).await.map_err(StepError::Deinitialise)?;
        }
        self.leaving = None;
        Ok(())
    }

    async fn reconcile(&mut self, active: &Active) {
        let found = active.providers.reconcile(&active.node).await;
        match &found {
            Ok(Reconciled::Lost) => self.stop_serving().await,
            Ok(_) => {}
            Err(error) => tracing::warn!(node = self.name, %error, "cannot reconcile the node"),
        }
        let pause = if matches!(found, Ok(Reconciled::Clean)) { self.cadence.relax() } else { self.cadence.restart() };
        self.reconcile_at = Instant::now() + pause;
    }

    /// Sets the capacity of a ready node, and withdraws it from one that has stopped being managed.
    async fn advertise(&mut self, Wish { facts, role, .. }: &Wish) -> Result<(), StepError> {
        let mut changes = Map::new();
        let active = self.slot.active();
        if let Some(active) = active.as_ref().filter(|_| facts.is_ready) {
            for provider in &active.providers.list {
                let capacity = provider.capacity(&active.node).to_string();
                if facts.capacity.get(provider.resource()) != Some(&capacity) {
                    changes.insert(provider.resource().to_owned(), capacity.into());
                }
            }
            self.has_advertised = true;
        } else if *role == Role::Unmanaged && self.has_advertised {
            changes.extend(self.context.providers.resources().into_iter().map(|name| (name.to_owned(), Value::Null)));
        }
        if !changes.is_empty() {
            let status = json!({ "capacity": changes, "allocatable": changes });
            let patch = Patch::Merge(json!({ "metadata": { "uid": facts.reference.uid }, "status": status }));
            let (nodes, params) = (Api::<Node>::all(self.context.client.clone()), PatchParams::default());
            let sent = self.context.lane.send(|| nodes.patch_status(&self.name, &params, &patch)).await;
            sent.map_err(StepError::Advertise)?;
        }
        self.has_advertised &= *role != Role::Unmanaged;
        Ok(())
    }

    async fn create_cni_node(&self, facts: &NodeFacts) -> Result<(), StepError> {
        let mut object = CniNode::new(&self.name, CniNodeSpec::default());
        object.metadata.owner_references = Some(vec![OwnerReference {
            api_version: "v1".to_owned(),
            kind: "Node".to_owned(),
            name: self.name.clone(),
            uid: facts.reference.uid.clone().unwrap_or_default(),
            controller: Some(true),
            block_owner_deletion: None,
        }]);
        let (api, params) = (Api::<CniNode>::all(self.context.client.clone()), PostParams::default());
        match self.context.lane.send(|| api.create(&params, &object)).await {
            Err(error) if error.code() != Some(409) => Err(StepError::CniNode(error)),
            _ => Ok(()),
        }
    }

    fn warn(&self, facts: &NodeFacts, cause: Cause) {
        self.context.recorder.record(facts.reference.clone(), EventKind::Warning, cause);
    }
}
