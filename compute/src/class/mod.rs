//! Instance classes: what kind of instance a pod gets.

pub mod annotations;
mod daemon_sets;
mod for_pod;
mod images;
mod jobs;
mod launch_spec;
mod resolved;
mod selectors;
mod sizing;
mod spec;
#[cfg(test)]
pub(crate) mod tests;

pub use daemon_sets::DaemonSetName;
pub(crate) use daemon_sets::{DaemonSetSource, KnownDaemonSets, Lookup, Template, with_daemon_sets};
pub(crate) use for_pod::{USUAL_ROOT_GIB, sees_only_the_hosts_processes};
pub(crate) use images::{GET_PARAMETER, KnownImages, look_up};
pub use images::{ImageSource, Images, ParameterStore};
pub(crate) use jobs::{CacheRequest, GroupKey};
pub(crate) use launch_spec::LaunchSpec;
pub(crate) use resolved::{
    ClassError, Environment, MAX_TYPES, NamespaceBudget, Pool, Requirements, ResolvedClass, image_parameters,
};
pub(crate) use selectors::topology;
pub(crate) use sizing::{GPU_RESOURCES, Requests, allocatable, pod_limit};
pub use spec::{
    Budget, Cache, ClassUsage, DedicatedHosts, InstanceClass, InstanceClassSpec, InstanceClassStatus, MarketPolicy,
    Overhead, OverrideRule, WarmPool,
};

pub use crate::boot_script::Runtime;
pub use crate::ec2::RootVolume;

/// All classes by name. One that cannot be read has the reason in its place.
pub type Classes = std::collections::BTreeMap<String, Result<InstanceClass, String>>;
