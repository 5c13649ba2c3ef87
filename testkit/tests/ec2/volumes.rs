//! Volumes that are made by themselves.

use std::time::Duration;

use aws_sdk_ec2::Client;
use testkit::ec2::account;
use tokio::time::sleep;

use crate::support::{code, launch, one, setup};

const SECOND: Duration = Duration::from_secs(1);

async fn create(client: &Client, zone: &str) -> String {
    client.create_volume().availability_zone(zone).size(1).send().await.unwrap().volume_id.unwrap()
}

async fn state(client: &Client, id: &str) -> String {
    let volume = client.describe_volumes().volume_ids(id).send().await.unwrap().volumes.unwrap().remove(0);
    volume.attachments().first().map_or("available".into(), |it| it.state().unwrap().to_string())
}

#[tokio::test(start_paused = true)]
async fn a_volume_has_one_instance_until_its_detach_has_ended() {
    let (_simulator, client) = setup(|settings| (settings.delays.attach, settings.delays.detach) = (SECOND, SECOND));
    let in_zone = || launch(&client, 1).subnet_id(account::SUBNETS[0]);
    let (first, second, id) = (one(in_zone()).await, one(in_zone()).await, create(&client, account::ZONES[0]).await);
    let attach = |id: &str, to: &str| client.attach_volume().volume_id(id).instance_id(to).device("/dev/xvdaa").send();
    let detach = |from: &str| client.detach_volume().volume_id(&id).instance_id(from).send();

    assert_eq!(code(detach(&first).await), "IncorrectState");
    attach(&id, &first).await.unwrap();
    assert_eq!(state(&client, &id).await, "attaching");
    sleep(SECOND).await;
    assert_eq!(state(&client, &id).await, "attached");
    assert_eq!(code(attach(&id, &first).await), "VolumeInUse");
    assert_eq!(code(attach(&create(&client, account::ZONES[0]).await, &first).await), "InvalidParameterValue");
    assert_eq!(code(attach(&create(&client, account::ZONES[1]).await, &second).await), "InvalidVolume.ZoneMismatch");
    assert_eq!(code(client.delete_volume().volume_id(&id).send().await), "VolumeInUse");
    assert_eq!(code(detach(&second).await), "InvalidAttachment.NotFound");

    detach(&first).await.unwrap();
    assert_eq!([state(&client, &id).await, code(attach(&id, &second).await)], ["detaching", "VolumeInUse"]);
    sleep(SECOND).await;
    attach(&id, &second).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_volume_outlives_its_instance_and_only_grows() {
    let (simulator, client) = setup(|settings| settings.delays.terminate = SECOND);
    let (instance, id) =
        (one(launch(&client, 1).subnet_id(account::SUBNETS[0])).await, create(&client, account::ZONES[0]).await);
    client.attach_volume().volume_id(&id).instance_id(&instance).device("/dev/sdf").send().await.unwrap();
    simulator.kill(&instance).unwrap();
    client.detach_volume().volume_id(&id).send().await.unwrap();
    assert_eq!(state(&client, &id).await, "detaching");
    sleep(SECOND).await;
    assert_eq!(state(&client, &id).await, "available");

    client.modify_volume().volume_id(&id).size(3).send().await.unwrap();
    assert_eq!(code(client.modify_volume().volume_id(&id).size(2).send().await), "InvalidParameterValue");
    client.delete_volume().volume_id(&id).send().await.unwrap();
    assert_eq!(simulator.snapshot().volumes.len(), 0);
}
