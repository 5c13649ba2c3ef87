//! EBS and NFS volumes, which outlive the instance.
//!
//! Below one directory in memory, `mounts/KEY` is where a file system is mounted, `devices/ID` links to a device that
//! was put to use, `ready/KEY` holds the size that was last set up, and `released` ends all use.

mod blank;
mod cache;
mod device;
mod file_system;
mod nfs;
mod ownership;
mod programs;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use vm_agent_proto::v1::volume::Source;
use vm_agent_proto::v1::{EbsVolume, NfsVolume, PodSpec};

pub(super) use self::cache::Cache;
use super::access::{invalid, make_dirs};
use super::mounting;
use crate::dns_label::is_dns_label;

const NFS_PREFIX: &str = "nfs.";

pub(super) struct Persistent {
    dir: PathBuf,
    devices: device::Devices,
}

impl Persistent {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, devices: device::Devices::of_instance() }
    }

    /// Its device, or else where it is mounted. Two volumes of a pod may share one claim.
    pub fn ebs_path(&self, volume: &EbsVolume) -> io::Result<PathBuf> {
        Ok(self.dir.join(if volume.raw { "devices" } else { "mounts" }).join(key(volume)?))
    }

    pub fn nfs_path(&self, name: &str) -> PathBuf {
        self.dir.join("mounts").join(format!("{NFS_PREFIX}{name}"))
    }

    pub fn is_set_up(&self, volume: &EbsVolume) -> bool {
        self.ready_file(volume).is_ok_and(|file| file.exists())
    }

    pub fn set_up_ebs(&self, volume: &EbsVolume, spec: &PodSpec) -> io::Result<()> {
        self.prepare()?;
        if self.is_set_up(volume) {
            return Ok(());
        }
        let (device, link) = (self.devices.find(&volume.id, volume.partition)?, self.device_link(volume)?);
        if fs::read_link(&link).ok().as_ref() != Some(&device) {
            let _ = fs::remove_file(&link);
            symlink(&device, &link)?;
        }
        if !volume.raw {
            let (target, read_only) = (self.ebs_path(volume)?, is_only_read(volume, spec));
            make_dirs(&target)?;
            if !mounting::is_mounted(&target)? {
                file_system::mount(&device, &target, volume, read_only)?;
            }
            if let Some(group) = spec.fs_group.filter(|_| !read_only) {
                ownership::give_to_group(&target, group, volume.chown_on_root_mismatch)?;
            }
        }
        fs::write(self.ready_file(volume)?, "")?;
        // One from a smaller snapshot has its room from the start. A failure is reported by the next inspection.
        let _ = self.grow(volume, spec);
        Ok(())
    }

    pub fn set_up_nfs(&self, name: &str, volume: &NfsVolume) -> io::Result<()> {
        self.prepare()?;
        // A look at the mount would hang for as long as its server is away.
        let (target, ready) = (self.nfs_path(name), self.dir.join("ready").join(format!("{NFS_PREFIX}{name}")));
        if ready.exists() {
            return Ok(());
        }
        make_dirs(&target)?;
        if !mounting::is_mounted(&target)? {
            nfs::mount(volume, &target)?;
        }
        fs::write(ready, "")
    }

    /// Has the file system fill its device, and returns the size of that. `None` if the volume cannot be grown now.
    pub fn grow(&self, volume: &EbsVolume, spec: &PodSpec) -> io::Result<Option<u64>> {
        if !self.is_set_up(volume) || self.is_released() || is_only_read(volume, spec) && !volume.raw {
            return Ok(None);
        }
        let (device, ready) = (fs::read_link(self.device_link(volume)?)?, self.ready_file(volume)?);
        let size = device::size(&File::open(&device)?)?;
        if !volume.raw && fs::read_to_string(&ready)? != size.to_string() {
            file_system::grow(&device, &self.ebs_path(volume)?)?;
            fs::write(ready, size.to_string())?;
        }
        Ok(Some(size))
    }

    /// Succeeds only if all that was written has reached the volumes, and nothing has one mounted any more.
    pub fn release(&self) -> io::Result<()> {
        make_dirs(&self.dir)?;
        fs::write(self.dir.join("released"), "")?;
        // EBS first, since an NFS server may be away.
        let (nfs, ebs) = self.mounts()?;
        ebs.iter().try_for_each(|target| mounting::unmount_all(target))?;
        // This takes them from a DaemonSet's pod too, which may have mounted the instance's whole tree.
        ebs.iter().for_each(|target| drop(fs::remove_dir(target)));
        entries(&self.dir.join("devices"))?.iter().try_for_each(|device| device::flush_unused(device))?;
        nfs.iter().try_for_each(|target| mounting::unmount_all(target))
    }

    /// NFS needs none of this: it writes a file out when that is closed.
    pub fn flush(&self) -> io::Result<()> {
        self.mounts()?.1.iter().try_for_each(|target| mounting::sync_file_system(target))?;
        entries(&self.dir.join("devices"))?.iter().try_for_each(|device| File::open(device)?.sync_all())
    }

    /// Those of NFS, and those of EBS.
    fn mounts(&self) -> io::Result<(Vec<PathBuf>, Vec<PathBuf>)> {
        let is_nfs = |path: &PathBuf| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(NFS_PREFIX));
        Ok(entries(&self.dir.join("mounts"))?.into_iter().partition(is_nfs))
    }

    fn prepare(&self) -> io::Result<()> {
        if self.is_released() {
            return Err(invalid("the pod's volumes have been released"));
        }
        ["devices", "ready"].iter().try_for_each(|name| make_dirs(&self.dir.join(name)))
    }

    fn is_released(&self) -> bool {
        self.dir.join("released").exists()
    }

    fn device_link(&self, volume: &EbsVolume) -> io::Result<PathBuf> {
        Ok(self.dir.join("devices").join(key(volume)?))
    }

    fn ready_file(&self, volume: &EbsVolume) -> io::Result<PathBuf> {
        Ok(self.dir.join("ready").join(key(volume)?))
    }
}

pub(super) fn entries(dir: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed?.map(|entry| Ok(entry?.path())).collect(),
    }
}

fn key(volume: &EbsVolume) -> io::Result<String> {
    if !is_dns_label(&volume.id) {
        return Err(invalid("its id is not that of a volume"));
    }
    Ok(format!("{}.{}", volume.id, volume.partition))
}

fn is_only_read(volume: &EbsVolume, spec: &PodSpec) -> bool {
    let writes = |source: &Source| matches!(source, Source::Ebs(other) if other.id == volume.id && !other.read_only);
    !spec.volumes.iter().filter_map(|it| it.source.as_ref()).any(writes)
}
