use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use serde_json::{Value, from_value, json};
use vm_agent_proto::v1::volume::Source;
use vm_agent_proto::v1::{EbsVolume, NfsVolume};

use super::attachments::{common_zone, device_name};
use super::holds::Holder;
use super::*;

fn pod(volume: Value) -> Pod {
    let containers = json!([{"name": "c", "volumeMounts": [{"name": "v", "mountPath": "/v"}]}]);
    from_value(json!({"metadata": {"name": "p", "uid": "p"}, "spec": {"containers": containers, "volumes": [volume]}}))
        .unwrap()
}

fn claim(metadata: Value, phase: &str) -> PersistentVolumeClaim {
    from_value(json!({"metadata": metadata, "spec": {"volumeName": "pv"}, "status": {"phase": phase}})).unwrap()
}

fn source(mut spec: Value) -> Result<Source, String> {
    let pod = pod(json!({"name": "v", "persistentVolumeClaim": {"claimName": "data"}}));
    spec.as_object_mut().unwrap().entry("claimRef").or_insert(json!({"uid": "c"}));
    let bound = from_value(json!({"metadata": {"name": "pv"}, "spec": spec})).unwrap();
    let (volume, claim) =
        (used_by(pod.spec.as_ref().unwrap()).next().unwrap(), claim(json!({"name": "data", "uid": "c"}), "Bound"));
    sources::claimed(&pod, volume, (&claim, &bound), Some("cn-north-1"))
        .map(|it| it.source)
        .map_err(|cause| cause.message)
}

fn efs(handle: &str, attributes: Value, options: &[&str]) -> Result<[Option<String>; 2], String> {
    let csi = json!({"driver": "efs.csi.aws.com", "volumeHandle": handle, "volumeAttributes": attributes});
    let Source::Nfs(NfsVolume { efs, plain, .. }) = source(json!({"csi": csi, "mountOptions": options}))? else {
        panic!()
    };
    Ok([efs.map(|it| format!("{} {}", it.source, it.options.join(","))), plain.map(|it| it.source)])
}

#[test]
fn an_ebs_volume_reads_the_same_from_the_driver_and_from_the_older_field() {
    let csi = json!({"driver": "ebs.csi.aws.com", "volumeHandle": "vol-1", "fsType": "xfs", "volumeAttributes": {"partition": "2"}});
    let old = json!({"volumeID": "aws://us-east-1a/vol-1", "fsType": "xfs", "partition": 2});
    let expected = EbsVolume { id: "vol-1".into(), fs_type: "xfs".into(), partition: 2, ..EbsVolume::default() };
    for spec in [json!({"csi": csi}), json!({"awsElasticBlockStore": old})] {
        assert_eq!(source(spec), Ok(Source::Ebs(expected.clone())));
    }
}

#[test]
fn a_volume_that_cannot_be_used_is_named_with_the_cause() {
    let ebs = |handle| json!({"driver": "ebs.csi.aws.com", "volumeHandle": handle});
    for (spec, why) in [
        (json!({"csi": {"driver": "example.com", "volumeHandle": "x"}}), "the driver example.com is not supported"),
        (json!({"hostPath": {"path": "/"}}), "the kind of the volume pv is not supported"),
        (json!({"csi": ebs("disk 1")}), "is not a volume id"),
        (json!({"csi": ebs("vol-1"), "volumeMode": "Block"}), "is a block device"),
        (json!({"csi": ebs("vol-1"), "claimRef": {"uid": "other"}}), "is bound to another claim"),
    ] {
        let message = source(spec).unwrap_err();
        assert!(message.contains("PersistentVolumeClaim data") && message.contains(why), "{message}");
    }
}

#[test]
fn efs_goes_without_its_helper_only_if_nothing_asks_for_tls() {
    let (clear, text) = (json!({"encryptInTransit": "false"}), |text: &str| Some(text.to_owned()));
    assert_eq!(efs("fs-1", json!({}), &[]), Ok([text("fs-1:/ tls"), None]));
    assert_eq!(efs("efs:fs-1::fsap-2", clear.clone(), &["iam"]), Ok([text("fs-1:/ tls,accesspoint=fsap-2,iam"), None]));
    assert_eq!(efs("fs-1", clear.clone(), &["noac,tls"]).unwrap()[1], None);
    assert_eq!(efs("fs-1:/a", clear, &[]), Ok([text("fs-1:/a "), text("fs-1.efs.cn-north-1.amazonaws.com.cn:/a")]));
    let addressed = json!({"encryptintransit": "False", "mounttargetipmap": r#"{"a": "10.0.0.9"}"#});
    assert_eq!(efs("fs-1", addressed, &[]), Ok([text("fs-1:/ mounttargetip=10.0.0.9"), text("10.0.0.9:/")]));
    for handle in ["", "s3files:fs-1", "fs-1:/:fsap-2,ro", "fs-1:/:fsap-2:more"] {
        assert!(efs(handle, json!({}), &[]).unwrap_err().contains("is not fs-ID"), "{handle}");
    }
}

#[test]
fn a_claim_must_be_bound_and_an_ephemeral_one_the_pods_own() {
    let pod = pod(json!({"name": "v", "ephemeral": {}}));
    let volume = used_by(pod.spec.as_ref().unwrap()).next().unwrap();
    let outcome = |owner: &str, deleted: Option<&str>, phase, is_placed| {
        let owners = json!([{"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": owner, "controller": true}]);
        let claim = claim(json!({"name": "p-v", "ownerReferences": owners, "deletionTimestamp": deleted}), phase);
        sources::bound_volume(&pod, volume, &claim, is_placed).map_or_else(|cause| cause.message, str::to_owned)
    };
    let deleted = Some("2030-01-01T00:00:00Z");
    assert_eq!([outcome("p", None, "Bound", false), outcome("p", deleted, "Bound", true)], ["pv", "pv"]);
    assert!(outcome("earlier", None, "Bound", false).ends_with("p-v was not made for this pod"));
    assert!(outcome("p", deleted, "Bound", false).ends_with("is being deleted"));
    assert!(outcome("p", None, "Pending", false).ends_with("is not bound"));
}

#[test]
fn volumes_must_share_a_zone_and_allow_one_instance() {
    let volume = |zone| Volume::new("vol-1".parse().unwrap(), zone);
    assert_eq!(common_zone(&[volume("a"), volume("a")]), Ok(Some("a")));
    assert_eq!(common_zone(&[volume("a"), volume("a"), volume("b")]).unwrap_err().reason, "FailedAttachVolume");
    assert_eq!(common_zone(&[Volume { is_multi_attach: true, ..volume("a") }]).unwrap_err().reason, "Unsupported");
    assert_eq!([0, 25, 26].map(device_name), ["/dev/xvdaa", "/dev/xvdaz", "/dev/xvdba"]);
}

#[test]
fn a_pod_holds_all_of_its_volumes_or_none() {
    let holds = Arc::new(Holds::default());
    let take = |pod: &str, ids: &[&str], is_placed| {
        let holder = Holder { uid: pod.parse().unwrap(), namespace: String::new(), name: pod.into() };
        holds.take(&holder, ids.iter().map(|id| id.parse().unwrap()).collect(), is_placed).map_err(|(_, it)| it.name)
    };
    let first = take("a", &["vol-2"], false);
    assert_eq!(take("b", &["vol-1", "vol-2"], false).err().as_deref(), Some("a"));
    assert!(take("c", &["vol-1"], false).is_ok() && take("d", &["vol-2"], true).is_ok());
    assert!(take("b", &["vol-2"], false).is_err());
    drop(first);
    assert!(take("b", &["vol-1", "vol-2"], false).is_ok());
}

#[test]
fn a_storage_classs_parameters_reach_mkfs_and_the_option_ro_counts() {
    let ebs = |attributes| {
        let csi = json!({"driver": "ebs.csi.aws.com", "volumeHandle": "vol-1", "volumeAttributes": attributes});
        source(json!({"csi": csi, "mountOptions": ["noatime,ro"]}))
    };
    let Ok(Source::Ebs(found)) = ebs(json!({"bytesperinode": "1024", "ext4bigalloc": "true"})) else { panic!() };
    assert_eq!((found.format_options.join(" ").as_str(), found.read_only), ("-i 1024 -O bigalloc", true));
    assert!(ebs(json!({"blocksize": "-F"})).unwrap_err().contains("blockSize"));
}
