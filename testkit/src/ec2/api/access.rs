//! What each call asks of IAM, after AWS's Service Authorization Reference.

use std::collections::BTreeMap;

use crate::ec2::cloud::Cloud;
use crate::ec2::wire::Params;
use crate::ec2::{Access, Tags, account};

type Context = BTreeMap<String, String>;

/// The parameters that name resources, alone or as a list.
const NAMING: [&str; 13] = [
    "BranchInterfaceId",
    "CapacityReservationSpecification.CapacityReservationTarget.CapacityReservationId",
    "HostId",
    "ImageId",
    "InstanceId",
    "NetworkInterfaceId",
    "ResourceId",
    "SecurityGroupId",
    "SnapshotId",
    "SubnetId",
    "TrunkInterfaceId",
    "VolumeId",
    "KeyName",
];

fn arn(kind: &str, id: &str) -> String {
    let owner = if matches!(kind, "image" | "snapshot") { "" } else { account::ID };
    format!("arn:aws:ec2:{}:{owner}:{kind}/{id}", account::REGION)
}

fn keyed<'a>(prefix: &str, tags: impl IntoIterator<Item = (&'a str, &'a str)>) -> Context {
    tags.into_iter().map(|(key, value)| (format!("{prefix}/{key}"), value.to_owned())).collect()
}

fn requested(params: &Params) -> Context {
    let tags = params.members("Tag");
    keyed("aws:RequestTag", tags.iter().filter_map(|tag| Some((tag.get("Key")?, tag.get("Value").unwrap_or("")))))
}

fn existing(cloud: &Cloud, id: &str) -> (String, Context) {
    let all = &cloud.all;
    let (kind, tags): (_, Option<&Tags>) = match id.split('-').next() {
        Some("i") => ("instance", all.instances.get(id).map(|it| &it.tags)),
        Some("eni") => ("network-interface", all.interfaces.get(id).map(|it| &it.tags)),
        Some("vol") => ("volume", all.volumes.get(id).map(|it| &it.tags)),
        Some("h") => ("dedicated-host", all.hosts.get(id).map(|it| &it.tags)),
        Some("ami") => ("image", None),
        Some("cr") => ("capacity-reservation", None),
        Some("sg") => ("security-group", None),
        Some("snap") => ("snapshot", all.ebs_snapshots.get(id).map(|it| &it.tags)),
        Some("subnet") => ("subnet", None),
        _ => ("key-pair", None),
    };
    let mut context = keyed("aws:ResourceTag", tags.into_iter().flatten().map(|(key, value)| (&**key, &**value)));
    if kind == "image" {
        let owner = if account::IMAGES_OF_AMAZON.contains(&id) { "amazon" } else { account::ID };
        context.insert("ec2:Owner".into(), owner.into());
    }
    (arn(kind, id), context)
}

/// As of before the call.
pub(super) fn of(cloud: &Cloud, action: &str, params: &Params) -> Vec<Access> {
    let access = |action: &str, (resource, context)| Access { action: action.to_owned(), resource, context };
    let plain = |action: &str, resource: String| vec![access(action, (resource, Context::new()))];
    let (region, id, own) = (account::REGION, account::ID, format!("ec2:{action}"));
    let created: &[&str] = match action {
        // Anyone may call the first, and the controller never calls the second.
        "GetCallerIdentity" | "DescribeCluster" => return Vec::new(),
        _ if params.get("DryRun") == Some("true") => return Vec::new(),
        _ if action.starts_with("Describe") => return plain(&own, "*".into()),
        "GetProducts" => return plain("pricing:GetProducts", "*".into()),
        "GetAuthorizationToken" => return plain("ecr:GetAuthorizationToken", "*".into()),
        "BatchGetImage" | "GetDownloadUrlForLayer" => {
            let name = params.get("repositoryName").unwrap_or("");
            return plain(&format!("ecr:{action}"), format!("arn:aws:ecr:{region}:{id}:repository/{name}"));
        }
        "GetParameter" => {
            let name = params.get("Name").unwrap_or("").trim_start_matches('/');
            let owner = if name.starts_with("aws/service/") { "" } else { id };
            return plain("ssm:GetParameter", format!("arn:aws:ssm:{region}:{owner}:parameter/{name}"));
        }
        "RunInstances" => &["instance", "volume", "network-interface"],
        "CreateNetworkInterface" => &["network-interface"],
        "CreateVolume" => &["volume"],
        "CreateSnapshot" => &["snapshot"],
        "AllocateHosts" => &["dedicated-host"],
        _ => &[],
    };
    let mut named: Vec<_> =
        NAMING.iter().flat_map(|name| params.list(name).into_iter().chain(params.get(name))).collect();
    named.extend(params.get("AttachmentId").and_then(|id| cloud.attached_interface(id)).map(String::as_str));
    let association = params.get("AssociationId").and_then(|id| cloud.all.associations.get(id));
    named.extend(association.iter().flat_map(|it| [&*it.branch_id, &*it.trunk_id]));
    if matches!(action, "ModifyNetworkInterfaceAttribute" | "DetachNetworkInterface") {
        let interfaces = named.iter().filter_map(|id| cloud.all.interfaces.get(*id));
        named
            .extend(interfaces.filter_map(|it| Some(it.attachment.as_ref()?.instance_id.as_str())).collect::<Vec<_>>());
    }
    let with_request = |(resource, mut context): (String, Context)| {
        context.extend(requested(params));
        access(&own, (resource, context))
    };
    let mut all: Vec<_> = named.into_iter().map(|id| with_request(existing(cloud, id))).collect();
    let placement_group = params.get("Placement.GroupName");
    all.extend(placement_group.map(|name| access(&own, (arn("placement-group", name), Context::new()))));
    let specifications = params.members("TagSpecification");
    for kind in created {
        let mut context =
            specifications.iter().find(|it| it.get("ResourceType") == Some(kind)).map(requested).unwrap_or_default();
        all.push(access(&own, (arn(kind, "new"), context.clone())));
        if !context.is_empty() {
            context.insert("ec2:CreateAction".into(), action.into());
            all.push(access("ec2:CreateTags", (arn(kind, "new"), context)));
        }
    }
    // A profile is taken to hold a role of its name.
    if let Some(profile) = params.get("IamInstanceProfile.Name").or(params.get("IamInstanceProfile.Arn")) {
        let role = format!("arn:aws:iam::{id}:role/{}", profile.rsplit(":instance-profile/").next().unwrap_or(""));
        all.push(access("iam:PassRole", (role, [("iam:PassedToService".into(), "ec2.amazonaws.com".into())].into())));
    }
    all
}
