//! Saving what is wanted from an instance before it is terminated.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerState, Pod};
use provider_core::cloud::Backoff;
use provider_core::error_chain;
use provider_core::pod::{Cause, PodEvent, recorded_containers};
use tokio::time::{Instant, timeout};
use vm_agent_proto::v1::LogRequest;

use super::entry::{PodEntry, Source};
use crate::agent::{Agent, AgentError};
use crate::archive::{ArchiveError, Place, WriteError};

/// Says why a finished pod's logs are missing.
pub(super) const ARCHIVE_FAILURE_ANNOTATION: &str = "solopod.io/log-archive-failure";
const DRAIN_LIMIT: Duration = Duration::from_secs(5);
/// How long a finished pod's instance is kept for a client that has not read all of its output.
const SLOW_READER_LIMIT: Duration = Duration::from_mins(10);
/// What each try gets after the time limit, as the end of a log is worth a little more of the instance's time.
const LAST_TRY_LIMIT: Duration = Duration::from_secs(10);
/// How often a log that passes a limit is asked for again with fewer lines.
const MAX_SHORTENINGS: u32 = 3;
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));

/// Copies a finished pod's logs to the archive.
pub(super) async fn archive_logs(entry: &PodEntry) {
    let (pod, source) = (entry.pod(), entry.source.borrow().clone());
    if let (Source::Agent(agent), None) = (source, &pod.metadata.deletion_timestamp) {
        let (mut copy, mut outcome) =
            (LogCopy { entry, agent: &*agent, place: Place::Archive, deadline: None }, Ok(()));
        for request in runs(&pod) {
            // An earlier process may have stored the whole of what is now cut short.
            if !entry.was_adopted_finished || !entry.archive_entry().has(&request).await {
                outcome = outcome.and(copy.run(request).await);
            }
        }
        if let Err(error) = outcome {
            let message = error_chain(&error);
            entry.context.archive_failures.inc();
            entry.event(PodEvent::warning(Cause::new("LogArchiveFailed", message.clone())));
            entry.edit_report(|report| drop(report.annotations.insert(ARCHIVE_FAILURE_ANNOTATION.to_owned(), message)));
        }
    }
}

/// Whether an earlier process has archived the pod's logs, or there are none to archive.
pub(super) async fn is_archived(entry: &PodEntry) -> bool {
    let pod = entry.pod();
    match runs(&pod).first().filter(|_| pod.metadata.deletion_timestamp.is_none()) {
        Some(first) => entry.archive_entry().has(first).await,
        None => true,
    }
}

struct LogCopy<'a> {
    entry: &'a PodEntry,
    agent: &'a dyn Agent,
    place: Place,
    /// Counts from the pod's first turn, so that other pods cannot use up its time.
    deadline: Option<Instant>,
}

impl LogCopy<'_> {
    /// Stores one run's log, or as much of its end as the limits allow.
    async fn run(&mut self, mut request: LogRequest) -> Result<(), ArchiveError> {
        let (entry, mut backoff) = (self.entry.archive_entry(), RETRY);
        let (mut shortenings, mut outcome) = (0, Ok(()));
        loop {
            let Err(error) = self.try_once(&request).await else { return outcome };
            let has_time = self.deadline.is_some_and(|deadline| Instant::now() < deadline);
            match error {
                WriteError::Agent(AgentError::NotFound(_)) => return Ok(()),
                // The agent may be restarting.
                WriteError::Agent(AgentError::Unreachable(_)) if has_time => backoff.wait().await,
                WriteError::Agent(error) => return Err(ArchiveError::Partial(error.into())),
                WriteError::Limit(_, why) if shortenings == MAX_SHORTENINGS => {
                    return Err(ArchiveError::Partial(why.into()));
                }
                WriteError::Limit(lines, why) => {
                    shortenings += 1;
                    // These must arrive in a fraction of the time.
                    let tail = (lines / 8).max(1);
                    (request.tail_lines, outcome) = (Some(tail), Err(ArchiveError::Shortened(tail, why)));
                }
                WriteError::Store(error) if self.place == Place::Archive && entry.has_spool() => {
                    tracing::warn!(pod = %self.entry.uid, error = error_chain(&error), "keeping the logs on this disk");
                    self.place = Place::Spool;
                }
                WriteError::Store(_) if has_time => {
                    self.place = Place::Archive;
                    backoff.wait().await;
                }
                WriteError::Store(error) => return Err(error),
            }
        }
    }

    /// Gives up its turn after each try, so that an agent that is down holds up no other.
    async fn try_once(&mut self, request: &LogRequest) -> Result<(), WriteError> {
        let context = &self.entry.context;
        let _turn = context.archiving.acquire().await;
        let deadline =
            *self.deadline.get_or_insert_with(|| Instant::now() + context.parts.settings.archive_time_limit.0);
        let batches = self.agent.read_log(request.clone()).await.map_err(WriteError::Agent)?;
        let deadline = deadline.max(Instant::now() + LAST_TRY_LIMIT);
        self.entry.archive_entry().write(self.place, request, batches, deadline).await
    }
}

/// Each container's latest run, and then the runs before those, which matter less.
fn runs(pod: &Pod) -> Vec<LogRequest> {
    let request = |name: &str, previous| LogRequest {
        container: name.to_owned(),
        previous,
        join_lines: true,
        ..LogRequest::default()
    };
    let has_run = |state: &Option<ContainerState>| state.as_ref().is_some_and(|state| state.terminated.is_some());
    let restarted = recorded_containers(pod).filter(|status| has_run(&status.last_state));
    let latest = recorded_containers(pod).map(|status| request(&status.name, false));
    latest.chain(restarted.map(|status| request(&status.name, true))).collect()
}

/// The end of a finished pod's output may still be on its instance. Deleting the pod ends the wait.
pub(super) async fn await_slow_readers(entry: &PodEntry) {
    entry.readers.close();
    tokio::select! {
        _ = timeout(SLOW_READER_LIMIT, entry.readers.wait()) => {}
        () = entry.until(|desired| desired.spec.pod.metadata.deletion_timestamp.is_some()) => {}
    }
}

/// Gives those who follow a log, or are attached, a moment to get its end.
pub(super) async fn drain_readers(entry: &PodEntry) {
    entry.readers.close();
    let _ = timeout(DRAIN_LIMIT, entry.readers.wait()).await;
}
