//! A virtual node's Node object and its Lease.

mod lease;
mod ownership;
mod plan;
mod registration;
mod release;
mod state;

pub(super) use self::lease::renew_lease;
pub(super) use self::registration::{Registration, delete_when_empty};
pub use self::release::{NodeChange, ReleaseNodes};
pub(super) use self::state::{NodeState, Zone};
