//! Collects the exit of every child of the monitor, orphans included.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, thread};

use parking_lot::{Condvar, Mutex};
use rustix::process::{Pid, RawPid, Signal, WaitId, WaitIdOptions, WaitOptions};

use crate::runtime::os::kill_group;

/// Bounds the wait for processes that SIGKILL does not end, such as those stuck on a dead mount.
const KILL_ROUNDS: usize = 100;
const KILL_ROUND: Duration = Duration::from_millis(50);

/// A process whose exit code is wanted.
#[derive(Clone)]
pub(super) struct Child {
    pid: Pid,
    code: Arc<OnceLock<i32>>,
}

impl Child {
    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub fn has_exited(&self) -> bool {
        self.code.get().is_some()
    }

    /// The exit code, or 128 plus the signal.
    pub fn wait(&self) -> i32 {
        *self.code.wait()
    }

    pub fn signal(&self, signal: Signal) {
        if !self.has_exited() {
            let _ = rustix::process::kill_process(self.pid, signal);
        }
    }

    /// Kills it with its process group.
    pub fn kill(&self) {
        if !self.has_exited() {
            kill_group(self.pid);
            self.signal(Signal::KILL);
        }
    }
}

#[derive(Default)]
pub(super) struct Reaper {
    state: Mutex<Children>,
    changed: Condvar,
}

#[derive(Default)]
struct Children {
    wanted: BTreeMap<RawPid, Child>,
    /// How many starts are under way whose process we do not know yet, and may end before we do.
    expected: usize,
    unclaimed: BTreeMap<RawPid, i32>,
}

impl Children {
    fn claim(&mut self, pid: Pid) -> Child {
        let child = Child { pid, code: Arc::default() };
        self.wanted.insert(pid.as_raw_pid(), child.clone());
        child
    }

    fn record_exit(&mut self, pid: RawPid, code: i32) {
        if let Some(child) = self.wanted.remove(&pid) {
            child.code.get_or_init(|| code);
        } else if self.expected > 0 {
            self.unclaimed.insert(pid, code);
        }
    }
}

impl Reaper {
    pub fn start() -> io::Result<Arc<Self>> {
        let reaper = Arc::new(Self::default());
        let shared = reaper.clone();
        thread::Builder::new().spawn(move || shared.reap())?;
        Ok(reaper)
    }

    fn reap(&self) {
        loop {
            // Only looks: a spawn that fails collects its own child, under the lock.
            let _ = rustix::process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
            let mut state = self.state.lock();
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                    state.record_exit(pid.as_raw_pid(), code.unwrap_or(255));
                    self.changed.notify_all();
                }
                Err(rustix::io::Errno::CHILD) => self.changed.wait(&mut state),
                Ok(None) | Err(_) => {}
            }
        }
    }

    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        let mut state = self.state.lock();
        let child = state.claim(Pid::from_child(&command.spawn()?));
        self.changed.notify_all();
        Ok(child)
    }

    /// Takes on the process that `start` leaves behind as an orphan.
    pub fn inherit(&self, start: impl FnOnce() -> io::Result<Pid>) -> io::Result<Child> {
        self.state.lock().expected += 1;
        let pid = start();
        let mut state = self.state.lock();
        let child = pid.map(|pid| {
            let child = state.claim(pid);
            if let Some(code) = state.unclaimed.remove(&pid.as_raw_pid()) {
                state.record_exit(pid.as_raw_pid(), code);
            }
            child
        });
        state.expected -= 1;
        if state.expected == 0 {
            state.unclaimed.clear();
        }
        child
    }

    /// Kills every child, and then the orphans that this leaves us.
    pub fn kill_all(&self) {
        let mut state = self.state.lock();
        for _ in 0..KILL_ROUNDS {
            let children: Vec<_> = state.wanted.values().map(Child::pid).chain(listed_children()).collect();
            if children.is_empty() {
                return;
            }
            for pid in children {
                kill_group(pid);
                let _ = rustix::process::kill_process(pid, Signal::KILL);
            }
            self.changed.wait_for(&mut state, KILL_ROUND);
        }
    }
}

/// Empty on a system with no `/proc`, where orphans do not come to us either.
fn listed_children() -> Vec<Pid> {
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let lists: Vec<_> = threads.filter_map(|task| std::fs::read_to_string(task.path().join("children")).ok()).collect();
    lists.iter().flat_map(|list| list.split_whitespace()).filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}
