//! What is deleted, and what never is.

use std::time::Duration;

use provider_core::{Clock, HumanDuration};
use serde_json::json;
use testkit::ec2::{InterfaceSeed, account};

use crate::world::World;

#[tokio::test]
async fn another_controllers_trunk_is_reused_and_its_branches_are_left_alone() {
    let mut world = World::new().await;
    world.settings.reconcile_interval = HumanDuration(Duration::from_millis(100));
    let instance = world.add_node("a").await;
    let seed = || InterfaceSeed::new(account::SUBNETS[0]).tag("eks:eni:owner", "eks-vpc-resource-controller");
    let trunk = world.ec2.add_interface(seed().trunk().attached_to(&instance.id, 2)).unwrap();
    let tagged =
        seed().tag("node.k8s.amazonaws.com/instance_id", &instance.id).tag("vpcresources.k8s.aws/vlan-id", "1");
    let tagged = tagged.tag("vpcresources.k8s.aws/trunk-eni-id", &trunk.id);
    let orphan = world.ec2.add_interface(tagged.branch_of(&trunk.id, 1)).unwrap();
    let untagged = world.ec2.add_interface(seed().branch_of(&trunk.id, 2)).unwrap();
    [&orphan, &untagged].iter().for_each(|branch| world.ec2.mark_foreign(&branch.id));
    world.add_pod("theirs", "a", 1).await;
    world.annotate("theirs", &json!([{"eniId": untagged.id, "vlanId": 2}]).to_string()).await;

    let _running = world.start();
    world.run_pod("ours", "a").await;
    assert_eq!(world.entries("ours").await[0]["vlanId"], 3);
    world.delete_pod("theirs").await;
    world.delete_pod("ours").await;
    world.await_clean_audit().await;
    assert!([trunk.id, orphan.id, untagged.id].iter().all(|id| world.exists(id)));
    assert_eq!((world.made("trunk").len(), world.ec2.call_count("ModifyNetworkInterfaceAttribute")), (0, 0));
}

#[tokio::test]
async fn a_malformed_or_forged_annotation_costs_no_pod_its_branch() {
    let world = World::new().await;
    let running = world.start();
    world.add_node("a").await;
    let (victim, broken) = (world.run_pod("victim", "a").await, world.run_pod("broken", "a").await);
    let forger = world.run_pod("forger", "a").await;
    running.kill().await;
    world.annotate("broken", "{not json").await;
    let mut forged = world.entries("victim").await.remove(0);
    forged["eniId"] = json!(forger);
    world.annotate("forger", &json!([forged]).to_string()).await;

    let _running = world.start();
    world.event("broken", "InvalidBranchENIAnnotation").await;
    world.delete_pod("forger").await;
    world.until("the forger's branch to go", async || world.exists(&forger), |exists| !exists).await;
    let account = world.ec2.snapshot();
    assert!([victim, broken].iter().all(|id| account.interfaces[id].association_id.is_some()));
}

#[tokio::test]
async fn garbage_collection_removes_our_leaks_on_a_vanished_node_and_nothing_else() {
    let world = World::new().await;
    let running = world.start();
    world.add_node("a").await;
    let (leaked, used) = (world.run_pod("gone", "a").await, world.run_pod("lives", "a").await);
    running.kill().await;
    world.delete_pod("gone").await;
    world.nodes().delete(&world.node_name("a"), &Default::default()).await.unwrap();
    let copy = |role: &str, key: &str, value: &str| {
        let tags = world.made(role).remove(0).tags.into_iter().chain([(key.to_owned(), value.to_owned())]);
        let seed = tags.fold(InterfaceSeed::new(account::SUBNETS[0]), |seed, (key, value)| seed.tag(key, value));
        world.ec2.add_interface(if role == "trunk" { seed.trunk() } else { seed }).unwrap().id
    };
    let spare_trunk = copy("trunk", "Name", "spare");
    for key in ["solopod.io/cluster", "solopod.io/release", "solopod.io/version"] {
        ["trunk", "branch"].iter().for_each(|role| world.ec2.mark_foreign(&copy(role, key, "2")));
    }
    let _running = world.start();
    world.await_clean_audit().await;
    assert_eq!([leaked, spare_trunk, used].map(|id| world.exists(&id)), [false, false, true]);
    assert_eq!((world.made("trunk").len(), world.ec2.call_count("DeleteNetworkInterface")), (1, 2));
}

#[tokio::test]
async fn an_installation_can_be_listed_and_removed() {
    let world = World::new().await;
    world.ec2.configure(|it| it.delays.detach = Duration::from_millis(300));
    let running = world.start();
    world.add_node("a").await;
    world.run_pod("web", "a").await;
    running.kill().await;
    let installation = world.installation();
    let all = installation.interfaces().await.unwrap();
    assert_eq!(all.iter().map(|it| it.is_trunk).collect::<Vec<_>>(), [false, true]);
    let mut foreign = all[0].clone();
    foreign.tags.clear();
    assert!(installation.remove(&foreign).await.unwrap_err().message.contains("does not belong"));
    for interface in &all {
        installation.remove(interface).await.unwrap();
    }
    assert_eq!(world.ec2.snapshot().interfaces.len(), 1, "only the instance's own is left");
}

#[tokio::test]
async fn the_trunking_check_tells_and_leaves_nothing() {
    let world = World::new().await;
    let check =
        async || world.installation().check_trunking(&account::SUBNETS[0].parse().unwrap(), Clock::default()).await;
    check().await.unwrap();
    assert_eq!(world.ec2.snapshot().interfaces.len(), 0);
    world.ec2.configure(|it| it.trunking_disabled = true);
    assert!(check().await.unwrap_err().to_string().contains("only AWS can change"));
}
