//! Keeps the pods of a class's DaemonSets supplied on one pod's instance. Nothing here can hold up or fail that pod.

mod member;

use std::sync::Arc;
use std::time::Duration;

use futures::future::select_all;
use futures::{FutureExt, StreamExt};
use provider_core::cloud::Backoff;
use provider_core::pod::{is_terminal, recorded_containers, recorded_placement};
use provider_core::{Instance, error_chain};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;
use vm_agent_proto::v1;

use self::member::Member;
use super::entry::{PodEntry, Source};
use super::{daemon_set_health, ecr};
use crate::DaemonSets;
use crate::agent::{Agent, AgentError};
use crate::class::annotations::DAEMON_SETS as ANNOTATION;
use crate::class::{KnownDaemonSets, sees_only_the_hosts_processes};

/// For this long at most, the pod's own start has the API server and the controller to itself.
const HEAD_START: Duration = Duration::from_secs(1);
const STATUS_GAP: Duration = Duration::from_millis(100);
const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(30));
const TRIES_AFTER_THE_END: u32 = 3;
/// The agent stops them sooner, and garbage collection takes the instance of a deleted pod later.
const STOP_LIMIT: Duration = Duration::from_secs(270);

/// Dropping it leaves them running.
pub(super) struct Running(AbortOnDropHandle<()>);

impl Running {
    pub fn start(entry: &Arc<PodEntry>, instance: &Instance) -> Option<Self> {
        let parts = &entry.context.parts;
        let (source, meter) = (parts.daemon_sets.clone()?, parts.meter.clone()?);
        let Source::Agent(agent) = entry.source.borrow().clone() else { return None };
        let (mut changes, mut named) = (meter.watch(), meter.daemon_sets(&instance.id));
        // Such a pod may have started before its class had any.
        let could_read_them = entry.pod().spec.as_ref().is_some_and(sees_only_the_hosts_processes);
        if could_read_them || named.as_ref().is_some_and(KnownDaemonSets::is_empty) {
            return None;
        }
        let (entry, instance) = (entry.clone(), instance.clone());
        let run = async move {
            while named.is_none() && changes.changed().await.is_ok() {
                named = meter.daemon_sets(&instance.id);
            }
            let Some(named) = named.filter(|named| !named.is_empty()) else { return };
            Supplier { entry, instance, agent, source, named, members: None }.run().boxed().await;
        };
        Some(Self(AbortOnDropHandle::new(tokio::spawn(run))))
    }

    /// The agent stops them by itself, once the pod has ended.
    pub async fn await_end(self) {
        let _ = timeout(STOP_LIMIT, self.0).await;
    }
}

struct Supplier {
    entry: Arc<PodEntry>,
    instance: Instance,
    agent: Arc<dyn Agent>,
    source: DaemonSets,
    /// As they were when the pod got its instance, or this process the pod.
    named: KnownDaemonSets,
    members: Option<Vec<Member>>,
}

impl Supplier {
    async fn run(mut self) {
        let entry = self.entry.clone();
        entry.until(|it| recorded_placement(&it.spec.pod) == Some(self.instance.id.as_str()) || it.forgotten).await;
        let has_started = entry.until(|it| recorded_containers(&it.spec.pod).any(|it| it.container_id.is_some()));
        let _ = timeout(HEAD_START, has_started).await;
        let (mut backoff, mut tries_left) = (RETRY, TRIES_AFTER_THE_END);
        while let Err(error) = self.session().await {
            if !matches!(error, AgentError::Unreachable(_)) {
                tracing::warn!(pod = %entry.uid, error = error_chain(&error), "cannot run the DaemonSets beside it");
                self.members.iter_mut().flatten().for_each(|member| member.health.refused());
                self.show_health();
            }
            if self.has_pod_ended() {
                (tries_left, backoff) = (tries_left - 1, RETRY);
            }
            if tries_left == 0 {
                return;
            }
            let _ = timeout(backoff.step(), entry.until(|it| it.forgotten || is_terminal(&it.spec.pod))).await;
            sleep(STATUS_GAP).await;
        }
    }

    fn has_pod_ended(&self) -> bool {
        self.entry.report().finished || is_terminal(&self.entry.pod()) || self.entry.desired.borrow().forgotten
    }

    /// Succeeds when all have ended.
    async fn session(&mut self) -> Result<(), AgentError> {
        let mut statuses = self.agent.watch_daemon_sets().await?;
        let ended = || Err(AgentError::Unreachable("its status stream ended".into()));
        let mut latest = statuses.next().await.unwrap_or_else(ended)?;
        if self.members.is_none() {
            self.members = Some(self.choose(&latest).await.map_err(|why| AgentError::Unreachable(why.into()))?);
        }
        let (mut sent, mut sent_at) = (None, Instant::now());
        loop {
            let members = self.members.get_or_insert_default();
            members.iter_mut().for_each(|member| member.observe(&latest));
            if members.iter().all(|member| member.has_ended) {
                return Ok(());
            }
            let pods: Vec<_> = members.iter_mut().filter_map(|member| member.wanted(&self.instance)).collect();
            let has_failed_pull = members.iter().any(|member| ecr::has_failed_pull(&member.report));
            let refresh = if has_failed_pull { ecr::RETRY } else { ecr::REFRESH };
            if sent.as_ref() != Some(&pods) || sent_at.elapsed() >= refresh {
                self.apply(pods.clone()).await?;
                (sent, sent_at) = (Some(pods), Instant::now());
            }
            self.show_health();
            let inputs = select_all(self.members.iter_mut().flatten().map(|member| member.inputs.changed().boxed()));
            tokio::select! {
                biased;
                _ = inputs => {}
                () = sleep_until(sent_at + refresh) => {}
                status = sleep(STATUS_GAP).then(|()| statuses.next()) => latest = status.unwrap_or_else(ended)?,
            }
        }
    }

    /// After a restart, each goes on with the revision that it has. The agent's word picks only among the class's own.
    async fn choose(&self, running: &v1::DaemonSetStatuses) -> Result<Vec<Member>, String> {
        let mut members = Vec::new();
        for (name, current) in &self.named {
            let current = current.clone().ok();
            let template = match running.pods.iter().find(|it| it.daemon_set == name.to_string()) {
                Some(pod) if current.as_ref().is_none_or(|it| it.revision != pod.revision) => {
                    self.source.revision(name, &pod.revision).await?.or(current)
                }
                // The class has gained it since.
                None if !running.pods.is_empty() => None,
                _ => current,
            };
            if let Some(template) = template {
                members.push(Member::new(&self.entry, &self.instance, &self.source, name, &template).await);
            }
        }
        Ok(members)
    }

    async fn apply(&self, mut pods: Vec<v1::DaemonSetPod>) -> Result<(), AgentError> {
        if let Some(images) = &self.entry.context.parts.ecr {
            for spec in pods.iter_mut().flat_map(|pod| &mut pod.spec) {
                ecr::resolve(images, spec, &Default::default()).await;
            }
        }
        self.agent.apply_daemon_sets(v1::DaemonSetPods { pod_uid: self.entry.uid.to_string(), pods }).await
    }

    /// A pod whose DaemonSets never have trouble costs no write.
    fn show_health(&self) {
        let text = daemon_set_health::describe(self.members.iter().flatten().map(|member| &member.health));
        let was_shown = self.entry.pod().metadata.annotations.as_ref().is_some_and(|all| all.contains_key(ANNOTATION));
        self.entry.edit_report(|report| {
            if !text.is_empty() || was_shown || report.annotations.contains_key(ANNOTATION) {
                report.annotations.insert(ANNOTATION.into(), text);
            }
        });
    }
}
