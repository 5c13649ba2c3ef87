//! A pod that cannot have its volumes says why, and costs no instance.

use testkit::ec2::account;

use super::*;
use crate::harness::Cluster;
use crate::harness::pods::pod;

#[tokio::test]
async fn a_volume_that_cannot_be_had_is_named_and_nothing_is_launched() {
    let node = json!({"name": "solopod", "subnets": [account::SUBNETS[0]]});
    let cluster = Cluster::with_settings(json!({"nodes": [node]}), &[]).await;
    let space = cluster.space().await;
    let ec2 = ec2(&space).await;
    let volume_in = async |zone: &str| {
        ebs(&ec2.create_volume().availability_zone(zone).size(1).send().await.unwrap().volume_id.unwrap())
    };
    let mut many = Vec::new();
    for _ in 0..27 {
        many.push(volume_in(account::ZONES[0]).await);
    }
    let cases = [
        (
            vec![json!({"csi": {"driver": "example.com", "volumeHandle": "x"}})],
            "the driver example.com is not supported",
        ),
        (vec![ebs("vol-0123456789abcdef0")], "EC2 has no volume vol-0123456789abcdef0"),
        (vec![volume_in(account::ZONES[1]).await], "its volumes' zone, us-east-1b, and none of the subnets"),
        (many, "has 27 EBS volumes, and no type that it can have attaches more than 26"),
    ];
    for (case, (sources, cause)) in cases.into_iter().enumerate() {
        let names: Vec<_> = (0..sources.len()).map(|index| format!("c{case}-{index}")).collect();
        futures::future::join_all(names.iter().zip(sources).map(|(name, source)| bind(&space, name, source))).await;
        let mut spec = spec("true");
        spec["volumes"] =
            names.iter().map(|it| json!({"name": it, "persistentVolumeClaim": {"claimName": it}})).collect();
        spec["containers"][0]["volumeMounts"] = names.iter().map(|it| json!({"name": it, "mountPath": it})).collect();
        space.apply(pod(&format!("p{case}"), spec)).await;
        space.warning(&format!("p{case}"), cause).await;
    }
    assert_eq!(cluster.launched().await, []);
}
