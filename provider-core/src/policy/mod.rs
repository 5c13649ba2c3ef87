//! Security group policies: which pods get which groups.
//!
//! A pod gets the groups of all the policies that select it. If one of those cannot be applied, the answer is an error
//! and never the other policies' groups. [`Policies`] answers from memory, and for a pod that is about to start it first
//! checks with one request that it knows all of the namespace's policies.
//!
//! It lists and watches `securitygrouppolicies`, `serviceaccounts` and the policies' own `customresourcedefinitions`
//! entry. A cluster without that definition has no policies until it is installed.
//!
//! ```no_run
//! # async fn example(client: kube::Client, pod: k8s_openapi::api::core::v1::Pod) {
//! use provider_core::GroupSource;
//! use provider_core::policy::{Policies, PolicySettings};
//!
//! let policies = Policies::new(PolicySettings::default());
//! tokio::select! {
//!     never = policies.run(client, None) => match never {},
//!     groups = policies.groups_for(&pod) => println!("{groups:?}"),
//! }
//! # }
//! ```

mod book;
mod catch_up;
mod feed;
mod lookup;
mod resource;
mod rule;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use self::book::{Book, Undecided};
#[cfg(any(test, feature = "mock"))]
pub use self::lookup::MockGroupLookup;
pub use self::lookup::{GroupLookup, SecurityGroup};
pub use self::resource::{GroupIds, SecurityGroupPolicy, SecurityGroupPolicySpec};
pub use self::settings::{AllowedGroups, PolicySettings};
use crate::events::{Cause, EventKind, Recorder};
use crate::{BoxError, GroupSource, SecurityGroupId, SingleFlight};

/// On a policy: more groups, by group name, with commas between the names.
pub const NAMES_ANNOTATION: &str = "solopod.io/security-group-names";
/// On a policy: more groups, namely all that have every tag of this JSON object.
pub const TAGS_ANNOTATION: &str = "solopod.io/security-group-tags";

/// The most that EC2 allows on an interface, whatever the account's quota.
const MAX_GROUPS: usize = 16;
/// How long an answer waits for a list or lookup that is under way.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long a pod that is about to start waits for the watches, before it is told why.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(20);
/// The API server forgets an event after an hour.
const REMINDER_PERIOD: Duration = Duration::from_secs(1800);

/// The cluster's security group policies. Clones share one view, which [`run`](Self::run) keeps up to date.
#[derive(Clone)]
pub struct Policies(Arc<Shared>);

struct Shared {
    book: watch::Sender<Book>,
    changes: watch::Sender<()>,
    /// Set once the cluster is followed.
    client: Mutex<Option<Client>>,
    /// By namespace, and by service account if it is about one.
    catching_up: SingleFlight<(String, Option<String>), Result<(), String>>,
    known: Gauge,
    broken: Gauge,
}

impl Policies {
    /// A view that knows nothing yet.
    pub fn new(settings: PolicySettings) -> Self {
        Self(Arc::new(Shared {
            book: watch::Sender::new(Book::new(settings)),
            changes: watch::Sender::new(()),
            client: Mutex::default(),
            catching_up: SingleFlight::default(),
            known: Gauge::default(),
            broken: Gauge::default(),
        }))
    }

    /// Follows the cluster, and writes nothing. Without a `lookup`, a policy that chooses by name or tag is broken.
    pub async fn run(&self, client: Client, lookup: Option<Arc<dyn GroupLookup>>) -> Infallible {
        let is_enabled = self.book().settings().enabled;
        if is_enabled {
            *self.0.client.lock() = Some(client.clone());
            tokio::join!(
                feed::follow_policies(self, &client),
                feed::follow_accounts(self, &client),
                feed::follow_groups(self, lookup.as_deref()),
            );
        }
        std::future::pending().await
    }

    /// Puts a Warning event on each policy that cannot be applied, and sets the metrics. One replica should run it.
    pub async fn report(&self, recorder: &Recorder) -> Infallible {
        let mut changes = self.changes();
        let mut told = BTreeMap::new();
        let mut reminder = Instant::now() + REMINDER_PERIOD;
        loop {
            let mut problems = BTreeMap::new();
            for (policy, problem) in self.book().problems() {
                if told.get(&policy.uid) != Some(problem) {
                    let effect = match problem.is_ignored() {
                        true => "The policy is ignored",
                        false => "New pods that the policy selects wait, and running ones gain no group",
                    };
                    let cause = Cause::new(problem.reason(), format!("{effect}: {problem}"));
                    recorder.record(policy.clone(), EventKind::Warning, cause);
                }
                problems.insert(policy.uid.clone(), problem.clone());
            }
            told = problems;
            self.0.known.set(self.book().count() as i64);
            self.0.broken.set(told.len() as i64);
            if timeout_at(reminder, changes.changed()).await.is_err() {
                told.clear();
                reminder = Instant::now() + REMINDER_PERIOD;
            }
        }
    }

    /// Adds the metrics that [`report`](Self::report) sets to `registry`.
    pub fn register_metrics(&self, registry: &mut Registry) {
        registry.register("security_group_policies", "SecurityGroupPolicy objects", self.0.known.clone());
        let help = "SecurityGroupPolicy objects that cannot be applied; each has a Warning event";
        registry.register("security_group_policies_broken", help, self.0.broken.clone());
    }

    /// Waits until the policies have been listed once.
    pub async fn synced(&self) {
        self.until(|book| book.is_synced().then_some(())).await;
    }

    /// Whether a policy selects `pod`, be it a broken one. None if the policies or its service account are not known yet.
    pub fn selects(&self, pod: &Pod) -> Option<bool> {
        self.book().selects(pod).ok()
    }

    /// Like [`selects`](Self::selects), but covers every policy that was written before the call. It waits up to three
    /// seconds for that.
    pub async fn selects_soon(&self, pod: &Pod) -> Option<bool> {
        let answer = async {
            self.catch_up(pod).await.ok()?;
            self.patiently(|book| book.selects(pod)).await.ok()
        };
        timeout(PATIENCE, answer).await.ok()?
    }

    /// Whether a namespace is known to have a policy.
    pub fn exist_in(&self, namespace: &str) -> bool {
        self.book().has_policies(namespace)
    }

    fn book(&self) -> watch::Ref<'_, Book> {
        self.0.book.borrow()
    }

    fn update(&self, change: impl FnOnce(&mut Book) -> bool) {
        if self.0.book.send_if_modified(change) {
            self.0.changes.send_replace(());
        }
    }

    async fn until<T>(&self, find: impl Fn(&Book) -> Option<T>) -> T {
        let mut changes = self.changes();
        loop {
            let found = find(&self.book());
            if let Some(found) = found {
                return found;
            }
            // It cannot fail, as `self` holds the sender.
            let _ = changes.changed().await;
        }
    }

    async fn patiently<T>(&self, ask: impl Fn(&Book) -> Result<T, Undecided>) -> Result<T, Undecided> {
        let settled =
            self.until(|book| Some(ask(book)).filter(|answer| !answer.as_ref().is_err_and(Undecided::is_passing)));
        timeout(PATIENCE, settled).await.unwrap_or_else(|_| ask(&self.book()))
    }
}

#[async_trait]
impl GroupSource for Policies {
    async fn groups_for(&self, pod: &Pod) -> Result<Vec<SecurityGroupId>, BoxError> {
        if pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Pending") {
            let caught_up = timeout(CATCH_UP_LIMIT, self.catch_up(pod)).await;
            let caught_up = caught_up.unwrap_or_else(|_| Err("their watch lags behind".to_owned()));
            caught_up.map_err(|why| format!("cannot check for new security group policies: {why}"))?;
        }
        Ok(self.patiently(|book| book.groups_for(pod)).await?)
    }

    fn still_granted(&self, pod: &Pod) -> Option<Vec<SecurityGroupId>> {
        self.book().still_granted(pod)
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.0.changes.subscribe()
    }
}
