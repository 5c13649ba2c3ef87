//! Edits to an instance's tags and groups, and to the settings that name its owner.

use std::sync::Arc;

use aws_sdk_ec2::types::Tag;
use compute::admin::Inventory;
use compute::ec2::SdkEc2;
use compute::fleet::FleetSettings;
use compute::tags;
use provider_core::{ComputeError, Presence};
use serde_json::json;
use testkit::ec2::account::{GROUP_AGENT, GROUP_DATABASE, GROUP_WEB};
use tokio::time::sleep;

use crate::rig::*;

fn with_uid(uid: &str) -> FleetSettings {
    let mut settings = settings();
    (settings.cluster_uid, settings.release) = (Some(uid.into()), Some("blue".into()));
    settings
}

async fn edit_tag(rig: &Rig, id: &str, key: &str, value: Option<&str>) {
    let (client, tag) = (rig.ec2.client(), Tag::builder().key(key).set_value(value.map(String::from)).build());
    match value {
        Some(_) => drop(client.create_tags().resources(id).tags(tag).send().await.unwrap()),
        None => drop(client.delete_tags().resources(id).tags(tag).send().await.unwrap()),
    }
}

async fn has_groups(rig: &Rig, id: &str, groups: &[&str]) {
    let current = || rig.ec2.snapshot().interfaces[&rig.ec2.instance(id).unwrap().interfaces[&0]].groups.clone();
    until(&format!("the groups are {groups:?}"), || current() == groups).await;
}

#[tokio::test(start_paused = true)]
async fn no_edit_of_a_tag_ends_a_pod_or_leaks_an_instance() {
    let keys = [
        tags::VERSION,
        tags::CLUSTER,
        tags::RELEASE,
        tags::NODE,
        tags::CLASS,
        tags::SHAPE,
        tags::AGENT_PORT,
        tags::POD_UID,
    ];
    for (key, value) in keys.into_iter().flat_map(|key| [(key, Some("2")), (key, None)]) {
        let rig = Rig::with(with_uid("one"), json!({}));
        let (kept, deleted) = tokio::join!(rig.run("kept"), rig.run("deleted"));
        sleep(MINUTE).await;
        let before = rig.ec2.instance(&kept.id).unwrap().tags;
        rig.forget("deleted");
        tokio::join!(edit_tag(&rig, &kept.id, key, value), edit_tag(&rig, &deleted.id, key, value));

        let rig = rig.restart().await;
        assert!(matches!(rig.find("kept", &kept.id).await, Ok(Presence::Running(_))), "{key}: {value:?}");
        sleep(20 * MINUTE).await;

        let live: Vec<_> = rig.live().into_iter().map(|it| (it.id, it.tags)).collect();
        assert_eq!(live, [(kept.id, before)], "{key}: {value:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_renamed_cluster_keeps_its_pods_and_pools_at_their_old_port() {
    let mut rig = Rig::with(with_uid("one"), json!({"warmPool": {"running": 1}}));
    let (id, port) = (rig.run("p").await.id, rig.settings.agent.port);
    rig.pools_reach(1, 0).await;
    (rig.settings.cluster, rig.settings.release, rig.settings.agent.port) =
        ("renamed".into(), Some("green".into()), 1234);

    let rig = rig.restart().await;

    assert!(matches!(rig.find("p", &id).await, Ok(Presence::Running(it)) if it.agent_port == Some(port)));
    assert!(rig.event("InstanceTagsCorrected").await.contains(tags::CLUSTER));
    rig.pools_reach(1, 0).await;
    rig.remove_class("default");
    rig.delete("p").await;
    rig.pools_reach(0, 0).await;
}

#[tokio::test(start_paused = true)]
async fn without_a_token_or_tags_the_agent_says_whose_an_instance_is() {
    let rig = Rig::new(json!({}));
    let id = rig.run("p").await.id;
    edit_tag(&rig, &id, tags::CLUSTER, Some("edited")).await;
    rig.world.agents.lock().silent.insert(id.clone());
    let rig = rig.restart().await;
    sleep(HOUR).await;
    assert!(matches!(rig.find("p", &id).await, Err(ComputeError::Unverified(_))));

    rig.world.agents.lock().silent.clear();
    rig.ec2.configure(|settings| settings.denied_actions.extend(["CreateTags".into()]));
    assert!(matches!(rig.find("p", &id).await, Ok(Presence::Running(_))));
    assert!(rig.event("InstanceTagsWrong").await.contains("is still managed"));
    rig.delete("p").await;
    assert_eq!((rig.live(), rig.launches()), (vec![], 1));
}

#[tokio::test(start_paused = true)]
async fn two_clusters_of_one_name_leave_each_other_alone() {
    let rig = Rig::with(with_uid("one"), json!({"warmPool": {"running": 1}}));
    let _namesake = Rig::join(rig.world.clone(), with_uid("two"));
    sleep(HOUR).await;
    assert_eq!((rig.live().len(), rig.ec2.call_count("TerminateInstances")), (2, 0));

    let mut by_name = with_uid("");
    by_name.cluster_uid = None;
    for (settings, is_mixed) in [(with_uid("one"), false), (by_name, true)] {
        let inventory = Inventory::new(Arc::new(SdkEc2::new(&rig.ec2.client())), settings);
        assert_eq!(inventory.list().await.unwrap().is_of_several_clusters(), is_mixed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_group_that_is_added_from_outside_or_no_longer_granted_comes_off() {
    let rig = Rig::new(json!({}));
    rig.set_policy(Some(vec![GROUP_WEB]));
    let instance = rig.run("p").await;
    let edit = rig.ec2.client().modify_network_interface_attribute().network_interface_id(&instance.interfaces[&0]);
    edit.groups(GROUP_AGENT).groups(GROUP_DATABASE).send().await.unwrap();
    assert!(rig.event("SecurityGroupsChanged").await.contains(GROUP_DATABASE));
    has_groups(&rig, &instance.id, &[GROUP_AGENT, GROUP_WEB]).await;

    rig.set_policy(Some(vec!["sg-0a00000000000dead"]));
    assert!(rig.event("SecurityGroupsFailed").await.contains("sg-0a00000000000dead"));
    has_groups(&rig, &instance.id, &[GROUP_AGENT]).await;
}
