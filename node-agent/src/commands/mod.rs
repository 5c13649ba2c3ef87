//! The commands by which people look after an installation.

pub mod cleanup;
pub mod cost;
pub mod debug;
pub mod doctor;
pub mod history;
pub mod iam_policy;
pub mod import;
pub mod init;
pub mod logs;
pub mod manifests;
pub mod nodes;
pub mod output;
pub mod status;

mod pod_name;
mod records;
mod target;
