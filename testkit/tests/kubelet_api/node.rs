//! A Node with one pod, its kubelet API, and ways to call it.

use std::net::SocketAddr;
use std::process::{Output, Stdio};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use provider_core::kubelet::api::KubeletApi;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use testkit::control_plane::{ControlPlane, Identity};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::process::{Child, Command};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_util::task::AbortOnDropHandle;

use crate::provider::ScriptedProvider;

const TIMEOUT: Duration = Duration::from_secs(180);

/// What kubectl speaks to the API server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    WebSocket,
    Spdy,
}

pub const TRANSPORTS: [Transport; 2] = [Transport::WebSocket, Transport::Spdy];

pub struct TestNode<'a> {
    pub plane: &'a ControlPlane,
    pub client: Client,
    /// Of both the Node and the namespace, which holds the pod `p`.
    pub name: String,
    pub uid: String,
    pub address: SocketAddr,
    pub provider: Arc<ScriptedProvider>,
    pub server: AbortOnDropHandle<std::convert::Infallible>,
}

pub fn object<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

pub async fn with_timeout<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(TIMEOUT, work).await.expect("timed out")
}

pub async fn eventually<T>(look: impl AsyncFnMut() -> Option<T>) -> T {
    testkit::poll(TIMEOUT, look).await.expect("gave up waiting")
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// A client that takes any serving certificate, and makes a new connection each time.
pub fn https(identity: Option<Identity>) -> reqwest::Client {
    let builder = reqwest::Client::builder().no_proxy().http1_only().pool_max_idle_per_host(0).timeout(TIMEOUT);
    let builder = builder.danger_accept_invalid_certs(true).tls_info(true);
    let pem = identity.map(|identity| identity.certificate + &identity.key);
    pem.into_iter()
        .fold(builder, |b, pem| b.identity(reqwest::Identity::from_pem(pem.as_bytes()).unwrap()))
        .build()
        .unwrap()
}

impl<'a> TestNode<'a> {
    pub async fn start() -> Self {
        Self::with_settings(json!({})).await
    }

    pub async fn with_settings(settings: Value) -> Self {
        Self::on(ControlPlane::shared().await.unwrap(), settings).await
    }

    pub async fn on(plane: &'a ControlPlane, settings: Value) -> Self {
        let (client, name) = (plane.client().await.unwrap(), plane.create_namespace().await.unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let status = json!({
            "addresses": [{"type": "InternalIP", "address": address.ip()}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": address.port()}},
        });
        let node: Node = object(json!({"metadata": {"name": name}, "status": status}));
        Api::all(client.clone()).create(&PostParams::default(), &node).await.unwrap();

        let containers = json!([{"name": "main", "image": "x", "stdin": true}, {"name": "late", "image": "x"}]);
        let pod: Pod = object(json!({"metadata": {"name": "p"}, "spec": {"nodeName": name, "containers": containers}}));
        let pods = Api::namespaced(client.clone(), &name);
        // The provider's copy has no container statuses, like one that lags.
        let pod = pods.create(&PostParams::default(), &pod).await.unwrap();
        let running = Patch::Merge(json!({"status": {"phase": "Running"}}));
        pods.patch_status("p", &PatchParams::default(), &running).await.unwrap();
        let (uid, provider) = (pod.metadata.uid.clone().unwrap(), Arc::new(ScriptedProvider::default()));
        provider.pods.lock().push(Arc::new(pod));

        let api = KubeletApi::new(client.clone(), &name, provider.clone(), vec![address.ip()], object(settings));
        let server = AbortOnDropHandle::new(tokio::spawn(api.run(listener)));
        Self { plane, client, name, uid, address, provider, server }
    }

    /// Gives the provider a changed copy of its pod.
    pub fn add_pod(&self, uid: &str, change: impl FnOnce(&mut Pod)) {
        let mut pods = self.provider.pods.lock();
        let mut pod = Pod::clone(&pods[0]);
        pod.metadata.uid = Some(uid.to_owned());
        change(&mut pod);
        pods.push(Arc::new(pod));
    }

    pub fn spawn_kubectl(&self, transport: Transport, arguments: &str) -> Child {
        let websockets = (transport == Transport::WebSocket).to_string();
        Command::new(testkit::tools::find("kubectl").unwrap())
            .env_clear()
            .env("HOME", self.plane.kubeconfig().parent().unwrap())
            .env("KUBECONFIG", self.plane.kubeconfig())
            .env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", &websockets)
            .env("KUBECTL_PORT_FORWARD_WEBSOCKETS", &websockets)
            .args(["--namespace", &self.name])
            .args(shlex::split(arguments).unwrap())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap()
    }

    pub async fn kubectl_with(&self, transport: Transport, arguments: &str, input: &[u8]) -> Output {
        let mut child = self.spawn_kubectl(transport, arguments);
        let mut stdin = child.stdin.take().unwrap();
        let feeding = async move { stdin.write_all(input).await };
        with_timeout(async { tokio::join!(child.wait_with_output(), feeding).0.unwrap() }).await
    }

    /// Standard output, or after a failure standard error.
    pub async fn kubectl(&self, arguments: &str) -> Result<String, String> {
        let output = self.kubectl_with(Transport::WebSocket, arguments, b"").await;
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    pub fn url(&self, path: &str) -> String {
        format!("https://{}{}", self.address, path.replace("{ns}", &self.name))
    }

    /// An administrator's request, straight to the node.
    pub fn request(&self, path: &str) -> reqwest::RequestBuilder {
        https(Some(self.plane.authority().client("admin", Some("system:masters")).unwrap())).get(self.url(path))
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        reply(self.request(path)).await
    }

    pub async fn websocket(&self, path: &str, protocol: &str) -> WebSocketStream<reqwest::Upgraded> {
        let request = (self.request(path).header("connection", "Upgrade").header("upgrade", "websocket"))
            .header("sec-websocket-version", "13")
            .header("sec-websocket-key", "dGhlIHNhbXBsZSBub25jZQ==")
            .header("sec-websocket-protocol", protocol);
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), 101);
        assert_eq!(response.headers()["sec-websocket-accept"], "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
        assert_eq!(
            response.headers().get("sec-websocket-protocol").map_or("", |name| name.to_str().unwrap()),
            protocol
        );
        WebSocketStream::from_raw_socket(response.upgrade().await.unwrap(), Role::Client, None).await
    }

    pub async fn until_open_streams(&self, count: usize) {
        eventually(async || (self.provider.open_streams() == count).then_some(())).await;
    }
}

pub async fn reply(request: reqwest::RequestBuilder) -> (u16, String) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

/// Bytes in which a lost, repeated or misplaced piece shows.
pub fn pattern(length: usize) -> Vec<u8> {
    (0..length as u32 / 4).flat_map(u32::to_le_bytes).collect()
}
