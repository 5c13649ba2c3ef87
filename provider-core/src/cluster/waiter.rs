//! Waiting for nodes to come and go.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use crate::watch::{Change, Watch};
use crate::{HumanDuration, ready_condition};

/// How many nodes a message names.
const NAMED: usize = 5;

/// What a wait has seen.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeReadiness {
    /// Whether the nodes have been listed at all.
    pub is_listed: bool,
    /// The names of the ready nodes.
    pub ready: BTreeSet<String>,
    /// The names of the others.
    pub unready: BTreeSet<String>,
    /// Why the watch failed, if nothing has been heard since. It is tried again.
    pub failure: Option<String>,
}

impl fmt::Display for NodeReadiness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let some = |names: &BTreeSet<String>, state| {
            let named = names.iter().take(NAMED).map(String::as_str).collect::<Vec<_>>().join(", ");
            match names.len() {
                0 => format!("0 {state}"),
                count @ 1..=NAMED => format!("{count} {state} ({named})"),
                count => format!("{count} {state} ({named} and {} more)", count - NAMED),
            }
        };
        match self.is_listed {
            true => write!(f, "{}, {}", some(&self.ready, "ready"), some(&self.unready, "not ready"))?,
            false => f.write_str("no list of nodes")?,
        }
        self.failure.iter().try_for_each(|failure| write!(f, "; the last request failed: {failure}"))
    }
}

/// Why a [`NodeWaiter`] gave up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WaitError {
    /// The time ran out.
    #[error("waited {} for {goal}; last saw {last_seen}", HumanDuration(*.waited))]
    TimedOut {
        /// What was waited for.
        goal: String,
        /// For how long.
        waited: Duration,
        /// The nodes at that time.
        last_seen: Box<NodeReadiness>,
    },
    /// The nodes could not be listed. A wait ends so only if the request itself is bad, as with a malformed selector.
    #[error("cannot list nodes")]
    List(#[source] Box<kube::Error>),
}

type Filter = Box<dyn Fn(&Node) -> bool + Send + Sync>;
type Observer = Box<dyn Fn(&NodeReadiness) + Send + Sync>;

/// Lists nodes and waits for them, in any cluster. Waits outlast dropped watches and an API server that is down.
///
/// ```no_run
/// # async fn wait(client: kube::Client) -> Result<(), provider_core::cluster::WaitError> {
/// let nodes = provider_core::cluster::NodeWaiter::new(client)
///     .labels("eks.amazonaws.com/nodegroup=workers")
///     .on_progress(|seen| eprintln!("{seen}"))
///     .until_ready(3)
///     .await?;
/// # Ok(())
/// # }
/// ```
#[must_use]
pub struct NodeWaiter {
    api: Api<Node>,
    labels: String,
    filter: Filter,
    timeout: Duration,
    observer: Observer,
}

impl NodeWaiter {
    /// Looks at all nodes, and waits for up to ten minutes.
    pub fn new(client: Client) -> Self {
        let (api, timeout) = (Api::all(client), Duration::from_mins(10));
        Self { api, labels: String::new(), filter: Box::new(|_| true), timeout, observer: Box::new(|_| ()) }
    }

    /// Looks only at the nodes that match a label selector, such as `zone=a,!spot`.
    pub fn labels(self, selector: impl Into<String>) -> Self {
        Self { labels: selector.into(), ..self }
    }

    /// Looks only at the nodes that pass a test, for what labels cannot say.
    pub fn filter(self, test: impl Fn(&Node) -> bool + Send + Sync + 'static) -> Self {
        Self { filter: Box::new(test), ..self }
    }

    /// How long each call may take.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Calls `observer` whenever a wait's readiness changes.
    pub fn on_progress(self, observer: impl Fn(&NodeReadiness) + Send + Sync + 'static) -> Self {
        Self { observer: Box::new(observer), ..self }
    }

    /// The nodes as they are now, ready or not.
    ///
    /// # Errors
    /// If the request fails or times out.
    pub async fn list(&self) -> Result<Vec<Node>, WaitError> {
        let listed = tokio::time::timeout(self.timeout, self.api.list(&self.selection())).await;
        let listed = listed.map_err(|_| self.timed_out("a list of nodes".into(), NodeReadiness::default()))?;
        Ok(listed.map_err(|error| WaitError::List(error.into()))?.into_iter().filter(&self.filter).collect())
    }

    /// Waits until at least `count` nodes are ready at the same time, and returns those that are.
    ///
    /// # Errors
    /// If the time runs out, or the label selector is malformed.
    pub async fn until_ready(&self, count: usize) -> Result<Vec<Node>, WaitError> {
        let goal = format!("{count} ready node{}", if count == 1 { "" } else { "s" });
        self.until(goal, |seen| seen.ready.len() >= count).await
    }

    /// Waits until no node is left, ready or not.
    ///
    /// # Errors
    /// If the time runs out, or the label selector is malformed.
    pub async fn until_gone(&self) -> Result<(), WaitError> {
        self.until("all nodes to go".into(), |seen| seen.ready.is_empty() && seen.unready.is_empty()).await.map(drop)
    }

    fn selection(&self) -> ListParams {
        ListParams::default().labels(&self.labels)
    }

    fn timed_out(&self, goal: String, last_seen: NodeReadiness) -> WaitError {
        WaitError::TimedOut { goal, waited: self.timeout, last_seen: Box::new(last_seen) }
    }

    async fn until(&self, goal: String, is_reached: impl Fn(&NodeReadiness) -> bool) -> Result<Vec<Node>, WaitError> {
        let mut observed = ObservedNodes::default();
        let waiting = async {
            // Only a bad request is final. Other errors may be transient, even a 403 while a cluster is being set up.
            if let Err(error) = self.api.list_metadata(&self.selection().limit(1)).await
                && matches!(&error, kube::Error::Api(status) if status.code == 400)
            {
                return Err(WaitError::List(error.into()));
            }
            let mut watch = Watch::selecting(self.api.clone(), crate::watch_config().labels(&self.labels), |n| n);
            while !(observed.readiness.is_listed && is_reached(&observed.readiness)) {
                if observed.apply(watch.next().await, &self.filter) {
                    (self.observer)(&observed.readiness);
                }
            }
            Ok(())
        };
        match tokio::time::timeout(self.timeout, waiting).await {
            Ok(outcome) => outcome.map(|()| observed.ready.into_values().collect()),
            Err(_) => Err(self.timed_out(goal, observed.readiness)),
        }
    }
}

#[derive(Default)]
struct ObservedNodes {
    readiness: NodeReadiness,
    ready: BTreeMap<String, Node>,
}

impl ObservedNodes {
    /// Tells whether the readiness has changed.
    fn apply(&mut self, change: Change<Node>, filter: &Filter) -> bool {
        let failure = self.readiness.failure.take();
        let has_changed = match change {
            Change::Listed(nodes) => {
                let before = std::mem::take(self).readiness;
                self.readiness.is_listed = true;
                for node in nodes.into_iter().filter(filter) {
                    self.count(node.name_any(), Some(node));
                }
                self.readiness != before
            }
            Change::Applied(node) => self.count(node.name_any(), Some(node).filter(filter)),
            Change::Deleted(node) => self.count(node.name_any(), None),
            Change::Failed(failure) => {
                self.readiness.failure = Some(failure);
                false
            }
        };
        has_changed || failure != self.readiness.failure
    }

    fn count(&mut self, name: String, node: Option<Node>) -> bool {
        let NodeReadiness { ready, unready, .. } = &mut self.readiness;
        let before = (ready.remove(&name), unready.remove(&name));
        self.ready.remove(&name);
        let after = match node {
            Some(node) if ready_condition(&node).is_some() => {
                self.ready.insert(name.clone(), node);
                (ready.insert(name), false)
            }
            Some(_) => (false, unready.insert(name)),
            None => (false, false),
        };
        before != after
    }
}
