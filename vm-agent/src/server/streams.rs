//! The two-way calls: exec, attach and port forwarding.

use std::net::{Ipv4Addr, Ipv6Addr};

use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use tokio::io::AsyncWriteExt;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::ReaderStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, Streaming};
use vm_agent_proto::v1::{Chunk, ForwardInput, SessionInput, SessionOutput, forward_input, session_input};

use super::debugging::Debugging;
use crate::error_chain::error_chain;
use crate::network::Dialer;
use crate::runtime::{self, Session};
use crate::supervisor::Supervisor;

const CHUNK_BYTES: usize = 64 << 10;

pub(super) type Replies<T> = BoxStream<'static, Result<T, Status>>;

pub(super) async fn session(
    supervisor: &Supervisor,
    debugging: &Debugging,
    mut messages: Streaming<SessionInput>,
) -> Result<Replies<SessionOutput>, Status> {
    let Some(session_input::Input::Start(start)) = messages.message().await?.and_then(|first| first.input) else {
        return Err(Status::invalid_argument("a session begins with `start`"));
    };
    let run = supervisor.view().containers.get(&start.container).and_then(|runs| runs.live.clone());
    let Session { input, output } = match run {
        Some(run) => run.session(start).await.map_err(session_failed)?,
        None if start.after_exit && !start.command.is_empty() => debugging.session(start).await?,
        None => return Err(Status::not_found(format!("container {:?} is not running", start.container))),
    };
    let feed = async move {
        while let Ok(Some(message)) = messages.message().await {
            if let Some(message) = message.input {
                // Input that the command no longer reads is dropped, so that its sender can finish.
                let _ = input.send(message).await;
            }
        }
    };
    let replies = ReceiverStream::new(output).map_ok(|output| SessionOutput { output: Some(output) });
    Ok(alongside(feed, replies.map_err(session_failed)))
}

fn session_failed(error: runtime::Error) -> Status {
    match error {
        runtime::Error::NotRunning => Status::not_found(error.to_string()),
        other => Status::unknown(error_chain(&other)),
    }
}

pub(super) async fn forward(dialer: &Dialer, mut messages: Streaming<ForwardInput>) -> Result<Replies<Chunk>, Status> {
    let Some(forward_input::Input::Port(port)) = messages.message().await?.and_then(|first| first.input) else {
        return Err(Status::invalid_argument("a forwarded connection begins with `port`"));
    };
    let port = u16::try_from(port).map_err(|_| Status::invalid_argument(format!("{port} is not a port")))?;
    let failed = move |error| Status::unknown(format!("error forwarding port {port} inside the pod: {error}"));
    let stream = match dialer.connect((Ipv4Addr::LOCALHOST, port)).await {
        Ok(stream) => stream,
        Err(error) => dialer.connect((Ipv6Addr::LOCALHOST, port)).await.map_err(|_| failed(error))?,
    };
    // Dropping the writing half closes that direction.
    let (reading, mut writing) = stream.into_split();
    let feed = async move {
        while let Ok(Some(ForwardInput { input: Some(forward_input::Input::Data(data)) })) = messages.message().await
            && writing.write_all(&data).await.is_ok()
        {}
    };
    let replies = ReaderStream::with_capacity(reading, CHUNK_BYTES).map_ok(|data| Chunk { data });
    Ok(alongside(feed, replies.map_err(failed)))
}

/// Runs `feed` for as long as the replies are wanted. It is a task, so that neither direction can stall the other.
fn alongside<T>(
    feed: impl Future<Output = ()> + Send + 'static,
    replies: impl Stream<Item = Result<T, Status>> + Send + 'static,
) -> Replies<T> {
    let feeding = AbortOnDropHandle::new(tokio::spawn(feed));
    replies
        .inspect(move |_| {
            let _owned = &feeding;
        })
        .boxed()
}
