//! Puts the parts together.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::net::TcpListener;

use crate::daemon_sets::{self, DaemonSets, OpenRuntime};
use crate::image::{ImageStore, Registries};
use crate::metadata::Metadata;
use crate::network::Firewall;
use crate::runtime::Runtime;
use crate::server::{self, Service};
use crate::state::Store;
use crate::supervisor::{Executor, Host, Request};
use crate::tls::{Acceptor, Identity};
use crate::volumes::{Backing, Volumes};

/// The agent of one instance: the server and the supervisor of its pod.
///
/// An agent made with [`Agent::new`] touches nothing outside its two directories. It sets no network rule, mounts
/// nothing and asks no metadata service, so many can share a process. The `vm-agent` program adds those things.
pub struct Agent {
    instance_id: String,
    ca_pem: Vec<u8>,
    state_dir: PathBuf,
    run_dir: PathBuf,
    runtime: Arc<dyn Runtime>,
    host_setup: HostSetup,
}

/// What the `vm-agent` program adds to an agent that has the instance to itself.
#[derive(Default)]
pub(crate) struct HostSetup {
    pub firewall: Arc<Firewall>,
    pub metadata: Option<Metadata>,
    pub backing: Backing,
    pub registries: Registries,
    pub daemon_set_runtime: Option<OpenRuntime>,
}

/// Why an agent cannot start.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}")]
pub struct Error {
    step: &'static str,
    #[source]
    source: Box<dyn std::error::Error + Send + Sync>,
}

fn during<E: Into<Box<dyn std::error::Error + Send + Sync>>>(step: &'static str) -> impl Fn(E) -> Error {
    move |source| Error { step, source: source.into() }
}

impl Agent {
    /// An agent that serves the controller certified by `ca_pem`.
    ///
    /// `state_dir` must outlive a reboot. `run_dir` holds secrets: it should be memory-backed, and the agent takes an
    /// emptied one for a reboot.
    pub fn new(
        instance_id: &str,
        ca_pem: impl Into<Vec<u8>>,
        state_dir: impl Into<PathBuf>,
        run_dir: impl Into<PathBuf>,
        runtime: Arc<dyn Runtime>,
    ) -> Self {
        let (state_dir, run_dir, host_setup) = (state_dir.into(), run_dir.into(), HostSetup::default());
        Self { instance_id: instance_id.into(), ca_pem: ca_pem.into(), state_dir, run_dir, runtime, host_setup }
    }

    pub(crate) fn with_host_setup(self, host_setup: HostSetup) -> Self {
        Self { host_setup, ..self }
    }

    /// Takes over from an earlier agent with the same directories, and serves until it is dropped. Containers outlive
    /// it.
    ///
    /// # Errors
    /// If the CA certificate is invalid, another agent uses the directories, or the state in them cannot be read.
    pub async fn serve(self, listener: TcpListener) -> Result<(), Error> {
        self.serve_until_shutdown(listener, std::future::pending()).await
    }

    /// When `shutdown` says that the instance is going down, it stops the pod gracefully and returns.
    pub(crate) async fn serve_until_shutdown(
        self,
        listener: TcpListener,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let Self { instance_id, ca_pem, state_dir, run_dir, runtime, host_setup } = self;
        let HostSetup { firewall, metadata, backing, registries, daemon_set_runtime } = host_setup;
        let daemon_set_dirs = [&state_dir, &run_dir].map(|dir| dir.join(crate::daemon_sets::DIR));
        let id = instance_id.clone();
        let opened = tokio::task::spawn_blocking(move || {
            let (store, recovered) = Store::open(&state_dir, &run_dir).map_err(during("read the pod's state"))?;
            let identity = Identity::open(&state_dir, &id, &ca_pem).map_err(during("set up TLS"))?;
            let images =
                runtime.uses_images().then(|| ImageStore::open(&state_dir.join(crate::image::DIR), registries));
            let images = images.transpose().map_err(during("open the image store"))?;
            let volumes = Volumes::new(&state_dir.join("volumes"), &run_dir.join("volumes"), backing)
                .for_containers(images.is_some());
            Ok((store, recovered, Arc::new(identity), Arc::new(Host { runtime, images, volumes, firewall, state_dir })))
        });
        let (store, recovered, identity, host) = opened.await.map_err(during("open the directories"))??;
        let acceptor = Acceptor::new(listener, identity.server_config().map_err(during("set up TLS"))?);
        let (executor, supervisor) =
            Executor::open(host.clone(), store, recovered).await.map_err(during("adopt the pod's containers"))?;

        let ([state_dir, run_dir], images, pod) = (daemon_set_dirs, host.images.clone(), supervisor.clone());
        let parts = daemon_sets::Parts { open_runtime: daemon_set_runtime, state_dir, run_dir, images, backing, pod };
        let daemon_sets = Arc::new(DaemonSets::open(parts));

        let service = Service::new(instance_id, identity, supervisor.clone(), host.clone(), daemon_sets.clone());
        let notices = async {
            let Some(mut metadata) = metadata else { return };
            // It fails only while the agent shuts down.
            metadata.watch_notices(|notices| supervisor.request(Request::Notices(notices))).await;
        };
        tokio::select! {
            _ = async { tokio::join!(executor.run(), server::serve(acceptor, service), notices, host.firewall.keep()) } => {}
            () = async { shutdown.await; supervisor.shut_down().await; daemon_sets.shut_down().await } => {}
        }
        Ok(())
    }
}
