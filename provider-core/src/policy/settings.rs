//! What the operator decides about policies.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::{HumanDuration, SecurityGroupId};

/// How SecurityGroupPolicy objects are applied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct PolicySettings {
    /// Whether policies are read at all.
    pub enabled: bool,
    /// The groups that policies may give. Without this list, whoever can write a policy can give pods any group.
    pub allowed_groups: Option<Vec<AllowedGroups>>,
    /// How often groups that are chosen by name or tag are looked up again.
    pub refresh_interval: HumanDuration,
    /// The VPC in which groups are looked up by name or tag. The default is that of the virtual nodes' subnets, or else
    /// that of an instance tagged `kubernetes.io/cluster/CLUSTER`.
    pub vpc: Option<String>,
}

impl Default for PolicySettings {
    fn default() -> Self {
        Self { enabled: true, allowed_groups: None, refresh_interval: HumanDuration::from_secs(60), vpc: None }
    }
}

/// Lets the policies of some namespaces give some groups.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct AllowedGroups {
    /// The namespaces; `*` and `?` are wildcards.
    pub namespaces: Vec<String>,
    /// The groups' ids; `*` stands for any.
    pub groups: Vec<String>,
}

impl PolicySettings {
    pub(super) fn allows(&self, namespace: &str, group: &SecurityGroupId) -> bool {
        let covers = |patterns: &[String], text| patterns.iter().any(|pattern| WildMatch::new(pattern).matches(text));
        let grants = |rule: &AllowedGroups| covers(&rule.namespaces, namespace) && covers(&rule.groups, group.as_str());
        self.allowed_groups.as_ref().is_none_or(|rules| rules.iter().any(grants))
    }
}
