//! `/exec` and `/attach`.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::response::Response;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::STREAM_CREATION_LIMIT;
use crate::kubelet::api::channel::{Channel, ChannelWriter};
use crate::kubelet::api::context::ApiContext;
use crate::kubelet::api::error::HttpError;
use crate::kubelet::api::pods::ContainerPath;
use crate::kubelet::api::query::Query;
use crate::kubelet::api::upgrade::{Io, Protocols};
use crate::kubelet::api::websocket::Encoding::{self, Base64, Binary};
use crate::kubelet::api::{spdy, websocket};
use crate::pod::{LifecycleError, SessionInput, SessionOutput, SessionRequest};
use crate::{PodLifecycle, PodUid, error_chain};

/// Version 4 has exit codes, and version 5 can close standard input. SPDY is always version 4.
#[derive(Clone, Copy)]
enum Protocol {
    Spdy,
    WebSocket { version: u8, encoding: Encoding },
}

const PROTOCOLS: Protocols<Protocol> = Protocols {
    spdy: &[("v4.channel.k8s.io", Protocol::Spdy)],
    websocket: &[
        ("v5.channel.k8s.io", Protocol::WebSocket { version: 5, encoding: Binary }),
        ("v4.channel.k8s.io", Protocol::WebSocket { version: 4, encoding: Binary }),
        ("v4.base64.channel.k8s.io", Protocol::WebSocket { version: 4, encoding: Base64 }),
        ("channel.k8s.io", Protocol::WebSocket { version: 1, encoding: Binary }),
        ("base64.channel.k8s.io", Protocol::WebSocket { version: 1, encoding: Base64 }),
        ("", Protocol::WebSocket { version: 1, encoding: Binary }),
    ],
};

/// SPDY clients take an empty status stream for exit code 0, even if the connection just broke. So the status is begun
/// at once, with this in place of its opening brace: cut off, it fails to parse, and the client quotes it.
const STATUS_OPENING: &str = r#"{"note":"if this ends here, the connection to the node was lost","#;
const MAX_RESIZE_MESSAGE: usize = 1024;

pub(in crate::kubelet::api) async fn exec(
    State(context): State<Arc<ApiContext>>,
    Path(path): Path<ContainerPath>,
    request: Request,
) -> Result<Response, HttpError> {
    let command: Vec<String> = Query::of(request.uri()).all("command").map(str::to_owned).collect();
    if command.is_empty() {
        return Err(HttpError::bad_request("you must specify at least one command for the container"));
    }
    start(&context, path, command, request).await
}

pub(in crate::kubelet::api) async fn attach(
    State(context): State<Arc<ApiContext>>,
    Path(path): Path<ContainerPath>,
    request: Request,
) -> Result<Response, HttpError> {
    start(&context, path, Vec::new(), request).await
}

async fn start(
    context: &ApiContext,
    path: ContainerPath,
    command: Vec<String>,
    http: Request,
) -> Result<Response, HttpError> {
    let query = Query::of(http.uri());
    let mut request = SessionRequest::new(&path.container, command);
    request.tty = query.flag("tty");
    request.stdin = query.flag("input");
    request.stdout = query.flag("output");
    request.stderr = query.flag("error") && !request.tty;
    if !(request.stdin || request.stdout || request.stderr) {
        return Err(HttpError::bad_request("you must specify at least 1 of stdin, stdout, stderr"));
    }
    let negotiated = PROTOCOLS.negotiate(http.headers())?;
    let pod = context.pods.find(&path.pod).await?;
    let status = context.pods.container_status(&pod, &path.container).await?;
    let is_running = status.and_then(|status| status.state?.running).is_some();
    if !is_running && (request.command.is_empty() || !context.pods.is_kept(&pod).await?) {
        return Err(HttpError::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            format!("container not found ({:?})", path.container),
        ));
    }
    let session = Session { lifecycle: context.pods.lifecycle.clone(), uid: pod.uid, request };
    let protocol = negotiated.protocol;
    context.upgrades.start(http, negotiated, move |io| session.serve(io, protocol))
}

#[derive(Default)]
struct Channels {
    stdin: Option<Channel>,
    stdout: Option<Channel>,
    stderr: Option<Channel>,
    status: Option<Channel>,
    resize: Option<Channel>,
}

struct Session {
    lifecycle: Arc<dyn PodLifecycle>,
    uid: PodUid,
    request: SessionRequest,
}

impl Session {
    async fn serve(self, io: Io, protocol: Protocol) {
        match protocol {
            Protocol::Spdy => spdy::serve(io, |streams| self.over_spdy(streams)).await,
            Protocol::WebSocket { version, encoding } => {
                websocket::serve(io, encoding, 5, |channels| self.over_websocket(channels, version)).await;
            }
        }
    }

    async fn over_spdy(mut self, streams: mpsc::Receiver<spdy::Stream>) {
        let mut channels = Channels::default();
        let collecting = self.collect_streams(streams, &mut channels);
        let complete = tokio::time::timeout(STREAM_CREATION_LIMIT, collecting).await.unwrap_or(false);
        let Some(Channel { output: status, .. }) = channels.status.take() else { return };
        status.send(STATUS_OPENING).await;
        let outcome = if complete {
            self.run(channels).await
        } else {
            Err("timed out waiting for the client to create its streams".to_owned())
        };
        status.send(Bytes::from(exit_status(&outcome).to_string()).slice(1..)).await;
        status.finish().await;
    }

    /// Whether the client opened all the streams that it announced.
    async fn collect_streams(&mut self, mut streams: mpsc::Receiver<spdy::Stream>, channels: &mut Channels) -> bool {
        let SessionRequest { stdin, stdout, stderr, tty, .. } = self.request;
        let mut expected = [
            ("error", true, &mut channels.status),
            ("stdin", stdin, &mut channels.stdin),
            ("stdout", stdout, &mut channels.stdout),
            ("stderr", stderr, &mut channels.stderr),
            ("resize", tty, &mut channels.resize),
        ];
        while expected.iter().any(|(_, wanted, channel)| *wanted && channel.is_none()) {
            let Some(stream) = streams.recv().await else { return false };
            match expected.iter_mut().find(|(name, wanted, _)| *wanted && stream.header("streamtype") == Some(name)) {
                Some((_, _, channel)) => **channel = Some(stream.channel),
                None => stream.channel.output.finish().await,
            }
        }
        true
    }

    async fn over_websocket(self, channels: Vec<Channel>, version: u8) {
        let SessionRequest { stdin, stdout, stderr, tty, .. } = self.request;
        let mut channels = channels.into_iter();
        let mut next_if = |wanted: bool| channels.next().filter(|_| wanted);
        let (stdin, stdout, stderr) = (next_if(stdin), next_if(stdout), next_if(stderr));
        let (Some(Channel { output: status, .. }), resize) = (next_if(true), next_if(tty)) else { return };
        // An empty message tells the client that the connection is ready.
        stdout.as_ref().or(stderr.as_ref()).map_or(&status, |channel| &channel.output).send(Bytes::new()).await;
        let outcome = self.run(Channels { stdin, stdout, stderr, resize, status: None }).await;
        if let Some(text) = status_text(&outcome, version) {
            status.send(text).await;
        }
    }

    /// Returns the exit code, or why there is none.
    async fn run(mut self, channels: Channels) -> Result<i32, String> {
        let halves = |channel: Option<Channel>| channel.map(|Channel { input, output }| (input, output)).unzip();
        let ((stdin, stdin_writer), (resize, resize_writer)) = (halves(channels.stdin), halves(channels.resize));
        let ((_, stdout), (_, stderr)) = (halves(channels.stdout), halves(channels.stderr));
        let stdin = stream::iter(stdin)
            .flat_map(|stdin| stdin.map(SessionInput::Stdin).chain(stream::iter([SessionInput::CloseStdin])));
        self.request.input = stream::select(terminal_sizes(stream::iter(resize).flatten()), stdin).boxed();

        let action = if self.request.command.is_empty() { "attaching to" } else { "executing command in" };
        let outcome = self.relay(stdout.as_ref(), stderr.as_ref()).await;
        for writer in [stdout, stderr, stdin_writer, resize_writer].into_iter().flatten() {
            writer.finish().await;
        }
        outcome.map_err(|error| format!("error {action} container: {}", error_chain(&error)))
    }

    async fn relay(
        self,
        stdout: Option<&ChannelWriter>,
        stderr: Option<&ChannelWriter>,
    ) -> Result<i32, LifecycleError> {
        let mut session = self.lifecycle.open_session(&self.uid, self.request).await?;
        while let Some(output) = session.next().await {
            let (writer, data) = match output? {
                SessionOutput::Stdout(data) => (stdout, data),
                SessionOutput::Stderr(data) => (stderr, data),
                SessionOutput::Exit(code) => return Ok(code),
            };
            if let Some(writer) = writer {
                writer.send(data).await;
            }
        }
        Err(LifecycleError::other("the stream ended without an exit code"))
    }
}

/// The Status object that ends a session.
fn exit_status(outcome: &Result<i32, String>) -> Value {
    match outcome {
        Ok(0) => json!({"metadata": {}, "status": "Success"}),
        Ok(code) => json!({
            "metadata": {},
            "status": "Failure",
            "message": format!("command terminated with non-zero exit code: {code}"),
            "reason": "NonZeroExitCode",
            // Clients read one byte, and no failure may turn into 0.
            "details": {"causes": [{"reason": "ExitCode", "message": u8::try_from(*code).unwrap_or(u8::MAX).to_string()}]},
        }),
        Err(cause) => json!({
            "metadata": {},
            "status": "Failure",
            "message": format!("Internal error occurred: {cause}"),
            "reason": "InternalError",
            "details": {"causes": [{"message": cause}]},
            "code": 500,
        }),
    }
}

/// What goes on a WebSocket's status channel: from version 4 the Status, before that the text of a failure.
fn status_text(outcome: &Result<i32, String>, version: u8) -> Option<String> {
    let status = exit_status(outcome);
    if version >= 4 { Some(status.to_string()) } else { status["message"].as_str().map(str::to_owned) }
}

/// Reads JSON objects that may be split or joined anywhere. What does not parse is skipped.
fn terminal_sizes(chunks: impl Stream<Item = Bytes> + Send + 'static) -> BoxStream<'static, SessionInput> {
    #[derive(Deserialize)]
    struct Size {
        #[serde(alias = "Width")]
        width: u16,
        #[serde(alias = "Height")]
        height: u16,
    }

    let mut unread = Vec::new();
    let sizes = chunks.flat_map(move |chunk| {
        unread.extend_from_slice(&chunk);
        let mut parser = serde_json::Deserializer::from_slice(&unread).into_iter::<Size>();
        let mut latest = None;
        let used = loop {
            match parser.next() {
                Some(Ok(size)) => latest = Some(SessionInput::Resize { columns: size.width, rows: size.height }),
                Some(Err(error)) if error.is_eof() && unread.len() - parser.byte_offset() <= MAX_RESIZE_MESSAGE => {
                    break parser.byte_offset();
                }
                Some(Err(_)) | None => break unread.len(),
            }
        };
        unread.drain(..used);
        stream::iter(latest)
    });
    sizes.boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn sizes_survive_any_split_and_garbage() {
        let chunks =
            [r#"{"Width":80,"#, "\"Height\":24}\n{\"wi", r#"dth":1,"height":2}"#, "?!", r#"{"Width":3,"Height":4}"#];
        let sizes: Vec<_> = terminal_sizes(stream::iter(chunks.map(Bytes::from))).collect().await;
        assert_eq!(sizes, [(80, 24), (1, 2), (3, 4)].map(|(columns, rows)| SessionInput::Resize { columns, rows }));
    }

    #[test]
    fn no_failure_reads_as_success() {
        for (code, shown) in [(3, "3"), (256, "255"), (-1, "255")] {
            let status: Value = serde_json::from_str(&status_text(&Ok(code), 4).unwrap()).unwrap();
            assert_eq!(status["details"]["causes"][0]["message"], shown);
        }
        assert_eq!(status_text(&Ok(0), 1), None);
        assert_eq!(status_text(&Ok(3), 1).unwrap(), "command terminated with non-zero exit code: 3");
        assert_eq!(status_text(&Err("lost".to_owned()), 1).unwrap(), "Internal error occurred: lost");
    }
}
