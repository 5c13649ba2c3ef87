//! The VPC's DHCP server. A machine's address follows from its MAC address, so no lease is stored.

use std::net::Ipv4Addr;

use anyhow::Result;
use ipnet::Ipv4Net;
use tokio::net::UdpSocket;

use crate::sandbox::inside::network::VPC;

/// As on EC2.
const LEASE_SECONDS: u32 = 3600;
/// Where the options begin, after the fixed fields and the magic cookie.
const OPTIONS: usize = 240;
const MESSAGE_TYPE: u8 = 53;

pub async fn serve() -> Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 67)).await?;
    socket.bind_device(Some(VPC.bridge.as_bytes()))?;
    socket.set_broadcast(true)?;
    let mut request = [0; 1500];
    loop {
        let (length, from) = socket.recv_from(&mut request).await?;
        if let Some(reply) = answer(&request[..length]) {
            let to = if from.ip().is_unspecified() { Ipv4Addr::BROADCAST.into() } else { from.ip() };
            // The machine asks again.
            let _ = socket.send_to(&reply, (to, 68)).await;
        }
    }
}

/// Answers DISCOVER with OFFER, and REQUEST with ACK.
fn answer(request: &[u8]) -> Option<Vec<u8>> {
    let (header, mut options) = request.split_at_checked(OPTIONS)?;
    let kind = loop {
        match options {
            [MESSAGE_TYPE, 1, 1, ..] => break 2,
            [MESSAGE_TYPE, 1, 3, ..] => break 5,
            [0, rest @ ..] => options = rest,
            [_, length, rest @ ..] => options = rest.get(usize::from(*length)..)?,
            _ => return None,
        }
    };
    let mut reply = header.to_vec();
    reply[0] = 2;
    // The offered address is the end of the client's hardware address.
    reply.copy_within(30..34, 16);
    reply.extend([MESSAGE_TYPE, 1, kind]);
    let (mask, gateway) = (Ipv4Net::new(VPC.gateway, VPC.prefix).ok()?.netmask().octets(), VPC.gateway.octets());
    // The mask, the router, the resolver, the lease time and the server.
    for (code, value) in [(1, mask), (3, gateway), (6, gateway), (51, LEASE_SECONDS.to_be_bytes()), (54, gateway)] {
        reply.extend([code, 4].into_iter().chain(value));
    }
    reply.push(255);
    Some(reply)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_is_that_in_the_mac_address_and_a_cut_request_gets_no_answer() {
        let mut request = vec![0; OPTIONS];
        request[28..34].copy_from_slice(&[2, 0, 10, 0, 3, 7]);
        request.extend([0, 12, 2, MESSAGE_TYPE, 1, MESSAGE_TYPE, 1, 3, 255]);
        let reply = answer(&request).unwrap();
        assert_eq!((&reply[16..20], &reply[OPTIONS..OPTIONS + 3]), (&[10, 0, 3, 7][..], &[MESSAGE_TYPE, 1, 5][..]));
        assert!((0..request.len() - 1).all(|length| answer(&request[..length]).is_none()));
    }
}
