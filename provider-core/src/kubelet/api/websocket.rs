//! Kubernetes' channel protocols over WebSocket, and SPDY tunnelled through one.

use std::io;

use base64::prelude::*;
use bytes::Bytes;
use futures::{SinkExt, StreamExt, TryStreamExt, future, stream};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_util::io::{CopyToBytes, SinkWriter, StreamReader};

use super::channel::{self, Channel, Frame, WriteQueue};

/// A message must be held whole. Some clients send a file as one.
const MAX_MESSAGE: usize = 32 * 1024 * 1024;
/// In version 5, a message on this channel names another whose input has ended.
const CLOSE_CHANNEL: u8 = 255;

/// How a message carries its channel's number and bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    /// One byte, then the data.
    Binary,
    /// One digit, then the data in base64.
    Base64,
}

impl Encoding {
    fn encode(self, channel: u8, data: &[u8]) -> Message {
        match self {
            Self::Binary => Message::binary([&[channel], data].concat()),
            Self::Base64 => {
                let mut message = String::from(char::from(channel.wrapping_add(b'0')));
                BASE64_STANDARD.encode_string(data, &mut message);
                Message::text(message)
            }
        }
    }

    fn decode(self, message: Bytes) -> io::Result<Option<(u8, Bytes)>> {
        let Some((&first, rest)) = message.split_first() else { return Ok(None) };
        Ok(Some(match self {
            Self::Binary => (first, message.slice(1..)),
            Self::Base64 => (first.wrapping_sub(b'0'), BASE64_STANDARD.decode(rest).map_err(io::Error::other)?.into()),
        }))
    }
}

async fn accept<T: AsyncRead + AsyncWrite + Unpin>(io: T) -> WebSocketStream<T> {
    let config = WebSocketConfig::default()
        .write_buffer_size(channel::WRITE_BATCH)
        .max_frame_size(Some(MAX_MESSAGE))
        .max_message_size(Some(MAX_MESSAGE));
    WebSocketStream::from_raw_socket(io, Role::Server, Some(config)).await
}

fn payload(message: Message) -> Option<Bytes> {
    (message.is_binary() || message.is_text()).then(|| message.into_data())
}

/// Runs a connection with `count` channels. It closes once `handler` has dropped them all.
pub(super) async fn serve<F: Future<Output = ()>>(
    io: impl AsyncRead + AsyncWrite + Unpin,
    encoding: Encoding,
    count: u8,
    handler: impl FnOnce(Vec<Channel>) -> F,
) {
    let (sink, mut messages) = accept(io).await.split();
    let (write_queue, outgoing_frames) = WriteQueue::new();
    let (mut inputs, channels): (Vec<Option<mpsc::Sender<Bytes>>>, Vec<Channel>) =
        (0..count).map(|id| write_queue.open(id.into())).map(|(input, channel)| (Some(input), channel)).unzip();
    drop(write_queue);

    let reading = async move {
        while let Some(message) = messages.try_next().await.map_err(io::Error::other)? {
            let Some((channel, data)) = encoding.decode(payload(message).unwrap_or_default())? else { continue };
            if let (CLOSE_CHANNEL, &[closed]) = (channel, &data[..]) {
                inputs.get_mut(usize::from(closed)).and_then(Option::take);
            } else if let Some(Some(input)) = inputs.get(usize::from(channel)).filter(|_| !data.is_empty()) {
                // What nobody reads any more is thrown away.
                let _ = input.send(data).await;
            }
        }
        Ok(())
    };

    let data = outgoing_frames
        .filter(|frame| future::ready(!frame.last))
        .map(move |Frame { channel, data, .. }| Some(encoding.encode(channel as u8, &data)));
    let close = Message::Close(Some(CloseFrame { code: CloseCode::Normal, reason: "".into() }));
    let pings = channel::heartbeats().map(|()| Some(Message::Ping(Bytes::new())));
    let until_close = stream::select(data.chain(stream::iter([Some(close), None])), pings);
    let outgoing = tokio_stream::StreamExt::map_while(until_close, |message| message.map(Ok));
    let writing = async { outgoing.forward(sink).await.map_err(io::Error::other) };
    channel::drive(reading, writing, handler(channels)).await;
}

/// A byte stream that travels in binary messages.
pub(super) async fn tunnel(io: impl AsyncRead + AsyncWrite + Unpin) -> impl AsyncRead + AsyncWrite {
    let (sink, messages) = accept(io).await.split();
    let incoming = messages.map_err(io::Error::other).try_filter_map(|message| future::ok(payload(message)));
    let outgoing =
        sink.sink_map_err(io::Error::other).with(|data: Bytes| future::ok::<_, io::Error>(Message::Binary(data)));
    tokio::io::join(StreamReader::new(incoming), SinkWriter::new(CopyToBytes::new(outgoing)))
}
