//! Trunk and branch interfaces, which give pods on ordinary nodes security groups of their own.
//!
//! [`BranchController`] is the whole job. [`Installation`] lists and removes what it made.

mod allocate;
mod annotation;
mod controller;
mod directory;
mod drift;
mod installation;
mod ledger;
mod limits;
mod provider;
mod release;
mod repeat;
mod settings;
mod sweep;
mod tags;
mod trunk;

pub use controller::{BranchController, BranchHandle};
pub use installation::{Installation, TrunkingError};
pub use settings::{BranchSettings, BranchSettingsError};
pub use tags::{INSTANCE as INSTANCE_TAG, Owner};
