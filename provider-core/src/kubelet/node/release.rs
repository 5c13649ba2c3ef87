//! Which Nodes a release serves: those of its settings that are nobody else's, and those that have left its settings.

use std::time::Duration;

use futures::FutureExt;
use futures::future::select_all;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, PartialObjectMeta, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::lease::NAMESPACE;
use super::ownership::{self, Owner, RELEASE};
use super::state::REQUEST_TIMEOUT;
use crate::requests::{RETRY, RequestError, within};
use crate::{BoxError, VirtualNode, error_chain};

const POLL: Duration = Duration::from_secs(2);
const SLOW_POLL: Duration = Duration::from_secs(10);
/// Longer than a release's failover, and short of the 50 s after which Kubernetes calls a node unreachable.
const ABANDONED_AFTER: Duration = Duration::from_secs(30);
/// The same for a Node that our settings do not name. Kubernetes would evict its pods after six minutes.
const UNNAMED_ABANDONED_AFTER: Duration = Duration::from_secs(180);
/// On a Node that was taken over: the release that gets it back if it returns.
const TAKEN_FROM: &str = "solopod.io/taken-from";
const LISTING_LIMIT: Duration = Duration::from_secs(60);

/// The virtual nodes of one release, as the cluster had them when it was asked.
///
/// It needs to get, list and patch `nodes`, and to get `leases` in `kube-node-lease`.
pub struct ReleaseNodes {
    nodes: Api<Node>,
    leases: Api<Lease>,
    release: String,
    served: Vec<VirtualNode>,
    taken: Vec<(String, Owner)>,
    /// The other releases' Nodes that our settings do not name.
    unnamed: Vec<(String, Owner)>,
}

/// Why [`ReleaseNodes`] should be read again.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NodeChange {
    /// A Node has gone to another owner, or its name has come free.
    Owner,
    /// The release that has this Node no longer renews its Lease, as after that release was renamed, or had
    /// taken the Node over from ours.
    Abandoned {
        /// The Node.
        node: String,
        /// The release that had it.
        release: String,
    },
}

impl ReleaseNodes {
    /// Compares the Nodes with the `configured` ones of `release`. It retries until it knows.
    pub async fn read(client: Client, release: &str, configured: &[VirtualNode]) -> Self {
        let (nodes, leases) = (Api::all(client.clone()), Api::namespaced(client, NAMESPACE));
        let (served, taken, unnamed) = Default::default();
        let mut all = Self { nodes, leases, release: release.to_owned(), served, taken, unnamed };
        let mut backoff = RETRY;
        while let Err(error) = all.classify(configured).await {
            tracing::warn!(error = error_chain(&error), "cannot read the Nodes");
            backoff.wait().await;
        }
        for (node, owner) in &all.taken {
            tracing::warn!(node, "this node is not served, as a Node of its name belongs to {owner}");
        }
        all
    }

    async fn classify(&mut self, configured: &[VirtualNode]) -> Result<(), RequestError> {
        (self.served, self.taken) = Default::default();
        for node in configured {
            match self.other_owner(&node.name).await? {
                Some(owner) => self.taken.push((node.name.clone(), owner)),
                None => self.served.push(node.clone()),
            }
        }
        let listed = match within(LISTING_LIMIT, self.nodes.list_metadata(&ListParams::default())).await {
            // A release that has never had a virtual node lacks the right.
            Err(error) if error.code() == Some(403) && configured.is_empty() => return Ok(()),
            listed => listed?,
        };
        let removed = listed.items.iter().filter(|node| configured.iter().all(|known| known.name != node.name_any()));
        let of_other = |node: &PartialObjectMeta<Node>| {
            let release =
                node.annotations().get(RELEASE).filter(|it| **it != self.release && !configured.is_empty())?;
            Some((node.name_any(), Owner::Release(release.clone())))
        };
        self.unnamed = removed.clone().filter_map(of_other).collect();
        let removed = removed.filter_map(|node| ownership::recorded_settings(node, &self.release));
        self.served.extend(removed.map(|node| VirtualNode { is_draining: true, ..node }));
        Ok(())
    }

    async fn other_owner(&self, node: &str) -> Result<Option<Owner>, RequestError> {
        let current = within(REQUEST_TIMEOUT, self.nodes.get_opt(node)).await?;
        Ok(current.and_then(|current| ownership::other_owner(&current, Some(&self.release))))
    }

    /// The nodes to serve, the configured ones first.
    pub fn served(&self) -> &[VirtualNode] {
        &self.served
    }

    /// The names of the configured nodes that are someone else's.
    pub fn taken(&self) -> impl Iterator<Item = &str> {
        self.taken.iter().map(|(node, _)| node.as_str())
    }

    /// Returns once each release that has one of the configured nodes has been seen to renew its Lease.
    pub async fn others_are_alive(&self) {
        for (node, _) in self.taken.iter().filter(|(_, owner)| matches!(owner, Owner::Release(_))) {
            let mut first = None;
            while !self.renewal(node).await.is_ok_and(|now| *first.get_or_insert_with(|| now.clone()) != now) {
                sleep(POLL).await;
            }
        }
    }

    /// Waits until these are no longer the nodes to serve.
    pub async fn changed(&self) -> NodeChange {
        let served = self.served.iter().map(|node| self.until_lost(&node.name).boxed());
        let taken = self.taken.iter().map(|(node, owner)| self.until_available(node, owner, true).boxed());
        let unnamed = self.unnamed.iter().map(|(node, owner)| self.until_available(node, owner, false).boxed());
        let changes: Vec<_> = served.chain(taken).chain(unnamed).collect();
        if changes.is_empty() { std::future::pending().await } else { select_all(changes).await.0 }
    }

    async fn until_lost(&self, node: &str) -> NodeChange {
        loop {
            sleep(SLOW_POLL).await;
            if let Ok(Some(_)) = self.other_owner(node).await {
                return NodeChange::Owner;
            }
        }
    }

    async fn until_available(&self, node: &str, known: &Owner, is_named: bool) -> NodeChange {
        let (poll, limit) = if is_named { (POLL, ABANDONED_AFTER) } else { (SLOW_POLL, UNNAMED_ABANDONED_AFTER) };
        let (mut renewal, mut since) = (None, Instant::now());
        loop {
            sleep(poll).await;
            let Ok(current) = within(REQUEST_TIMEOUT, self.nodes.get_opt(node)).await else {
                // The other release cannot reach the API server either.
                renewal = None;
                continue;
            };
            let owner = current.as_ref().and_then(|current| ownership::other_owner(current, Some(&self.release)));
            let release = match known {
                _ if !is_named && owner.as_ref() != Some(known) => return std::future::pending().await,
                // If its Node was deleted, a running release will register it again.
                Owner::Release(release) if owner.as_ref().is_none_or(|owner| owner == known) => release,
                _ if owner.as_ref() == Some(known) => continue,
                _ => return NodeChange::Owner,
            };
            let latest = self.renewal(node).await.ok();
            if latest.is_none() || latest != renewal {
                (renewal, since) = (latest, Instant::now());
            }
            if current.is_some_and(|it| self.was_ours(&it)) || since.elapsed() + poll >= limit {
                return NodeChange::Abandoned { node: node.to_owned(), release: release.clone() };
            }
        }
    }

    fn was_ours(&self, node: &Node) -> bool {
        node.annotations().get(TAKEN_FROM) == Some(&self.release)
    }

    /// What changes with each renewal of a node's Lease.
    async fn renewal(&self, node: &str) -> Result<Option<String>, RequestError> {
        Ok(within(REQUEST_TIMEOUT, self.leases.get_opt(node)).await?.and_then(|lease| lease.resource_version()))
    }

    /// Makes an abandoned Node this release's, unless it has changed hands meanwhile.
    ///
    /// # Errors
    /// If a request fails, as when the Node changes between the read and the write.
    pub async fn take_over(&self, node: &str, from: &str) -> Result<(), BoxError> {
        let Some(current) = within(REQUEST_TIMEOUT, self.nodes.get_opt(node)).await? else { return Ok(()) };
        if current.annotations().get(RELEASE).is_some_and(|release| release == from) {
            let annotations = json!({ RELEASE: self.release, TAKEN_FROM: (!self.was_ours(&current)).then_some(from) });
            let metadata = json!({ "resourceVersion": current.resource_version(), "annotations": annotations });
            let patch = Patch::Merge(json!({ "metadata": metadata }));
            within(REQUEST_TIMEOUT, self.nodes.patch(node, &PatchParams::default(), &patch)).await?;
            tracing::warn!(node, "took the node and its pods over from the release {from}");
        }
        Ok(())
    }
}
