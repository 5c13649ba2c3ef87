//! Waits on a descriptor from async code.

use std::fs::File;
use std::io;

use tokio::io::unix::AsyncFd;

/// Makes the file non-blocking, and registers it with the runtime.
#[allow(unsafe_code, reason = "tokio cannot tell that the descriptor is owned")]
pub(crate) fn register(file: File) -> io::Result<AsyncFd<File>> {
    rustix::io::ioctl_fionbio(&file, true)?;
    // SAFETY: a `File` keeps its one descriptor open until it is dropped, and no caller replaces the file.
    Ok(unsafe { AsyncFd::register(file) }?)
}
