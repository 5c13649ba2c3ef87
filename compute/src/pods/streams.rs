//! Logs, sessions and forwarded ports, from wherever they are now.

use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt, TryStreamExt, future, stream};
use provider_core::pod::{
    ByteStream, Connection, LifecycleError, LogOptions, LogRecord, LogStream, Session, SessionInput, SessionOutput,
    SessionRequest, describe_missing_run, recorded_containers,
};
use vm_agent_proto::v1::{self, forward_input, session_input::Input, session_output::Output};

use super::entry::{PodEntry, Source};
use super::teardown::ARCHIVE_FAILURE_ANNOTATION;
use crate::agent::{Agent, AgentError};
use crate::untrusted::{nanos, timestamp};

/// How long a request waits for a pod's instance to be looked up after a restart.
const LOOKUP_LIMIT: Duration = Duration::from_secs(20);

async fn source(entry: &PodEntry) -> Result<Source, LifecycleError> {
    let mut sources = entry.source.subscribe();
    match tokio::time::timeout(LOOKUP_LIMIT, sources.wait_for(|source| !matches!(source, Source::Unknown))).await {
        Ok(Ok(source)) => Ok(source.clone()),
        _ => Err(LifecycleError::other("the pod's instance has not been found yet")),
    }
}

async fn agent(entry: &PodEntry) -> Result<Arc<dyn Agent>, LifecycleError> {
    match source(entry).await? {
        Source::Agent(agent) | Source::Kept(agent) => Ok(agent),
        _ => Err(LifecycleError::Invalid("the pod is not running".to_owned())),
    }
}

fn failed(error: AgentError) -> LifecycleError {
    match error {
        AgentError::NotFound(message) => LifecycleError::Invalid(message),
        other => LifecycleError::other(other),
    }
}

/// Holds `guard` until the stream has ended or is dropped.
fn holding<T>(stream: impl Stream<Item = T>, guard: impl Send) -> impl Stream<Item = T> {
    let mut guard = Some(guard);
    stream.chain(stream::poll_fn(move |_| {
        guard.take();
        std::task::Poll::Ready(None)
    }))
}

pub(super) async fn logs(entry: &PodEntry, container: &str, options: LogOptions) -> Result<LogStream, LifecycleError> {
    // After a restart, an archived log need not wait for EC2 to say that the instance is gone.
    let is_unknown = matches!(*entry.source.borrow(), Source::Unknown) && options.daemon_set.is_none();
    if is_unknown && let Ok(log) = archived(entry, container, &options).await {
        return Ok(log);
    }
    // A DaemonSet's log does not end with the pod, so it must not keep the instance.
    let reading = options.daemon_set.is_none().then(|| entry.readers.token());
    let agent = match source(entry).await? {
        Source::Agent(agent) => agent,
        _ if options.daemon_set.is_some() => return Err(LifecycleError::Invalid("the pod is not running".into())),
        Source::Kept(_) | Source::Archive => return archived(entry, container, &options).await,
        Source::Nowhere | Source::Unknown => return Err(no_log(entry, container, &options)),
    };
    let request = v1::LogRequest {
        container: container.to_owned(),
        previous: options.previous,
        follow: options.follow,
        tail_lines: options.tail_lines,
        since: options.since.map(nanos).unwrap_or_default(),
        join_lines: false,
        daemon_set: options.daemon_set.clone().unwrap_or_default(),
    };
    let batches = agent.read_log(request).await.map_err(|error| match error {
        AgentError::NotFound(_) if options.daemon_set.is_none() => no_log(entry, container, &options),
        other => failed(other),
    })?;
    let binding = |reported: v1::LogRecord| Ok(LogRecord { time: timestamp(reported.time), data: reported.data });
    let records = batches.map_err(failed).map_ok(move |batch| stream::iter(batch.records).map(binding));
    Ok(holding(records.try_flatten(), reading).boxed())
}

async fn archived(entry: &PodEntry, container: &str, options: &LogOptions) -> Result<LogStream, LifecycleError> {
    let log = entry.archive_entry().read(container, options).await.map_err(LifecycleError::other)?;
    log.ok_or_else(|| no_log(entry, container, options))
}

/// Says why there is no log, in a kubelet's words where it has any.
fn no_log(entry: &PodEntry, container: &str, options: &LogOptions) -> LifecycleError {
    let pod = entry.pod();
    let name = pod.metadata.name.as_deref().unwrap_or_default();
    let which = format!("container {container:?} in pod {name:?}");
    let state =
        recorded_containers(&pod).find(|status| status.name == container).and_then(|status| status.state.as_ref());
    let has_ended = state.is_some_and(|state| state.terminated.is_some());
    let archive_failure = pod.metadata.annotations.as_ref().and_then(|all| all.get(ARCHIVE_FAILURE_ANNOTATION));
    LifecycleError::Invalid(match archive_failure {
        Some(why) => format!("the log of {which} was not kept: {why}"),
        None if has_ended && !options.previous => format!("{which} is terminated, and its log is not in the archive"),
        None => describe_missing_run(name, container, state, options.previous),
    })
}

pub(super) async fn session(entry: &PodEntry, request: SessionRequest) -> Result<Session, LifecycleError> {
    let SessionRequest { container, command, stdin, stdout, stderr, tty, input, .. } = request;
    let (report, end_with_caller) = (entry.report(), false);
    let after_exit = report.is_kept && report.finished;
    let start =
        Input::Start(v1::SessionStart { container, command, stdin, stdout, stderr, tty, end_with_caller, after_exit });
    let input = input.filter_map(|input| {
        future::ready(match input {
            SessionInput::Stdin(bytes) => Some(Input::Stdin(bytes)),
            SessionInput::CloseStdin => Some(Input::CloseStdin(v1::Empty {})),
            SessionInput::Resize { columns, rows } => {
                Some(Input::Resize(v1::TerminalSize { columns: columns.into(), rows: rows.into() }))
            }
            _ => None,
        })
    });
    let messages = stream::iter([start]).chain(input).map(|input| v1::SessionInput { input: Some(input) });
    let (messages, hang_up) = until_dropped(messages);
    let outputs = agent(entry).await?.session(messages.boxed()).await.map_err(failed)?;
    let outputs = outputs.map_err(failed).try_filter_map(|message| {
        future::ok(message.output.map(|output| match output {
            Output::Stdout(bytes) => SessionOutput::Stdout(bytes),
            Output::Stderr(bytes) => SessionOutput::Stderr(bytes),
            Output::ExitCode(code) => SessionOutput::Exit(code),
        }))
    });
    // Someone who looks at a failed pod does not keep its instance for longer.
    Ok(holding(outputs, ((!after_exit).then(|| entry.readers.token()), hang_up)).boxed())
}

pub(super) async fn forward(entry: &PodEntry, port: u16, input: ByteStream) -> Result<Connection, LifecycleError> {
    let inputs = stream::iter([forward_input::Input::Port(port.into())]).chain(input.map(forward_input::Input::Data));
    let (messages, hang_up) = until_dropped(inputs.map(|input| v1::ForwardInput { input: Some(input) }));
    let chunks = agent(entry).await?.forward(messages.boxed()).await.map_err(failed)?;
    // The pod may close its side and still read, so only dropping the connection ends the input.
    let chunks = chunks.map_err(failed).map_ok(move |chunk| {
        let _held = &hang_up;
        chunk.data
    });
    Ok(chunks.boxed())
}

/// Ends `input` when the guard is dropped; otherwise the request's body would keep its connection open.
fn until_dropped<T>(input: impl Stream<Item = T>) -> (impl Stream<Item = T>, tokio::sync::oneshot::Sender<()>) {
    let (guard, dropped) = tokio::sync::oneshot::channel();
    (input.take_until(dropped), guard)
}
