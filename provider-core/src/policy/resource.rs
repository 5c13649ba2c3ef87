//! The custom resource, with the schema that EKS gives it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// On a policy: more groups, by group name, with commas between the names.
pub const NAMES_ANNOTATION: &str = "solopod.io/security-group-names";
/// On a policy: more groups, namely all that have every tag of this JSON object.
pub const TAGS_ANNOTATION: &str = "solopod.io/security-group-tags";

/// Which pods get which security groups.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "vpcresources.k8s.aws",
    version = "v1beta1",
    kind = "SecurityGroupPolicy",
    plural = "securitygrouppolicies",
    shortname = "sgp",
    namespaced,
    doc = "Gives security groups to pods of its namespace.",
    derive = "PartialEq",
    printcolumn = r#"{"name":"Security-Group-Ids","type":"string","jsonPath":".spec.securityGroups.groupIds"}"#
)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct SecurityGroupPolicySpec {
    /// Selects pods by their labels. An empty selector selects all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_selector: Option<LabelSelector>,
    /// Selects pods by the labels of their service account. With both selectors, a pod must match both.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account_selector: Option<LabelSelector>,
    /// The groups that the selected pods get.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub security_groups: Option<GroupIds>,
}

/// Security groups by id.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct GroupIds {
    /// The ids, such as `sg-0123456789abcdef0`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1))]
    pub group_ids: Option<Vec<String>>,
}
