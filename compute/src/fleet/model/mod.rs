//! All that the fleet knows, and every decision that it makes. Nothing here does I/O, locks or reads a clock.
//!
//! A worker reports what happened by calling one of [`Model`]'s transitions. What must be done next comes out as
//! [`Effect`]s. After a restart the model is rebuilt from EC2, the agents and the API server.

mod adoption;
mod advance;
mod catalog;
mod claims;
mod drift;
mod effects;
mod garbage_collection;
mod hosts;
mod instances;
mod kept;
mod launches;
mod lifecycle;
mod metering;
mod offerings;
mod pending;
mod planner;
mod pod_groups;
mod recent_images;
mod records;
mod reports;
mod reservations;
mod restart;
mod state;
mod termination;

pub use adoption::LookUp;
pub use drift::pod_details;
pub use effects::{Effect, Job};
pub use instances::{ManagedInstance, Role};
pub use metering::{InstanceContext, Terms};
#[cfg(feature = "ec2")]
pub use offerings::Offering;
pub use pending::WaitStatus;
pub use planner::{Allocation, Launch, Stage, Ticket};
pub use state::Model;
pub use termination::{Pods, Trigger};
