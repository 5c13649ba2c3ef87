//! Gives each Kubernetes pod an EC2 instance of its own.
//!
//! | Part | Does |
//! |---|---|
//! | [`InstancePods`] | The [`PodLifecycle`](provider_core::PodLifecycle) to put behind a virtual kubelet |
//! | [`fleet`] | Launches and pools the instances, and collects orphans |
//! | [`class`] | Says what kind of instance a pod gets |
//! | [`agent`] | Talks to the agent on each instance |
//! | [`boot_script`] | Starts that agent on a new machine |
//! | [`archive`] | Keeps the logs of finished pods |
//! | [`cache`] | Keeps a job's files for the next, in EBS snapshots |
//! | [`cost`] | Knows prices, and what each pod has cost |
//! | [`ec2`] | The EC2 calls, as a trait |
//! | [`timings`] | Times the start of ordinary EC2 nodes; it needs none of the above but [`ec2`] |
//!
//! This joins them into a virtual node:
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use compute::InstancePods;
//! use compute::agent::{Authority, GrpcAgents};
//! use compute::archive::LogArchive;
//! use compute::ec2::SdkEc2;
//! use compute::fleet::{Fleet, FleetParts, FleetSettings, KubeCluster};
//! use provider_core::kubelet::{Kubelet, KubeletSettings};
//! use provider_core::{BoxError, VirtualNode};
//!
//! /// `node` names its subnets. With a standby, `ec2` is from `ec2::fenced_client`; `authority` is from `AuthoritySecrets::load`.
//! async fn serve(
//!     kube: kube::Client,
//!     ec2: aws_sdk_ec2::Client,
//!     authority: Authority,
//!     node: VirtualNode,
//! ) -> Result<(), BoxError> {
//!     let ca = authority.certificate_pem().to_owned();
//!     let agents = Arc::new(GrpcAgents::builder(authority).build()?);
//!     let cluster = Arc::new(KubeCluster::new(kube.clone()));
//!     let parts = FleetParts::new(Arc::new(SdkEc2::new(&ec2)), agents.clone(), cluster, ca);
//!     let fleet = Fleet::new(FleetSettings::new("my-cluster", vec![node.clone()]), parts)?;
//!     let archive = LogArchive::in_memory();
//!     let pods = InstancePods::builder(Arc::new(fleet.clone()), agents, archive.clone()).meter(fleet.meter()).build();
//!     let kubelet = Kubelet::new(kube, Arc::new(pods), KubeletSettings::default());
//!     let kubelet = kubelet.topology(&node.name, fleet.topology(&node)).node(node.clone());
//!     tokio::join!(archive.keep_pruning(kubelet.handle(), vec![node]), fleet.run(), kubelet.run());
//!     Ok(())
//! }
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `ec2`, the default | All that needs the EC2 SDK, such as `ec2::SdkEc2` |
//! | `mock` | `mockall` mocks of the traits, and `fleet::MockAccount`, which runs a fleet on them |

#[doc(hidden)]
pub mod admin;
pub mod agent;
pub mod archive;
pub mod boot_script;
pub mod cache;
pub mod class;
mod client_token;
pub mod cost;
mod daemon_sets;
pub mod ec2;
pub mod fleet;
mod ownership;
mod pods;
mod refusal;
mod settings;
pub mod tags;
pub mod timings;
mod untrusted;
pub mod volumes;

pub use daemon_sets::DaemonSets;
pub use pods::{InstancePods, InstancePodsBuilder, PodSettings};
