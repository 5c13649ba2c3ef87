//! Trunk and branch interfaces, which give pods on ordinary nodes security groups of their own.
//!
//! [`BranchController`] is the whole job.

mod allocator;
mod annotation;
mod context;
mod controller;
mod delete_queue;
mod describe;
mod installation;
mod limits;
mod orphans;
mod provider;
mod reconcile;
mod retry;
mod settings;
mod tags;
mod trunk;
mod trunk_cache;
mod trunk_state;

pub use controller::{BranchController, BranchHandle};
#[doc(hidden)]
pub use installation::{Installation, TrunkingError};
pub use settings::{BranchSettings, BranchSettingsError};
pub use tags::{INSTANCE as INSTANCE_TAG, Owner};
