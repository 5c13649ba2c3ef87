//! What an installation tells its fleet.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use provider_core::{Architecture, HumanDuration, OperatingSystem, SecurityGroupId, VirtualNode, node_group};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::agent::AgentProgram;

/// The settings of a [`Fleet`](crate::fleet::Fleet).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct FleetSettings {
    /// The cluster's name, which is tagged on everything. IAM tells clusters apart by it, so each should have its own.
    pub cluster: String,
    /// Something that no other cluster has, such as the UID of the namespace `kube-system`. With it, instances are
    /// known whatever becomes of `cluster` and their tags, and those of another cluster of the same name are left alone.
    #[serde(default)]
    pub cluster_uid: Option<String>,
    /// A name for this installation that no other in the cluster has. With it, the instances of a node that was taken
    /// out of `nodes` are still cleaned up.
    #[serde(default)]
    pub release: Option<String>,
    /// The virtual nodes.
    pub nodes: Vec<VirtualNode>,
    /// Nodes that another release serves. Their instances are left alone, even if this release launched them.
    #[serde(default)]
    pub taken_nodes: Vec<String>,
    /// The InstanceClass of a pod that names none.
    #[serde(default = "FleetSettings::default_class")]
    pub default_class: String,
    /// The name of the security group of a class that names none.
    #[serde(default)]
    pub default_security_group_name: Option<String>,
    /// The cluster's version, such as `1.34`. It chooses the image of a class that names none.
    #[serde(default)]
    pub kubernetes_version: Option<String>,
    /// The most instances at one time, pools included.
    #[serde(default = "FleetSettings::default_max_instances")]
    pub max_instances: u32,
    /// How often EC2 is listed, to find leaked and lost instances.
    #[serde(default = "FleetSettings::default_sweep_interval")]
    pub sweep_interval: HumanDuration,
    /// The agent on each instance.
    #[serde(default)]
    pub agent: AgentSettings,
}

/// How the agent gets onto an instance, and how it is reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct AgentSettings {
    /// The port that it listens on. Callers of that port reach the agent, not the pod. An instance keeps the port that it was launched with.
    pub port: u16,
    /// A security group for every instance, which lets the controller reach that port.
    pub security_group: Option<SecurityGroupId>,
    /// The same by its name, in the VPC of the nodes' subnets.
    pub security_group_name: Option<String>,
    /// For each registry host, a URL to try first. A path after `/v2/` goes before each repository's name, as the caches
    /// of ECR and Harbor need.
    pub registry_mirrors: BTreeMap<String, String>,
    /// The URL of a proxy through which instances pull images and download what they need at boot. It may hold no
    /// password, as user data is no secret. Pods do not inherit it.
    pub proxy: Option<String>,
    /// Hosts, domains and address ranges that instances reach without the proxy.
    pub no_proxy: Vec<String>,
    /// Certificates in PEM that instances trust for registries and downloads, beside their image's own. At most 8 KiB.
    pub ca_certificates: Option<String>,
    /// Where an instance gets the agent if its image has none.
    pub downloads: Vec<AgentDownload>,
    /// A directory with `vm-agent-linux-amd64` and `vm-agent-linux-arm64`, as in the controller's image. Unless `downloads`
    /// has one for it, an instance whose image lacks that very program is sent it. With `null`, none is.
    pub push_from: Option<PathBuf>,
    /// What [`find_programs`](Self::find_programs) found there.
    #[serde(skip)]
    pub programs: Vec<AgentProgram>,
}

impl AgentSettings {
    /// Reads the agents in `push_from`. Give them to `GrpcAgentsBuilder::programs` too.
    ///
    /// # Errors
    /// If one is there and cannot be read.
    pub fn find_programs(&mut self) -> std::io::Result<()> {
        self.programs = self.push_from.as_deref().map(AgentProgram::all_in).transpose()?.unwrap_or_default();
        Ok(())
    }

    /// For each registry that has a mirror, the mirror's host and port, and any path that goes before a repository.
    pub fn mirror_hosts(&self) -> BTreeMap<String, String> {
        let host = |url: &str| {
            let url = url::Url::parse(url).ok()?;
            let prefix = url.path().split_once("/v2/").map_or("", |(_, prefix)| prefix);
            Some(format!("{}/{prefix}", url.authority()).trim_end_matches('/').to_owned())
        };
        self.registry_mirrors.iter().filter_map(|(registry, url)| Some((registry.clone(), host(url)?))).collect()
    }
}

impl Default for AgentSettings {
    fn default() -> Self {
        Self {
            port: vm_agent_proto::DEFAULT_PORT,
            security_group: None,
            security_group_name: None,
            registry_mirrors: BTreeMap::new(),
            proxy: None,
            no_proxy: Vec::new(),
            ca_certificates: None,
            downloads: Vec::new(),
            push_from: Some("/usr/local/lib/solopod".into()),
            programs: Vec::new(),
        }
    }
}

/// The agent's executable for one platform.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct AgentDownload {
    /// Its operating system.
    #[serde(default)]
    pub os: OperatingSystem,
    /// Its architecture.
    #[serde(default)]
    pub architecture: Architecture,
    /// An `https://` or `s3://` URL. S3 needs the AWS CLI in the image, and an instance profile that may read it.
    pub url: String,
    /// Its SHA-256, in hexadecimal.
    pub sha256: String,
}

/// Where the agent can be downloaded from.
#[derive(Clone, Copy)]
pub(crate) enum Location {
    Https,
    S3,
}

impl Location {
    pub fn of(url: &str) -> Option<Self> {
        url::Url::parse(url).ok().filter(|parsed| parsed.has_host() && !url.contains(char::is_control))?;
        match url.split_once("://")?.0 {
            "https" => Some(Self::Https),
            "s3" => Some(Self::S3),
            _ => None,
        }
    }
}

/// A setting that cannot work.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key}: {expected}")]
#[non_exhaustive]
pub struct SettingsError {
    /// The path of its key.
    pub key: String,
    /// What was expected there.
    pub expected: &'static str,
}

impl FleetSettings {
    /// The defaults, for these nodes.
    pub fn new(cluster: impl Into<String>, nodes: Vec<VirtualNode>) -> Self {
        Self {
            cluster: cluster.into(),
            cluster_uid: None,
            release: None,
            nodes,
            taken_nodes: Vec::new(),
            default_class: Self::default_class(),
            default_security_group_name: None,
            kubernetes_version: None,
            max_instances: Self::default_max_instances(),
            sweep_interval: Self::default_sweep_interval(),
            agent: AgentSettings::default(),
        }
    }

    /// The default of `defaultClass`.
    pub fn default_class() -> String {
        "default".into()
    }

    /// The default of `maxInstances`.
    pub fn default_max_instances() -> u32 {
        1000
    }

    /// The default of `sweepInterval`.
    pub fn default_sweep_interval() -> HumanDuration {
        HumanDuration::from_secs(120)
    }

    /// Checks what the types cannot, without any call.
    ///
    /// # Errors
    /// For the first setting that cannot work.
    pub fn validate(&self) -> Result<(), SettingsError> {
        const NAME: &str = "expected up to 253 letters, digits and characters of -_./";
        const SERVER: &str = "expected an http:// or https:// URL with no password and no query";
        let check = |holds: bool, key: &str, expected| match holds {
            true => Ok(()),
            false => Err(SettingsError { key: key.into(), expected }),
        };
        check(is_name(&self.cluster), "cluster", NAME)?;
        check(self.release.as_deref().is_none_or(is_name), "release", NAME)?;
        check(is_name(&self.default_class), "defaultClass", NAME)?;
        check(self.sweep_interval >= HumanDuration::from_secs(1), "sweepInterval", "expected at least 1s")?;
        let mut names = BTreeSet::new();
        for (index, node) in self.nodes.iter().enumerate() {
            let key = |field| format!("nodes[{index}].{field}");
            check(is_name(&node.name), &key("name"), NAME)?;
            let expected = "expected a name that does not end in .WORD.NUMBER, as those of a group's further Nodes do";
            check(node_group(&node.name) == node.name, &key("name"), expected)?;
            check(names.insert(&node.name), &key("name"), "expected a name that no other node has")?;
            check(node.is_draining || !node.subnets.is_empty(), &key("subnets"), "expected at least one subnet")?;
        }
        check(self.agent.port != 0, "agent.port", "expected a port from 1 to 65535")?;
        for (host, url) in &self.agent.registry_mirrors {
            let key = format!("agent.registryMirrors.{host}");
            let is_host = !host.is_empty() && host.chars().all(|c| c.is_ascii_graphic() && c != '=');
            check(is_host, &key, "expected a registry's host as the key")?;
            check(is_server(url), &key, SERVER)?;
            // The usual slip is to write the prefix as in an image's name.
            let is_ecr = url.contains(".dkr.ecr.") || url.contains(".dkr-ecr.");
            check(!is_ecr || url.contains("/v2/"), &key, "expected https://HOST/v2/PREFIX for a cache in ECR")?;
        }
        check(self.agent.proxy.as_deref().is_none_or(is_server), "agent.proxy", SERVER)?;
        let is_one_host = |host: &String| !host.is_empty() && host.chars().all(|c| c.is_ascii_graphic() && c != ',');
        check(self.agent.no_proxy.iter().all(is_one_host), "agent.noProxy", "expected one host or range in each item")?;
        let is_bundle = self.agent.ca_certificates.as_deref().is_none_or(is_certificate_bundle);
        check(is_bundle, "agent.caCertificates", "expected certificates in PEM and no key, of at most 8 KiB")?;
        let mut platforms = BTreeSet::new();
        for (index, download) in self.agent.downloads.iter().enumerate() {
            let key = |field| format!("agent.downloads[{index}]{field}");
            check(Location::of(&download.url).is_some(), &key(".url"), "expected an https:// or s3:// URL")?;
            let is_digest = hex::decode(&download.sha256).is_ok_and(|digest| digest.len() == 32);
            check(is_digest, &key(".sha256"), "expected 64 hexadecimal digits")?;
            let is_new = platforms.insert((download.os, download.architecture));
            check(is_new, &key(""), "expected one download for each os and architecture")?;
        }
        Ok(())
    }

    /// The name of this installation's part in a class's status.
    pub(crate) fn status_key(&self) -> &str {
        self.release.as_ref().or(self.nodes.first().map(|node| &node.name)).map_or("", String::as_str)
    }
}

fn is_server(text: &str) -> bool {
    let is_plain = |url: url::Url| url.username().is_empty() && url.password().is_none() && url.query().is_none();
    let url = url::Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.is_some_and(is_plain) && !text.contains(char::is_control)
}

/// It goes into user data, which has 16 KB in all.
fn is_certificate_bundle(pem: &str) -> bool {
    let certificates =
        CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>().unwrap_or_default();
    let is_sound = |der: &CertificateDer<'_>| RootCertStore::empty().add(der.clone()).is_ok();
    pem.len() <= 8 << 10
        && !pem.contains("PRIVATE KEY")
        && !certificates.is_empty()
        && certificates.iter().all(is_sound)
}

/// Leaves out the characters that EC2's filters take as wildcards.
fn is_name(text: &str) -> bool {
    (1..=253).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_bad_setting_is_named_by_its_path() {
        let node = json!({"name": "a", "subnets": ["subnet-1"]});
        let download = |url, sha256| json!({"downloads": [{"url": url, "sha256": sha256}]});
        let digest = "ab".repeat(32);
        let made = rcgen::generate_simple_self_signed([]).unwrap();
        let pem = made.cert.pem();
        for (key, value, path) in [
            ("cluster", json!("prod*"), Some("cluster")),
            ("nodes", json!([node, node]), Some("nodes[1].name")),
            ("nodes", json!([{"name": "a"}]), Some("nodes[0].subnets")),
            ("agent", download("http://example.com/agent", &*digest), Some("agent.downloads[0].url")),
            ("agent", download("s3://bucket/agent", "abc"), Some("agent.downloads[0].sha256")),
            ("agent", json!({"registryMirrors": {"a.io": "b.io"}}), Some("agent.registryMirrors.a.io")),
            (
                "agent",
                json!({"registryMirrors": {"a.io": "https://1.dkr.ecr.b.amazonaws.com/hub"}}),
                Some("agent.registryMirrors.a.io"),
            ),
            ("agent", json!({"proxy": "http://user:secret@proxy.test"}), Some("agent.proxy")),
            ("agent", json!({"noProxy": ["a.test,b.test"]}), Some("agent.noProxy")),
            ("agent", json!({"caCertificates": "/etc/ca.pem"}), Some("agent.caCertificates")),
            (
                "agent",
                json!({"caCertificates": format!("{pem}{}", made.signing_key.serialize_pem())}),
                Some("agent.caCertificates"),
            ),
            (
                "agent",
                json!({"caCertificates": format!("# Ours\n{pem}{pem}").replace('\n', "\r\n"), "proxy": "http://a.test:3128"}),
                None,
            ),
            ("agent", download("s3://bucket/agent", &*digest), None),
        ] {
            let mut settings = json!({"cluster": "prod", "nodes": [node]});
            settings[key] = value;
            let result = serde_json::from_value::<FleetSettings>(settings).unwrap().validate();
            assert_eq!(result.err().map(|error| error.key).as_deref(), path);
        }
    }
}
