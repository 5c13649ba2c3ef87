//! The socket between the outer and the inner process. The outer sends the host's ports and then the options;
//! the inner answers when it is ready, or with why it failed, and ends when the socket closes.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::{Deserialize, Serialize};

use super::cli::Options;

/// What the inner process is to run.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub dir: PathBuf,
    pub options: Options,
    /// The content of `--config`.
    pub overlay: serde_json::Value,
}

/// Listeners on the host's loopback. A socket stays in the network namespace where it was made, whoever accepts on it.
pub struct HostPorts {
    pub api_server: TcpListener,
    pub ec2: TcpListener,
}

impl HostPorts {
    pub fn bind() -> Result<Self> {
        let bind = || {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("could not listen on loopback")?;
            listener.set_nonblocking(true)?;
            anyhow::Ok(listener)
        };
        Ok(Self { api_server: bind()?, ec2: bind()? })
    }

    pub fn send(self, lifeline: &UnixStream) -> Result<()> {
        let listeners = [self.api_server.as_fd(), self.ec2.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut message = SendAncillaryBuffer::new(&mut space);
        message.push(SendAncillaryMessage::ScmRights(&listeners));
        rustix::net::sendmsg(lifeline, &[IoSlice::new(&[0])], &mut message, SendFlags::empty())?;
        Ok(())
    }

    pub fn receive(lifeline: &UnixStream) -> Result<Self> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut message = RecvAncillaryBuffer::new(&mut space);
        rustix::net::recvmsg(lifeline, &mut [IoSliceMut::new(&mut [0])], &mut message, RecvFlags::CMSG_CLOEXEC)?;
        let received: Vec<OwnedFd> = match message.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(sockets)) => sockets.collect(),
            _ => Vec::new(),
        };
        let [api_server, ec2] = <[OwnedFd; 2]>::try_from(received).map_err(|_| anyhow!("no listeners were passed"))?;
        Ok(Self { api_server: api_server.into(), ec2: ec2.into() })
    }
}

pub fn asynchronous(lifeline: UnixStream) -> Result<tokio::net::UnixStream> {
    lifeline.set_nonblocking(true)?;
    Ok(tokio::net::UnixStream::from_std(lifeline)?)
}
