//! Owners and modes in volumes, and the error for a setting that is not allowed.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, lchown};
use std::path::Path;

pub(super) fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why.into())
}

/// Others may pass through, since plain processes reach their volumes by these paths.
pub(super) fn make_dirs(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o711).create(path)
}

/// An agent that is not the real root may be unable to give files away; then it has no other users either.
pub(super) fn set_access(path: &Path, user: Option<u32>, group: Option<u32>, mode: u32) -> io::Result<()> {
    if user.or(group).is_some() {
        match lchown(path, user, group) {
            Err(error) if !crate::privilege::lacks_privilege(&error) => return Err(error),
            _ => {}
        }
    }
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// With an `fsGroup`, what is made in a directory belongs to that group.
pub(super) fn set_dir_access(path: &Path, fs_group: Option<u32>, mode: u32) -> io::Result<()> {
    set_access(path, None, fs_group, if fs_group.is_some() { mode | 0o2000 } else { mode })
}
