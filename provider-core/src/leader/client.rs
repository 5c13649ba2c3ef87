//! Requests for the election's Lease.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use kube::api::PostParams;

use super::settings::LeaderSettings;
use crate::Clock;

/// The pause after a failed request.
pub(super) const RETRY: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(super) struct LeaseClient {
    pub(super) leases: Api<Lease>,
    pub(super) settings: LeaderSettings,
    pub(super) clock: Clock,
}

impl LeaseClient {
    /// Replaces the version that `lease` came from, or creates the Lease if it came from none.
    pub(super) async fn write(&self, mut lease: Lease) -> kube::Result<Lease> {
        let name = self.settings.lease();
        lease.metadata.name = Some(name.to_owned());
        match lease.metadata.resource_version {
            Some(_) => self.leases.replace(name, &PostParams::default(), &lease).await,
            None => self.leases.create(&PostParams::default(), &lease).await,
        }
    }

    /// Short enough that a request which hangs leaves time for another.
    pub(super) fn request_limit(&self) -> Duration {
        self.settings.renew_deadline.0 / 3
    }
}
