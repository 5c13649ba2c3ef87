//! Serves the monitor's socket, with a thread for each connection.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Condvar, Mutex};

use super::launch;
use super::reaper::{Child, Reaper};
use crate::runtime::api::{Exit, Signal};
use crate::runtime::plan::{Launcher, Plan};
use crate::runtime::stdio::{StdioConfig, resize};
use crate::runtime::wire::{self, Frame, Message};
use crate::time::now;

/// An attachment that falls this far behind is cut, so that it never holds up the container.
const MAX_BACKLOG_BYTES: usize = 16 << 20;
/// What a queued frame costs beyond its own bytes.
const FRAME_OVERHEAD: usize = 64;
const MAX_SESSIONS: usize = 256;
/// How long sessions get to take their last output once the run has ended.
const LINGER: Duration = Duration::from_secs(60);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(super) struct Clients {
    plan: Arc<Plan>,
    reaper: Arc<Reaper>,
    child: Child,
    terminal: Option<File>,
    state: Mutex<Connections>,
    session_ended: Condvar,
}

#[derive(Default)]
struct Connections {
    stdin: Option<Arc<File>>,
    exit: Option<Exit>,
    cleaned_up: bool,
    watchers: BTreeMap<u64, UnixStream>,
    attached: BTreeMap<u64, Outbox>,
    sessions: usize,
}

/// Frames on their way to an attachment.
struct Outbox {
    frames: mpsc::Sender<Vec<u8>>,
    backlog: Arc<AtomicUsize>,
}

impl Outbox {
    /// Returns the size of the backlog.
    fn push(&self, frame: impl Into<Frame>) -> usize {
        let frame = frame.into().encode().unwrap_or_default();
        let backlog = self.backlog.fetch_add(frame.len() + FRAME_OVERHEAD, Ordering::Relaxed);
        let _ = self.frames.send(frame);
        backlog
    }
}

/// Counts as a session while it lives.
struct SessionPermit<'a>(&'a Clients);

impl Drop for SessionPermit<'_> {
    fn drop(&mut self) {
        self.0.state.lock().sessions -= 1;
        self.0.session_ended.notify_all();
    }
}

impl Clients {
    pub fn serve(
        listener: UnixListener,
        plan: Arc<Plan>,
        reaper: Arc<Reaper>,
        child: Child,
        stdin: Option<File>,
        terminal: Option<File>,
    ) -> io::Result<Arc<Self>> {
        let state = Mutex::new(Connections { stdin: stdin.map(Arc::new), ..Connections::default() });
        let clients = Arc::new(Self { plan, reaper, child, terminal, state, session_ended: Condvar::new() });
        let shared = clients.clone();
        thread::Builder::new().spawn(move || {
            for (number, connection) in (0..).zip(listener.incoming()) {
                let clients = shared.clone();
                let serve = |stream| thread::Builder::new().spawn(move || clients.answer(number, &stream));
                if connection.and_then(serve).is_err() {
                    thread::sleep(ACCEPT_RETRY);
                }
            }
        })?;
        Ok(clients)
    }

    pub fn broadcast(&self, stderr: bool, data: &[u8]) {
        let frame = if stderr { Frame::Stderr } else { Frame::Stdout };
        self.state.lock().attached.retain(|_, outbox| {
            let keeps_up = outbox.push(frame(Bytes::copy_from_slice(data))) < MAX_BACKLOG_BYTES;
            if !keeps_up {
                let megabytes = MAX_BACKLOG_BYTES >> 20;
                outbox.push(Message::Failed(format!("the attachment fell {megabytes} MiB behind the container")));
            }
            keeps_up
        });
    }

    pub fn announce(&self, exit: Exit) {
        let mut state = self.state.lock();
        state.exit = Some(exit);
        for watcher in state.watchers.values() {
            let _ = wire::write_blocking(watcher, Message::Exited(exit));
        }
        for outbox in std::mem::take(&mut state.attached).values() {
            outbox.push(Message::Exited(exit));
        }
    }

    /// Tells watchers that the run is cleaned up.
    pub fn dismiss_watchers(&self) {
        let mut state = self.state.lock();
        state.cleaned_up = true;
        state.watchers.values().for_each(|watcher| drop(watcher.shutdown(Shutdown::Both)));
    }

    pub fn wait_for_sessions(&self) {
        self.session_ended.wait_while_for(&mut self.state.lock(), |state| state.sessions > 0, LINGER);
    }

    fn answer(&self, number: u64, stream: &UnixStream) -> io::Result<()> {
        match wire::read_blocking(stream)? {
            Frame::Message(Message::Watch) => self.watch(number, stream),
            Frame::Message(Message::Signal(signal)) => {
                self.signal(signal);
                wire::write_blocking(stream, Message::Accepted)
            }
            Frame::Message(Message::Attach { stdin }) => self.attach(number, stream, stdin),
            Frame::Message(Message::Exec { command, stdin, tty }) => {
                self.exec(number, stream, &command, StdioConfig { stdin, tty })
            }
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    fn watch(&self, number: u64, stream: &UnixStream) -> io::Result<()> {
        {
            let mut state = self.state.lock();
            wire::write_blocking(stream, Message::Accepted)?;
            if let Some(exit) = state.exit {
                wire::write_blocking(stream, Message::Exited(exit))?;
            }
            if state.cleaned_up {
                return Ok(());
            }
            state.watchers.insert(number, stream.try_clone()?);
        }
        wait_for_hang_up(stream);
        self.state.lock().watchers.remove(&number);
        Ok(())
    }

    #[allow(unsafe_code, reason = "an image may name a real-time signal, for which there is no safe constructor")]
    fn signal(&self, signal: Signal) {
        match (signal, &self.plan.launcher) {
            (Signal::Kill, _) => self.child.kill(),
            (Signal::Stop, Launcher::Host(_)) => self.child.signal(rustix::process::Signal::TERM),
            (Signal::Stop, Launcher::Runc(runc)) => {
                // SAFETY: the number was checked to be a signal's, and it goes to another process than this.
                self.child.signal(unsafe { rustix::process::Signal::from_raw_unchecked(runc.stop_signal) });
            }
        }
    }

    /// The error is the answer to the request.
    fn acquire_session(&self) -> Result<SessionPermit<'_>, Message> {
        let mut state = self.state.lock();
        if self.child.has_exited() {
            return Err(Message::NotRunning);
        }
        if state.sessions >= MAX_SESSIONS {
            return Err(Message::Failed(format!("the container has {MAX_SESSIONS} sessions already")));
        }
        state.sessions += 1;
        Ok(SessionPermit(self))
    }

    fn attach(&self, number: u64, mut stream: &UnixStream, stdin: bool) -> io::Result<()> {
        let permit = match self.acquire_session() {
            Ok(permit) => permit,
            Err(refusal) => return wire::write_blocking(stream, refusal),
        };
        let (frames, queued) = mpsc::channel();
        let backlog = Arc::new(AtomicUsize::new(0));
        {
            let outbox = Outbox { frames, backlog: backlog.clone() };
            outbox.push(Message::Accepted);
            let mut state = self.state.lock();
            match state.exit {
                Some(exit) => drop(outbox.push(Message::Exited(exit))),
                None => drop(state.attached.insert(number, outbox)),
            }
        }
        thread::scope(|scope| {
            let input = thread::Builder::new().spawn_scoped(scope, move || self.take_input(number, stream, stdin));
            let sent = input.and_then(|_| {
                queued.iter().try_for_each(|frame: Vec<u8>| {
                    backlog.fetch_sub(frame.len() + FRAME_OVERHEAD, Ordering::Relaxed);
                    stream.write_all(&frame)
                })
            });
            self.state.lock().attached.remove(&number);
            let _ = stream.shutdown(Shutdown::Both);
            drop(permit);
            sent
        })
    }

    fn take_input(&self, number: u64, stream: &UnixStream, stdin: bool) {
        let stdin = stdin && self.plan.stdin;
        // A terminal cannot be closed for input alone.
        let closes_stdin = stdin && self.plan.stdin_once && !self.plan.tty;
        while let Ok(frame) = wire::read_blocking(stream) {
            match frame {
                Frame::Stdin(data) if stdin => {
                    let target = self.state.lock().stdin.clone();
                    // A container that has closed its stdin still has output to give.
                    let _ = target.map(|target| (&*target).write_all(&data));
                }
                Frame::Message(Message::Resize { columns, rows }) => {
                    self.terminal.iter().for_each(|terminal| resize(terminal, columns, rows));
                }
                Frame::Message(Message::CloseStdin) if closes_stdin => self.state.lock().stdin = None,
                Frame::Message(Message::CloseStdin) if stdin => break,
                _ => {}
            }
        }
        let mut state = self.state.lock();
        if closes_stdin {
            state.stdin = None;
        }
        if let Some(outbox) = state.attached.remove(&number) {
            outbox.push(Message::Detached);
        }
    }

    fn exec(&self, number: u64, stream: &UnixStream, command: &[String], stdio: StdioConfig) -> io::Result<()> {
        let launch = |permit| {
            let launched = launch::exec(&self.plan, &self.reaper, number, command, stdio);
            Ok((permit, launched.map_err(|error| Message::Failed(error.to_string()))?))
        };
        let (_permit, (child, streams)) = match self.acquire_session().and_then(launch) {
            Ok(started) => started,
            Err(refusal) => {
                wire::send_descriptors(stream, &[])?;
                return wire::write_blocking(stream, refusal);
            }
        };
        let outcome = thread::scope(|scope| {
            wire::send_descriptors(stream, &streams.in_order().map(AsFd::as_fd).collect::<Vec<_>>())?;
            drop(streams);
            wire::write_blocking(stream, Message::Accepted)?;
            thread::Builder::new().spawn_scoped(scope, || {
                wait_for_hang_up(stream);
                child.kill();
            })?;
            let exit = Exit { code: child.wait(), oom_killed: false, lost: false, finished_at: now() };
            let sent = wire::write_blocking(stream, Message::Exited(exit));
            let _ = stream.shutdown(Shutdown::Both);
            sent
        });
        child.kill();
        outcome
    }
}

fn wait_for_hang_up(mut stream: &UnixStream) {
    while stream.read_exact(&mut [0]).is_ok() {}
}
