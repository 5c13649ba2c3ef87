//! Keeps the connection to one pod's agent, and decides when its instance is lost.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::cloud::Backoff;
use provider_core::pod::{Cause, PodEvent, recorded_placement};
use provider_core::{GaugeGuard, Instance, Presence, error_chain};
use tokio::time::Instant;
use tracing::Span;

use super::entry::PodEntry;
use super::resize::Allocation;
use super::sync::{Disconnect, SyncSession};
use super::unreachable::Unreachable;
use crate::agent::AgentError;

const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(5));
/// An unreachable agent's instance is looked up at once, and then at most this seldom.
const LONGEST_LOOKUP_GAP: Duration = Duration::from_secs(20);
/// EC2 being down must not keep us from an agent that has come back.
const LOOKUP_LIMIT: Duration = Duration::from_secs(5);
/// A session that breaks sooner does not reset the back-off.
const STEADY: Duration = Duration::from_secs(5);

/// Why a pod has lost its instance.
pub(super) struct Loss {
    pub cause: Cause,
    /// Whether EC2 has shown the instance ended.
    pub has_ended: bool,
    /// Whether the agent may have been told to start anything.
    pub may_have_run: bool,
}

impl Loss {
    pub fn ended(how: &str, may_have_run: bool) -> Self {
        Self {
            cause: Cause::new("InstanceLost", format!("The pod's instance is lost: {how}")),
            has_ended: true,
            may_have_run,
        }
    }
}

pub(super) struct AgentConnection {
    entry: Arc<PodEntry>,
    sync: SyncSession,
}

/// What is kept while the agent does not answer.
struct Outage {
    unreachable: Unreachable,
    next_lookup: Instant,
    announced: bool,
    gauge: Option<GaugeGuard>,
}

impl AgentConnection {
    /// For an instance that this process has just claimed. `span` ends when the first container runs.
    pub fn claimed(entry: Arc<PodEntry>, instance: Instance, obtained_for: Arc<Pod>, span: Span) -> Self {
        let allocation = Allocation::admitted(obtained_for);
        Self { sync: SyncSession::new(entry.clone(), instance, allocation, Some(span)), entry }
    }

    /// For an instance that the pod's status already named.
    pub fn adopted(entry: Arc<PodEntry>, instance: Instance) -> Self {
        let allocation = Allocation::recorded(&entry.pod());
        Self { sync: SyncSession::new(entry.clone(), instance, allocation, None), entry }
    }

    pub fn instance(&self) -> &Instance {
        &self.sync.instance
    }

    /// Keeps the agent and the report current for as long as the instance lasts.
    pub async fn follow(mut self) -> Loss {
        let context = self.entry.context.clone();
        let (mut outage, mut retry) = (None, RETRY);
        loop {
            context.connections.wait().await;
            let error = match self.sync.open().await {
                Err(error) => error,
                Ok(statuses) => {
                    outage = None;
                    let (_counted, began) = (GaugeGuard::new(context.answering.clone()), Instant::now());
                    let disconnect = self.sync.run(statuses).await;
                    if began.elapsed() > STEADY {
                        retry = RETRY;
                    }
                    match disconnect {
                        Disconnect::Broken(error) => error,
                        Disconnect::Reclaimed(cause) => {
                            return Loss { cause, has_ended: false, may_have_run: self.sync.may_have_run };
                        }
                    }
                }
            };
            let now = Instant::now();
            let outage = outage.get_or_insert_with(|| Outage {
                unreachable: Unreachable::beginning(now),
                next_lookup: now,
                announced: false,
                gauge: None,
            });
            // Such an agent is not unreachable: it answers, and its pod may be well. It is never given up.
            if matches!(error, AgentError::UnknownAuthority) {
                outage.gauge = None;
                outage.unreachable.reset_alone(now);
            } else {
                outage.gauge.get_or_insert_with(|| GaugeGuard::new(context.unreachable.clone()));
            }
            if let Some(loss) = self.check_instance(outage, &error).await {
                // Whoever has seen the record may have started the pod, and this agent can no longer say.
                let is_recorded = recorded_placement(&self.entry.pod()) == Some(self.instance().id.as_str());
                return Loss { may_have_run: loss.may_have_run || is_recorded, ..loss };
            }
            retry.wait().await;
        }
    }

    async fn check_instance(&self, outage: &mut Outage, error: &AgentError) -> Option<Loss> {
        let (context, id, now) = (&self.entry.context, &self.instance().id, Instant::now());
        let (settings, may_have_run) = (&context.parts.settings, self.sync.may_have_run);
        let length = outage.unreachable.length(now);
        tracing::debug!(instance = %id, error = error_chain(error), "agent unreachable");
        if !outage.announced && length >= settings.unready_after.0 {
            outage.announced = true;
            let cause = Cause::new("InstanceUnreachable", format!("Instance {id}: {}", error_chain(error)));
            self.entry.event(PodEvent::warning(cause.clone()));
            self.entry.edit_report(|report| report.unreachable = Some(cause));
        }
        let alone = outage.unreachable.length_alone(now, context.unreachable.get(), context.answering.get());
        if alone >= settings.give_up_after.0 {
            let message = format!("Instance {id} was given up after {} without an answer", settings.give_up_after);
            return Some(Loss { cause: Cause::new("InstanceLost", message), has_ended: false, may_have_run });
        }
        if now < outage.next_lookup {
            return None;
        }
        outage.next_lookup = now + (length / 2).clamp(Duration::from_secs(1), LONGEST_LOOKUP_GAP);
        match tokio::time::timeout(LOOKUP_LIMIT, self.entry.find_instance(id, true)).await {
            Ok(Ok(Presence::Ended(how))) => Some(Loss::ended(&how, may_have_run)),
            _ => None,
        }
    }
}
