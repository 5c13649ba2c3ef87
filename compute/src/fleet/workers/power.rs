//! Starts, stops and terminates an instance.

use std::time::Duration;

use provider_core::cloud::{Backoff, ErrorClass};
use tokio::time::{Instant, timeout};

use super::context::{InstanceWorker, RETRY};
use crate::ec2::{InstanceState, StoppedInstance, explain};
use crate::fleet::model::{Stage, Trigger};

const STOP_TIME_LIMIT: Duration = Duration::from_mins(15);

pub async fn start(worker: &InstanceWorker<'_>) -> Option<()> {
    let offering = worker.read(|_, instance| instance.unclaimed().map(|it| it.offering.clone()))??;
    let (instance_type, subnet) = (offering.instance_type.clone(), offering.subnet.clone());
    let (member, mut backoff) = (StoppedInstance { instance_type, subnet, id: worker.id().clone() }, RETRY);
    loop {
        match worker.context.ec2.start.request(member.clone()).await {
            Ok(_) => return worker.update(|model, id| model.switched(id, InstanceState::Pending, Stage::Booting)),
            Err(error) if error.class.is_transient() => backoff.wait().await,
            Err(error) if error.class == ErrorClass::NoCapacity => {
                return worker.update(|model, id| model.start_lacked_capacity(id, &offering, &error.code));
            }
            Err(error) => return worker.update(|model, id| model.terminate(id, Trigger::Unneeded(&error.to_string()))),
        }
    }
}

/// A pool member that EC2 refuses to stop is kept, as its replacement would fare no better.
pub async fn stop(worker: &InstanceWorker<'_>) -> Option<()> {
    let (mut backoff, mut has_failed) = (RETRY, false);
    while let Err(error) = worker.context.ec2.stop.request(worker.id().clone()).await {
        tracing::warn!(instance = %worker.id(), "{error}");
        worker.update(|model, id| model.set_pool_error(id, Some(explain(&error))));
        has_failed = true;
        backoff.wait().await;
    }
    if has_failed {
        worker.update(|model, id| model.set_pool_error(id, None));
    }
    let stopped = async {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));
        while !matches!(worker.context.refresh(worker.id()).await, Ok(Some(it)) if it.state == InstanceState::Stopped) {
            backoff.wait().await;
        }
    };
    match timeout(STOP_TIME_LIMIT, stopped).await {
        Ok(()) => worker.update(|model, id| model.switched(id, InstanceState::Stopped, Stage::Stopped)),
        Err(_) => worker.update(|model, id| model.terminate(id, Trigger::Unneeded("it does not stop"))),
    }
}

pub async fn terminate(worker: &InstanceWorker<'_>) -> Option<()> {
    let mut backoff = RETRY;
    while let Err(error) = worker.context.ec2.terminate.request(worker.id().clone()).await {
        if error.class == ErrorClass::NotFound && !worker.read(|_, instance| instance.is_new(Instant::now()))? {
            break;
        }
        tracing::warn!(instance = %worker.id(), "{error}");
        // A policy that goes by tags denies an id that EC2 has forgotten, since that has none.
        if error.class == ErrorClass::Denied {
            let _ = worker.context.refresh(worker.id()).await;
        }
        worker.context.controller.termination_failed(worker.id(), error);
        backoff.wait().await;
    }
    worker.update(|model, id| model.mark_terminated(id, "was terminated by Solopod"))
}
