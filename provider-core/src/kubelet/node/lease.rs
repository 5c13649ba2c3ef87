//! The Lease that tells the control plane that a node is alive.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, OwnerReference};
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::sleep;

use super::state::{NodeState, REQUEST_TIMEOUT};
use crate::kubelet::metrics::Metrics;
use crate::requests::{RETRY, RequestError, within};
use crate::{Clock, error_chain};

pub(super) const NAMESPACE: &str = "kube-node-lease";
const DURATION_SECONDS: i32 = 40;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);

/// Renews the Lease while the node is registered. Its requests bypass the concurrency limit.
pub(in crate::kubelet) async fn renew_lease(
    client: Client,
    node: String,
    mut state: watch::Receiver<NodeState>,
    clock: Clock,
    metrics: Metrics,
) {
    let api = Api::<Lease>::namespaced(client, NAMESPACE);
    let mut backoff = RETRY;
    while let Some(owner) = state.wait_for(NodeState::is_registered).await.ok().and_then(|state| state.uid()) {
        let delay = match renew(&api, &node, owner, clock).await {
            Ok(()) => {
                backoff = RETRY;
                RENEWAL_INTERVAL
            }
            Err(error) => {
                tracing::warn!(node, error = error_chain(&error), "cannot renew the node's Lease");
                metrics.lease_failures.inc();
                backoff.step()
            }
        };
        tokio::select! {
            biased;
            Ok(()) = state.changed() => {}
            () = sleep(delay) => {}
        }
    }
}

async fn renew(api: &Api<Lease>, node: &str, uid: String, clock: Clock) -> Result<(), RequestError> {
    let owner =
        OwnerReference { api_version: "v1".into(), kind: "Node".into(), name: node.into(), uid, ..Default::default() };
    let lease = Lease {
        metadata: ObjectMeta { name: Some(node.into()), owner_references: Some(vec![owner]), ..ObjectMeta::default() },
        spec: Some(LeaseSpec {
            holder_identity: Some(node.into()),
            lease_duration_seconds: Some(DURATION_SECONDS),
            renew_time: Some(MicroTime(clock.now())),
            ..LeaseSpec::default()
        }),
    };
    match within(REQUEST_TIMEOUT, api.patch(node, &PatchParams::default(), &Patch::Merge(&lease))).await {
        Err(error) if error.code() == Some(404) => {
            within(REQUEST_TIMEOUT, api.create(&PostParams::default(), &lease)).await.map(drop)
        }
        outcome => outcome.map(drop),
    }
}
