//! What the agent and a monitor say to each other.
//!
//! A frame is a kind, a big-endian `u32` length and a payload. A connection serves one request.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytes::Bytes;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::api::{Exit, Signal};

/// Room for the longest command line that a kernel takes.
const MAX_PAYLOAD_BYTES: usize = 8 << 20;
const MAX_DESCRIPTORS: usize = 3;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Message {
    /// Answered by `Accepted` and, in time, `Exited`. The connection closes once the run is cleaned up.
    Watch,
    /// Answered by `Accepted`.
    Signal(Signal),
    /// Answered by `Accepted`, output, and `Exited` or `Failed`.
    Attach {
        stdin: bool,
    },
    /// Answered by [`send_descriptors`], then `Accepted` and `Exited`, or `Failed`.
    Exec {
        command: Vec<String>,
        stdin: bool,
        tty: bool,
        /// Hanging up kills the command.
        #[serde(default)]
        end_with_caller: bool,
    },
    CloseStdin,
    Resize {
        columns: u32,
        rows: u32,
    },
    Accepted,
    Failed(String),
    /// In place of `Failed`, if the run has ended.
    NotRunning,
    Exited(Exit),
    /// The container's stdin stays open for others, so this attachment is over.
    Detached,
}

pub(super) enum Frame {
    Message(Message),
    Stdin(Bytes),
    Stdout(Bytes),
    Stderr(Bytes),
}

impl From<Message> for Frame {
    fn from(message: Message) -> Self {
        Self::Message(message)
    }
}

impl Frame {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let (kind, payload) = match self {
            Self::Stdin(data) => (0, data.clone()),
            Self::Stdout(data) => (1, data.clone()),
            Self::Stderr(data) => (2, data.clone()),
            Self::Message(message) => (3, serde_json::to_vec(message)?.into()),
        };
        Ok([&[kind], &(checked_length(payload.len())? as u32).to_be_bytes()[..], &payload].concat())
    }

    fn decode(kind: u8, payload: Vec<u8>) -> io::Result<Self> {
        match kind {
            0 => Ok(Self::Stdin(payload.into())),
            1 => Ok(Self::Stdout(payload.into())),
            2 => Ok(Self::Stderr(payload.into())),
            3 => Ok(Self::Message(serde_json::from_slice(&payload)?)),
            _ => Err(io::Error::other(format!("unknown frame kind {kind}"))),
        }
    }
}

fn checked_length(length: usize) -> io::Result<usize> {
    if length > MAX_PAYLOAD_BYTES {
        return Err(io::Error::other(format!("a message of {length} bytes passes the limit of {MAX_PAYLOAD_BYTES}")));
    }
    Ok(length)
}

fn payload_buffer([_, length @ ..]: [u8; 5]) -> io::Result<Vec<u8>> {
    Ok(vec![0; checked_length(u32::from_be_bytes(length) as usize)?])
}

pub(super) fn read_blocking(mut stream: impl Read) -> io::Result<Frame> {
    let mut header = [0; 5];
    stream.read_exact(&mut header)?;
    let mut payload = payload_buffer(header)?;
    stream.read_exact(&mut payload)?;
    Frame::decode(header[0], payload)
}

pub(super) fn write_blocking(mut stream: impl Write, frame: impl Into<Frame>) -> io::Result<()> {
    stream.write_all(&frame.into().encode()?)
}

pub(super) async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    let mut header = [0; 5];
    stream.read_exact(&mut header).await?;
    let mut payload = payload_buffer(header)?;
    stream.read_exact(&mut payload).await?;
    Frame::decode(header[0], payload)
}

pub(super) async fn write(stream: &mut (impl AsyncWrite + Unpin), frame: impl Into<Frame>) -> io::Result<()> {
    stream.write_all(&frame.into().encode()?).await
}

/// Sends one byte that carries the descriptors.
pub(super) fn send_descriptors(socket: impl AsFd, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    Ok(())
}

/// Reads one byte and the descriptors that it carries.
pub(super) fn receive_descriptors(socket: impl AsFd) -> io::Result<Vec<OwnedFd>> {
    #[cfg(target_os = "linux")]
    let flags = RecvFlags::CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    let flags = RecvFlags::empty();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            descriptors.extend(received);
        }
    }
    #[cfg(not(target_os = "linux"))]
    for descriptor in &descriptors {
        rustix::io::fcntl_setfd(descriptor, rustix::io::FdFlags::CLOEXEC)?;
    }
    Ok(descriptors)
}
