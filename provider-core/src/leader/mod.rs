//! Electing one active replica with a Lease.
//!
//! ```no_run
//! # use provider_core::Clock;
//! # use provider_core::leader::{LeaderElection, LeaderSettings, SettingsError};
//! # async fn work(client: kube::Client) {}
//! # async fn example(client: kube::Client) -> Result<(), SettingsError> {
//! let election = LeaderElection::new(client.clone(), "default", "replica-a", LeaderSettings::default(), Clock::default())?;
//! let term = election.acquire().await;
//! let fence = term.fence();
//! if fence.run(work(fence.guard(client))).await.is_ok() {
//!     term.release().await;
//! }
//! # Ok(()) }
//! ```
//!
//! The client needs to get, list, watch, create and update the Lease.

mod fence;
mod record;
mod term;

use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::PostParams;
use kube::runtime::watcher::watch_object;
use kube::{Api, Client};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, sleep_until, timeout};

pub use self::fence::{Fence, NotLeader};
use self::record::Observation;
pub use self::term::Term;
use crate::{BoxError, Clock, HumanDuration, error_chain};

/// The pause after a failed request.
const RETRY: Duration = Duration::from_millis(500);

/// The Lease, and the timing of the election.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct LeaderSettings {
    /// The Lease's name. Replicas that share it elect one leader. The default is the release's name.
    pub lease_name: Option<String>,
    /// How long a standby waits after the last renewal that it saw before it takes over.
    pub lease_duration: HumanDuration,
    /// How long the leader goes on without a renewal. It must be shorter than `leaseDuration`.
    pub renew_deadline: HumanDuration,
    /// How often the leader renews. It must be at most half of `renewDeadline`.
    pub renew_period: HumanDuration,
}

impl Default for LeaderSettings {
    fn default() -> Self {
        Self {
            lease_name: None,
            lease_duration: HumanDuration::from_secs(15),
            renew_deadline: HumanDuration::from_secs(12),
            renew_period: HumanDuration::from_secs(2),
        }
    }
}

/// Settings under which an election would not be safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SettingsError(&'static str);

impl LeaderSettings {
    /// `lease_name`, or else the name of the default release.
    pub fn lease(&self) -> &str {
        self.lease_name.as_deref().unwrap_or("solopod")
    }

    /// Checks the fields against each other.
    pub fn validate(&self) -> Result<(), SettingsError> {
        if self.lease().is_empty() {
            Err(SettingsError("leaseName must not be empty"))
        } else if self.renew_deadline >= self.lease_duration {
            Err(SettingsError("renewDeadline must be shorter than leaseDuration, or two replicas could lead at once"))
        } else if self.renew_period.0.is_zero() || self.renew_period.0 > self.renew_deadline.0 / 2 {
            Err(SettingsError("renewPeriod must be above 0s and at most half of renewDeadline"))
        } else {
            Ok(())
        }
    }
}

/// One replica's part in an election.
#[derive(Clone)]
pub struct LeaderElection {
    leases: Api<Lease>,
    identity: String,
    settings: LeaderSettings,
    clock: Clock,
}

impl LeaderElection {
    /// No two live processes may share an `identity`: a Lease that already bears it is taken over at once, as one left
    /// by this replica before a restart. The pod's name is a good one. `client` must not be [guarded](Fence::guard).
    pub fn new(
        client: Client,
        namespace: &str,
        identity: &str,
        settings: LeaderSettings,
        clock: Clock,
    ) -> Result<Self, SettingsError> {
        settings.validate()?;
        if identity.is_empty() {
            return Err(SettingsError("a replica's identity must not be empty"));
        }
        Ok(Self { leases: Api::namespaced(client, namespace), identity: identity.to_owned(), settings, clock })
    }

    /// Waits until this replica leads. Failed requests are logged and repeated.
    pub async fn acquire(&self) -> Term {
        let mut seen = Observation::default();
        let mut last_problem = String::new();
        loop {
            match self.campaign(&mut seen).await {
                Ok(term) => return term,
                Err(error) => {
                    let problem = error_chain(&*error);
                    if problem != last_problem {
                        tracing::warn!(lease = self.settings.lease(), problem, "could not take the lease");
                    }
                    last_problem = problem;
                    sleep(RETRY).await;
                }
            }
        }
    }

    /// Watches until the Lease is free, and takes it.
    async fn campaign(&self, seen: &mut Observation) -> Result<Term, BoxError> {
        let mut versions = watch_object(self.leases.clone(), self.settings.lease()).boxed();
        let mut version = timeout(self.settings.lease_duration.0, versions.next()).await?;
        loop {
            seen.see(version.ok_or("the watch ended")??, Instant::now(), self.settings.lease_duration.0);
            let free_at = seen.barred_until(&self.identity).unwrap_or_else(Instant::now);
            version = tokio::select! {
                biased;
                version = versions.next() => version,
                () = sleep_until(free_at) => break,
            };
        }

        // If the watch has fallen behind, this is refused for its resourceVersion.
        let lease = seen.lease.clone().unwrap_or_default();
        let lease = record::taken(lease, &self.identity, self.settings.lease_duration.0, self.clock.now());
        let sent = Instant::now();
        let lease = timeout(self.request_limit(), self.write(lease)).await??;
        tracing::info!(lease = self.settings.lease(), identity = self.identity, "became the leader");
        Ok(Term::begin(self.clone(), lease, sent))
    }

    /// Who leads now, if anyone does.
    ///
    /// A name in the Lease may be that of a dead replica, and clocks differ. So this waits to see a renewal, which takes
    /// up to `renewPeriod`, or to see none for the Lease's whole duration.
    pub async fn current_leader(&self) -> kube::Result<Option<String>> {
        let mut seen = Observation::default();
        let mut first_end = None;
        loop {
            let now = Instant::now();
            seen.see(self.leases.get_opt(self.settings.lease()).await?, Instant::now(), self.settings.lease_duration.0);
            let Some(end) = seen.claim_end() else { return Ok(None) };
            if *first_end.get_or_insert(end) != end {
                return Ok(seen.lease.as_ref().and_then(record::holder).map(str::to_owned));
            }
            if now >= end {
                return Ok(None);
            }
            // A watch that has stalled would look just like a leader that has died.
            sleep(RETRY).await;
        }
    }

    /// Replaces the version that `lease` came from, or creates the Lease if it came from none.
    async fn write(&self, mut lease: Lease) -> kube::Result<Lease> {
        let name = self.settings.lease();
        lease.metadata.name = Some(name.to_owned());
        match lease.metadata.resource_version {
            Some(_) => self.leases.replace(name, &PostParams::default(), &lease).await,
            None => self.leases.create(&PostParams::default(), &lease).await,
        }
    }

    /// Short enough that a request which hangs leaves time for another.
    fn request_limit(&self) -> Duration {
        self.settings.renew_deadline.0 / 3
    }
}

#[cfg(test)]
mod tests;
