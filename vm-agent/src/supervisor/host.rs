//! The parts of the instance that a pod is made from, with their errors put in a kubelet's words.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::time::Instant;
use vm_agent_proto::v1::{self, Container, PodSpec};

use super::actions::Target;
use super::eviction;
use super::model::{Image, Images, Outcome, StartFailure, container};
use crate::blocking::blocking;
use crate::error_chain::error_chain;
use crate::image::ImageStore;
use crate::logs;
use crate::network::{Firewall, NetworkError};
use crate::runtime::{Error, Resource, Run, RunId, RunImage, Runtime, StartRequest};
use crate::state::record::{Cause, End};
use crate::volumes::Volumes;

/// With less than this free, the disk counts as full.
const LEAST_FREE_BYTES: u64 = 256 << 10;
/// How much of a failed run's log can stand in for its termination message.
const FALLBACK_LINES: u64 = 80;
const FALLBACK_BYTES: usize = 2048;

pub(crate) struct Host {
    pub runtime: Arc<dyn Runtime>,
    /// `None` if the runtime uses no images.
    pub images: Option<ImageStore>,
    pub volumes: Volumes,
    pub firewall: Arc<Firewall>,
    pub state_dir: PathBuf,
}

impl Host {
    pub(super) async fn sync_sandbox(self: Arc<Self>, spec: Arc<PodSpec>) -> Result<(), Cause> {
        let network = async {
            let Some(network) = self.firewall.network().await? else { return Ok(()) };
            network.apply_pod(&spec).await
        };
        let (host, pod) = (self.clone(), spec.clone());
        let volumes = blocking(move || host.volumes.sync(&pod));
        // The pod's sysctls are set in its network namespace, once that has its interface.
        let shared = async {
            network.await.map_err(|error| Cause::from(error.cause()).caused_by(&error))?;
            self.runtime.prepare_pod(&spec).await.map_err(|error| {
                Cause::new("FailedCreatePodSandBox", format!("Failed to create pod sandbox: {}", error_chain(&error)))
                    .caused_by(&error)
            })
        };
        let (volumes, shared) = tokio::join!(volumes, shared);
        shared.and(volumes.map_err(|error| Cause::from(error.cause()).caused_by(&error)))
    }

    /// Returns whether a policy is enforced.
    pub(crate) async fn apply_network(&self, changes: &v1::ServiceChanges) -> Result<bool, NetworkError> {
        if let Some(network) = self.firewall.network().await? {
            network.apply_changes(changes).await?;
        }
        Ok(self.firewall.namespace().is_some() || self.runtime.apply_network(changes).await)
    }

    pub(super) fn target(&self, spec: &PodSpec) -> Target {
        Target { ip: spec.ip.clone(), dialer: self.firewall.dialer(spec.host_network) }
    }

    pub(super) async fn unapplied(&self, spec: Arc<PodSpec>, container: Container) -> Vec<String> {
        let cache = Vec::from_iter(self.volumes.cache_problem());
        [cache, self.firewall.unreachable_ports(&container), self.runtime.unapplied(spec, container).await].concat()
    }

    /// What the pod has used up. A disk that the DaemonSets beside it have filled is not its doing.
    pub(super) async fn exhausted(self: Arc<Self>, failed: Option<&RunId>) -> Option<Resource> {
        match self.runtime.exhausted(failed).await? {
            Resource::EphemeralStorage => {
                blocking(move || eviction::has_filled_disk(&self.state_dir)).await.then_some(Resource::EphemeralStorage)
            }
            other => Some(other),
        }
    }

    pub(super) async fn inspect_resources(self: Arc<Self>, spec: Arc<PodSpec>, live: Vec<RunId>) -> Outcome {
        let exhausted = self.clone().exhausted(None).await;
        blocking(move || {
            let free = rustix::fs::statvfs(&self.state_dir).map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize));
            let full = free.is_ok_and(|free| free < LEAST_FREE_BYTES);
            let dirs = |id| [self.runtime.disk_dir(id), self.runtime.log_dir(id)];
            let runs = live.iter().map(|id| (id.container.clone(), dirs(id))).collect();
            let over_limit = (self.volumes.over_limit(&spec))
                .or_else(|| eviction::over_limit(&spec, &runs, &self.volumes.empty_dirs_on_disk(&spec)));
            Outcome::Inspected { disk_full: full, over_limit, exhausted }
        })
        .await
    }

    pub(super) async fn grow_volumes(self: Arc<Self>, spec: Arc<PodSpec>) -> Outcome {
        Outcome::VolumesGrown(blocking(move || self.volumes.grow(&spec)).await)
    }

    /// Awaits `before_pull` if the registry has to be asked.
    pub(super) async fn find_image(&self, request: &v1::Image, before_pull: impl Future) -> Result<Image, Cause> {
        let Some(images) = &self.images else { return Ok(Image::Unneeded) };
        if let Some(image) = images.present(request).map_err(|error| Cause::from(error.cause()).caused_by(&error))? {
            return Ok(Image::Present(image));
        }
        before_pull.await;
        let began = Instant::now();
        let image = images.pull(request).await.map_err(|error| Cause {
            image_bytes: error.unfitting_bytes().unwrap_or(0),
            ..Cause::from(error.cause()).caused_by(&error)
        })?;
        Ok(Image::Pulled(image, began.elapsed()))
    }

    pub(super) async fn read_env_files(self: Arc<Self>, spec: Arc<PodSpec>, name: String) -> Outcome {
        blocking(move || {
            let keys = container(&spec, &name).map_or(&[][..], |container| &container.env_file_keys);
            Outcome::EnvFilesRead { values: self.volumes.env_file_values(&spec, keys), container: name }
        })
        .await
    }

    pub(super) async fn start(
        self: Arc<Self>,
        id: RunId,
        pod: Arc<PodSpec>,
        container: Container,
        Images { root: image, volumes }: Images,
        target: Option<RunId>,
    ) -> Result<Arc<dyn Run>, StartFailure> {
        let (host, spec, mounter) = (self.clone(), pod.clone(), container.clone());
        let mounts = blocking(move || host.volumes.mounts(&spec, &mounter, &volumes)).await;
        let mounts = mounts.map_err(|error| StartFailure::Wait(Cause::from(error.cause()).caused_by(&error)))?;
        let (hosts_file, resolv_conf) = (Some(self.volumes.hosts_file()), Some(self.volumes.resolv_conf()));
        let image = RunImage { layers: image.layers.clone(), config: image.config.clone() };
        let request = StartRequest { id, pod, container, image, mounts, hosts_file, resolv_conf, target, debugs: None };
        self.runtime.start(request).await.map_err(|error| match error {
            Error::Start(message) => StartFailure::Command(message),
            Error::Config(message) => StartFailure::Wait(Cause::new("CreateContainerConfigError", message)),
            other => StartFailure::Wait(Cause::new("CreateContainerError", error_chain(&other)).caused_by(&other)),
        })
    }

    pub(super) fn started(&self, id: &RunId, run: &dyn Run) -> Outcome {
        let container_id = format!("{}://{}", self.runtime.name(), run.container_id());
        Outcome::Started { container: id.container.clone(), container_id, at: run.started_at() }
    }

    pub(super) async fn await_end(&self, id: &RunId, run: &dyn Run, spec: &PodSpec) -> End {
        let exit = run.wait().await;
        if exit.lost {
            return End::lost(exit.finished_at);
        }
        // Whoever sees the pod gone may take a snapshot, and a finished job's instance may be lost.
        let has_ebs = spec.volumes.iter().any(|it| matches!(it.source, Some(v1::volume::Source::Ebs(_))));
        if has_ebs && let Err(error) = blocking(self.volumes.flush()).await {
            tracing::warn!(%error, "a volume was not written out");
        }
        let mut message = run.termination_message().await;
        let from_log = container(spec, &id.container).is_some_and(|container| container.termination_message_from_log);
        if from_log && message.is_empty() && exit.code != 0 {
            message = logs::last_lines(self.runtime.log_dir(id), FALLBACK_LINES, FALLBACK_BYTES).await;
        }
        let reason = match exit.code {
            _ if exit.oom_killed => "OOMKilled",
            0 => "Completed",
            _ => "Error",
        };
        let pod_peak_memory_bytes = self.runtime.pod_peak_memory_bytes().await;
        End {
            exit_code: exit.code,
            reason: reason.into(),
            message,
            finished_at: exit.finished_at,
            pod_peak_memory_bytes,
        }
    }
}
