//! Shorthand for the pod tests.

use std::process::Stdio;

use futures::StreamExt;
use jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::Role;

use crate::harness::pods::{IDLE, container, spec, with};
use crate::harness::{TIMEOUT, TestNamespace};

/// Seconds that outlast [`TIMEOUT`]: a test that ends proves that nothing waited for them.
pub const AGES: u64 = 3000;

/// A container that runs `script`, with more fields.
pub fn shell(name: &str, script: &str, fields: Value) -> Value {
    with(container(name, script), fields)
}

/// A pod's spec with these containers and more fields. The restart policy is `Never` unless they say otherwise.
pub fn spec_of(containers: impl IntoIterator<Item = Value>, fields: Value) -> Value {
    with(with(spec(""), json!({"containers": Vec::from_iter(containers)})), fields)
}

/// A script that serves the host name at `/`, logs each request, and ends when told to.
pub fn web_server(port: u16) -> String {
    format!("hostname > /tmp/index.html; httpd -f -vv -p {port} -h /tmp & {IDLE}")
}

pub fn run(script: &str) -> Value {
    json!({"exec": {"command": ["sh", "-c", script]}})
}

pub fn mount(volume: &str, path: &str) -> Value {
    json!({"name": volume, "mountPath": path})
}

pub fn empty_dir(name: &str) -> Value {
    json!({"name": name, "emptyDir": {}})
}

pub fn config_map(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})
}

pub fn secret(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
}

pub fn service(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
}

/// The status of a container of any kind.
pub fn status<'a>(pod: &'a Value, container: &str) -> &'a Value {
    let lists = ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses"];
    let mut all = lists.into_iter().filter_map(|list| pod["status"][list].as_array()).flatten();
    all.find(|status| status["name"] == container).unwrap_or(&Value::Null)
}

pub fn end<'a>(pod: &'a Value, container: &str) -> &'a Value {
    &status(pod, container)["state"]["terminated"]
}

pub fn waiting<'a>(pod: &'a Value, container: &str) -> &'a Value {
    &status(pod, container)["state"]["waiting"]
}

pub fn is_running(pod: &Value, container: &str) -> bool {
    status(pod, container)["state"]["running"].is_object()
}

pub fn restarts(pod: &Value, container: &str) -> u64 {
    status(pod, container)["restartCount"].as_u64().unwrap_or(0)
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[track_caller]
pub fn time(value: &Value) -> Timestamp {
    text(value).parse().unwrap()
}

#[track_caller]
pub fn assert_holds(whole: &str, part: &str) {
    assert!(whole.contains(part), "{part:?} is not in {whole:?}");
}

impl TestNamespace {
    pub(super) fn agent_port(&self) -> u64 {
        let settings: Value = serde_json::from_slice(&std::fs::read(self.sandbox.settings(0)).unwrap()).unwrap();
        settings["agent"]["port"].as_u64().unwrap()
    }

    pub(super) async fn pod_now(&self, name: &str) -> Value {
        json!(self.api("v1", "Pod").get(name).await.unwrap())
    }

    pub(super) async fn patch_pod(&self, name: &str, patch: Value) -> Value {
        json!(self.api("v1", "Pod").patch(name, &PatchParams::default(), &Patch::Strategic(patch)).await.unwrap())
    }

    pub(super) async fn log_of(&self, pod: &str, container: &str) -> String {
        self.kubectl(&["logs", pod, "-c", container]).await
    }

    pub(super) async fn exec_in(&self, pod: &str, container: &str, script: &str) -> String {
        self.kubectl(&["exec", pod, "-c", container, "--", "sh", "-c", script]).await
    }

    /// Waits until a shell condition holds in a container.
    pub(super) async fn comes_true(&self, pod: &str, container: &str, condition: &str) {
        self.exec_in(pod, container, &format!("until {condition}; do sleep 0.1; done")).await;
    }

    /// Waits until a container waits for `reason`, and returns the message.
    pub(super) async fn held_up(&self, pod: &str, container: &str, reason: &str) -> String {
        let what = format!("show {container} waiting with {reason}");
        let pod = self.pod_where(pod, &what, |pod| waiting(pod, container)["reason"] == reason).await;
        waiting(&pod, container)["message"].as_str().unwrap_or_default().to_owned()
    }

    pub(super) fn follow(&self, pod: &str, container: &str) -> Talk {
        Talk::start(self.command(&["logs", "--follow", pod, "-c", container]))
    }

    /// Opens a WebSocket to a pod's subresource through the API server, and returns every message.
    pub(super) async fn websocket_messages(&self, path: &str, protocol: &str) -> Vec<Vec<u8>> {
        let request = http::Request::get(format!("/api/v1/namespaces/{}/pods/{path}", self.name))
            .header("connection", "Upgrade")
            .header("upgrade", "websocket")
            .header("sec-websocket-version", "13")
            .header("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA==")
            .header("sec-websocket-protocol", protocol);
        let response = self.client.send(request.body(Vec::new().into()).unwrap()).await.unwrap();
        assert_eq!(response.headers()["sec-websocket-protocol"], protocol);
        let stream = hyper_util::rt::TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        let socket = WebSocketStream::from_raw_socket(stream, Role::Client, None).await;
        let data =
            socket.filter_map(async |message| Some(message.ok().filter(|it| it.is_binary())?.into_data().to_vec()));
        in_time(data.collect()).await
    }
}

pub async fn in_time<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(TIMEOUT, work).await.expect("gave up waiting")
}

/// A kubectl that is still running.
pub struct Talk {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Talk {
    pub fn start(mut kubectl: Command) -> Self {
        let mut child = kubectl.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub async fn say(&mut self, input: &str) {
        self.child.stdin.as_mut().unwrap().write_all(input.as_bytes()).await.unwrap();
    }

    pub async fn line(&mut self) -> String {
        let mut line = String::new();
        if in_time(self.output.read_line(&mut line)).await.unwrap() == 0 {
            panic!("kubectl ended early: {}", self.errors().await);
        }
        line.trim_end().to_owned()
    }

    /// Closes the input, and returns the exit code, the rest of the output, and the errors.
    pub async fn finish(mut self) -> (i32, String, String) {
        drop(self.child.stdin.take());
        let mut rest = String::new();
        in_time(self.output.read_to_string(&mut rest)).await.unwrap();
        let errors = self.errors().await;
        (in_time(self.child.wait()).await.unwrap().code().unwrap(), rest, errors)
    }

    /// For `kubectl port-forward`: gets `/` from the port that it announces.
    pub async fn forwarded_page(&mut self) -> String {
        let announcement = self.line().await;
        get_page(tokio::net::TcpStream::connect(announcement.split(' ').nth(2).unwrap()).await.unwrap()).await
    }

    async fn errors(&mut self) -> String {
        let mut errors = String::new();
        in_time(self.child.stderr.as_mut().unwrap().read_to_string(&mut errors)).await.unwrap();
        errors
    }
}

/// The first line of the page `/`.
pub async fn get_page(mut stream: impl AsyncReadExt + AsyncWriteExt + Unpin) -> String {
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
    let mut lines = BufReader::new(stream).lines();
    while !in_time(lines.next_line()).await.unwrap().unwrap().is_empty() {}
    in_time(lines.next_line()).await.unwrap().unwrap()
}
