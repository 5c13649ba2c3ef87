//! Wakes a follower when a log's directory changes.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Used only where the kernel gives no notice: on other systems than Linux, or past its limit of watches.
const FALLBACK_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Changes(Option<AsyncFd<File>>);

impl Changes {
    pub fn watch(dir: &Path) -> Self {
        Self(notices(dir).ok())
    }

    /// Returns once the directory may have changed since the last call.
    pub async fn next(&self) {
        if let Some(notices) = &self.0
            && notices.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut [0; 4096])?)).await.is_ok()
        {
            return;
        }
        tokio::time::sleep(FALLBACK_INTERVAL).await;
    }
}

#[cfg(target_os = "linux")]
fn notices(dir: &Path) -> io::Result<AsyncFd<File>> {
    use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

    let fd = inotify::init(CreateFlags::CLOEXEC)?;
    inotify::add_watch(&fd, dir, WatchFlags::MODIFY | WatchFlags::CREATE)?;
    crate::async_file::register(fd.into())
}

#[cfg(not(target_os = "linux"))]
fn notices(_: &Path) -> io::Result<AsyncFd<File>> {
    Err(io::ErrorKind::Unsupported.into())
}
