//! Owners, modes, times and extended attributes, and the marks that overlayfs reads.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, fchown, lchown};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, Timespec, Timestamps, XattrFlags, futimens, lgetxattr, lsetxattr, utimensat};
use rustix::io::Errno;

use super::archive::Entry;
use crate::image::error::invalid;
use crate::privilege::{lacks_privilege, needs_userxattr};

const EPOCH: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

#[derive(Debug)]
pub(super) struct Attributes {
    user: u32,
    group: u32,
    mode: u32,
    pub(super) modified: Timespec,
    extended: Vec<(OsString, Vec<u8>)>,
}

impl Attributes {
    /// For a directory that no layer describes.
    pub(super) const PLAIN_DIR: Self = Self { user: 0, group: 0, mode: 0o755, modified: EPOCH, extended: Vec::new() };

    pub(super) fn of_entry(entry: &Entry) -> io::Result<Self> {
        let id = |id: i64| {
            u32::try_from(id).ok().filter(|id| *id != u32::MAX).ok_or_else(|| invalid("its owner is out of range"))
        };
        // These would steer overlayfs or the machine's own security labels.
        let is_reserved = |name: &[u8]| {
            [&b"trusted."[..], b"user.overlay.", b"security.selinux"].iter().any(|it| name.starts_with(it))
        };
        let kept = entry.extended_attributes.iter().filter(|(name, _)| !is_reserved(name));
        let extended = kept.map(|(name, value)| (OsStr::from_bytes(name).to_owned(), value.clone())).collect();
        // As under containerd, a time that does not fit nanoseconds since 1970 becomes that year's start.
        let modified = match entry.modified {
            (seconds @ 0..=9_223_372_035, nanos) => Timespec { tv_sec: seconds, tv_nsec: nanos.into() },
            _ => EPOCH,
        };
        Ok(Self { user: id(entry.user)?, group: id(entry.group)?, mode: entry.mode, modified, extended })
    }

    pub(super) fn of_dir(found: &Metadata) -> Self {
        let (user, group, mode) = (found.uid(), found.gid(), found.mode() & 0o7777);
        let modified = Timespec { tv_sec: found.mtime(), tv_nsec: found.mtime_nsec() };
        Self { user, group, mode, modified, extended: Vec::new() }
    }

    /// The same for a file that is open, which spares the kernel three walks along its path.
    pub(super) fn apply_to_open(&self, file: &File, path: &Path) -> io::Result<()> {
        if !self.extended.is_empty() || fchown(file, Some(self.user), Some(self.group)).is_err() {
            return self.apply(path, false);
        }
        file.set_permissions(Permissions::from_mode(self.mode))?;
        Ok(futimens(file, &Timestamps { last_access: self.modified, last_modification: self.modified })?)
    }

    /// In this order, because a change of owner clears setuid bits and file capabilities.
    pub(super) fn apply(&self, path: &Path, is_symlink: bool) -> io::Result<()> {
        let mode = match lchown(path, Some(self.user), Some(self.group)) {
            Ok(()) => self.mode,
            // The file stays ours, and must not lend our identity in place of its owner's.
            Err(error) if lacks_privilege(&error) => self.mode & !0o6000,
            Err(error) => return Err(error),
        };
        for (name, value) in &self.extended {
            match lsetxattr(path, name, value, XattrFlags::empty()) {
                // Not every file system, nor every kind of file, takes every attribute.
                Ok(()) | Err(Errno::NOTSUP | Errno::PERM) => {}
                Err(error) if lacks_privilege(&error.into()) => {}
                Err(error) => return Err(error.into()),
            }
        }
        if !is_symlink {
            fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
        set_time(path, self.modified)
    }
}

pub(super) fn set_time(path: &Path, time: Timespec) -> io::Result<()> {
    Ok(utimensat(CWD, path, &Timestamps { last_access: time, last_modification: time }, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn opaque_attribute() -> &'static str {
    if needs_userxattr() { "user.overlay.opaque" } else { "trusted.overlay.opaque" }
}

/// Hides what lower layers have in this directory.
pub(super) fn make_opaque(dir: &Path) -> io::Result<()> {
    Ok(lsetxattr(dir, opaque_attribute(), b"y", XattrFlags::empty())?)
}

pub(super) fn is_opaque(dir: &Path) -> bool {
    lgetxattr(dir, opaque_attribute(), &mut [0_u8; 1][..]).is_ok()
}

pub(super) fn make_whiteout(path: &Path) -> io::Result<()> {
    make_node(path, FileType::CharacterDevice, (0, 0))
}

pub(super) fn is_whiteout(found: &Metadata) -> bool {
    found.file_type().is_char_device() && found.rdev() == 0
}

/// Makes a device or a FIFO. Returns false if that is not allowed here, where a device could not be opened anyway.
pub(super) fn make_special(path: &Path, kind: FileType, device: (u32, u32)) -> io::Result<bool> {
    match make_node(path, kind, device) {
        Err(error) if lacks_privilege(&error) => Ok(false),
        made => made.map(|()| true),
    }
}

#[cfg(target_os = "linux")]
fn make_node(path: &Path, kind: FileType, (major, minor): (u32, u32)) -> io::Result<()> {
    Ok(rustix::fs::mknodat(CWD, path, kind, rustix::fs::Mode::empty(), rustix::fs::makedev(major, minor))?)
}

#[cfg(not(target_os = "linux"))]
fn make_node(_: &Path, _: FileType, _: (u32, u32)) -> io::Result<()> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "images need Linux"))
}
