//! The agent's side of an exec or an attachment.
//!
//! An exec's bytes go straight through the command's own pipes; an attachment's pass through the monitor.

use std::fs::File;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use vm_agent_proto::v1::SessionStart;
use vm_agent_proto::v1::session_input::Input;
use vm_agent_proto::v1::session_output::Output;

use super::api::{Error, Session};
use super::files::RunFiles;
use super::stdio::{Streams, resize};
use super::wire::{self, Frame, Message};
use crate::async_file;

const CHANNEL_LENGTH: usize = 4;
const CHUNK_BYTES: usize = 256 << 10;
const SMALL_CHUNK_BYTES: usize = 4 << 10;
/// After an exec's exit, how long processes that it left behind may keep its output open.
const STRAGGLER_TIME: Duration = Duration::from_secs(1);
/// What is still read after that: no less than a pipe holds.
const STRAGGLER_BYTES: usize = 1 << 20;

type Outputs = mpsc::Sender<Result<Output, Error>>;

pub(super) async fn open(files: &RunFiles, start: SessionStart) -> Result<Session, Error> {
    let is_exec = !start.command.is_empty();
    let request = if is_exec {
        let SessionStart { command, stdin, tty, end_with_caller, .. } = start.clone();
        Message::Exec { command, stdin, tty, end_with_caller }
    } else {
        Message::Attach { stdin: start.stdin }
    };
    let stream = super::request::request(files, request).await.map_err(Error::io("reach the container's monitor"))?;
    let mut stream = stream.ok_or(Error::NotRunning)?;
    let mut descriptors = Vec::new();
    if is_exec {
        let received = stream.async_io(Interest::READABLE, || wire::receive_descriptors(&stream));
        descriptors = received.await.map_err(broken)?;
    }
    match wire::read(&mut stream).await.map_err(broken)? {
        Frame::Message(Message::NotRunning) => return Err(Error::NotRunning),
        Frame::Message(Message::Failed(message)) => return Err(Error::Session(message)),
        _ => {}
    }

    let (input, inputs) = mpsc::channel(CHANNEL_LENGTH);
    let (outputs, output) = mpsc::channel(CHANNEL_LENGTH);
    if is_exec {
        let streams = Streams::from_descriptors(descriptors, start.tty);
        let streams = streams.ok_or_else(|| io::Error::other("no streams came")).and_then(register).map_err(broken)?;
        tokio::spawn(async move { conclude(&outputs, exec(streams, stream, &start, inputs, &outputs)).await });
    } else {
        tokio::spawn(async move { conclude(&outputs, attach(stream, &start, inputs, &outputs)).await });
    }
    Ok(Session { input, output })
}

fn broken(error: io::Error) -> Error {
    Error::Session(format!("lost the connection to the container: {error}"))
}

/// Runs a session for as long as someone reads its output.
async fn conclude(outputs: &Outputs, session: impl Future<Output = Result<i32, Error>>) {
    tokio::select! {
        () = outputs.closed() => {}
        code = session => drop(outputs.send(code.map(Output::ExitCode)).await),
    }
}

/// Drives `input` beside `output`, which alone decides when the session ends.
async fn beside<T>(input: impl Future<Output = impl Sized>, output: impl Future<Output = T>) -> T {
    let input = async {
        input.await;
        std::future::pending().await
    };
    tokio::select! {
        outcome = output => outcome,
        never = input => never,
    }
}

async fn attach(
    stream: UnixStream,
    start: &SessionStart,
    inputs: mpsc::Receiver<Input>,
    outputs: &Outputs,
) -> Result<i32, Error> {
    let (reader, mut writer) = stream.into_split();
    beside(send_attached_input(&mut writer, inputs), relay_attached_output(reader, start, outputs)).await
}

async fn send_attached_input(writer: &mut OwnedWriteHalf, mut inputs: mpsc::Receiver<Input>) -> io::Result<()> {
    while let Some(input) = inputs.recv().await {
        match input {
            Input::Stdin(data) => {
                for chunk in data.chunks(CHUNK_BYTES) {
                    wire::write(writer, Frame::Stdin(data.slice_ref(chunk))).await?;
                }
            }
            Input::CloseStdin(_) => wire::write(writer, Message::CloseStdin).await?,
            Input::Resize(size) => {
                wire::write(writer, Message::Resize { columns: size.columns, rows: size.rows }).await?
            }
            Input::Start(_) => {}
        }
    }
    wire::write(writer, Message::CloseStdin).await
}

async fn relay_attached_output(
    mut reader: OwnedReadHalf,
    start: &SessionStart,
    outputs: &Outputs,
) -> Result<i32, Error> {
    loop {
        let output = match wire::read(&mut reader).await.map_err(broken)? {
            Frame::Stdout(data) if start.stdout => Output::Stdout(data),
            Frame::Stderr(data) if start.stderr => Output::Stderr(data),
            Frame::Message(Message::Exited(_) | Message::Detached) => return Ok(0),
            Frame::Message(Message::Failed(message)) => return Err(Error::Session(message)),
            _ => continue,
        };
        let _ = outputs.send(Ok(output)).await;
    }
}

fn register(streams: Streams) -> io::Result<Streams<AsyncFd<File>>> {
    let register = |file: File| {
        // Larger pipes mean fewer wake-ups in a copy. A terminal refuses, and so may a limit.
        #[cfg(target_os = "linux")]
        let _ = rustix::pipe::fcntl_setpipe_size(&file, CHUNK_BYTES);
        async_file::register(file)
    };
    Ok(Streams {
        stdin: streams.stdin.map(register).transpose()?,
        stdout: register(streams.stdout)?,
        stderr: streams.stderr.map(register).transpose()?,
    })
}

async fn exec(
    Streams { stdin, stdout, stderr }: Streams<AsyncFd<File>>,
    mut monitor: UnixStream,
    start: &SessionStart,
    inputs: mpsc::Receiver<Input>,
    outputs: &Outputs,
) -> Result<i32, Error> {
    let overdue = CancellationToken::new();
    let relays = async {
        tokio::join!(
            relay(Some(&stdout), start.stdout.then_some(outputs), Output::Stdout, &overdue),
            relay(stderr.as_ref(), start.stderr.then_some(outputs), Output::Stderr, &overdue),
        )
    };
    let output = async {
        let mut relays = std::pin::pin!(futures::future::maybe_done(relays));
        let Frame::Message(Message::Exited(exit)) =
            beside(&mut relays, wire::read(&mut monitor)).await.map_err(broken)?
        else {
            return Err(broken(io::ErrorKind::InvalidData.into()));
        };
        if tokio::time::timeout(STRAGGLER_TIME, &mut relays).await.is_err() {
            overdue.cancel();
            relays.await;
        }
        Ok(exit.code)
    };
    beside(feed(stdin, &stdout, inputs), output).await
}

async fn feed(mut stdin: Option<AsyncFd<File>>, terminal: &AsyncFd<File>, mut inputs: mpsc::Receiver<Input>) {
    while let Some(input) = inputs.recv().await {
        match input {
            Input::Stdin(data) => {
                if let Some(target) = &stdin
                    && write_all(target, &data).await.is_err()
                {
                    stdin = None;
                }
            }
            Input::CloseStdin(_) => stdin = None,
            Input::Resize(size) => resize(terminal, size.columns, size.rows),
            Input::Start(_) => {}
        }
    }
}

async fn write_all(target: &AsyncFd<File>, mut data: &[u8]) -> io::Result<()> {
    while !data.is_empty() {
        let mut ready = target.writable().await?;
        // A terminal that has hung up stays ready for ever, though a write would block.
        if ready.ready().is_write_closed() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if let Ok(written) = ready.try_io(|file| Ok(rustix::io::write(file, data)?)) {
            data = &data[written?..];
        }
    }
    Ok(())
}

/// Copies one stream to `outputs`, or discards it, until it ends.
async fn relay(
    source: Option<&AsyncFd<File>>,
    outputs: Option<&Outputs>,
    wrap: fn(Bytes) -> Output,
    overdue: &CancellationToken,
) {
    let Some(source) = source else { return };
    let (mut late_bytes, mut capacity) = (0, SMALL_CHUNK_BYTES);
    while late_bytes < STRAGGLER_BYTES {
        let mut data = Vec::with_capacity(capacity);
        let mut read = |file: &File| Ok(rustix::io::read(file, rustix::buffer::spare_capacity(&mut data))?);
        let length = match overdue.run_until_cancelled(source.async_io(Interest::READABLE, &mut read)).await {
            Some(length) => length,
            None => read(source.get_ref()).inspect(|length| late_bytes += length),
        };
        // A terminal ends with an error.
        let Ok(length @ 1..) = length else { return };
        capacity = (length * 4).clamp(SMALL_CHUNK_BYTES, CHUNK_BYTES);
        if let Some(outputs) = outputs {
            let _ = outputs.send(Ok(wrap(data.into()))).await;
        }
    }
}
