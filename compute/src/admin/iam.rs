//! The least that IAM must allow a fleet.

use std::collections::BTreeSet;

use provider_core::cloud::iam::{Arns, Statement};

use crate::agent::EcrRepository;
use crate::archive::{ArchiveError, ArchiveSettings};
use crate::class::{GET_PARAMETER, ImageSource, InstanceClassSpec, MarketPolicy};
use crate::cost::{DESCRIBE_SPOT_PRICES, GET_PRODUCTS};
use crate::ec2::action;
use crate::settings::{AgentSettings, FleetSettings};
use crate::tags;

/// Only `doctor` calls it.
pub(super) const DESCRIBE_ROUTE_TABLES: &str = "DescribeRouteTables";
/// Marks a volume as one that the cluster may attach.
pub(super) const CSI_TAG: &str = "ebs.csi.aws.com/cluster";

/// Amazon, the account itself, and Canonical.
const TRUSTED_OWNERS: [&str; 3] = ["amazon", "${aws:PrincipalAccount}", "099720109477"];

/// Works out the IAM statements for some settings and classes. What changes a resource is limited to those that are
/// tagged with the cluster's name.
pub struct Permissions<'a> {
    settings: &'a FleetSettings,
    classes: &'a [InstanceClassSpec],
    arns: &'a Arns,
    policy_groups: Vec<String>,
    volume_keys: Vec<String>,
}

impl<'a> Permissions<'a> {
    /// For a fleet with these classes, and no security group policies.
    pub fn new(settings: &'a FleetSettings, classes: &'a [InstanceClassSpec], arns: &'a Arns) -> Self {
        Self { settings, classes, arns, policy_groups: Vec::new(), volume_keys: Vec::new() }
    }

    /// Adds the groups that policies may give, with wildcards.
    pub fn policy_groups(self, policy_groups: Vec<String>) -> Self {
        Self { policy_groups, ..self }
    }

    /// Adds KMS keys that volumes need although no class names them: the account's default key for EBS, or an image's.
    pub fn volume_keys(self, volume_keys: Vec<String>) -> Self {
        Self { volume_keys, ..self }
    }

    /// The names of the instance profiles that the classes give or allow, with wildcards, and with a path if known.
    pub fn profiles(&self) -> BTreeSet<&'a str> {
        let of_class = |class: &'a InstanceClassSpec| {
            class.instance_profile.iter().chain(class.overrides.iter().flat_map(|rule| &rule.instance_profiles))
        };
        let all = self.classes.iter().flat_map(of_class);
        all.map(|profile| profile.split_once(":instance-profile/").map_or(profile.as_str(), |(_, name)| name)).collect()
    }

    /// The statements for EC2. `roles` are those in the [`profiles`](Self::profiles), by name or ARN.
    pub fn statements(&self, roles: &[&str]) -> Vec<Statement> {
        use action::*;

        let (arns, cluster) = (self.arns, self.settings.cluster.as_str());
        let ec2 = |name, actions: &[&str], kinds: &[&str]| Statement::allow(name, "ec2", actions, arns.every(kinds));
        let on_ours =
            |name, actions: &[&str], kinds: &[&str]| ec2(name, actions, kinds).when_tagged(tags::CLUSTER, cluster);
        let creating = |name, actions: &[&str], kinds| ec2(name, actions, kinds).when_tagging(tags::CLUSTER, cluster);

        let mut reads = vec![
            DESCRIBE_HOSTS,
            DESCRIBE_IMAGES,
            DESCRIBE_INSTANCE_TYPES,
            DESCRIBE_INSTANCES,
            DESCRIBE_SUBNETS,
            DESCRIBE_GROUPS,
            DESCRIBE_SNAPSHOTS,
            DESCRIBE_VOLUMES,
            DESCRIBE_SPOT_PRICES,
            DESCRIBE_ROUTE_TABLES,
        ];
        reads.extend(self.any(|class| !class.capacity_reservations.is_empty()).then_some(DESCRIBE_RESERVATIONS));
        let mut all = vec![
            Statement::allow("Describe", "ec2", &reads, ["*"]),
            Statement::allow("DescribePrices", "pricing", &[GET_PRODUCTS], ["*"]),
        ];
        let launched = ["instance", "volume", "network-interface"];
        let (mut created, mut creators) = (launched.to_vec(), vec![RUN_INSTANCES]);
        let mut changes = vec![TERMINATE_INSTANCES];
        if self.any(|class| class.warm_pool.stopped > 0) {
            changes.extend([START_INSTANCES, STOP_INSTANCES]);
        }
        if self.any(|class| class.dedicated_hosts.as_ref().is_some_and(|hosts| hosts.max_allocated > 0)) {
            created.push("dedicated-host");
            creators.push(ALLOCATE_HOSTS);
            all.push(creating("AllocateHosts", &[ALLOCATE_HOSTS], &["dedicated-host"]));
            all.push(on_ours("ReleaseOurHosts", &[RELEASE_HOSTS], &["dedicated-host"]));
        }
        // A class may have had a cache before, so the sweep is always allowed.
        let on_caches = |name, actions: &[&str], kinds: &[&str]| {
            on_ours(name, actions, kinds).when("StringLike", format!("aws:ResourceTag/{}", tags::CACHE_KEY), &["*"])
        };
        all.push(on_caches("DeleteOurCaches", &[DELETE_SNAPSHOT, DELETE_VOLUME], &["snapshot", "volume"]));
        if self.any(|class| class.cache.is_some()) {
            created.push("snapshot");
            creators.extend([CREATE_SNAPSHOT, CREATE_VOLUME]);
            // EC2 judges each of these on what it makes, and on what it makes that from.
            all.push(creating("MakeCacheVolumes", &[CREATE_VOLUME], &["volume"]));
            all.push(on_caches("RestoreOurCaches", &[CREATE_VOLUME], &["snapshot"]));
            all.push(creating("MakeCacheSnapshots", &[CREATE_SNAPSHOT], &["snapshot"]));
            all.push(on_caches("UseOurCaches", &[ATTACH_VOLUME, CREATE_SNAPSHOT], &["volume"]));
        }
        let keeps_cluster = format!("aws:RequestTag/{}", tags::CLUSTER);
        all.extend([
            Statement::allow("LaunchFrom", "ec2", &[RUN_INSTANCES], self.launch_inputs()),
            // So that a new image needs no new policy.
            ec2("LaunchTrustedImages", &[RUN_INSTANCES], &["image"]).when("StringEquals", "ec2:Owner", &TRUSTED_OWNERS),
            Statement::allow("FindImages", "ssm", &[GET_PARAMETER], self.image_parameters()),
            creating("Launch", &[RUN_INSTANCES], &launched),
            creating("TagOnCreation", &[CREATE_TAGS], &created).when("StringEquals", "ec2:CreateAction", &creators),
            on_ours("TagOurs", &[CREATE_TAGS], &launched).when("StringEqualsIfExists", keeps_cluster, &[cluster]),
            on_ours("ReadOurConsoles", &[GET_CONSOLE_OUTPUT], &["instance"]),
            on_ours("ChangeOurInstances", &changes, &["instance"]),
            // EC2 judges this action on the interface, its instance and each group.
            on_ours("RegroupOurs", &[MODIFY_INTERFACE], &["instance", "network-interface"]),
            Statement::allow("RegroupTo", "ec2", &[MODIFY_INTERFACE], self.groups()),
            // EC2 judges these on the instance and on the volume. The tags are those of the EBS CSI driver's own policy.
            on_ours("AttachToOurs", &[ATTACH_VOLUME, DETACH_VOLUME], &["instance"]),
            ec2("AttachMarked", &[ATTACH_VOLUME, DETACH_VOLUME], &["volume"]).when_tagged(CSI_TAG, "true"),
            ec2("AttachClaimed", &[ATTACH_VOLUME, DETACH_VOLUME], &["volume"]).when(
                "StringLike",
                "aws:ResourceTag/kubernetes.io/created-for/pvc/name",
                &["*"],
            ),
        ]);
        all.extend(self.beyond_ec2(roles));
        all
    }

    /// What a launch needs of other services.
    fn beyond_ec2(&self, roles: &[&str]) -> Vec<Statement> {
        let mut all = Vec::new();
        if !roles.is_empty() {
            let pass = Statement::allow("PassRoles", "iam", &["PassRole"], roles.iter().map(|it| self.arns.role(it)));
            all.push(pass.when("StringEquals", "iam:PassedToService", &["ec2.amazonaws.com", "ec2.amazonaws.com.cn"]));
        }
        if self.uses_spot() {
            let role = self.arns.role("aws-service-role/spot.amazonaws.com/*");
            let create = Statement::allow("FirstUseOfSpot", "iam", &["CreateServiceLinkedRole"], [role]);
            all.push(create.when("StringEquals", "iam:AWSServiceName", &["spot.amazonaws.com"]));
        }
        let keys = self.classes.iter().filter_map(|class| class.root_volume.as_ref()?.kms_key_id.as_deref());
        let keys: Vec<_> = keys.chain(self.volume_keys.iter().map(String::as_str)).map(key_arn).collect();
        if !keys.is_empty() {
            let uses = ["CreateGrant", "Decrypt", "DescribeKey", "GenerateDataKeyWithoutPlaintext", "ReEncrypt*"];
            let encrypt = Statement::allow("EncryptVolumes", "kms", &uses, keys);
            all.push(encrypt.when("StringLike", "kms:ViaService", &["ec2.*.amazonaws.com"]));
        }
        all
    }

    fn image_parameters(&self) -> Vec<String> {
        let sources = self.classes.iter().flat_map(|class| [&class.images.amd64, &class.images.arm64]).flatten();
        let named = sources.filter_map(|it| if let ImageSource::Parameter(name) = it { Some(&**name) } else { None });
        named.chain(["/aws/service/*"]).map(|name| self.arns.parameter(name)).collect()
    }

    fn any(&self, test: impl Fn(&InstanceClassSpec) -> bool) -> bool {
        self.classes.iter().any(test)
    }

    fn uses_spot(&self) -> bool {
        self.any(|class| class.market != MarketPolicy::OnDemand)
    }

    /// What a launch names and does not tag.
    fn launch_inputs(&self) -> Vec<String> {
        let mut named: Vec<(&str, &str)> = vec![("snapshot", "*")];
        named.extend(self.uses_spot().then_some(("spot-instances-request", "*")));
        named.extend(self.settings.nodes.iter().flat_map(|node| &node.subnets).map(|id| ("subnet", id.as_str())));
        for class in self.classes {
            let images = self.settings.nodes.iter().filter_map(|node| class.images.get(node.architecture));
            named.extend(
                images.filter_map(|it| if let ImageSource::Id(id) = it { Some(("image", id.as_str())) } else { None }),
            );
            named.extend(class.key_pair.as_deref().map(|name| ("key-pair", name)));
            named.extend(class.placement_group.as_deref().map(|name| ("placement-group", name)));
            named.extend(class.capacity_reservations.iter().map(|id| ("capacity-reservation", id.as_str())));
            for rule in &class.overrides {
                for (kind, ids) in [("image", &rule.images), ("subnet", &rule.subnets), ("key-pair", &rule.key_pairs)] {
                    named.extend(ids.iter().map(|id| (kind, id.as_str())));
                }
            }
        }
        named.into_iter().map(|(kind, id)| self.arns.ec2(kind, id)).chain(self.groups()).collect()
    }

    fn groups(&self) -> Vec<String> {
        let agent = self.settings.agent.security_group.as_ref();
        let mut ids: Vec<&str> = self.policy_groups.iter().map(String::as_str).collect();
        ids.extend(agent.map(|id| id.as_str()));
        for class in self.classes {
            ids.extend(class.security_groups.iter().map(|id| id.as_str()));
            ids.extend(class.overrides.iter().flat_map(|rule| &rule.security_groups).map(String::as_str));
        }
        // A launch that names no group gets the VPC's default one, whose id is not known here. Nor is that of a name.
        let has_names =
            self.settings.agent.security_group_name.is_some() || self.settings.default_security_group_name.is_some();
        if has_names || ids.is_empty() || (agent.is_none() && self.any(|class| class.security_groups.is_empty())) {
            ids.push("*");
        }
        ids.into_iter().map(|id| self.arns.ec2("security-group", id)).collect()
    }

    /// The statements for reading images in ECR on behalf of pods, and for filling the mirrors that are there.
    pub fn ecr_images(agent: &AgentSettings, arns: &Arns) -> Vec<Statement> {
        let read = Statement::allow("PullFromEcr", "ecr", &["BatchGetImage", "GetDownloadUrlForLayer"], ["*"]);
        let caches =
            agent.mirror_hosts().into_values().filter_map(|mirror| EcrRepository::parse(&format!("{mirror}/*")));
        let caches: Vec<_> = caches.map(|cache| arns.ecr(&cache.region, &cache.account, &cache.name)).collect();
        let fill = ["BatchImportUpstreamImage", "CreateRepository"];
        [read]
            .into_iter()
            .chain((!caches.is_empty()).then(|| Statement::allow("FillEcrCaches", "ecr", &fill, caches)))
            .collect()
    }

    /// The statements for a log archive in S3; none for a directory. Its bucket may be encrypted with one of `keys`.
    pub fn log_archive(
        archive: &ArchiveSettings,
        arns: &Arns,
        keys: &[String],
    ) -> Result<Vec<Statement>, ArchiveError> {
        let Some((bucket, prefix)) = archive.bucket()? else { return Ok(Vec::new()) };
        let objects = if prefix.is_empty() { format!("{bucket}/*") } else { format!("{bucket}/{prefix}/*") };
        let uses = ["AbortMultipartUpload", "DeleteObject", "GetObject", "PutObject"];
        let encrypt =
            Statement::allow("EncryptLogs", "kms", &["Decrypt", "GenerateDataKey"], keys.iter().map(|it| key_arn(it)));
        let encrypt = encrypt.when("StringLike", "kms:ViaService", &["s3.*.amazonaws.com"]);
        let all = [
            // Without the right to list the bucket, S3 answers "denied" in place of "not found".
            Statement::allow("ListLogArchive", "s3", &["ListBucket"], [arns.s3(bucket)]),
            Statement::allow("UseLogArchive", "s3", &uses, [arns.s3(&objects)]),
        ];
        Ok(all.into_iter().chain((!keys.is_empty()).then_some(encrypt)).collect())
    }
}

/// A policy cannot name a key by its alias.
fn key_arn(key: &str) -> String {
    match key {
        _ if key.contains("alias/") => "*".into(),
        _ if key.starts_with("arn:") => key.into(),
        _ => format!("arn:*:kms:*:*:key/{key}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn policy(more: Value) -> Vec<Value> {
        let settings = json!({"cluster": "prod", "nodes": [{"name": "a", "subnets": ["subnet-1"]}]});
        let settings = serde_json::from_value(settings).unwrap();
        let mut class = json!({"images": {"amd64": "ami-1"}, "instanceTypes": ["*"], "securityGroups": ["sg-1"]});
        class.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let (classes, arns) = ([serde_json::from_value(class).unwrap()], Arns::new(Some("eu-west-1")));
        let permissions = Permissions::new(&settings, &classes, &arns);
        permissions.statements(&Vec::from_iter(permissions.profiles())).iter().map(|it| json!(it)).collect()
    }

    fn actions(policy: &[Value]) -> BTreeSet<&str> {
        policy.iter().flat_map(|it| it["Action"].as_array().unwrap()).filter_map(Value::as_str).collect()
    }

    fn resources<'a>(policy: &'a [Value], name: &str) -> &'a Value {
        &policy.iter().find(|it| it["Sid"] == name).unwrap()["Resource"]
    }

    fn everything() -> Value {
        json!({"warmPool": {"stopped": 1}, "dedicatedHosts": {"maxAllocated": 1}, "market": "Spot",
            "capacityReservations": ["cr-1"], "cache": {"sizeGiB": 1},
            "instanceProfile": "arn:aws:iam::1:instance-profile/team/web", "rootVolume": {"kmsKeyId": "k"},
            "overrides": [{"namespaces": ["a"], "instanceProfiles": ["batch-*"]}]})
    }

    #[test]
    fn only_what_the_classes_use_is_allowed() {
        let (plain, full) = (policy(json!({})), policy(everything()));
        for action in crate::ec2::ACTIONS {
            assert!(actions(&full).contains(format!("ec2:{action}").as_str()), "{action}");
        }
        let added: Vec<_> = actions(&full).difference(&actions(&plain)).copied().collect();
        let expected = "ec2:AllocateHosts ec2:CreateSnapshot ec2:CreateVolume ec2:DescribeCapacityReservations ec2:ReleaseHosts ec2:StartInstances ec2:StopInstances \
            iam:CreateServiceLinkedRole iam:PassRole kms:CreateGrant kms:Decrypt kms:DescribeKey \
            kms:GenerateDataKeyWithoutPlaintext kms:ReEncrypt*";
        assert_eq!(added.join(" "), expected);
        assert_eq!(
            resources(&full, "PassRoles"),
            &json!(["arn:aws:iam::*:role/batch-*", "arn:aws:iam::*:role/team/web"])
        );
        let inputs = ["*:security-group/sg-1", "*:subnet/subnet-1", ":image/ami-1", ":snapshot/*"];
        assert_eq!(resources(&plain, "LaunchFrom"), &json!(inputs.map(|it| format!("arn:aws:ec2:eu-west-1:{it}"))));
    }

    #[test]
    fn nothing_that_lacks_our_tag_can_be_made_or_changed() {
        for statement in policy(everything()) {
            let resources = statement["Resource"].to_string();
            let kinds = [":instance/", ":volume/", ":network-interface/", ":dedicated-host/", "\"*\""];
            let is_for_claims = statement["Action"] == json!(["ec2:AttachVolume", "ec2:DetachVolume"])
                && statement["Resource"] == json!(["arn:aws:ec2:eu-west-1:*:volume/*"])
                && statement["Condition"].is_object();
            if !statement["Sid"].as_str().unwrap().starts_with("Describe")
                && !is_for_claims
                && kinds.iter().any(|kind| resources.contains(kind))
            {
                let equal = &statement["Condition"]["StringEquals"];
                let tags = ["RequestTag", "ResourceTag"].map(|it| &equal[format!("aws:{it}/solopod.io/cluster")]);
                assert!(tags.contains(&&json!(["prod"])), "{statement:#}");
            }
        }
    }

    #[test]
    fn only_a_mirror_in_ecr_may_be_filled() {
        let mirrors = json!({"docker.io": "https://123456789012.dkr.ecr.us-east-2.amazonaws.com/v2/hub/", "quay.io": "https://a.test/v2/quay"});
        let agent = serde_json::from_value(json!({"registryMirrors": mirrors})).unwrap();
        let statements = json!(Permissions::ecr_images(&agent, &Arns::new(None)));
        assert_eq!(statements[1]["Resource"], json!(["arn:aws:ecr:us-east-2:123456789012:repository/hub/*"]));
        assert_eq!(Permissions::ecr_images(&AgentSettings::default(), &Arns::new(None)).len(), 1);
    }
}
