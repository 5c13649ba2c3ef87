//! The virtual kubelet against a real API server, with providers that run nothing.
#![cfg(test)]

mod inputs;
mod node;
#[expect(dead_code, reason = "the example's main")]
#[path = "../../../provider-core/examples/own_lifecycle.rs"]
mod own_lifecycle;
mod pods;
mod provider;
mod release;
mod rig;
