//! Exec and attach.

use bytes::Bytes;
use vm_agent::runtime::{Error, Session, Signal};
use vm_agent_proto::v1::session_input::Input;
use vm_agent_proto::v1::session_output::Output;
use vm_agent_proto::v1::{Empty, SessionStart, TerminalSize, Variable};

use crate::fixture::{Fixture, IDLE, collect, eventually, exec_of, processes};
use crate::isolation::{Mode, isolated};

const RESIZE: Input = Input::Resize(TerminalSize { columns: 100, rows: 30 });

fn typed(text: &'static str) -> Input {
    Input::Stdin(text.into())
}

fn attachment(stdin: bool) -> SessionStart {
    SessionStart { stdin, stdout: true, stderr: true, ..SessionStart::default() }
}

async fn converse(mut session: Session, inputs: impl IntoIterator<Item = Input>) -> (String, String, i32) {
    for input in inputs {
        session.input.send(input).await.unwrap();
    }
    collect(&mut session).await.unwrap()
}

async fn execs(fixture: Fixture) {
    let mut request = fixture.request("a", IDLE);
    request.container.env = vec![Variable { name: "WORD".into(), value: "two\nlines".into() }];
    let run = fixture.start_ready(request).await;
    let exec = async |start| run.session(start).await.unwrap();

    let session = exec(exec_of(r#"cat; echo "$WORD"; echo err >&2; exit 4"#)).await;
    assert_eq!(converse(session, []).await, ("two\nlines\n".into(), "err\n".into(), 4));
    let session = exec(SessionStart { stdin: true, tty: true, ..exec_of("read x; stty size; echo $TERM >&2") }).await;
    assert_eq!(converse(session, [RESIZE, typed("a\n")]).await, ("a\r\n30 100\r\nxterm\r\n".into(), "".into(), 0));
    assert_eq!(converse(exec(exec_of("sleep 1001 & echo left")).await, []).await.0, "left\n");

    let missing = run.session(SessionStart { command: vec!["no-such-program".into()], ..exec_of("") }).await;
    assert!(matches!(missing, Err(Error::Session(message)) if message.contains("no-such-program")));

    let session = exec(SessionStart { end_with_caller: true, ..exec_of("sleep $((1001 + 1)); true") }).await;
    eventually(|| !processes("sleep 1002").is_empty()).await;
    drop(session);
    eventually(|| processes("sleep 1002").is_empty()).await;

    // Its input ends when it is left, and it then writes more than a pipe holds.
    drop(exec(SessionStart { stdin: true, ..exec_of("cat; head -c 3000000 /dev/zero && sleep $((1003 + 1))") }).await);
    eventually(|| !processes("sleep 1004").is_empty()).await;

    // Far more than the pipes and channels hold, so both directions must push back.
    let sent: Bytes = (0..=250).collect::<Vec<u8>>().repeat(64 << 10).into();
    let Session { input, mut output } = exec(SessionStart { stdin: true, ..exec_of("cat") }).await;
    input.send(Input::Stdin(sent.clone())).await.unwrap();
    drop(input);
    let mut received = Vec::new();
    while let Output::Stdout(data) = output.recv().await.unwrap().unwrap() {
        received.extend_from_slice(&data);
    }
    assert!(received == sent);

    let mut cut = exec(exec_of("sleep 1003")).await;
    fixture.release().await;
    assert_eq!(collect(&mut cut).await.unwrap().2, 137);
}

async fn attachments(fixture: Fixture) {
    let start = async |name, script, stdin_once, tty| {
        let mut request = fixture.request(name, script);
        (request.container.stdin, request.container.stdin_once, request.container.tty) = (true, stdin_once, tty);
        fixture.start(request).await
    };
    let close = || Input::CloseStdin(Empty {});

    let run = start("once", "cat; echo end >&2", true, false).await;
    let session = run.session(attachment(true)).await.unwrap();
    assert_eq!(converse(session, [typed("word\n"), close()]).await, ("word\n".into(), "end\n".into(), 0));

    let run = start("open", "read a; read b; echo $a $b", false, false).await;
    converse(run.session(attachment(true)).await.unwrap(), [typed("one\n"), close()]).await;
    assert_eq!(converse(run.session(attachment(true)).await.unwrap(), [typed("two\n")]).await.0, "one two\n");

    let run = start("tty", "read x; stty size", false, true).await;
    assert_eq!(
        converse(run.session(attachment(true)).await.unwrap(), [RESIZE, typed("a\n")]).await.0,
        "a\r\n30 100\r\n"
    );
    assert_eq!(fixture.log("tty").await, "a\r\n30 100\r\n");

    let run = start("flood", "read x; head -c 24000000 /dev/zero", false, false).await;
    let mut slow = run.session(attachment(true)).await.unwrap();
    slow.input.send(typed("\n")).await.unwrap();
    eventually(|| slow.output.capacity() == 0 && !processes("head -c 24000000").is_empty()).await;
    assert_eq!(collect(&mut slow).await.unwrap().0.len(), 24_000_000);

    let run = start("stalled", "read x; yes", false, false).await;
    let stalled = run.session(attachment(true)).await.unwrap();
    stalled.input.send(typed("\n")).await.unwrap();
    eventually(|| stalled.output.capacity() == 0).await;
    run.signal(Signal::Kill).await.unwrap();
    assert_eq!(run.wait().await.code, 137);
    drop(stalled);
    fixture.release().await;
}

#[test]
fn exec_in_a_container() {
    isolated(Mode::Container, execs);
}

#[test]
fn exec_in_a_rootless_container() {
    isolated(Mode::Rootless, execs);
}

#[test]
fn exec_beside_a_process() {
    isolated(Mode::Process, execs);
}

#[test]
fn attach_to_a_container() {
    isolated(Mode::Container, attachments);
}

#[test]
fn attach_to_a_process() {
    isolated(Mode::Process, attachments);
}
