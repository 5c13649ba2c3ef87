//! HTTP for registries: redirects, time limits, retries and bounded bodies.

use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use reqwest::header::{LOCATION, RETRY_AFTER};
use reqwest::{Client, Method, RequestBuilder, Response, redirect};
use rustls::pki_types::CertificateDer;
use serde::Deserialize;
use tokio::sync::OnceCell;
use url::Url;

use super::download::Ranges;
use super::error::{PullError, excerpt};
use super::trust;
use crate::time::{MILLISECOND, Nanos, SECOND, jittered, now};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a server may stay silent, before or within its answer.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a document may take in all, so that a trickle does not hold a pull for ever.
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REDIRECTS: usize = 10;
const MAX_ERROR_BYTES: u64 = 16 << 10;

/// The pauses between the tries of one request. Longer outages are for the pod's own back-off.
const PAUSES: [Nanos; 3] = [100 * MILLISECOND, 500 * MILLISECOND, 2 * SECOND];
/// A server that asks for a longer pause is not tried again, so that the next mirror or credential has its turn.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Counts the tries of one request.
#[derive(Default)]
pub(super) struct Retries(usize);

impl Retries {
    /// Waits until the next try is due, or gives the error back if there should be none.
    pub(super) async fn after(&mut self, error: PullError) -> Result<(), PullError> {
        let asked = match &error {
            PullError::Refused { retry_after: Some(asked), .. } => *asked,
            _ => Duration::ZERO,
        };
        let Some(&pause) = PAUSES.get(self.0).filter(|_| error.is_transient() && asked <= LONGEST_PAUSE) else {
            return Err(error);
        };
        self.0 += 1;
        let pause = Duration::from_nanos(jittered(pause, now()).unsigned_abs());
        tokio::time::sleep(pause.max(asked)).await;
        Ok(())
    }
}

/// The clients are made when first needed: one for plain HTTP has no use for a CA bundle, and there may be none.
#[derive(Default)]
pub(super) struct Transport {
    plain: OnceCell<Client>,
    secure: OnceCell<Client>,
    /// Beside the machine's own.
    trusted: Vec<CertificateDer<'static>>,
    pub(super) ranges: Ranges,
}

impl Transport {
    pub(super) fn trusting(trusted: Vec<CertificateDer<'static>>) -> Self {
        Self { trusted, ..Self::default() }
    }

    /// Follows redirects. `prepare` learns whether a request still goes to the origin of `url`, as only that
    /// one may see credentials. Nothing leaves TLS unless `server`, which the operator named, is without it.
    pub(super) async fn send(
        &self,
        method: &Method,
        server: &Url,
        url: &Url,
        prepare: impl Fn(RequestBuilder, bool) -> RequestBuilder,
    ) -> Result<Response, PullError> {
        let mut next = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let client = match (next.scheme(), server.scheme()) {
                ("https", _) => {
                    let builder =
                        || Ok(Client::builder().tls_backend_preconfigured(trust::client_config(&self.trusted)?));
                    self.secure.get_or_try_init(|| async { builder().and_then(client) }).await?
                }
                ("http", "http") => {
                    let builder = || Client::builder().no_proxy().tls_certs_only([]);
                    self.plain.get_or_try_init(|| async { client(builder()) }).await?
                }
                _ => return Err(PullError::Protocol(format!("{} points to a URL without TLS", host(server)))),
            };
            let request = prepare(client.request(method.clone(), next.clone()), next.origin() == url.origin());
            let response = request.send().await.map_err(|error| broken(&next, error))?;
            let location =
                response.headers().get(LOCATION).and_then(|location| next.join(location.to_str().ok()?).ok());
            match location {
                Some(location) if response.status().is_redirection() => next = location,
                _ => return Ok(response),
            }
        }
        Err(PullError::Protocol(format!("{} redirects more than {MAX_REDIRECTS} times", host(url))))
    }
}

fn client(builder: reqwest::ClientBuilder) -> Result<Client, PullError> {
    // It fails if the program has chosen a provider already, which is as good.
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    builder
        .user_agent(concat!("solopod/", env!("CARGO_PKG_VERSION")))
        // Layers then come over a connection each, which is faster than sharing one flow's bandwidth.
        .http1_only()
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(STALL_TIMEOUT)
        .build()
        .map_err(|error| PullError::Tls(error.into()))
}

pub(super) fn host(url: &Url) -> String {
    excerpt(&url[url::Position::BeforeHost..url::Position::AfterPort])
}

/// Leaves out the URL, whose query can be a signed secret.
pub(super) fn broken(url: &Url, error: reqwest::Error) -> PullError {
    PullError::Connection { host: host(url), source: error.without_url() }
}

/// Reads a whole body, and gives up as soon as it is known to exceed the limit.
pub(super) async fn read(mut response: Response, what: &'static str, limit: u64) -> Result<Vec<u8>, PullError> {
    let too_large = PullError::TooLarge { what, limit };
    if response.content_length().is_some_and(|length| length > limit) {
        return Err(too_large);
    }
    let reading = async {
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| broken(response.url(), error))? {
            if (body.len() + chunk.len()) as u64 > limit {
                return Err(too_large);
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    };
    let late = |_| PullError::Protocol(format!("the {what} did not arrive within {DOCUMENT_TIMEOUT:?}"));
    tokio::time::timeout(DOCUMENT_TIMEOUT, reading).await.map_err(late)?
}

/// Turns a refusal into an error that carries the registry's own words.
pub(super) async fn successful(response: Response) -> Result<Response, PullError> {
    #[derive(Deserialize)]
    struct Body {
        errors: Vec<RegistryError>,
    }
    #[derive(Deserialize)]
    struct RegistryError {
        message: String,
    }

    let (status, host) = (response.status(), host(response.url()));
    if status.is_success() {
        return Ok(response);
    }
    let retry_after =
        response.headers().get(RETRY_AFTER).and_then(|value| parse_retry_after(value.to_str().ok()?, Timestamp::now()));
    let body = read(response, "error", MAX_ERROR_BYTES).await.unwrap_or_default();
    let first = serde_json::from_slice::<Body>(&body).ok().and_then(|body| body.errors.into_iter().next());
    let detail = first.map(|entry| format!(": {}", excerpt(&entry.message))).unwrap_or_default();
    Err(PullError::Refused { host, status, detail, retry_after })
}

/// The header holds seconds or a date. `None` if it is neither, or if the date has passed.
fn parse_retry_after(value: &str, now: Timestamp) -> Option<Duration> {
    if let Ok(seconds) = value.parse::<u64>() {
        return Some(Duration::from_secs(seconds));
    }
    let date = DateTimeParser::new().parse_timestamp(value).ok()?;
    Duration::try_from(date.duration_since(now)).ok()
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;
    use tokio::task::JoinHandle;

    use super::*;

    /// Answers one request, and yields that request together with the connection, still open.
    async fn answer_once(answer: String) -> (Url, JoinHandle<(String, tokio::net::TcpStream)>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap()).parse().unwrap();
        (url, tokio::spawn(async move { answer_on(listener.accept().await.unwrap().0, &answer).await }))
    }

    async fn answer_on<S: AsyncReadExt + AsyncWriteExt + Unpin>(mut stream: S, answer: &str) -> (String, S) {
        let mut request = Vec::new();
        while !request.ends_with(b"\r\n\r\n") {
            request.push(stream.read_u8().await.unwrap());
        }
        stream.write_all(answer.as_bytes()).await.unwrap();
        stream.flush().await.unwrap();
        (String::from_utf8(request).unwrap(), stream)
    }

    #[tokio::test]
    async fn credentials_do_not_follow_a_redirect_to_another_origin() {
        let (bucket_url, bucket) = answer_once("HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok".into()).await;
        let (url, registry) =
            answer_once(format!("HTTP/1.1 307 Moved\r\nlocation: {bucket_url}\r\ncontent-length: 0\r\n\r\n")).await;
        let sign = |request: RequestBuilder, trusted| if trusted { request.bearer_auth("secret") } else { request };
        let response = Transport::default().send(&Method::GET, &url, &url, sign).await.unwrap();
        assert_eq!(read(response, "blob", 2).await.unwrap(), b"ok");
        assert!(registry.await.unwrap().0.contains("secret"));
        assert!(!bucket.await.unwrap().0.contains("secret"));
    }

    #[tokio::test]
    async fn a_server_with_tls_cannot_point_to_one_without() {
        let (url, _server) = answer_once(String::new()).await;
        let secure = "https://registry.test".parse().unwrap();
        let error = Transport::default().send(&Method::GET, &secure, &url, |request, _| request).await.unwrap_err();
        assert_eq!(error.to_string(), "registry.test points to a URL without TLS");
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn only_tls_needs_a_ca_bundle() {
        use crate::test_support::{Privilege, isolated};

        let test = async {
            let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
            let (plain_url, _server) = answer_once("HTTP/1.1 204 No Content\r\n\r\n".into()).await;
            let transport = Transport::default();
            assert_eq!(
                transport.send(&Method::GET, &plain_url, &plain_url, |request, _| request).await.unwrap().status(),
                204
            );

            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("https://{}/", listener.local_addr().unwrap()).parse().unwrap();
            let get = || transport.send(&Method::GET, &url, &url, |request, _| request);
            assert!(matches!(get().await, Err(PullError::Tls(_))));

            std::fs::write(std::env::var("SSL_CERT_FILE").unwrap(), identity.cert.pem()).unwrap();
            let (chain, key) = (vec![identity.cert.der().clone()], identity.signing_key.serialize_der());
            let config =
                rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
            let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
            let config = config.with_single_cert(chain, key.try_into().unwrap()).unwrap();
            let serve = async {
                let stream = listener.accept().await.unwrap().0;
                let stream = tokio_rustls::TlsAcceptor::from(std::sync::Arc::new(config)).accept(stream).await.unwrap();
                answer_on(stream, "HTTP/1.1 204 No Content\r\n\r\n").await
            };
            assert_eq!(tokio::join!(get(), serve).0.unwrap().status(), 204);
        };
        isolated(Privilege::OneId, || {
            crate::test_support::shell("ip link set lo up");
            tokio::runtime::Runtime::new().unwrap().block_on(test);
        });
    }

    #[tokio::test]
    async fn a_body_of_unknown_length_is_refused_at_the_limit() {
        let (url, _server) = answer_once("HTTP/1.1 200 OK\r\n\r\n0123456789".into()).await;
        let response = Transport::default().send(&Method::GET, &url, &url, |request, _| request).await.unwrap();
        assert!(matches!(read(response, "manifest", 9).await, Err(PullError::TooLarge { limit: 9, .. })));
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = Timestamp::from_second(10).unwrap();
        for (value, seconds) in [
            ("7", Some(7)),
            ("Thu, 01 Jan 1970 00:00:25 GMT", Some(15)),
            ("Thu, 01 Jan 1970 00:00:05 GMT", None),
            ("-1", None),
            ("soon", None),
        ] {
            assert_eq!(parse_retry_after(value, now), seconds.map(Duration::from_secs), "{value}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_pause_is_as_long_as_the_server_asks_up_to_a_limit() {
        for (asked, tries_again, waited) in [(0, true, 0), (30, true, 30), (31, false, 0), (u64::MAX, false, 0)] {
            let error = PullError::Refused {
                host: String::new(),
                status: reqwest::StatusCode::TOO_MANY_REQUESTS,
                detail: String::new(),
                retry_after: Some(Duration::from_secs(asked)),
            };
            let began = tokio::time::Instant::now();
            let outcome = Retries::default().after(error).await;
            assert_eq!((outcome.is_ok(), began.elapsed().as_secs()), (tries_again, waited), "{asked}");
        }
    }

    #[tokio::test]
    async fn a_stalled_body_times_out_and_is_worth_another_try() {
        let (url, _server) = answer_once("HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf".into()).await;
        let response = Transport::default().send(&Method::GET, &url, &url, |request, _| request).await.unwrap();
        tokio::time::pause();
        let error = read(response, "manifest", 9).await.unwrap_err();
        assert!(matches!(&error, PullError::Connection { source, .. } if source.is_timeout()), "{error:?}");
        assert!(error.is_transient());
    }
}
