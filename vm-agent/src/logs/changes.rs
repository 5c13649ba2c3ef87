//! Wakes a follower when a log's directory changes.

use std::path::Path;
use std::time::Duration;

/// Used only where the kernel gives no notice: on other systems than Linux, or past its limit of watches.
const FALLBACK_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Changes {
    #[cfg(target_os = "linux")]
    watch: Option<inotify::Watch>,
}

impl Changes {
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    pub fn watch(dir: &Path) -> Self {
        Self {
            #[cfg(target_os = "linux")]
            watch: inotify::Watch::new(dir).ok(),
        }
    }

    /// Returns once the directory may have changed since the last call.
    pub async fn next(&self) {
        #[cfg(target_os = "linux")]
        if let Some(watch) = &self.watch
            && watch.next().await.is_ok()
        {
            return;
        }
        tokio::time::sleep(FALLBACK_INTERVAL).await;
    }
}

#[cfg(target_os = "linux")]
mod inotify {
    use std::fs::File;
    use std::io;
    use std::path::Path;

    use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;

    pub struct Watch(AsyncFd<File>);

    impl Watch {
        pub fn new(dir: &Path) -> io::Result<Self> {
            let fd = inotify::init(CreateFlags::CLOEXEC)?;
            inotify::add_watch(&fd, dir, WatchFlags::MODIFY | WatchFlags::CREATE)?;
            Ok(Self(crate::async_file::register(fd.into())?))
        }

        pub async fn next(&self) -> io::Result<usize> {
            self.0.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut [0; 4096])?)).await
        }
    }
}
