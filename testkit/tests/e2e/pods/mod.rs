//! Pods behave as they do on a kubelet.
//!
//! Whatever takes minutes, such as a back-off that grows to its cap, is tested on virtual time in `vm-agent`.

mod environment;
mod hooks;
mod images;
mod jobs;
mod lifecycle;
mod logs;
mod network;
mod network_policies;
mod own_network;
mod probes;
mod process_runtime;
mod refusals;
mod resources;
mod security;
mod streams;
mod support;
mod volumes;

pub use support::get_page;
