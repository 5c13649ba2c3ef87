//! The instance metadata service, version 2.

mod notices;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use http::{Method, Request, StatusCode};
use url::Url;

pub(crate) use self::notices::{Notice, Notices};
use crate::error_chain::error_chain;
use crate::http_client;
use crate::network::Firewall;

const CALL_LIMIT: Duration = Duration::from_secs(2);
const TOKEN_SECONDS: u32 = 21_600;
const MAX_BODY_BYTES: usize = 4096;
/// The service may come up after the agent does.
const BOOT_TIMEOUT: Duration = Duration::from_secs(60);
/// The service offers no way to wait for a notice. AWS advises this period.
const NOTICE_PERIOD: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub(crate) enum MetadataError {
    #[error("the metadata service cannot be reached")]
    Unreachable(#[source] io::Error),
    #[error("the metadata service answered {status} for {path}")]
    Refused { path: &'static str, status: StatusCode },
    #[error("the metadata service's answer for {0} makes no sense")]
    Malformed(&'static str),
}

pub(crate) struct Metadata {
    endpoint: Url,
    address: SocketAddr,
    firewall: Arc<Firewall>,
    token: Option<String>,
}

impl Metadata {
    pub fn new(endpoint: Url, address: SocketAddr, firewall: Arc<Firewall>) -> Self {
        Self { endpoint, address, firewall, token: None }
    }

    pub async fn instance_id(&mut self) -> Result<String, MetadataError> {
        const PATH: &str = "/latest/meta-data/instance-id";
        let give_up = tokio::time::Instant::now() + BOOT_TIMEOUT;
        let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(20)).with_max_delay(CALL_LIMIT);
        for pause in backoff.without_max_times().build().take_while(|_| tokio::time::Instant::now() < give_up) {
            match self.get(PATH).await {
                Ok(id) => return Ok(id.trim().to_owned()),
                Err(error) => tracing::warn!(error = error_chain(&error), "cannot read the instance id yet"),
            }
            tokio::time::sleep(pause).await;
        }
        Ok(self.get(PATH).await?.trim().to_owned())
    }

    /// Calls `tell` whenever what EC2 has announced changes. Never returns.
    pub async fn watch_notices<F: Future>(&mut self, tell: impl Fn(Notices) -> F) {
        let mut known = Notices::default();
        loop {
            // Each on its own, so that trouble with one hides no other. The most urgent comes first.
            for (path, read) in notices::SOURCES {
                let mut next = known.clone();
                let result = match self.get(path).await {
                    Err(MetadataError::Refused { status: StatusCode::NOT_FOUND, .. }) => Ok(()),
                    Ok(body) => read(&mut next, &body).ok_or(MetadataError::Malformed(path)),
                    Err(error) => Err(error),
                };
                match result {
                    Ok(()) if next == known => {}
                    Ok(()) => {
                        known = next;
                        tell(known.clone()).await;
                    }
                    Err(error) => tracing::warn!(error = error_chain(&error), "cannot look for EC2's notices"),
                }
            }
            tokio::time::sleep(NOTICE_PERIOD).await;
        }
    }

    async fn get(&mut self, path: &'static str) -> Result<String, MetadataError> {
        const HEADER: &str = "x-aws-ec2-metadata-token";
        if let Some(token) = &self.token {
            match self.call(Method::GET, path, HEADER, token).await {
                Err(MetadataError::Refused { status: StatusCode::UNAUTHORIZED, .. }) => {}
                answer => return answer,
            }
        }
        let life = TOKEN_SECONDS.to_string();
        let token = self.call(Method::PUT, "/latest/api/token", "x-aws-ec2-metadata-token-ttl-seconds", &life).await?;
        self.token = Some(token.clone());
        self.call(Method::GET, path, HEADER, &token).await
    }

    async fn call(&self, method: Method, path: &'static str, name: &str, value: &str) -> Result<String, MetadataError> {
        let mut url = self.endpoint.clone();
        url.set_path(path);
        let request = Request::builder().method(method).header(name, value).header("content-length", 0);
        let network = self.firewall.network().await;
        let exchange = async {
            let stream = match network {
                Ok(Some(network)) => network.connect_metadata(self.address).await?,
                // With no filter to pass, the agent can still learn who it is, and so report why it runs nothing.
                Ok(None) | Err(_) => tokio::net::TcpStream::connect(self.address).await?,
            };
            http_client::send(stream, &url, request, MAX_BODY_BYTES).await.map_err(io::Error::other)
        };
        let reply = tokio::time::timeout(CALL_LIMIT, exchange).await.unwrap_or_else(|late| Err(late.into()));
        let reply = reply.map_err(MetadataError::Unreachable)?;
        if !reply.status().is_success() {
            return Err(MetadataError::Refused { path, status: reply.status() });
        }
        String::from_utf8(reply.into_body()).map_err(|_| MetadataError::Malformed(path))
    }
}
