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

mod client;
mod fence;
mod record;
mod settings;
mod term;

use std::convert::identity;

use kube::{Api, Client};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use self::client::{LeaseClient, RETRY};
pub use self::fence::{Fence, NotLeader};
use self::record::Observation;
pub use self::settings::{LeaderSettings, SettingsError};
pub use self::term::Term;
use crate::{BoxError, Clock, Watch, error_chain};

/// One replica's part in an election.
#[derive(Clone)]
pub struct LeaderElection {
    client: LeaseClient,
    identity: String,
}

impl LeaderElection {
    /// No two live processes may share an `identity`: a Lease that already bears it is taken over at once, as one left
    /// by this replica before a restart. The pod's name is a good one. `client` must not be [guarded](Fence::guard).
    ///
    /// # Errors
    /// If `identity` is empty, or the settings fail [`LeaderSettings::validate`].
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
        let client = LeaseClient { leases: Api::namespaced(client, namespace), settings, clock };
        Ok(Self { client, identity: identity.to_owned() })
    }

    /// Waits until this replica leads. Failed requests are logged and repeated.
    pub async fn acquire(&self) -> Term {
        let mut seen = Observation::default();
        let mut last_problem = String::new();
        loop {
            // Boxed, or a caller's future nests deeper than the compiler's recursion limit.
            match Box::pin(self.campaign(&mut seen)).await {
                Ok(term) => return term,
                Err(error) => {
                    let problem = error_chain(&*error);
                    if problem != last_problem {
                        tracing::warn!(lease = self.client.settings.lease(), problem, "could not take the lease");
                    }
                    last_problem = problem;
                    sleep(RETRY).await;
                }
            }
        }
    }

    /// Watches until the Lease is free, and takes it.
    async fn campaign(&self, seen: &mut Observation) -> Result<Term, BoxError> {
        let LeaseClient { leases, settings, clock } = &self.client;
        let duration = settings.lease_duration.0;
        let mut watch = Watch::named(leases.clone(), settings.lease(), identity);
        let mut change = timeout(duration, watch.next()).await?;
        loop {
            seen.observe(change.into_latest()?, Instant::now(), duration);
            let free_at = seen.held_by_other_until(&self.identity).unwrap_or_else(Instant::now);
            change = tokio::select! {
                biased;
                change = watch.next() => change,
                () = sleep_until(free_at) => break,
            };
        }

        // If the watch has fallen behind, this is refused for its resourceVersion.
        let lease = seen.lease.clone().unwrap_or_default();
        let lease = record::taken(lease, &self.identity, duration, clock.now());
        let sent = Instant::now();
        let lease = timeout(self.client.request_limit(), self.client.write(lease)).await??;
        tracing::info!(lease = settings.lease(), identity = self.identity, "became the leader");
        Ok(Term::begin(self.client.clone(), lease, sent))
    }

    /// Who leads now, if anyone does.
    ///
    /// A name in the Lease may be that of a dead replica, and clocks differ. So this waits to see a renewal, which takes
    /// up to `renewPeriod`, or to see none for the Lease's whole duration.
    ///
    /// # Errors
    /// If the Lease cannot be read.
    pub async fn current_leader(&self) -> kube::Result<Option<String>> {
        let mut seen = Observation::default();
        let mut first_end = None;
        let LeaseClient { leases, settings, .. } = &self.client;
        loop {
            let now = Instant::now();
            seen.observe(leases.get_opt(settings.lease()).await?, Instant::now(), settings.lease_duration.0);
            let Some(end) = seen.claim_end() else { return Ok(None) };
            if *first_end.get_or_insert(end) != end {
                return Ok(seen.lease.as_ref().and_then(record::holder).map(str::to_owned));
            }
            if now >= end {
                return Ok(None);
            }
            // This polls, because a stalled watch would look like a dead leader.
            sleep(RETRY).await;
        }
    }
}

#[cfg(test)]
mod tests;
