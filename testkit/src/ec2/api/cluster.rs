//! EKS's `DescribeCluster`, and SSM's `GetParameter`.

use serde_json::{Value, json};

use crate::ec2::account::{self, IMAGES_OF_AMAZON};
use crate::ec2::cloud::Cloud;
use crate::ec2::wire::{ApiError, ApiResult, Params};

pub(super) fn describe(cloud: &Cloud, params: &Params) -> ApiResult<Value> {
    let name = params.require("name")?;
    let cluster = cloud.settings.eks_cluster.as_ref().filter(|cluster| cluster.name == name);
    let cluster = cluster
        .ok_or_else(|| ApiError::new("ResourceNotFoundException", format!("No cluster found for name: {name}.")))?;
    let network =
        json!({"vpcId": account::VPC, "subnetIds": account::SUBNETS, "clusterSecurityGroupId": cluster.security_group});
    Ok(json!({"cluster": {"name": name, "status": "ACTIVE", "resourcesVpcConfig": network}}))
}

pub(super) fn get_parameter(cloud: &Cloud, params: &Params) -> ApiResult<Value> {
    let name = params.require("Name")?;
    let path =
        name.strip_prefix("/aws/service/eks/optimized-ami/1.").and_then(|it| it.strip_suffix("/recommended/image_id"));
    let public = match path.and_then(|path| path.split_once("/amazon-linux-2023/")).map(|(_, kind)| kind) {
        Some("x86_64/standard") => Some(IMAGES_OF_AMAZON[0]),
        Some("arm64/standard") => Some(IMAGES_OF_AMAZON[1]),
        Some("x86_64/nvidia" | "x86_64/neuron") => Some(IMAGES_OF_AMAZON[2]),
        _ => None,
    };
    let value = cloud.settings.parameters.get(name).map(String::as_str).or(public);
    let value = value.ok_or_else(|| ApiError::new("ParameterNotFound", ""))?;
    Ok(json!({"Parameter": {"Name": name, "Type": "String", "Value": value}}))
}
