//! What others do to a running pod's branch, and what a policy takes away from it.

use std::time::Duration;

use aws_sdk_ec2::types::Tag;
use provider_core::HumanDuration;
use testkit::ec2::account::{GROUP_DATABASE, GROUP_DEFAULT, GROUP_WEB};

use crate::world::World;

async fn has_groups(world: &World, groups: &[&str]) {
    world.until("the groups", async || world.made("branch").remove(0).groups, |now| now == groups).await;
}

#[tokio::test]
async fn a_group_that_is_no_longer_granted_comes_off_even_if_its_successor_cannot_go_on() {
    let world = World::new().await;
    world.groups.set(&[GROUP_WEB, GROUP_DATABASE]);
    let _running = world.start();
    world.add_node("a").await;
    world.run_pod("web", "a").await;

    world.groups.set(&[GROUP_WEB, "sg-0a00000000000dead"]);
    assert!(world.event("web", "SecurityGroupUpdateFailed").await.contains("sg-0a00000000000dead"));
    has_groups(&world, &[GROUP_WEB]).await;
    world.groups.set(&[]);
    has_groups(&world, &[GROUP_DEFAULT]).await;
}

#[tokio::test]
async fn edited_tags_and_groups_are_put_right_and_a_deleted_branch_is_reported() {
    let mut world = World::new().await;
    world.settings.reconcile_interval = HumanDuration(Duration::from_millis(100));
    let running = world.start();
    world.add_node("a").await;
    let (id, ec2) = (world.run_pod("web", "a").await, world.ec2.client());
    running.kill().await;
    let before = world.made("branch").remove(0);
    let edited = |key| Tag::builder().key(key).value("edited").build();
    let edits = ["solopod.io/cluster", "solopod.io/pod-uid", "node.k8s.amazonaws.com/instance_id"].map(edited);
    ec2.create_tags().resources(&id).set_tags(Some(edits.into())).send().await.unwrap();

    let running = world.start();
    world.until("the tags", async || world.made("branch").remove(0).tags, |now| *now == before.tags).await;
    ec2.modify_network_interface_attribute().network_interface_id(&id).groups(GROUP_DATABASE).send().await.unwrap();
    assert!(world.event("web", "SecurityGroupsChanged").await.starts_with("Warning"));
    has_groups(&world, &[GROUP_WEB]).await;

    ec2.disassociate_trunk_interface().association_id(before.association_id.unwrap()).send().await.unwrap();
    ec2.delete_network_interface().network_interface_id(&id).send().await.unwrap();
    assert!(world.event("web", "BranchENIMissing").await.contains(&id));
    let mut registry = prometheus_client::registry::Registry::default();
    running.handle.register_metrics(&mut registry);
    let metrics = async || {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
        text
    };
    assert!(metrics().await.contains("\npods_missing_branch_interface 1\n"));
    world.delete_pod("web").await;
    world.until("the gauge to fall", metrics, |text| text.contains("\npods_missing_branch_interface 0\n")).await;
    world.await_clean_audit().await;
}

#[tokio::test]
async fn neither_a_tag_nor_a_copied_annotation_gives_a_pods_branch_to_another_node() {
    let world = World::new().await;
    let running = world.start();
    let (_, other) = (world.add_node("a").await, world.add_node("b").await);
    let id = world.run_pod("web", "a").await;
    running.kill().await;
    let before = world.made("branch").remove(0);
    let tag = Tag::builder().key(eni::branch::INSTANCE_TAG).value(other.id).build();
    world.ec2.client().create_tags().resources(&id).tags(tag).send().await.unwrap();
    world.add_pod("copy", "b", 1).await;
    world.annotate("copy", &world.annotation("web").await.unwrap()).await;

    let _running = world.start();
    let later = world.run_pod("later", "b").await;
    world.delete_pod("copy").await;
    world.delete_pod("later").await;
    world.until("the later branch to go", async || world.exists(&later), |exists| !exists).await;
    world.until("the branch to be as it was", async || world.made("branch"), |all| *all == [before.clone()]).await;
}
