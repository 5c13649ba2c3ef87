use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::rig::{Rig, condition, is_ready, object_where, patch, until};

#[tokio::test]
async fn a_deleted_node_comes_back_and_takes_over_its_lease() {
    let rig = Rig::new().await;
    let nodes = Api::<Node>::all(rig.admin.clone());
    let leases = Api::<Lease>::namespaced(rig.admin.clone(), "kube-node-lease");
    let first = object_where(&nodes, &rig.name, is_ready).await;
    assert_eq!(first["spec"]["providerID"], format!("solopod://{}", rig.name));
    assert_eq!(first["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"], 10250);
    assert_eq!(first["status"]["allocatable"]["pods"], "1024");
    object_where(&leases, &rig.name, |lease| lease["spec"]["leaseDurationSeconds"] == 40).await;

    nodes.delete(&rig.name, &Default::default()).await.unwrap();
    let uid = object_where(&nodes, &rig.name, is_ready).await["metadata"]["uid"].clone();
    assert_ne!(uid, first["metadata"]["uid"]);
    object_where(&leases, &rig.name, |lease| lease["metadata"]["ownerReferences"][0]["uid"] == uid).await;
}

#[tokio::test]
async fn no_pod_is_taken_on_while_a_real_node_has_the_name() {
    let rig = Rig::new().await;
    let (nodes, pods) = (Api::<Node>::all(rig.admin.clone()), rig.api::<Pod>());
    let old = rig.run_pod("old", json!({})).await;
    let real = json!({ "metadata": { "name": rig.name }, "spec": { "providerID": "other://machine" } });
    let real: Node = serde_json::from_value(real).unwrap();
    // The kubelet races to put its own Node back.
    until("the real node has the name", async || {
        let _ = nodes.delete(&rig.name, &Default::default()).await;
        nodes.create(&Default::default(), &real).await.is_ok()
    })
    .await;

    let (mut round, mut newest) = (0, None);
    until("a new pod is passed over", async || {
        round += 1;
        let name = format!("new-{round}");
        newest = Some(rig.create_pod(&name, json!({})).await);
        // One watch brings both, so the new pod has been seen once this label has.
        patch(&pods, "old", json!({ "metadata": { "labels": { "after": name } } })).await;
        rig.provider_pod_where(&old, |pod| pod.desired.pod.labels().get("after") == Some(&name)).await;
        rig.kubelet_pod(&name).is_none()
    })
    .await;

    nodes.delete(&rig.name, &Default::default()).await.unwrap();
    rig.provider_pod_where(&newest.unwrap(), |_| true).await;
}

#[tokio::test]
async fn the_node_is_repaired_and_follows_a_failover_keeping_what_others_added() {
    let mut rig = Rig::new().await;
    let nodes = Api::<Node>::all(rig.admin.clone());
    let taints = json!([{ "key": "theirs", "effect": "NoSchedule" }]);
    patch(
        &nodes,
        &rig.name,
        json!({ "metadata": { "labels": { "team": "a", "type": null } }, "spec": { "taints": taints } }),
    )
    .await;
    let conditions = json!([{ "type": "Ready", "status": "Unknown" }, { "type": "Theirs", "status": "True" }]);
    patch(
        &nodes,
        &rig.name,
        json!({ "status": { "conditions": conditions, "capacity": { "example.com/thing": "2" } } }),
    )
    .await;
    object_where(&nodes, &rig.name, is_ready).await;

    rig.start([10, 0, 0, 2]).await;
    let node = object_where(&nodes, &rig.name, is_ready).await;
    assert_eq!(node["status"]["addresses"], json!([{ "type": "InternalIP", "address": "10.0.0.2" }]));
    assert_eq!([&node["metadata"]["labels"]["team"], &node["metadata"]["labels"]["type"]], ["a", "virtual-kubelet"]);
    assert_eq!(
        [&node["spec"]["taints"][0]["key"], &node["spec"]["taints"][1]["key"]],
        ["theirs", "virtual-kubelet.io/provider"]
    );
    assert_eq!([condition(&node, "Theirs"), &node["status"]["capacity"]["example.com/thing"]], ["True", "2"]);

    // A kubelet has checked its node by the time that it has synced.
    rig.start([10, 0, 0, 2]).await;
    assert_eq!(object_where(&nodes, &rig.name, is_ready).await, node);
}
