//! The accept loop.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt;
use rustls::ServerConfig;
use rustls::server::NoClientAuth;
use rustls::server::danger::ClientCertVerifier;
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tower::ServiceExt;

use super::peer::KeyPossessionVerifier;
use super::{PeerCertificates, ServingCertificate};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 256;
const MAX_CONNECTIONS: usize = 8192;
/// How long a connection may take over its next request's headers, or stay idle.
const REQUEST_LIMIT: Duration = Duration::from_secs(90);
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(15);
/// Accepting fails when file descriptors run out, and would fail again at once.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// Left alone, rustls reads 4 KiB at a time.
const READ_BUFFER: usize = 64 * 1024;

type Connection = TlsStream<BufReader<TcpStream>>;

/// Serves `router` over HTTP/1.1 and TLS. Dropping the future closes the listener and its connections.
///
/// A handshake may take 10 s. At most 256 are under way, the oldest giving way to a new one, and at most 8,192
/// connections are open.
pub async fn serve(listener: TcpListener, certificate: ServingCertificate, router: Router) -> Infallible {
    accept_loop(listener, acceptor(certificate, Arc::new(NoClientAuth)), router).await
}

/// Like [`serve`], and fills in each request's [`PeerCertificates`].
pub(crate) async fn serve_asking_for_certificates(
    listener: TcpListener,
    certificate: ServingCertificate,
    router: Router,
) -> Infallible {
    let verifier = KeyPossessionVerifier(super::crypto_provider().signature_verification_algorithms);
    accept_loop(listener, acceptor(certificate, Arc::new(verifier)), router).await
}

fn acceptor(certificate: ServingCertificate, clients: Arc<dyn ClientCertVerifier>) -> TlsAcceptor {
    let mut config = ServerConfig::builder_with_provider(super::crypto_provider())
        .with_safe_default_protocol_versions()
        .expect("the default provider supports the default versions")
        .with_client_cert_verifier(clients)
        .with_cert_resolver(Arc::new(certificate));
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    TlsAcceptor::from(Arc::new(config))
}

async fn accept_loop(listener: TcpListener, acceptor: TlsAcceptor, router: Router) -> Infallible {
    let (mut handshakes, mut connections) = (JoinSet::new(), JoinSet::new());
    let mut oldest_first = VecDeque::<AbortHandle>::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((socket, _)) => {
                    // Were new ones made to wait, a few silent sockets would lock everyone out.
                    oldest_first.retain(|handshake| !handshake.is_finished());
                    if oldest_first.len() >= MAX_HANDSHAKES && let Some(oldest) = oldest_first.pop_front() {
                        oldest.abort();
                    }
                    oldest_first.push_back(handshakes.spawn(handshake(acceptor.clone(), socket)));
                }
                Err(error) => {
                    tracing::warn!(%error, "could not accept a connection");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            },
            Some(outcome) = handshakes.join_next() => match outcome {
                Ok(Ok(connection)) if connections.len() < MAX_CONNECTIONS => {
                    connections.spawn(serve_connection(connection, router.clone()));
                }
                Ok(Ok(_)) => tracing::warn!("refused a connection, as {MAX_CONNECTIONS} are open"),
                Ok(Err(error)) => tracing::debug!(%error, "a TLS handshake failed"),
                Err(_) => tracing::debug!("a TLS handshake gave way to a newer one"),
            },
            Some(_) = connections.join_next() => {}
        }
    }
}

async fn handshake(acceptor: TlsAcceptor, socket: TcpStream) -> io::Result<Connection> {
    socket.set_nodelay(true)?;
    // Nothing else would find out that the reader of a quiet log has vanished.
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE_PERIOD)?;
    sockopt::set_tcp_keepintvl(&socket, KEEPALIVE_PERIOD)?;
    tokio::time::timeout(HANDSHAKE_LIMIT, acceptor.accept(BufReader::with_capacity(READ_BUFFER, socket))).await?
}

async fn serve_connection(connection: Connection, router: Router) {
    let peer = PeerCertificates(connection.get_ref().1.peer_certificates().unwrap_or_default().into());
    let service = hyper::service::service_fn(move |mut request: http::Request<Incoming>| {
        request.extensions_mut().insert(peer.clone());
        router.clone().oneshot(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(REQUEST_LIMIT);
    if let Err(error) = http.serve_connection(TokioIo::new(connection), service).with_upgrades().await {
        tracing::debug!(%error, "an HTTPS connection ended");
    }
}
