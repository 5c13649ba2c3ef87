//! The task of each instance: it does what the instance's role calls for, and ends when that role does.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use provider_core::cloud::{Backoff, CloudError, ErrorClass};
use provider_core::pod::Cause;
use provider_core::{HumanDuration, InstanceId, error_chain};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use vm_agent_proto::v1::Description;

use super::cloud::Startable;
use super::machines::{Hold, Machine, Role};
use super::plan::Stage;
use super::shortages::explain;
use super::state::State;
use super::{Shared, patience};
use crate::agent::AgentError;
use crate::ec2::InstanceState;

const ENROL_TIME_LIMIT: Duration = Duration::from_secs(10);
const BOOT_CHECK: Duration = Duration::from_secs(15);
const HEALTH_CHECK: Duration = Duration::from_secs(30);
/// A silent member is replaced after the first of these if other agents answer, and after the second if none does.
const SILENCE: Duration = Duration::from_mins(1);
const GENERAL_SILENCE: Duration = Duration::from_mins(30);
const PULL_TRIES: u32 = 3;
const PULL_TIME_LIMIT: Duration = Duration::from_mins(30);
const STOP_TIME_LIMIT: Duration = Duration::from_mins(15);

pub(super) struct Task {
    pub shared: Arc<Shared>,
    pub id: InstanceId,
    token: CancellationToken,
}

impl Shared {
    pub async fn serve(self: Arc<Self>, id: InstanceId, token: CancellationToken) {
        let task = Task { shared: self, id, token };
        task.token.run_until_cancelled(task.run()).await;
    }

    pub async fn enrol(&self, id: &InstanceId, address: Option<SocketAddr>) -> Result<Description, AgentError> {
        let address = address.ok_or_else(|| AgentError::Unreachable("it has no address".into()))?;
        let _permit = self.enrolments.acquire().await;
        self.enrolment_pacer.wait().await;
        let description = timeout(ENROL_TIME_LIMIT, self.agents.enrol(id, address)).await;
        let description = description.map_err(|_| AgentError::Unreachable("no answer in time".into()))??;
        self.state.lock().last_answer = Some(Instant::now());
        Ok(description)
    }

    /// Asks EC2 about one instance, and takes in the answer.
    pub async fn refresh(&self, id: &InstanceId) -> Result<Option<crate::ec2::Instance>, CloudError> {
        let seen = self.cloud.describe.request(id.clone()).await?;
        self.update(|state| state.observe(id, seen.as_ref()));
        Ok(seen)
    }
}

impl Task {
    /// `None` once the role has changed.
    pub fn read<T>(&self, look: impl FnOnce(&State, &Machine) -> T) -> Option<T> {
        let state = self.shared.state.lock();
        state.machines.get(&self.id).filter(|_| !self.token.is_cancelled()).map(|machine| look(&state, machine))
    }

    /// Does nothing once the role has changed.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> Option<T> {
        self.shared.update(|state| (!self.token.is_cancelled()).then(|| change(state)))
    }

    fn set_stage(&self, stage: Stage) -> Option<()> {
        self.update(|state| state.machines.set_stage(&self.id, stage, |_| {}))
    }

    async fn run(&self) -> Option<()> {
        let (stage, is_held) = self.read(|_, it| (it.spare().map(|spare| spare.stage), it.hold().is_some()))?;
        match stage {
            Some(Stage::Asking) => match self.enrol().await {
                Ok(description) => self.answered(description),
                Err(_) => self.set_stage(Stage::Booting),
            },
            Some(Stage::Starting) => self.start().await,
            Some(Stage::Booting) => self.boot().await,
            Some(Stage::Preparing) => self.prepare().await,
            Some(Stage::Ready) => self.check_health().await,
            Some(Stage::Silent) => self.await_recovery().await,
            Some(Stage::Stopping) => self.stop().await,
            Some(Stage::Stopped) => None,
            None if is_held => self.tend().await,
            None => self.terminate().await,
        }
    }

    pub async fn enrol(&self) -> Result<Description, AgentError> {
        let address = self.read(|_, machine| machine.agent_address(&self.shared.settings)).flatten();
        self.shared.enrol(&self.id, address).await
    }

    fn answered(&self, description: Description) -> Option<()> {
        self.update(|state| {
            let shape = state.machines.edit(&self.id, |machine| {
                machine.ready_since.get_or_insert_with(Instant::now);
                machine.marks.shape.clone()
            });
            state.shortages.booted(&shape.unwrap_or_default());
            if description.pod_uid.is_empty() {
                return state.machines.set_stage(&self.id, Stage::Ready, |it| it.images = description.pulled_images);
            }
            state.machines.set_role(&self.id, Role::Held(Hold::claimed(description.pod_uid.parse().ok())));
            self.shared.revision.send_replace(());
            self.shared.sweep_wanted.notify_one();
        })
    }

    async fn boot(&self) -> Option<()> {
        let (began, time_limit) = (Instant::now(), self.read(|state, _| state.boot_timeout(&self.id))?);
        let knock = async {
            loop {
                match self.enrol().await {
                    // Only a failed try ends the wait, as a busy controller may come to an instance late.
                    Err(error) if began.elapsed() < time_limit && !matches!(error, AgentError::OtherRevision(_)) => {}
                    outcome => return outcome,
                }
                // The pause adds at most an eighth to the boot.
                sleep((began.elapsed() / 8).clamp(Duration::from_millis(10), Duration::from_secs(1))).await;
            }
        };
        // EC2 can accept a launch and end it afterwards.
        let ask_ec2 = async {
            while let Some(has_ip) = self.read(|_, machine| machine.facts.ip.is_some()) {
                sleep(if has_ip { BOOT_CHECK } else { Duration::from_millis(500) }).await;
                let _ = self.shared.refresh(&self.id).await;
            }
        };
        let answer = tokio::select! {
            biased;
            answer = knock => answer,
            () = ask_ec2 => return None,
        };
        match answer {
            Ok(description) => self.answered(description),
            Err(error @ AgentError::OtherRevision(_)) => {
                self.update(|state| state.boot_failed(&self.id, &format!("cannot take a pod: {error}")))
            }
            Err(error) => {
                self.shared.metrics.boot_failures.inc();
                let why =
                    format!("had no agent answering within {} ({})", HumanDuration(time_limit), error_chain(&error));
                self.update(|state| state.boot_failed(&self.id, &why))
            }
        }
    }

    /// A member whose images cannot be pulled still saves a pod the boot, so it stays.
    async fn prepare(&self) -> Option<()> {
        let (address, spare) =
            self.read(|_, it| it.agent_address(&self.shared.settings).zip(it.spare().cloned()))??;
        let agent = self.shared.agents.agent(&self.id, address);
        let (mut backoff, mut trouble) = (patience(), None);
        for _ in 0..PULL_TRIES {
            trouble = match timeout(PULL_TIME_LIMIT, agent.pull_images(spare.images.clone())).await {
                Ok(result) => result.err().map(|error| error_chain(&error)),
                Err(_) => Some("it took too long".into()),
            };
            match &trouble {
                Some(why) => tracing::warn!(instance = %self.id, "cannot pull the pool's images: {why}"),
                None => break,
            }
            backoff.wait().await;
        }
        self.report(trouble.map(|why| Cause::new("ImagePullFailed", format!("cannot pull warmPool.images: {why}"))));
        self.set_stage(Stage::Ready)
    }

    /// Enrolling again also renews the agent's certificate.
    async fn check_health(&self) -> Option<()> {
        loop {
            sleep(HEALTH_CHECK).await;
            match self.enrol().await {
                Ok(description) if description.pod_uid.is_empty() => {}
                Ok(description) => return self.answered(description),
                Err(why) => {
                    tracing::warn!(instance = %self.id, "a pool's member does not answer: {}", error_chain(&why));
                    return self.set_stage(Stage::Silent);
                }
            }
        }
    }

    async fn await_recovery(&self) -> Option<()> {
        let (began, mut backoff) = (Instant::now(), patience());
        let mut others_answer_since = None;
        loop {
            let _ = self.shared.refresh(&self.id).await;
            backoff.wait().await;
            if let Ok(description) = self.enrol().await {
                return self.answered(description);
            }
            if self.read(|state, _| state.last_answer > Some(began))? {
                others_answer_since.get_or_insert_with(Instant::now);
            }
            if others_answer_since.is_some_and(|time| time.elapsed() >= SILENCE) || began.elapsed() >= GENERAL_SILENCE {
                return self.update(|state| state.machines.end(&self.id, "its agent does not answer"));
            }
        }
    }

    fn switched(&self, to: InstanceState, stage: Stage) -> Option<()> {
        self.update(|state| {
            state.machines.edit(&self.id, |it| {
                (it.facts.state, it.switched_at, it.ready_since) = (to, Some(Instant::now()), None)
            });
            state.machines.set_stage(&self.id, stage, |_| {});
        })
    }

    async fn start(&self) -> Option<()> {
        let offer = self.read(|_, machine| machine.spare().map(|spare| spare.offer.clone()))??;
        let member =
            Startable { instance_type: offer.instance_type.clone(), subnet: offer.subnet.clone(), id: self.id.clone() };
        let mut backoff = patience();
        loop {
            match self.shared.cloud.start.request(member.clone()).await {
                Ok(_) => return self.switched(InstanceState::Pending, Stage::Booting),
                Err(error) if error.class.is_transient() => backoff.wait().await,
                Err(error) if error.class == ErrorClass::NoCapacity => {
                    self.update(|state| state.add_sold_out(&offer, &error.code));
                    return self.set_stage(Stage::Stopped);
                }
                Err(error) => return self.update(|state| state.machines.end(&self.id, &error.to_string())),
            }
        }
    }

    /// A member that EC2 refuses to stop is kept, as its replacement would fare no better.
    async fn stop(&self) -> Option<()> {
        let (mut backoff, mut has_failed) = (patience(), false);
        while let Err(error) = self.shared.cloud.stop.request(self.id.clone()).await {
            tracing::warn!(instance = %self.id, "{error}");
            self.report(Some(explain(&error)));
            has_failed = true;
            backoff.wait().await;
        }
        if has_failed {
            self.report(None);
        }
        let stopped = async {
            let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));
            while !matches!(self.shared.refresh(&self.id).await, Ok(Some(seen)) if seen.state == InstanceState::Stopped)
            {
                backoff.wait().await;
            }
        };
        match timeout(STOP_TIME_LIMIT, stopped).await {
            Ok(()) => self.switched(InstanceState::Stopped, Stage::Stopped),
            Err(_) => self.update(|state| state.machines.end(&self.id, "it does not stop")),
        }
    }

    /// Shows a pool's trouble in the status of its class.
    fn report(&self, trouble: Option<Cause>) {
        self.update(|state| {
            let class = state.machines.get(&self.id).and_then(|it| state.catalog.classes.get_mut(&it.marks.class));
            class.map(|class| class.pool_trouble = trouble)
        });
    }

    async fn terminate(&self) -> Option<()> {
        let mut backoff = patience();
        while let Err(error) = self.shared.cloud.terminate.request(self.id.clone()).await {
            if error.class == ErrorClass::NotFound && !self.read(|_, machine| machine.is_new())? {
                break;
            }
            tracing::warn!(instance = %self.id, "{error}");
            self.read(|_, machine| {
                if let Role::Ending(failures) = &machine.role {
                    failures.send_replace(Some(error));
                }
            });
            backoff.wait().await;
        }
        self.update(|state| state.bury(&self.id, "was terminated by Solopod"))
    }
}
