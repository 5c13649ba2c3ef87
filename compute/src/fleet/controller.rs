//! The model's one owner. It tells the model the time, and turns its effects into tasks and wake-ups.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use parking_lot::{Mutex, MutexGuard};
use provider_core::cloud::CloudError;
use provider_core::pod::PodEvent;
use provider_core::{Clock, InstanceId};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::metrics::Metrics;
use super::model::{Effect, Job, Model, Ticket};
use crate::cost::Record;

pub type EventSink = Box<dyn Fn(&Pod, PodEvent) + Send + Sync>;

/// Changes when an instance's worker is woken or fails to terminate it, and is closed when the worker is stopped.
pub type Signal = watch::Receiver<Option<CloudError>>;

/// An instance's worker, as that worker holds it.
pub struct WorkerHandle {
    pub id: InstanceId,
    pub stopped: CancellationToken,
    pub signal: Signal,
}

pub enum Task {
    Instance(WorkerHandle),
    Job(Job),
}

pub struct Controller {
    owned: Mutex<Owned>,
    clock: Clock,
    pub events: EventSink,
    pub metrics: Metrics,
    pub model_changed: Notify,
    pub collect_garbage: Notify,
    pub correct_tags: Notify,
    pub write_records: Notify,
    all_pods: watch::Sender<()>,
    kept: watch::Sender<()>,
    pools: watch::Sender<()>,
}

/// One lock holds these together, as caps, the queue and the instances must change in one step.
struct Owned {
    model: Model,
    workers: BTreeMap<InstanceId, (DropGuard, watch::Sender<Option<CloudError>>)>,
    pods: BTreeMap<Ticket, Arc<Notify>>,
    due: Vec<Task>,
}

impl Controller {
    pub fn new(model: Model, clock: Clock, events: EventSink) -> Self {
        let (workers, pods, due, model_changed, collect_garbage, correct_tags, write_records, all_pods, kept, pools) =
            Default::default();
        let (owned, metrics) = (Mutex::new(Owned { model, workers, pods, due }), Metrics::new());
        Self {
            owned,
            clock,
            events,
            metrics,
            model_changed,
            collect_garbage,
            correct_tags,
            write_records,
            all_pods,
            kept,
            pools,
        }
    }

    pub fn now(&self) -> jiff::Timestamp {
        self.clock.now()
    }

    pub fn read<T>(&self, look: impl FnOnce(&Model) -> T) -> T {
        look(&self.lock().model)
    }

    /// Makes a transition and carries out its effects. A new plan follows.
    pub fn update<T>(&self, transition: impl FnOnce(&mut Model) -> T) -> T {
        let result = self.apply(&mut self.lock(), transition);
        self.model_changed.notify_one();
        result
    }

    /// Like [`update`](Self::update) for the plan itself, which also collects the tasks that are due.
    pub fn advance<T>(&self, plan: impl FnOnce(&mut Model) -> T) -> (T, Vec<Task>) {
        let mut owned = self.lock();
        (self.apply(&mut owned, plan), std::mem::take(&mut owned.due))
    }

    /// No plan depends on this, and each pool member reports it twice a minute.
    pub fn agent_answered(&self) {
        self.lock().model.agent_answered();
    }

    /// Changes when a waiting pod should think again about what it needs.
    pub fn watch_all_pods(&self) -> watch::Receiver<()> {
        self.all_pods.subscribe()
    }

    /// Changes when a failed pod's instance is no longer kept.
    pub fn watch_kept(&self) -> watch::Receiver<()> {
        self.kept.subscribe()
    }

    /// Changes with the images that pools should fetch ahead.
    pub fn watch_pools(&self) -> watch::Receiver<()> {
        self.pools.subscribe()
    }

    /// Wakes the pod when its status changes, until [`remove_pending`](Self::remove_pending).
    pub fn watch_pod(&self, ticket: Ticket) -> Arc<Notify> {
        self.owned.lock().pods.entry(ticket).or_default().clone()
    }

    pub fn remove_pending(&self, ticket: Ticket) {
        self.update(|model| model.remove_pending(ticket));
        self.owned.lock().pods.remove(&ticket);
    }

    pub fn watch_worker(&self, id: &InstanceId) -> Option<Signal> {
        self.owned.lock().workers.get(id).map(|(_, signal)| signal.subscribe())
    }

    pub fn termination_failed(&self, id: &InstanceId, error: CloudError) {
        self.owned.lock().workers.get(id).map(|(_, signal)| signal.send_replace(Some(error)));
    }

    /// Stops a worker that has done its work, unless it was woken meanwhile.
    pub fn stop_if_idle(&self, worker: &WorkerHandle) {
        let mut owned = self.owned.lock();
        if let Ok(false) = worker.signal.has_changed() {
            owned.workers.remove(&worker.id);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Owned> {
        let mut owned = self.owned.lock();
        owned.model.set_time(Instant::now(), self.clock.now());
        owned
    }

    fn apply<T>(&self, owned: &mut Owned, transition: impl FnOnce(&mut Model) -> T) -> T {
        let result = transition(&mut owned.model);
        for effect in owned.model.take_effects() {
            match effect {
                Effect::Sync(id) if let Some((_, signal)) = owned.workers.get(&id) => drop(signal.send_replace(None)),
                Effect::StartWorker(id) | Effect::Sync(id) => {
                    let (stopped, (sender, signal)) = (CancellationToken::new(), watch::channel(None));
                    owned.workers.insert(id.clone(), (stopped.clone().drop_guard(), sender));
                    owned.due.push(Task::Instance(WorkerHandle { id, stopped, signal }));
                }
                Effect::StopWorker(id) => drop(owned.workers.remove(&id)),
                Effect::Run(job) => owned.due.push(Task::Job(job)),
                Effect::WakePod(ticket) => owned.pods.get(&ticket).into_iter().for_each(|pod| pod.notify_one()),
                Effect::WakeAllPods => self.all_pods.send_replace(()),
                Effect::WakeKept => self.kept.send_replace(()),
                Effect::WakePools => self.pools.send_replace(()),
                Effect::CollectGarbage => self.collect_garbage.notify_one(),
                Effect::CorrectTags => self.correct_tags.notify_one(),
                Effect::Event(pod, event) => (self.events)(&pod, event),
                Effect::Warn(cause) => tracing::warn!(reason = cause.reason, "{}", cause.message),
                Effect::Terminating(id, why) => tracing::info!(instance = %id, "terminating: {why}"),
                Effect::PodEnded(record) => log(&record),
                Effect::WriteRecords => self.write_records.notify_one(),
                Effect::Interrupted(class) => _ = self.metrics.interruptions.get_or_create(&[("class", class)]).inc(),
                Effect::OrphanFound => _ = self.metrics.orphans.inc(),
            }
        }
        result
    }
}

fn log(record: &Record) {
    let (Some(pod), Some(ending), end) = (&record.pod, &record.ending, record.accrued_at) else { return };
    tracing::info!(
        namespace = pod.namespace,
        name = pod.name,
        uid = pod.uid,
        owner = pod.owner,
        class = record.class,
        instance = (record.id != pod.uid).then_some(&record.id),
        instance_type = record.instance_type,
        market = %record.market,
        zone = record.zone,
        seconds = record.pod_time(end).as_secs(),
        peak_memory_bytes = ending.peak_memory_bytes,
        cost = record.hourly.map(|_| record.pod_cost(end).as_f64()),
        reason = ending.reason,
        "a pod has ended"
    );
}
