//! Solopod on one machine: a real control plane, `node-agent` and `vm-agent`, with only EC2 simulated.
//!
//! The `sandbox` program runs as two processes. The outer one stays on the host: it holds the directory and the loopback
//! ports, runs the user's command and cleans up. The inner one is process 1 of a set of new namespaces and runs
//! everything else, so its end is the end of them all. [`Sandbox`] reaches the inner one through a Unix socket.

pub mod audit;
mod cgroups;
mod cli;
mod client;
mod control;
mod demo;
mod inside;
mod layout;
mod lifeline;
mod outside;
mod relay;

pub use cli::main;
pub use client::{OwnedSandbox, Sandbox};
pub use control::{AgentSignal, Fault, Output, Switch};
pub use layout::{EC2, KUBELET_NODE, aws_environment};

/// The image that every sandbox serves.
pub const BUSYBOX: &str = "sandbox.test/busybox:1";
