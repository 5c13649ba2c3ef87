//! The EC2 simulator, driven through the real SDK.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail it by panicking")]

mod faults;
mod hosts;
mod http;
mod hypervisor;
mod interfaces;
mod launch;
mod lifecycle;
mod limits;
mod listing;
mod metadata;
mod support;
mod tags;
mod volumes;
