//! The `container` runtime: images under `runc`.

mod allocatable;
mod capabilities;
mod cdi;
mod cgroup;
mod cgroup_usage;
mod host;
mod inputs;
mod mounts;
mod namespaces;
pub(super) mod pause;
mod rootfs;
mod seccomp;
mod spec;
mod user;

use std::path::Path;
use std::{fs, io};

use vm_agent_proto::v1::{Container, PodSpec};

use self::cgroup::Cgroups;
use self::host::HostAccess;
use self::inputs::{Inputs, PidNamespace};
use self::namespaces::PodNamespaces;
use self::rootfs::Root;
use super::api::{Error, Resource, RunId, StartRequest, Usage};
use super::backend::{Backend, is_limited};
use super::files::{self, RunFiles};
use super::invocation::{self, Invocation};
use super::os::run_to_success;
use super::plan::Launcher;
use super::process;
use super::runc::Runc;
use super::settings::Settings;

pub(super) struct Containers {
    settings: Settings,
    host: HostAccess,
    /// `None` in a user namespace, where they are not ours to use.
    cgroups: Option<Cgroups>,
    namespaces: PodNamespaces,
}

impl Containers {
    pub fn new(settings: Settings) -> Result<Self, Error> {
        let host = HostAccess::inspect().map_err(Error::io("inspect this process"))?;
        let cgroups = (!host.user_namespace).then(|| Cgroups::find(&settings.cgroup_parent));
        let cgroups = cgroups.transpose().map_err(Error::io("find the cgroups"))?;
        if cgroups.is_none() {
            tracing::warn!("in a user namespace: CPU and memory limits are not enforced, and only mapped ids can run");
        }
        Ok(Self {
            namespaces: PodNamespaces::new(settings.run_dir.join("pod"), settings.network_namespace.clone()),
            settings,
            host,
            cgroups,
        })
    }

    fn runc(&self, id: &RunId) -> Runc {
        Runc {
            program: self.settings.runc.clone(),
            state_dir: self.settings.run_dir.join("runc"),
            id: id.to_string(),
            rootless: self.host.user_namespace,
            owns_pid_namespace: true,
            oom_counter: self.cgroups.as_ref().map(|cgroups| cgroups.oom_counter(id)),
            monitor_cgroups: self.cgroups.as_ref().map(Cgroups::monitor_files).unwrap_or_default(),
        }
    }

    /// After a resize. A limit that cannot be lowered yet stays, and each container's own still holds.
    fn follow_pod_limits(&self, pod: &PodSpec) {
        if let Some(Err(error)) = self.cgroups.as_ref().map(|it| it.limit_pod(&pod.resources.unwrap_or_default())) {
            tracing::debug!(%error, "the pod's limits stay as they were");
        }
    }

    fn pid_namespace(&self, request: &StartRequest) -> Result<PidNamespace, Error> {
        if request.pod.host_pid {
            return Ok(PidNamespace::Host);
        }
        if request.pod.share_process_namespace {
            return Ok(PidNamespace::Joined(self.namespaces.pid.clone()));
        }
        let Some(target) = &request.target else { return Ok(PidNamespace::Own) };
        let files = RunFiles::new(&self.settings, target);
        match files::read_record::<u32>(&files.pid_record()) {
            Ok(Some(pid)) if files.recorded_exit().is_none() => {
                Ok(PidNamespace::Joined(format!("/proc/{pid}/ns/pid").into()))
            }
            _ => Err(Error::Create(format!("the target container {} is not running", target.container))),
        }
    }
}

impl Backend for Containers {
    fn name(&self) -> &'static str {
        "runc"
    }

    fn uses_images(&self) -> bool {
        true
    }

    fn prepare_pod(&self, pod: &PodSpec) -> Result<(), Error> {
        if let Some(cgroups) = &self.cgroups {
            cgroups.prepare(&pod.resources.unwrap_or_default()).map_err(Error::io("set up the pod's cgroup"))?;
        }
        let monitor_cgroups = self.cgroups.as_ref().map(Cgroups::monitor_files).unwrap_or_default();
        self.namespaces.prepare(pod, &self.settings.helper, &monitor_cgroups)
    }

    fn prepare_run(&self, request: &StartRequest, files: &RunFiles) -> Result<Launcher, Error> {
        let StartRequest { id, pod, container, image, .. } = request;
        let security = container.security.clone().unwrap_or_default();
        let image_user = image.config.user().as_deref().unwrap_or_default();
        invocation::check_non_root(pod, container, image_user)?;

        let earlier = request.debugs.as_ref().map(|id| RunFiles::new(&self.settings, id));
        let root =
            Root::mount(&image.layers, files, earlier.as_ref()).map_err(Error::io("mount the container's root"))?;
        let user = user::resolve(&security, image_user, &root.read("etc/passwd"), &root.read("etc/group"))?;
        let user = self.host.admit(user)?;
        let gpus = cdi::gpu_edits(&self.settings.cdi_dirs, pod, container, &user)?;
        let image_volumes =
            root.copy_volumes(request, files, earlier.as_ref()).map_err(Error::io("copy the image's volumes"))?;
        let inputs = Inputs {
            request,
            invocation: Invocation::new(pod, container, &image.config, &user)?,
            user,
            host: &self.host,
            cgroup: self.cgroups.as_ref().map(|cgroups| cgroups.placement(id)),
            oom_score_adj: self.settings.oom_score_adj.max(self.host.oom_score_adj),
            namespaces: &self.namespaces,
            files,
            pid_namespace: self.pid_namespace(request)?,
            image_volumes,
            seccomp: seccomp::profile(&security, &self.settings.seccomp_dir)?,
            devices: if security.privileged { host::devices(Path::new("/dev")) } else { Vec::new() },
            volume_devices: host::volume_devices(&request.mounts).map_err(Error::io("find a volume's device"))?,
            gpus,
            capabilities: capabilities::resolve(&security, self.host.capabilities)?,
            security,
        };
        let config = spec::config_json(&inputs).map_err(|error| Error::Create(error.to_string()))?;
        fs::write(files.bundle.join("config.json"), config).map_err(Error::io("write the OCI spec"))?;
        self.follow_pod_limits(pod);
        Ok(Launcher::Runc(Runc {
            owns_pid_namespace: matches!(inputs.pid_namespace, PidNamespace::Own),
            ..self.runc(id)
        }))
    }

    fn resize(&self, id: &RunId, pod: &PodSpec, container: &Container) -> Result<(), Error> {
        let Some(cgroups) = &self.cgroups else { return Ok(()) };
        let wanted = container.resources.unwrap_or_default();
        let limit = wanted.memory_limit_bytes;
        let used = cgroups.usage(id).map_err(Error::io("read the container's usage"))?.memory_working_set_bytes;
        if (1..=used).contains(&limit) {
            return Err(Error::Config(format!("the memory limit of {limit} bytes is below what the container uses")));
        }
        let file = RunFiles::new(&self.settings, id).bundle.join("resources.json");
        let update = || {
            fs::write(&file, serde_json::to_vec(&cgroups.placement(id).resources(&wanted))?)?;
            run_to_success(&mut self.runc(id).update_command(&file))
        };
        // The pod's limits must rise before the container's, and can fall only after them.
        self.follow_pod_limits(pod);
        update().map_err(Error::io("update the container's cgroup"))?;
        self.follow_pod_limits(pod);
        Ok(())
    }

    fn unapplied(&self, pod: &PodSpec, container: &Container) -> Vec<String> {
        let limits = (self.cgroups.is_none() && is_limited(pod, container))
            .then(|| "CPU and memory limits are not enforced, because the agent runs in a user namespace".to_owned());
        limits.into_iter().collect()
    }

    fn clean_up(&self, id: &RunId, files: &RunFiles) -> io::Result<()> {
        let runc = self.runc(id);
        let state = runc.state_dir.join(&runc.id);
        if state.exists() {
            let status = runc.delete_command().status()?;
            if state.exists() {
                return Err(io::Error::other(format!("runc delete ended with {status}")));
            }
        }
        files.discard_root()
    }

    fn usage(&self, id: &RunId, files: &RunFiles) -> io::Result<Usage> {
        self.cgroups.as_ref().map_or_else(|| process::table::usage(files), |cgroups| cgroups.usage(id))
    }

    fn pod_cpu_nanos(&self) -> Option<u64> {
        self.cgroups.as_ref()?.cpu_nanos("pod").ok()
    }

    fn pod_peak_memory_bytes(&self) -> Option<u64> {
        self.cgroups.as_ref()?.pod_peak_memory_bytes()
    }

    fn exhausted(&self, after_failure: bool) -> Option<Resource> {
        self.cgroups.as_ref()?.exhausted(after_failure)
    }

    fn release_pod(&self) -> Result<(), Error> {
        self.namespaces.release().map_err(Error::io("remove the pod's namespaces"))?;
        self.cgroups.iter().for_each(Cgroups::remove);
        Ok(())
    }
}
