//! Traits and Kubernetes loops for virtual kubelets and node resource controllers.
//!
//! It is built on kube-rs, and compiles no AWS service SDK.
//!
//! | To | Start at |
//! |---|---|
//! | Run pods somewhere of your own, behind a virtual node | [`PodLifecycle`] and [`kubelet`] |
//! | Give each pod a machine in your own way | [`ComputeManager`] |
//! | Give pods on ordinary nodes an extended resource | [`node::ResourceProvider`] |
//! | Submit, watch and remove pods as a batch executor does | [`cluster::ClusterContext`] |
//! | Wait for nodes in a cluster test | [`cluster::NodeWaiter`] |
//! | Resolve a pod to its security groups | [`policy`] |
//! | Keep one replica active | [`leader`] |
//!
//! This puts a [`PodLifecycle`] behind a node of the current kubeconfig's cluster:
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use provider_core::kubelet::{Kubelet, KubeletSettings};
//! use provider_core::{BoxError, PodLifecycle, VirtualNode};
//!
//! async fn serve(provider: Arc<dyn PodLifecycle>) -> Result<(), BoxError> {
//!     let client = kube::Client::try_default().await?;
//!     Kubelet::new(client, provider, KubeletSettings::default()).node(VirtualNode::new("mine")).run().await;
//!     Ok(())
//! }
//! ```
//!
//! Your program picks the Kubernetes version by a feature of `k8s-openapi`, and installs a `rustls` provider.
//! [`cluster`], [`kubelet`], [`node`] and [`policy`] are default features; without them it has no web server.
//! The feature `mock` adds `mockall` mocks of the traits. Whole programs are in the crate's `examples` directory.

// The shared helpers serve all features, so with fewer some go unused.
#![cfg_attr(not(all(feature = "cluster", feature = "kubelet", feature = "node", feature = "policy")), allow(dead_code))]

pub mod cloud;
#[cfg(feature = "cluster")]
pub mod cluster;
pub mod events;
#[cfg(feature = "kubelet")]
pub mod kubelet;
pub mod leader;
pub mod network_policy;
#[cfg(feature = "node")]
pub mod node;
pub mod pod;
#[cfg(feature = "policy")]
pub mod policy;
#[doc(hidden)]
pub mod services;
pub mod stats;
#[cfg(feature = "tls")]
#[doc(hidden)]
pub mod tls;

mod compute_manager;
mod error;
mod group_source;
mod requests;
mod tasks;
mod types;
mod watch;

#[cfg(any(test, feature = "mock"))]
pub use compute_manager::MockComputeManager;
pub use compute_manager::{Allocatable, ComputeError, ComputeManager, Instance, Presence, Progress};
pub use error::BoxError;
pub use group_source::GroupSource;
#[cfg(any(test, feature = "mock"))]
pub use group_source::MockGroupSource;
pub use pod::PodLifecycle;
pub use types::clock::Clock;
pub use types::human_duration::HumanDuration;
pub use types::ids::{
    CapacityReservationId, EniId, HostId, IdError, ImageId, InstanceId, PodUid, SecurityGroupId, SnapshotId, SubnetId,
    VolumeId,
};
pub use types::quantity::{ParsedQuantity, QuantityError};
pub use types::virtual_node::{Architecture, NodeTopology, OperatingSystem, VirtualNode};

// Public only for the other crates of this workspace.
#[doc(hidden)]
pub use self::{
    error::error_chain,
    group_source::without_revoked,
    tasks::pacer::Pacer,
    tasks::pass_on_panic,
    tasks::single_flight::SingleFlight,
    tasks::work_queue::{Action, WorkQueue},
    types::check_result::{CheckResult, CheckStatus},
    types::gauge_guard::GaugeGuard,
    types::node_condition::ready_condition,
    types::node_name::{node_group, zone_in_name},
    types::provider_id::{ProviderId, ProviderIdError},
    watch::{Change, Watch, field_selector, watch_config},
};
