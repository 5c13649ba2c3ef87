//! Staying in touch with one pod's agent, and judging its silence.

use std::sync::Arc;
use std::time::Duration;

use provider_core::cloud::Backoff;
use provider_core::pod::{Cause, PodEvent, recorded_placement};
use provider_core::{Instance, Presence, error_chain};
use tokio::time::Instant;
use tracing::Span;

use super::conversation::{Conversation, Hangup};
use super::silence::{Counted, Silence};
use super::slot::{Slot, Source};
use crate::agent::AgentError;

const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(5));
/// A silent agent's instance is looked up at once, and then at most this seldom.
const LONGEST_LOOKUP_GAP: Duration = Duration::from_secs(20);
/// EC2 being down must not keep us from an agent that has come back.
const LOOKUP_LIMIT: Duration = Duration::from_secs(5);
/// A conversation that breaks sooner does not reset the back-off.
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

pub(super) struct Link {
    slot: Arc<Slot>,
    conversation: Conversation,
}

/// What is kept while the agent does not answer.
struct Outage {
    silence: Silence,
    next_lookup: Instant,
    announced: bool,
    counted: Option<Counted>,
}

impl Link {
    /// For an instance that this process has just claimed. `span` ends when the first container runs.
    pub fn claimed(slot: Arc<Slot>, instance: Instance, span: Span) -> Self {
        Self::new(slot, instance, Some(span))
    }

    /// For an instance that the pod's status already named.
    pub fn adopted(slot: Arc<Slot>, instance: Instance) -> Self {
        Self::new(slot, instance, None)
    }

    fn new(slot: Arc<Slot>, instance: Instance, start: Option<Span>) -> Self {
        let port = instance.agent_port.unwrap_or(slot.shared.parts.agent_port);
        let agent = slot.shared.parts.agents.agent(&instance.id, (instance.ip, port).into());
        slot.source.send_replace(Source::Agent(agent.clone()));
        Self { conversation: Conversation::new(slot.clone(), instance, agent, start), slot }
    }

    pub fn instance(&self) -> &Instance {
        self.conversation.instance()
    }

    /// Keeps the agent and the report current for as long as the instance lasts.
    pub async fn follow(mut self) -> Loss {
        let census = self.slot.shared.census.clone();
        let (mut outage, mut retry) = (None, RETRY);
        loop {
            self.slot.shared.connections.wait().await;
            let error = match self.conversation.open().await {
                Err(error) => error,
                Ok(opening) => {
                    outage = None;
                    let (_counted, began) = (Counted::among(&census.answering), Instant::now());
                    let hangup = self.conversation.hold(opening).await;
                    if began.elapsed() > STEADY {
                        retry = RETRY;
                    }
                    match hangup {
                        Hangup::Broken(error) => error,
                        Hangup::Reclaimed(cause) => {
                            return Loss { cause, has_ended: false, may_have_run: self.conversation.may_have_run() };
                        }
                    }
                }
            };
            let now = Instant::now();
            let outage = outage.get_or_insert_with(|| Outage {
                silence: Silence::beginning(now),
                next_lookup: now,
                announced: false,
                counted: None,
            });
            // Such an agent is not silent: it answers, and its pod may be well. It is never given up.
            if matches!(error, AgentError::UnknownAuthority) {
                outage.counted = None;
                outage.silence.excuse(now);
            } else {
                outage.counted.get_or_insert_with(|| Counted::among(&census.silent));
            }
            if let Some(loss) = self.judge(outage, &error).await {
                // Whoever has seen the record may have started the pod, and this agent can no longer say.
                let is_recorded = recorded_placement(&self.slot.pod()) == Some(self.instance().id.as_str());
                return Loss { may_have_run: loss.may_have_run || is_recorded, ..loss };
            }
            retry.wait().await;
        }
    }

    async fn judge(&self, outage: &mut Outage, error: &AgentError) -> Option<Loss> {
        let (shared, id, now) = (&self.slot.shared, &self.instance().id, Instant::now());
        let (settings, may_have_run) = (&shared.parts.settings, self.conversation.may_have_run());
        let length = outage.silence.length(now);
        tracing::debug!(instance = %id, error = error_chain(error), "agent unreachable");
        if !outage.announced && length >= settings.unready_after.0 {
            outage.announced = true;
            let cause = Cause::new("InstanceUnreachable", format!("Instance {id}: {}", error_chain(error)));
            self.slot.event(PodEvent::warning(cause.clone()));
            self.slot.edit_report(|report| report.unreachable = Some(cause));
        }
        let alone = outage.silence.length_alone(now, shared.census.silent.get(), shared.census.answering.get());
        if alone >= settings.give_up_after.0 {
            let message = format!("Instance {id} was given up after {} without an answer", settings.give_up_after);
            return Some(Loss { cause: Cause::new("InstanceLost", message), has_ended: false, may_have_run });
        }
        if now < outage.next_lookup {
            return None;
        }
        outage.next_lookup = now + (length / 2).clamp(Duration::from_secs(1), LONGEST_LOOKUP_GAP);
        match tokio::time::timeout(LOOKUP_LIMIT, shared.parts.compute.find(self.slot.pod(), id, true)).await {
            Ok(Ok(Presence::Ended(how))) => Some(Loss::ended(&how, may_have_run)),
            _ => None,
        }
    }
}
