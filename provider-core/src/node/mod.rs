//! Ordinary EC2 worker nodes, and the extended resources that controllers give to their pods.
//!
//! Implement [`ResourceProvider`] and hand it to a [`NodeManager`], which watches nodes and pods and calls it for the
//! nodes that a [`NodeSelector`] chooses.

mod desired;
mod entry;
mod error;
mod handle;
mod introspection;
mod managed;
mod manager;
mod metrics;
mod pods;
mod provider;
mod providers;
mod resync;
mod selector;
mod settings;
mod store;
mod task;

pub use entry::NodeState;
pub use error::{NodeError, ProviderErrors, ResourceError};
pub use handle::NodeManagerHandle;
#[cfg(any(test, feature = "mock"))]
pub use managed::MockInstanceSource;
pub use managed::{InstanceDetails, InstanceSource, ManagedNode, Platform, Subnet};
pub use manager::NodeManager;
#[doc(hidden)]
pub use metrics::OperationMetrics;
pub use pods::RequestingPods;
#[cfg(any(test, feature = "mock"))]
pub use provider::MockResourceProvider;
pub use provider::{Detail, Reconciled, ResourceProvider, Support};
pub use selector::{AffectedNodes, CustomNetwork, NodeSelector, Selection};
pub use settings::NodeManagerSettings;
#[doc(hidden)]
pub use store::ObjectStore;
