//! The kernel's count of nftables transactions, by which the agent tells that someone else has changed the rules.

use std::fs::File;
use std::io;

use rustix::io::Errno;
use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{RecvFlags, bind, recv};
use tokio::io::unix::AsyncFd;

use super::netlink::{Netlink, find, first_word};

const NFTA_GEN_ID: u16 = 1;

pub(crate) fn generation() -> io::Result<u32> {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETGEN) as u16;
    let reply = Netlink::open(Some(NETFILTER))?.ask(kind, 0, &[&[0; 4]])?;
    first_word(find(&reply, 4, NFTA_GEN_ID)?).map(u32::from_be_bytes)
}

pub(crate) struct RuleChanges(AsyncFd<File>);

impl RuleChanges {
    pub(crate) fn subscribe() -> io::Result<Self> {
        let Netlink(socket) = Netlink::open(Some(NETFILTER))?;
        bind(&socket, &SocketAddrNetlink::new(0, 1 << (libc::NFNLGRP_NFTABLES - 1)))?;
        // Only that something has changed matters, so the kernel may drop the rest.
        rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 0)?;
        crate::async_file::register(socket.into()).map(Self)
    }

    /// Returns when there has been a transaction since the last call.
    pub(crate) async fn next(&self) -> io::Result<()> {
        let mut ready = self.0.readable().await?;
        while matches!(recv(&self.0, &mut [0; 1][..], RecvFlags::empty()), Ok(_) | Err(Errno::NOBUFS)) {}
        ready.clear_ready();
        Ok(())
    }
}
