//! Port forwarding.

use futures::future::join_all;
use futures::{SinkExt, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::Child;
use tokio_tungstenite::tungstenite::Message;

use crate::node::{TRANSPORTS, TestNode, Transport, pattern, text, with_timeout};
use crate::provider::{ECHO_PORT, GREETING_PORT};

/// Returns kubectl and the address that it listens on.
async fn forward(node: &TestNode<'_>, transport: Transport, port: u16) -> (Child, String) {
    let mut kubectl = node.spawn_kubectl(transport, &format!("port-forward --address=127.0.0.1 p :{port}"));
    let mut line = String::new();
    with_timeout(BufReader::new(kubectl.stdout.as_mut().unwrap()).read_line(&mut line)).await.unwrap();
    (kubectl, line.split(' ').nth(2).expect("kubectl should name its address").to_owned())
}

#[tokio::test]
async fn many_connections_at_once_each_get_their_own_bytes_and_their_end() {
    let node = TestNode::start().await;
    for transport in TRANSPORTS {
        let (_kubectl, address) = forward(&node, transport, ECHO_PORT).await;
        let round_trip = async |length: usize| {
            let (sent, mut received) = (pattern(length), Vec::new());
            let (mut reader, mut writer) = TcpStream::connect(&address).await.unwrap().into_split();
            let sending = async { writer.write_all(&sent).await.and(writer.shutdown().await) };
            tokio::try_join!(sending, reader.read_to_end(&mut received)).unwrap();
            assert!(received == sent, "{transport:?}: {} of {length} bytes", received.len());
        };
        with_timeout(join_all((0..20).map(|number| round_trip(number * 40_000)))).await;
        with_timeout(round_trip(8 << 20)).await;
        node.until_open_streams(0).await;
    }
}

#[tokio::test]
async fn a_refused_connection_is_reported_as_by_a_kubelet() {
    let node = TestNode::start().await;
    for transport in TRANSPORTS {
        let (kubectl, address) = forward(&node, transport, 1).await;
        let _connection = TcpStream::connect(&address).await.unwrap();
        let output = with_timeout(kubectl.wait_with_output()).await.unwrap();
        let words = format!("error forwarding port 1 to pod p, uid {}: connection refused", node.uid);
        assert!(text(&output.stderr).contains(&words), "{output:?}");
    }
}

#[tokio::test]
async fn the_end_of_kubectl_closes_its_connections() {
    let node = TestNode::start().await;
    let (kubectl, address) = forward(&node, Transport::WebSocket, GREETING_PORT).await;
    let mut connection = TcpStream::connect(&address).await.unwrap();
    with_timeout(connection.read_exact(&mut [0; 5])).await.unwrap();
    assert_eq!(node.provider.open_streams(), 1);
    drop(kubectl);
    node.until_open_streams(0).await;
}

#[tokio::test]
async fn kube_rs_forwards_a_port() {
    let node = TestNode::start().await;
    let pods = Api::<Pod>::namespaced(node.client.clone(), &node.name);
    let mut forwarder = pods.portforward("p", &[ECHO_PORT]).await.unwrap();
    let (mut stream, mut echo) = (forwarder.take_stream(ECHO_PORT).unwrap(), [0; 4]);
    stream.write_all(b"ping").await.unwrap();
    with_timeout(stream.read_exact(&mut echo)).await.unwrap();
    assert_eq!(&echo, b"ping");
}

#[tokio::test]
async fn one_failed_port_of_a_websocket_leaves_the_other_working() {
    let node = TestNode::start().await;
    let mut socket = node.websocket("/portForward/{ns}/p?port=1,7", "v4.channel.k8s.io").await;
    let mut opening: Vec<_> =
        with_timeout((&mut socket).take(5).map(|m| text(&m.unwrap().into_data())).collect()).await;
    opening.sort();
    let failure = format!("\x01error forwarding port 1 to pod p, uid {}: connection refused", node.uid);
    assert_eq!(opening, ["\0\x01\0", "\x01\x01\0", &failure, "\x02\x07\0", "\x03\x07\0"]);
    for message in [&b"\0lost"[..], b"\x02ping"] {
        socket.send(Message::binary(message)).await.unwrap();
    }
    assert_eq!(with_timeout(socket.next()).await.unwrap().unwrap(), Message::binary(&b"\x02ping"[..]));
}

#[tokio::test]
async fn spdy_passes_through_a_websocket_tunnel() {
    let node = TestNode::start().await;
    let mut socket = node.websocket("/portForward/{ns}/p", "SPDY/3.1+portforward.k8s.io").await;
    let ping = &[0x80, 3, 0, 6, 0, 0, 0, 4, 0, 0, 0, 1];
    for part in ping.chunks(5) {
        socket.send(Message::binary(part)).await.unwrap();
    }
    assert_eq!(with_timeout(socket.next()).await.unwrap().unwrap(), Message::binary(&ping[..]));
}
