//! Creating, repairing and deleting a virtual node's Node object.

use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::ownership::{self, Owner};
use super::plan;
use super::state::{NodeState, REQUEST_TIMEOUT, Zone};
use crate::requests::{RETRY, RequestError, delete_exactly, within};
use crate::watch::{Change, Watch};
use crate::{Clock, VirtualNode, error_chain};

/// The least time between two passes, so that two writers that disagree cannot flood the API server.
const PASS_INTERVAL: Duration = Duration::from_millis(250);
/// Long enough for a pod that was scheduled just before the cordon to be seen.
const DRAIN_CHECK: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
enum RegistrationError {
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error("a Node of this name belongs to {0}; give the virtual node another name, or delete that Node")]
    Taken(Owner),
}

/// What a Node should say.
pub(in crate::kubelet) struct Registration {
    pub(in crate::kubelet) api: Api<Node>,
    pub(in crate::kubelet) node: VirtualNode,
    pub(in crate::kubelet) release: Option<String>,
    pub(in crate::kubelet) address: Option<IpAddr>,
    pub(in crate::kubelet) zone: watch::Receiver<Zone>,
    pub(in crate::kubelet) clock: Clock,
}

impl Registration {
    /// Keeps the Node as it should be, and publishes the outcome to `state`.
    pub(in crate::kubelet) async fn maintain(mut self, state: watch::Sender<NodeState>) {
        let publish = |new: NodeState| state.send_if_modified(|old| std::mem::replace(old, new.clone()) != new);
        let mut changes = Watch::named(self.api.clone(), &self.node.name, drop);
        let mut backoff = RETRY;
        loop {
            match self.register().await {
                Ok(uid) => {
                    publish(uid.map_or(NodeState::Absent, NodeState::Registered));
                    backoff = RETRY;
                }
                Err(error) => {
                    if matches!(error, RegistrationError::Taken(_)) {
                        publish(NodeState::Absent);
                    }
                    tracing::warn!(node = self.node.name, error = error_chain(&error), "cannot register the node");
                    backoff.wait().await;
                    continue;
                }
            }
            sleep(PASS_INTERVAL).await;
            tokio::select! {
                biased;
                Ok(()) = self.zone.changed() => {}
                change = timeout(plan::HEARTBEAT, changes.next()) => if let Ok(Change::Failed(error)) = change {
                    tracing::debug!(node = self.node.name, error, "the watch of the node failed");
                },
            }
        }
    }

    /// Returns the Node's UID; none for a draining node that is gone.
    async fn register(&self) -> Result<Option<String>, RegistrationError> {
        let Self { api, node, address, clock, .. } = self;
        let (name, release) = (&node.name, self.release.as_deref());
        let found = within(REQUEST_TIMEOUT, api.get_opt(name)).await?;
        let labelled = plan::with_zone(node, &self.zone.borrow(), found.as_ref());
        let mut current = match found {
            Some(current) => current,
            None if node.is_draining => return Ok(None),
            None => {
                let mut new = plan::new_node(&labelled, *address, clock.now());
                let annotations = new.metadata.annotations.get_or_insert_default();
                annotations.extend(release.map(|release| (ownership::RELEASE.to_owned(), release.to_owned())));
                let created = within(REQUEST_TIMEOUT, api.create(&PostParams::default(), &new)).await?;
                tracing::info!(node = name, "registered the node");
                created
            }
        };
        if let Some(owner) = ownership::other_owner(&current, release) {
            return Err(RegistrationError::Taken(owner));
        }
        let params = PatchParams::default();
        if let Some(patch) = ownership::patch(node, release, &current) {
            current = within(REQUEST_TIMEOUT, api.patch(name, &params, &Patch::Merge(patch))).await?;
        }
        if let Some(patch) = plan::spec_patch(&labelled, &current) {
            current = within(REQUEST_TIMEOUT, api.patch(name, &params, &Patch::Merge(patch))).await?;
        }
        if let Some(patch) = plan::status_patch(node, *address, &current, clock.now()) {
            within(REQUEST_TIMEOUT, api.patch_status(name, &params, &Patch::Merge(patch))).await?;
        }
        Ok(current.metadata.uid)
    }
}

/// Deletes a draining node's Node once `is_empty` has held twice in a row.
pub(in crate::kubelet) async fn delete_when_empty(
    api: Api<Node>,
    name: String,
    state: watch::Receiver<NodeState>,
    is_empty: impl Fn() -> bool,
) {
    let mut was_empty = false;
    loop {
        sleep(DRAIN_CHECK).await;
        let uid = state.borrow().uid().filter(|_| is_empty());
        if !std::mem::replace(&mut was_empty, uid.is_some()) || uid.is_none() {
            continue;
        }
        match within(REQUEST_TIMEOUT, delete_exactly(&api, &name, uid, DeleteParams::default())).await {
            Ok(_) => return tracing::info!(node = name, "deleted the node, which has left the settings and is empty"),
            Err(error) => tracing::warn!(node = name, error = error_chain(&error), "cannot delete the drained node"),
        }
    }
}
