//! The protocol between Solopod's controller and its agent on each instance.
//!
//! It is gRPC over mutual TLS, and holds no Kubernetes types. `proto/agent.proto` describes each call.
//!
//! ```
//! use vm_agent_proto::v1::{Container, Image, PodSpec};
//!
//! let image = Image { reference: "busybox:1".into(), ..Image::default() };
//! let container = Container { name: "main".into(), image: Some(image), ..Container::default() };
//! let spec = PodSpec { generation: 1, containers: vec![container], ..PodSpec::default() };
//! assert_eq!(spec.containers[0].kind(), vm_agent_proto::v1::ContainerKind::App);
//! ```

mod codec;
mod redaction;

/// Version 1 of the protocol. Messages gain fields, so build them with `..Default::default()`.
#[allow(missing_docs, clippy::large_enum_variant, clippy::missing_errors_doc, reason = "generated")]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/solopod.agent.v1.rs"));
}

/// The revision of [`v1`] that this crate describes. A new pod goes only to an agent of its controller's revision.
pub const PROTOCOL_REVISION: u32 = 3;

/// The port on which the agent listens unless it is told another.
pub const DEFAULT_PORT: u16 = 9440;

/// The largest message that an agent accepts.
pub const MAX_REQUEST_BYTES: usize = 64 << 20;

/// The largest message that the controller accepts from an agent.
pub const MAX_REPLY_BYTES: usize = 1 << 20;

/// The most containers of a pod, of all kinds.
pub const MAX_CONTAINERS: usize = 128;

/// The most DaemonSets that run beside a pod.
pub const MAX_DAEMON_SETS: usize = 16;

/// The most events in one status.
pub const MAX_EVENTS: usize = 64;

/// The DNS name in the controller's client certificate.
pub const CONTROLLER_NAME: &str = "controller.solopod.invalid";

/// The DNS name in the certificate of the agent on an instance.
pub fn agent_name(instance_id: &str) -> String {
    format!("{instance_id}.agent.solopod.invalid")
}

/// The reason for the failure of a pod that has never run, because an image did not fit on the disk.
pub const IMAGE_TOO_LARGE: &str = "ImageTooLarge";

/// The reason for the failure of a pod that has never run, because errors kept it from that for too long.
pub const START_TIMEOUT: &str = "StartTimeout";
