//! Has the agent of a new instance accept its pod, for a manager that leaves that to us.

use std::time::Duration;

use provider_core::cloud::Backoff;
use provider_core::pod::{Cause, PROVISIONING, PodEvent};
use provider_core::{Instance, Presence, error_chain};
use tokio::time::{Instant, sleep, timeout};

use super::entry::PodEntry;
use crate::agent::AgentError;

const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
const TRY_LIMIT: Duration = Duration::from_secs(20);
/// So that a machine that can never take a pod is not replaced in a tight loop.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// Returns whether the agent has accepted the pod. It gets as long to boot as an unreachable one gets to return.
pub(super) async fn claim(entry: &PodEntry, instance: &Instance) -> bool {
    let (parts, id) = (&entry.context.parts, &instance.id);
    let address = (instance.ip, instance.agent_port.unwrap_or(parts.agent_port)).into();
    let (began, mut backoff) = (Instant::now(), RETRY);
    let booting = Cause::new(PROVISIONING, format!("waiting for the agent of instance {id}"));
    entry.edit_report(|report| report.waiting = Some(booting));
    let error = loop {
        let claim = async {
            parts.agents.bootstrap(id, address).await?;
            parts.agents.agent(id, address).claim(&entry.uid).await
        };
        match timeout(TRY_LIMIT, claim).await.unwrap_or_else(|late| Err(AgentError::Unreachable(late.into()))) {
            Ok(()) => {
                entry.edit_report(|report| report.waiting = None);
                return true;
            }
            Err(AgentError::Unreachable(_)) if began.elapsed() < parts.settings.give_up_after.0 => {
                if let Ok(Presence::Ended(how)) = entry.find_instance(id, true).await {
                    break how;
                }
                backoff.wait().await;
            }
            Err(error) => break error_chain(&error),
        }
    };
    let message = format!("instance {id} did not accept the pod, and is replaced: {error}");
    entry.event(PodEvent::warning(Cause::new("ClaimFailed", message)));
    sleep(PAUSE_AFTER_FAILURE).await;
    false
}
