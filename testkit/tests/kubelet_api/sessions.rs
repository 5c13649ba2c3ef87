//! Exec and attach.

use std::sync::atomic::Ordering::SeqCst;

use futures::{SinkExt, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{AttachParams, TerminalSize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio_tungstenite::tungstenite::Message;

use crate::node::{TRANSPORTS, TestNode, Transport, eventually, pattern, reply, text, with_timeout};

#[tokio::test]
async fn kubectl_gets_both_outputs_and_the_exit_code() {
    let node = TestNode::start().await;
    for transport in TRANSPORTS {
        let output = node.kubectl_with(transport, "exec p -c main -- fail 'a b&c=é' '' +", b"").await;
        assert_eq!((output.status.code(), text(&output.stdout).as_str()), (Some(9), "a b&c=é||+"), "{output:?}");
        assert_eq!(text(&output.stderr), "errcommand terminated with exit code 9\n");
    }
}

#[tokio::test]
async fn input_comes_back_whole_through_exec_and_attach() {
    let (node, input) = (TestNode::start().await, pattern(8 << 20));
    for transport in TRANSPORTS {
        for arguments in ["exec -i p -- cat", "attach -q -i p"] {
            let output = node.kubectl_with(transport, arguments, &input).await;
            assert!(output.status.success(), "{transport:?} {arguments}: {}", text(&output.stderr));
            assert!(output.stdout == input, "{transport:?} {arguments}: got {} bytes", output.stdout.len());
        }
    }
}

#[tokio::test]
async fn a_session_that_cannot_start_or_breaks_off_is_a_failure() {
    let node = TestNode::start().await;
    for transport in TRANSPORTS {
        for (arguments, words) in [
            ("exec p -- vanish", "the stream ended without an exit code"),
            ("exec p -- sl", "error executing command in container: sl: not found"),
            ("exec p -c late -- cat", r#"container not found ("late")"#),
        ] {
            let output = node.kubectl_with(transport, arguments, b"").await;
            assert!(!output.status.success() && text(&output.stderr).contains(words), "{transport:?}: {output:?}");
        }
    }
}

#[tokio::test]
async fn the_death_of_the_node_is_never_exit_0() {
    for transport in TRANSPORTS {
        let node = TestNode::start().await;
        let mut kubectl = node.spawn_kubectl(transport, "exec p -- hang");
        with_timeout(kubectl.stdout.as_mut().unwrap().read_exact(&mut [0; 8])).await.unwrap();
        node.server.abort();
        let output = with_timeout(kubectl.wait_with_output()).await.unwrap();
        assert!(!output.status.success(), "{transport:?}: {output:?}");
        assert!(text(&output.stderr).contains("the connection to the node was lost"), "{output:?}");
        node.until_open_streams(0).await;
    }
}

#[tokio::test]
async fn a_client_that_does_not_read_holds_the_command_back_and_its_leaving_hangs_up() {
    let node = TestNode::start().await;
    let kubectl = node.spawn_kubectl(Transport::Spdy, "exec p -- flood");
    let mut last = 0;
    let at_rest = eventually(async || {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        let now = node.provider.flooded.load(SeqCst);
        // Socket buffers and kubectl's own queues hold some tens of MiB.
        assert!(now < 256 << 20, "{now} bytes were taken from the command");
        (now > 0 && now == std::mem::replace(&mut last, now)).then_some(())
    });
    at_rest.await;
    drop(kubectl);
    node.until_open_streams(0).await;
}

#[tokio::test]
async fn kube_rs_resizes_a_terminal() {
    let node = TestNode::start().await;
    let pods = Api::<Pod>::namespaced(node.client.clone(), &node.name);
    let mut session = pods.exec("p", ["cat"], &AttachParams::interactive_tty().container("main")).await.unwrap();
    let (mut sizes, mut stdin) = (session.terminal_size().unwrap(), session.stdin().unwrap());
    let mut lines = BufReader::new(session.stdout().unwrap()).lines();
    for (width, height) in [(80, 24), (132, 50)] {
        sizes.send(TerminalSize { width, height }).await.unwrap();
        assert_eq!(with_timeout(lines.next_line()).await.unwrap().unwrap(), format!("{width}x{height}"));
    }
    stdin.shutdown().await.unwrap();
    assert_eq!(with_timeout(session.take_status().unwrap()).await.unwrap().status.unwrap(), "Success");
}

#[tokio::test]
async fn each_websocket_protocol_frames_output_and_status_in_its_own_way() {
    let node = TestNode::start().await;
    let path = "/exec/{ns}/p/main?command=fail&command=out&output=1&error=1";
    let plain = ["\x01", "\x01out", "\x02err"];
    let encoded = ["1", "1b3V0", "2ZXJy"];
    for (protocol, outputs, status_begins) in [
        ("", plain, "\x03command terminated with non-zero exit code: 9"),
        ("channel.k8s.io", plain, "\x03command terminated"),
        ("v4.channel.k8s.io", plain, "\x03{"),
        ("v5.channel.k8s.io", plain, "\x03{"),
        ("base64.channel.k8s.io", encoded, "3Y29tbWFu"),
        ("v4.base64.channel.k8s.io", encoded, "3ey"),
    ] {
        let mut socket = node.websocket(path, protocol).await;
        let mut next = async || with_timeout(socket.next()).await.unwrap().unwrap();
        for output in outputs {
            assert_eq!(text(&next().await.into_data()), output, "{protocol}");
        }
        assert!(text(&next().await.into_data()).starts_with(status_begins), "{protocol}");
        assert!(next().await.is_close());
    }
}

#[tokio::test]
async fn websockets_carry_input_and_in_version_5_its_end() {
    let node = TestNode::start().await;
    let path = format!("/exec/{{ns}}/p/{}/main?command=cat&input=1&output=1", node.uid);
    let mut socket = node.websocket(&path, "v4.base64.channel.k8s.io").await;
    socket.send(Message::text("0aGk=")).await.unwrap();
    assert_eq!(with_timeout(socket.skip(1).next()).await.unwrap().unwrap(), Message::text("1aGk="));

    let mut socket = node.websocket(&path, "v5.channel.k8s.io").await;
    for message in [&b"\x09stray"[..], b"", b"\0hi", b"\xff\0"] {
        socket.send(Message::binary(message)).await.unwrap();
    }
    let replies: Vec<_> = with_timeout(socket.skip(1).take(2).map(|m| text(&m.unwrap().into_data())).collect()).await;
    assert_eq!(replies, ["\x01hi", "\x03{\"metadata\":{},\"status\":\"Success\"}"]);
}

#[tokio::test]
async fn malformed_requests_are_refused_before_anything_runs() {
    let node = TestNode::start().await;
    for (path, protocol, code, words) in [
        ("/exec/{ns}/p/main?output=1", "v4.channel.k8s.io", 400, "at least one command"),
        ("/exec/{ns}/p/main?command=hang", "v4.channel.k8s.io", 400, "at least 1 of stdin, stdout, stderr"),
        ("/exec/{ns}/p/main?command=hang&output=1", "v9.channel.k8s.io", 403, "unable to negotiate protocol"),
        ("/exec/{ns}/p/main?command=hang&output=1", "v3.channel.k8s.io", 403, "unable to negotiate protocol"),
        ("/exec/{ns}/p/other-uid/main?command=hang&output=1", "v4.channel.k8s.io", 404, "does not exist"),
    ] {
        let request = node.request(path).header("connection", "Upgrade").header("upgrade", "SPDY/3.1");
        let (status, body) = reply(request.header("x-stream-protocol-version", protocol)).await;
        assert!(status == code && body.contains(words), "{path}: {status} {body}");
    }
    assert_eq!(node.get("/exec/{ns}/p/main?command=hang&output=1").await.0, 400);
    assert_eq!(node.provider.open_streams(), 0);
}
