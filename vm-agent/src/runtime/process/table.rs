//! Finds a run's processes in the system's process table, for runs that have no cgroup.

use std::io;

use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::runtime::api::Usage;
use crate::runtime::files::{RunFiles, read_record};
use crate::runtime::os::kill_group;

/// Bounds the walk up a table that changed while it was read.
const MAX_DEPTH: usize = 256;
/// The table has whole seconds, counted from a boot time that is itself rounded.
const CLOCK_SLACK_SECONDS: u64 = 2;

fn read(which: ProcessesToUpdate<'_>) -> io::Result<System> {
    let mut system = System::new().map_err(io::Error::other)?;
    let details = ProcessRefreshKind::nothing().without_tasks().with_cpu().with_memory();
    system.refresh_processes_specifics(which, true, details);
    Ok(system)
}

/// Sums over the first process, its descendants and its session. Processes that have ended are not counted.
pub(in crate::runtime) fn usage(files: &RunFiles) -> io::Result<Usage> {
    let leader = Pid::from_u32(read_record(&files.pid_record())?.ok_or(io::ErrorKind::NotFound)?);
    let system = read(ProcessesToUpdate::All)?;
    let belongs = |process: &&Process| {
        let mut line = std::iter::successors(Some(process.pid()), |pid| system.process(*pid)?.parent()).take(MAX_DEPTH);
        process.session_id() == Some(leader) || line.any(|pid| pid == leader)
    };
    Ok(system.processes().values().filter(belongs).fold(Usage::default(), |sum, process| Usage {
        cpu_nanos: sum.cpu_nanos + process.accumulated_cpu_time() * 1_000_000,
        memory_working_set_bytes: sum.memory_working_set_bytes + process.memory(),
        cgroup: None,
    }))
}

/// Kills the first process and its group, unless its id has passed to a process that began later.
pub(super) fn kill(files: &RunFiles) -> io::Result<()> {
    let Some(leader) = read_record::<u32>(&files.pid_record())? else { return Ok(()) };
    let recorded = files.pid_record().metadata()?.modified()?.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
    let pid = Pid::from_u32(leader);
    let system = read(ProcessesToUpdate::Some(&[pid]))?;
    if system.process(pid).is_some_and(|process| process.start_time() <= recorded.as_secs() + CLOCK_SLACK_SECONDS) {
        rustix::process::Pid::from_raw(leader as i32).into_iter().for_each(kill_group);
    }
    Ok(())
}
