//! The mount calls, which only Linux has.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

#[cfg(not(target_os = "linux"))]
pub(super) use elsewhere::{ensure_overlay, ensure_tmpfs, pin, sync_file_system, unmount_all};
#[cfg(target_os = "linux")]
pub(super) use linux::{ensure_overlay, ensure_tmpfs, pin, sync_file_system, unmount_all};

/// How volumes are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Backing {
    /// With tmpfs and bind mounts, which need Linux.
    Mounts,
    /// As plain directories, for processes that see the whole machine anyway. Sub-paths are checked but not pinned.
    #[default]
    Directories,
}

pub(super) fn is_mounted(dir: &Path) -> io::Result<bool> {
    Ok(fs::metadata(dir)?.dev() != fs::metadata(dir.parent().unwrap_or(dir))?.dev())
}

#[cfg(target_os = "linux")]
mod linux {
    use std::ffi::CString;
    use std::fs::{self, File};
    use std::io;
    use std::os::fd::AsRawFd;
    use std::path::{Path, PathBuf};

    use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};

    use super::is_mounted;

    /// Mounts a tmpfs on the directory unless something is mounted there.
    pub(crate) fn ensure_tmpfs(dir: &Path, options: &str) -> io::Result<()> {
        if is_mounted(dir)? {
            return Ok(());
        }
        Ok(mount("tmpfs", dir, "tmpfs", MountFlags::empty(), &*CString::new(options)?)?)
    }

    /// Shows the layers, read-only, in the directory unless something is mounted there.
    pub(crate) fn ensure_overlay(dir: &Path, layers: &[PathBuf]) -> io::Result<()> {
        if is_mounted(dir)? {
            return Ok(());
        }
        // The empty directory itself serves as the second layer that overlayfs needs.
        crate::overlay::mount(&[&[dir.to_owned()], layers].concat(), None, dir)
    }

    /// Fails if something still uses the mount.
    pub(crate) fn unmount_all(place: &Path) -> io::Result<()> {
        loop {
            match unmount(place, UnmountFlags::NOFOLLOW) {
                Ok(()) => {}
                Err(rustix::io::Errno::INVAL) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    pub(crate) fn sync_file_system(place: &Path) -> io::Result<()> {
        Ok(rustix::fs::syncfs(File::open(place)?)?)
    }

    /// Makes `place` show the very file or directory that is open, whatever becomes of the path that led to it.
    pub(crate) fn pin(file: &File, place: &Path) -> io::Result<()> {
        while unmount(place, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
        // Never recursive: if a mount has stayed, this must fail and not empty the volume.
        match fs::symlink_metadata(place) {
            Ok(found) if found.is_dir() => fs::remove_dir(place)?,
            Ok(_) => fs::remove_file(place)?,
            Err(_) => {}
        }
        if file.metadata()?.is_dir() {
            fs::create_dir(place)?;
        } else {
            File::create_new(place)?;
        }
        Ok(mount_bind(format!("/proc/self/fd/{}", file.as_raw_fd()), place)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod elsewhere {
    use std::fs::File;
    use std::io;
    use std::path::{Path, PathBuf};

    pub(crate) fn ensure_overlay(_: &Path, _: &[PathBuf]) -> io::Result<()> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "overlayfs needs Linux"))
    }

    pub(crate) fn ensure_tmpfs(_: &Path, _: &str) -> io::Result<()> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "tmpfs needs Linux"))
    }

    pub(crate) fn unmount_all(_: &Path) -> io::Result<()> {
        Ok(())
    }

    pub(crate) fn sync_file_system(_: &Path) -> io::Result<()> {
        Ok(())
    }

    pub(crate) fn pin(_: &File, _: &Path) -> io::Result<()> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "bind mounts need Linux"))
    }
}
