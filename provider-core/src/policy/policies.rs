//! Answers which groups a pod gets, and reports the policies that cannot be applied.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use super::cache::PolicyCache;
use super::catch_up::CatchUp;
use super::lookup::GroupLookup;
use super::settings::PolicySettings;
use super::store::{PolicyStore, Undecided};
use super::watches;
use crate::events::{Cause, EventKind, Recorder};
use crate::{BoxError, GroupSource, SecurityGroupId};

/// How long an answer waits for a list or lookup that is under way.
const SYNC_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a pod that is about to start waits for the watches, before it is told why.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(20);
/// The API server forgets an event after an hour.
const REMINDER_PERIOD: Duration = Duration::from_secs(1800);

/// The cluster's security group policies. Clones share one cache, which [`run`](Self::run) keeps up to date.
#[derive(Clone)]
pub struct Policies {
    pub(super) cache: PolicyCache,
    catch_up: Arc<CatchUp>,
    known: Gauge,
    broken: Gauge,
}

impl Policies {
    /// Knows no policies until it is run.
    pub fn new(settings: PolicySettings) -> Self {
        let cache = PolicyCache::new(PolicyStore::new(settings));
        Self { cache, catch_up: Arc::default(), known: Gauge::default(), broken: Gauge::default() }
    }

    /// Watches the cluster, and writes nothing. Without a `lookup`, a policy that chooses by name or tag is broken.
    pub async fn run(&self, client: Client, lookup: Option<Arc<dyn GroupLookup>>) -> Infallible {
        let is_enabled = self.cache.read().settings().enabled;
        if is_enabled {
            self.catch_up.enable(client.clone());
            tokio::join!(
                Box::pin(watches::watch_policies(&self.cache, &client)),
                Box::pin(watches::watch_accounts(&self.cache, &client)),
                watches::poll_groups(&self.cache, lookup.as_deref()),
            );
        }
        std::future::pending().await
    }

    /// Puts a Warning event on each policy that cannot be applied, and sets the metrics. One replica should run it.
    pub async fn report(&self, recorder: &Recorder) -> Infallible {
        let mut changes = self.changes();
        let mut reported = BTreeMap::new();
        let mut reminder = Instant::now() + REMINDER_PERIOD;
        loop {
            let mut problems = BTreeMap::new();
            for (policy, problem) in self.cache.read().problems() {
                if reported.get(&policy.uid) != Some(problem) {
                    let effect = match problem.is_ignored() {
                        true => "The policy is ignored",
                        false => "New pods that the policy selects wait, and running ones gain no group",
                    };
                    let cause = Cause::new(problem.reason(), format!("{effect}: {problem}"));
                    recorder.record(policy.clone(), EventKind::Warning, cause);
                }
                problems.insert(policy.uid.clone(), problem.clone());
            }
            reported = problems;
            self.known.set(self.cache.read().count() as i64);
            self.broken.set(reported.len() as i64);
            if timeout_at(reminder, changes.changed()).await.is_err() {
                reported.clear();
                reminder = Instant::now() + REMINDER_PERIOD;
            }
        }
    }

    /// Adds the metrics that [`report`](Self::report) sets to `registry`.
    pub fn register_metrics(&self, registry: &mut Registry) {
        registry.register("security_group_policies", "SecurityGroupPolicy objects", self.known.clone());
        let help = "SecurityGroupPolicy objects that cannot be applied; each has a Warning event";
        registry.register("security_group_policies_broken", help, self.broken.clone());
    }

    /// Waits until the policies have been listed once.
    pub async fn synced(&self) {
        self.cache.wait_for(|store| store.is_synced().then_some(())).await;
    }

    /// Whether a policy selects `pod`, even a broken one. None if the policies or its service account are not known yet.
    pub fn selects(&self, pod: &Pod) -> Option<bool> {
        self.cache.read().selects(pod).ok()
    }

    /// Like [`selects`](Self::selects), but covers every policy that was written before the call. It waits up to three
    /// seconds for that.
    pub async fn selects_after_sync(&self, pod: &Pod) -> Option<bool> {
        let answer = async {
            self.catch_up.run(&self.cache, pod).await.ok()?;
            self.wait_for_sync(|store| store.selects(pod)).await.ok()
        };
        timeout(SYNC_TIMEOUT, answer).await.ok()?
    }

    /// Whether a namespace is known to have a policy.
    pub fn exist_in(&self, namespace: &str) -> bool {
        self.cache.read().has_policies(namespace)
    }

    /// Waits a short time for a list or look-up that would settle the answer.
    async fn wait_for_sync<T>(&self, ask: impl Fn(&PolicyStore) -> Result<T, Undecided>) -> Result<T, Undecided> {
        let settled = self
            .cache
            .wait_for(|store| Some(ask(store)).filter(|answer| !answer.as_ref().is_err_and(Undecided::is_transient)));
        timeout(SYNC_TIMEOUT, settled).await.unwrap_or_else(|_| ask(&self.cache.read()))
    }
}

#[async_trait]
impl GroupSource for Policies {
    async fn groups_for(&self, pod: &Pod) -> Result<Vec<SecurityGroupId>, BoxError> {
        if pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Pending") {
            let caught_up = timeout(CATCH_UP_LIMIT, self.catch_up.run(&self.cache, pod)).await;
            let caught_up = caught_up.unwrap_or_else(|_| Err("their watch lags behind".to_owned()));
            caught_up.map_err(|why| format!("cannot check for new security group policies: {why}"))?;
        }
        Ok(self.wait_for_sync(|store| store.groups_for(pod)).await?)
    }

    fn still_granted(&self, pod: &Pod) -> Option<Vec<SecurityGroupId>> {
        self.cache.read().still_granted(pod)
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.cache.changes()
    }
}
