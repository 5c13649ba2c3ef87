//! Ordinary worker nodes, backed by simulated instances.

use anyhow::Result;
use futures::StreamExt;
use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::ec2::Instance;

const LEASE_PERIOD: std::time::Duration = std::time::Duration::from_secs(10);

/// The Node that a kubelet and the VPC CNI would register for `instance`: ready, and asking for a trunk.
pub fn node(name: &str, instance: &Instance) -> Value {
    let now = Timestamp::now().strftime("%FT%TZ").to_string();
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": {
                "kubernetes.io/hostname": name,
                "kubernetes.io/os": "linux",
                "node-role.kubernetes.io/worker": "",
                "node.kubernetes.io/instance-type": instance.instance_type,
                "topology.kubernetes.io/zone": instance.zone,
                "vpc.amazonaws.com/has-trunk-attached": "true",
            },
        },
        "spec": {"providerID": format!("aws:///{}/{}", instance.zone, instance.id)},
        "status": {
            "capacity": {"cpu": "2", "memory": "8Gi", "pods": "110"},
            "addresses": [{"type": "InternalIP", "address": instance.private_ip}],
            "conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": now, "lastTransitionTime": now}],
        },
    })
}

/// Does the least that the kubelets of these nodes would: renews their Leases, and removes their deleted pods. It runs
/// no container, and never returns.
pub async fn stand_in_for_kubelets(client: Client, names: Vec<String>) {
    let leases = Api::<Lease>::namespaced(client.clone(), "kube-node-lease");
    let renew = async {
        loop {
            if let Err(error) = try_join_all(names.iter().map(|name| renew(&leases, name))).await {
                tracing::warn!(%error, "cannot renew a worker's Lease");
            }
            tokio::time::sleep(LEASE_PERIOD).await;
        }
    };
    let remove = async {
        let pods = watcher(Api::<Pod>::all(client.clone()), watcher::Config::default()).default_backoff();
        let mut pods = pods.applied_objects().boxed();
        while let Some(seen) = pods.next().await {
            let Ok(pod) = seen else { continue };
            let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
            if node.is_some_and(|name| names.contains(name)) && pod.metadata.deletion_timestamp.is_some() {
                let only_this = Preconditions { uid: pod.uid(), resource_version: None };
                let params = DeleteParams::default().grace_period(0).preconditions(only_this);
                let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
                let _ = pods.delete(&pod.name_any(), &params).await;
            }
        }
    };
    tokio::join!(renew, remove);
}

async fn renew(leases: &Api<Lease>, name: &str) -> kube::Result<Lease> {
    let spec = json!({"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": MicroTime(Timestamp::now())});
    let lease =
        json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name}, "spec": spec});
    leases.patch(name, &PatchParams::apply("worker").force(), &Patch::Apply(lease)).await
}

/// Creates a Node, such as one from [`node`].
pub async fn register(client: &Client, node: Value) -> Result<()> {
    Api::<Node>::all(client.clone()).create(&Default::default(), &serde_json::from_value(node)?).await?;
    Ok(())
}
