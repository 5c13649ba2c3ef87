//! Thin wrappers of kernel interfaces.

use std::path::PathBuf;

use rustix::process::Pid;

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
pub(super) fn unmount(path: &std::path::Path) -> std::io::Result<()> {
    use rustix::{io::Errno, mount::UnmountFlags};
    match rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
        Err(Errno::INVAL | Errno::NOENT) => Ok(()),
        result => Ok(result?),
    }
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "unshare has no safe form")]
pub(super) fn unshare(namespaces: rustix::thread::UnshareFlags) -> std::io::Result<()> {
    // SAFETY: only `FILES` is unsound, since it parts a thread from descriptors that others own.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - rustix::thread::UnshareFlags::FILES) }?)
}
