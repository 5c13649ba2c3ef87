//! The metadata filter and NetworkPolicy.

use std::net::Ipv4Addr;

use rustix::net::{AddressFamily, SocketType, ipproto};
use vm_agent_proto::v1::Protocol::{self, Sctp, Tcp, Udp};
use vm_agent_proto::v1::{AddressRange, AllowList, AllowRule, NetworkPolicy, PortRange, ServiceChanges};

use super::*;
use crate::network::services::tests::{route, table};

#[test]
fn only_the_instance_reaches_the_metadata_service_unless_the_pod_may() {
    with_pod(spec(), async |World { network, instance, pod, vpc, .. }| {
        let metadata = vpc.serve(METADATA, b'm');
        vpc.serve("10.0.0.254:80", 80);
        // As with a hop limit of 1.
        vpc.shell("echo 1 >/proc/sys/net/ipv4/ip_default_ttl");
        network.apply_changes(&table(vec![route(Tcp, "10.96.0.1:80", &[metadata])])).await.unwrap();
        assert_eq!(pod.ask(METADATA).await, Err(ErrorKind::ConnectionRefused));
        // The refusal of a translated connection may not find its way back, so silence counts too.
        assert!(!matches!(tokio::time::timeout(SILENCE, pod.ask("10.96.0.1:80")).await, Ok(Ok(_))));
        assert_eq!(instance.ask(METADATA).await, Ok(b'm'));

        network.apply_pod(&PodSpec { allow_metadata: true, ..spec() }).await.unwrap();
        assert_eq!((pod.ask(METADATA).await, instance.ask(METADATA).await), (Ok(b'm'), Ok(b'm')));
    });
}

#[test]
fn nothing_leaves_the_pod_while_the_rules_are_missing() {
    with_pod(spec(), async |World { pod, vpc, .. }| {
        let listener = vpc.udp(METADATA);
        pod.shell("ip address add 10.0.0.77/32 dev eth0");
        shell("nft flush ruleset");
        for source in ["10.0.0.1:0", "10.0.0.77:0"] {
            pod.udp(source).send_to(b"?", METADATA).await.unwrap();
            assert!(is_silent(listener.recv(&mut [0])).await, "{source}");
        }
    });
}

#[test]
fn the_pod_cannot_send_from_another_address() {
    with_pod(spec(), async |World { pod, vpc, .. }| {
        let listener = vpc.udp("10.0.0.2:53");
        pod.shell("ip address add 10.0.0.77/32 dev eth0");
        for source in ["10.0.0.77:0", "10.0.0.1:0"] {
            pod.udp(source).send_to(b"?", "10.0.0.2:53").await.unwrap();
        }
        assert_eq!(listener.recv_from(&mut [0]).await.unwrap().1.ip().to_string(), ADDRESS);
    });
}

fn allow(host: u8, ports: &[(Protocol, u32, u32)]) -> Option<AllowList> {
    let address = Ipv4Addr::new(10, 0, 0, host).to_bits();
    let ports = ports.iter().map(|&(protocol, first, last)| PortRange { protocol: protocol.into(), first, last });
    let peers = vec![AddressRange { first: address, last: address }];
    Some(AllowList { rules: vec![AllowRule { peers, ports: ports.collect() }] })
}

fn policy(ingress: Option<AllowList>, egress: Option<AllowList>) -> ServiceChanges {
    ServiceChanges { policy: Some(NetworkPolicy { ingress, egress }), ..table(Vec::new()) }
}

#[test]
fn ingress_is_by_peer_protocol_and_port_and_holds_through_a_restart() {
    with_pod(spec(), async |World { network, dir, instance, pod, vpc }| {
        for port in 80..=82 {
            pod.serve(&format!("0.0.0.0:{port}"), port);
        }
        instance.serve(&format!("0.0.0.0:{AGENT_PORT}"), b'i');
        vpc.serve("10.0.0.3:1", 1);
        let mut open = vpc.connect("10.0.0.1:82").await.unwrap();
        network.apply_changes(&policy(allow(2, &[(Tcp, 80, 81), (Udp, 82, 82)]), None)).await.unwrap();
        assert!(is_silent(ask(&mut open)).await);

        for _ in 0..2 {
            assert_eq!((vpc.ask("10.0.0.1:80").await, vpc.ask("10.0.0.1:81").await), (Ok(80), Ok(81)));
            assert_eq!(vpc.ask_udp("10.0.0.2:0", "10.0.0.1:82").await, Ok(82));
            let closed = tokio::join!(
                is_silent(vpc.ask("10.0.0.1:82")),
                is_silent(vpc.ask_udp("10.0.0.2:0", "10.0.0.1:80")),
                is_silent(vpc.ask_udp("10.0.0.3:0", "10.0.0.1:82")),
            );
            assert_eq!(closed, (true, true, true));
            assert_eq!((pod.ask("10.0.0.3:1").await, pod.ask("10.0.0.1:82").await), (Ok(1), Ok(82)));
            assert_eq!(vpc.ask("10.0.0.1:9440").await, Ok(b'i'));
            Network::prepare(settings(&dir)).await.unwrap();
        }
    });
}

#[test]
fn egress_is_judged_by_the_endpoint_behind_a_service() {
    with_pod(spec(), async |World { network, instance, pod, vpc, .. }| {
        let (friend, stranger) = (vpc.serve("10.0.0.2:1", 2), vpc.serve("10.0.0.3:1", 3));
        pod.serve("0.0.0.0:80", 80);
        let upserts = vec![route(Tcp, "10.96.0.2:80", &[friend]), route(Tcp, "10.96.0.3:80", &[stranger])];
        network.apply_changes(&ServiceChanges { upserts, ..policy(None, allow(2, &[])) }).await.unwrap();

        assert_eq!((pod.ask("10.96.0.2:80").await, pod.ask_udp("0.0.0.0:0", "10.0.0.2:1").await), (Ok(2), Ok(2)));
        assert_eq!(tokio::join!(is_silent(pod.ask("10.96.0.3:80")), is_silent(pod.ask("10.0.0.3:1"))), (true, true));
        assert_eq!((instance.ask("10.0.0.3:1").await, vpc.ask("10.0.0.1:80").await), (Ok(3), Ok(80)));

        network.apply_changes(&policy(None, None)).await.unwrap();
        assert_eq!(pod.ask("10.0.0.3:1").await, Ok(3));
    });
}

/// With raw sockets, since a kernel can forward and track SCTP without having its sockets.
#[test]
fn sctp_is_judged_by_its_ports() {
    with_pod(spec(), async |World { network, pod, vpc, .. }| {
        shell("echo 0 >/proc/sys/net/netfilter/nf_conntrack_checksum");
        let list = || allow(2, &[(Sctp, 5, 5), (Tcp, 6, 6)]);
        network.apply_changes(&policy(list(), list())).await.unwrap();
        let open = |place: &Place| {
            let socket =
                place.within(|| Ok(rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::SCTP))?));
            let socket = std::net::UdpSocket::from(socket);
            socket.set_nonblocking(true).unwrap();
            UdpSocket::from_std(socket).unwrap()
        };
        for (from, to, address) in [(&pod, &vpc, "10.0.0.2:0"), (&vpc, &pod, "10.0.0.1:0")] {
            let (sender, receiver) = (open(from), open(to));
            for port in [6, 5] {
                let header = [0, 99, 0, port, 0, 0, 0, 0, 0, 0, 0, 0];
                let init = [1, 0, 0, 20, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1];
                sender.send_to(&[&header[..], &init].concat(), address).await.unwrap();
            }
            let mut packet = [0; 64];
            receiver.recv(&mut packet).await.unwrap();
            assert_eq!(packet[20..24], [0, 99, 0, 5], "to {address}");
        }
    });
}

#[test]
fn the_pod_can_make_no_device_on_the_instances() {
    with_pod(spec(), async |World { pod, .. }| {
        let index = shell("ip -o link show eth0 | cut -d: -f1");
        let make = format!("ip link add own link if{} link-netnsid 0 type macvlan 2>&1 || true", index.trim());
        assert!(pod.shell("ip link show eth0").contains("link-netnsid 0"));
        assert!(pod.shell(&make).starts_with("RTNETLINK answers"));
    });
}

#[test]
fn a_new_policy_stops_the_replies_of_an_open_flow() {
    with_pod(spec(), async |World { network, pod, vpc, .. }| {
        let (server, client) = (pod.udp("0.0.0.0:80"), vpc.udp("10.0.0.2:5000"));
        client.send_to(b"?", "10.0.0.1:80").await.unwrap();
        let (_, peer) = server.recv_from(&mut [0]).await.unwrap();
        let reply = async || (server.send_to(b"!", peer).await.unwrap(), client.recv(&mut [0]).await.unwrap());
        network.apply_changes(&policy(allow(2, &[(Protocol::Udp, 80, 80)]), Some(AllowList::default()))).await.unwrap();
        assert_eq!(reply().await, (1, 1));
        network.apply_changes(&policy(allow(3, &[]), None)).await.unwrap();
        assert!(is_silent(reply()).await);
    });
}

#[test]
fn a_probe_passes_the_rules_by_which_a_pod_captures_its_outgoing_connections() {
    let security =
        Some(vm_agent_proto::v1::Security { add_capabilities: vec!["NET_ADMIN".into()], ..Default::default() });
    let containers = vec![vm_agent_proto::v1::Container { security, ..Default::default() }];
    with_pod(PodSpec { containers, ..spec() }, async |World { pod, .. }| {
        pod.serve("0.0.0.0:80", 7);
        pod.shell(
            "nft 'add table ip mesh; add chain ip mesh out { type nat hook output priority -100; };
                  add rule ip mesh out meta l4proto tcp redirect to 15001'",
        );
        assert_eq!(pod.ask("10.0.0.1:80").await, Ok(7));
        assert!(pod.within(|| Ok(std::net::TcpStream::connect("10.0.0.1:80"))).is_err());
    });
}
