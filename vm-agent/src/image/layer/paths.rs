//! Keeps an archive's paths inside its root.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::files::if_present;
use crate::image::error::invalid;

const MAX_PATH_BYTES: usize = 4096;
const MAX_LINKS: usize = 40;

/// An entry's name as a plain relative path; empty for the root.
pub(super) fn clean(name: &[u8]) -> io::Result<PathBuf> {
    if name.len() > MAX_PATH_BYTES {
        return Err(invalid(format!("the path is longer than {MAX_PATH_BYTES} bytes")));
    }
    let mut path = PathBuf::new();
    for component in Path::new(OsStr::from_bytes(name)).components() {
        match component {
            Component::Normal(name) => path.push(name),
            Component::ParentDir if !path.pop() => return Err(invalid("the path leaves the image's root")),
            _ => {}
        }
    }
    Ok(path)
}

/// What is at the path itself, if anything.
pub(super) fn inspect(path: &Path) -> io::Result<Option<Metadata>> {
    if_present(fs::symlink_metadata(path))
}

/// Follows links as a process confined to `root` would, and returns a relative path that has none.
/// `create_missing` is called for each name that is neither directory nor link, and must make it a directory or fail.
pub(super) fn resolve_dir(
    root: &Path,
    path: &Path,
    mut create_missing: impl FnMut(&Path) -> io::Result<()>,
) -> io::Result<PathBuf> {
    let names = |path: &Path| path.iter().rev().map(OsStr::to_owned).collect::<Vec<OsString>>();
    let (mut pending, mut resolved, mut links) = (names(path), PathBuf::new(), 0);
    while let Some(name) = pending.pop() {
        match name.as_bytes() {
            b"/" => resolved.clear(),
            b"." => {}
            b".." => _ = resolved.pop(),
            _ => {
                resolved.push(name);
                let full = root.join(&resolved);
                match inspect(&full)? {
                    Some(found) if found.is_dir() => {}
                    Some(found) if found.is_symlink() => {
                        links += 1;
                        if links > MAX_LINKS {
                            return Err(invalid("the path has too many levels of symbolic links"));
                        }
                        pending.extend(names(&fs::read_link(full)?));
                        resolved.pop();
                    }
                    _ => create_missing(&resolved)?,
                }
            }
        }
    }
    Ok(resolved)
}

/// What a layer has at a plain relative path, following no link.
pub(super) enum Lookup {
    Dir(PathBuf),
    /// Something else is at the path or above it, and hides the layers below.
    Covered,
    Absent,
}

pub(super) fn look_up(root: &Path, path: &Path) -> io::Result<Lookup> {
    let mut full = root.to_owned();
    for name in path {
        full.push(name);
        match inspect(&full)? {
            Some(found) if found.is_dir() => {}
            Some(_) => return Ok(Lookup::Covered),
            None => return Ok(Lookup::Absent),
        }
    }
    Ok(Lookup::Dir(full))
}
