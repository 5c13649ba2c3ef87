//! Small private files, and the directories that hold them.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

/// `None` if the call did not find its file.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub(crate) fn read_if_present(path: &Path) -> io::Result<Option<Vec<u8>>> {
    if_present(fs::read(path))
}

/// Lets a pod's users reach their volumes below the directory and list nothing, whoever made it and with whatever
/// umask.
pub(crate) fn create_passable_dir(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o711))
}

pub(crate) fn create_private_dir(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub(crate) fn open_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// Replaces a file so that the death of the agent leaves the old content or the new.
pub(crate) fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    replace_after(path, content, |_| Ok(()))
}

/// Replaces a file so that a power cut leaves the old content or the new.
pub(crate) fn replace_durably(path: &Path, content: &[u8]) -> io::Result<()> {
    replace_after(path, content, File::sync_all)?;
    path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
}

fn replace_after(path: &Path, content: &[u8], finish: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let staged = path.with_extension("new");
    let mut file = open_private(&staged)?;
    file.set_len(0)?;
    file.write_all(content)?;
    finish(&file)?;
    fs::rename(staged, path)
}

pub(crate) fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    if_present(result).map(drop)
}
