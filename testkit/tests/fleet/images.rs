//! Images that SSM names, and groups that the settings name.

use serde_json::json;
use testkit::ec2::account::{GROUP_AGENT, GROUP_DATABASE, GROUP_WEB, IMAGE_X86_64, IMAGES_OF_AMAZON};
use tokio::time::sleep;

use crate::rig::{MINUTE, Rig, plain, pod, settings, until};

fn set_parameter(rig: &Rig, image: &str) {
    rig.ec2.configure(|settings| drop(settings.parameters.insert("/team/image".into(), image.into())));
}

#[tokio::test(start_paused = true)]
async fn the_default_image_suits_the_accelerator() {
    let rig = Rig::new(json!({"images": {}, "instanceTypes": ["m5.*", "g5.*"]}));
    let with_gpu = rig.submit(pod("gpu", json!({}), json!({"nvidia.com/gpu": "1"}))).instance().await;
    assert_eq!([rig.run("plain").await.image_id, with_gpu.image_id], [IMAGES_OF_AMAZON[0], IMAGES_OF_AMAZON[2]]);
}

#[tokio::test(start_paused = true)]
async fn a_new_image_replaces_a_pool_one_member_at_a_time() {
    let rig = Rig::new(json!({"images": {"amd64": "/team/image"}, "warmPool": {"running": 4}}));
    assert!(rig.submit(plain("early")).waits_for("ImageUnknown").await.contains("/team/image"));
    set_parameter(&rig, IMAGE_X86_64);
    rig.pools_reach(4, 0).await;
    set_parameter(&rig, IMAGES_OF_AMAZON[0]);
    let watch = rig.ec2.wait_until(|account| {
        assert!(account.live_instances().count() >= 3);
        account.live_instances().filter(|it| it.image_id == IMAGES_OF_AMAZON[0]).count() == 4
    });
    tokio::time::timeout(90 * MINUTE, watch).await.unwrap();

    // A restart while SSM is away keeps the pool.
    rig.pools_reach(4, 0).await;
    rig.ec2.configure(|settings| settings.denied_actions.extend(["GetParameter".to_owned()]));
    let (before, rig) = (rig.live(), rig.restart().await);
    sleep(20 * MINUTE).await;
    assert_eq!(rig.live(), before);
}

#[tokio::test(start_paused = true)]
async fn groups_are_found_by_name_and_the_default_one_gives_way_to_any_other() {
    let mut settings = settings();
    (settings.agent.security_group, settings.agent.security_group_name) = (None, Some("agent".into()));
    settings.default_security_group_name = Some("web".into());
    let rig = Rig::with(settings, json!({}));
    let instance = rig.run("p").await;
    assert_eq!(instance.groups, [GROUP_AGENT, GROUP_WEB]);
    rig.set_policy(Some(vec![GROUP_DATABASE]));
    until("it has the policy's group", || {
        rig.ec2.instance(&instance.id).unwrap().groups == [GROUP_AGENT, GROUP_DATABASE]
    })
    .await;
}
