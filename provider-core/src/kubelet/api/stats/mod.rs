//! Collecting and rendering the resource usage of a node's pods.

pub(super) mod collector;
pub(super) mod exposition;
