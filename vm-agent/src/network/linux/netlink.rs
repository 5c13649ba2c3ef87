//! Netlink requests that have one answer.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};

const HEADER_BYTES: usize = 16;

/// It stays in the network namespace in which it was opened.
pub(super) struct Netlink(pub OwnedFd);

impl Netlink {
    /// With no protocol it is for links, addresses and routes.
    pub fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        Ok(Self(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?))
    }

    /// Returns the answer's body, which for `NLM_F_ACK` is empty.
    pub fn ask(&self, kind: u16, flags: i32, body: &[&[u8]]) -> io::Result<Vec<u8>> {
        let (body, flags) = (body.concat(), (flags | libc::NLM_F_REQUEST) as u16);
        let length = (HEADER_BYTES + body.len()) as u32;
        let request = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat();
        send(&self.0, &request, SendFlags::empty())?;
        let mut reply = vec![0; 16 << 10];
        let (received, _) = rustix::io::retry_on_intr(|| recv(&self.0, &mut reply[..], RecvFlags::empty()))?;
        let body = reply.get(HEADER_BYTES..received).ok_or(io::ErrorKind::InvalidData)?;
        if reply[4..6] != (libc::NLMSG_ERROR as u16).to_ne_bytes() {
            return Ok(body.to_vec());
        }
        match i32::from_ne_bytes(first_word(body)?) {
            0 => Ok(Vec::new()),
            code => Err(io::Error::from_raw_os_error(-code)),
        }
    }
}

pub(super) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// The value of an attribute in a body whose fixed part has `skipped` bytes.
pub(super) fn find(body: &[u8], skipped: usize, kind: u16) -> io::Result<&[u8]> {
    let mut rest = body.get(skipped..).unwrap_or_default();
    while let [a, b, c, d, ..] = *rest {
        let length = usize::from(u16::from_ne_bytes([a, b])).max(4);
        if u16::from_ne_bytes([c, d]) == kind {
            return Ok(rest.get(4..length).ok_or(io::ErrorKind::InvalidData)?);
        }
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    Err(io::ErrorKind::InvalidData.into())
}

pub(super) fn first_word(bytes: &[u8]) -> io::Result<[u8; 4]> {
    Ok(*bytes.first_chunk().ok_or(io::ErrorKind::InvalidData)?)
}
