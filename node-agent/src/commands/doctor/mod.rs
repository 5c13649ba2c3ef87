//! `node-agent doctor`: whether an installation can work, and how to fix it.

mod account;
mod cluster;
mod launch;
mod rbac;

use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use provider_core::{CheckResult, CheckStatus};

use super::output::{OutputArgs, table};
use super::target::{self, TargetArgs};
use crate::connect;

#[derive(Args)]
#[command(after_help = "\
AWS permissions are those of whoever runs it, so run it in the controller's pod to check the controller's.
Without --launch it only writes and deletes one object in the log archive and, with branch interfaces on, one trunk interface.
The exit code is 1 if a check failed.

Examples:
  node-agent doctor --config config.yaml
  node-agent doctor --launch
  kubectl -n solopod exec deploy/solopod -- node-agent doctor")]
pub struct DoctorArgs {
    #[command(flatten)]
    target: TargetArgs,
    /// The controller's service account. The default is the setting `release`.
    #[arg(long, value_name = "NAME")]
    service_account: Option<String>,
    #[command(flatten)]
    launch: launch::LaunchArgs,
    #[command(flatten)]
    output: OutputArgs,
}

pub async fn run(args: DoctorArgs) -> Result<ExitCode> {
    let results = examine(&args).await;
    args.output.print(&results, |results| report(results))?;
    let has_failed = results.iter().any(|result| result.verdict == CheckStatus::Failed);
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

async fn examine(args: &DoctorArgs) -> Vec<CheckResult> {
    let settings = match args.target.settings().await {
        Ok(settings) => settings,
        Err(error) => {
            let remedy = "name valid settings with --config; `node-agent check-config FILE` checks a file offline";
            return vec![CheckResult::failed("settings", format!("{error:#}"), remedy)];
        }
    };
    let whose = format!("{} of cluster {}", settings.installation(), settings.cluster);
    let mut all = vec![CheckResult::passed("settings", whose)];
    if settings.kubelet.cluster_dns.is_empty() && !settings.nodes.is_empty() {
        let remedy = "set it to the address that `kubectl -n kube-system get service kube-dns` shows";
        all.push(CheckResult::warning("kubelet.clusterDns", "it is empty, so pods cannot look up Services", remedy));
    }
    // The cloud controller manager takes such a name for an id, and deletes the Node if it is not Ready.
    for node in settings.nodes.iter().filter(|node| node.name.starts_with("i-") || node.name.starts_with("fargate-")) {
        all.push(CheckResult::warning(
            format!("name of {}", node.name),
            "EKS may delete a Node of such a name",
            "rename it",
        ));
    }
    let client = cluster::reach(&args.target, &mut all).await;
    let mut classes = Default::default();
    if let Some(client) = &client {
        if let Ok(Some(IpAddr::V6(_))) = target::service_address(client, "default", "kubernetes").await
            && !settings.nodes.is_empty()
        {
            all.push(CheckResult::failed("addresses", connect::NO_IPV6, "use an IPv4 cluster"));
        }
        all.extend(rbac::check(client, &settings, args.service_account.as_deref()).await);
        all.extend(cluster::running(client, &settings).await);
        classes = cluster::classes(client, &settings, &mut all).await;
    }
    all.extend(account::check(&settings, client.as_ref(), &classes).await);
    if let Some(client) = client.as_ref().filter(|_| args.launch.launch) {
        all.extend(launch::check(client, &settings, &args.launch).await);
    }
    all
}

fn report(results: &[CheckResult]) -> Result<String> {
    let word = |verdict| match verdict {
        CheckStatus::Passed => "ok",
        CheckStatus::Skipped => "skipped",
        CheckStatus::Warning => "warning",
        CheckStatus::Failed => "FAILED",
    };
    let rows = results.iter().flat_map(|CheckResult { subject, verdict, detail, remedy, .. }| {
        let fix = remedy.as_ref().map(|remedy| [String::new(), String::new(), format!("To mend: {remedy}")]);
        [[word(*verdict).to_owned(), subject.clone(), detail.clone()]].into_iter().chain(fix)
    });
    let [passed, skipped, warning, failed] =
        [CheckStatus::Passed, CheckStatus::Skipped, CheckStatus::Warning, CheckStatus::Failed]
            .map(|verdict| results.iter().filter(|result| result.verdict == verdict).count());
    let lines = table(["RESULT", "CHECK", "DETAIL"], rows)?;
    Ok(format!("{lines}\nok: {passed}, skipped: {skipped}, warnings: {warning}, failed: {failed}\n"))
}
