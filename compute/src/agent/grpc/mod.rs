//! [`Agents`] over gRPC and mutual TLS.

mod channel;
mod handle;
mod transport;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::Mutex;
use provider_core::{Clock, InstanceId, error_chain};
use vm_agent_proto::v1;

use self::channel::quick;
use self::handle::GrpcAgent;
use super::bootstrap::{BootstrapAction, Bootstrapped, PeerCertificate, decide};
use super::dial::Dialler;
use super::{Agent, AgentError, Agents, Authority, AuthorityError, EcrImages};

/// Reaches agents over the network.
#[derive(Clone)]
pub struct GrpcAgents(Arc<GrpcClient>);

/// Settings for [`GrpcAgents`].
pub struct GrpcAgentsBuilder {
    authority: Authority,
    certificate_lifetime: Duration,
    ecr: Option<Arc<EcrImages>>,
    may_act: Box<dyn Fn() -> bool + Send + Sync>,
}

struct GrpcClient {
    settings: GrpcAgentsBuilder,
    dialler: Dialler,
    bootstrapped: Mutex<Bootstrapped>,
}

impl GrpcAgents {
    /// Begins with certificates that last 30 days. `authority` is the one that new instances trust.
    pub fn builder(authority: Authority) -> GrpcAgentsBuilder {
        GrpcAgentsBuilder {
            authority,
            certificate_lifetime: Duration::from_secs(30 * 24 * 3600),
            ecr: None,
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
        Ok(GrpcAgents(Arc::new(GrpcClient { settings: self, dialler, bootstrapped: Mutex::default() })))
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

impl GrpcClient {
    /// Returns what the agent says of itself, and when its certificate now runs out.
    async fn bootstrap(
        &self,
        id: &InstanceId,
        address: SocketAddr,
    ) -> Result<(v1::Description, Timestamp), AgentError> {
        let (clock, lifetime) = (Clock::default(), self.settings.certificate_lifetime);
        let dialled = self.dialler.dial(id, address).await?;
        let mut client = channel::over(dialled.stream);
        let description = quick(client.describe(v1::Empty {})).await?;
        let peer = PeerCertificate {
            remaining: dialled.certified_until.map(|end| clock.until(end)),
            bootstrapped_before: self.bootstrapped.lock().contains(id),
        };
        let remaining = match decide(id, &description, &peer, lifetime) {
            BootstrapAction::Refuse(why) => return Err(AgentError::Unreachable(why.into())),
            BootstrapAction::OtherRevision => return Err(AgentError::OtherRevision(description.protocol_revision)),
            BootstrapAction::Current => peer.remaining.unwrap_or_default(),
            BootstrapAction::Certify => {
                let request = quick(client.get_signing_request(v1::Empty {})).await?;
                let certificate = dialled.authority.certify_agent(id, &request.der, lifetime).map_err(|error| {
                    AgentError::Failed(format!("the agent's signing request is no good: {}", error_chain(&error)))
                })?;
                self.check_fence()?;
                quick(client.install_certificate(v1::Certificate { der: certificate.to_vec().into() })).await?;
                lifetime
            }
        };
        self.bootstrapped.lock().insert(id);
        Ok((description, clock.now().checked_add(remaining).unwrap_or(Timestamp::MAX)))
    }

    fn check_fence(&self) -> Result<(), AgentError> {
        if (self.settings.may_act)() {
            Ok(())
        } else {
            Err(AgentError::Unreachable("this replica no longer leads".into()))
        }
    }
}
