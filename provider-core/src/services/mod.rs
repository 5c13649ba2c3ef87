//! Where each Service address leads, for providers that route their pods' traffic themselves.
//!
//! The rules are kube-proxy's, for traffic that starts in a pod. Traffic policies
//! are not applied: a pod that has a machine to itself has no endpoints that are local to it.

mod builder;
mod routes;
mod table;
#[cfg(test)]
mod tests;
mod watcher;

pub use table::{Protocol, Route, RouteTable, ServiceAddress};
pub use watcher::watch;
