//! The pod's volumes, hosts file and resolver settings.
//!
//! All state is in the file system, so every call can be repeated, also by a restarted agent. The calls block.

mod access;
mod empty_dir;
mod env_file;
mod etc_files;
mod files;
mod host_path;
mod mount_points;
mod mounting;
mod persistent;
mod resolver;
mod sub_path;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use vm_agent_proto::v1::env_file_value::Outcome;
use vm_agent_proto::v1::volume::Source;
use vm_agent_proto::v1::{Cause, Container, EnvFileKey, EnvFileValue, Files, Mount, PodSpec, Volume, VolumeUsage};

use self::access::{invalid, make_dirs};
pub(crate) use self::mounting::Backing;
use self::persistent::{Cache, Persistent};
use self::sub_path::Missing;
use crate::disk_use;
use crate::dns_label::is_dns_label;
use crate::error_chain::error_chain;
use crate::image::LocalImage;
use crate::quantity::quantity;
use crate::runtime::HostMount;

/// Of all the values that one container reads from files. They travel in the pod's status.
const MAX_ENV_FILE_BYTES: usize = 128 << 10;

#[derive(Debug, thiserror::Error)]
pub(crate) enum VolumeError {
    #[error("{}", .0.message)]
    Unavailable(Cause),
    #[error("MountVolume.SetUp failed for volume {volume:?}")]
    SetUp { volume: String, source: io::Error },
    #[error("cannot write the pod's {file}")]
    PodFile { file: &'static str, source: io::Error },
    #[error("cannot find volume {0:?} to mount into the container")]
    Unknown(String),
    #[error("failed to prepare subPath {path:?} for volumeMount {volume:?}")]
    SubPath { volume: String, path: String, source: io::Error },
}

impl VolumeError {
    pub(crate) fn cause(&self) -> Cause {
        let reason = match self {
            Self::Unavailable(cause) => return cause.clone(),
            Self::SetUp { .. } | Self::PodFile { .. } => "FailedMount",
            Self::Unknown(_) | Self::SubPath { .. } => "CreateContainerConfigError",
        };
        Cause { reason: reason.to_owned(), message: error_chain(self) }
    }
}

pub(crate) struct Volumes {
    disk: PathBuf,
    memory: PathBuf,
    backing: Backing,
    /// Whether volumes are mounted into containers. Plain processes get links, and nothing keeps them from writing.
    for_containers: bool,
    persistent: Persistent,
    cache: Cache,
    writing: Mutex<()>,
    /// Held while usage is read, so that a server that hangs takes up one thread only.
    measuring: Mutex<()>,
}

impl Volumes {
    /// `memory` holds what must not reach a disk. With [`Backing::Directories`] it is the caller who sees to that.
    pub(crate) fn new(disk: &Path, memory: &Path, backing: Backing) -> Self {
        Self {
            disk: disk.to_owned(),
            memory: memory.to_owned(),
            backing,
            for_containers: false,
            persistent: Persistent::new(memory.join("persistent")),
            cache: Cache::new(disk.join("cache")),
            writing: Mutex::new(()),
            measuring: Mutex::new(()),
        }
    }

    pub(crate) fn for_containers(self, for_containers: bool) -> Self {
        Self { for_containers, ..self }
    }

    /// Sets up or updates everything. One volume's failure does not hold up the others; the first is returned.
    pub(crate) fn sync(&self, spec: &PodSpec) -> Result<(), VolumeError> {
        let _guard = self.writing.lock();
        let volumes: Vec<_> = spec.volumes.iter().map(|volume| self.set_up(spec, volume)).collect();
        let hosts = etc_files::write_hosts(&self.hosts_file(), &self.memory, spec);
        let resolv_conf = etc_files::write_resolv_conf(&self.resolv_conf(), &self.memory, spec);
        volumes.into_iter().collect::<Result<(), _>>()?;
        hosts.map_err(|source| VolumeError::PodFile { file: "hosts file", source })?;
        resolv_conf.map_err(|source| VolumeError::PodFile { file: "resolv.conf", source })
    }

    /// Resolves the container's mounts for one run, after [`Self::sync`]. `images` has those of its image volumes.
    pub(crate) fn mounts(
        &self,
        spec: &PodSpec,
        container: &Container,
        images: &BTreeMap<String, Arc<LocalImage>>,
    ) -> Result<Vec<HostMount>, VolumeError> {
        let _guard = self.writing.lock();
        let resolve = |(index, mount): (usize, &Mount)| {
            let unknown = || VolumeError::Unknown(mount.volume.clone());
            let volume = spec.volumes.iter().find(|volume| volume.name == mount.volume).ok_or_else(unknown)?;
            let mut source = self.path(volume).map_err(|error| set_up_error(volume, error))?;
            if let Some(image) = images.get(&volume.name) {
                self.mount_image(&source, image).map_err(|error| set_up_error(volume, error))?;
            }
            if !mount.sub_path.is_empty() {
                source = self.mount_sub_path(&source, &mount.sub_path, container, index).map_err(|source| {
                    VolumeError::SubPath { volume: mount.volume.clone(), path: mount.sub_path.clone(), source }
                })?;
            }
            let is_writable = match &volume.source {
                Some(Source::EmptyDir(_) | Source::HostPath(_)) => true,
                Some(Source::Ebs(ebs)) => !ebs.read_only,
                Some(Source::Nfs(nfs)) => !nfs.read_only,
                _ => false,
            };
            Ok(HostMount { source, mount: Mount { read_only: mount.read_only || !is_writable, ..mount.clone() } })
        };
        container.mounts.iter().enumerate().map(resolve).collect()
    }

    pub(crate) fn env_file_values(&self, spec: &PodSpec, keys: &[EnvFileKey]) -> Vec<EnvFileValue> {
        let mut total = 0;
        let mut read = |wanted: &EnvFileKey| {
            let volume = spec.volumes.iter().find(|volume| volume.name == wanted.volume);
            let volume = self.path(volume.ok_or_else(|| invalid("there is no such volume"))?)?;
            let value = env_file::read(&volume, &wanted.path, &wanted.key)?;
            total += value.as_ref().map_or(0, String::len);
            if total > MAX_ENV_FILE_BYTES {
                return Err(invalid(format!("the container reads more than {MAX_ENV_FILE_BYTES} bytes from files")));
            }
            Ok(value.map(Outcome::Value))
        };
        let failed = |error: io::Error| Some(Outcome::Error(error.to_string()));
        keys.iter().map(|key| EnvFileValue { outcome: read(key).unwrap_or_else(failed) }).collect()
    }

    pub(crate) fn hosts_file(&self) -> PathBuf {
        self.disk.join("hosts")
    }

    pub(crate) fn resolv_conf(&self) -> PathBuf {
        self.disk.join("resolv.conf")
    }

    /// Why the pod is to be evicted, if an emptyDir has outgrown its limit.
    pub(crate) fn over_limit(&self, spec: &PodSpec) -> Option<String> {
        spec.volumes.iter().find_map(|volume| {
            let Some(Source::EmptyDir(settings)) = &volume.source else { return None };
            let limit = settings.size_limit_bytes;
            (limit > 0 && !self.is_cache(volume) && disk_use::used(&self.path(volume).ok()?, limit) > limit).then(
                || format!("Usage of EmptyDir volume {:?} exceeds the limit {:?}. ", volume.name, quantity(limit)),
            )
        })
    }

    pub(crate) fn empty_dirs_on_disk(&self, spec: &PodSpec) -> Vec<PathBuf> {
        let on_disk = |volume: &&Volume| matches!(&volume.source, Some(Source::EmptyDir(settings)) if !settings.memory);
        spec.volumes
            .iter()
            .filter(on_disk)
            .filter(|it| !self.is_cache(it))
            .filter_map(|it| self.path(it).ok())
            .collect()
    }

    /// It has a size of its own, and what earlier pods left there must not get this one evicted.
    fn is_cache(&self, volume: &Volume) -> bool {
        matches!(&volume.source, Some(Source::EmptyDir(settings)) if !settings.memory)
            && self.path(volume).and_then(|path| mounting::is_mounted(&path)).unwrap_or(false)
    }

    pub(crate) fn cache_problem(&self) -> Option<String> {
        self.cache.problem()
    }

    /// Unmounts the cache, and returns whether the pod has had one. No container may run.
    pub(crate) fn release_cache(&self) -> io::Result<bool> {
        let _guard = self.writing.lock();
        self.unpin_sub_paths()?;
        self.cache.release(&persistent::entries(&self.disk.join("empty"))?)
    }

    /// Grows the file systems whose devices have grown. Returns each EBS volume's size, or why it has not grown.
    pub(crate) fn grow(&self, spec: &PodSpec) -> BTreeMap<String, Result<u64, String>> {
        let grow = |volume: &Volume| {
            let Some(Source::Ebs(ebs)) = &volume.source else { return None };
            let _guard = self.writing.lock();
            let size = self.persistent.grow(ebs, spec).map_err(|error| error.to_string()).transpose()?;
            Some((volume.name.clone(), size))
        };
        spec.volumes.iter().filter_map(grow).collect()
    }

    pub(crate) fn usage(&self, spec: &PodSpec) -> Vec<VolumeUsage> {
        let Some(_guard) = self.measuring.try_lock() else { return Vec::new() };
        let measured = spec.volumes.iter().filter(|it| match &it.source {
            Some(Source::Ebs(ebs)) => !ebs.raw,
            source => matches!(source, Some(Source::Nfs(_))),
        });
        let mounted = |volume| self.path(volume).ok().filter(|path| mounting::is_mounted(path).unwrap_or(false));
        measured.filter_map(|volume| disk_use::of_file_system(&volume.name, &mounted(volume)?)).collect()
    }

    /// The work of writing out what is cached for the EBS volumes.
    pub(crate) fn flush(&self) -> impl FnOnce() -> io::Result<()> + Send + use<> {
        let persistent = Persistent::new(self.memory.join("persistent"));
        move || persistent.flush()
    }

    /// Unmounts the persistent volumes for good. No container may run.
    pub(crate) fn release(&self) -> io::Result<()> {
        let _guard = self.writing.lock();
        self.unpin_sub_paths()?;
        self.persistent.release()
    }

    fn unpin_sub_paths(&self) -> io::Result<()> {
        for container in persistent::entries(&self.sub_paths_dir())? {
            persistent::entries(&container)?.iter().try_for_each(|pin| mounting::unmount_all(pin))?;
        }
        Ok(())
    }

    fn sub_paths_dir(&self) -> PathBuf {
        self.memory.join("sub-paths")
    }

    fn path(&self, volume: &Volume) -> io::Result<PathBuf> {
        let name = file_name(&volume.name)?;
        Ok(match &volume.source {
            Some(Source::EmptyDir(settings)) if settings.memory => self.memory.join("empty").join(name),
            Some(Source::EmptyDir(_)) => self.disk.join("empty").join(name),
            Some(Source::Files(_) | Source::Unavailable(_)) => self.files_dir().join(name),
            Some(Source::HostPath(host)) => PathBuf::from(&host.path),
            Some(Source::Image(_)) => self.memory.join("images").join(name),
            Some(Source::Ebs(ebs)) => self.persistent.ebs_path(ebs)?,
            Some(Source::Nfs(_)) => self.persistent.nfs_path(name),
            None => return Err(invalid("this agent does not know its kind")),
        })
    }

    fn files_dir(&self) -> PathBuf {
        self.memory.join("files")
    }

    fn set_up(&self, spec: &PodSpec, volume: &Volume) -> Result<(), VolumeError> {
        let path = self.path(volume).map_err(|error| set_up_error(volume, error))?;
        let done = match &volume.source {
            Some(Source::EmptyDir(settings)) => {
                let is_unfinished = || empty_dir::create_unfinished(&path).map_err(|error| set_up_error(volume, error));
                match &settings.cache {
                    Some(cache) if is_unfinished()? && !self.is_cache(volume) => {
                        if cache.volume_id.is_empty() {
                            let on_its_way = Cause { reason: "ContainerCreating".into(), message: String::new() };
                            return Err(VolumeError::Unavailable(on_its_way));
                        }
                        self.cache.set_up(&path, cache, spec.fs_group)
                    }
                    _ => Ok(()),
                }
                .and_then(|()| empty_dir::set_up(&path, settings, spec, self.backing))
            }
            Some(Source::Files(content)) => self.write_files(&path, &volume.name, content, spec),
            Some(Source::HostPath(host)) => host_path::set_up(host),
            Some(Source::Ebs(_) | Source::Nfs(_)) if self.backing == Backing::Directories => {
                Err(invalid("a persistent volume needs Linux, and an agent that may mount"))
            }
            Some(Source::Ebs(ebs)) => match ebs.waiting.clone().filter(|_| !self.persistent.is_set_up(ebs)) {
                Some(cause) => return Err(VolumeError::Unavailable(cause)),
                None => self.persistent.set_up_ebs(ebs, spec),
            },
            Some(Source::Nfs(nfs)) => self.persistent.set_up_nfs(&volume.name, nfs),
            Some(Source::Unavailable(cause)) if !files::is_written(&path) => {
                return Err(VolumeError::Unavailable(cause.clone()));
            }
            Some(Source::Unavailable(_) | Source::Image(_)) | None => Ok(()),
        };
        done.map_err(|error| set_up_error(volume, error))
    }

    fn write_files(&self, path: &Path, name: &str, content: &Files, spec: &PodSpec) -> io::Result<()> {
        make_dirs(&self.files_dir())?;
        if self.backing == Backing::Mounts {
            mounting::ensure_tmpfs(&self.files_dir(), "mode=711")?;
        }
        let (mode, mount_points) = match self.for_containers {
            true => (content.mode | 0o755, mount_points::within(spec, name)),
            false => (0o755, BTreeSet::new()),
        };
        files::prepare(path, mode, &mount_points, spec.fs_group)?;
        files::write(path, &content.files, spec.fs_group)
    }

    /// It stays for the life of the pod, so that all containers and all their runs see the same files.
    fn mount_image(&self, path: &Path, image: &LocalImage) -> io::Result<()> {
        if !self.for_containers {
            return Err(invalid("an image volume needs the container runtime"));
        }
        make_dirs(path)?;
        mounting::ensure_overlay(path, &image.layers)
    }

    fn mount_sub_path(
        &self,
        volume: &Path,
        sub_path: &str,
        container: &Container,
        index: usize,
    ) -> io::Result<PathBuf> {
        let found = sub_path::open(volume, Path::new(sub_path), Missing::Create)?;
        if self.backing == Backing::Directories {
            return Ok(found.path);
        }
        let dir = self.sub_paths_dir().join(file_name(&container.name)?);
        let pin = dir.join(index.to_string());
        make_dirs(&dir)?;
        mounting::pin(&found.file, &pin)?;
        Ok(pin)
    }
}

fn set_up_error(volume: &Volume, source: io::Error) -> VolumeError {
    VolumeError::SetUp { volume: volume.name.clone(), source }
}

fn file_name(name: &str) -> io::Result<&str> {
    if is_dns_label(name) { Ok(name) } else { Err(invalid(format!("the name {name:?} is not a DNS label"))) }
}
