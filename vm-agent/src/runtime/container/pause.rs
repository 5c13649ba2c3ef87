//! Process 1 of a shared process namespace. It keeps the namespace alive, and lets orphans be reaped.

use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::{env, fs};

use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::Pid;
use rustix::thread::{CapabilitySet, CapabilitySets, UnshareFlags};

use crate::namespaces::unshare;
use crate::runtime::files::{read_record, write_record};

pub(in crate::runtime) const ARGUMENT: &str = "__pause";
const NOBODY: u32 = 65535;

/// Starts it in the calling thread's namespace for children, and returns when it is ready.
pub(super) fn start(helper: &Path, dir: &Path, record: &Path, cgroups: &[PathBuf]) -> io::Result<Child> {
    let mut command = Command::new(helper);
    command.arg0("/pause").arg(ARGUMENT).env_clear().current_dir(dir);
    let mut pause = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut await_ready = || {
        write_record(record, &pause.id())?;
        cgroups.iter().for_each(|procs| drop(fs::write(procs, pause.id().to_string())));
        let mut failure = String::new();
        pause.stdout.take().map(|mut stdout| stdout.read_to_string(&mut failure)).transpose()?;
        if failure.is_empty() { Ok(()) } else { Err(io::Error::other(failure)) }
    };
    if let Err(error) = await_ready() {
        pause.kill().and_then(|()| pause.wait())?;
        return Err(error);
    }
    Ok(pause)
}

/// The recorded process, if it lives in the namespace pinned at `namespace`.
pub(super) fn find(record: &Path, namespace: &Path) -> Option<Pid> {
    let pid: i32 = read_record(record).ok()??;
    let identity = |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
    let own = identity(Path::new(&format!("/proc/{pid}/ns/pid_for_children")))?;
    Pid::from_raw(pid).filter(|_| identity(namespace) == Some(own))
}

#[allow(unsafe_code, reason = "signal has no safe form")]
pub(in crate::runtime) fn main() -> ExitCode {
    // SAFETY: no handler is installed. With SIGCHLD ignored, the kernel reaps our children.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    // Closing stdout, by putting stdin's `/dev/null` in its place, says that we are ready.
    if let Err(error) = drop_privileges().and_then(|()| Ok(rustix::stdio::dup2_stdout(io::stdin())?)) {
        let _ = writeln!(io::stdout(), "the pause process failed: {error}");
        return ExitCode::FAILURE;
    }
    loop {
        std::thread::park();
    }
}

/// Containers can see this process, and with `SYS_PTRACE` act through it, so it must have nothing that they lack.
fn drop_privileges() -> io::Result<()> {
    rustix::process::setsid()?;
    let dir = env::current_dir()?;
    unshare(UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS)?;
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    rustix::mount::mount("empty", &dir, "tmpfs", MountFlags::RDONLY, None)?;
    env::set_current_dir(&dir)?;
    rustix::process::pivot_root(".", ".")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    // A user namespace with one id has no other to change to.
    let _ = rustix::thread::set_thread_groups(&[]);
    let _ = rustix::thread::set_thread_gid(rustix::thread::Gid::from_raw(NOBODY));
    let _ = rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(NOBODY));
    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}
