//! The kernel's count of nftables transactions, by which the agent tells that someone else has changed the rules.

#[cfg(not(target_os = "linux"))]
pub(super) use elsewhere::{Changes, current};
#[cfg(target_os = "linux")]
pub(super) use linux::{Changes, current};

#[cfg(target_os = "linux")]
mod linux {
    use std::io;
    use std::os::fd::OwnedFd;

    use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
    use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, bind, recv, send, socket_with};
    use tokio::io::unix::AsyncFd;

    fn open() -> io::Result<OwnedFd> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Ok(socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, Some(NETFILTER))?)
    }

    pub(crate) fn current() -> io::Result<u32> {
        let kind = |message: i32| ((libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16).to_ne_bytes();
        // Netlink's header of 16 bytes, and netfilter's of 4.
        let mut request = [0; 20];
        request[..4].copy_from_slice(&20_u32.to_ne_bytes());
        request[4..6].copy_from_slice(&kind(libc::NFT_MSG_GETGEN));
        request[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
        let (socket, mut reply) = (open()?, [0; 256]);
        // The kernel has answered by the time that this returns.
        send(&socket, &request, SendFlags::empty())?;
        recv(&socket, &mut reply[..], RecvFlags::empty())?;
        if reply[4..6] != kind(libc::NFT_MSG_NEWGEN) {
            return Err(io::Error::other("the kernel has no nftables"));
        }
        // The first attribute.
        Ok(u32::from_be_bytes([reply[24], reply[25], reply[26], reply[27]]))
    }

    pub(crate) struct Changes(AsyncFd<std::fs::File>);

    impl Changes {
        pub(crate) fn subscribe() -> io::Result<Self> {
            let socket = open()?;
            bind(&socket, &SocketAddrNetlink::new(0, 1 << (libc::NFNLGRP_NFTABLES - 1)))?;
            // Only that something has changed matters, so the kernel may drop the rest.
            rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 0)?;
            crate::async_file::register(socket.into()).map(Self)
        }

        /// Returns when there has been a transaction since the last call.
        pub(crate) async fn next(&self) -> io::Result<()> {
            let mut ready = self.0.readable().await?;
            while matches!(recv(&self.0, &mut [0; 1][..], RecvFlags::empty()), Ok(_) | Err(rustix::io::Errno::NOBUFS)) {
            }
            ready.clear_ready();
            Ok(())
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod elsewhere {
    use std::io;

    pub(crate) fn current() -> io::Result<u32> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) struct Changes;

    impl Changes {
        pub(crate) fn subscribe() -> io::Result<Self> {
            current().map(|_| Self)
        }

        pub(crate) async fn next(&self) -> io::Result<()> {
            current().map(drop)
        }
    }
}
