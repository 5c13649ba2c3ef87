//! Exec, port forwarding and usage.

use bytes::Bytes;
use futures::{TryStreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tonic::Code;
use vm_agent_proto::v1::RestartPolicy::Always;
use vm_agent_proto::v1::session_input::Input;
use vm_agent_proto::v1::session_output::Output;
use vm_agent_proto::v1::{Empty, ForwardInput, SessionInput, SessionStart, forward_input};

use crate::instance::{IDLE, Instance, command, shell};

fn exec(container: &str, script: &str) -> Input {
    let (container, command) = (container.into(), command(script));
    Input::Start(SessionStart { container, command, stdin: true, stdout: true, stderr: true, ..Default::default() })
}

async fn session(instance: &Instance, inputs: Vec<Input>) -> Result<Vec<Output>, Code> {
    let inputs = stream::iter(inputs.into_iter().map(|input| SessionInput { input: Some(input) }));
    let outputs = instance.client().session(inputs).await.map_err(|status| status.code())?.into_inner();
    outputs.map_ok(|message| message.output.unwrap()).try_collect().await.map_err(|status| status.code())
}

#[tokio::test]
async fn exec_carries_more_than_a_window_each_way_and_ends_with_the_code() {
    let instance = Instance::running(Always, [shell(IDLE)]).await;
    instance.ready().await;
    let chunks: Vec<_> = (0..96).map(|number| Bytes::from(vec![number; 64 << 10])).collect();
    let mut inputs = vec![exec("app", "cat; printf done >&2; exit 9")];
    inputs.extend(chunks.iter().cloned().map(Input::Stdin).chain([Input::CloseStdin(Empty {})]));

    let mut outputs = session(&instance, inputs).await.unwrap();
    assert_eq!(outputs.pop(), Some(Output::ExitCode(9)));
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    for output in outputs {
        match output {
            Output::Stdout(data) => stdout.extend_from_slice(&data),
            Output::Stderr(data) => stderr.extend_from_slice(&data),
            Output::ExitCode(_) => panic!("an early exit code"),
        }
    }
    assert!(stdout == chunks.concat(), "the bytes differ");
    assert_eq!(stderr, b"done");
}

#[tokio::test]
async fn a_session_needs_a_start_and_a_running_container() {
    let instance = Instance::boot().await;
    assert_eq!(session(&instance, vec![exec("absent", "true")]).await, Err(Code::NotFound));
    assert_eq!(session(&instance, vec![Input::Stdin("x".into())]).await, Err(Code::InvalidArgument));
}

#[tokio::test]
async fn a_forwarded_connection_can_be_half_closed() {
    let instance = Instance::boot().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port().into();
    tokio::spawn(async move {
        let (mut connection, _) = listener.accept().await.unwrap();
        let mut request = String::new();
        connection.read_to_string(&mut request).await.unwrap();
        connection.write_all(request.to_uppercase().as_bytes()).await.unwrap();
    });
    let inputs = [forward_input::Input::Port(port), forward_input::Input::Data("hello".into())];
    let replies =
        instance.client().forward(stream::iter(inputs.map(|input| ForwardInput { input: Some(input) }))).await;
    let reply: Vec<u8> = replies.unwrap().into_inner().map_ok(|chunk| chunk.data.to_vec()).try_concat().await.unwrap();
    assert_eq!(reply, b"HELLO");
}

#[tokio::test]
async fn usage_names_each_running_container() {
    let instance = Instance::running(Always, [shell(IDLE)]).await;
    instance.ready().await;
    instance.first_line().await;
    let usage = instance.client().read_usage(Empty {}).await.unwrap().into_inner();
    let [app] = &usage.containers[..] else { panic!("{usage:?}") };
    assert!(app.name == "app" && app.memory_working_set_bytes > 0 && app.started_at <= usage.time, "{usage:?}");
}
