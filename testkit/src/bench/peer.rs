//! The peer: one node with the real kubelet, containerd and kube-proxy, in namespaces of its own.

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::net::TcpListener;

use super::processes;
use super::single::{self, Figures};
use crate::control_plane::ControlPlane;
use crate::registry::{self, Image, Registry};
use crate::tools::{self, Process, Scratch};

const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 2, 0, 1);
const REGISTRY_PORT: u16 = 5000;
const NODE_PROGRAMS: [&str; 4] = ["kubelet", "containerd", "containerd-shim-runc-v2", "kube-proxy"];
const NETWORK_PLUGINS: [&str; 3] = ["ptp", "host-local", "loopback"];

/// A kubelet sets kernel options for the whole machine unless they have these values, so it is shown copies.
const PREPARE: &str = r#"
mount --make-rshared /
for folder in /run /var/log; do mount -t tmpfs peer $folder; done
disguise() { [ ! -e /proc/sys/$1 ] || { copy=$(mktemp -p /run); echo $2 >$copy; mount --bind $copy /proc/sys/$1; }; }
disguise vm/overcommit_memory 1; disguise vm/panic_on_oom 0; disguise kernel/panic 10; disguise kernel/panic_on_oops 1
disguise kernel/keys/root_maxkeys 1000000; disguise kernel/keys/root_maxbytes 25000000
ip link set lo up
ip link add node type bridge
ip address add "$0/24" dev node
ip link set node up
"#;

/// Runs this program again in new namespaces, whose end takes every process of the node with it.
pub async fn measure() -> Result<Figures> {
    eprintln!("bench: a kubelet with containerd");
    let scratch = Scratch::new("peer")?;
    let mut unshare = tokio::process::Command::new(tools::find("unshare")?);
    unshare.args(["--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]);
    unshare.arg(std::env::current_exe()?).arg("--as-peer").current_dir(scratch.path());
    let output = unshare.stdout(Stdio::piped()).spawn()?.wait_with_output().await?;
    shell(
        "rmdir /sys/fs/cgroup/*/k8s.io/*/ /sys/fs/cgroup/*/k8s.io /sys/fs/cgroup/k8s.io/*/ /sys/fs/cgroup/k8s.io 2>&1 || true",
    )?;
    ensure!(output.status.success(), "the kubelet could not be measured");
    Ok(serde_json::from_slice(&output.stdout)?)
}

pub async fn measure_inside() -> Result<Figures> {
    ensure!(std::process::id() == 1, "--as-peer changes mounts and links, so it runs only in namespaces of its own");
    shell(PREPARE)?;
    let dir = std::env::current_dir()?;
    let images = Registry::with_standard_images()?;
    images.push("pause", "1", &Image::busybox()?.cmd(["sleep", "99999"]));
    tokio::spawn(images.serve(TcpListener::bind((ADDRESS, REGISTRY_PORT)).await?));
    let plane = ControlPlane::builder().scheduler().controller_manager().advertise(ADDRESS).dir(dir.clone());
    let plane = plane.start().await?;
    write_settings(&dir)?;
    let node = [
        start("containerd", "--config=containerd.toml")?,
        start(
            "kubelet",
            &format!(
                "--config=kubelet.json --kubeconfig=kubeconfig --root-dir={}/kubelet --cert-dir=kubelet/pki --hostname-override=peer --node-ip={ADDRESS}",
                dir.display()
            ),
        )?,
        start("kube-proxy", "--config=kube-proxy.json")?,
    ];
    let memory = async |_: &_| Ok(processes::total(&shell(processes::SCRIPT)?, &NODE_PROGRAMS)?.resident_mib);
    let (client, kubeconfig) = (plane.client().await?, plane.kubeconfig());
    tokio::select! {
        figures = single::measure(&client, &kubeconfig, memory) => figures.with_context(|| node[1].log_tail()),
        (error, ..) = futures::future::select_all(node.iter().map(|process| Box::pin(process.ended()))) => Err(error.into()),
    }
}

fn command(program: &str) -> Result<Command> {
    let helpers = ["containerd-shim-runc-v2", "runc", "nft", "ip", "mount"].map(tools::find);
    let dirs = helpers.into_iter().map(|path| Ok(path?.with_file_name(""))).collect::<Result<Vec<_>>>()?;
    let mut command = Command::new(tools::find(program)?);
    command.env_clear().env("PATH", std::env::join_paths(dirs)?);
    Ok(command)
}

fn start(program: &str, arguments: &str) -> Result<Process> {
    let mut command = command(program)?;
    command.args(arguments.split(' '));
    Ok(Process::spawn(command, format!("{program}.log"))?)
}

fn shell(script: &str) -> Result<String> {
    let output = command("sh")?.args(["-ec", script, &ADDRESS.to_string()]).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn write_settings(dir: &Path) -> Result<()> {
    let path = |name: &str| json!(dir.join(name));
    std::fs::create_dir("cni")?;
    for plugin in NETWORK_PLUGINS {
        std::os::unix::fs::symlink(tools::find(plugin)?, dir.join("cni").join(plugin))?;
    }
    let addresses = json!({"type": "host-local", "subnet": "10.3.0.0/16", "dataDir": path("addresses")});
    let network = json!({"cniVersion": "0.4.0", "name": "peer", "plugins": [{"type": "ptp", "ipam": addresses}]});
    let (cni, host) = (path("cni"), registry::HOST);
    let containerd = format!(
        r#"version = 2
           root = {}
           disabled_plugins = ["io.containerd.internal.v1.opt"]
           [plugins."io.containerd.grpc.v1.cri"]
           sandbox_image = "{host}/pause:1"
           registry.mirrors."{host}".endpoint = ["http://{ADDRESS}:{REGISTRY_PORT}"]
           cni = {{ bin_dir = {cni}, conf_dir = {cni} }}
           restrict_oom_score_adj = true
           disable_apparmor = true"#,
        path("containerd"),
    );
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": path("ca.crt")}},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "clusterDNS": ["10.96.0.10"], "resolvConf": "", "volumePluginDir": path("plugins"),
        // It shares the machine, and must not manage it.
        "cgroupsPerQOS": false, "enforceNodeAllocatable": [], "failSwapOn": false, "makeIPTablesUtilChains": false,
        "evictionHard": {"memory.available": "1Mi"}, "imageGCHighThresholdPercent": 100,
    });
    let proxy = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": path("kubeconfig")}, "hostnameOverride": "peer", "mode": "nftables",
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
    });
    for (name, text) in [
        ("cni/peer.conflist", network.to_string()),
        ("containerd.toml", containerd),
        ("kubelet.json", kubelet.to_string()),
        ("kube-proxy.json", proxy.to_string()),
    ] {
        std::fs::write(name, text)?;
    }
    Ok(())
}
