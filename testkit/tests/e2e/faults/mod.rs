//! Faults, with real processes.

mod edits;
mod failover;
mod instances;
mod notices;
mod outages;

use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use serde_json::{Value, json};

use crate::harness::pods::{IDLE, first, instance, spec, with};
use crate::harness::{Cluster, TestNamespace};

/// A sandbox with `settings` laid over its own.
async fn cluster_with(settings: Value, flags: &[&str]) -> Cluster {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, settings.to_string()).unwrap();
    Cluster::start(&[&["--config", file.path().to_str().unwrap()], flags].concat()).await
}

fn always(script: &str) -> Value {
    with(spec(script), json!({"restartPolicy": "Always"}))
}

/// A pod that says `up` once in each run.
pub fn steady() -> Value {
    always(&format!("echo up; {IDLE}"))
}

/// Fails unless a [`steady`] pod is still in the run that `before` shows, and can be reached.
pub async fn assert_undisturbed(space: &TestNamespace, before: &Value) {
    let name = before["metadata"]["name"].as_str().unwrap();
    let after = space.ready(name).await;
    assert_eq!((instance(&after), first(&after)), (instance(before), first(before)));
    assert_eq!(space.exec(name, "echo alive").await, "alive\n");
    assert_eq!(space.logs(name).await, "up\n");
}

/// Waits for the node's Lease to be renewed `count` times, which are ten seconds apart.
async fn node_lease_renewals(space: &TestNamespace, count: usize) {
    let leases = Api::<Lease>::namespaced(space.client.clone(), "kube-node-lease");
    let renewed_at = async || leases.get("solopod").await.unwrap().spec.unwrap().renew_time;
    for _ in 0..count {
        let before = renewed_at().await;
        space.eventually("the node's Lease to be renewed", async || (renewed_at().await != before).then_some(())).await;
    }
}
