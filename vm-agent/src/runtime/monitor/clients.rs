//! Serves the monitor's socket, with a thread for each connection.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags};

use super::attachments::Attachments;
use super::launch;
use super::reaper::{Child, Reaper};
use crate::runtime::api::{Exit, Signal};
use crate::runtime::plan::Plan;
use crate::runtime::stdio::{StdioConfig, resize};
use crate::runtime::wire::{self, Frame, Message};
use crate::time::now;

const MAX_SESSIONS: usize = 256;
/// How long sessions get to take their last output once the run has ended.
const LINGER: Duration = Duration::from_mins(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(super) struct Clients {
    plan: Arc<Plan>,
    reaper: Arc<Reaper>,
    child: Child,
    terminal: Option<File>,
    pub attachments: Attachments,
    state: Mutex<Connections>,
    session_ended: Condvar,
}

#[derive(Default)]
struct Connections {
    stdin: Option<Arc<File>>,
    exit: Option<Exit>,
    cleaned_up: bool,
    watchers: BTreeMap<u64, UnixStream>,
    sessions: usize,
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
        let (attachments, session_ended) = Default::default();
        let clients = Arc::new(Self { plan, reaper, child, terminal, attachments, state, session_ended });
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

    pub fn announce(&self, exit: Exit) {
        let mut state = self.state.lock();
        state.exit = Some(exit);
        for watcher in state.watchers.values() {
            let _ = wire::write_blocking(watcher, Message::Exited(exit));
        }
        self.attachments.announce(exit);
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
            Frame::Message(Message::Exec { command, stdin, tty, end_with_caller }) => {
                self.exec(number, stream, &ExecRequest { command, stdio: StdioConfig { stdin, tty }, end_with_caller })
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

    #[allow(unsafe_code, reason = "a container may name a real-time signal, for which there is no safe constructor")]
    fn signal(&self, signal: Signal) {
        match signal {
            Signal::Kill => self.child.kill(),
            Signal::Stop => {
                // SAFETY: the number was checked to be a signal's, and it goes to another process than this.
                let signal = unsafe { rustix::process::Signal::from_raw_unchecked(self.plan.stop_signal) };
                self.child.signal(signal);
            }
        }
    }

    /// The error is the answer to the request.
    fn acquire_session(&self) -> Result<SessionPermit<'_>, Message> {
        let mut state = self.state.lock();
        if self.child.has_exited() && !self.plan.awaits_attachment {
            return Err(Message::NotRunning);
        }
        if state.sessions >= MAX_SESSIONS {
            return Err(Message::Failed(format!("the container has {MAX_SESSIONS} sessions already")));
        }
        state.sessions += 1;
        Ok(SessionPermit(self))
    }

    fn attach(&self, number: u64, stream: &UnixStream, stdin: bool) -> io::Result<()> {
        let permit = match self.acquire_session() {
            Ok(permit) => permit,
            Err(refusal) => return wire::write_blocking(stream, refusal),
        };
        self.attachments.add(number);
        thread::scope(|scope| {
            let input = thread::Builder::new().spawn_scoped(scope, move || self.take_input(number, stream, stdin));
            let mut frames = std::iter::from_fn(|| self.attachments.next(number));
            let sent = input.and_then(|_| frames.try_for_each(|frame| wire::write_blocking(stream, frame)));
            self.attachments.remove(number);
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
        if closes_stdin {
            self.state.lock().stdin = None;
        }
        self.attachments.detach(number);
    }

    fn exec(&self, number: u64, stream: &UnixStream, request: &ExecRequest) -> io::Result<()> {
        let launch = |permit| {
            let launched = launch::exec(&self.plan, &self.reaper, number, &request.command, request.stdio);
            Ok((permit, launched.map_err(|error| Message::Failed(error.to_string()))?))
        };
        let (permit, (child, mut streams)) = match self.acquire_session().and_then(launch) {
            Ok(started) => started,
            Err(refusal) => {
                wire::send_descriptors(stream, &[])?;
                return wire::write_blocking(stream, refusal);
            }
        };
        let outcome = thread::scope(|scope| {
            wire::send_descriptors(stream, &streams.in_order().map(AsFd::as_fd).collect::<Vec<_>>())?;
            streams.stdin = None;
            wire::write_blocking(stream, Message::Accepted)?;
            thread::Builder::new().spawn_scoped(scope, || {
                wait_for_hang_up(stream);
                // Commands that were left behind must not use up the sessions, which probes need too.
                drop(permit);
                if request.end_with_caller {
                    child.kill();
                } else if !child.has_exited() {
                    [streams.stdout].into_iter().chain(streams.stderr).for_each(discard);
                }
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

struct ExecRequest {
    command: Vec<String>,
    stdio: StdioConfig,
    end_with_caller: bool,
}

/// Reads an output to its end, so that its writer neither blocks nor gets SIGPIPE.
fn discard(mut output: File) {
    // The agent has made it non-blocking.
    let read_all = move || {
        while io::copy(&mut output, &mut io::sink()).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            let _ = rustix::event::poll(&mut [PollFd::new(&output, PollFlags::IN)], None);
        }
    };
    let _ = thread::Builder::new().spawn(read_all);
}

fn wait_for_hang_up(mut stream: &UnixStream) {
    while stream.read_exact(&mut [0]).is_ok() {}
}
