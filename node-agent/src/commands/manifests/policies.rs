//! The admission rules that security group policies need.

use anyhow::{Context, Result};
use eni::webhooks::{Endpoint, admission_policy, configurations};
use serde_json::{Value, json};

use crate::settings::Settings;

pub fn objects(settings: &Settings, account: &str) -> Result<Vec<Value>> {
    let Some(webhooks) = &settings.security_groups.webhooks else { return Ok(Vec::new()) };
    let home = &settings.namespace;
    let service = || Endpoint::Service { namespace: home.clone(), name: format!("{}-webhooks", settings.release) };
    let endpoint = webhooks.url.clone().map_or_else(service, Endpoint::Url);
    let authority = webhooks.ca_file.as_ref().map(std::fs::read).transpose();
    let authority = authority.context("securityGroups.webhooks.caFile")?;
    let mut writers = vec![format!("system:serviceaccount:{home}:{account}")];
    writers.extend_from_slice(&webhooks.annotation_writers);
    let name = format!("{home}-{}", settings.release);
    let (mutating, validating) = configurations(&name, home, &endpoint, authority.as_deref(), &writers);
    let policy = settings.security_groups.policies.enabled.then(|| admission_policy(&name, home));
    Ok([json!(mutating), json!(validating)].into_iter().chain(policy.into_iter().flatten()).collect())
}
