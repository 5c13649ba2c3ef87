//! The command lines of the four programs.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Command;

use rcgen::KeyPair;

use super::{Authority, Builder, Error, SERVICE_RANGE, write};
use crate::tools::{self, Process};

const API_SERVICE_ADDRESS: &str = "10.96.0.1";

#[derive(Clone, Copy)]
pub(super) struct Ports {
    pub api_server: u16,
    etcd: u16,
    etcd_peer: u16,
}

impl Ports {
    pub fn free() -> Self {
        Self { api_server: free_port(), etcd: free_port(), etcd_peer: free_port() }
    }
}

/// Chosen below the kernel's ephemeral range, so that no outgoing connection takes it while the server is stopped.
fn free_port() -> u16 {
    let mut candidates = std::iter::repeat_with(|| rand::random_range(12_000..30_000)).take(100);
    candidates.find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok()).unwrap_or(12_000)
}

/// Writes the keys and certificates that the command lines name.
pub(super) fn write_credentials(dir: &Path, authority: &Authority, settings: &Builder) -> Result<(), Error> {
    let advertised = settings.advertised.unwrap_or(Ipv4Addr::LOCALHOST).to_string();
    let service = "kubernetes.default.svc.cluster.local";
    let mut names = vec!["localhost", "127.0.0.1", API_SERVICE_ADDRESS, &advertised, service];
    names.extend(service.match_indices('.').map(|(end, _)| &service[..end]));
    authority.identity().save(dir, "ca")?;
    authority.server(&names)?.save(dir, "serving")?;
    // As on EKS, kubelets must trust the cluster's CA, which is not that of the API server's clients. Only the controller
    // manager publishes it.
    let of_cluster = settings.controller_manager.then(Authority::new).transpose()?;
    write(
        dir,
        "cluster-ca.crt",
        &String::from_iter([authority].into_iter().chain(&of_cluster).map(Authority::certificate)),
    )?;
    of_cluster
        .as_ref()
        .unwrap_or(authority)
        .client("kube-apiserver-kubelet-client", Some("system:masters"))?
        .save(dir, "kubelet-client")?;
    let signer = KeyPair::generate().map_err(Error::Certificate)?;
    write(dir, "tokens.key", &signer.serialize_pem())?;
    write(dir, "tokens.pub", &signer.public_key_pem())?;
    Ok(())
}

pub(super) fn etcd(dir: &Path, ports: Ports) -> Result<Process, Error> {
    let [client, peer] = [ports.etcd, ports.etcd_peer].map(|port| format!("http://127.0.0.1:{port}"));
    let flags = format!(
        "--data-dir=etcd --unsafe-no-fsync --logger=zap --log-level=warn
         --listen-client-urls={client} --advertise-client-urls={client}
         --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
    );
    start("etcd", dir, &flags, &[])
}

pub(super) fn api_server(dir: &Path, ports: Ports, settings: &Builder) -> Result<Process, Error> {
    let Ports { api_server, etcd, .. } = ports;
    let mut flags = format!(
        "--etcd-servers=http://127.0.0.1:{etcd} --secure-port={api_server}
         --tls-cert-file=serving.crt --tls-private-key-file=serving.key --client-ca-file=ca.crt
         --authorization-mode=Node,RBAC --allow-privileged --service-cluster-ip-range={SERVICE_RANGE}
         --service-account-issuer=https://kubernetes.default.svc
         --service-account-key-file=tokens.pub --service-account-signing-key-file=tokens.key
         --kubelet-client-certificate=kubelet-client.crt --kubelet-client-key=kubelet-client.key
         --kubelet-preferred-address-types=InternalIP "
    );
    flags += &match settings.advertised {
        Some(address) => format!("--bind-address=0.0.0.0 --advertise-address={address}"),
        None => "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none".to_owned(),
    };
    if settings.verify_kubelets {
        flags += " --kubelet-certificate-authority=ca.crt";
    }
    if !settings.controller_manager {
        // Both wait for a controller: one to make service accounts, one to lift the not-ready taint.
        flags += " --disable-admission-plugins=ServiceAccount,TaintNodesByCondition";
    }
    start("kube-apiserver", dir, &flags, &settings.api_server_flags)
}

const CONTROLLER_FLAGS: &str =
    "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 --kube-api-qps=500 --kube-api-burst=1000";

pub(super) fn scheduler(dir: &Path) -> Result<Process, Error> {
    start("kube-scheduler", dir, CONTROLLER_FLAGS, &[])
}

pub(super) fn controller_manager(dir: &Path) -> Result<Process, Error> {
    // It creates its plug-in directory, by default under /usr. A new node stays tainted until it next looks at nodes.
    let flags = format!(
        "{CONTROLLER_FLAGS} --service-account-private-key-file=tokens.key --root-ca-file=cluster-ca.crt
         --cluster-signing-cert-file=ca.crt --cluster-signing-key-file=ca.key --flex-volume-plugin-dir=plugins
         --node-monitor-period=1s"
    );
    start("kube-controller-manager", dir, &flags, &[])
}

fn start(name: &str, dir: &Path, flags: &str, more: &[String]) -> Result<Process, Error> {
    let mut command = Command::new(tools::find(name)?);
    command.env_clear().current_dir(dir).args(flags.split_whitespace()).args(more);
    if cfg!(target_arch = "aarch64") {
        // etcd 3.4 starts on Arm only with this.
        command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
    }
    Ok(Process::spawn(command, dir.join(format!("{name}.log")))?)
}
