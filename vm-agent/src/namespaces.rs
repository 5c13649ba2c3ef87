//! Making, keeping and entering Linux namespaces.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::thread::{LinkNameSpaceType, UnshareFlags};

/// Runs `work` on a thread that ends with it, so that no other work finds itself in the namespaces that it enters.
pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

#[allow(unsafe_code, reason = "unshare has no safe form")]
pub(crate) fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only `FILES` is unsound, since it parts a thread from descriptors that others own.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

/// Keeps one of the calling thread's namespaces alive by a mount on `file`, so that it outlives the agent.
pub(crate) fn pin(namespace: &str, file: &Path) -> io::Result<()> {
    File::create(file)?;
    Ok(rustix::mount::mount_bind(format!("/proc/thread-self/ns/{namespace}"), file)?)
}

pub(crate) fn is_pinned(file: &Path) -> bool {
    let device = |path: &Path| path.metadata().map(|metadata| metadata.dev());
    matches!((device(file), device(file.parent().unwrap_or(file))), (Ok(own), Ok(parents)) if own != parents)
}

/// Moves the calling thread to the network namespace that is pinned at `file`.
pub(crate) fn enter_network(file: &Path) -> io::Result<()> {
    Ok(rustix::thread::move_into_link_name_space(File::open(file)?.as_fd(), Some(LinkNameSpaceType::Network))?)
}

/// In the calling thread's namespaces.
pub(crate) fn set_sysctl(path: &str, value: &str) -> io::Result<()> {
    File::options().write(true).open(Path::new("/proc/sys").join(path))?.write_all(value.as_bytes())
}
