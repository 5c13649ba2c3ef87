//! The `process` runtime: a container's command runs directly on the host, in a session of its own.
//!
//! Nothing is isolated. Volumes appear as symbolic links, so `readOnly` is not enforced; the host's name,
//! `/etc/hosts` and resolver apply; and the instance is the only bound on CPU and memory.

mod links;
pub(super) mod table;
mod unapplied;
mod user;

use std::path::Path;
use std::{fs, io};

use oci_spec::image::Config;
use vm_agent_proto::v1::{Container, PodSpec, Seccomp, Security};

use self::links::Links;
use super::api::{Error, Resource, RunId, StartRequest, Usage};
use super::backend::Backend;
use super::files::RunFiles;
use super::invocation::{self, Invocation};
use super::plan::{HostCommand, Launcher};
use super::settings::Settings;

/// Names the run's termination message file, since containers that give the same path cannot all have it.
const TERMINATION_VARIABLE: &str = "SOLOPOD_TERMINATION_MESSAGE_PATH";

pub(super) struct Processes {
    links: parking_lot::Mutex<Links>,
}

impl Processes {
    pub fn new(settings: &Settings) -> Self {
        Self { links: Links { record: settings.state_dir.join("links.json") }.into() }
    }

    fn link_volumes(&self, request: &StartRequest, files: &RunFiles) -> Result<(), Error> {
        let links = self.links.lock();
        let mut mounts: Vec<_> =
            request.mounts.iter().map(|mount| (invocation::absolute(&mount.mount.path), &mount.source)).collect();
        mounts.sort();
        for (path, source) in mounts {
            links
                .place(Path::new(&path), source, &request.id.container)
                .map_err(|error| Error::Create(format!("cannot make a volume appear at {path}: {error}")))?;
        }
        let path = &request.container.termination_message_path;
        // It passes to the container that started last. On macOS nothing can be put in `/dev`, where it usually is.
        if !path.is_empty()
            && let Err(error) = links.place(Path::new(&invocation::absolute(path)), &files.termination_message(), "")
        {
            tracing::info!(path, %error, "the termination message file is only at ${TERMINATION_VARIABLE}");
        }
        Ok(())
    }
}

/// A protection that the pod asks for and a plain process cannot have.
fn unsupported(security: &Security, uid: u32) -> Option<&'static str> {
    let capabilities = if uid == 0 { &security.drop_capabilities } else { &security.add_capabilities };
    [
        (security.read_only_root, "readOnlyRootFilesystem"),
        (security.seccomp() != Seccomp::Unconfined, "seccompProfile"),
        (!capabilities.is_empty(), "capabilities"),
        (security.no_new_privileges && !cfg!(target_os = "linux"), "allowPrivilegeEscalation: false"),
    ]
    .into_iter()
    .find_map(|(asked, field)| asked.then_some(field))
}

fn has_gpu_driver() -> bool {
    ["nvidia", "amdgpu", "neuron"].iter().any(|module| Path::new("/sys/module").join(module).exists())
}

impl Backend for Processes {
    fn name(&self) -> &'static str {
        "process"
    }

    fn uses_images(&self) -> bool {
        false
    }

    fn prepare_pod(&self, pod: &PodSpec) -> Result<(), Error> {
        if pod.sysctls.is_empty() {
            return Ok(());
        }
        Err(Error::Config("the process runtime does not support sysctls".into()))
    }

    fn prepare_run(&self, request: &StartRequest, files: &RunFiles) -> Result<Launcher, Error> {
        let StartRequest { pod, container, .. } = request;
        if container.command.is_empty() {
            return Err(Error::Config("the process runtime uses no image, so the container needs a command".into()));
        }
        let security = container.security.clone().unwrap_or_default();
        invocation::check_non_root(pod, container, &rustix::process::geteuid().as_raw().to_string())?;
        let (user, switch) = user::resolve(&security)?;
        if let Some(field) = unsupported(&security, user.uid) {
            return Err(Error::Config(format!("the process runtime does not support {field}")));
        }
        if container.resources.is_some_and(|resources| resources.gpus > 0) && !has_gpu_driver() {
            return Err(Error::Create("the container asks for a GPU, and the instance has no driver for one".into()));
        }
        let mut invocation = Invocation::new(pod, container, &Config::default(), &user)?;
        invocation.env.insert(TERMINATION_VARIABLE.into(), files.termination_message().display().to_string());
        self.link_volumes(request, files)?;
        let dir = &invocation.working_dir;
        fs::create_dir_all(dir)
            .map_err(|error| Error::Start(format!("cannot create the working directory {dir}: {error}")))?;
        let no_new_privileges = security.no_new_privileges;
        Ok(Launcher::Host(HostCommand { invocation, user: switch.then_some(user), no_new_privileges }))
    }

    fn unapplied(&self, pod: &PodSpec, container: &Container) -> Vec<String> {
        unapplied::warning(pod, container).into_iter().collect()
    }

    /// A plain process has no limits to change.
    fn resize(&self, _: &RunId, _: &PodSpec, _: &Container) -> Result<(), Error> {
        Ok(())
    }

    fn clean_up(&self, _: &RunId, files: &RunFiles) -> io::Result<()> {
        if files.recorded_exit().is_none() {
            table::kill(files)?;
        }
        Ok(())
    }

    fn usage(&self, _: &RunId, files: &RunFiles) -> io::Result<Usage> {
        table::usage(files)
    }

    fn pod_cpu_nanos(&self) -> Option<u64> {
        None
    }

    fn exhausted(&self, _: bool) -> Option<Resource> {
        None
    }

    fn release_pod(&self) -> Result<(), Error> {
        self.links.lock().remove_all().map_err(Error::io("remove the links to the pod's volumes"))
    }
}
