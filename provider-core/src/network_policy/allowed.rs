//! What policies come to for one pod.

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::services::Protocol;

/// All policies that select a pod, together. A direction with no list is open.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PodPolicy {
    /// The connections that may be made to the pod.
    pub ingress: Option<Vec<Allow>>,
    /// Those that it may make, judged by where they go after a Service has been translated.
    pub egress: Option<Vec<Allow>>,
}

impl PodPolicy {
    /// Whether any policy selects the pod.
    pub fn is_isolated(&self) -> bool {
        self.ingress.is_some() || self.egress.is_some()
    }
}

/// Allows connections with any of some peers, to any of some ports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allow {
    /// IPv4 addresses as numbers. They may overlap.
    pub peers: Arc<[RangeInclusive<u32>]>,
    /// With none, every protocol and port.
    pub ports: Vec<PortRange>,
}

/// Ports at a connection's destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortRange {
    /// Their transport.
    pub protocol: Protocol,
    /// The lowest.
    pub first: u16,
    /// The highest.
    pub last: u16,
}
