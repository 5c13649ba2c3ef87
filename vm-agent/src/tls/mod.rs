//! Mutual TLS: the agent's own identity, and the check of its one client.

mod acceptor;
mod any_server;
mod crypto;
mod identity;
mod verifier;

pub(crate) use acceptor::Acceptor;
pub use any_server::AnyServer;
pub(crate) use crypto::provider;
pub(crate) use identity::{Identity, IdentityError};
