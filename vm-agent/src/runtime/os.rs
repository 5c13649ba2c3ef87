//! Thin wrappers of kernel interfaces.

use std::path::{Path, PathBuf};

use rustix::process::Pid;

/// Short of memory, the kernel is to kill what the pod runs sooner than the agent or a monitor.
pub(super) const POD_OOM_SCORE_ADJ: i32 = 500;

/// Whether so little is left of the disk that holds `dir` that writes are about to fail.
pub(super) fn is_disk_low(dir: &Path) -> bool {
    const LEAST_BYTES: u64 = 32 << 20;
    const LEAST_INODES: u64 = 64;
    rustix::fs::statvfs(dir).is_ok_and(|disk| {
        let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
        // Some file systems do not count inodes.
        bytes(disk.f_bavail) < LEAST_BYTES.min(bytes(disk.f_blocks) / 100)
            || disk.f_favail < LEAST_INODES.min(disk.f_files / 100)
    })
}

/// Kills the group that `leader` began, which may be empty by now.
pub(super) fn kill_group(leader: Pid) {
    let _ = rustix::process::kill_process_group(leader, rustix::process::Signal::KILL);
}

/// The value of `key` in a file of lines such as `oom_kill 1`.
pub(super) fn counter(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.trim().parse().ok())
}

/// Linux's name for an open file.
pub(super) fn descriptor_path(file: &impl std::os::fd::AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// A failure carries what the program wrote to its standard error.
#[cfg(target_os = "linux")]
pub(super) fn run_to_success(command: &mut std::process::Command) -> std::io::Result<()> {
    let output = command.stderr(std::process::Stdio::piped()).output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    if output.status.success() { Ok(()) } else { Err(std::io::Error::other(complaint.trim())) }
}

/// Succeeds also if nothing is mounted there.
#[cfg(target_os = "linux")]
pub(super) fn unmount(path: &Path) -> std::io::Result<()> {
    use rustix::{io::Errno, mount::UnmountFlags};
    // The caller deletes what is there next, which must never be a volume's files.
    loop {
        match rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            result => result?,
        }
    }
}
