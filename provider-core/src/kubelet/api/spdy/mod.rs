//! The server side of SPDY/3.1, as Kubernetes speaks it: many streams on one connection, and no flow control.

mod codec;

use std::collections::HashMap;
use std::io;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::{self, PollNext};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::codec::{FramedRead, FramedWrite};
use tokio_util::sync::CancellationToken;

use self::codec::{FrameDecoder, FrameEncoder, Headers, Received, Sent};
use super::channel::{self, Channel, Frame, WriteQueue};

/// Two for each forwarded connection.
const MAX_STREAMS: usize = 4096;
const CONTROL_QUEUE: usize = 64;
/// Clients number their pings with odd numbers, servers with even ones.
const OWN_PING: u32 = 2;

/// A stream that the client opened.
pub(super) struct Stream {
    headers: Headers,
    pub channel: Channel,
}

impl Stream {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}

/// Runs a connection, handing each new stream to `handler`, until the client leaves.
pub(super) async fn serve<F: Future<Output = ()>>(
    io: impl AsyncRead + AsyncWrite,
    handler: impl FnOnce(mpsc::Receiver<Stream>) -> F,
) {
    let (reader, writer) = tokio::io::split(io);
    let (write_queue, outgoing_frames) = WriteQueue::new();
    let (control, control_frames) = mpsc::channel(CONTROL_QUEUE);
    let (opened, new_streams) = mpsc::channel(1);
    let demultiplexer = Demultiplexer { streams: HashMap::new(), last_id: 0, write_queue, control, opened };

    let pings = channel::heartbeats().map(|()| Sent::Ping(OWN_PING));
    let data = outgoing_frames.map(|Frame { channel, data, last }| Sent::Data { stream: channel, data, fin: last });
    let control_frames = stream::select(ReceiverStream::new(control_frames), pings);
    // Control frames go first, so that a stream's reply comes before its data.
    let frames = stream::select_with_strategy(control_frames, data, |(): &mut ()| PollNext::Left);
    let writing = async {
        let mut sink = FramedWrite::new(writer, FrameEncoder::new()?);
        sink.set_backpressure_boundary(channel::WRITE_BATCH);
        frames.map(Ok).forward(sink).await
    };
    channel::drive(demultiplexer.run(reader), writing, handler(new_streams)).await;
}

struct OpenStream {
    /// Gone once the client has ended its half.
    input: Option<mpsc::Sender<Bytes>>,
    closed: CancellationToken,
}

struct Demultiplexer {
    streams: HashMap<u32, OpenStream>,
    last_id: u32,
    write_queue: WriteQueue,
    control: mpsc::Sender<Sent>,
    opened: mpsc::Sender<Stream>,
}

impl Demultiplexer {
    async fn run(mut self, reader: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut frames = FramedRead::new(reader, FrameDecoder::new());
        while let Some(frame) = frames.next().await {
            match frame? {
                Received::Open { stream, headers, fin } => self.open(stream, headers, fin).await?,
                Received::Data { stream, data, fin } => self.deliver(stream, data, fin).await,
                Received::Reset { stream } => {
                    if let Some(stream) = self.streams.remove(&stream) {
                        stream.closed.cancel();
                    }
                }
                Received::Ping(id) if id % 2 == 1 => self.send(Sent::Ping(id)).await,
                Received::Ping(_) => {}
            }
        }
        Ok(())
    }

    async fn open(&mut self, id: u32, headers: Headers, fin: bool) -> io::Result<()> {
        if id <= self.last_id {
            return Err(codec::invalid("stream ids must rise"));
        }
        self.last_id = id;
        self.streams.retain(|_, stream| !stream.closed.is_cancelled());
        if self.streams.len() >= MAX_STREAMS || self.opened.is_closed() {
            self.send(Sent::Refuse { stream: id }).await;
            return Ok(());
        }
        self.send(Sent::Accept { stream: id }).await;
        let (input, channel) = self.write_queue.open(id);
        let closed = channel.output.closed();
        self.streams.insert(id, OpenStream { input: (!fin).then_some(input), closed });
        // If the handler has just ended, the stream is dropped like any other that it does not want.
        let _ = self.opened.send(Stream { headers, channel }).await;
        Ok(())
    }

    /// Waits for room, which holds up the whole connection: TCP is the only way to push back on the client.
    async fn deliver(&mut self, id: u32, data: Bytes, fin: bool) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        if let Some(input) = stream.input.as_ref().filter(|_| !data.is_empty()) {
            // What nobody reads any more is thrown away.
            let _ = stream.closed.run_until_cancelled(input.send(data)).await;
        }
        if fin {
            stream.input = None;
        }
    }

    async fn send(&self, frame: Sent) {
        // This fails only when the writer has failed, which ends the connection.
        let _ = self.control.send(frame).await;
    }
}
