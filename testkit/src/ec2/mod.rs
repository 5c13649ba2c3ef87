//! A simulated EC2 that the real SDK and the AWS CLI can drive.
//!
//! It speaks the Query protocol, either over HTTP ([`Simulator::serve`]) or inside the process
//! ([`Simulator::sdk_config`]). Ids come from a seed and time from tokio's clock, so the same calls on paused time
//! get the same answers; the SDK's own retry jitter and client tokens stay random. It checks no signature and enforces
//! no security group. Its behaviour follows AWS's documentation and has not been compared with the real service.
//!
//! ```
//! use testkit::ec2::{Fault, Simulator, account};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> anyhow::Result<()> {
//! let ec2 = Simulator::default();
//! ec2.inject(Fault::lost_reply().on("RunInstances").times(1));
//!
//! let launch = ec2.client().run_instances().image_id(account::IMAGE_X86_64).instance_type("t3.micro".into());
//! launch.min_count(1).max_count(3).send().await?;
//!
//! // The SDK sent the call again with the same client token.
//! assert_eq!(ec2.call_count("RunInstances"), 2);
//! assert_eq!(ec2.snapshot().live_instances().count(), 3);
//! # Ok(())
//! # }
//! ```

pub mod account;
mod api;
mod calls;
mod catalog;
mod cloud;
mod faults;
mod front;
mod hypervisor;
mod prices;
mod resources;
mod seeds;
mod settings;
mod simulator;
mod wire;

pub use calls::{Access, Call};
pub use faults::Fault;
pub use front::sdk_config_for;
pub use hypervisor::{Hypervisor, Machine};
pub use resources::{
    Association, Attachment, AttachmentState, EbsSnapshot, EventCode, Host, HostState, Image, Instance, InstanceState,
    Interface, InterfaceKind, Market, MetadataOptions, ScheduledEvent, SecurityGroup, SecurityGroupRule, Snapshot,
    StateReason, Subnet, Tags, Volume, VolumeSpec,
};
pub use seeds::{InstanceSeed, InterfaceSeed, VolumeSeed};
pub use settings::{Bucket, CapacityPool, CapacityReservation, Delays, EksCluster, Quotas, Settings, Throttle};
pub use simulator::{Simulator, SimulatorError};
