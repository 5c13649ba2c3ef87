//! exec, attach, cp and port-forward.

use futures::SinkExt;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{AttachParams, TerminalSize};
use serde_json::json;
use testkit::sandbox::Fault;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::support::*;
use crate::harness::TestNamespace;
use crate::harness::pods::{IDLE, instance, spec};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Transport {
    WebSocket,
    Spdy,
}

const TRANSPORTS: [Transport; 2] = [Transport::WebSocket, Transport::Spdy];

fn kubectl(space: &TestNamespace, transport: Transport, arguments: &[&str]) -> Talk {
    let mut command = space.command(arguments);
    for switch in ["KUBECTL_REMOTE_COMMAND_WEBSOCKETS", "KUBECTL_PORT_FORWARD_WEBSOCKETS"] {
        command.env(switch, (transport == Transport::WebSocket).to_string());
    }
    Talk::start(command)
}

#[tokio::test]
async fn exec_carries_input_both_outputs_and_the_exit_code() {
    let space = TestNamespace::new().await;
    space.start("idle", spec(IDLE)).await;
    for transport in TRANSPORTS {
        let script = "read first; echo got $first; cat; echo problem >&2; exit 9";
        let mut exec = kubectl(&space, transport, &["exec", "-i", "idle", "--", "sh", "-c", script]);
        exec.say("one\n").await;
        assert_eq!(exec.line().await, "got one");
        exec.say("two").await;
        let errors = "problem\ncommand terminated with exit code 9\n";
        assert_eq!(exec.finish().await, (9, "two".into(), errors.into()), "{transport:?}");

        let (code, _, errors) = kubectl(&space, transport, &["exec", "idle", "--", "no-such-program"]).finish().await;
        assert_ne!(code, 0);
        assert_holds(&errors, "executable file not found");
    }
}

#[tokio::test]
async fn the_oldest_websocket_protocol_sends_output_and_no_status() {
    let space = TestNamespace::new().await;
    space.start("idle", spec(IDLE)).await;
    let messages =
        space.websocket_messages("idle/exec?command=echo&command=hi&stdout=1&stderr=1", "channel.k8s.io").await;
    assert_eq!(messages.into_iter().filter(|message| message.len() > 1).collect::<Vec<_>>(), [b"\x01hi\n"]);
}

#[tokio::test]
async fn a_terminal_is_resized_and_takes_control_characters() {
    let space = TestNamespace::new().await;
    space.start("idle", spec(IDLE)).await;
    let pods = Api::<Pod>::namespaced(space.client.clone(), &space.name);
    let script = "trap 'exit 0' INT; while true; do stty size; sleep 0.1; done";
    let mut session = pods.exec("idle", ["sh", "-c", script], &AttachParams::interactive_tty()).await.unwrap();
    let (mut sizes, mut input) = (session.terminal_size().unwrap(), session.stdin().unwrap());
    let mut lines = BufReader::new(session.stdout().unwrap()).lines();
    for (width, height) in [(80, 24), (132, 50)] {
        sizes.send(TerminalSize { width, height }).await.unwrap();
        in_time(async { while lines.next_line().await.unwrap().unwrap() != format!("{height} {width}") {} }).await;
    }

    input.write_all(b"\x03").await.unwrap();

    in_time(async { while lines.next_line().await.unwrap().is_some() {} }).await;
    assert_eq!(in_time(session.take_status().unwrap()).await.unwrap().status.unwrap(), "Success");
}

#[tokio::test]
async fn attach_talks_to_the_containers_own_process_and_leaves_it_running() {
    let space = TestNamespace::new().await;
    let main = shell("main", "while read line; do echo heard $line; done", json!({"stdin": true}));
    space.start("listener", spec_of([main], json!({}))).await;
    for transport in TRANSPORTS {
        let mut attach = kubectl(&space, transport, &["attach", "-i", "listener"]);
        attach.say(&format!("{transport:?}\n")).await;
        assert_eq!(attach.line().await, format!("heard {transport:?}"));
    }
    assert_eq!(space.logs("listener").await, "heard WebSocket\nheard Spdy\n");
}

#[tokio::test]
async fn a_client_that_does_not_read_holds_up_the_container_and_then_gets_every_byte() {
    const LINES: usize = 9_000_000;
    let space = TestNamespace::new().await;
    let main = shell("main", &format!("read go; echo begin; seq {LINES}"), json!({"stdin": true, "stdinOnce": true}));
    space.start("dump", spec_of([main], json!({}))).await;
    let mut attach = kubectl(&space, Transport::WebSocket, &["attach", "-qi", "dump"]);
    attach.say("go\n").await;
    assert_eq!(attach.line().await, "begin");
    let is_stuck =
        "a=$(cat /proc/$(pidof seq || echo 1)/io); sleep 1; [ \"$a\" = \"$(cat /proc/$(pidof seq || echo 1)/io)\" ]";
    space.comes_true("dump", "main", is_stuck).await;

    let (code, output, errors) = attach.finish().await;

    assert_eq!(code, 0, "{errors}");
    assert!(output.lines().map(str::parse).eq((1..=LINES).map(Ok)), "{} bytes came", output.len());
}

#[tokio::test]
async fn an_execs_command_outlives_its_client() {
    let space = TestNamespace::new().await;
    space.start("idle", spec(IDLE)).await;
    for transport in TRANSPORTS {
        // Its input ends only once the client has gone.
        let script = format!("echo up; cat; seq 200000; touch /tmp/{transport:?}");
        let mut exec = kubectl(&space, transport, &["exec", "-i", "idle", "--", "sh", "-c", &script]);
        assert_eq!(exec.line().await, "up");
        drop(exec);
        space.comes_true("idle", "main", &format!("[ -e /tmp/{transport:?} ]")).await;
    }
}

#[tokio::test]
async fn a_file_copied_in_and_out_is_unchanged() {
    let space = TestNamespace::new().await;
    space.start("idle", spec(IDLE)).await;
    let dir = tempfile::tempdir().unwrap();
    let [sent, back] = ["sent", "back"].map(|name| dir.path().join(name).display().to_string());
    for (round, transport) in (0..).zip(TRANSPORTS) {
        let content: Vec<u8> = (round..500_000_u32).flat_map(u32::to_le_bytes).collect();
        std::fs::write(&sent, &content).unwrap();
        for (from, to) in [(&*sent, "idle:/tmp/file"), ("idle:/tmp/file", &*back)] {
            let (code, _, errors) = kubectl(&space, transport, &["cp", from, to]).finish().await;
            assert_eq!(code, 0, "{errors}");
        }
        assert!(std::fs::read(&back).unwrap() == content, "{transport:?}");
    }
}

#[tokio::test]
async fn kubectl_and_kube_rs_forward_a_port_that_is_bound_to_loopback() {
    let space = TestNamespace::new().await;
    space
        .start("server", spec(&format!("echo inside > /tmp/index.html; httpd -p 127.0.0.1:8080 -h /tmp; {IDLE}")))
        .await;
    space.comes_true("server", "main", "wget -qO- http://127.0.0.1:8080").await;
    for transport in TRANSPORTS {
        let mut forward = kubectl(&space, transport, &["port-forward", "--address=127.0.0.1", "server", ":8080"]);
        assert_eq!(forward.forwarded_page().await, "inside");
    }
    let mut forward =
        Api::<Pod>::namespaced(space.client.clone(), &space.name).portforward("server", &[8080]).await.unwrap();
    assert_eq!(get_page(forward.take_stream(8080).unwrap()).await, "inside");
}

#[tokio::test]
async fn a_stream_cut_by_a_lost_instance_is_a_failure() {
    let space = TestNamespace::new().await;
    let pod = space.start("doomed", spec(&format!("echo up; {IDLE}"))).await;
    let mut execs =
        TRANSPORTS.map(|it| kubectl(&space, it, &["exec", "doomed", "--", "sh", "-c", "echo up; sleep 3600"]));
    let mut log = space.follow("doomed", "main");
    for talk in execs.iter_mut().chain([&mut log]) {
        assert_eq!(talk.line().await, "up");
    }

    space.sandbox.inject(Fault::KillInstance { instance: instance(&pod) }).await.unwrap();

    for exec in execs {
        let (code, _, errors) = exec.finish().await;
        assert!(code != 0 && !errors.is_empty(), "{code}: {errors}");
    }
    assert_holds(&log.finish().await.1, "the log was cut short");
}
