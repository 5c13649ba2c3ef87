//! The part of EC2 that the [`Fleet`](crate::fleet::Fleet) uses. All that needs the SDK is behind the feature `ec2`.

mod api;
mod client;
#[cfg(feature = "ec2")]
mod convert;
mod errors;
#[cfg(feature = "ec2")]
mod fenced;
#[cfg(feature = "ec2")]
mod sdk;
mod types;

#[cfg(any(test, feature = "mock"))]
pub use api::MockEc2;
pub(crate) use api::action;
pub use api::{ACTIONS, Ec2};
pub(crate) use client::{Ec2Client, MAX_BATCH, MAX_FILTER_VALUES, StoppedInstance, VISIBLE_WITHIN};
#[cfg(feature = "ec2")]
pub(crate) use convert::filter;
pub(crate) use errors::explain;
#[cfg(feature = "ec2")]
pub use fenced::fenced_client;
#[cfg(feature = "ec2")]
pub use sdk::SdkEc2;
pub use types::{
    CapacityReservation, CapacityType, Host, HostRequest, HostState, ImageVolumes, Instance, InstanceFilter,
    InstanceState, InstanceType, LaunchRequest, Page, RootVolume, Snapshot, SnapshotState, Tags, Volume,
    VolumeAttachment, VolumeRequest,
};
pub(crate) use types::{EBS_DRIVER, StateReason};
