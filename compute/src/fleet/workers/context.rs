//! What workers work with.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::cloud::{Backoff, CloudError};
use provider_core::pod::Cause;
use provider_core::{GroupSource, InstanceId, Pacer};
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;
use vm_agent_proto::v1::Description;

use crate::agent::{AgentError, Agents};
use crate::class::Requirements;
use crate::ec2::{Ec2Client, Instance};
use crate::fleet::cluster::Cluster;
use crate::fleet::controller::{Controller, WorkerHandle};
use crate::fleet::model::{ManagedInstance, Model};
use crate::settings::FleetSettings;

/// The pauses between tries of something that has to succeed in the end.
pub const RETRY: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
const BOOTSTRAP_TIME_LIMIT: Duration = Duration::from_secs(10);

pub struct Context {
    pub controller: Controller,
    pub settings: Arc<FleetSettings>,
    pub ec2: Ec2Client,
    pub agents: Arc<dyn Agents>,
    pub cluster: Arc<dyn Cluster>,
    pub groups: Option<Arc<dyn GroupSource>>,
    pub namespaces: Option<kube::Client>,
    pub bootstraps: Semaphore,
    pub bootstrap_pacer: Pacer,
    pub claim_pacer: Pacer,
    pub planned: Notify,
    /// Held by the worker that is finding out why its instance did not boot.
    pub boot_failure_turn: tokio::sync::Mutex<()>,
}

impl Context {
    pub async fn bootstrap(&self, id: &InstanceId, address: Option<SocketAddr>) -> Result<Description, AgentError> {
        let address = address.ok_or_else(|| AgentError::Unreachable("it has no address".into()))?;
        let _permit = self.bootstraps.acquire().await;
        self.bootstrap_pacer.wait().await;
        let description = timeout(BOOTSTRAP_TIME_LIMIT, self.agents.bootstrap(id, address)).await;
        let description = description.map_err(|_| AgentError::Unreachable("no answer in time".into()))??;
        self.controller.agent_answered();
        Ok(description)
    }

    /// Asks EC2 about one instance, and gives the model the answer.
    pub async fn refresh(&self, id: &InstanceId) -> Result<Option<Instance>, CloudError> {
        let seen = self.ec2.describe.request(id.clone()).await?;
        self.controller.update(|model| model.observe(id, seen.as_ref()));
        Ok(seen)
    }

    /// What a pod needs. The error is why it cannot have it, or nothing while the fleet is starting.
    pub fn requirements(&self, pod: &Pod) -> Result<Requirements, Option<Cause>> {
        let (class, types) = self.controller.read(|model| model.class_for(pod))?;
        Ok(class.resolve(pod, &types)?)
    }

    pub fn instance<T>(&self, id: &InstanceId, look: impl FnOnce(&ManagedInstance) -> T) -> Option<T> {
        self.controller.read(|model| model.instance(id).map(look))
    }
}

/// Does what one instance's role calls for. Once that role has changed, it can neither read nor change the model.
pub struct InstanceWorker<'a> {
    pub context: &'a Context,
    pub handle: WorkerHandle,
}

impl InstanceWorker<'_> {
    pub fn id(&self) -> &InstanceId {
        &self.handle.id
    }

    pub fn read<T>(&self, look: impl FnOnce(&Model, &ManagedInstance) -> T) -> Option<T> {
        let is_current = |_: &&ManagedInstance| !self.handle.stopped.is_cancelled();
        self.context.controller.read(|model| model.instance(self.id()).filter(is_current).map(|it| look(model, it)))
    }

    pub fn update<T>(&self, transition: impl FnOnce(&mut Model, &InstanceId) -> T) -> Option<()> {
        self.context
            .controller
            .update(|model| (!self.handle.stopped.is_cancelled()).then(|| drop(transition(model, self.id()))))
    }

    pub async fn bootstrap(&self) -> Result<Description, AgentError> {
        let address = self.read(|_, instance| instance.agent_address(&self.context.settings)).flatten();
        self.context.bootstrap(self.id(), address).await
    }
}
