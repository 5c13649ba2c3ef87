//! Keeps one agent's Service rules and NetworkPolicy current.

mod routes;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::stream::{self, BoxStream, StreamExt};
use provider_core::cloud::Backoff;
use provider_core::network_policy::{Allow, PodPolicy};
use provider_core::pod::{Cause, PodEvent, is_terminal, recorded_placement};
use provider_core::services::RouteTable;
use tokio::sync::watch;
use vm_agent_proto::v1;

pub(super) use self::routes::{Differences, Routes};
use super::entry::{PodEntry, Source};
use crate::agent::{Agent, AgentError};

const SYNC_RETRY: Duration = Duration::from_secs(10);
const LIST_RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));

/// Keeps `entry.policy` current until nothing can run on the pod's instance.
pub(super) async fn follow_policy(entry: &PodEntry) -> Infallible {
    let Some(policies) = &entry.context.parts.network_policies else {
        entry.policy.send_replace(Some(Arc::default()));
        return std::future::pending().await;
    };
    // A pod that has been placed was there before this process listed the policies.
    let (namespace, mut backoff) = (entry.pod().metadata.namespace.clone().unwrap_or_default(), LIST_RETRY);
    let is_new = recorded_placement(&entry.pod()).is_none() && !is_terminal(&entry.pod());
    while is_new && let Err(why) = policies.catch_up(&namespace).boxed().await {
        let message = format!("The pod waits, as its namespace's NetworkPolicies cannot be listed: {why}");
        entry.event(PodEvent::warning(Cause::new("NetworkPolicyUnknown", message)));
        backoff.wait().await;
    }
    let subscription = policies.subscribe(&entry.pod(), entry.policy.clone());
    let mut updates = entry.desired.subscribe();
    let mut sources = entry.source.subscribe();
    while !matches!(*sources.borrow_and_update(), Source::Archive) {
        tokio::select! {
            biased;
            _ = updates.changed() => subscription.update(&entry.pod()),
            _ = sources.changed() => {}
        }
    }
    drop(subscription);
    std::future::pending().await
}

pub(super) async fn sync(entry: &PodEntry, agent: &dyn Agent) -> Infallible {
    let context = &entry.context;
    loop {
        let changes = changes(context.parts.routes.clone(), entry.policy.subscribe(), context.differences.clone());
        if let Err(AgentError::Failed(why)) = agent.sync_services(changes).await {
            entry.event(PodEvent::warning(Cause::new("FailedServiceRules", why)));
        }
        tokio::time::sleep(SYNC_RETRY).await;
    }
}

struct Feed {
    routes: Routes,
    policy: watch::Receiver<Option<Arc<PodPolicy>>>,
    differences: Arc<Differences>,
    sent_table: Option<Arc<RouteTable>>,
    sent_policy: Option<Arc<PodPolicy>>,
}

/// The whole table and the policy, and then their changes. A slow agent skips the states in between.
fn changes(
    routes: Routes,
    policy: watch::Receiver<Option<Arc<PodPolicy>>>,
    differences: Arc<Differences>,
) -> BoxStream<'static, v1::ServiceChanges> {
    let next = async |mut feed: Feed| loop {
        if let Some(changes) = feed.unsent() {
            return Some((changes, feed));
        }
        tokio::select! {
            biased;
            Ok(()) = feed.routes.changed() => {}
            Ok(()) = feed.policy.changed() => {}
            else => return None,
        }
    };
    let feed = Feed { routes, policy, differences, sent_table: None, sent_policy: None };
    stream::unfold(feed, next).chain(stream::pending()).boxed()
}

impl Feed {
    fn unsent(&mut self) -> Option<v1::ServiceChanges> {
        let (table, policy) = (self.routes.borrow_and_update().clone(), self.policy.borrow_and_update().clone());
        let (table, mut changes) = (table?, v1::ServiceChanges::default());
        if self.sent_table.as_ref().is_none_or(|sent| !Arc::ptr_eq(sent, &table)) {
            changes = Arc::unwrap_or_clone(self.differences.between(self.sent_table.as_ref(), &table));
        }
        changes.policy = policy.as_deref().filter(|_| policy != self.sent_policy).map(encode);
        let has_news = changes != v1::ServiceChanges::default();
        changes.awaits_policy = policy.is_none();
        (self.sent_table, self.sent_policy) = (Some(table), policy);
        has_news.then_some(changes)
    }
}

fn encode(policy: &PodPolicy) -> v1::NetworkPolicy {
    let rule = |allow: &Allow| v1::AllowRule {
        peers: allow.peers.iter().map(|range| v1::AddressRange { first: *range.start(), last: *range.end() }).collect(),
        ports: (allow.ports.iter())
            .map(|it| v1::PortRange {
                protocol: routes::protocol(it.protocol).into(),
                first: it.first.into(),
                last: it.last.into(),
            })
            .collect(),
    };
    let list =
        |list: &Option<Vec<Allow>>| list.as_ref().map(|list| v1::AllowList { rules: list.iter().map(rule).collect() });
    v1::NetworkPolicy { ingress: list(&policy.ingress), egress: list(&policy.egress) }
}
