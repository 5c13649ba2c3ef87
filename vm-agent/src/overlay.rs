//! Stacks an image's layers with overlayfs.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::mount::MountFlags;

/// The kernel reads no more than a page of mount options.
const MAX_OPTION_BYTES: usize = 4095;

/// `layers` has the lowest first. With no upper and work directory the mount is read-only, and needs two layers.
pub(crate) fn mount(layers: &[PathBuf], writable: Option<[&Path; 2]>, target: &Path) -> io::Result<()> {
    // Overlayfs wants the top layer first, and refuses one that is named twice.
    let mut lower = Vec::new();
    for layer in layers.iter().rev().map(PathBuf::as_path) {
        if !lower.contains(&layer) {
            lower.push(layer);
        }
    }
    // Naming the directories by descriptor keeps the options short, and free of characters that need escaping.
    let mut open = Vec::new();
    let mut name = |dir: &Path| {
        let file = File::open(dir)?;
        let name = format!("/proc/self/fd/{}", file.as_raw_fd());
        open.push(file);
        io::Result::Ok(name)
    };
    let mut options =
        format!("lowerdir={}", lower.into_iter().map(&mut name).collect::<io::Result<Vec<_>>>()?.join(":"));
    if let Some([upper, work]) = writable {
        // With `volatile`, the layer is never synced: it ends with its run, and unmounting would sync the whole disk.
        options += &format!(",upperdir={},workdir={},volatile", name(upper)?, name(work)?);
    }
    if crate::privilege::needs_userxattr() {
        options += ",userxattr";
    }
    if options.len() > MAX_OPTION_BYTES {
        return Err(Errno::TOOBIG.into());
    }
    let flags = if writable.is_some() { MountFlags::empty() } else { MountFlags::RDONLY };
    Ok(rustix::mount::mount("overlay", target, "overlay", flags, CString::new(options)?.as_c_str())?)
}
