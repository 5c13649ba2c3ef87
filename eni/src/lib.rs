//! Gives pods security groups of their own, through trunk and branch network interfaces.
//!
//! It serves pods on ordinary EC2 nodes with the VPC CNI, in an account that is enabled for trunking.
//!
//! | Part | Does |
//! |---|---|
//! | [`branch`] | Gives each node a trunk, and each pod that asks for [`POD_ENI_RESOURCE`] a branch |
//! | [`webhooks`] | Adds that request to the pods that a policy selects, and guards their annotation |
//! | [`vpc_cni`] | The VPC CNI's labels and custom resources, which say what nodes get a trunk |
//! | [`identity`] | Keeps a network interface for each virtual node |
//! | [`Ec2GroupLookup`] | Lets policies choose groups by name or tag |
//! | [`ec2`] | The EC2 calls, as a trait |
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use eni::branch::{BranchController, BranchSettings, Owner};
//! use eni::ec2::SdkEc2;
//! use provider_core::cloud::Gate;
//! use provider_core::events::Recorder;
//! use provider_core::{Clock, GroupSource};
//!
//! /// `groups` is from `provider_core::policy::Policies`, or your own. The caller runs `recorder`.
//! async fn serve(kube: kube::Client, ec2: aws_sdk_ec2::Client, groups: Arc<dyn GroupSource>, recorder: Recorder) {
//!     let ec2 = Arc::new(SdkEc2::new(&ec2, Gate::default()));
//!     let (owner, settings) = (Owner::new("my-cluster", "my-release"), BranchSettings::default());
//!     BranchController::new(kube, ec2, groups, recorder, Clock::default(), owner, settings).run().await;
//! }
//! ```
//!
//! The feature `mock` adds a `mockall` mock of [`ec2::InterfaceApi`].

pub mod branch;
pub mod ec2;
pub mod identity;
#[doc(hidden)]
pub mod permissions;
pub mod vpc_cni;
pub mod webhooks;

mod client;
mod group_lookup;
mod vlan;

pub use group_lookup::{Ec2GroupLookup, Vpc};
pub use vlan::{VlanError, VlanId};

/// The extended resource that a pod requests to get a branch interface.
pub const POD_ENI_RESOURCE: &str = "vpc.amazonaws.com/pod-eni";

/// The pod annotation from which the VPC CNI learns of a pod's branch interfaces.
pub const POD_ENI_ANNOTATION: &str = "vpc.amazonaws.com/pod-eni";

/// The tag on every interface that this crate makes, by which the IAM policy limits what it may change.
const CLUSTER_TAG: &str = "solopod.io/cluster";
const VERSION_TAG: &str = "solopod.io/version";
