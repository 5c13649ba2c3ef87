//! The Lease that tells the control plane that a node is alive.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, OwnerReference};
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::state::{REQUEST_TIMEOUT, Registered};
use crate::kubelet::metrics::Metrics;
use crate::requests::{RETRY, RequestError, within};
use crate::{Clock, error_chain};

pub(super) const NAMESPACE: &str = "kube-node-lease";
const DURATION_SECONDS: i32 = 40;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);

/// Renews the Lease of each Node that is registered. Its requests bypass the concurrency limit.
pub(in crate::kubelet) async fn renew_leases(
    client: Client,
    mut registered: watch::Receiver<Registered>,
    clock: Clock,
    metrics: Metrics,
) {
    let (api, mut tasks) = (Api::<Lease>::namespaced(client, NAMESPACE), BTreeMap::new());
    while registered.changed().await.is_ok() {
        let uids = registered.borrow_and_update().uids.clone();
        tasks.retain(|(node, uid), _| uids.get(node) == Some(uid));
        for (node, uid) in uids {
            tasks.entry((node.clone(), uid.clone())).or_insert_with(|| {
                AbortOnDropHandle::new(tokio::spawn(keep(api.clone(), node, uid, clock, metrics.clone())))
            });
        }
    }
}

async fn keep(api: Api<Lease>, node: String, uid: String, clock: Clock, metrics: Metrics) {
    let mut backoff = RETRY;
    loop {
        let delay = match renew(&api, &node, uid.clone(), clock).await {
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
        sleep(delay).await;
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
