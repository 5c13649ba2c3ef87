//! A controller's calls to the model agents. They go to an address, and whoever has it now answers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use compute::agent::{Agent, AgentError, Agents, Replies};
use futures::stream::{self, BoxStream, StreamExt};
use provider_core::{InstanceId, PodUid};
use tokio::time::{Instant, sleep};
use vm_agent_proto::v1;

use super::{Break, Machine, change};
use crate::judge;
use crate::sabotage::Sabotage;
use crate::wire::{Traffic, Wire};

const CONNECT_TIME_LIMIT: Duration = Duration::from_secs(3);

pub struct ModelAgents(pub Arc<Wire>);

#[derive(Clone)]
struct Handle {
    wire: Arc<Wire>,
    id: InstanceId,
    address: SocketAddr,
}

#[async_trait]
impl Agents for ModelAgents {
    async fn bootstrap(&self, id: &InstanceId, address: SocketAddr) -> Result<v1::Description, AgentError> {
        let bootstrap =
            Handle { wire: self.0.clone(), id: id.clone(), address }.reach(Traffic::Routine, |wire, machine| {
                machine.is_certified = true;
                let pod_uid = machine.pod_uid.clone().filter(|_| !wire.world.suffers(Sabotage::AgentsForgetClaims));
                Ok(v1::Description {
                    instance_id: machine.id.clone(),
                    pod_uid: pod_uid.unwrap_or_default(),
                    pulled_images: machine.pulled_images.clone(),
                    ..Default::default()
                })
            });
        bootstrap.await
    }

    fn agent(&self, id: &InstanceId, address: SocketAddr) -> Arc<dyn Agent> {
        Arc::new(Handle { wire: self.0.clone(), id: id.clone(), address })
    }
}

fn unreachable(why: &str) -> AgentError {
    AgentError::Unreachable(why.into())
}

impl Handle {
    async fn reach<T: Send + 'static>(
        self,
        traffic: Traffic,
        act: impl FnOnce(&Wire, &mut Machine) -> Result<T, AgentError> + Send + 'static,
    ) -> Result<T, AgentError> {
        let wire = self.wire.clone();
        let effect = async move {
            let (world, now) = (&self.wire.world, Instant::now());
            let answer = world.machines.at(self.address.ip()).and_then(|id| {
                change(world, &id, |machine| match () {
                    () if machine.network_back_at > now => None,
                    () if machine.agent_back_at > now || machine.address != self.address => {
                        Some(Err(unreachable("connection refused")))
                    }
                    () if machine.id != self.id.as_str() => Some(Err(unreachable("another instance answers"))),
                    () => Some(act(&self.wire, machine)),
                })
            });
            match answer {
                Some(_) if world.weather().agents_lose_replies > 0 && world.dice.chance(0.3) => {
                    Err(unreachable("the reply was lost"))
                }
                Some(answer) => answer,
                None => {
                    sleep(CONNECT_TIME_LIMIT).await;
                    Err(unreachable("no answer"))
                }
            }
        };
        wire.call(traffic, effect).await
    }

    /// A call to an agent that has to prove its name.
    async fn call<T: Send + 'static>(
        &self,
        what: String,
        act: impl FnOnce(&Wire, &mut Machine) -> Result<T, AgentError> + Send + 'static,
    ) -> Result<T, AgentError> {
        let checked = move |wire: &Wire, machine: &mut Machine| {
            let result = if machine.is_certified { act(wire, machine) } else { Err(unreachable("no certificate")) };
            let outcome = result.as_ref().map_or_else(ToString::to_string, |_| "ok".into());
            wire.note(format_args!("{what} on {} -> {outcome}", machine.id));
            result
        };
        self.clone().reach(Traffic::Telling, checked).await
    }
}

#[async_trait]
impl Agent for Handle {
    async fn pull_images(&self, references: Vec<String>) -> Result<(), AgentError> {
        sleep(self.wire.world.dice.millis(0..3000)).await;
        let pull = |_: &Wire, machine: &mut Machine| {
            machine.pulled_images = references;
            Ok(())
        };
        self.call("PullImages".into(), pull).await
    }

    async fn claim(&self, pod: &PodUid) -> Result<(), AgentError> {
        let pod = pod.to_string();
        self.call(format!("Claim {pod}"), move |wire, machine| machine.claim(&wire.world, &pod, wire.number)).await
    }

    async fn apply(&self, spec: v1::PodSpec) -> Result<(), AgentError> {
        self.call(format!("Apply {} #{}", spec.uid, spec.generation), |_, machine| machine.apply(spec)).await
    }

    async fn stop(&self, pod: &PodUid, grace: Duration) -> Result<(), AgentError> {
        let pod = pod.to_string();
        self.call(format!("Stop {pod}"), move |wire, machine| {
            machine.check_owner(&pod)?;
            judge::stopping(&wire.world, machine);
            machine.stop(&wire.world, grace);
            Ok(())
        })
        .await
    }

    async fn watch_status(&self) -> Result<Replies<v1::PodStatus>, AgentError> {
        let mut statuses = self.call("WatchStatus".into(), |_, machine| Ok(machine.statuses.subscribe())).await?;
        statuses.mark_changed();
        let next = |(mut statuses, wire): (tokio::sync::watch::Receiver<Result<v1::PodStatus, Break>>, Arc<Wire>)| async {
            statuses.changed().await.ok()?;
            let status = statuses.borrow_and_update().clone();
            // Only a missed ping shows that the other end has gone silent.
            sleep(wire.world.dice.millis(if status == Err(Break::Silence) { 0..20_000 } else { 1..20 })).await;
            Some((status.map_err(|_| unreachable("the connection broke")), (statuses, wire)))
        };
        Ok(stream::unfold((statuses, self.wire.clone()), next).boxed())
    }

    async fn sync_services(&self, changes: BoxStream<'static, v1::ServiceChanges>) -> Result<(), AgentError> {
        changes.count().await;
        Ok(())
    }

    async fn read_log(&self, _: v1::LogRequest) -> Result<Replies<v1::LogBatch>, AgentError> {
        let records = vec![v1::LogRecord { data: "a line\n".into(), ..Default::default() }];
        self.call("ReadLog".into(), |_, _| Ok(stream::iter([Ok(v1::LogBatch { records })]).boxed())).await
    }

    async fn session(&self, _: BoxStream<'static, v1::SessionInput>) -> Result<Replies<v1::SessionOutput>, AgentError> {
        Err(AgentError::Failed("the model has no sessions".into()))
    }

    async fn forward(&self, _: BoxStream<'static, v1::ForwardInput>) -> Result<Replies<v1::Chunk>, AgentError> {
        Err(AgentError::Failed("the model has no ports".into()))
    }

    async fn read_usage(&self) -> Result<v1::Usage, AgentError> {
        Ok(v1::Usage::default())
    }

    async fn release_cache(&self) -> Result<bool, AgentError> {
        self.call("ReleaseCache".into(), |_, machine| machine.release_cache()).await
    }

    async fn release_volumes(&self, pod: &PodUid, grace: Duration) -> Result<(), AgentError> {
        loop {
            let pod = pod.to_string();
            let release = self.call(format!("ReleaseVolumes {pod}"), move |wire, machine| {
                machine.check_owner(&pod)?;
                judge::stopping(&wire.world, machine);
                machine.stop(&wire.world, grace);
                if machine.is_finished && !wire.world.suffers(Sabotage::AgentsSkipUnmounting) {
                    machine.mounted.retain(|id| machine.cache.as_ref() == Some(&Some(id.clone())));
                }
                Ok(machine.is_finished)
            });
            if release.await? {
                return Ok(());
            }
            sleep(Duration::from_millis(500)).await;
        }
    }
}
