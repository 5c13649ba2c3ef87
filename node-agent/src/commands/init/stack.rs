//! The CloudFormation template. Pure.

use anyhow::Result;
use compute::admin::admits;
use serde_json::{Map, Value, json};

use super::Names;
use super::discovery::Found;
use crate::commands::iam_policy;
use crate::settings::Settings;

const NAMESPACE_WEBHOOK_PORT: u16 = 9444;

fn resource(kind: &str, properties: Value) -> Value {
    json!({"Type": kind, "Properties": properties})
}

fn rule(protocol: &str, port: u16, source: Value, why: &str) -> Value {
    json!({"IpProtocol": protocol, "FromPort": port, "ToPort": port, "SourceSecurityGroupId": source, "Description": why})
}

pub fn template(found: &Found, names: &Names, settings: &Settings, class: &Value) -> Result<Value> {
    let mut resources = groups(found, names, settings);
    resources.extend(role(found, settings, class)?);
    let private = json!({"BlockPublicAcls": true, "BlockPublicPolicy": true, "IgnorePublicAcls": true, "RestrictPublicBuckets": true});
    let tidy = json!({"Status": "Enabled", "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1}});
    let bucket = json!({"BucketName": names.bucket, "PublicAccessBlockConfiguration": private, "LifecycleConfiguration": {"Rules": [tidy]}});
    let mut bucket = resource("AWS::S3::Bucket", bucket);
    // It holds users' logs and the records of cost.
    (bucket["DeletionPolicy"], bucket["UpdateReplacePolicy"]) = ("RetainExceptOnCreate".into(), "Retain".into());
    let repository = resource("AWS::ECR::Repository", json!({"RepositoryName": names.stack, "EmptyOnDelete": true}));
    resources.extend([("LogBucket".into(), bucket), ("Repository".into(), repository)]);
    Ok(json!({
        "AWSTemplateFormatVersion": "2010-09-09",
        "Description": format!("Solopod {} in the cluster {}", settings.installation(), found.cluster),
        "Resources": resources,
    }))
}

fn groups(found: &Found, names: &Names, settings: &Settings) -> Map<String, Value> {
    let node_ids = || found.node_groups.iter().filter_map(|group| group.group_id());
    let from_nodes = node_ids().map(|id| rule("tcp", settings.agent.port, id.into(), "The controller"));
    let agent = json!({
        "GroupName": names.agent_group,
        "GroupDescription": "On every Solopod instance",
        "VpcId": found.vpc,
        "SecurityGroupIngress": Vec::from_iter(from_nodes),
        // A group with no rule allows all egress, and an instance's groups add up.
        "SecurityGroupEgress": [{"IpProtocol": "-1", "CidrIp": "127.0.0.1/32", "Description": "Allows nothing"}],
        // The AWS Load Balancer Controller adds its rules to the one group of an interface that has this.
        "Tags": [{"Key": format!("kubernetes.io/cluster/{}", found.cluster), "Value": "shared"}],
    });
    let pods = json!({
        "GroupName": names.pod_group,
        "GroupDescription": "On Solopod instances whose class names no group",
        "VpcId": found.vpc,
        "SecurityGroupEgress": [{"IpProtocol": "-1", "CidrIp": "0.0.0.0/0", "Description": "Pulls, and whatever admits the pod"}],
    });
    let mut all = Map::from_iter(
        [("AgentGroup", agent), ("PodGroup", pods)]
            .map(|(name, it)| (name.into(), resource("AWS::EC2::SecurityGroup", it))),
    );
    for (group, id) in found.node_groups.iter().zip(node_ids()) {
        let mut add = |name: String, mut rule: Value| {
            rule["GroupId"] = id.into();
            all.insert(
                format!("{name}{}", id.trim_start_matches("sg-")),
                resource("AWS::EC2::SecurityGroupIngress", rule),
            );
        };
        for (name, protocol) in [("DnsOverTcp", "tcp"), ("DnsOverUdp", "udp")] {
            add(name.into(), rule(protocol, 53, json!({"Fn::GetAtt": ["AgentGroup", "GroupId"]}), "DNS for Solopod"));
        }
        // EC2 refuses a rule that a group has already. This stack's own must stay in it, or an update would remove them.
        let why = format!("The API server to {}", names.stack);
        let mut others = group.ip_permissions().to_vec();
        for pairs in others.iter_mut().flat_map(|it| &mut it.user_id_group_pairs) {
            pairs.retain(|pair| pair.description() != Some(&why));
        }
        for port in settings.nodes.iter().map(|node| node.port).chain([NAMESPACE_WEBHOOK_PORT]) {
            let is_open = |source| others.iter().any(|it| admits(it, "tcp", port, std::slice::from_ref(source), &[]));
            if let Some(source) = found.cluster_group.as_ref().filter(|source| !is_open(source)) {
                add(format!("Port{port}Of"), rule("tcp", port, json!(source), &why));
            }
        }
    }
    all
}

fn role(found: &Found, settings: &Settings, class: &Value) -> Result<Map<String, Value>> {
    // So that Spot, stopped pools and caches can be switched on later.
    let mut widest = class.clone();
    (widest["market"], widest["warmPool"]) = ("Spot".into(), json!({"stopped": 1}));
    widest["cache"] = json!({"sizeGiB": 1});
    let (statements, _) = iam_policy::statements(settings, &[serde_json::from_value(widest)?], &[], &[])?;
    let (namespace, account) = (&settings.namespace, &settings.release);
    let trust = json!({
        "Effect": "Allow",
        "Principal": {"Service": "pods.eks.amazonaws.com"},
        "Action": ["sts:AssumeRole", "sts:TagSession"],
        "Condition": {"StringEquals": {
            "aws:RequestTag/eks-cluster-name": found.cluster,
            "aws:RequestTag/kubernetes-namespace": namespace,
            "aws:RequestTag/kubernetes-service-account": account,
        }},
    });
    let role = json!({
        "AssumeRolePolicyDocument": {"Version": "2012-10-17", "Statement": [trust]},
        "Policies": [{"PolicyName": "solopod", "PolicyDocument": {"Version": "2012-10-17", "Statement": statements}}],
    });
    let association = json!({
        "ClusterName": found.cluster, "Namespace": namespace, "ServiceAccount": account, "RoleArn": {"Fn::GetAtt": ["Role", "Arn"]},
    });
    let mut all = Map::new();
    all.insert("Role".into(), resource("AWS::IAM::Role", role));
    all.insert("Association".into(), resource("AWS::EKS::PodIdentityAssociation", association));
    if !found.has_pod_identity {
        let mut add_on =
            resource("AWS::EKS::Addon", json!({"ClusterName": found.cluster, "AddonName": "eks-pod-identity-agent"}));
        // Other pods may come to depend on it, and a later `init` finds it and leaves it out.
        (add_on["DeletionPolicy"], add_on["UpdateReplacePolicy"]) = ("RetainExceptOnCreate".into(), "Retain".into());
        all.insert("PodIdentityAgent".into(), add_on);
    }
    Ok(all)
}
