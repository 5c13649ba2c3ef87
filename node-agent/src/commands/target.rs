//! Finding the installation that a command is about.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use aws_config::SdkConfig;
use clap::Args;
use compute::admin::Inventory;
use compute::ec2::SdkEc2;
use compute::fleet::{FleetSettings, KubeCluster};
use eni::branch::Installation;
use eni::identity::IDENTITY_KEY;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, Service};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use provider_core::cloud::Gate;
use provider_core::kubelet::ReleaseNodes;
use provider_core::leader::LeaderElection;
use provider_core::{Clock, ProviderId};

use crate::connect::{self, ClusterArgs};
use crate::settings::Settings;

const CHART_LABEL: &str = "app.kubernetes.io/name=solopod";
const RELEASE_LABEL: &str = "app.kubernetes.io/instance";
const SETTINGS_KEY: &str = "config.yaml";
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct TargetArgs {
    /// The settings, in YAML or JSON. Without it they are read from the Helm release's ConfigMap.
    #[arg(long, env = "SOLOPOD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The namespace of the Helm release. The default is any. With --config, it must be that of the settings.
    #[arg(short, long)]
    namespace: Option<String>,
    /// The name of the Helm release, if there are several. With --config, it must be that of the settings.
    #[arg(long, value_name = "NAME")]
    release: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl TargetArgs {
    pub async fn client(&self) -> Result<Client> {
        client(&self.cluster).await
    }

    pub async fn settings(&self) -> Result<Settings> {
        let Some(path) = &self.config else { return self.installed().await.context("no --config was given") };
        let settings = Settings::load(path)?;
        // The file may come from the environment, unseen by someone who means another installation.
        let names =
            [("namespace", &self.namespace, &settings.namespace), ("release", &self.release, &settings.release)];
        for (key, given, set) in names {
            let agrees = given.as_ref().is_none_or(|given| given == set);
            ensure!(agrees, "--{key} disagrees with {}, where it is {set}", path.display());
        }
        Ok(settings)
    }

    async fn installed(&self) -> Result<Settings> {
        let client = self.client().await?;
        let maps: Api<ConfigMap> = match &self.namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        };
        let maps = maps.list(&ListParams::default().labels(CHART_LABEL)).await.context("cannot list ConfigMaps")?;
        let is_meant =
            |map: &&ConfigMap| self.release.is_none() || map.labels().get(RELEASE_LABEL) == self.release.as_ref();
        let found = maps.iter().filter(is_meant).filter_map(|map| {
            let name = format!("{}/{}", map.namespace()?, map.name_any());
            Some((name, map.data.as_ref()?.get(SETTINGS_KEY)?))
        });
        match found.collect::<Vec<_>>().as_slice() {
            [] => bail!("found no Helm release of Solopod in the cluster"),
            [(name, text)] => Settings::parse(text).with_context(|| format!("ConfigMap {name}")),
            several => {
                let names: Vec<_> = several.iter().map(|(name, _)| name.as_str()).collect();
                bail!("found settings in {}; choose with --namespace or --release", names.join(" and "))
            }
        }
    }
}

/// A client that gives up on a silent API server, as a person is waiting.
pub async fn client(cluster: &ClusterArgs) -> Result<Client> {
    let mut config = cluster.config().await?;
    (config.connect_timeout, config.read_timeout) = (Some(TIMEOUT / 3), Some(TIMEOUT));
    Ok(config.try_into()?)
}

/// The ordinary nodes that are EC2 instances.
pub async fn ec2_nodes(client: &Client) -> Result<Vec<(ProviderId, Node)>> {
    let ordinary = ListParams::default().labels("type!=virtual-kubelet");
    let nodes = Api::<Node>::all(client.clone()).list(&ordinary).await.context("cannot list Nodes")?;
    Ok(nodes.into_iter().filter_map(|node| Some((ProviderId::of(&node).ok()?, node))).collect())
}

pub async fn service_address(client: &Client, namespace: &str, name: &str) -> Result<Option<IpAddr>> {
    let service = Api::<Service>::namespaced(client.clone(), namespace).get_opt(name).await;
    let service = service.with_context(|| format!("cannot read the Service {namespace}/{name}"))?;
    Ok(service.and_then(|service| service.spec?.cluster_ip?.parse().ok()))
}

/// Who leads, if anyone. It takes up to the Lease's duration to be sure that nobody does.
pub async fn leader(client: &Client, settings: &Settings) -> Result<Option<String>> {
    let election =
        LeaderElection::new(client.clone(), &settings.namespace, "onlooker", settings.leader(), Clock::default())?;
    election.current_leader().await.context("cannot read the Lease")
}

/// The Node of each virtual node, if it has one. It may be named after a network interface.
pub async fn registered_nodes(client: &Client, settings: &Settings) -> Result<Vec<Option<Node>>> {
    let virtual_only = ListParams::default().labels("type=virtual-kubelet");
    let all = Api::<Node>::all(client.clone()).list(&virtual_only).await.context("cannot list Nodes")?;
    let find = |name: &String| {
        let is_renamed = settings.node_identity.contains_key(name);
        let is_it = |node: &&Node| match is_renamed {
            true => node.labels().get(IDENTITY_KEY) == Some(name),
            false => node.name_any() == *name,
        };
        all.iter().filter(is_it).min_by_key(|node| node.creation_timestamp()).cloned()
    };
    Ok(settings.nodes.iter().map(|node| find(&node.name)).collect())
}

/// The fleet's settings as the controller of this cluster would have them.
pub async fn fleet(client: &Client, settings: &Settings) -> Result<FleetSettings> {
    let uid =
        connect::cluster_uid(client).await.context("cannot tell which cluster this is by its namespace kube-system")?;
    let installation = settings.installation();
    let mut configured = settings.nodes.clone();
    for (node, registered) in configured.iter_mut().zip(registered_nodes(client, settings).await?) {
        node.name = registered.map_or(node.name.clone(), |registered| registered.name_any());
    }
    let nodes = tokio::time::timeout(TIMEOUT, ReleaseNodes::read(client.clone(), &installation, &configured)).await;
    Ok(settings.fleet_in_cluster(uid, &nodes.context("cannot read the Nodes")?))
}

pub async fn pods_on(client: &Client, node: &str) -> Result<Vec<Pod>> {
    KubeCluster::new(client.clone()).pods_on(node, Some).await.context("cannot list pods")
}

pub fn instances(aws: &SdkConfig, settings: FleetSettings) -> Inventory {
    Inventory::new(Arc::new(SdkEc2::new(&aws_sdk_ec2::Client::new(aws))), settings)
}

pub fn interfaces(aws: &SdkConfig, settings: &Settings) -> Installation {
    let ec2 = eni::ec2::SdkEc2::new(&aws_sdk_ec2::Client::new(aws), Gate::default());
    Installation::new(Arc::new(ec2), settings.interface_owner())
}
