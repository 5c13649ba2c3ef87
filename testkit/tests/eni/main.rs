//! The branch controller against a real API server and the EC2 simulator.

#![allow(clippy::unwrap_used)]

mod branches;
mod crashes;
mod drift;
mod listings;
mod nodes;
#[path = "../../../provider-core/examples/own_resource_provider.rs"]
#[allow(dead_code)]
mod own_resource_provider;
mod ownership;
mod providers;
mod relay;
mod world;
