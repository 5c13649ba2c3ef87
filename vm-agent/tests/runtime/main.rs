//! Both runtimes with real processes and real `runc`. Each test runs in namespaces of its own, and needs root.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, reason = "test helpers")]

mod containers;
mod fixture;
mod isolation;
mod lifecycle;
mod processes;
mod sessions;
