//! What all agents' connections share, and an agent's bootstrap.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use provider_core::{Clock, InstanceId, error_chain};
use vm_agent_proto::v1;

use super::channel::{self, quick};
use crate::agent::bootstrap::{BootstrapAction, Bootstrapped, PeerCertificate, decide};
use crate::agent::dial::Dialler;
use crate::agent::push::Pusher;
use crate::agent::{AgentError, AgentProgram, Authority, EcrImages};

/// Settings for [`GrpcAgents`](super::GrpcAgents).
pub struct GrpcAgentsBuilder {
    pub(super) authority: Authority,
    pub(super) certificate_lifetime: Duration,
    pub(super) ecr: Option<Arc<EcrImages>>,
    pub(super) programs: Vec<AgentProgram>,
    pub(super) may_act: Box<dyn Fn() -> bool + Send + Sync>,
}

pub(super) struct GrpcClient {
    pub(super) settings: GrpcAgentsBuilder,
    pub(super) dialler: Dialler,
    pub(super) pusher: Arc<Pusher>,
    pub(super) bootstrapped: Mutex<Bootstrapped>,
}

impl GrpcClient {
    /// Returns what the agent says of itself, and when its certificate now runs out.
    pub async fn bootstrap(
        &self,
        id: &InstanceId,
        address: SocketAddr,
    ) -> Result<(v1::Description, Timestamp), AgentError> {
        let (clock, lifetime) = (Clock::default(), self.settings.certificate_lifetime);
        if self.pusher.is_pushing(address) {
            return Err(AgentError::Unreachable("the agent is being sent to it".into()));
        }
        let dialled = self.dialler.dial(id, address).await.inspect_err(|error| {
            if speaks_no_tls(error) && !self.bootstrapped.lock().contains(id) {
                self.pusher.begin(address);
            }
        })?;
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

    pub fn check_fence(&self) -> Result<(), AgentError> {
        if (self.settings.may_act)() {
            Ok(())
        } else {
            Err(AgentError::Unreachable("this replica no longer leads".into()))
        }
    }
}

fn speaks_no_tls(error: &AgentError) -> bool {
    let AgentError::Unreachable(cause) = error else { return false };
    let inner = cause.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    matches!(inner.and_then(|it| it.downcast_ref()), Some(rustls::Error::InvalidMessage(_)))
}
