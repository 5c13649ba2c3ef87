//! What `--kubelet` adds: an ordinary node with the real kubelet, containerd and kube-proxy, to compare Solopod with.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kube::Client;
use rustix::thread::UnshareFlags;
use serde_json::{Map, json};

use super::machines::SYSTEM_PATH;
use super::network::{Network, VPC};
use super::objects;
use super::settings::Settings;
use crate::control_plane::ControlPlane;
use crate::registry;
use crate::sandbox::layout::{CLUSTER_DNS, FEATURE_GATES, HUB, KUBELET_NODE, SandboxDir};
use crate::tools::{self, Process};

pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 255, 4);
pub const POD_RANGE: &str = "10.3.0.0/16";
const PROGRAMS: [&str; 9] =
    ["kubelet", "kube-proxy", "containerd", "containerd-shim-runc-v2", "runc", "nft", "ptp", "host-local", "loopback"];
const READY_LIMIT: Duration = Duration::from_secs(180);

pub fn start(sandbox: &SandboxDir, network: &Network, plane: &ControlPlane, settings: &Settings) -> Result<Process> {
    let (dir, cgroup) = (sandbox.0.join(KUBELET_NODE), Path::new("/").join(sandbox.cgroup()).join(KUBELET_NODE));
    fs::create_dir_all(dir.join("bin"))?;
    for program in PROGRAMS {
        std::os::unix::fs::symlink(tools::find(program)?, dir.join("bin").join(program))?;
    }
    write_settings(&dir, &cgroup, plane, settings)?;
    network.route(POD_RANGE, ADDRESS)?;

    let log = File::create(sandbox.log(KUBELET_NODE))?;
    let mut init = Command::new("/bin/sh");
    init.args(["-c", include_str!("kubelet.sh"), "init"]).arg(cgroup).arg(sandbox.logs()).arg(ADDRESS.to_string());
    init.env_clear().env("PATH", format!("{}/bin:{SYSTEM_PATH}", dir.display())).current_dir(dir);
    init.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    let network = network.clone();
    let boot = move || {
        network.join(VPC, ADDRESS)?;
        super::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS | UnshareFlags::NEWPID)?;
        rustix::system::sethostname(KUBELET_NODE.as_bytes())?;
        init.spawn()
    };
    Process::keep(KUBELET_NODE.to_owned(), sandbox.log(KUBELET_NODE), boot)
        .context("could not start the kubelet's node")
}

pub async fn await_ready(node: &Process, client: &Client) -> Result<()> {
    tokio::select! {
        ready = objects::nodes_ready(client, &[KUBELET_NODE]) => ready,
        error = node.ended() => Err(error.into()),
        () = tokio::time::sleep(READY_LIMIT) => bail!("the kubelet's node is not ready; its log ends:\n{}", node.log_tail()),
    }
}

fn write_settings(dir: &Path, cgroup: &Path, plane: &ControlPlane, settings: &Settings) -> Result<()> {
    let path = |name: &str| json!(dir.join(name));
    let addresses = json!({"type": "host-local", "subnet": POD_RANGE, "dataDir": path("addresses"), "routes": [{"dst": "0.0.0.0/0"}]});
    let network = json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]});
    let mirrors =
        settings.registry_mirrors().map(|(host, url)| format!("registry.mirrors.{}.endpoint = [{url}]\n", json!(host)));
    // containerd 2 allows low ports and ping by default.
    let containerd = format!(
        r#"version = 2
           root = {root}
           disabled_plugins = ["io.containerd.internal.v1.opt"]
           [plugins."io.containerd.grpc.v1.cri"]
           sandbox_image = "{host}/pause:1"
           cni = {{ bin_dir = {programs}, conf_dir = {cni} }}
           enable_unprivileged_ports = true
           enable_unprivileged_icmp = true
           restrict_oom_score_adj = true
           disable_apparmor = true
           {mirrors}"#,
        root = path("containerd"),
        host = registry::HOST,
        programs = path("bin"),
        cni = path("cni"),
        mirrors = mirrors.collect::<String>(),
    );
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": path("ca.crt")}},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "clusterDNS": [CLUSTER_DNS], "clusterDomain": "cluster.local", "volumePluginDir": path("plugins"),
        "featureGates": Map::from_iter(FEATURE_GATES.map(|gate| (gate.to_owned(), true.into()))),
        // It shares the machine, and must not manage it.
        "cgroupRoot": cgroup, "enforceNodeAllocatable": [], "failSwapOn": false, "makeIPTablesUtilChains": false,
        "evictionHard": {"memory.available": "1Mi"}, "imageGCHighThresholdPercent": 100,
    });
    let proxy = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": path("kubeconfig")}, "mode": "nftables",
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
    });
    fs::create_dir(dir.join("cni"))?;
    for (name, text) in [
        ("ca.crt", fs::read_to_string(dir.with_file_name("control-plane").join("cluster-ca.crt"))?),
        ("cni/pods.conflist", network.to_string()),
        ("containerd.toml", containerd),
        ("hosts", format!("127.0.0.1 localhost\n::1 localhost\n{HUB} {}\n", registry::HOST)),
        ("kube-proxy.json", proxy.to_string()),
        ("kubeconfig", plane.admin_kubeconfig((HUB, plane.address().port()).into())?),
        ("kubelet.json", kubelet.to_string()),
        ("resolv.conf", format!("nameserver {HUB}\n")),
    ] {
        fs::write(dir.join(name), text)?;
    }
    Ok(())
}
