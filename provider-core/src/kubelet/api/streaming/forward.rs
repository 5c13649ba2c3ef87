//! `/portForward`.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::response::Response;
use futures::StreamExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::STREAM_CREATION_LIMIT;
use crate::kubelet::api::channel::{Channel, ChannelWriter};
use crate::kubelet::api::context::ApiContext;
use crate::kubelet::api::error::HttpError;
use crate::kubelet::api::pods::PodPath;
use crate::kubelet::api::query::Query;
use crate::kubelet::api::upgrade::{Io, Protocols};
use crate::kubelet::api::websocket::Encoding::{self, Base64, Binary};
use crate::kubelet::api::{spdy, websocket};
use crate::pod::{ByteStream, LifecycleError};
use crate::{PodLifecycle, PodUid, error_chain};

/// Each takes two of a WebSocket's channel numbers, which in base64 must stay within ASCII.
const MAX_WEBSOCKET_PORTS: usize = 40;

#[derive(Clone, Copy)]
enum Protocol {
    /// The client opens a pair of streams for each TCP connection.
    Spdy,
    /// The same, inside a WebSocket.
    Tunnel,
    /// One TCP connection to each port in the query.
    WebSocket(Encoding),
}

const PROTOCOLS: Protocols<Protocol> = Protocols {
    spdy: &[("portforward.k8s.io", Protocol::Spdy)],
    websocket: &[
        ("SPDY/3.1+portforward.k8s.io", Protocol::Tunnel),
        ("v4.channel.k8s.io", Protocol::WebSocket(Binary)),
        ("v4.base64.channel.k8s.io", Protocol::WebSocket(Base64)),
        ("", Protocol::WebSocket(Binary)),
    ],
};

pub(in crate::kubelet::api) async fn port_forward(
    State(context): State<Arc<ApiContext>>,
    Path(path): Path<PodPath>,
    request: Request,
) -> Result<Response, HttpError> {
    let negotiated = PROTOCOLS.negotiate(request.headers())?;
    let protocol = negotiated.protocol;
    let ports = match protocol {
        Protocol::WebSocket(_) => listed_ports(&Query::of(request.uri())).map_err(HttpError::bad_request)?,
        Protocol::Spdy | Protocol::Tunnel => Vec::new(),
    };
    let uid = context.pods.find(&path).await?.uid;
    let forwarder = Forwarder { lifecycle: context.pods.lifecycle.clone(), name: path.name.into(), uid };
    context.upgrades.start(request, negotiated, move |io| forwarder.serve(io, protocol, ports))
}

fn listed_ports(query: &Query) -> Result<Vec<u16>, String> {
    let ports = query.all("port").flat_map(|list| list.split(',')).map(parse_port).collect::<Result<Vec<_>, _>>()?;
    match ports.len() {
        0 => Err(r#"query parameter "port" is required"#.to_owned()),
        1..=MAX_WEBSOCKET_PORTS => Ok(ports),
        _ => Err(format!("one WebSocket can forward {MAX_WEBSOCKET_PORTS} ports at most")),
    }
}

fn parse_port(text: &str) -> Result<u16, String> {
    text.parse().ok().filter(|port| *port > 0).ok_or_else(|| format!("unable to parse {text:?} as a port"))
}

#[derive(Clone)]
struct Forwarder {
    lifecycle: Arc<dyn PodLifecycle>,
    name: Arc<str>,
    uid: PodUid,
}

impl Forwarder {
    async fn serve(self, io: Io, protocol: Protocol, ports: Vec<u16>) {
        match protocol {
            Protocol::Spdy => spdy::serve(io, |streams| self.over_spdy(streams)).await,
            Protocol::Tunnel => spdy::serve(websocket::tunnel(io).await, |streams| self.over_spdy(streams)).await,
            Protocol::WebSocket(encoding) => {
                let count = 2 * ports.len() as u8;
                websocket::serve(io, encoding, count, |channels| self.over_websocket(channels, ports)).await;
            }
        }
    }

    async fn over_spdy(self, mut streams: mpsc::Receiver<spdy::Stream>) {
        let mut unpaired = BTreeMap::<String, (Instant, spdy::Stream)>::new();
        let mut connections = JoinSet::new();
        loop {
            let first_deadline = unpaired.values().map(|(deadline, _)| *deadline).min();
            tokio::select! {
                stream = streams.recv() => {
                    let Some(stream) = stream else { break };
                    let Some(request) = stream.header("requestid").map(str::to_owned) else {
                        connections.spawn(stream.channel.output.finish());
                        continue;
                    };
                    match unpaired.remove(&request) {
                        Some((_, first)) => drop(connections.spawn(self.clone().connect_pair(first, stream))),
                        None => drop(unpaired.insert(request, (Instant::now() + STREAM_CREATION_LIMIT, stream))),
                    }
                }
                () = tokio::time::sleep_until(first_deadline.unwrap_or_else(Instant::now)), if first_deadline.is_some() => {
                    for (_, (_, late)) in unpaired.extract_if(.., |_, (deadline, _)| *deadline <= Instant::now()) {
                        connections.spawn(late.channel.output.finish());
                    }
                }
                Some(_) = connections.join_next() => {}
            }
        }
        while connections.join_next().await.is_some() {}
    }

    async fn connect_pair(self, first: spdy::Stream, second: spdy::Stream) {
        let (data, error) = if is_data(&first) { (first, second) } else { (second, first) };
        let port = if is_data(&data) && error.header("streamtype") == Some("error") {
            parse_port(data.header("port").unwrap_or_default())
        } else {
            Err("a request needs one data stream and one error stream".to_owned())
        };
        self.connect(port, data.channel, error.channel.output).await;
    }

    async fn over_websocket(self, channels: Vec<Channel>, ports: Vec<u16>) {
        let mut channels = channels.into_iter();
        let mut connections = JoinSet::new();
        for port in ports {
            let (Some(data), Some(Channel { output: error, .. })) = (channels.next(), channels.next()) else { break };
            for writer in [&data.output, &error] {
                writer.send(port.to_le_bytes().to_vec()).await;
            }
            connections.spawn(self.clone().connect(Ok(port), data, error));
        }
        while connections.join_next().await.is_some() {}
    }

    /// Carries one TCP connection. A failure goes to its own error channel, and affects no other connection.
    async fn connect(self, port: Result<u16, String>, data: Channel, error: ChannelWriter) {
        let Channel { input, output } = data;
        let relaying = async {
            let port = port?;
            self.relay(port, input.boxed(), &output).await.map_err(|cause| {
                format!("error forwarding port {port} to pod {}, uid {}: {}", self.name, self.uid, error_chain(&cause))
            })
        };
        // A reset is the client's ordinary way to hang up, and it then waits for the error channel to end.
        if let Some(Err(text)) = output.closed().run_until_cancelled(relaying).await {
            error.send(text).await;
        }
        output.finish().await;
        error.finish().await;
    }

    async fn relay(&self, port: u16, input: ByteStream, output: &ChannelWriter) -> Result<(), LifecycleError> {
        let mut connection = self.lifecycle.forward_port(&self.uid, port, input).await?;
        while let Some(data) = connection.next().await {
            output.send(data?).await;
        }
        Ok(())
    }
}

fn is_data(stream: &spdy::Stream) -> bool {
    stream.header("streamtype") == Some("data")
}
