//! What SPDY streams and WebSocket channels have in common: bounded queues, and the way a connection ends.

use std::io;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior};
use tokio_stream::wrappers::{IntervalStream, ReceiverStream};
use tokio_util::sync::CancellationToken;

/// Frames that are ready together leave in writes of up to about this size.
pub(super) const WRITE_BATCH: usize = 128 * 1024;
/// What a kubelet sends. Some WebSocket clients take each part of a larger message for a message.
const MAX_FRAME_DATA: usize = 32 * 1024;
const INPUT_QUEUE: usize = 8;
const OUTPUT_QUEUE: usize = 32;

/// While a process does not read its input, only a write can detect that the client has gone.
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(30);
/// How long a slow client has to read the last output. To close first could reset the connection and lose it.
const LINGER: Duration = Duration::from_secs(3600);
/// How long the last input of a client that has left has to reach the pod.
const INPUT_GRACE: Duration = Duration::from_secs(2);

/// Bytes on their way to the client.
pub(super) struct Frame {
    pub channel: u32,
    pub data: Bytes,
    /// Nothing follows on this channel.
    pub last: bool,
}

/// One two-way byte stream within a connection.
pub(super) struct Channel {
    pub input: ReceiverStream<Bytes>,
    pub output: ChannelWriter,
}

/// The queue that all of a connection's channels write to.
pub(super) struct WriteQueue(mpsc::Sender<Frame>);

impl WriteQueue {
    pub fn new() -> (Self, ReceiverStream<Frame>) {
        let (sender, receiver) = mpsc::channel(OUTPUT_QUEUE);
        (Self(sender), ReceiverStream::new(receiver))
    }

    /// Returns the channel, and the sender that feeds its input.
    pub fn open(&self, id: u32) -> (mpsc::Sender<Bytes>, Channel) {
        let (sender, receiver) = mpsc::channel(INPUT_QUEUE);
        let output = ChannelWriter { id, queue: self.0.clone(), closed: CancellationToken::new() };
        (sender, Channel { input: ReceiverStream::new(receiver), output })
    }
}

/// The half of a channel that leads to the client.
pub(super) struct ChannelWriter {
    id: u32,
    queue: mpsc::Sender<Frame>,
    closed: CancellationToken,
}

impl ChannelWriter {
    /// Waits until the client has room.
    pub async fn send(&self, data: impl Into<Bytes>) {
        let mut data = data.into();
        while data.len() > MAX_FRAME_DATA {
            self.push(data.split_to(MAX_FRAME_DATA), false).await;
        }
        self.push(data, false).await;
    }

    /// Tells the client that nothing more will come.
    pub async fn finish(self) {
        if !self.closed.is_cancelled() {
            self.push(Bytes::new(), true).await;
        }
    }

    /// Cancelled once the client resets the channel or this is dropped.
    pub fn closed(&self) -> CancellationToken {
        self.closed.clone()
    }

    async fn push(&self, data: Bytes, last: bool) {
        if self.queue.send(Frame { channel: self.id, data, last }).await.is_err() {
            // The connection is over, and `drive` is about to drop the caller.
            std::future::pending().await
        }
    }
}

impl Drop for ChannelWriter {
    fn drop(&mut self) {
        self.closed.cancel();
    }
}

pub(super) fn heartbeats() -> impl Stream<Item = ()> + Unpin {
    let mut interval = tokio::time::interval_at(Instant::now() + HEARTBEAT_PERIOD, HEARTBEAT_PERIOD);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    IntervalStream::new(interval).map(drop)
}

/// Runs the three parts of a connection until the client has left.
pub(super) async fn drive(
    reading: impl Future<Output = io::Result<()>>,
    writing: impl Future<Output = io::Result<()>>,
    handler: impl Future<Output = ()>,
) {
    let transport = async {
        let outcome = tokio::select! {
            outcome = reading => outcome,
            Err(error) = writing => Err(error),
        };
        if let Err(error) = outcome {
            tracing::debug!(%error, "a streaming connection failed");
        }
    };
    let (mut transport, mut handler) = (pin!(transport), pin!(handler));
    tokio::select! {
        () = &mut transport => drop(tokio::time::timeout(INPUT_GRACE, handler).await),
        () = &mut handler => drop(tokio::time::timeout(LINGER, transport).await),
    }
}
