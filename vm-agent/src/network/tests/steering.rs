//! One address, two namespaces.

use tokio::net::TcpSocket;
use vm_agent_proto::v1::{PortMapping, Protocol};

use super::*;

#[test]
fn callers_reach_the_pod_except_at_the_ports_that_the_instance_keeps() {
    with_pod(spec(), async |World { instance, pod, vpc, .. }| {
        for port in [22, 53, 8080, AGENT_PORT] {
            instance.serve(&format!("0.0.0.0:{port}"), b'i');
            pod.serve(&format!("0.0.0.0:{port}"), b'p');
        }
        for (port, over_tcp) in [(22, b'i'), (53, b'p'), (8080, b'p'), (AGENT_PORT, b'i')] {
            let address = format!("{ADDRESS}:{port}");
            assert_eq!((vpc.ask(&address).await, vpc.ask_udp("0.0.0.0:0", &address).await), (Ok(over_tcp), Ok(b'p')));
            assert_eq!((pod.ask(&address).await, instance.ask(&address).await), (Ok(b'p'), Ok(b'i')), "{port}");
        }
        assert_eq!(vpc.ask("10.0.0.1:81").await, Err(ErrorKind::ConnectionRefused));
        assert!(is_silent(pod.ask(&format!("169.254.1.1:{AGENT_PORT}"))).await);

        instance.serve("0.0.0.0:68", b'i');
        assert_eq!(vpc.ask_udp("0.0.0.0:67", "10.0.0.1:68").await, Ok(b'i'), "DHCP");
    });
}

#[test]
fn the_pod_and_the_instance_may_use_the_same_ports_to_the_same_server() {
    with_pod(spec(), async |World { instance, pod, vpc, .. }| {
        let server = vpc.serve("10.0.0.2:443", 7);
        for (port, order) in [(40000, [&instance, &pod]), (40001, [&pod, &instance])] {
            let mut streams = Vec::new();
            for place in order {
                let socket = place.within(TcpSocket::new_v4);
                socket.bind(([10, 0, 0, 1], port).into()).unwrap();
                streams.push(socket.connect(server).await.unwrap());
            }
            for stream in &mut streams {
                assert_eq!(ask(stream).await.unwrap(), 7);
            }
        }
        assert_eq!(pod.ask("10.0.0.2:1").await, Err(ErrorKind::ConnectionRefused));
    });
}

#[test]
fn a_host_port_leads_to_its_container_port_unless_the_instance_keeps_it() {
    let mapping = |host_port| PortMapping { protocol: Protocol::Tcp.into(), host_port, container_port: 8080 };
    let port_mappings = vec![mapping(80), mapping(AGENT_PORT.into())];
    with_pod(PodSpec { port_mappings, ..spec() }, async |World { instance, pod, vpc, .. }| {
        pod.serve("0.0.0.0:8080", b'p');
        instance.serve(&format!("0.0.0.0:{AGENT_PORT}"), b'i');
        let mut own = pod.within(TcpSocket::new_v4).connect("10.0.0.1:80".parse().unwrap()).await.unwrap();
        assert_eq!((vpc.ask("10.0.0.1:80").await, ask(&mut own).await.unwrap()), (Ok(b'p'), b'p'));
        assert_eq!(pod.ask("127.0.0.1:80").await, Err(ErrorKind::ConnectionRefused));
        assert_eq!(vpc.ask("10.0.0.1:9440").await, Ok(b'i'));
    });
}

#[test]
fn with_host_network_all_stays_on_the_instance() {
    with_pod(PodSpec { host_network: true, ..spec() }, async |World { instance, vpc, .. }| {
        instance.serve("0.0.0.0:8080", b'i');
        assert_eq!(vpc.ask("10.0.0.1:8080").await, Ok(b'i'));
    });
}

#[test]
fn a_pod_that_version_1_started_stays_in_the_instances_namespace_with_its_host_ports() {
    with_pod(PodSpec { host_network: true, ..spec() }, async |World { instance, vpc, dir, .. }| {
        let dir = dir.join("older");
        std::fs::create_dir(&dir).unwrap();
        let text = r#"{"seed":7,"pod":{"allowMetadata":true,"ports":[{"protocol":"udp","host":53,"container":5353}]}}"#;
        std::fs::write(dir.join("network-v1.json"), text).unwrap();
        instance.serve("0.0.0.0:5353", b'i');

        Network::prepare(settings(&dir)).await.unwrap();

        assert_eq!(settings(&dir).namespace(), None);
        assert_eq!(vpc.ask_udp("0.0.0.0:0", "10.0.0.1:53").await, Ok(b'i'));
    });
}
