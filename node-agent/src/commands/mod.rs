//! The commands by which people look after an installation.

pub mod cleanup;
pub mod doctor;
pub mod iam_policy;
pub mod import;
pub mod manifests;
pub mod nodes;
pub mod output;
pub mod status;

mod target;
