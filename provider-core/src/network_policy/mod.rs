//! What each pod's NetworkPolicies allow, as addresses and ports, for providers that filter their pods' traffic.
//!
//! A policy's peers are looked up once for all the pods that it selects. Only IPv4 is covered. A pod with `hostNetwork`
//! is neither selected nor a peer.

mod allowed;
mod policies;
mod resolve;
mod rule;
mod store;
#[cfg(test)]
mod tests;

pub use allowed::{Allow, PodPolicy, PortRange};
pub use policies::{NetworkPolicies, Subscription};
