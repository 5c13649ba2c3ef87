//! Talks to the agent of an instance that no pod has.

use std::time::Duration;

use provider_core::pod::Cause;
use provider_core::{HumanDuration, error_chain};
use tokio::time::{Instant, sleep, timeout};
use vm_agent_proto::v1::Description;

use super::context::{InstanceWorker, RETRY};
use crate::agent::AgentError;
use crate::boot_script::console;
use crate::ec2::{StateReason, action};
use crate::fleet::model::{Stage, Trigger};
use crate::untrusted::clip;

const BOOT_CHECK: Duration = Duration::from_secs(15);
const HEALTH_CHECK: Duration = Duration::from_secs(30);
/// An unreachable pool member is replaced after the first of these if other agents answer, and else after the second.
const UNREACHABLE_LIMIT: Duration = Duration::from_mins(1);
const OUTAGE_LIMIT: Duration = Duration::from_mins(30);
const CONSOLE_TIME_LIMIT: Duration = Duration::from_secs(5);
const PREFETCH_AFTER: Duration = Duration::from_secs(1);
const PULL_TRIES: u32 = 3;
const PULL_TIME_LIMIT: Duration = Duration::from_mins(30);

pub async fn ask_agent(worker: &InstanceWorker<'_>) -> Option<()> {
    match worker.bootstrap().await {
        Ok(description) => worker.update(|model, id| model.agent_described(id, description)),
        Err(_) => worker.update(|model, id| model.set_stage(id, Stage::Booting)),
    }
}

pub async fn await_agent(worker: &InstanceWorker<'_>) -> Option<()> {
    let (began, time_limit) = (Instant::now(), worker.read(|model, _| model.boot_timeout(worker.id()))?);
    let ask_agent = async {
        loop {
            match worker.bootstrap().await {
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
        while let Some(has_ip) = worker.read(|_, instance| instance.observed.ip.is_some()) {
            sleep(if has_ip { BOOT_CHECK } else { Duration::from_millis(500) }).await;
            let _ = worker.context.refresh(worker.id()).await;
        }
    };
    let answer = tokio::select! {
        biased;
        answer = ask_agent => answer,
        () = ask_ec2 => return None,
    };
    let why = match answer {
        Ok(description) => return worker.update(|model, id| model.agent_described(id, description)),
        Err(error @ AgentError::OtherRevision(_)) => format!("cannot take a pod: {error}"),
        Err(error) => {
            worker.context.controller.metrics.boot_failures.inc();
            let why = format!("had no agent answering within {} ({})", HumanDuration(time_limit), error_chain(&error));
            // Of instances that fail together only the first is reported, so only its console is read.
            let _turn = worker.context.boot_failure_turn.lock().await;
            let is_reported = worker.read(|model, _| model.would_report_boot_failure(worker.id()))?;
            let why = if is_reported { format!("{why}{}", describe_console(worker).await) } else { why };
            return worker.update(|model, id| model.boot_failed(id, &why, StateReason::Other));
        }
    };
    worker.update(|model, id| model.boot_failed(id, &why, StateReason::Other))
}

async fn describe_console(worker: &InstanceWorker<'_>) -> String {
    let ec2 = &worker.context.ec2;
    let read = ec2.gate.call(action::GET_CONSOLE_OUTPUT, || ec2.api.get_console_output(worker.id()));
    match timeout(CONSOLE_TIME_LIMIT, read).await {
        Ok(Ok(output)) => {
            console::excerpt(&output).map(|end| format!(". Its console says {end:?}")).unwrap_or_default()
        }
        Ok(Err(error)) => format!(". Its console could not be read ({})", error.code),
        Err(_) => ". Its console could not be read in time".to_owned(),
    }
}

/// A pool member whose images cannot be pulled still saves a pod the boot, so it stays.
pub async fn pull_images(worker: &InstanceWorker<'_>) -> Option<()> {
    let (address, member) =
        worker.read(|_, it| it.agent_address(&worker.context.settings).zip(it.unclaimed().cloned()))??;
    let agent = worker.context.agents.agent(worker.id(), address);
    let (mut backoff, mut last_error) = (RETRY, None);
    for _ in 0..PULL_TRIES {
        last_error = match timeout(PULL_TIME_LIMIT, agent.pull_images(member.images.clone())).await {
            Ok(result) => result.err().map(|error| error_chain(&error)),
            Err(_) => Some("it took too long".into()),
        };
        let Some(why) = &last_error else { break };
        tracing::warn!(instance = %worker.id(), "cannot pull the pool's images: {why}");
        backoff.wait().await;
    }
    let cause = last_error.map(|why| Cause::new("ImagePullFailed", format!("cannot pull warmPool.images: {why}")));
    worker.update(|model, id| model.set_pool_error(id, cause));
    worker.update(|model, id| model.set_stage(id, Stage::Ready))
}

pub async fn await_pod(worker: &InstanceWorker<'_>) -> Option<()> {
    tokio::select! {
        biased;
        ended = check_health(worker) => ended,
        Some(()) = prefetch_recent_images(worker) => None,
    }
}

/// It is only a guess, so a failure is not tried again.
async fn prefetch_recent_images(worker: &InstanceWorker<'_>) -> Option<()> {
    let (mut changes, mut sent) = (worker.context.controller.watch_pools(), Vec::new());
    loop {
        let (address, images) = worker.read(|model, it| {
            Some((it.agent_address(&worker.context.settings)?, model.recent_images_of(&it.owner.class)))
        })??;
        if images.iter().any(|image| !sent.contains(image)) {
            // An instance that was launched for a pod is ready for a moment too.
            sleep(PREFETCH_AFTER).await;
            let agent = worker.context.agents.agent(worker.id(), address);
            if let Err(error) = agent.prefetch_images(images.clone()).await {
                tracing::debug!(instance = %worker.id(), "cannot prefetch images: {}", error_chain(&error));
            }
            sent = images;
        }
        changes.changed().await.ok()?;
    }
}

/// Bootstrapping again also renews the agent's certificate.
async fn check_health(worker: &InstanceWorker<'_>) -> Option<()> {
    loop {
        sleep(HEALTH_CHECK).await;
        match worker.bootstrap().await {
            Ok(Description { pod_uid, at_risk, .. }) if pod_uid.is_empty() => {
                let Some(risk) = at_risk else { continue };
                tracing::info!(instance = %worker.id(), "replacing a pool's member: {}", clip(&risk.message));
                return worker.update(|model, id| model.terminate(id, Trigger::Unneeded("EC2 may soon end it")));
            }
            Ok(description) => return worker.update(|model, id| model.agent_described(id, description)),
            Err(why) => {
                tracing::warn!(instance = %worker.id(), "a pool's member does not answer: {}", error_chain(&why));
                return worker.update(|model, id| model.set_stage(id, Stage::Unreachable));
            }
        }
    }
}

pub async fn await_recovery(worker: &InstanceWorker<'_>) -> Option<()> {
    let (began, mut backoff, mut others_answer_since) = (Instant::now(), RETRY, None);
    loop {
        let _ = worker.context.refresh(worker.id()).await;
        backoff.wait().await;
        if let Ok(description) = worker.bootstrap().await {
            return worker.update(|model, id| model.agent_described(id, description));
        }
        if worker.read(|model, _| model.last_answer() > Some(began))? {
            others_answer_since.get_or_insert_with(Instant::now);
        }
        if others_answer_since.is_some_and(|time| time.elapsed() >= UNREACHABLE_LIMIT)
            || began.elapsed() >= OUTAGE_LIMIT
        {
            return worker.update(|model, id| model.terminate(id, Trigger::Unneeded("its agent does not answer")));
        }
    }
}
