//! Finding the settings, the cluster and the AWS account.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_ec2::config::ProvideCredentials;
use clap::Args;
use compute::archive::{ArchiveSettings, LogArchive};
use futures::future::OptionFuture;
use k8s_openapi::api::core::v1::Namespace;
use kube::config::{KubeConfigOptions, Kubeconfig};

#[derive(Args)]
pub struct ClusterArgs {
    /// The cluster to use. The default is $KUBECONFIG, then ~/.kube/config, then the pod's service account.
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

impl ClusterArgs {
    pub async fn config(&self) -> Result<kube::Config> {
        let mut config = self.load().await?;
        // The client's own retries would outlast our time limits, so throttling would read as a time-out.
        config.default_retry = false;
        Ok(config)
    }

    async fn load(&self) -> Result<kube::Config> {
        let Some(path) = &self.kubeconfig else {
            return kube::Config::infer().await.context("found no cluster; name one with --kubeconfig");
        };
        let reading = || format!("cannot use the kubeconfig {}", path.display());
        let file = Kubeconfig::read_from(path).with_context(reading)?;
        kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.with_context(reading)
    }
}

/// What no other cluster has: the UID of a namespace that cannot be deleted.
pub async fn cluster_uid(client: &kube::Client) -> kube::Result<Option<String>> {
    Ok(kube::Api::<Namespace>::all(client.clone()).get("kube-system").await?.metadata.uid)
}

/// The standard chain of credentials, in `region` or else the environment's.
pub async fn aws(region: Option<&str>) -> Result<SdkConfig> {
    let mut loader = aws_config::defaults(BehaviorVersion::latest());
    if let Some(region) = region {
        loader = loader.region(Region::new(region.to_owned()));
    }
    let config = loader.load().await;
    ensure!(config.region().is_some(), "found no AWS region; set `region` in the settings, or AWS_REGION");
    Ok(config)
}

#[derive(Args)]
pub struct ConfigArgs {
    /// The settings, in YAML or JSON.
    #[arg(long = "config", env = "SOLOPOD_CONFIG", value_name = "FILE")]
    pub file: PathBuf,
}

/// Such as `1.34`.
pub async fn minor_version(client: &kube::Client) -> kube::Result<String> {
    let version = client.apiserver_version().await?;
    Ok(format!("{}.{}", version.major, version.minor.trim_end_matches('+')))
}

pub const NO_IPV6: &str = "the cluster's pods and Services have IPv6 addresses, and Solopod's instances have only IPv4";

/// For a command. It has the credentials that the SDK finds now, as from a profile, which do not last.
pub async fn archive(settings: &ArchiveSettings, aws: &SdkConfig) -> Result<LogArchive> {
    let provider = aws.credentials_provider().filter(|_| settings.s3.is_some());
    let login = OptionFuture::from(provider.as_ref().map(ProvideCredentials::provide_credentials)).await.transpose()?;
    let login = login.as_ref().map(|it| (it.access_key_id(), it.secret_access_key(), it.session_token()));
    LogArchive::open_as(settings, aws.region().map(AsRef::as_ref), login).context("logArchive")
}
