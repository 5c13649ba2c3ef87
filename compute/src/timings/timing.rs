//! One node's times, and what kind of node it is.

use std::time::Duration;

use provider_core::InstanceId;
use serde::Serialize;

/// One node's times. Both are `None` if EC2 no longer knows its instance.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeTiming {
    /// The node's name.
    pub node: String,
    /// Its instance.
    pub instance: InstanceId,
    /// What kind of node it is.
    pub dimensions: Dimensions,
    /// From the launch to the creation of the Node; `None` if the instance has been started again since.
    pub to_registration: Option<Duration>,
    /// From the launch to when the node last became ready, which is all that Kubernetes keeps; `None` if it is not.
    pub to_ready: Option<Duration>,
}

/// A kind of node. The reduced set, which stays the same from one image to the next, has no OS and no OS image.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Dimensions {
    /// Such as `Amazon Linux 2023`, where it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub distribution: Option<String>,
    /// Such as `m5.large`.
    pub instance_type: String,
    /// Such as `amd64`.
    pub architecture: String,
    /// Such as `linux`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub os: Option<String>,
    /// Such as `Amazon Linux 2023.6.20241010`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub os_image: Option<String>,
}
