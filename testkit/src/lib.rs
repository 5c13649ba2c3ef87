//! A simulated EC2, an image registry and a real control plane, for trying and testing Solopod.
//!
//! | Part | Gives a test |
//! |---|---|
//! | [`ec2`] | An EC2 for the real SDK, with throttles, delays and faults |
//! | [`control_plane`] | A real etcd and API server, and optionally the scheduler and controller manager |
//! | [`registry`] | A registry of images that are built on the spot |
//! | [`sandbox`] | All of them with Solopod running, in Linux namespaces of their own |
//! | [`poll`] | A wait for a condition |
//!
//! Without the default feature `ec2`, the control plane and the registry build without the EC2 SDK.
//!
//! ```no_run
//! use k8s_openapi::api::core::v1::Pod;
//! use testkit::control_plane::ControlPlane;
//! use testkit::ec2::{InstanceSeed, Simulator};
//!
//! # async fn test() -> anyhow::Result<()> {
//! let plane = ControlPlane::shared().await?;
//! let pods = kube::Api::<Pod>::namespaced(plane.client().await?, &plane.create_namespace().await?);
//! assert!(pods.list(&Default::default()).await?.items.is_empty());
//!
//! let ec2 = Simulator::default();
//! ec2.add_instance(InstanceSeed::new("m5.large"))?;
//! assert_eq!(ec2.client().describe_instances().send().await?.reservations().len(), 1);
//! # Ok(())
//! # }
//! ```
#![cfg_attr(not(feature = "ec2"), allow(dead_code, unused_imports, reason = "some helpers serve only the sandbox"))]

#[doc(hidden)]
#[cfg(feature = "ec2")]
pub mod bench;
pub mod control_plane;
#[cfg(feature = "ec2")]
pub mod ec2;
mod polling;
pub mod registry;
#[cfg(feature = "ec2")]
pub mod sandbox;
#[doc(hidden)]
pub mod tools;
#[doc(hidden)]
#[cfg(feature = "ec2")]
pub mod workers;

pub use polling::poll;
