//! Checks of the cluster.

use compute::class::Classes;
use compute::fleet::KubeCluster;
use kube::Client;
use provider_core::{CheckResult, error_chain};

use crate::commands::status::is_ready;
use crate::commands::target::{self, TargetArgs};
use crate::settings::Settings;

const SEE_LOG: &str = "install Solopod; if it is installed, its log says what it waits for";

pub async fn reach(target: &TargetArgs, results: &mut Vec<CheckResult>) -> Option<Client> {
    let reached = async {
        let client = target.client().await?;
        anyhow::Ok((client.apiserver_version().await?.git_version, client))
    };
    match reached.await {
        Ok((version, client)) => {
            results.push(CheckResult::passed("cluster", format!("Kubernetes {version}")));
            Some(client)
        }
        Err(error) => {
            let remedy = "make `kubectl version` work here, or name a kubeconfig with --kubeconfig";
            results.push(CheckResult::failed("cluster", error_chain(&*error), remedy));
            results.push(CheckResult::skipped("RBAC, leader and classes", "the cluster cannot be reached"));
            None
        }
    }
}

/// Neither is a failure, as this may run before the controller ever has.
pub async fn running(client: &Client, settings: &Settings) -> Vec<CheckResult> {
    let mut all = vec![match target::leader(client, settings).await {
        Ok(Some(leader)) => CheckResult::passed("leader", leader),
        Ok(None) => CheckResult::warning("leader", "no replica is active", SEE_LOG),
        Err(error) => CheckResult::skipped("leader", error_chain(&*error)),
    }];
    match target::registered_nodes(client, settings).await {
        Err(error) => all.push(CheckResult::skipped("nodes", error_chain(&*error))),
        Ok(registered) => all.extend(settings.nodes.iter().zip(registered).map(|(node, registered)| {
            let subject = format!("node {}", node.name);
            match registered.as_ref().map(is_ready) {
                Some(true) => CheckResult::passed(subject, "Ready"),
                Some(false) => CheckResult::warning(subject, "not Ready", SEE_LOG),
                None => CheckResult::warning(subject, "not registered", SEE_LOG),
            }
        })),
    }
    all
}

pub async fn classes(client: &Client, settings: &Settings, results: &mut Vec<CheckResult>) -> Classes {
    if settings.nodes.is_empty() {
        return Classes::new();
    }
    let (listed, default) = (KubeCluster::new(client.clone()).list_classes().await, &settings.default_class);
    results.push(match &listed {
        Ok(classes) if classes.contains_key(default) => CheckResult::passed("default class", default),
        Ok(classes) => {
            // Pods may all name another class.
            let verdict = if classes.is_empty() { CheckResult::failed } else { CheckResult::warning };
            let detail = format!("there is no InstanceClass {default}");
            verdict("default class", detail, "create it, or change the setting defaultClass")
        }
        Err(error) => {
            let remedy = "install the chart, or apply what `node-agent manifests` prints";
            CheckResult::failed("classes", format!("they cannot be listed: {}", error_chain(error)), remedy)
        }
    });
    listed.unwrap_or_default()
}
