//! Instance classes: what kind of instance a pod gets.

pub mod annotations;
mod launch_spec;
mod resolved;
mod sizing;
mod spec;
#[cfg(test)]
pub(crate) mod tests;

pub(crate) use launch_spec::LaunchSpec;
pub(crate) use resolved::{ClassError, Environment, Pool, Requirements, ResolvedClass};
pub(crate) use sizing::{GPU_RESOURCES, Requests, allocatable, pod_limit};
pub use spec::{
    ClassUsage, DedicatedHosts, Images, InstanceClass, InstanceClassSpec, InstanceClassStatus, MarketPolicy, Overhead,
    OverrideRule, WarmPool,
};

pub use crate::boot_script::Runtime;
pub use crate::ec2::RootVolume;

/// All classes by name. One that cannot be read has the reason in its place.
pub type Classes = std::collections::BTreeMap<String, Result<InstanceClass, String>>;
