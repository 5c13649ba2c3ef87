//! The rules at work, each test in a network namespace of its own with servers of its own.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use vm_agent_proto::v1::Protocol::{Sctp, Tcp, Udp};
use vm_agent_proto::v1::{PodSpec, PortMapping, ServiceChanges};

use super::guard::Guard;
use super::rules::{Network, Saved};
use super::services::tests::{route, table};
use crate::test_support::{Privilege, isolated, shell};

const AGENT_PORT: u16 = 9440;
const METADATA: &str = "10.0.0.1:1338";

/// The instance has 10.0.0.1 and fd00::1, and a default route that leads nowhere.
fn on_instance(test: impl AsyncFnOnce(Network, &Path)) {
    isolated(Privilege::Full, || {
        shell(
            "ip link set lo up; ip link add eth0 type veth peer name far; ip link set far up; ip link set eth0 up
             ip address add 10.0.0.1/24 dev eth0; ip address add fd00::1/64 dev eth0 nodad
             ip route add default dev eth0; ip -6 route add default dev eth0",
        );
        let dir = tempfile::tempdir().unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let test = async { test(start(dir.path()).await, dir.path()).await };
        runtime.block_on(async { tokio::time::timeout(Duration::from_secs(300), test).await }).unwrap();
    });
}

async fn start(dir: &Path) -> Network {
    Network::prepare(dir, AGENT_PORT, &[METADATA.parse().unwrap()]).await.unwrap()
}

/// Answers TCP and UDP with its own port.
async fn server(address: &str) -> SocketAddr {
    let (tcp, udp) = (TcpListener::bind(address).await.unwrap(), UdpSocket::bind(address).await.unwrap());
    let address = tcp.local_addr().unwrap();
    tokio::spawn(async move {
        let mut request = [0];
        loop {
            tokio::select! {
                Ok((mut stream, _)) = tcp.accept() => drop(stream.write_u16(address.port()).await),
                Ok((_, client)) = udp.recv_from(&mut request) => drop(udp.send_to(&address.port().to_be_bytes(), client).await),
            }
        }
    });
    address
}

async fn ask(address: &str) -> Result<u16, ErrorKind> {
    async { TcpStream::connect(address).await?.read_u16().await }.await.map_err(|error| error.kind())
}

async fn ask_udp(client: &UdpSocket) -> io::Result<u16> {
    let mut answer = [0; 2];
    client.send(b"?").await?;
    client.recv(&mut answer).await.map(|_| u16::from_be_bytes(answer))
}

fn update(upsert: vm_agent_proto::v1::ServiceRoute) -> ServiceChanges {
    ServiceChanges { upserts: vec![upsert], ..ServiceChanges::default() }
}

#[test]
fn services_lead_to_their_endpoints_and_follow_changes() {
    on_instance(async |network, _| {
        let (a, b, six) = (server("10.0.0.1:1").await, server("10.0.0.1:2").await, server("[fd00::1]:6").await);
        let routes = vec![
            route(Tcp, "10.96.0.1:80", &[a, b]),
            route(Tcp, "10.96.0.2:80", &[]),
            route(Tcp, "[fd96::1]:80", &[six]),
            route(Tcp, "[fd96::2]:80", &[]),
            route(Sctp, "10.96.0.1:80", &[a]),
        ];
        network.apply_services(&table(routes)).await.unwrap();
        let mut seen = BTreeSet::new();
        while seen.len() < 2 {
            seen.insert(ask("10.96.0.1:80").await.unwrap());
        }
        assert_eq!(ask("[fd96::1]:80").await, Ok(6));
        assert_eq!(ask("10.96.0.2:80").await, Err(ErrorKind::ConnectionRefused));
        assert_eq!(ask("[fd96::2]:80").await, Err(ErrorKind::ConnectionRefused));

        let mut changes = update(route(Tcp, "10.96.0.2:80", &[b]));
        changes.removals.extend(route(Tcp, "[fd96::1]:80", &[]).address);
        network.apply_services(&changes).await.unwrap();
        assert_eq!(ask("10.96.0.2:80").await, Ok(2));
        assert!(!shell("nft list ruleset").contains("fd96::1"));
    });
}

#[test]
fn a_udp_flow_leaves_an_endpoint_that_is_gone() {
    on_instance(async |network, _| {
        network.apply_services(&table(vec![])).await.unwrap();
        // The kernel lists flows of other protocols too.
        assert_eq!(ask(&server("10.0.0.1:3").await.to_string()).await, Ok(3));
        for (service, own) in [("10.96.0.10:53", "10.0.0.1"), ("[fd96::10]:53", "[fd00::1]")] {
            let (a, b) = (server(&format!("{own}:1")).await, server(&format!("{own}:2")).await);
            let client = UdpSocket::bind(format!("{own}:0")).await.unwrap();
            client.connect(service).await.unwrap();
            client.send(b"before the Service exists").await.unwrap();
            for (endpoints, expected) in [(&[a][..], 1), (&[a, b], 1), (&[b], 2)] {
                network.apply_services(&update(route(Udp, service, endpoints))).await.unwrap();
                client.take_error().unwrap();
                assert_eq!(ask_udp(&client).await.unwrap(), expected);
            }
            network.apply_services(&update(route(Udp, service, &[]))).await.unwrap();
            assert!(ask_udp(&client).await.is_err());
        }
    });
}

#[test]
fn a_large_table_is_restored_after_someone_wipes_the_rules() {
    on_instance(async |network, _| {
        let (a, b) = (server("10.0.0.1:1").await, server("10.0.0.1:2").await);
        // Without the real root, nft cannot enlarge its socket's buffer for more.
        let count = if crate::privilege::needs_userxattr() { 500 } else { 5000 };
        let routes = (1..=count).map(|port| route(Tcp, &format!("10.96.0.1:{port}"), &[a])).collect();
        network.apply_services(&table(routes)).await.unwrap();
        shell("nft flush ruleset");
        network.apply_services(&update(route(Tcp, "10.96.0.1:7", &[b]))).await.unwrap();
        assert_eq!((ask("10.96.0.1:7").await, ask(&format!("10.96.0.1:{count}")).await), (Ok(2), Ok(1)));

        let wipe_and_wait = async {
            for wipe in ["nft flush ruleset", "nft flush map inet solopod routes_ip"] {
                shell(wipe);
                while !shell("nft list ruleset").contains("goto pick_ip_1") {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                assert_eq!(ask("10.96.0.1:7").await, Ok(2));
            }
        };
        tokio::select! {
            biased;
            ended = network.keep() => panic!("{ended:?}"),
            () = wipe_and_wait => {}
        }
    });
}

#[test]
fn only_the_agent_reaches_the_metadata_service_unless_the_pod_may() {
    on_instance(async |network, _| {
        let metadata = server(METADATA).await;
        server("10.0.0.1:80").await;
        let as_agent = async || network.connect_metadata(metadata).await.unwrap().read_u16().await.unwrap();
        network.apply_services(&table(vec![route(Tcp, "10.96.0.1:80", &[metadata])])).await.unwrap();
        assert_eq!((ask(METADATA).await, ask("10.0.0.1:80").await), (Err(ErrorKind::ConnectionRefused), Ok(80)));
        // The refusal of a translated connection may not find its way back, so silence counts too.
        let through_service = tokio::time::timeout(Duration::from_millis(300), ask("10.96.0.1:80")).await;
        assert!(!matches!(through_service, Ok(Ok(_))));
        assert_eq!(as_agent().await, 1338);

        network.apply_pod(&PodSpec { allow_metadata: true, ..PodSpec::default() }).await.unwrap();
        assert_eq!((ask(METADATA).await, as_agent().await), (Ok(1338), 1338));
    });
}

#[test]
fn a_wrong_mark_is_dropped_and_the_interface_check_stands_alone() {
    on_instance(async |network, _| {
        let metadata = server(METADATA).await;
        let is_silent = async |mark| {
            let socket = tokio::net::TcpSocket::new_v4().unwrap();
            Guard::for_this_machine(AGENT_PORT, &[], mark).admit(&socket).unwrap();
            tokio::time::timeout(Duration::from_millis(300), socket.connect(metadata)).await.is_err()
        };
        assert!(is_silent(1).await);
        // As for a packet socket, whose frames pass no IP hook.
        shell("nft flush chain inet solopod guard_out");
        assert!(is_silent(0).await && is_silent(1).await);
        assert_eq!(network.connect_metadata(metadata).await.unwrap().read_u16().await.unwrap(), 1338);
    });
}

#[test]
fn host_ports_are_mapped_and_the_agents_port_is_closed() {
    on_instance(async |network, _| {
        server("10.0.0.1:8080").await;
        server(&format!("0.0.0.0:{AGENT_PORT}")).await;
        let pod = |host_port| {
            let mapping = PortMapping { protocol: Tcp.into(), host_port, container_port: 8080 };
            PodSpec { port_mappings: vec![mapping], ..PodSpec::default() }
        };
        network.apply_pod(&pod(80)).await.unwrap();
        assert_eq!(ask("10.0.0.1:80").await, Ok(8080));
        for address in ["127.0.0.1:80", "127.0.0.1:9440", "10.0.0.1:9440"] {
            assert_eq!(ask(address).await, Err(ErrorKind::ConnectionRefused), "{address}");
        }
        let refusal = network.apply_pod(&pod(AGENT_PORT.into())).await.unwrap_err();
        assert!(refusal.is_bad_input() && refusal.cause().message.contains("9440 is reserved"));

        let from_outside = format!(
            "unshare --net bash -ec '
             nsenter -n -t {} ip link set far netns $$
             ip address add 10.0.0.2/24 dev far; ip link set far up
             for port in 80 9440; do head -c2 </dev/tcp/10.0.0.1/$port | od -An -tx1; done'",
            std::process::id()
        );
        let answers = tokio::task::spawn_blocking(move || shell(&from_outside)).await.unwrap();
        assert_eq!(answers, " 1f 90\n 24 e0\n");
    });
}

#[test]
fn a_restart_disturbs_nothing_and_the_next_table_replaces_the_old() {
    on_instance(async |network, dir| {
        let (a, b) = (server("10.0.0.1:1").await, server(METADATA).await);
        network
            .apply_services(&table(vec![route(Tcp, "10.96.0.1:80", &[a]), route(Tcp, "10.96.0.2:80", &[a, b])]))
            .await
            .unwrap();
        network.apply_pod(&PodSpec { allow_metadata: true, ..PodSpec::default() }).await.unwrap();
        let rules = shell("nft list ruleset").lines().count();

        let network = start(dir).await;
        assert_eq!(shell("nft list ruleset").lines().count(), rules);
        assert_eq!((ask("10.96.0.1:80").await, ask(METADATA).await), (Ok(1), Ok(1338)));
        network.apply_services(&table(vec![route(Tcp, "10.96.0.1:80", &[b])])).await.unwrap();
        assert_eq!(ask("10.96.0.1:80").await, Ok(1338));
        assert!(!shell("nft list ruleset").contains("10.96.0.2"));
    });
}

#[test]
fn version_1_of_the_saved_state_is_read() {
    let text = r#"{"seed":7,"pod":{"allowMetadata":true,"ports":[{"protocol":"udp","host":53,"container":5353}]}}"#;
    let saved: Saved = serde_json::from_str(text).unwrap();
    assert!(saved.seed == 7 && saved.pod.allow_metadata);
    assert!(saved.pod.script().contains("meta l4proto 17 th dport 53 fib daddr type local dnat to :5353"));
}
