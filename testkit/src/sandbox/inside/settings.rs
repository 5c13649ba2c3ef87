//! The settings that the sandbox gives `node-agent`.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use vm_agent_proto::DEFAULT_PORT;

use super::class;
use crate::control_plane::Authority;
use crate::ec2::account;
use crate::registry;
use crate::sandbox::layout::{CLUSTER_DNS, SandboxDir, replica_address};

/// Kubernetes's name for this machine's architecture, which is that of every instance too.
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// The settings in force, the user's included.
pub struct Settings {
    pub namespace: String,
    all: Value,
}

impl Settings {
    /// Writes each replica's file.
    pub fn write(dir: &SandboxDir, replicas: u8, overlay: &Value) -> Result<Self> {
        let (mut all, namespace_webhook) = (Value::Null, webhook(dir, "namespace-webhook", 9444)?);
        for replica in 0..replicas {
            all = defaults(dir, replica);
            all["namespaceWebhook"] = namespace_webhook.clone();
            json_patch::merge(&mut all, overlay);
            std::fs::write(dir.settings(replica), format!("{all:#}\n"))?;
        }
        let namespace = all["namespace"].as_str().context("the setting `namespace` must be a name")?.to_owned();
        Ok(Self { namespace, all })
    }

    pub fn metrics_port(&self) -> Result<u16> {
        let address = self.all["metricsAddress"].as_str().and_then(|text| text.parse::<SocketAddr>().ok());
        let reachable = address.filter(|address| address.ip().is_unspecified());
        Ok(reachable.context("in the sandbox, the setting `metricsAddress` must be 0.0.0.0:PORT")?.port())
    }

    /// Each registry's host, and its mirror's URL.
    pub fn registry_mirrors(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.all["agent"]["registryMirrors"].as_object().into_iter().flatten()
    }

    /// Leaves out the nodes that are named after an interface, whose names only `node-agent` knows.
    pub fn node_names(&self) -> Vec<&str> {
        let names = self.all["nodes"].as_array().into_iter().flatten().filter_map(|node| node["name"].as_str());
        names.filter(|name| self.all["nodeIdentity"][name].is_null()).collect()
    }
}

/// Makes a certificate, and returns the settings of a webhook that the API server asks at the first replica.
pub fn webhook(dir: &SandboxDir, name: &str, port: u16) -> Result<Value> {
    let (authority, address) = (Authority::new()?, replica_address(0).to_string());
    let (certificate, key) = authority.server(&[&address])?.save(&dir.0, name)?;
    let ca = dir.0.join(format!("{name}-ca.crt"));
    std::fs::write(&ca, authority.certificate())?;
    Ok(
        json!({"certificateFile": certificate, "keyFile": key, "caFile": ca, "url": format!("https://{address}:{port}")}),
    )
}

fn defaults(dir: &SandboxDir, replica: u8) -> Value {
    // Under its own name, as an agent sends a registry's logins to no other host.
    let mirror = format!("http://{}", registry::HOST);
    json!({
        "cluster": "sandbox",
        "region": account::REGION,
        "namespace": "solopod",
        "nodes": [
            {"name": "solopod", "subnets": account::SUBNETS, "architecture": ARCHITECTURE, "os": "linux", "port": 10250},
        ],
        "address": replica_address(replica),
        "kubelet": {"clusterDns": [CLUSTER_DNS]},
        "agent": {"port": DEFAULT_PORT, "securityGroup": account::GROUP_AGENT, "registryMirrors": {registry::HOST: mirror}},
        "defaultClass": class::NAME,
        "logArchive": {"folder": dir.log_archive()},
        "metricsAddress": "0.0.0.0:9090",
    })
}
