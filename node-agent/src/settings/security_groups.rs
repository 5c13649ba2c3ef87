//! The settings under `securityGroups`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use eni::branch::BranchSettings;
use provider_core::policy::PolicySettings;
use provider_core::{HumanDuration, SecurityGroupId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Security groups for pods.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct SecurityGroupSettings {
    /// How SecurityGroupPolicy objects are applied, on both kinds of node.
    pub policies: PolicySettings,
    /// Branch interfaces, which give pods on ordinary nodes their groups.
    pub branches: BranchSettings,
    /// The admission webhooks, which only pods on ordinary nodes need. They are off without this.
    pub webhooks: Option<WebhookSettings>,
}

/// The admission webhooks, which every replica serves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WebhookSettings {
    /// Where they are served.
    #[serde(default = "default_address")]
    pub address: SocketAddr,
    /// The serving certificate, in PEM. Changes to it and its key are picked up.
    pub certificate_file: PathBuf,
    /// The certificate's key, in PEM.
    pub key_file: PathBuf,
    /// For `manifests`: the certificate of the authority that signed it, in PEM.
    pub ca_file: Option<PathBuf>,
    /// For `manifests`: where the API server finds the webhooks, if not at port 443 of the Service `RELEASE-webhooks`.
    pub url: Option<String>,
    /// For `manifests`: the users besides the controller who may write a pod's interface annotation.
    #[serde(default)]
    pub annotation_writers: Vec<String>,
}

fn default_address() -> SocketAddr {
    (Ipv4Addr::UNSPECIFIED, 9443).into()
}

impl SecurityGroupSettings {
    pub fn validate(&self) -> Result<()> {
        let policies = &self.policies;
        ensure!(
            policies.refresh_interval >= HumanDuration::from_secs(1),
            "policies.refreshInterval: expected at least 1s"
        );
        ensure!(policies.vpc.as_ref().is_none_or(|id| id.starts_with("vpc-")), "policies.vpc: expected a VPC id");
        for (index, rule) in policies.allowed_groups.iter().flatten().enumerate() {
            let is_group = |text: &String| text == "*" || text.parse::<SecurityGroupId>().is_ok();
            ensure!(
                rule.groups.iter().all(is_group),
                "policies.allowedGroups[{index}].groups: expected group ids or *"
            );
        }
        let url = self.webhooks.as_ref().and_then(|webhooks| webhooks.url.as_ref());
        ensure!(url.is_none_or(|url| url.starts_with("https://")), "webhooks.url: expected an https URL");
        self.branches.validate().map_err(|error| anyhow!("branches.{error}"))
    }
}

#[cfg(test)]
mod tests {
    use crate::settings::Settings;

    #[test]
    fn mistakes_are_named_by_their_key() {
        let start = "cluster: c\nnodes: [{name: a, subnets: [subnet-1]}]\n";
        assert!(Settings::parse(start).unwrap().security_groups.policies.enabled);
        for (more, key) in [
            ("securityGroups: {policies: {refreshInterval: 0s}}", "policies.refreshInterval"),
            ("securityGroups: {branches: {coolDown: 5s}}", "branches.coolDown"),
            ("securityGroups: {policies: {vpc: subnet-1}}", "policies.vpc"),
            (
                "securityGroups: {policies: {allowedGroups: [{namespaces: [a], groups: [web]}]}}",
                "allowedGroups[0].groups",
            ),
            ("securityGroups: {webhooks: {certificateFile: c, keyFile: k, url: 'http://a'}}", "webhooks.url"),
            ("securityGroups: {webhooks: {certificateFile: c}}", "keyFile"),
            ("nodeIdentity: {b: {subnet: subnet-1}}", "nodeIdentity.b"),
            ("nodeIdentity: {a: {subnet: subnet-1, prefix: Big_}}", "nodeIdentity.a.prefix"),
        ] {
            let error = format!("{:#}", Settings::parse(&format!("{start}{more}")).unwrap_err());
            assert!(error.contains(key), "{error}");
        }
    }
}
