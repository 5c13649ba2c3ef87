//! Checks that a fleet could work in an account, and changes nothing there.

mod classes;
mod download;
mod network;
pub mod rules;
mod volumes;

use std::collections::BTreeSet;
use std::sync::Arc;

use aws_config::SdkConfig;
use aws_sdk_ec2::types::Tag;
use provider_core::cloud::iam::check_dry_run;
use provider_core::cloud::{ErrorClass, Gate};
use provider_core::{CheckResult, CheckStatus, InstanceId};

use crate::class::{Classes, InstanceClassSpec};
use crate::ec2::{Ec2Client, Instance, SdkEc2, action};
use crate::ownership::{Ownership, cluster_filters};
use crate::settings::FleetSettings;
use crate::tags;

const REPORT_IT: &str = "EC2 refused a call that should be valid; check that the endpoint is EC2's";

/// Tries an installation's settings and classes against EC2, with calls that only read and with dry runs.
pub struct Preflight {
    settings: FleetSettings,
    aws: SdkConfig,
    sdk: SdkEc2,
    ec2: Ec2Client,
    nodes: Vec<InstanceId>,
}

impl Preflight {
    /// It checks the permissions of the credentials in `aws`.
    pub fn new(aws: &SdkConfig, settings: FleetSettings) -> Self {
        let sdk = SdkEc2::new(&aws_sdk_ec2::Client::new(aws));
        Self {
            settings,
            aws: aws.clone(),
            ec2: Ec2Client::new(Arc::new(sdk.clone()), Gate::default()),
            sdk,
            nodes: Vec::new(),
        }
    }

    /// Also checks the way between instances and these ordinary nodes, where the controller and DNS may run.
    pub fn nodes(self, nodes: Vec<InstanceId>) -> Self {
        Self { nodes, ..self }
    }

    /// Checks permissions, subnets, groups, each class with its images, and the agent's downloads.
    pub async fn run(&self, classes: &Classes) -> Vec<CheckResult> {
        let specs: Vec<_> = classes.values().flatten().map(|class| &class.spec).collect();
        let filters = cluster_filters(&self.settings, false);
        let (instances, types) = tokio::join!(self.ec2.instances(&filters), self.ec2.instance_types());
        let mut all = vec![
            check_dry_run(permission(action::DESCRIBE_INSTANCES), &instances, REPORT_IT),
            check_dry_run(permission(action::DESCRIBE_INSTANCE_TYPES), &types, REPORT_IT),
        ];
        if types.as_ref().is_err_and(|error| error.class == ErrorClass::Unavailable) {
            all.push(CheckResult::skipped("the rest of EC2", "EC2 does not answer"));
        } else {
            let is_ours = |it: &&Instance| {
                !it.state.is_final() && Ownership::of(&it.tags, &it.client_token, &self.settings).ours().is_some()
            };
            let ours = instances.iter().flat_map(|all| all.values()).find(is_ours);
            all.extend(self.changes(ours, &specs).await);
            all.extend(self.volumes(ours).await);
            all.extend(self.hosts(&specs).await);
            all.extend(self.network(classes).await);
            all.extend(self.classes(classes, types.as_deref().ok()).await);
        }
        let platforms: BTreeSet<_> = self.settings.nodes.iter().map(|node| (node.os, node.architecture)).collect();
        for platform in platforms {
            all.push(download::check(&self.settings.agent, platform, &self.aws).await);
        }
        all
    }

    /// A policy that is limited by our tags can be tried only on an instance that has them.
    async fn changes(&self, ours: Option<&Instance>, classes: &[&InstanceClassSpec]) -> Vec<CheckResult> {
        let (client, gate) = (&self.sdk.client, &self.ec2.gate);
        let id = ours.map_or("i-00000000000000000", |instance| instance.id.as_str());
        let interface = ours.and_then(|it| it.interface.as_ref()).map_or("eni-00000000000000000", |id| id.as_str());
        let groups = ours.map(|it| it.groups.iter().map(ToString::to_string).collect());
        let tag = Tag::builder().key(tags::POD_NAME).value("preflight").build();

        macro_rules! dry_run {
            ($action:expr, $call:expr) => {{
                let call = $call.dry_run(true);
                check_dry_run(permission($action), &gate.call_sdk($action, || call.clone().send()).await, REPORT_IT)
            }};
        }
        let regroup = client.modify_network_interface_attribute().network_interface_id(interface).set_groups(groups);
        let mut all = vec![
            dry_run!(action::TERMINATE_INSTANCES, client.terminate_instances().instance_ids(id)),
            dry_run!(action::CREATE_TAGS, client.create_tags().resources(id).tags(tag)),
            dry_run!(action::MODIFY_INTERFACE, regroup),
        ];
        if classes.iter().any(|class| class.warm_pool.stopped > 0) {
            all.push(dry_run!(action::START_INSTANCES, client.start_instances().instance_ids(id)));
            all.push(dry_run!(action::STOP_INSTANCES, client.stop_instances().instance_ids(id)));
        }
        for result in all.iter_mut().filter(|result| ours.is_none() && result.verdict == CheckStatus::Failed) {
            *result = CheckResult::skipped(&result.subject, "there is no instance of ours to try it on yet");
        }
        all
    }

    async fn hosts(&self, classes: &[&InstanceClassSpec]) -> Vec<CheckResult> {
        let uses: Vec<_> = classes.iter().filter_map(|class| class.dedicated_hosts.as_ref()).collect();
        let mut all = Vec::new();
        if !uses.is_empty() {
            all.push(check_dry_run(permission(action::DESCRIBE_HOSTS), &self.ec2.hosts().await, REPORT_IT));
        }
        if uses.iter().any(|hosts| hosts.max_allocated > 0) {
            let skip = |action| CheckResult::skipped(permission(action), "EC2 has no dry run for it");
            all.extend([action::ALLOCATE_HOSTS, action::RELEASE_HOSTS].map(skip));
        }
        all
    }
}

fn permission(action: &str) -> String {
    format!("ec2:{action}")
}
