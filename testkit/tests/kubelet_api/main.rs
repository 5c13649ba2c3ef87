//! The kubelet API and leader election against a real API server, with a scripted provider.

#![allow(clippy::unwrap_used)]

mod access;
mod certificates;
mod election;
mod forwarding;
mod logs;
mod node;
mod provider;
mod sessions;
mod stats;
