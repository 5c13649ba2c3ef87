//! The Node objects of the virtual nodes, and their Leases.
//!
//! `demand` is what the pods ask for. From it `group` decides which Nodes there are, `capacity` how large they are, and
//! `plan` what is written to each. `controller` does the requests.

mod capacity;
mod controller;
mod demand;
mod group;
mod lease;
mod member;
mod ownership;
mod passed_over;
mod plan;
mod registration;
mod release;
mod state;
#[cfg(test)]
mod tests;

pub(super) use self::controller::NodeController;
pub(super) use self::demand::{Demand, PodDemand};
pub(super) use self::lease::renew_leases;
pub use self::release::{NodeChange, ReleaseNodes};
pub(super) use self::state::Registered;
