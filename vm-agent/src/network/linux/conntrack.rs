//! Removes tracked UDP flows whose endpoint is gone, through the kernel's conntrack netlink interface.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::conntrack::{ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Protocol, Tuple};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with};

use crate::files::ignore_missing;
use crate::network::services::LiveEndpoints;

/// This also covers a flow that began before its Service existed, and so was never translated.
pub(crate) fn delete_stale_udp(live: &LiveEndpoints) -> io::Result<()> {
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(netlink::NETFILTER))?;
    set_socket_timeout(&socket, Timeout::Recv, Some(Duration::from_secs(30)))?;
    let mut deletions = Vec::new();
    let any_family = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    exchange(&socket, NetfilterMessage::new(any_family, ConntrackMessage::Get(Vec::new())), NLM_F_DUMP, |reply| {
        if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(flow)) = reply.inner
            && is_stale(&flow, live) == Some(true)
        {
            deletions.push(NetfilterMessage::new(reply.header, ConntrackMessage::Delete(flow)));
        }
    })?;
    deletions.into_iter().try_for_each(|deletion| ignore_missing(exchange(&socket, deletion, NLM_F_ACK, drop)))
}

fn is_stale(flow: &[ConntrackAttribute], live: &LiveEndpoints) -> Option<bool> {
    let (mut service, mut endpoint) = (None, None);
    for attribute in flow {
        match attribute {
            ConntrackAttribute::CtaTupleOrig(tuple) => service = Some(udp_addresses(tuple)?.1),
            ConntrackAttribute::CtaTupleReply(tuple) => endpoint = Some(udp_addresses(tuple)?.0),
            _ => {}
        }
    }
    Some(!live.get(&service?)?.contains(&endpoint?))
}

/// The source and the destination, in the order in which the kernel writes their parts.
fn udp_addresses(tuple: &[Tuple]) -> Option<(SocketAddr, SocketAddr)> {
    use IPTuple::{DestinationAddress, SourceAddress};
    use ProtoTuple::{DestinationPort, SourcePort};

    let [Tuple::Ip(ips), Tuple::Proto(ports), ..] = tuple else { return None };
    let [SourceAddress(from), DestinationAddress(to), ..] = ips[..] else { return None };
    let [ProtoTuple::Protocol(Protocol::Udp), SourcePort(from_port), DestinationPort(to_port), ..] = ports[..] else {
        return None;
    };
    Some(((from, from_port).into(), (to, to_port).into()))
}

/// Sends one request, and hands each message of the answer to `each`.
fn exchange(
    fd: &OwnedFd,
    body: NetfilterMessage,
    flags: u16,
    mut each: impl FnMut(NetfilterMessage),
) -> io::Result<()> {
    let mut request = NetlinkMessage::from(body);
    request.header.flags = NLM_F_REQUEST | flags;
    request.finalize();
    let mut buffer = vec![0; 64 << 10];
    request.serialize(&mut buffer[..request.buffer_len()]);
    send(fd, &buffer[..request.buffer_len()], SendFlags::empty())?;
    loop {
        let (received, _) = rustix::io::retry_on_intr(|| recv(fd, &mut buffer[..], RecvFlags::empty()))?;
        let mut rest = &buffer[..received];
        while !rest.is_empty() {
            let reply = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
            rest = rest.get((reply.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
            match reply.payload {
                NetlinkPayload::InnerMessage(message) => each(message),
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                NetlinkPayload::Done(done) if done.code != 0 => return Err(io::Error::from_raw_os_error(-done.code)),
                NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(()),
                _ => {}
            }
        }
    }
}
