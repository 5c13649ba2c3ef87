//! gRPC clients on our own connections, and their errors.

use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt, future};
use hyper::Uri;
use provider_core::BoxError;
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tonic::{Code, Response, Status, Streaming};
use vm_agent_proto::v1::agent_client::AgentClient;

use super::transport::{Connecting, Traffic, Transport};
use crate::agent::{AgentError, Replies};
use crate::untrusted::clip;

const QUICK_LIMIT: Duration = Duration::from_secs(20);

pub(super) type Client = AgentClient<Transport>;

/// A client that calls `connect` whenever it needs a connection.
pub(super) fn lazy(traffic: Traffic, connect: impl FnMut() -> Connecting + Send + 'static) -> Client {
    // The address is only a label.
    AgentClient::with_origin(Transport::new(traffic, connect), Uri::from_static("https://agent"))
        .max_decoding_message_size(vm_agent_proto::MAX_REPLY_BYTES)
}

/// A client that keeps to one connection.
pub(super) fn over(stream: TlsStream<TcpStream>) -> Client {
    let mut stream = Some(stream);
    lazy(Traffic::Control, move || {
        future::ready(stream.take().ok_or_else(|| "the connection was closed".into())).boxed()
    })
}

pub(super) async fn quick<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, AgentError> {
    let reply = tokio::time::timeout(QUICK_LIMIT, call).await.map_err(|error| AgentError::Unreachable(error.into()))?;
    reply.map(Response::into_inner).map_err(classify)
}

pub(super) fn replies<T: Send + 'static>(stream: Streaming<T>) -> Replies<T> {
    stream.map_err(classify).boxed()
}

/// A failure to connect, in a form that [`classify`] turns back into the same.
pub(super) fn cause(error: AgentError) -> BoxError {
    if let AgentError::Unreachable(cause) = error { cause } else { error.into() }
}

pub(super) fn classify(status: Status) -> AgentError {
    // Only a status that arose on our side has a source.
    if let Some(cause) = std::error::Error::source(&status) {
        if matches!(cause.downcast_ref(), Some(AgentError::UnknownAuthority)) {
            return AgentError::UnknownAuthority;
        }
        return AgentError::Unreachable(clip(&provider_core::error_chain(cause)).into());
    }
    match status.code() {
        Code::Unavailable | Code::Cancelled => AgentError::Unreachable(clip(status.message()).into()),
        Code::NotFound => AgentError::NotFound(clip(status.message())),
        _ => AgentError::Failed(clip(status.message())),
    }
}
