//! Finds a path inside a volume that running containers may be changing.
//!
//! Each step opens one name in a directory that is already open, and never lets the kernel follow a link or `..`.
//! So whatever is swapped meanwhile, the result lies inside the volume.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags, fchmod, fstat, mkdirat, openat, readlinkat};
use rustix::io::Errno;

use super::access::invalid;

const MAX_LINKS: usize = 40;

/// Opens a name without reading it, so that a FIFO cannot block and a socket can be had.
#[cfg(target_os = "linux")]
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
#[cfg(not(target_os = "linux"))]
const HANDLE: OFlags = OFlags::NONBLOCK.union(OFlags::CLOEXEC);

pub(super) struct Found {
    pub(super) file: File,
    /// Where it was at the time.
    pub(super) path: PathBuf,
}

/// What to do about a part of the path that does not exist.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Missing {
    /// Make a directory with the volume's own mode.
    Create,
    Fail,
}

/// Follows links that stay inside the volume.
pub(super) fn open(volume: &Path, sub_path: &Path, missing: Missing) -> io::Result<Found> {
    if sub_path.components().any(|part| !matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(invalid("it must be a relative path, and must not contain '..'"));
    }
    let volume = volume.canonicalize()?;
    let root = File::from(rustix::fs::open(&volume, HANDLE, Mode::empty())?);
    let mode = Mode::from_raw_mode(fstat(&root)?.st_mode);
    let outside = || invalid("it leads outside the volume");
    let names = |path: &Path| path.iter().rev().map(OsStr::to_owned).collect::<Vec<_>>();

    let (mut pending, mut trail, mut links) = (names(sub_path), Vec::<(OsString, File)>::new(), 0);
    while let Some(name) = pending.pop() {
        if name == "." {
            continue;
        }
        if name == ".." {
            trail.pop().ok_or_else(outside)?;
            continue;
        }
        let dir = trail.last().map_or(&root, |(_, dir)| dir);
        let Ok(target) = readlinkat(dir, &name, Vec::new()) else {
            let file = open_or_make(dir, &name, mode, missing)?;
            trail.push((name, file));
            continue;
        };
        links += 1;
        if links > MAX_LINKS {
            return Err(Errno::LOOP.into());
        }
        let mut target = Path::new(OsStr::from_bytes(target.as_bytes()));
        if target.is_absolute() {
            target = target.strip_prefix(&volume).map_err(|_| outside())?;
            trail.clear();
        }
        pending.extend(names(target));
    }
    let path = trail.iter().fold(volume, |path, (name, _)| path.join(name));
    Ok(Found { file: trail.pop().map_or(root, |(_, file)| file), path })
}

fn open_or_make(dir: &File, name: &OsStr, mode: Mode, missing: Missing) -> io::Result<File> {
    let file = match openat(dir, name, HANDLE | OFlags::NOFOLLOW, Mode::empty()) {
        Err(Errno::NOENT) if missing == Missing::Create => {
            mkdirat(dir, name, mode)?;
            let made = openat(dir, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
            // `mkdirat` applied the umask to the mode.
            fchmod(&made, mode)?;
            File::from(made)
        }
        opened => File::from(opened?),
    };
    if file.metadata()?.is_symlink() {
        return Err(invalid("a part of it became a link while it was being followed"));
    }
    Ok(file)
}
