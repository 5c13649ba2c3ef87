//! An `emptyDir` on an EBS volume that holds what an earlier pod left. Nothing on it is worth a failure.
//!
//! In the directory of its records, `used` names the volume once the pod has had it, and `problem` says why it is empty.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use vm_agent_proto::v1::{self, EbsVolume};

use super::super::access::{make_dirs, set_dir_access};
use super::super::mounting;
use super::programs::Program;
use super::{device, file_system};
use crate::files::{ignore_missing, read_if_present};

/// A job that fills its cache fails and saves nothing, so every later one would get the same full snapshot.
const MOST_USED_PERCENT: u64 = 90;

pub(in crate::volumes) struct Cache {
    records: PathBuf,
    devices: device::Devices,
}

impl Cache {
    pub fn new(records: PathBuf) -> Self {
        Self { records, devices: device::Devices::of_instance() }
    }

    /// Mounts it at `path`. If that fails, the caller makes a plain directory.
    pub fn set_up(&self, path: &Path, cache: &v1::Cache, fs_group: Option<u32>) -> io::Result<()> {
        make_dirs(&self.records)?;
        if let Err(error) = self.mount(path, cache, fs_group) {
            mounting::unmount_all(path)?;
            ignore_missing(fs::remove_file(self.records.join("used")))?;
            self.note(&error.to_string())?;
        }
        Ok(())
    }

    fn mount(&self, path: &Path, cache: &v1::Cache, fs_group: Option<u32>) -> io::Result<()> {
        let device = self.devices.find(&cache.volume_id, 0)?;
        let mount_options = ["nosuid", "nodev", "noatime"].map(String::from).into();
        let settings = EbsVolume { fs_type: "ext4".into(), mount_options, ..EbsVolume::default() };
        // After a reboot it holds this pod's own files.
        let is_in_use = self.used()?.is_some();
        let restore = || {
            file_system::mount(&device, path, &settings, false)?;
            file_system::grow(&device, path)?;
            let disk = rustix::fs::statvfs(path)?;
            let is_full = |free: u64, all: u64| free * 100 < all * (100 - MOST_USED_PERCENT);
            if !is_in_use && (is_full(disk.f_bavail, disk.f_blocks) || is_full(disk.f_favail, disk.f_files)) {
                return Err(io::Error::other(format!("its snapshot is over {MOST_USED_PERCENT}% full")));
            }
            Ok(())
        };
        let restored = (cache.is_restored || is_in_use).then(restore);
        if let Some(Err(error)) = &restored {
            mounting::unmount_all(path)?;
            self.note(&error.to_string())?;
        }
        if !matches!(restored, Some(Ok(()))) {
            Program::new("mkfs.ext4").arg("-q").arg("-F").arg("-m0").arg(&device).run()?;
            file_system::mount(&device, path, &settings, false)?;
        }
        // Some programs, such as `git clone`, want an empty directory.
        let _ = fs::remove_dir(path.join("lost+found"));
        set_dir_access(path, fs_group, 0o777)?;
        fs::write(self.records.join("used"), &cache.volume_id)
    }

    fn note(&self, why: &str) -> io::Result<()> {
        fs::write(self.records.join("problem"), format!("The cache is empty: {why}"))
    }

    pub fn problem(&self) -> Option<String> {
        fs::read_to_string(self.records.join("problem")).ok()
    }

    pub fn used(&self) -> io::Result<Option<String>> {
        Ok(read_if_present(&self.records.join("used"))?.map(|id| String::from_utf8_lossy(&id).into_owned()))
    }

    /// Returns whether the pod has had it. Then all that was written has reached the volume.
    pub fn release(&self, empty_dirs: &[PathBuf]) -> io::Result<bool> {
        let Some(id) = self.used()? else { return Ok(false) };
        for path in empty_dirs.iter().filter(|path| mounting::is_mounted(path).unwrap_or(false)) {
            mounting::unmount_all(path)?;
            // This takes it from a DaemonSet's pod too, which may have mounted the instance's whole tree.
            let _ = fs::remove_dir(path);
        }
        device::flush_unused(&self.devices.find(&id, 0)?).map(|()| true)
    }
}
