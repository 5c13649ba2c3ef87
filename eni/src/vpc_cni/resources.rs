//! The custom resources that the VPC CNI shares with this controller.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The features that the VPC CNI asks for on the node of the same name.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "vpcresources.k8s.aws", version = "v1alpha1", kind = "CNINode", root = "CniNode", shortname = "cnd")]
#[kube(doc = "The features that the VPC CNI asks for on the node of the same name.")]
#[non_exhaustive]
pub struct CniNodeSpec {
    /// The features.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub features: Vec<CniFeature>,
    /// Tags that the VPC CNI puts on its own interfaces.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tags: BTreeMap<String, String>,
}

/// One feature of a [`CniNode`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct CniFeature {
    /// `SecurityGroupsForPods` or `CustomNetworking`.
    pub name: String,
    /// For `CustomNetworking`, the name of an `ENIConfig`.
    pub value: String,
}

/// The subnet and groups of a node's interfaces under custom networking.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "crd.k8s.amazonaws.com", version = "v1alpha1", kind = "ENIConfig", root = "EniConfig")]
#[kube(doc = "The subnet and groups of a node's interfaces under custom networking.")]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct EniConfigSpec {
    /// A subnet's id.
    #[serde(default)]
    pub subnet: String,
    /// Groups' ids. With none, those of the instance's primary interface apply.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub security_groups: Vec<String>,
}
