//! Allocation and release.

use std::time::Duration;

use kube::api::Patch;
use provider_core::HumanDuration;
use serde_json::json;
use testkit::ec2::{Fault, account};

use crate::world::World;

#[tokio::test]
async fn a_pod_gets_each_branch_that_it_requests_and_gives_them_back() {
    let world = World::new().await;
    let _running = world.start();
    world.add_node("a").await;
    world.add_pod("web", "a", 2).await;
    assert_eq!(world.entries("web").await.len(), 2);
    for entry in world.entries("web").await {
        let account = world.ec2.snapshot();
        let branch = &account.interfaces[entry["eniId"].as_str().unwrap()];
        let association = &account.associations[branch.association_id.as_ref().unwrap()];
        let expected = json!({
            "eniId": branch.id, "ifAddress": branch.mac, "privateIp": branch.private_ip, "ipv6Addr": branch.ipv6[0],
            "vlanId": association.vlan, "subnetCidr": "10.0.0.0/19", "subnetV6Cidr": "2001:db8::/64",
            "associationID": association.id,
        });
        assert_eq!(entry, expected);
        assert_eq!(branch.groups, [account::GROUP_WEB]);
    }
    assert!(world.event("web", "SecurityGroupRequested").await.starts_with("Normal"));
    assert!(world.event("web", "ResourceAllocated").await.contains("eni-"));
    world.delete_pod("web").await;
    world.await_clean_audit().await;
    assert_eq!(world.ec2.call_count("DisassociateTrunkInterface"), 2);
}

#[tokio::test]
async fn a_pod_that_is_bound_before_its_trunk_exists_is_served_once_it_does() {
    let world = World::new().await;
    world.ec2.configure(|it| (it.trunking_disabled, it.delays.attach) = (true, Duration::from_millis(500)));
    let _running = world.start();
    world.add_pod("early", "a", 1).await;
    world.add_node("a").await;
    let event = world.event("a", "TrunkENICreationFailed").await;
    assert!(event.contains("InvalidParameterValue") && event.contains("not enabled for trunking"), "{event}");
    assert_eq!((world.annotation("early").await, world.capacity("a").await), (None, json!(null)));
    world.ec2.configure(|it| it.trunking_disabled = false);
    assert_eq!(world.entries("early").await[0]["vlanId"], 1);
}

#[tokio::test]
async fn nine_finished_pods_make_room_on_a_nine_slot_node() {
    let world = World::new().await;
    let _running = world.start();
    world.add_node("a").await;
    for index in 0..9 {
        world.run_pod(&format!("job-{index}"), "a").await;
    }
    world.add_pod("next", "a", 9).await;
    assert!(world.event("next", "BranchAllocationFailed").await.contains("full"));
    for index in 0..9 {
        let end = Patch::Merge(json!({"status": {"phase": if index % 2 == 0 { "Succeeded" } else { "Failed" }}}));
        world.pods().patch_status(&format!("job-{index}"), &Default::default(), &end).await.unwrap();
    }
    let vlans: Vec<_> = world.entries("next").await.iter().map(|entry| entry["vlanId"].as_u64().unwrap()).collect();
    assert_eq!(vlans, Vec::from_iter(10..=18));
    world.await_clean_audit().await;
    assert_eq!(world.ec2.call_count("CreateNetworkInterface"), 1 + 9 + 9);
}

#[tokio::test]
async fn failing_deletes_give_all_capacity_back_in_the_end() {
    let world = World::new().await;
    let _running = world.start();
    world.add_node("a").await;
    world.add_pod("old", "a", 9).await;
    world.entries("old").await;
    world.ec2.inject(Fault::error("UnauthorizedOperation").on("DeleteNetworkInterface"));
    world.delete_pod("old").await;
    world.add_pod("new", "a", 9).await;
    world.await_calls("DeleteNetworkInterface", 9 * 4).await;
    assert_eq!((world.made("branch").len(), world.annotation("new").await), (9, None));
    world.ec2.clear_faults();
    assert_eq!(world.entries("new").await.len(), 9);
    world.await_clean_audit().await;
}

#[tokio::test]
async fn a_branch_holds_its_slot_while_it_cools_down_but_a_failed_one_goes_at_once() {
    let mut world = World::new().await;
    world.settings.cool_down = HumanDuration::from_secs(3600);
    let running = world.start();
    world.add_node("a").await;
    let cooling = world.run_pod("old", "a").await;
    world.delete_pod("old").await;
    world.ec2.inject(Fault::error("UnauthorizedOperation").on("AssociateTrunkInterface").skip(1).times(1));
    world.add_pod("new", "a", 2).await;
    assert!(world.event("new", "BranchAllocationFailed").await.contains("UnauthorizedOperation"));
    assert_eq!(world.entries("new").await.len(), 2);
    let look = async || running.handle.nodes().node(&world.node_name("a")).unwrap();
    world.until("six free slots", look, |it| it["resources"][eni::POD_ENI_RESOURCE]["state"]["freeSlots"] == 6).await;
    assert!(world.exists(&cooling));
    assert_eq!(world.ec2.call_count("DeleteNetworkInterface"), 2);
}

#[tokio::test]
async fn branches_are_deleted_after_a_refused_annotation_and_kept_after_an_unconfirmed_one() {
    let world = World::new().await;
    let _running = world.start();
    world.add_node("a").await;
    for (name, fault) in [("refused", (403, false)), ("lost", (504, false)), ("landed", (504, true))] {
        *world.faults.next_pod_patch.lock() = Some(fault);
        let branch = world.run_pod(name, "a").await;
        world.event(name, "BranchENIAnnotationFailed").await;
        world.await_clean_audit().await;
        assert!(world.exists(&branch), "{name}");
        assert_eq!(world.ec2.call_count("DeleteNetworkInterface"), 1, "{name}");
    }
}

#[tokio::test]
async fn groups_fall_back_to_the_nodes_and_then_follow_the_policies() {
    let world = World::new().await;
    world.groups.set(&[]);
    let _running = world.start();
    world.add_node("a").await;
    world.run_pod("web", "a").await;
    assert!(world.event("web", "SecurityGroupRequested").await.starts_with("Warning"));
    assert_eq!(world.made("branch")[0].groups, [account::GROUP_DEFAULT]);
    world.groups.set(&["sg-0a00000000000dead"]);
    assert!(world.event("web", "SecurityGroupUpdateFailed").await.contains("InvalidGroup.NotFound"));
    world.groups.set(&[account::GROUP_WEB, account::GROUP_DATABASE]);
    world.event("web", "SecurityGroupsUpdated").await;
    assert_eq!(world.made("branch")[0].groups, [account::GROUP_WEB, account::GROUP_DATABASE]);
}

#[tokio::test]
async fn lost_replies_and_late_visibility_make_no_second_interface() {
    let world = World::new().await;
    world.ec2.configure(|it| (it.delays.visibility, it.empty_pages) = (Duration::from_millis(500), true));
    for action in ["CreateNetworkInterface", "AttachNetworkInterface", "AssociateTrunkInterface"] {
        world.ec2.inject(Fault::lost_reply().on(action).times(3));
    }
    let _running = world.start();
    world.add_node("a").await;
    world.await_capacity("a", json!("9")).await;
    world.ec2.inject(Fault::lost_reply().on("CreateNetworkInterface").times(2));
    world.run_pod("web", "a").await;
    assert_eq!((world.made("trunk").len(), world.made("branch").len()), (1, 1));
    assert_eq!(world.ec2.call_count("DeleteNetworkInterface"), 0);
}

#[tokio::test]
async fn the_deletes_of_a_failing_pod_do_not_cut_its_pauses_short() {
    let world = World::new().await;
    world.ec2.inject(Fault::error("UnauthorizedOperation").on("AssociateTrunkInterface").times(4));
    let _running = world.start();
    world.add_node("a").await;
    world.run_pod("web", "a").await;
    let tries: Vec<_> = world.ec2.calls().into_iter().filter(|call| call.action == "AssociateTrunkInterface").collect();
    assert!(tries[4].time.duration_since(tries[3].time).as_secs_f64() > 1.5, "{tries:?}");
    world.await_clean_audit().await;
}
