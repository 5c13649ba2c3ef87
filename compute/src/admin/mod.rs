//! What the commands of `node-agent` need to look after an installation, without a running fleet.

mod iam;
mod inventory;
#[cfg(feature = "ec2")]
mod preflight;

pub use iam::Permissions;
pub use inventory::{Inventory, OwnedResources};
#[cfg(feature = "ec2")]
pub use preflight::{Preflight, rules::admits};
