//! Collecting and rendering the resource usage of a node's pods.

pub(super) mod cadvisor;
pub(super) mod collector;
pub(super) mod exposition;
pub(super) mod kubelet_metrics;
