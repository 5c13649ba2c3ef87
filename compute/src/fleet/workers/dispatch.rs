//! Has a plan made after each change, and starts the workers that it calls for.

use std::sync::Arc;
use std::time::Duration;

use provider_core::pass_on_panic;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::context::{Context, InstanceWorker};
use super::{boot, launch, power, sync};
use crate::ec2::action;
use crate::fleet::controller::Task;
use crate::fleet::model::{Job, Role, Stage};

/// A plan looks at each waiting pod and unclaimed instance. With many of them, plans are this far apart for each.
const PAUSE_PER_ITEM: Duration = Duration::from_micros(20);

pub async fn run(context: Arc<Context>) {
    let (mut tasks, rate_limit) = (JoinSet::new(), context.ec2.gate.bucket(action::RUN_INSTANCES));
    loop {
        let calls = rate_limit.available();
        let next_call = rate_limit.time_until(calls + 1).max(Duration::from_millis(1));
        let ((deadline, items), due) =
            context.controller.advance(|model| (model.advance(calls, next_call), model.plan_size()));
        for task in due {
            if let Task::Job(Job::Launch(..)) = task {
                rate_limit.take();
            }
            tasks.spawn(perform(context.clone(), task));
        }
        context.planned.notify_one();
        while let Some(ended) = tasks.try_join_next() {
            pass_on_panic(ended);
        }
        let pause = PAUSE_PER_ITEM * items.try_into().unwrap_or(u32::MAX);
        if pause >= Duration::from_millis(2) {
            tokio::time::sleep(pause).await;
        }
        let deadline = deadline.unwrap_or_else(|| Instant::now() + context.settings.sweep_interval.0);
        let _ = tokio::time::timeout_at(deadline, context.controller.model_changed.notified()).await;
    }
}

// The jobs are boxed, as thousands of instances' workers would each be the size of the largest.
async fn perform(context: Arc<Context>, task: Task) {
    match task {
        Task::Instance(handle) => {
            let stopped = handle.stopped.clone();
            stopped.run_until_cancelled(serve(InstanceWorker { context: &context, handle })).await;
        }
        Task::Job(Job::Launch(token, request)) => Box::pin(launch::run_instances(&context, token, request)).await,
        Task::Job(Job::AllocateHost(token, host)) => Box::pin(launch::allocate_host(&context, token, host)).await,
        Task::Job(Job::ReleaseHost(id)) => Box::pin(launch::release_host(&context, id)).await,
        Task::Job(Job::ListHosts) => Box::pin(launch::list_hosts(&context)).await,
    }
}

async fn serve(worker: InstanceWorker<'_>) -> Option<()> {
    let (stage, is_claimed) =
        worker.read(|_, it| (it.unclaimed().map(|it| it.stage), matches!(it.role, Role::Claimed(_))))?;
    match stage {
        Some(Stage::Adopting) => boot::ask_agent(&worker).await,
        Some(Stage::Starting) => power::start(&worker).await,
        Some(Stage::Booting) => boot::await_agent(&worker).await,
        Some(Stage::Preparing) => boot::pull_images(&worker).await,
        Some(Stage::Ready) => boot::await_pod(&worker).await,
        Some(Stage::Unreachable) => boot::await_recovery(&worker).await,
        Some(Stage::Stopping) => power::stop(&worker).await,
        Some(Stage::Stopped) => None,
        None if is_claimed => sync::run(worker).await,
        None => power::terminate(&worker).await,
    }
}
