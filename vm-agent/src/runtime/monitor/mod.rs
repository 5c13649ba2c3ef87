//! The process that stays with one run: it owns the streams, writes the log and records the exit.
//!
//! It is started in the bundle, with its listening socket as stdin, and reports the start on stdout.
//! It uses a few threads and no async runtime, to stay small.

mod attachments;
mod clients;
mod launch;
mod output;
mod reaper;

use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::{fs, io, thread};

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use self::clients::Clients;
use self::reaper::{Child, Reaper};
use super::api::Exit;
use super::files::{self, StartRecord};
use super::os::{counter, is_disk_low, kill_group};
use super::plan::{Launcher, Plan};
use super::runc::Runc;
use super::stdio::Streams;
use crate::logs::Writer;
use crate::time::now;

pub(super) const ARGUMENT: &str = "__monitor";

/// The line that a monitor prints.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Report {
    Started(StartRecord),
    /// The command cannot be run.
    StartFailed(String),
    /// The monitor cannot set itself up.
    SetupFailed(String),
    /// The disk is too full for this step of the setup.
    DiskFull(String),
}

pub(super) fn main() -> ExitCode {
    match Monitor::start() {
        Ok(monitor) => {
            report(&Report::Started(monitor.record.clone()));
            monitor.run().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
        }
        Err(failure) => {
            report(&failure);
            ExitCode::FAILURE
        }
    }
}

fn report(report: &Report) {
    use io::Write;
    // The agent may have died meanwhile. Its successor will find the records.
    let _ = serde_json::to_string(report).map(|line| writeln!(io::stdout(), "{line}"));
}

struct Monitor {
    plan: Arc<Plan>,
    reaper: Arc<Reaper>,
    listener: UnixListener,
    log: Writer,
    record: StartRecord,
    child: Child,
    streams: Streams,
}

impl Monitor {
    fn start() -> Result<Self, Report> {
        let failed = |action: &'static str| {
            move |error: io::Error| match error.kind() {
                io::ErrorKind::StorageFull => Report::DiskFull(action.into()),
                _ => Report::SetupFailed(format!("cannot {action}: {error}")),
            }
        };
        let plan = read_plan().map_err(failed("read the run's plan"))?;
        let listener = detach(&plan).map_err(failed("detach the monitor"))?;
        let reaper = Reaper::start().map_err(failed("start a thread"))?;
        let log = Writer::create(plan.files.log(), plan.log_limits).map_err(failed("create the log"))?;
        let record = StartRecord { container_id: plan.container_id.clone(), started_at: now() };
        files::write_record(&plan.files.start_record(), &record).map_err(failed("record the start"))?;
        let (child, streams) = launch::first_process(&plan, &reaper).map_err(|error| {
            let _ = fs::remove_file(plan.files.start_record());
            Report::StartFailed(error.to_string())
        })?;
        // Only usage and debugging depend on it, which is no reason to end a command that runs.
        let _ = files::write_record(&plan.files.pid_record(), &child.pid().as_raw_pid());
        Ok(Self { plan: Arc::new(plan), reaper, listener, log, record, child, streams })
    }

    fn run(self) -> io::Result<()> {
        let Self { plan, reaper, listener, log, child, streams, .. } = self;
        let terminal = plan.tty.then(|| streams.stdout.try_clone()).transpose()?;
        let clients = Clients::serve(listener, plan.clone(), reaper.clone(), child.clone(), streams.stdin, terminal)?;
        if plan.awaits_attachment {
            clients.attachments.await_first();
        }
        let pump = output::Pump::start(streams.stdout, streams.stderr, log, clients.clone())?;

        let code = child.wait();
        let exit = Exit { code, oom_killed: oom_killed(&plan.launcher), lost: false, finished_at: now() };
        if is_disk_low(&plan.files.state) {
            let _ = fs::write(plan.files.disk_low(), "");
        }
        // The kernel has emptied a PID namespace of the run's own, so then the agent need not wait for runc.
        let emptied = matches!(&plan.launcher, Launcher::Runc(runc) if runc.owns_pid_namespace);
        if !emptied {
            remove_processes(&plan.launcher, &reaper, child.pid());
        }
        // No sooner, or the processes that are left could fill a slow client's queue without limit.
        clients.attachments.begin_draining();
        pump.finish();
        plan.files.record_exit(&exit);
        clients.announce(exit);
        if emptied {
            remove_processes(&plan.launcher, &reaper, child.pid());
        }
        // The agent tries again when it removes the run.
        let _ = plan.files.discard_root();
        clients.dismiss_watchers();
        let synced = plan.files.sync_exit();
        clients.wait_for_sessions();
        synced
    }
}

fn read_plan() -> io::Result<Plan> {
    files::read_record(Path::new("plan.json"))?.ok_or_else(|| io::ErrorKind::NotFound.into())
}

/// Leaves the agent's session and service, so that what ends the agent does not end the run.
fn detach(plan: &Plan) -> io::Result<UnixListener> {
    rustix::process::setsid()?;
    reset_inheritance();
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    if let Launcher::Runc(runc) = &plan.launcher {
        let cgroups = runc.monitor_cgroups.clone();
        // A move between cgroups can take the kernel tens of milliseconds.
        thread::Builder::new().spawn(move || cgroups.iter().for_each(|procs| drop(fs::write(procs, "0"))))?;
    }
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// A shell that starts the agent in the background has it ignore these signals, which every command would inherit.
#[allow(unsafe_code, reason = "signal has no safe form")]
fn reset_inheritance() {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU] {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

fn oom_killed(launcher: &Launcher) -> bool {
    let Launcher::Runc(Runc { oom_counter: Some(path), .. }) = launcher else { return false };
    fs::read_to_string(path).is_ok_and(|text| counter(&text, "oom_kill") > Some(0))
}

fn remove_processes(launcher: &Launcher, reaper: &Reaper, leader: Pid) {
    kill_group(leader);
    if let Launcher::Runc(runc) = launcher {
        let _ = reaper.spawn(&mut runc.delete_command()).map(|runc| runc.wait());
    }
    reaper.kill_all();
}
