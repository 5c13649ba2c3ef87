//! What IAM must allow this crate's jobs, and dry runs that check it.

use aws_sdk_ec2::Client;
use aws_sdk_ec2::types::{AttributeBooleanValue, InterfacePermissionType};
use provider_core::cloud::Gate;
use provider_core::cloud::iam::{Arns, Statement, check_dry_run};
use provider_core::{CheckResult, CheckStatus, SubnetId};

use crate::client::{GatedClient, PAGE_SIZE, sdk_tags};
use crate::ec2::action::{
    ASSOCIATE, ATTACH, CREATE, CREATE_TAGS, DELETE, DESCRIBE_INTERFACES, DETACH, DISASSOCIATE, MODIFY, PERMIT,
};
use crate::ec2::{ACTIONS, Interface};
use crate::{CLUSTER_TAG, Ec2GroupLookup};

const INTERFACE: &str = "network-interface";

/// For choosing groups by name or tag.
pub fn group_lookup() -> Statement {
    Statement::allow("LookUpGroups", "ec2", Ec2GroupLookup::ACTIONS, ["*"])
}

/// For making and deleting the interfaces of a cluster, which node identities and branches both need.
pub fn interfaces(cluster: &str, arns: &Arns) -> Vec<Statement> {
    let ec2 = |name, action, kinds: &[&str]| Statement::allow(name, "ec2", &[action], arns.every(kinds));
    vec![
        Statement::allow("DescribeInterfaces", "ec2", &[DESCRIBE_INTERFACES], ["*"]),
        ec2("CreateInterfacesIn", CREATE, &["subnet", "security-group"]),
        ec2("CreateInterfaces", CREATE, &[INTERFACE]).when_tagging(CLUSTER_TAG, cluster),
        ec2("TagNewInterfaces", CREATE_TAGS, &[INTERFACE]).when_tagging(CLUSTER_TAG, cluster).when(
            "StringEquals",
            "ec2:CreateAction",
            &[CREATE],
        ),
        ec2("DeleteOurInterfaces", DELETE, &[INTERFACE]).when_tagged(CLUSTER_TAG, cluster),
    ]
}

/// What branches need on top of [`interfaces`].
pub fn branches(cluster: &str, arns: &Arns) -> Vec<Statement> {
    let reads: Vec<_> = ACTIONS.iter().copied().filter(|action| action.starts_with("Describe")).collect();
    vec![
        Statement::allow("DescribeForBranches", "ec2", &reads, ["*"]),
        Statement::allow("ChangeOurInterfaces", "ec2", &[ATTACH, DETACH, MODIFY, PERMIT], arns.every(&[INTERFACE]))
            .when_tagged(CLUSTER_TAG, cluster),
        Statement::allow("TagOurInterfaces", "ec2", &[CREATE_TAGS], arns.every(&[INTERFACE]))
            .when_tagged(CLUSTER_TAG, cluster),
        // EC2 also authorizes these actions on the node's instance and on the groups, which are not ours.
        Statement::allow("UseNodes", "ec2", &[ATTACH, DETACH, MODIFY], arns.every(&["instance", "security-group"])),
        // A trunk that another controller made is used too, so no tag can limit these.
        Statement::allow("AssociateBranches", "ec2", &[ASSOCIATE, DISASSOCIATE], ["*"]),
    ]
}

/// Dry runs, which change nothing.
pub struct DryRunChecks {
    ec2: GatedClient,
    cluster: String,
}

macro_rules! dry_run {
    ($ec2:expr, $action:expr, $call:expr) => {{
        let call = $call.dry_run(true);
        let outcome = $ec2.gate.call_sdk($action, || call.clone().send()).await;
        check_dry_run(format!("ec2:{}", $action), &outcome, "change what EC2 names in the settings")
    }};
}

impl DryRunChecks {
    /// For the credentials of `client`.
    pub fn new(client: &Client, cluster: impl Into<String>) -> Self {
        Self { ec2: GatedClient::new(client, Gate::default()), cluster: cluster.into() }
    }

    /// Tries to list interfaces, and to make one in `subnet`.
    pub async fn interfaces(&self, subnet: &SubnetId) -> Vec<CheckResult> {
        let (ec2, client) = (&self.ec2, &self.ec2.sdk);
        vec![
            dry_run!(ec2, DESCRIBE_INTERFACES, client.describe_network_interfaces().max_results(PAGE_SIZE)),
            dry_run!(ec2, CREATE, ec2.create_interface(subnet, &[], sdk_tags([(CLUSTER_TAG, &self.cluster)]))),
        ]
    }

    /// Tries what branches need. A policy that is limited by our tags can be tried only on one of `ours` that is
    /// attached, so a refusal without one proves nothing.
    pub async fn branches(&self, ours: &[Interface]) -> Vec<CheckResult> {
        let (ec2, client) = (&self.ec2, &self.ec2.sdk);
        let trunk = ours.iter().find_map(|it| Some((it, it.attachment.as_ref()?)));
        let (id, account, instance, attachment) = match trunk {
            Some((it, (instance, attachment))) => (it.id.as_str(), &*it.account, instance.as_str(), &*attachment.id),
            None => ("eni-00000000000000000", "000000000000", "i-00000000000000000", "eni-attach-00000000000000000"),
        };
        let attach = client.attach_network_interface().network_interface_id(id).instance_id(instance).device_index(1);
        let permit = client.create_network_interface_permission().network_interface_id(id).aws_account_id(account);
        let modify = client.modify_network_interface_attribute().network_interface_id(id);
        let associate = client.associate_trunk_interface().branch_interface_id(id).trunk_interface_id(id).vlan_id(1);
        let disassociate = client.disassociate_trunk_interface().association_id("trunk-assoc-00000000");
        let mut all = vec![
            dry_run!(ec2, ATTACH, attach),
            dry_run!(ec2, PERMIT, permit.permission(InterfacePermissionType::InstanceAttach)),
            dry_run!(ec2, MODIFY, modify.source_dest_check(AttributeBooleanValue::builder().value(true).build())),
            dry_run!(ec2, DETACH, client.detach_network_interface().attachment_id(attachment)),
            dry_run!(ec2, DELETE, client.delete_network_interface().network_interface_id(id)),
            dry_run!(ec2, ASSOCIATE, associate),
            dry_run!(ec2, DISASSOCIATE, disassociate),
        ];
        for result in all.iter_mut().filter(|result| result.verdict == CheckStatus::Failed) {
            if trunk.is_none() || result.detail.contains("NotFound") {
                *result = CheckResult::skipped(&result.subject, "there is nothing of ours to try it on yet");
            }
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::NodeIdentities;

    #[test]
    fn every_action_that_is_called_is_allowed() {
        let arns = Arns::new(None);
        let for_identities = serde_json::json!(interfaces("prod", &arns)).to_string();
        let for_branches = format!("{for_identities}{}", serde_json::json!(branches("prod", &arns)));
        for (policy, actions) in [(for_identities, NodeIdentities::ACTIONS), (for_branches, ACTIONS)] {
            for action in actions {
                assert!(policy.contains(&format!("\"ec2:{action}\"")), "{action}");
            }
        }
    }
}
