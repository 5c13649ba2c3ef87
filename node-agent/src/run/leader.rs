//! A replica, and one term of its leadership.

use aws_config::SdkConfig;
use provider_core::cloud::Gate;
use provider_core::events::Recorder;
use provider_core::leader::Fence;

use super::health::{Health, LeaderTerm};
use super::heartbeats::Heartbeats;
use super::log_archive::SharedArchive;
use super::policies::PolicyService;
use crate::settings::Settings;

/// What outlasts a term.
pub struct Replica {
    pub identity: String,
    pub aws: SdkConfig,
    /// EC2 throttles by account, so all jobs share it.
    pub gate: Gate,
    pub health: Health,
    pub policies: PolicyService,
    pub archive: SharedArchive,
    pub heartbeats: Heartbeats,
}

/// What the jobs of one term of leadership work with. The clients change nothing once the term has lapsed.
pub struct Leader<'a> {
    pub replica: &'a Replica,
    pub settings: &'a Settings,
    pub kube: kube::Client,
    pub ec2: aws_sdk_ec2::Client,
    pub fence: Fence,
    pub term_health: LeaderTerm,
    pub recorder: Recorder,
}

impl Leader<'_> {
    pub fn heartbeat_client(&self) -> kube::Client {
        // A client's queue is served by the runtime in which it is made.
        let _entered = self.replica.heartbeats.handle.enter();
        self.fence.guard(self.replica.heartbeats.client.clone())
    }
}
