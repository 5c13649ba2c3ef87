//! Asks the API server about each right that the settings need.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SubjectAccessReview};
use k8s_openapi::api::rbac::v1::PolicyRule;
use kube::api::PostParams;
use kube::{Api, Client};
use provider_core::{CheckResult, CheckStatus, error_chain};
use serde_json::json;

use crate::commands::manifests;
use crate::settings::Settings;

const AT_ONCE: usize = 8;

/// Checks the caller and, unless that is the controller itself, the controller's service account.
pub async fn check(client: &Client, settings: &Settings, account: Option<&str>) -> Vec<CheckResult> {
    let ours = format!("system:serviceaccount:{}:", settings.namespace);
    let caller = caller(client).await.unwrap_or_else(|| "the caller".to_owned());
    let mut own = check_one(client, settings, &caller, false).await;
    if account.is_none() && caller.starts_with(&ours) {
        return vec![own];
    }
    let controller = check_one(client, settings, &(ours + account.unwrap_or(&settings.release)), true).await;
    if controller.verdict == CheckStatus::Passed && own.verdict == CheckStatus::Failed {
        own = CheckResult::warning(own.subject, own.detail, "nothing, unless the controller is to run as this user");
    }
    vec![own, controller]
}

async fn caller(client: &Client) -> Option<String> {
    let review = Api::all(client.clone()).create(&PostParams::default(), &SelfSubjectReview::default()).await;
    review.ok()?.status?.user_info?.username
}

async fn check_one(client: &Client, settings: &Settings, user: &str, is_another: bool) -> CheckResult {
    let asking = async {
        let rules = manifests::rules(settings)?;
        let needed = rules.iter().flat_map(|(namespace, rules)| rules.iter().flat_map(|rule| rights(namespace, rule)));
        let other = is_another.then_some((user, settings.namespace.as_str()));
        let answers =
            stream::iter(needed).map(async |right| anyhow::Ok((is_allowed(client, other, &right).await?, right)));
        answers.buffered(AT_ONCE).try_collect::<Vec<_>>().await
    };
    let answers = match asking.await {
        Ok(answers) => answers,
        Err(error) => {
            return CheckResult::skipped("RBAC", format!("cannot ask about {user}: {}", error_chain(&*error)));
        }
    };
    let missing: Vec<_> = answers.iter().filter(|(allowed, _)| !allowed).map(|(_, right)| describe(right)).collect();
    let remedy = "upgrade the Helm release with these settings, or apply what `node-agent manifests` prints";
    match missing.len() {
        0 => CheckResult::passed("RBAC", format!("{user} has all {} rights", answers.len())),
        count @ 13.. => {
            let detail =
                format!("{user} lacks {count} of {} rights, such as to {}", answers.len(), missing[..3].join(", "));
            CheckResult::failed("RBAC", detail, format!("{remedy}; --service-account names another account"))
        }
        _ => CheckResult::failed("RBAC", format!("{user} may not {}", missing.join(", ")), remedy),
    }
}

/// `other` is a service account's user name and namespace.
async fn is_allowed(client: &Client, other: Option<(&str, &str)>, right: &ResourceAttributes) -> Result<bool> {
    let (client, params) = (client.clone(), PostParams::default());
    let status = match other {
        Some((user, namespace)) => {
            let groups =
                ["system:authenticated", "system:serviceaccounts", &format!("system:serviceaccounts:{namespace}")];
            let review = json!({"spec": {"resourceAttributes": right, "user": user, "groups": groups}});
            Api::<SubjectAccessReview>::all(client).create(&params, &serde_json::from_value(review)?).await?.status
        }
        None => {
            let review = serde_json::from_value(json!({"spec": {"resourceAttributes": right}}))?;
            Api::<SelfSubjectAccessReview>::all(client).create(&params, &review).await?.status
        }
    };
    Ok(status.is_some_and(|status| status.allowed))
}

/// Each single right that a rule grants.
fn rights(namespace: &Option<String>, rule: &PolicyRule) -> Vec<ResourceAttributes> {
    let names = rule.resource_names.as_ref().map_or(vec![None], |names| names.iter().cloned().map(Some).collect());
    let mut all = Vec::new();
    for group in rule.api_groups.iter().flatten() {
        for path in rule.resources.iter().flatten() {
            let mut parts = path.splitn(2, '/').map(str::to_owned);
            let (resource, subresource) = (parts.next(), parts.next());
            let (namespace, group) = (namespace.clone(), Some(group.clone()));
            let base = ResourceAttributes { namespace, group, resource, subresource, ..Default::default() };
            for verb in &rule.verbs {
                let verb = Some(verb.clone());
                all.extend(names.iter().map(|name| ResourceAttributes {
                    verb: verb.clone(),
                    name: name.clone(),
                    ..base.clone()
                }));
            }
        }
    }
    all
}

fn describe(right: &ResourceAttributes) -> String {
    let ResourceAttributes { verb, resource, subresource, name, namespace, .. } = right;
    let parts = [("", verb), (" ", resource), ("/", subresource), (" ", name), (" in ", namespace)];
    parts.into_iter().filter_map(|(before, part)| Some(format!("{before}{}", part.as_ref()?))).collect()
}
