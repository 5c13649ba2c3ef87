//! Talking to the agent on each instance.

mod api;
mod authority;
mod bootstrap;
mod ca_secret;
mod dial;
mod ecr;
mod grpc;
mod push;

pub use api::{Agent, AgentError, Agents, Replies};
#[cfg(any(test, feature = "mock"))]
pub use api::{MockAgent, MockAgents};
pub use authority::{Authority, AuthorityError};
pub use ca_secret::AuthoritySecrets;
pub use ecr::EcrImages;
pub(crate) use ecr::Repository as EcrRepository;
pub use grpc::{GrpcAgents, GrpcAgentsBuilder};
pub use push::AgentProgram;
