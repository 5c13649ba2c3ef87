//! A real Kubernetes control plane on loopback, with RBAC on.
//!
//! ```no_run
//! # async fn example() -> Result<(), testkit::control_plane::Error> {
//! use testkit::control_plane::ControlPlane;
//!
//! let plane = ControlPlane::builder().scheduler().start().await?;
//! let namespace = plane.create_namespace().await?;
//! let pods: kube::Api<k8s_openapi::api::core::v1::Pod> = kube::Api::namespaced(plane.client().await?, &namespace);
//! # Ok(()) }
//! ```
//!
//! A start costs seconds of CPU, so tests that can should use [`ControlPlane::shared`].

mod pki;
mod programs;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::prelude::*;
use futures::future::select_all;
use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use kube::api::{ObjectMeta, PostParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

pub use self::pki::{Authority, Identity};
use self::programs::Ports;
use crate::tools::{MissingTool, Process, ProcessError, Scratch};

/// The addresses that Services get.
pub const SERVICE_RANGE: &str = "10.96.0.0/16";

const START_LIMIT: Duration = Duration::from_secs(300);
const PORT_ATTEMPTS: u32 = 3;

/// Why the control plane could not do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A program is not installed.
    #[error(transparent)]
    Tool(#[from] MissingTool),
    /// A program did not start, or ended.
    #[error(transparent)]
    Process(#[from] ProcessError),
    /// A file could not be written.
    #[error("could not write {}", .0.display())]
    Write(PathBuf, #[source] std::io::Error),
    /// A key or certificate could not be made.
    #[error("could not make a certificate")]
    Certificate(#[source] rcgen::Error),
    /// A kubeconfig could not be loaded.
    #[error("could not load a kubeconfig")]
    Kubeconfig(#[source] kube::config::KubeconfigError),
    /// A request failed.
    #[error("a request to the API server failed")]
    Request(#[source] Box<kube::Error>),
    /// The control plane did not become ready; this holds the end of the API server's log.
    #[error("the control plane was not ready within {START_LIMIT:?}; the API server's log ends:\n{0}")]
    NotReady(String),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Request(Box::new(error))
    }
}

/// Chooses what a [`ControlPlane`] runs beside etcd and the API server.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    scheduler: bool,
    controller_manager: bool,
    verify_kubelets: bool,
    api_server_flags: Vec<String>,
    advertised: Option<Ipv4Addr>,
    dir: Option<PathBuf>,
}

impl Builder {
    /// Runs kube-scheduler.
    pub fn scheduler(mut self) -> Self {
        self.scheduler = true;
        self
    }

    /// Runs kube-controller-manager, which also signs approved certificate requests. Without it, pods
    /// need no service account and get no token volume, and new nodes get no not-ready taint.
    pub fn controller_manager(mut self) -> Self {
        self.controller_manager = true;
        self
    }

    /// Has the API server accept only kubelets whose certificate comes from [`ControlPlane::authority`].
    pub fn verify_kubelets(mut self) -> Self {
        self.verify_kubelets = true;
        self
    }

    /// Adds a flag, such as `--feature-gates=…`, after the launcher's own.
    pub fn api_server_flag(mut self, flag: impl Into<String>) -> Self {
        self.api_server_flags.push(flag.into());
        self
    }

    /// For a network namespace of one's own: listens on every address, and advertises this one.
    pub(crate) fn advertise(mut self, address: Ipv4Addr) -> Self {
        self.advertised = Some(address);
        self
    }

    /// Keeps files in this directory, which the caller removes.
    pub(crate) fn dir(mut self, dir: PathBuf) -> Self {
        self.dir = Some(dir);
        self
    }

    /// Starts the programs and waits until they serve.
    ///
    /// # Errors
    /// If a program is missing, ends, or is not ready in time.
    pub async fn start(self) -> Result<ControlPlane, Error> {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        // Another process can take a port between our choosing it and the server's binding it.
        for _ in 1..PORT_ATTEMPTS {
            match self.clone().start_once().await {
                Err(Error::Process(error)) if error.to_string().contains("address already in use") => {}
                outcome => return outcome,
            }
        }
        self.start_once().await
    }

    async fn start_once(self) -> Result<ControlPlane, Error> {
        let (dir, scratch) = match &self.dir {
            Some(dir) => (dir.clone(), None),
            None => {
                let scratch = Scratch::new("control-plane").map_err(|e| Error::Write(std::env::temp_dir(), e))?;
                (scratch.path().to_owned(), Some(scratch))
            }
        };
        let (authority, ports) = (Authority::new()?, Ports::free());
        programs::write_credentials(&dir, &authority, &self)?;
        let mut plane = ControlPlane {
            api_server: None,
            controller_manager: None,
            others: vec![programs::etcd(&dir, ports)?],
            settings: self,
            authority,
            ports,
            dir,
            _scratch: scratch,
        };
        write(&plane.dir, "kubeconfig", &plane.admin_kubeconfig(plane.address())?)?;
        plane.start_api_server().await?;
        if plane.settings.scheduler {
            plane.others.push(programs::scheduler(&plane.dir)?);
        }
        if plane.settings.controller_manager {
            plane.controller_manager = Some(programs::controller_manager(&plane.dir)?);
            plane.wait_for(&["/api/v1/namespaces/default/serviceaccounts/default"]).await?;
        }
        Ok(plane)
    }
}

/// A running control plane. Its programs end when it is dropped or this process dies.
pub struct ControlPlane {
    api_server: Option<Process>,
    controller_manager: Option<Process>,
    others: Vec<Process>,
    settings: Builder,
    authority: Authority,
    ports: Ports,
    dir: PathBuf,
    /// Last, so that the programs have ended before their files go.
    _scratch: Option<Scratch>,
}

impl ControlPlane {
    /// Begins with etcd and the API server alone.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// One etcd and API server for all tests of this process, whatever runtime each has.
    /// Keep apart from other tests with [`Self::create_namespace`].
    ///
    /// # Errors
    /// If the control plane cannot be started.
    pub async fn shared() -> Result<&'static Self, Error> {
        static SHARED: OnceCell<ControlPlane> = OnceCell::const_new();
        SHARED.get_or_try_init(|| Self::builder().start()).await
    }

    /// Where the API server listens for HTTPS.
    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.ports.api_server).into()
    }

    /// The cluster's certificate authority.
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// The administrator's kubeconfig file.
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("kubeconfig")
    }

    /// The administrator's client settings.
    ///
    /// # Errors
    /// If its kubeconfig cannot be read.
    pub async fn config(&self) -> Result<Config, Error> {
        load_config(&self.kubeconfig()).await
    }

    /// A new client for the administrator. It works as long as the calling runtime lives.
    ///
    /// # Errors
    /// If its kubeconfig cannot be read.
    pub async fn client(&self) -> Result<Client, Error> {
        Ok(Client::try_from(self.config().await?)?)
    }

    /// Creates a namespace with a new name, which it returns, and a `default` service account in it.
    ///
    /// # Errors
    /// If the API server fails or refuses.
    pub async fn create_namespace(&self) -> Result<String, Error> {
        create_namespace(&self.client().await?, "test").await
    }

    /// A token for an existing service account.
    ///
    /// # Errors
    /// If the account does not exist.
    pub async fn token(&self, namespace: &str, account: &str) -> Result<String, Error> {
        let accounts = Api::<ServiceAccount>::namespaced(self.client().await?, namespace);
        // As JSON, since the fields' types differ between the versions of Kubernetes that a program may pick.
        let request = json!({"spec": {"audiences": [], "expirationSeconds": 365 * 24 * 3600}});
        let reply: Value = accounts.create_subresource("token", account, &PostParams::default(), &request).await?;
        Ok(reply["status"]["token"].as_str().unwrap_or_default().to_owned())
    }

    /// Writes a kubeconfig file that acts as an existing service account, and returns its path.
    ///
    /// # Errors
    /// If the account does not exist, or the file cannot be written.
    pub async fn service_account_kubeconfig(&self, namespace: &str, account: &str) -> Result<PathBuf, Error> {
        let user = json!({"token": self.token(namespace, account).await?});
        let server = (self.settings.advertised.unwrap_or(Ipv4Addr::LOCALHOST), self.ports.api_server).into();
        write(&self.dir, &format!("{namespace}.{account}.kubeconfig"), &self.kubeconfig_text(server, user))
    }

    /// Kills the API server. Its data stays in etcd.
    pub async fn stop_api_server(&mut self) {
        if let Some(server) = self.api_server.take() {
            server.kill().await;
        }
    }

    /// Starts the API server on its old port, unless it runs, and waits until it is ready.
    ///
    /// # Errors
    /// If it ends, or is not ready in time.
    pub async fn start_api_server(&mut self) -> Result<(), Error> {
        if self.api_server.is_none() {
            self.api_server = Some(programs::api_server(&self.dir, self.ports, &self.settings)?);
        }
        // Kubelets read the client CA from that ConfigMap, which readiness does not cover.
        let client_ca = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
        self.wait_for(&["/readyz", "/api/v1/namespaces/default", client_ca]).await
    }

    /// Freezes the controller manager for good, so that deleted pods are not replaced.
    pub(crate) fn freeze_controllers(&self) {
        if let Some(controllers) = &self.controller_manager {
            controllers.signal(rustix::process::Signal::STOP);
        }
    }

    /// Resolves when one of the programs that run now ends.
    pub(crate) fn failure(&self) -> impl Future<Output = ProcessError> + use<> {
        let first = select_all(
            self.api_server
                .iter()
                .chain(&self.controller_manager)
                .chain(&self.others)
                .map(|process| Box::pin(process.ended())),
        );
        async move { first.await.0 }
    }

    /// The text of a kubeconfig for an administrator who reaches the API server at `server`.
    pub(crate) fn admin_kubeconfig(&self, server: SocketAddr) -> Result<String, Error> {
        let admin = self.authority.client("admin", Some("system:masters"))?;
        let [certificate, key] = [admin.certificate, admin.key].map(|pem| BASE64_STANDARD.encode(pem));
        Ok(self.kubeconfig_text(server, json!({"client-certificate-data": certificate, "client-key-data": key})))
    }

    fn kubeconfig_text(&self, server: SocketAddr, user: Value) -> String {
        let authority = BASE64_STANDARD.encode(self.authority.certificate());
        let cluster = json!({"server": format!("https://{server}"), "certificate-authority-data": authority});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "sandbox", "user": user}],
        });
        format!("{config:#}\n")
    }

    async fn wait_for(&self, paths: &[&str]) -> Result<(), Error> {
        let client = self.client().await?;
        let served = async {
            for path in paths {
                while !serves(&client, path).await {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        };
        tokio::select! {
            () = served => Ok(()),
            error = self.failure() => Err(error.into()),
            () = tokio::time::sleep(START_LIMIT) => {
                Err(Error::NotReady(self.api_server.as_ref().map(Process::log_tail).unwrap_or_default()))
            }
        }
    }
}

/// Creates a namespace whose name begins with `prefix`, ready for pods, and returns its name.
///
/// # Errors
/// If the API server fails or refuses.
pub async fn create_namespace(client: &Client, prefix: &str) -> Result<String, Error> {
    let metadata = ObjectMeta { generate_name: Some(format!("{prefix}-")), ..Default::default() };
    let namespace = Namespace { metadata, ..Default::default() };
    let name = Api::all(client.clone()).create(&PostParams::default(), &namespace).await?.name_any();
    let mut account = ServiceAccount::default();
    account.metadata.name = Some("default".to_owned());
    match Api::namespaced(client.clone(), &name).create(&PostParams::default(), &account).await {
        // The controller manager was quicker.
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(name),
        outcome => Ok(outcome.map(|_| name)?),
    }
}

/// Loads a kubeconfig whose server is local, and so is never reached through a proxy.
pub(crate) async fn load_config(kubeconfig: &Path) -> Result<Config, Error> {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let file = Kubeconfig::read_from(kubeconfig).map_err(Error::Kubeconfig)?;
    let mut config =
        Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.map_err(Error::Kubeconfig)?;
    config.proxy_url = None;
    Ok(config)
}

async fn serves(client: &Client, path: &str) -> bool {
    let Ok(request) = http::Request::get(path).body(kube::client::Body::empty()) else { return false };
    client.send(request).await.is_ok_and(|reply| reply.status().is_success())
}

fn write(dir: &Path, name: &str, text: &str) -> Result<PathBuf, Error> {
    let path = dir.join(name);
    std::fs::write(&path, text).map_err(|error| Error::Write(path.clone(), error))?;
    Ok(path)
}

#[cfg(test)]
mod tests;
