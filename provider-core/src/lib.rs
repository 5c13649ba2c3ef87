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
//! The feature `mock` adds `mockall` mocks of the traits. Whole programs are in the crate's `examples` folder.

pub mod cloud;

pub mod cluster;

pub mod events;

pub mod kubelet;

pub mod leader;

pub mod node;

pub mod pod;

pub mod policy;

pub mod services;

pub mod tls;

mod check_result;
mod clock;
mod compute_manager;
mod error_chain;
mod group_source;
mod human_duration;
mod ids;
mod pacer;
mod provider_id;
mod quantity;
mod requests;
mod single_flight;
mod virtual_node;
mod watch;
mod work_queue;

pub use check_result::{CheckResult, CheckStatus};
pub use clock::Clock;
#[cfg(any(test, feature = "mock"))]
pub use compute_manager::MockComputeManager;
pub use compute_manager::{ComputeError, ComputeManager, Instance, Presence, Progress};
pub use error_chain::error_chain;
#[cfg(any(test, feature = "mock"))]
pub use group_source::MockGroupSource;
pub use group_source::{GroupSource, without_revoked};
pub use human_duration::HumanDuration;
pub use ids::{EniId, HostId, IdError, ImageId, InstanceId, PodUid, SecurityGroupId, SubnetId};
pub use pacer::Pacer;
pub use pod::PodLifecycle;
#[doc(hidden)]
pub use provider_id::{ProviderId, ProviderIdError};
pub use quantity::{ParsedQuantity, QuantityError};
pub use single_flight::SingleFlight;
pub use virtual_node::{Architecture, OperatingSystem, VirtualNode};
pub use watch::{Change, Watch, field_selector, watch_config};
pub use work_queue::{Action, WorkQueue};

/// An error of any type, as the cause of one of this crate's.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Panics if the task did. Whatever lacks one of its tasks must not go on looking healthy.
pub fn pass_on_panic(ended: Result<(), tokio::task::JoinError>) {
    if let Err(Ok(panic)) = ended.map_err(tokio::task::JoinError::try_into_panic) {
        std::panic::resume_unwind(panic);
    }
}
