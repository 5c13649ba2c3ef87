//! One HTTP/1.1 request on a connection of its own, with no proxy and no pool: what probes, hooks and metadata need.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use http::header::HOST;
use http::{Response, request};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;
use url::{Position, Url};

use crate::tls::{AnyServer, provider};

#[derive(Debug, thiserror::Error)]
pub(crate) enum HttpError {
    #[error("the request is not valid")]
    Request(#[source] http::Error),
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error("the TLS handshake failed")]
    Handshake(#[source] io::Error),
    #[error(transparent)]
    Exchange(#[from] hyper::Error),
}

/// Worded as Go words it, because people search and alert for that text in events.
#[derive(Debug, thiserror::Error)]
#[error("dial tcp {address}: connect: {}", match .cause.kind() {
    io::ErrorKind::ConnectionRefused => "connection refused".to_owned(),
    _ => .cause.to_string(),
})]
pub(crate) struct ConnectError {
    address: String,
    cause: io::Error,
}

/// `host:port`, with an IPv6 address in brackets.
pub(crate) fn authority(host: &str, port: u32) -> String {
    if host.contains(':') && !host.starts_with('[') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

pub(crate) async fn connect(address: &str) -> Result<TcpStream, ConnectError> {
    let failed = |cause| ConnectError { address: address.to_owned(), cause };
    let stream = TcpStream::connect(address).await.map_err(failed)?;
    stream.set_nodelay(true).map_err(failed)?;
    Ok(stream)
}

/// The `host:port` to connect to.
pub(crate) fn address(url: &Url) -> String {
    authority(url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default().into())
}

/// Returns the reply with at most `max_body` bytes of its body. An `https` server's certificate is not checked.
pub(crate) async fn send(
    stream: TcpStream,
    url: &Url,
    request: request::Builder,
    max_body: usize,
) -> Result<Response<Vec<u8>>, HttpError> {
    let mut request = request.uri(&url[Position::BeforePath..Position::AfterQuery]);
    if !request.headers_ref().is_some_and(|headers| headers.contains_key(HOST)) {
        request = request.header(HOST, &url[Position::BeforeHost..Position::AfterPort]);
    }
    let request = request.body(Empty::new()).map_err(HttpError::Request)?;
    if url.scheme() == "https" {
        let stream = encrypt(stream, url.host_str().unwrap_or_default().trim_matches(['[', ']']))
            .await
            .map_err(HttpError::Handshake)?;
        exchange(stream, request, max_body).await
    } else {
        exchange(stream, request, max_body).await
    }
}

async fn encrypt(stream: TcpStream, host: &str) -> io::Result<tokio_rustls::client::TlsStream<TcpStream>> {
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyServer))
        .with_no_client_auth();
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    TlsConnector::from(Arc::new(config)).connect(name, stream).await
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: http::Request<Empty<Bytes>>,
    max_body: usize,
) -> Result<Response<Vec<u8>>, HttpError> {
    let (mut sender, connection) =
        hyper::client::conn::http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let (head, mut frames) = sender.send_request(request).await?.into_parts();
    let mut body = Vec::new();
    while body.len() < max_body
        && let Some(frame) = frames.frame().await
    {
        if let Some(data) = frame?.data_ref() {
            body.extend_from_slice(&data[..data.len().min(max_body - body.len())]);
        }
    }
    Ok(Response::from_parts(head, body))
}
