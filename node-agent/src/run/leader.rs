//! One term of leadership.

use aws_config::SdkConfig;
use provider_core::cloud::Gate;
use provider_core::events::Recorder;
use provider_core::leader::Fence;

use super::health::LeaderTerm;
use super::heartbeats::Heartbeats;
use super::log_archive::SharedArchive;
use super::policies::PolicyService;
use crate::settings::Settings;

/// What the jobs of one term of leadership work with. The clients change nothing once the term has lapsed.
pub struct Leader<'a> {
    pub settings: &'a Settings,
    pub kube: kube::Client,
    pub aws: &'a SdkConfig,
    pub ec2: aws_sdk_ec2::Client,
    pub fence: Fence,
    pub term_health: LeaderTerm,
    pub recorder: Recorder,
    pub gate: &'a Gate,
    pub policies: &'a PolicyService,
    pub archive: &'a SharedArchive,
    pub heartbeats: &'a Heartbeats,
}

impl Leader<'_> {
    pub fn heartbeat_client(&self) -> kube::Client {
        // A client's queue is served by the runtime in which it is made.
        let _entered = self.heartbeats.handle.enter();
        self.fence.guard(self.heartbeats.client.clone())
    }
}
