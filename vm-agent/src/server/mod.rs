//! gRPC over mutual TLS.

mod debugging;
mod service;
mod streams;

use std::time::Duration;

use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::task::JoinSet;
use tonic::service::Routes;
use vm_agent_proto::MAX_REQUEST_BYTES;
use vm_agent_proto::v1::agent_server::AgentServer;

pub(crate) use self::service::Service;
use crate::tls::Acceptor;

const MAX_CONNECTIONS: usize = 256;
const MAX_STREAMS: u32 = 1024;
/// Enough for `kubectl cp` to fill a link inside a region.
const STREAM_WINDOW: u32 = 2 << 20;
/// Many streams' worth, so that a few containers that do not read their input hold up no other call.
const CONNECTION_WINDOW: u32 = 64 * STREAM_WINDOW;
const MAX_FRAME_BYTES: u32 = 128 << 10;
/// Ends the execs and attachments of a controller that has vanished. One controller answers thousands of agents.
const PING_PERIOD: Duration = Duration::from_secs(120);
const PING_LIMIT: Duration = Duration::from_secs(30);

/// Never returns. Dropping it closes every connection.
pub(crate) async fn serve(mut acceptor: Acceptor, service: Service) {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<AgentServer<Service>>().await;
    let agent = AgentServer::new(service).max_decoding_message_size(MAX_REQUEST_BYTES);
    let routes = Routes::new(agent).add_service(health).prepare();

    let mut http = http2::Builder::new(TokioExecutor::new());
    http.timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME_BYTES)
        .keep_alive_interval(PING_PERIOD)
        .keep_alive_timeout(PING_LIMIT);

    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            stream = acceptor.accept(), if connections.len() < MAX_CONNECTIONS => {
                connections.spawn(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone())));
            }
            Some(ended) = connections.join_next() => if let Ok(Err(error)) = ended {
                tracing::debug!(%error, "a connection broke");
            },
        }
    }
}
