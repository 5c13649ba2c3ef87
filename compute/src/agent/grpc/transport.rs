//! HTTP/2 to one agent. tonic's own channel would add a task and a queue of 11 KiB for each pod.

use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use http_body_util::StreamBody;
use hyper::body::{Bytes, Frame, Incoming};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper::rt::{Sleep, Timer};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use prost::Message;
use provider_core::BoxError;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_rustls::client::TlsStream;
use tonic::body::Body;

const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_LIMIT: Duration = Duration::from_secs(10);
const CONTROL_WINDOW: u32 = 64 << 10;
const BULK_WINDOW: u32 = 2 << 20;
const BULK_FRAME: u32 = 256 << 10;

pub(super) type Connecting = BoxFuture<'static, Result<TlsStream<TcpStream>, BoxError>>;

/// What a connection carries, which sets how much an agent can make us buffer.
#[derive(Clone, Copy)]
pub(super) enum Traffic {
    Control,
    Bulk,
}

/// Clones share one connection, which is made when a request finds none.
#[derive(Clone)]
pub(super) struct Transport(Arc<Mutex<Line>>);

struct Line {
    traffic: Traffic,
    connect: Box<dyn FnMut() -> Connecting + Send>,
    sender: Option<SendRequest<Body>>,
}

/// A request's extension that takes the place of its messages. For as long as a stream is open, tonic would keep a buffer
/// the size of its largest message.
#[derive(Clone)]
pub(super) struct OwnBody(Arc<parking_lot::Mutex<Option<Body>>>);

impl OwnBody {
    pub fn of<M: Message + 'static>(messages: BoxStream<'static, M>) -> Self {
        let frame = |message: M| {
            let length = message.encoded_len();
            let mut bytes = Vec::with_capacity(5 + length);
            // It is not compressed.
            bytes.push(0);
            bytes.extend(u32::try_from(length)?.to_be_bytes());
            message.encode(&mut bytes)?;
            Ok::<_, BoxError>(Frame::data(Bytes::from(bytes)))
        };
        Self(Arc::new(Some(Body::new(StreamBody::new(messages.map(frame)))).into()))
    }
}

impl Transport {
    pub fn new(traffic: Traffic, connect: impl FnMut() -> Connecting + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Line { traffic, connect: Box::new(connect), sender: None })))
    }

    async fn sender(self) -> Result<SendRequest<Body>, BoxError> {
        let mut line = self.0.lock().await;
        if let Some(sender) = line.sender.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        // Boxed, as each of the tasks that hyper starts for a connection has room for its stream.
        let stream = Box::new((line.connect)().await?);
        let (sender, connection) = line.traffic.settings().handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(line.sender.insert(sender).clone())
    }
}

impl tower::Service<Request<Body>> for Transport {
    type Response = Response<Incoming>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        if let Some(body) = request.extensions_mut().remove::<OwnBody>().and_then(|own| own.0.lock().take()) {
            *request.body_mut() = body;
        }
        // Boxed apart, so that a call that lasts as long as its pod does not keep the room for a handshake.
        let sender = self.clone().sender().boxed();
        async { Ok(sender.await?.send_request(request).await?) }.boxed()
    }
}

impl Traffic {
    fn settings(self) -> Builder<TokioExecutor> {
        let (window, frame) = match self {
            Self::Control => (CONTROL_WINDOW, None),
            Self::Bulk => (BULK_WINDOW, Some(BULK_FRAME)),
        };
        let mut settings = Builder::new(TokioExecutor::new());
        settings
            .timer(WholeSeconds)
            .initial_stream_window_size(window)
            .initial_connection_window_size(2 * window)
            .max_frame_size(frame)
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_LIMIT)
            // hyper takes a connection for idle when its one stream has outlived the client.
            .keep_alive_while_idle(true);
        settings
    }
}

/// Puts each deadline off to the next whole second, so that the pings of thousands of connections share a wake-up.
struct WholeSeconds;

impl Timer for WholeSeconds {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn Sleep>> {
        self.sleep_until(self.now() + duration)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        TokioTimer::new().sleep_until(next_second(*ORIGIN, deadline))
    }

    fn now(&self) -> Instant {
        TokioTimer::new().now()
    }
}

fn next_second(origin: Instant, deadline: Instant) -> Instant {
    origin + Duration::from_secs(deadline.duration_since(origin).as_secs() + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deadlines_within_a_second_fall_together_and_never_early() {
        let origin = Instant::now();
        let at = |millis| origin + Duration::from_millis(millis);
        let rounded = [15_001, 15_999, 16_200].map(|millis| next_second(origin, at(millis)));
        assert_eq!(rounded, [at(16_000), at(16_000), at(17_000)]);
    }
}
