//! Security group policies and their webhooks. Every replica follows and serves them; the leader alone reports.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result};
use aws_config::SdkConfig;
use eni::webhooks::{MissingBranchAudit, Webhooks};
use eni::{Ec2GroupLookup, Vpc};
use futures::FutureExt;
use futures::future::OptionFuture;
use prometheus_client::registry::Registry;
use provider_core::GroupSource;
use provider_core::cloud::Gate;
use provider_core::events::Recorder;
use provider_core::policy::Policies;
use provider_core::tls::ServingCertificate;
use tokio::net::TcpListener;

use crate::settings::{Settings, WebhookSettings};

#[derive(Clone)]
pub struct PolicyService {
    policies: Policies,
    is_enabled: bool,
    webhooks: Option<Webhooks>,
    gate: Gate,
}

impl PolicyService {
    pub fn new(settings: &Settings, gate: Gate) -> Self {
        let groups = &settings.security_groups;
        let policies = Policies::new(groups.policies.clone());
        let webhooks = groups.webhooks.is_some().then(|| Webhooks::new(policies.clone()));
        Self { policies, is_enabled: groups.policies.enabled, webhooks, gate }
    }

    pub fn source(&self) -> Arc<dyn GroupSource> {
        Arc::new(self.policies.clone())
    }

    /// A replica that does not know the policies yet should get no admission reviews.
    pub fn is_ready(&self) -> bool {
        self.webhooks.is_none() || self.policies.synced().now_or_never().is_some()
    }

    /// The metrics that a standby has too.
    pub fn register_metrics(&self, registry: &mut Registry) {
        self.gate.register_metrics(registry.sub_registry_with_prefix("group_lookup"));
        self.webhooks.iter().for_each(|webhooks| webhooks.register_metrics(registry));
    }

    /// A replica's part. It writes nothing, and returns only with an error.
    pub async fn serve(&self, settings: &Settings, cluster: kube::Config, aws: &SdkConfig) -> Result<()> {
        let lookup = Ec2GroupLookup::new(&aws_sdk_ec2::Client::new(aws), self.gate.clone(), vpc(settings));
        let webhooks = self.webhooks.as_ref().zip(settings.security_groups.webhooks.as_ref());
        let webhooks = webhooks.map(|(webhooks, settings)| serve_webhooks(webhooks, settings));
        let client = kube::Client::try_from(cluster)?;
        tokio::select! {
            never = self.policies.run(client, Some(Arc::new(lookup))) => match never {},
            Some(failed) = OptionFuture::from(webhooks) => failed,
        }
    }

    /// The leader's part: events and gauges.
    pub fn report<'a>(
        &'a self,
        kube: &'a kube::Client,
        recorder: &'a Recorder,
        registry: &mut Registry,
    ) -> impl Future<Output = Infallible> + use<'a> {
        self.policies.register_metrics(registry);
        let audit =
            (self.is_enabled && self.webhooks.is_some()).then(|| MissingBranchAudit::new(self.policies.clone()));
        audit.iter().for_each(|audit| audit.register_metrics(registry));
        async move {
            let audit = OptionFuture::from(audit.as_ref().map(|audit| Box::pin(audit.run(kube.clone(), recorder))));
            tokio::join!(self.policies.report(recorder), audit).0
        }
    }
}

async fn serve_webhooks(webhooks: &Webhooks, settings: &WebhookSettings) -> Result<()> {
    let listener = TcpListener::bind(settings.address).await;
    let listener =
        listener.with_context(|| format!("cannot listen on securityGroups.webhooks.address {}", settings.address))?;
    let certificate = ServingCertificate::default();
    tokio::select! {
        biased;
        never = certificate.follow_files(&settings.certificate_file, &settings.key_file) => match never {},
        never = webhooks.serve(listener, certificate.clone()) => match never {},
    }
}

fn vpc(settings: &Settings) -> Vpc {
    let subnets: Vec<_> = settings.nodes.iter().flat_map(|node| node.subnets.clone()).collect();
    match &settings.security_groups.policies.vpc {
        Some(id) => Vpc::Id(id.clone()),
        None if subnets.is_empty() => Vpc::OfCluster(settings.cluster.clone()),
        None => Vpc::OfSubnets(subnets),
    }
}
