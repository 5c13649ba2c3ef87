//! A cluster as a batch executor or a cluster test sees it.
//!
//! - [`ClusterContext`] reads from caches, submits pods as their owners and removes them safely.
//!   [`KubeContext`] implements it on an API server.
//! - [`NodeWaiter`] lists nodes and waits for them to come or go.
//! - [`map_node_role`] lets the nodes of an IAM role join an EKS cluster.
//!
//! ```no_run
//! use kube::core::Selector;
//! use provider_core::cluster::{ClusterContext, ClusterIdentity, KubeContext};
//! use provider_core::pod::is_terminal;
//!
//! # async fn tidy(client: kube::Client) -> Result<(), provider_core::cluster::ClusterError> {
//! let context = KubeContext::builder(client, ClusterIdentity::new("east", "cpu"))
//!     .managed_pods(Selector::from_iter([("example.com/executor", "east")]))
//!     .build();
//! context.start().await?;
//! for pod in context.active_managed_pods()?.iter().filter(|pod| is_terminal(pod)) {
//!     context.queue_deletion(pod)?;
//! }
//! # Ok(())
//! # }
//! ```

mod aws_auth;
mod builder;
mod context;
mod deletion;
mod error;
mod instances;
mod kube_context;
mod pods;
mod store;
mod submitted;
mod waiter;
mod writes;

pub use aws_auth::{AwsAuthError, NodeNaming, map_node_role};
pub use builder::KubeContextBuilder;
#[cfg(any(test, feature = "mock"))]
pub use context::MockClusterContext;
pub use context::{ClusterContext, ClusterIdentity, DeleteCondition, Owner, PodChange, PodNotification};
pub use deletion::DELETION_MARK;
pub use error::ClusterError;
pub use instances::{BadProviderIds, instance_ids, partition_by_instance};
pub use kube_context::KubeContext;
pub use waiter::{NodeReadiness, NodeWaiter, WaitError};

pub use crate::ready_condition;
