//! [`PodLifecycle`], and what passes through it.

mod containers;
mod desired;
mod error;
mod lifecycle;
mod report;
#[doc(hidden)]
pub mod requests;
#[doc(hidden)]
pub mod selection;
mod streams;

#[doc(hidden)]
pub use containers::describe_missing_run;
pub use containers::{declared_containers, recorded_containers};
pub use desired::{
    ContainerKind, DesiredPod, Dns, PodInputs, RegistryCredential, ResolvedContainer, ServiceLinks, VolumeContent,
    VolumeFile,
};
pub use error::LifecycleError;
#[cfg(any(test, feature = "mock"))]
pub use lifecycle::MockPodLifecycle;
pub use lifecycle::PodLifecycle;
pub use report::{
    ALLOCATABLE_ANNOTATION, Cause, EnvRequest, EventKind, PLACED_CONDITION, PROVISIONING, Placement, PodEvent,
    PodNotice, PodReport, Removal, Resize, has_succeeded, is_terminal, node_name, recorded_placement,
};
pub use streams::{
    ByteStream, CgroupUsage, Connection, ContainerUsage, LogOptions, LogRecord, LogStream, NetworkCounters, Session,
    SessionInput, SessionOutput, SessionRequest,
};
