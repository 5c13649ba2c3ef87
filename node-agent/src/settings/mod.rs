//! The settings file.

mod namespace_webhook;
pub mod parse;
mod security_groups;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use compute::PodSettings;
use compute::archive::ArchiveSettings;
use compute::fleet::{AgentSettings, FleetSettings};
use eni::identity::IdentitySettings;
use provider_core::kubelet::api::KubeletApiSettings;
use provider_core::kubelet::{KubeletSettings, ReleaseNodes};
use provider_core::leader::LeaderSettings;
use provider_core::{HumanDuration, ParsedQuantity, VirtualNode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::namespace_webhook::NamespaceWebhookSettings;
pub use self::security_groups::{SecurityGroupSettings, WebhookSettings};

/// The settings of one installation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Settings {
    /// The cluster's name, which is tagged on everything. Required. IAM tells clusters apart by it.
    pub cluster: String,
    /// A name that no other installation in the cluster has. The Lease and the CA Secret are named after it.
    pub release: String,
    /// The AWS region, if not the environment's.
    pub region: Option<String>,
    /// The namespace of the Lease and the CA Secret.
    pub namespace: String,
    /// Where the API server reaches this replica, for logs and exec. The default is `$POD_IP`.
    pub address: Option<IpAddr>,
    /// The virtual nodes, each a group of Nodes. With none, no virtual kubelet runs.
    pub nodes: Vec<VirtualNode>,
    /// The virtual nodes, by their name in `nodes`, that are to be named after a network interface instead.
    pub node_identity: BTreeMap<String, IdentitySettings>,
    /// Sends the pods of a namespace with the label `solopod.io/enabled` to virtual nodes. The chart sets it. Without it,
    /// such a namespace refuses the pods that do not select virtual nodes themselves.
    pub namespace_webhook: Option<NamespaceWebhookSettings>,
    /// Security groups for pods.
    pub security_groups: SecurityGroupSettings,
    /// The InstanceClass of a pod if neither it nor its namespace names one.
    pub default_class: String,
    /// The name of the security group of a class that names none.
    pub default_security_group_name: Option<String>,
    /// The most instances at one time, pools included.
    pub max_instances: u32,
    /// How often EC2 is listed, to find leaked and lost instances.
    pub sweep_interval: HumanDuration,
    /// The agent on each instance.
    pub agent: AgentSettings,
    /// How long an agent's certificate lasts. It is renewed at half time.
    pub agent_certificate_lifetime: HumanDuration,
    /// Whether the controller reads images in ECR for pods. An instance gets that one image, and no login.
    pub ecr_login: bool,
    /// What pods are told about the cluster, and how hard the API server is driven.
    pub kubelet: KubeletSettings,
    /// The HTTPS API for logs, exec and figures.
    pub kubelet_api: KubeletApiSettings,
    /// Time limits on an instance that holds a pod.
    pub pods: PodSettings,
    /// Where the logs of finished pods are kept.
    pub log_archive: ArchiveSettings,
    /// How replicas choose the active one.
    pub leader_election: LeaderSettings,
    /// Where `/metrics`, `/healthz` and `/readyz` are served, over plain HTTP.
    pub metrics_address: SocketAddr,
    /// How often a one-line summary is logged.
    pub summary_interval: HumanDuration,
    /// An OTLP collector for traces of pods' starts, such as `http://collector:4317`.
    pub otlp_endpoint: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        let fleet = FleetSettings::new("", Vec::new());
        Self {
            cluster: fleet.cluster,
            release: "solopod".to_owned(),
            region: None,
            namespace: "solopod".to_owned(),
            address: None,
            nodes: fleet.nodes,
            node_identity: BTreeMap::new(),
            namespace_webhook: None,
            security_groups: SecurityGroupSettings::default(),
            default_class: fleet.default_class,
            default_security_group_name: None,
            max_instances: fleet.max_instances,
            sweep_interval: fleet.sweep_interval,
            agent: fleet.agent,
            agent_certificate_lifetime: HumanDuration::from_secs(30 * 24 * 3600),
            ecr_login: true,
            kubelet: KubeletSettings::default(),
            kubelet_api: KubeletApiSettings::default(),
            pods: PodSettings::default(),
            log_archive: ArchiveSettings::default(),
            leader_election: LeaderSettings::default(),
            metrics_address: (Ipv4Addr::UNSPECIFIED, 9090).into(),
            summary_interval: HumanDuration::from_secs(60),
            otlp_endpoint: None,
        }
    }
}

impl Settings {
    pub fn load(path: &Path) -> Result<Self> {
        parse::read(path).and_then(|text| Self::parse(&text)).with_context(|| path.display().to_string())
    }

    pub fn parse(text: &str) -> Result<Self> {
        let settings: Self = parse::from_text(text)?;
        settings.validate()?;
        Ok(settings)
    }

    fn validate(&self) -> Result<()> {
        ensure!(!self.cluster.is_empty(), "cluster: expected the cluster's name, which has no default");
        for (key, name) in [("namespace", &self.namespace), ("release", &self.release)] {
            ensure!(is_label(name), "{key}: expected up to 63 lower-case letters, digits and hyphens");
        }
        self.fleet().validate()?;
        let mut ports = BTreeSet::from([0, self.metrics_address.port()]);
        for (index, node) in self.nodes.iter().enumerate() {
            let is_name = node.name.len() <= 63 && node.name.split('.').all(is_label);
            ensure!(is_name, "nodes[{index}].name: expected up to 63 lower-case letters, digits, hyphens and dots");
            ensure!(ports.insert(node.port), "nodes[{index}].port: expected a port of its own, from 1 to 65535");
            for (resource, quantity) in &node.capacity {
                ParsedQuantity::try_from(quantity).with_context(|| format!("nodes[{index}].capacity.{resource}"))?;
            }
            for (key, value) in &node.labels {
                let expected = "expected a Kubernetes label: letters, digits and -_. in up to 63 characters";
                ensure!(is_node_label(key, value), "nodes[{index}].labels.{key}: {expected}");
            }
        }
        ensure!(self.region.as_deref().is_none_or(is_label), "region: expected a name such as eu-west-1");
        // The exporter trusts no certificate authority, so over TLS it would lose every trace.
        let is_plain = self.otlp_endpoint.as_deref().is_none_or(|url| url.starts_with("http://"));
        ensure!(is_plain, "otlpEndpoint: expected an http:// URL; TLS to the collector is not supported");
        for (name, identity) in &self.node_identity {
            ensure!(
                self.nodes.iter().any(|node| node.name == *name),
                "nodeIdentity.{name}: expected a name in `nodes`"
            );
            let is_prefix = is_label(&format!("{}ip", identity.prefix));
            ensure!(is_prefix, "nodeIdentity.{name}.prefix: expected lower-case letters, digits and hyphens");
        }
        let url = self.namespace_webhook.as_ref().and_then(|webhook| webhook.url.as_ref());
        ensure!(url.is_none_or(|url| url.starts_with("https://")), "namespaceWebhook.url: expected an https URL");
        self.security_groups.validate().context("securityGroups")?;
        let least_times = [
            ("agentCertificateLifetime", self.agent_certificate_lifetime, 20),
            ("summaryInterval", self.summary_interval, 1),
            ("pods.giveUpAfter", self.pods.give_up_after, 10),
            ("pods.startTimeout", self.pods.start_timeout, 1),
            ("pods.archiveTimeLimit", self.pods.archive_time_limit, 1),
        ];
        for (key, interval, least) in least_times {
            ensure!(interval >= HumanDuration::from_secs(least), "{key}: expected at least {least}s");
        }
        self.leader_election.validate().context("leaderElection")?;
        self.log_archive.bucket().context("logArchive.s3")?;
        Ok(())
    }

    /// The name by which tags and classes know this installation.
    pub fn installation(&self) -> String {
        format!("{}/{}", self.namespace, self.release)
    }

    pub fn fleet(&self) -> FleetSettings {
        let mut fleet = FleetSettings::new(&self.cluster, self.nodes.clone());
        fleet.release = Some(self.installation());
        fleet.default_class.clone_from(&self.default_class);
        fleet.default_security_group_name.clone_from(&self.default_security_group_name);
        fleet.max_instances = self.max_instances;
        fleet.sweep_interval = self.sweep_interval;
        fleet.agent = self.agent.clone();
        fleet
    }

    /// With what only the cluster can say.
    pub fn fleet_in_cluster(&self, cluster_uid: Option<String>, nodes: &ReleaseNodes) -> FleetSettings {
        let mut fleet = self.fleet();
        (fleet.cluster_uid, fleet.nodes) = (cluster_uid, nodes.served().to_vec());
        fleet.taken_nodes = nodes.taken().map(str::to_owned).collect();
        fleet
    }

    pub fn leader(&self) -> LeaderSettings {
        let mut leader = self.leader_election.clone();
        leader.lease_name.get_or_insert_with(|| self.release.clone());
        leader
    }

    pub fn interface_owner(&self) -> eni::branch::Owner {
        eni::branch::Owner::new(&self.cluster, self.installation())
    }
}

/// The Secrets of the agents' CA, for an installation that is named `NAMESPACE/RELEASE`.
pub fn ca_secret(installation: &str) -> (&str, String) {
    let (namespace, release) = installation.split_once('/').unwrap_or_default();
    (namespace, format!("{release}-ca"))
}

pub fn is_label(text: &str) -> bool {
    let is_plain = text.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-');
    is_plain && (1..=63).contains(&text.len()) && !text.starts_with('-') && !text.ends_with('-')
}

/// The API server would refuse the whole Node for one bad label.
fn is_node_label(key: &str, value: &str) -> bool {
    let is_word = |text: &str| is_label(&text.to_ascii_lowercase().replace(['_', '.'], "-"));
    let (prefix, name) = key.split_once('/').unwrap_or(("none", key));
    prefix.len() <= 253 && prefix.split('.').all(is_label) && is_word(name) && (value.is_empty() || is_word(value))
}
