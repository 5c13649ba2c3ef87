//! Copies the run's output to its log and to those attached.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use bytes::Bytes;
use rustix::event::{PollFd, PollFlags};

use super::clients::Clients;
use crate::logs::Writer;
use crate::runtime::wire::Frame;
use crate::time::now;

const READ_BYTES: usize = 32 << 10;
/// A line is held back until it ends or reaches this length, so that the two streams do not mix within lines.
const MAX_HELD_BYTES: usize = 16 << 10;
/// More than two pipes hold: what comes later is from a process that escaped the run.
const MAX_FINAL_BYTES: usize = 4 << 20;

pub(super) struct Pump {
    stop: PipeWriter,
    thread: JoinHandle<()>,
}

struct Source {
    file: File,
    stderr: bool,
    open: bool,
    held: Vec<u8>,
}

impl Pump {
    pub fn start(stdout: File, stderr: Option<File>, log: Writer, clients: Arc<Clients>) -> io::Result<Self> {
        let source = |file, stderr| Source { file, stderr, open: true, held: Vec::new() };
        let sources = [source(stdout, false)].into_iter().chain(stderr.map(|file| source(file, true))).collect();
        let (stopped, stop) = io::pipe()?;
        Ok(Self { stop, thread: thread::Builder::new().spawn(move || pump(sources, &stopped, log, &clients))? })
    }

    /// Returns when all that was written so far is in the log.
    pub fn finish(self) {
        drop(self.stop);
        let _ = self.thread.join();
    }
}

fn pump(mut sources: Vec<Source>, stopped: &PipeReader, mut log: Writer, clients: &Clients) {
    let mut buffer = vec![0; READ_BYTES];
    let mut final_bytes = 0;
    while final_bytes < MAX_FINAL_BYTES {
        let (stopping, ready) = wait(&sources, stopped);
        if stopping && !ready.contains(&true) {
            break;
        }
        for (source, _) in sources.iter_mut().filter(|source| source.open).zip(ready).filter(|(_, ready)| *ready) {
            match source.file.read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                // A terminal ends with an error.
                Ok(0) | Err(_) => source.open = false,
                Ok(length) => {
                    final_bytes += if stopping { length } else { 0 };
                    source.held.extend_from_slice(&buffer[..length]);
                    source.release(releasable(&source.held), &mut log);
                    let frame = if source.stderr { Frame::Stderr } else { Frame::Stdout };
                    clients.attachments.broadcast(|| frame(Bytes::copy_from_slice(&buffer[..length])));
                }
            }
        }
    }
    for source in &mut sources {
        source.release(source.held.len(), &mut log);
    }
}

/// Whether the pump is to stop, and which of the open sources can be read.
fn wait(sources: &[Source], stopped: &PipeReader) -> (bool, Vec<bool>) {
    // The stop is looked at first, so that output written before it is seen with it.
    let mut fds = vec![PollFd::new(stopped, PollFlags::IN)];
    fds.extend(sources.iter().filter(|source| source.open).map(|source| PollFd::new(&source.file, PollFlags::IN)));
    let _ = rustix::event::poll(&mut fds, None);
    let ready = |fd: &PollFd<'_>| !fd.revents().is_empty();
    (ready(&fds[0]), fds[1..].iter().map(ready).collect())
}

fn releasable(held: &[u8]) -> usize {
    let lines = held.iter().rposition(|&byte| byte == b'\n').map_or(0, |newline| newline + 1);
    if held.len() - lines >= MAX_HELD_BYTES { held.len() } else { lines }
}

impl Source {
    fn release(&mut self, length: usize, log: &mut Writer) {
        // On a full disk the output is lost, and the run goes on.
        let _ = log.write(self.stderr, now(), &self.held[..length]);
        self.held.drain(..length);
    }
}
