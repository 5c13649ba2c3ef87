//! Starts a run's first process, or an exec, on pipes or a terminal.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Resource};
use rustix::pty::OpenptFlags;

use super::reaper::{Child, Reaper};
use crate::runtime::invocation::{TERMINAL_TYPE, User};
use crate::runtime::os::POD_OOM_SCORE_ADJ;
use crate::runtime::plan::{HostCommand, Launcher, Plan};
use crate::runtime::runc::Runc;
use crate::runtime::stdio::{StdioConfig, Streams};
use crate::runtime::wire;

const MAX_OPEN_FILES: u64 = 1 << 20;

pub(super) fn first_process(plan: &Plan, reaper: &Reaper) -> io::Result<(Child, Streams)> {
    raise_file_limit();
    let stdio = StdioConfig { stdin: plan.stdin, tty: plan.tty };
    match &plan.launcher {
        Launcher::Runc(runc) => under_runc(runc, reaper, "launch", &["run"], &[], stdio),
        Launcher::Host(host) => on_host(host, reaper, &host.invocation.args, stdio),
    }
}

/// `number` must differ from that of every other exec under way.
pub(super) fn exec(
    plan: &Plan,
    reaper: &Reaper,
    number: u64,
    args: &[String],
    stdio: StdioConfig,
) -> io::Result<(Child, Streams)> {
    match &plan.launcher {
        Launcher::Runc(runc) => {
            let term = format!("--env=TERM={TERMINAL_TYPE}");
            let verb: &[&str] = if stdio.tty { &["exec", "--tty", &term] } else { &["exec"] };
            under_runc(runc, reaper, &format!("exec-{number}"), verb, args, stdio)
        }
        Launcher::Host(host) => on_host(host, reaper, args, stdio),
    }
}

/// A service's soft limit of 1024 is too low for servers.
fn raise_file_limit() {
    let mut limit = rustix::process::getrlimit(Resource::Nofile);
    limit.current = Some(limit.maximum.unwrap_or(MAX_OPEN_FILES).min(MAX_OPEN_FILES));
    let _ = rustix::process::setrlimit(Resource::Nofile, limit);
}

/// A directory in the bundle for what runc hands back. Its path is relative, to fit a socket address.
struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn under_runc(
    runc: &Runc,
    reaper: &Reaper,
    scratch: &str,
    verb: &[&str],
    args: &[String],
    stdio: StdioConfig,
) -> io::Result<(Child, Streams)> {
    fs::create_dir(scratch)?;
    let scratch = Scratch(scratch.into());
    let [log, pid_file, console] = ["log", "pid", "console"].map(|name| scratch.0.join(name));
    let mut command = runc.command();
    command.args(["--log-format=json", "--log"]).arg(&log).args(verb).args(["--detach", "--pid-file"]).arg(&pid_file);
    let start = |mut command: Command| {
        reaper.inherit(|| {
            let cannot_run = |error| io::Error::other(format!("cannot run {}: {error}", runc.program.display()));
            match reaper.spawn(command.arg(&runc.id).args(args)).map_err(cannot_run)?.wait() {
                0 => read_pid(&pid_file),
                code => Err(io::Error::other(last_error(&log).unwrap_or(format!("runc ended with code {code}")))),
            }
        })
    };
    if !stdio.tty {
        let streams = connect_pipes(&mut command, stdio.stdin)?;
        return Ok((start(command)?, streams));
    }
    let listener = UnixListener::bind(&console)?;
    command.arg("--console-socket").arg(&console);
    let child = start(command)?;
    let terminal = receive_terminal(&listener).and_then(|master| Streams::of_terminal(master, stdio.stdin));
    let streams = terminal.inspect_err(|_| child.kill())?;
    Ok((child, streams))
}

fn read_pid(path: &Path) -> io::Result<Pid> {
    let pid = fs::read_to_string(path)?.trim().parse().ok().and_then(Pid::from_raw);
    pid.ok_or_else(|| io::Error::other("runc wrote no process id"))
}

fn last_error(log: &Path) -> Option<String> {
    let log = fs::read_to_string(log).ok()?;
    let mut entries = log.lines().rev().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    Some(entries.find(|entry| entry["level"] == "error" || entry["level"] == "fatal")?["msg"].as_str()?.into())
}

/// Runc has sent it by the time it returns.
fn receive_terminal(listener: &UnixListener) -> io::Result<OwnedFd> {
    listener.set_nonblocking(true)?;
    wire::receive_descriptors(listener.accept()?.0)?.pop().ok_or_else(|| io::Error::other("runc sent no terminal"))
}

fn connect_pipes(command: &mut Command, stdin: bool) -> io::Result<Streams> {
    let file = |end: OwnedFd| File::from(end);
    let ((stdout, their_stdout), (stderr, their_stderr)) = (io::pipe()?, io::pipe()?);
    command.stdin(Stdio::null()).stdout(their_stdout).stderr(their_stderr);
    let stdin = stdin.then(io::pipe).transpose()?.map(|(theirs, ours)| {
        command.stdin(theirs);
        file(ours.into())
    });
    Ok(Streams { stdout: file(stdout.into()), stderr: Some(file(stderr.into())), stdin })
}

fn connect_terminal(command: &mut Command, stdin: bool) -> io::Result<Streams> {
    #[cfg(target_os = "linux")]
    let master = rustix::pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    #[cfg(not(target_os = "linux"))]
    let master = rustix::pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    rustix::io::fcntl_setfd(&master, rustix::io::FdFlags::CLOEXEC)?;
    rustix::pty::grantpt(&master)?;
    rustix::pty::unlockpt(&master)?;
    let name = rustix::pty::ptsname(&master, Vec::new())?;
    let theirs = rustix::fs::open(name, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
    command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
    Streams::of_terminal(master, stdin)
}

#[allow(unsafe_code, reason = "a session and a user must be set between fork and exec")]
fn on_host(host: &HostCommand, reaper: &Reaper, args: &[String], stdio: StdioConfig) -> io::Result<(Child, Streams)> {
    let (program, args) = args.split_first().ok_or_else(|| io::Error::other("no command specified"))?;
    let mut command = Command::new(program);
    command.args(args).env_clear().envs(stdio.tty.then_some(("TERM", TERMINAL_TYPE))).envs(&host.invocation.env);
    command.current_dir(&host.invocation.working_dir);
    let streams = if stdio.tty { connect_terminal } else { connect_pipes }(&mut command, stdio.stdin)?;
    let (user, no_new_privileges) = (host.user.clone(), host.no_new_privileges);
    let oom_score_adj = POD_OOM_SCORE_ADJ.to_string();
    let enter = move || {
        // Only Linux has the file.
        let file = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
        let _ = file.and_then(|file| rustix::io::write(file, oom_score_adj.as_bytes()));
        enter_session(stdio.tty, user.as_ref(), no_new_privileges)
    };
    // SAFETY: the closure makes only system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(enter) };
    let child = reaper.spawn(&mut command).map_err(|error| io::Error::other(format!("exec: {program:?}: {error}")))?;
    Ok((child, streams))
}

#[allow(unsafe_code, reason = "no safe call sets a process's groups on every Unix")]
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn enter_session(tty: bool, user: Option<&User>, no_new_privileges: bool) -> io::Result<()> {
    use rustix::stdio::{stderr, stdin, stdout};
    rustix::process::setsid()?;
    if tty {
        rustix::process::ioctl_tiocsctty(stdin())?;
    }
    #[cfg(target_os = "linux")]
    if no_new_privileges {
        rustix::thread::set_no_new_privs(true)?;
    }
    let Some(user) = user else { return Ok(()) };
    // Lets the user open `/dev/stdout`. Stdin is left alone unless it is the terminal: it may be `/dev/null`.
    for stream in [stdout(), stderr()] {
        let _ = rustix::fs::fchown(stream, Some(rustix::fs::Uid::from_raw(user.uid)), None);
    }
    // SAFETY: the pointer and length are those of a live slice; the other calls take plain numbers.
    let failed = unsafe {
        libc::setgroups(user.groups.len() as _, user.groups.as_ptr()) != 0
            || libc::setgid(user.gid) != 0
            || libc::setuid(user.uid) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}
