//! From an HTTP request to a SPDY or WebSocket connection.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use http::{HeaderMap, StatusCode, header};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::sync::Semaphore;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_util::sync::CancellationToken;

use super::error::HttpError;
use crate::error_chain;

const MAX_OPEN: usize = 4096;
const SPDY_PROTOCOL_HEADER: &str = "x-stream-protocol-version";

pub(super) type Io = TokioIo<Upgraded>;

/// The protocols that a route speaks, by name. Under WebSocket the empty name is for clients that offer none.
pub(super) struct Protocols<P: 'static> {
    pub spdy: &'static [(&'static str, P)],
    pub websocket: &'static [(&'static str, P)],
}

/// The protocol that was chosen, and the response that announces it.
pub(super) struct Negotiated<P> {
    pub protocol: P,
    response: http::response::Builder,
}

impl<P: Copy> Protocols<P> {
    /// Picks the first of the client's offers that is known.
    pub fn negotiate(&self, headers: &HeaderMap) -> Result<Negotiated<P>, HttpError> {
        let has = |name: &str, wanted: &str| list(headers, name).any(|item| item.eq_ignore_ascii_case(wanted));
        let upgrades_to = |wanted| has("connection", "upgrade") && has("upgrade", wanted);
        let response =
            Response::builder().status(StatusCode::SWITCHING_PROTOCOLS).header(header::CONNECTION, "Upgrade");
        let (known, protocol_header, response) = if upgrades_to("SPDY/3.1") {
            (self.spdy, SPDY_PROTOCOL_HEADER, response.header(header::UPGRADE, "SPDY/3.1"))
        } else if upgrades_to("websocket") {
            let key = headers.get(header::SEC_WEBSOCKET_KEY).filter(|_| has("sec-websocket-version", "13"));
            let key = key.ok_or_else(|| HttpError::bad_request("a WebSocket needs version 13 and a key"))?;
            let response = response.header(header::SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes()));
            (self.websocket, "sec-websocket-protocol", response.header(header::UPGRADE, "websocket"))
        } else {
            return Err(HttpError::bad_request(
                "unable to upgrade: the request asks for neither SPDY/3.1 nor WebSocket",
            ));
        };

        let mut offers: Vec<&str> = list(headers, protocol_header).collect();
        if offers.is_empty() {
            offers.push("");
        }
        match offers.iter().find_map(|offer| known.iter().find(|(name, _)| name == offer)) {
            Some(&("", protocol)) => Ok(Negotiated { protocol, response }),
            Some(&(name, protocol)) => Ok(Negotiated { protocol, response: response.header(protocol_header, name) }),
            None => {
                let known: Vec<&str> = known.iter().map(|(name, _)| *name).collect();
                let text = format!(
                    "unable to upgrade: unable to negotiate protocol: client supports {offers:?}, server accepts {known:?}"
                );
                Err(HttpError::new(StatusCode::FORBIDDEN, text))
            }
        }
    }
}

fn list<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let lines = headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(',')).map(str::trim).filter(|item| !item.is_empty())
}

/// The upgraded connections, which the HTTP server no longer tracks.
pub(super) struct Upgrades {
    permits: Arc<Semaphore>,
    stop: CancellationToken,
}

impl Upgrades {
    /// They all end when `stop` is cancelled.
    pub fn new(stop: CancellationToken) -> Self {
        Self { permits: Arc::new(Semaphore::new(MAX_OPEN)), stop }
    }

    /// Returns the reply that switches protocols. Once that is sent, `serve` gets the connection.
    pub(super) fn start<P, F: Future<Output = ()> + Send>(
        &self,
        request: Request,
        negotiated: Negotiated<P>,
        serve: impl FnOnce(Io) -> F + Send + 'static,
    ) -> Result<Response, HttpError> {
        let full = |_| HttpError::new(StatusCode::TOO_MANY_REQUESTS, format!("this node has {MAX_OPEN} streams open"));
        let permit = self.permits.clone().try_acquire_owned().map_err(full)?;
        let internal = |error| HttpError::new(StatusCode::INTERNAL_SERVER_ERROR, error_chain(&error));
        let response = negotiated.response.body(Body::empty()).map_err(internal)?;
        let upgrade = hyper::upgrade::on(request);
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(async move {
            match upgrade.await {
                Ok(connection) => serve(TokioIo::new(connection)).await,
                Err(error) => tracing::debug!(%error, "a client left during an upgrade"),
            }
            drop(permit);
        }));
        Ok(response)
    }
}
