//! What is asked of the kernel directly.

mod conntrack;
mod generation;
mod namespace;
mod netlink;

pub(super) use conntrack::delete_stale_udp;
pub(super) use generation::{RuleChanges, generation};
pub(super) use namespace::{create_namespace, give_address, in_namespace, set_mark};
