//! The instance metadata service, version 2.

mod notices;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use http::{Method, Request, StatusCode};
use url::Url;

pub(crate) use self::notices::{Notice, Notices};
use crate::error_chain::error_chain;
use crate::http_client;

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
    token: Option<String>,
}

impl Metadata {
    pub fn new(endpoint: Url, address: SocketAddr) -> Self {
        Self { endpoint, address, token: None }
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

    pub async fn zone(&mut self) -> Result<Option<String>, MetadataError> {
        self.get_if_present("/latest/meta-data/placement/availability-zone").await
    }

    pub async fn has_key_pair(&mut self) -> Result<bool, MetadataError> {
        Ok(self.get_if_present("/latest/meta-data/public-keys/").await?.is_some())
    }

    async fn get_if_present(&mut self, path: &'static str) -> Result<Option<String>, MetadataError> {
        match self.get(path).await {
            Err(MetadataError::Refused { status: StatusCode::NOT_FOUND, .. }) => Ok(None),
            answer => answer.map(|text| Some(text.trim().to_owned())),
        }
    }

    /// Calls `tell` whenever what EC2 has announced changes. Never returns.
    pub async fn watch_notices<F: Future>(&mut self, tell: impl Fn(Notices) -> F) {
        let mut known = Notices::default();
        loop {
            // Each on its own, so that trouble with one hides no other. The most urgent comes first.
            for (path, read) in notices::SOURCES {
                let mut next = known.clone();
                let result = self.get_if_present(path).await.and_then(|body| {
                    body.map_or(Some(()), |body| read(&mut next, &body)).ok_or(MetadataError::Malformed(path))
                });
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
        let exchange = async {
            let stream = tokio::net::TcpStream::connect(self.address).await?;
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
