//! Which nodes get a trunk, and what becomes of them.

use std::time::Duration;

use eni::POD_ENI_RESOURCE;
use eni::vpc_cni::{CniNode, EniConfig};
use kube::Api;
use kube::api::Patch;
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use provider_core::HumanDuration;
use serde_json::{Value, json};
use testkit::ec2::{Fault, InterfaceSeed, Subnet, account};
use tokio::net::TcpListener;
use tokio::time::Instant;

use crate::world::World;

fn labels(labels: Value) -> Value {
    json!({"metadata": {"labels": labels}})
}

#[tokio::test]
async fn capacity_is_advertised_once_the_node_is_ready_and_again_after_a_reset() {
    let world = World::new().await;
    let _running = world.start();
    let ready = |status| json!({"status": {"conditions": [{"type": "Ready", "status": status}]}});
    world.add_node_with("a", "m5.large", ready("False")).await;
    world.run_pod("proof-of-initialisation", "a").await;
    assert!(world.event("a", "NodeTrunkInitiated").await.starts_with("Normal"));
    assert_eq!(world.made("trunk")[0].attachment.as_ref().unwrap().device_index, 2);
    assert_eq!(world.capacity("a").await, json!(null));
    world.patch_node("a", ready("True")).await;
    world.await_capacity("a", json!("9")).await;
    world.patch_node("a", json!({"status": {"capacity": {POD_ENI_RESOURCE: "0"}}})).await;
    world.await_capacity("a", json!("9")).await;
}

#[tokio::test]
async fn a_node_is_managed_as_its_cni_node_says_and_its_pods_keep_their_branches() {
    let mut world = World::new().await;
    world.settings.reconcile_interval = HumanDuration(Duration::from_millis(300));
    let _running = world.start();
    world.add_node_with("a", "m5.large", labels(json!({"vpc.amazonaws.com/has-trunk-attached": null}))).await;
    let (api, name) = (Api::<CniNode>::all(world.client.clone()), world.node_name("a"));
    let made = world.until("the CNINode", async || api.get_opt(&name).await.unwrap(), Option::is_some).await.unwrap();
    assert_eq!(made.metadata.owner_references.unwrap()[0].name, name);
    assert_eq!(world.made("trunk").len(), 0);
    let set = async |features: Value| {
        api.patch(&name, &Default::default(), &Patch::Merge(json!({"spec": {"features": features}}))).await.unwrap()
    };
    set(json!([{"name": "SecurityGroupsForPods"}])).await;
    world.await_capacity("a", json!("9")).await;
    let (stays, goes) = (world.run_pod("stays", "a").await, world.run_pod("goes", "a").await);

    set(json!([])).await;
    world.await_capacity("a", json!(null)).await;
    world.delete_pod("goes").await;
    world.await_clean_audit().await;
    assert_eq!([world.exists(&stays), world.exists(&goes)], [true, false]);

    set(json!([{"name": "SecurityGroupsForPods"}])).await;
    world.run_pod("later", "a").await;
    assert_eq!((world.made("trunk").len(), world.made("branch").len()), (1, 2));
}

#[tokio::test]
async fn a_node_that_cannot_have_a_trunk_says_why_and_holds_up_no_other() {
    let mut world = World::new().await;
    world.settings.branch_limits.insert("g4dn.12xlarge".into(), 5);
    world.add_node_with("xen", "m4.large", json!({})).await;
    world.add_node_with("burstable", "t3.large", json!({})).await;
    world.add_node_with("malformed", "m5.large", json!({"spec": {"providerID": "aws:///i-1"}})).await;
    world.add_node_with("extended", "g4dn.12xlarge", json!({})).await;
    let crowded = world.add_node("crowded").await;
    for index in [1, 2] {
        world.ec2.add_interface(InterfaceSeed::new(account::SUBNETS[0]).attached_to(&crowded.id, index)).unwrap();
    }
    let _running = world.start();
    for (node, instance_type) in [("burstable", "t3.large"), ("xen", "m4.large")] {
        let event = world.event(node, "UnsupportedInstanceType").await;
        assert!(
            event.starts_with("Warning") && event.ends_with(&format!("{instance_type} does not support it")),
            "{event}"
        );
    }
    assert!(world.event("malformed", "InvalidProviderID").await.contains("needs two"));
    assert!(world.event("crowded", "TrunkENICreationFailed").await.contains("AttachmentLimitExceeded"));
    world.await_capacity("extended", json!("5")).await;
    assert_eq!(world.made("trunk").len(), 1);

    world.ec2.configure(|it| it.denied_actions = ["CreateNetworkInterface".into()].into());
    world.add_node("denied").await;
    let event = world.event("denied", "TrunkENICreationFailed").await;
    assert!(event.contains("UnauthorizedOperation") && event.contains("iam-policy"), "{event}");
}

#[tokio::test]
async fn an_eni_config_sets_the_subnet_and_groups_and_a_malformed_one_changes_nothing() {
    let world = World::new().await;
    world.groups.set(&[]);
    for (id, range) in [("subnet-0b000000000000001", "10.0.128.0/24"), ("subnet-0b000000000000002", "10.0.129.0/24")] {
        world.ec2.add_subnet(Subnet::new(id, account::ZONES[0], range.parse().unwrap())).unwrap();
    }
    let configure = async |subnet: &str| {
        let spec = json!({"subnet": subnet, "securityGroups": [account::GROUP_DATABASE]});
        let config = json!({"apiVersion": "crd.k8s.amazonaws.com/v1alpha1", "kind": "ENIConfig", "metadata": {"name": world.name}, "spec": spec});
        let (api, params) = (Api::<EniConfig>::all(world.client.clone()), kube::api::PatchParams::apply("test"));
        api.patch(&world.name, &params, &Patch::Apply(config)).await.unwrap();
    };
    configure("subnet-0b000000000000001").await;
    let running = world.start();
    world.add_node_with("a", "m5.large", labels(json!({"vpc.amazonaws.com/eniConfig": world.name}))).await;
    world.run_pod("first", "a").await;
    for made in [world.made("trunk"), world.made("branch")].concat() {
        assert_eq!(
            (&*made.subnet_id, made.groups),
            ("subnet-0b000000000000001", vec![account::GROUP_DATABASE.to_owned()])
        );
    }
    configure("subnet-0b000000000000002").await;
    let look = async || running.handle.nodes().node(&world.node_name("a")).unwrap();
    world.until("the new subnet", look, |it| it["node"]["subnet"]["id"] == "subnet-0b000000000000002").await;
    configure("nonsense").await;
    assert!(world.event("a", "InvalidENIConfig").await.contains("not a subnet id"));
    world.run_pod("second", "a").await;
    let entry = &world.entries("second").await[0];
    assert_eq!(
        json!([entry["subnetCidr"], entry["subnetV6Cidr"], entry["ipv6Addr"]]),
        json!(["10.0.129.0/24", "", ""])
    );
    assert_eq!(world.made("branch").len(), 2);
}

#[tokio::test]
async fn a_deleted_node_is_cleaned_up_after_its_pods() {
    let mut world = World::new().await;
    world.settings.reconcile_interval = HumanDuration(Duration::from_millis(300));
    let running = world.start();
    let instance = world.add_node("a").await;
    let branch = world.run_pod("web", "a").await;
    world.nodes().delete(&world.node_name("a"), &Default::default()).await.unwrap();
    world.until("the node to go", async || running.handle.nodes().node(&world.node_name("a")), Option::is_none).await;
    assert!(world.exists(&branch));
    world.ec2.kill(&instance.id).unwrap();
    world.delete_pod("web").await;
    world.until("no interface", async || world.ec2.snapshot().interfaces.len(), |count| *count == 0).await;
}

#[tokio::test]
async fn a_trunk_that_goes_missing_is_replaced() {
    let mut world = World::new().await;
    world.settings.reconcile_interval = HumanDuration(Duration::from_millis(300));
    let _running = world.start();
    world.add_node("a").await;
    world.await_capacity("a", json!("9")).await;
    let (installation, first) = (world.installation(), world.made("trunk").remove(0).id);
    installation.remove(&installation.interfaces().await.unwrap()[0]).await.unwrap();
    world.run_pod("web", "a").await;
    assert_ne!(world.made("trunk")[0].id, first);
    world.await_clean_audit().await;
}

#[tokio::test]
async fn the_state_is_served_over_http_and_counted() {
    let world = World::new().await;
    let running = world.start();
    world.add_node("a").await;
    let (branch, name) = (world.run_pod("web", "a").await, world.node_name("a"));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, nodes) = (listener.local_addr().unwrap(), running.handle.nodes().clone());
    tokio::spawn(async move { nodes.serve_introspection(listener).await });
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let get = async |path: &str| http.get(format!("http://{address}{path}")).send().await.unwrap();
    let read = async |path: &str| get(path).await.json::<Value>().await.unwrap();
    assert_eq!(read("/resources/all").await[POD_ENI_RESOURCE][&name]["state"]["branches"][0]["id"], branch);
    let summary = &read("/resources/summary").await[POD_ENI_RESOURCE][&name];
    assert_eq!(
        json!([summary["capacity"], summary["state"]["freeSlots"], summary["state"]["branches"]]),
        json!([9, 8, null])
    );
    let node = &read(&format!("/node/{name}")).await["node"];
    assert_eq!(json!([node["instance"]["isNitro"], node["subnet"]["ipv4"]]), json!([true, "10.0.0.0/19"]));
    assert_eq!(get("/node/other").await.status(), 404);

    let (mut registry, mut text) = (Registry::default(), String::new());
    running.handle.register_metrics(&mut registry);
    encode(&mut text, &registry).unwrap();
    let labels = r#"{resource="vpc.amazonaws.com/pod-eni",operation="initialise"}"#;
    assert!(text.contains(&format!("resource_operation_duration_seconds_count{labels} 1")), "{text}");
    running.handle.nodes().health().unwrap();
}

#[tokio::test]
async fn a_trunk_that_is_found_attached_is_reported_and_has_its_types_limit() {
    let world = World::new().await;
    let instance = world.add_node_with("a", "g5.12xlarge", json!({})).await;
    let seed = InterfaceSeed::new(account::SUBNETS[0]).tag(eni::branch::INSTANCE_TAG, &instance.id);
    let trunk = world.ec2.add_interface(seed.trunk().attached_to(&instance.id, 2)).unwrap();
    let _running = world.start();
    assert_eq!(world.event("a", "NodeTrunkInitiated").await, format!("Normal: The trunk {} is attached", trunk.id));
    world.await_capacity("a", json!("107")).await;
    assert_eq!(world.ec2.call_count("CreateNetworkInterface"), 0);
}

#[tokio::test]
async fn creating_a_branch_and_annotating_its_pod_are_timed_apart() {
    let world = World::new().await;
    let running = world.start();
    world.add_node("a").await;
    world.ec2.inject(Fault::slow_reply(Duration::from_secs(1)).on("AssociateTrunkInterface").times(1));
    world.add_pod("web", "a", 2).await;
    let mut registry = Registry::default();
    running.handle.register_metrics(&mut registry);
    let read = |series: &str, operation: &str| {
        let mut text = String::new();
        encode(&mut text, &registry).unwrap();
        let labels = format!(r#"{{resource="{POD_ENI_RESOURCE}",operation="{operation}"}} "#);
        let prefix = format!("resource_operation_duration_seconds_{series}{labels}");
        text.lines().find_map(|line| line.strip_prefix(&prefix)?.parse::<f64>().ok())
    };
    world.until("the allocation", async || read("count", "allocate"), Option::is_some).await;
    assert_eq!([read("count", "create"), read("count", "annotate")], [Some(2.0), Some(1.0)]);
    let [create, annotate, allocate] = ["create", "annotate", "allocate"].map(|it| read("sum", it).unwrap());
    assert!(create >= 1.0 && create + annotate <= allocate, "{create} + {annotate} of {allocate}");
}

#[tokio::test]
async fn the_handle_tells_unknown_unmanaged_and_ready_nodes_apart_and_moves_a_reconciliation() {
    let world = World::new().await;
    let running = world.start();
    let managed = world.add_node("a").await;
    let unmanaged =
        world.add_node_with("b", "m5.large", labels(json!({"vpc.amazonaws.com/has-trunk-attached": null}))).await;
    let nodes = running.handle.nodes();
    let state = |short: &str| nodes.node_state(&world.node_name(short));
    world.await_capacity("a", json!("9")).await;
    let (a, b) = (state("a").unwrap(), world.until("node b", async || state("b"), Option::is_some).await.unwrap());
    assert!(state("c").is_none());
    assert_eq!((a.is_managed, a.is_ready(), a.is_nitro()), (true, true, Some(true)));
    assert_eq!((b.is_managed, b.is_ready(), b.is_nitro(), b.next_reconciliation), (false, false, None, None));
    assert_eq!([a.instance_id, b.instance_id], [managed.id, unmanaged.id].map(|id| id.parse().ok()));

    let (first, listings) = (a.next_reconciliation.unwrap(), world.ec2.call_count("DescribeNetworkInterfaces"));
    assert!(first > Instant::now() + Duration::from_mins(50));
    assert!(!nodes.set_next_reconciliation(&world.node_name("b"), Instant::now()));
    assert!(nodes.set_next_reconciliation(&world.node_name("a"), Instant::now()));
    world.until("a reconciliation", async || state("a").unwrap().next_reconciliation, |next| *next > Some(first)).await;
    assert!(world.ec2.call_count("DescribeNetworkInterfaces") > listings);
}
