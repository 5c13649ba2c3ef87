//! Finds out what became of the runs in an earlier agent's record.

use std::sync::Arc;
use std::time::Duration;

use super::host::Host;
use super::model::{Outcome, PodModel, StartFailure, run_id};
use crate::runtime::{Error, Run, RunId, Signal};
use crate::state::record::End;
use crate::time::now;

/// A run from before a reboot has ended, so this time runs out only if somebody emptied the run directory.
const END_TIMEOUT: Duration = Duration::from_secs(5);

/// Tells the model, and returns the runs that may still be going.
pub(super) async fn adopt_runs(
    model: &mut PodModel,
    host: &Host,
    rebooted: bool,
) -> Result<Vec<(RunId, Arc<dyn Run>)>, Error> {
    let mut live = Vec::new();
    for (container, history) in model.record().containers.clone() {
        let id = match (&history.starting, history.live()) {
            (Some(launch), _) => RunId { container: container.clone(), attempt: launch.attempt },
            (None, Some(run)) => run_id(&container, run),
            (None, None) => continue,
        };
        // The runtime's own files are not synced: after a reboot they may be torn, and their absence proves nothing.
        let found = host.runtime.adopt(&id).await.or_else(|error| if rebooted { Ok(None) } else { Err(error) })?;
        let Some(run) = found else {
            let outcome = match history.starting {
                Some(_) if rebooted => Outcome::NotStarted { container, failure: StartFailure::Lost },
                Some(_) => Outcome::NotStarted { container, failure: StartFailure::Abandoned },
                None => Outcome::Ended { run: id, end: End::lost(now()) },
            };
            model.observe(outcome, now());
            continue;
        };
        if history.starting.is_some() {
            model.observe(host.started(&id, &*run), now());
        }
        if !rebooted {
            live.push((id, run));
            continue;
        }
        let end = tokio::time::timeout(END_TIMEOUT, host.await_end(&id, &*run, model.spec())).await;
        if end.is_err() {
            run.signal(Signal::Kill).await?;
        }
        model.observe(Outcome::Ended { run: id, end: end.unwrap_or_else(|_| End::lost(now())) }, now());
    }
    model.resume(rebooted);
    Ok(live)
}
