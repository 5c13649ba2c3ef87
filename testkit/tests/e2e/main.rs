//! End-to-end tests: real programs in a sandbox, driven as a user would. They need root, and `node-agent` and
//! `vm-agent` built beside `sandbox`; `make test` sees to the build.
#![allow(clippy::unwrap_used, reason = "all of this crate is test code")]

mod commands;
mod cost;
mod daemon_sets;
mod examples;
mod faults;
mod harness;
mod installing;
mod jobs;
mod kubelet;
mod library;
mod monitoring;
mod placement;
mod pods;
mod policies;
mod recent_images;
mod reference;
mod security_groups;
mod smoke;
mod smoke_access;
mod smoke_sandbox;
mod upgrade;
mod vms;
mod volumes;
