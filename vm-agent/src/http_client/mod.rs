//! One HTTP request on a connection of its own, with no proxy and no pool: what probes, hooks and metadata need.

mod http1;

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONNECTION, HOST};
use http::{Request, Response, request};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, InvalidMessage};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::task::AbortOnDropHandle;
use url::{Position, Url};

use crate::network::Dialer;
use crate::tls::{AnyServer, provider};

#[derive(Debug, thiserror::Error)]
pub(crate) enum HttpError {
    #[error("the request is not valid")]
    Request(#[source] http::Error),
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error("the TLS handshake failed")]
    Handshake(#[source] io::Error),
    #[error("http: server gave HTTP response to HTTPS client")]
    NoTls,
    #[error(transparent)]
    Http1(io::Error),
    #[error(transparent)]
    Http2(#[from] hyper::Error),
    /// The status and the headers have arrived.
    #[error(transparent)]
    Body(io::Error),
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

pub(crate) async fn connect(dialer: &Dialer, address: &str) -> Result<TcpStream, ConnectError> {
    dialer.connect(address).await.map_err(|cause| ConnectError { address: address.to_owned(), cause })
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
    let mut request = request.uri(&url[..Position::AfterQuery]);
    if !request.headers_ref().is_some_and(|headers| headers.contains_key(HOST)) {
        request = request.header(HOST, &url[Position::BeforeHost..Position::AfterPort]);
    }
    let request = request.body(()).map_err(HttpError::Request)?;
    if url.scheme() != "https" {
        return http1::exchange(stream, &request, max_body).await;
    }
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let stream =
        encrypt(stream, host).await.map_err(|error| match error.get_ref().and_then(|it| it.downcast_ref()) {
            Some(rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType)) => HttpError::NoTls,
            _ => HttpError::Handshake(error),
        })?;
    match stream.get_ref().1.alpn_protocol() {
        Some(b"h2") => exchange_http2(stream, request, max_body).await,
        _ => http1::exchange(stream, &request, max_body).await,
    }
}

async fn encrypt(stream: TcpStream, host: &str) -> io::Result<TlsStream<TcpStream>> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyServer))
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    TlsConnector::from(Arc::new(config)).connect(name, stream).await
}

async fn exchange_http2(
    stream: TlsStream<TcpStream>,
    request: Request<()>,
    max_body: usize,
) -> Result<Response<Vec<u8>>, HttpError> {
    let mut request = request.map(|()| Empty::<Bytes>::new());
    // In HTTP/2 the host is part of the URI.
    let mut uri = request.uri().clone().into_parts();
    uri.authority = request.headers_mut().remove(HOST).and_then(|host| host.as_bytes().try_into().ok());
    *request.uri_mut() = http::Uri::from_parts(uri).map_err(|error| HttpError::Request(error.into()))?;
    request.headers_mut().remove(CONNECTION);
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let (head, mut frames) = sender.send_request(request).await?.into_parts();
    let mut body = Vec::new();
    while body.len() < max_body
        && let Some(frame) = frames.frame().await
    {
        if let Some(data) = frame.map_err(|error| HttpError::Body(io::Error::other(error)))?.data_ref() {
            body.extend_from_slice(&data[..data.len().min(max_body - body.len())]);
        }
    }
    Ok(Response::from_parts(head, body))
}
