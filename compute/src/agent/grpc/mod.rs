//! [`Agents`] over gRPC and mutual TLS.

mod channel;
mod client;
mod handle;
mod transport;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use provider_core::InstanceId;
use vm_agent_proto::v1;

pub use self::client::GrpcAgentsBuilder;
use self::client::GrpcClient;
use self::handle::GrpcAgent;
use super::dial::Dialler;
use super::push::Pusher;
use super::{Agent, AgentError, AgentProgram, Agents, Authority, AuthorityError, EcrImages};

/// Reaches agents over the network.
#[derive(Clone)]
pub struct GrpcAgents(Arc<GrpcClient>);

impl GrpcAgents {
    /// Begins with certificates that last 30 days. `authority` is the one that new instances trust.
    pub fn builder(authority: Authority) -> GrpcAgentsBuilder {
        GrpcAgentsBuilder {
            authority,
            certificate_lifetime: Duration::from_secs(30 * 24 * 3600),
            ecr: None,
            programs: Vec::new(),
            may_act: Box::new(|| true),
        }
    }

    /// Also reaches the agents that were launched with another authority. Repeatable.
    ///
    /// # Errors
    /// If no client certificate can be made from it.
    pub fn add_authority(&self, authority: Authority) -> Result<(), AuthorityError> {
        self.0.dialler.add(authority).map_err(AuthorityError::Tls)
    }
}

impl GrpcAgentsBuilder {
    /// How long an agent's certificate lasts. It is renewed at half time.
    pub fn certificate_lifetime(self, certificate_lifetime: Duration) -> Self {
        Self { certificate_lifetime, ..self }
    }

    /// Reads ECR for images that are pulled ahead of a claim.
    pub fn ecr_images(self, ecr: Option<Arc<EcrImages>>) -> Self {
        Self { ecr, ..self }
    }

    /// Sends these to instances that wait for one. They are from [`AgentSettings`](crate::fleet::AgentSettings).
    pub fn programs(self, programs: Vec<AgentProgram>) -> Self {
        Self { programs, ..self }
    }

    /// Changes no agent while `may_act` is false, as it is for a leader whose lease has lapsed.
    pub fn fence(self, may_act: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { may_act: Box::new(may_act), ..self }
    }

    /// Makes the controller's certificate.
    ///
    /// # Errors
    /// If no client certificate can be made from the authority.
    pub fn build(self) -> Result<GrpcAgents, AuthorityError> {
        let dialler = Dialler::new(self.authority.clone()).map_err(AuthorityError::Tls)?;
        let pusher = Pusher::new(self.programs.clone());
        Ok(GrpcAgents(Arc::new(GrpcClient { settings: self, dialler, pusher, bootstrapped: Mutex::default() })))
    }
}

#[async_trait]
impl Agents for GrpcAgents {
    async fn bootstrap(&self, id: &InstanceId, address: SocketAddr) -> Result<v1::Description, AgentError> {
        Ok(self.0.bootstrap(id, address).await?.0)
    }

    fn agent(&self, id: &InstanceId, address: SocketAddr) -> Arc<dyn Agent> {
        Arc::new(GrpcAgent::new(self.0.clone(), id.clone(), address))
    }
}
