//! Cluster DNS: CoreDNS as a process of the sandbox, behind a real Service.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};

use crate::sandbox::layout::{CLUSTER_DNS, HUB, SandboxDir};
use crate::tools::{self, Process};

pub fn start(dir: &SandboxDir, kubeconfig: &Path) -> Result<Process> {
    let corefile = format!(
        r#"cluster.local in-addr.arpa {{
    bind {HUB}
    errors
    kubernetes {{
        kubeconfig "{}" sandbox
        pods insecure
    }}
}}
. {{
    bind {HUB}
    template ANY ANY {{
        rcode NXDOMAIN
    }}
}}
"#,
        kubeconfig.display()
    );
    std::fs::write(dir.0.join("Corefile"), corefile)?;
    let mut command = Command::new(tools::find("coredns")?);
    command.env_clear().current_dir(&dir.0);
    Ok(Process::spawn(command, dir.log("coredns"))?)
}

/// The Service `kube-dns` and its endpoint.
pub fn manifests() -> [Value; 2] {
    let ports =
        json!([{"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "dns-tcp", "port": 53, "protocol": "TCP"}]);
    let service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "kube-dns", "namespace": "kube-system", "labels": {"k8s-app": "kube-dns"}},
        "spec": {"clusterIP": CLUSTER_DNS, "ports": ports},
    });
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": "kube-dns", "namespace": "kube-system", "labels": {"kubernetes.io/service-name": "kube-dns"}},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [HUB], "conditions": {"ready": true}}],
        "ports": ports,
    });
    [service, slice]
}
