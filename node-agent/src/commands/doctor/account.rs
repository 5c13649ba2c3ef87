//! Checks of the AWS account.

use std::time::Duration;

use anyhow::{Context, Result};
use aws_config::SdkConfig;
use compute::admin::Preflight;
use compute::archive::ArchiveSettings;
use compute::class::Classes;
use eni::ec2::{InterfaceApi, SdkEc2};
use eni::permissions::DryRunChecks;
use kube::Client;
use provider_core::cloud::iam::check_dry_run;
use provider_core::cloud::{CloudError, ErrorClass, Gate};
use provider_core::{CheckResult, Clock, SubnetId, error_chain};
use tokio::time::timeout;

use crate::commands::target;
use crate::connect;
use crate::settings::Settings;

const TIME_LIMIT: Duration = Duration::from_secs(30);

pub async fn check(settings: &Settings, kube: Option<&Client>, classes: &Classes) -> Vec<CheckResult> {
    let aws = match connect::aws(settings.region.as_deref()).await {
        Ok(aws) => aws,
        Err(error) => return vec![CheckResult::failed("AWS region", "none was found", error)],
    };
    let mut all = Vec::new();
    match identity(&aws).await {
        Ok(caller) => all.push(CheckResult::passed("AWS identity", caller)),
        Err(error) => {
            let remedy = "in a pod, give the service account an IAM role (IRSA or Pod Identity) and a route to STS; \
                          elsewhere, make `aws sts get-caller-identity` work";
            let failed = CheckResult::failed("AWS identity", error_chain(&*error), remedy);
            return vec![failed, CheckResult::skipped("EC2", "there is no AWS identity")];
        }
    }
    if !settings.nodes.is_empty() {
        let (mut fleet, mut nodes) = (settings.fleet(), Vec::new());
        if let Some(kube) = kube {
            fleet.kubernetes_version = connect::minor_version(kube).await.ok();
            nodes.extend(target::ec2_nodes(kube).await.into_iter().flatten().map(|(id, _)| id.instance));
        }
        if let Err(error) = fleet.agent.find_programs() {
            all.push(CheckResult::failed("agent.pushFrom", error, "make its files readable"));
        }
        all.extend(Preflight::new(&aws, fleet).nodes(nodes).run(classes).await);
        all.push(archive(&settings.log_archive, &aws).await);
        if settings.ecr_login {
            all.push(ecr(&aws).await);
        }
    }
    let trials = DryRunChecks::new(&aws_sdk_ec2::Client::new(&aws), &settings.cluster);
    for identity in settings.node_identity.values() {
        all.extend(trials.interfaces(&identity.subnet).await);
    }
    if settings.security_groups.branches.enabled {
        all.extend(branches(&aws, settings, kube, &trials).await);
    }
    all
}

async fn identity(aws: &SdkConfig) -> Result<String> {
    let call = aws_sdk_sts::Client::new(aws).get_caller_identity().send();
    let reply = timeout(TIME_LIMIT, call).await.context("STS did not answer in time")??;
    Ok(format!("{} in {}", reply.arn().unwrap_or_default(), aws.region().map_or("", AsRef::as_ref)))
}

async fn archive(settings: &ArchiveSettings, aws: &SdkConfig) -> CheckResult {
    const SUBJECT: &str = "log archive";
    if settings.s3.is_none() && !settings.folder.is_dir() {
        return CheckResult::skipped(SUBJECT, "its directory is not on this machine");
    }
    let check = async { anyhow::Ok(timeout(TIME_LIMIT, connect::archive(settings, aws).await?.check()).await??) };
    match check.await {
        Ok(()) => CheckResult::passed(SUBJECT, "an object was written, read and deleted"),
        Err(error) => {
            let remedy = "a bucket must exist in this region, and its own KMS key needs `iam-policy --kms-key`";
            CheckResult::failed(SUBJECT, error_chain(&*error), remedy)
        }
    }
}

async fn ecr(aws: &SdkConfig) -> CheckResult {
    const ACTION: &str = "BatchGetImage";
    let image = aws_sdk_ecr::types::ImageIdentifier::builder().image_tag("none").build();
    let call = aws_sdk_ecr::Client::new(aws).batch_get_image().repository_name("solopod-doctor").image_ids(image);
    let call = async {
        match call.send().await {
            // ECR checks the permission first.
            Err(error) if error.as_service_error().is_some_and(|it| it.is_repository_not_found_exception()) => Ok(()),
            outcome => outcome.map(drop).map_err(|it| CloudError::from_sdk(ACTION, &it)),
        }
    };
    let subject = format!("ecr:{ACTION}");
    match Gate::default().send(ACTION, call).await {
        Ok(()) => CheckResult::passed(subject, "allowed"),
        Err(error) if error.class == ErrorClass::Denied => {
            let remedy = "nothing, if the policy names only your repositories; else allow it, or set ecrLogin to false";
            CheckResult::warning(subject, error, remedy)
        }
        Err(error) => CheckResult::failed(subject, error, "check the route to ECR, or set ecrLogin to false"),
    }
}

async fn branches(
    aws: &SdkConfig,
    settings: &Settings,
    kube: Option<&Client>,
    trials: &DryRunChecks,
) -> Vec<CheckResult> {
    let installation = target::interfaces(aws, settings);
    let ours = installation.interfaces().await;
    let mut all = vec![check_dry_run("listing our interfaces", &ours, "check that the endpoint is EC2's")];
    all.extend(trials.branches(&ours.unwrap_or_default()).await);
    let of_virtual_node = settings.nodes.iter().find_map(|node| node.subnets.first().cloned());
    let Some(subnet) = subnet_of_a_node(aws, kube).await.or(of_virtual_node) else {
        all.push(CheckResult::skipped("trunking", "no node has a subnet to try it in"));
        return all;
    };
    all.push(match installation.check_trunking(&subnet, Clock::default()).await {
        Ok(()) => CheckResult::passed("trunking", format!("a trunk interface was made in {subnet} and deleted")),
        Err(error) => {
            let remedy = "have AWS enable the account for trunking, and allow what `node-agent iam-policy` prints; \
                          or set securityGroups.branches.enabled to false";
            CheckResult::failed("trunking", error, remedy)
        }
    });
    all
}

async fn subnet_of_a_node(aws: &SdkConfig, kube: Option<&Client>) -> Option<SubnetId> {
    let id = target::ec2_nodes(kube?).await.ok()?.into_iter().next()?.0.instance;
    let ec2 = SdkEc2::new(&aws_sdk_ec2::Client::new(aws), Gate::default());
    Some(ec2.instances(&[id]).await.ok()?.pop()?.subnet)
}
