//! A pod's cache on one instance. Any trouble leaves it a plain `emptyDir`, with an event.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use parking_lot::Mutex;
use provider_core::cloud::{Backoff, CloudError, ErrorClass};
use provider_core::pod::{Cause, PodEvent, PodReport, has_succeeded, recorded_placement};
use provider_core::{InstanceId, error_chain};
use tokio::time::timeout;
use vm_agent_proto::v1;

use super::ending::finished_at;
use super::entry::{DesiredState, PodEntry, Source};
use super::restarting::patiently;
use crate::agent::Agent;
use crate::cache::{CacheOrder, CacheVolume, Caches};
use crate::class::CacheRequest;
use crate::ec2::{Volume, explain};
use crate::fleet::InstanceContext;

const PROVIDE_LIMIT: Duration = Duration::from_mins(2);
/// For writing out the page cache, and taking the snapshot.
const SAVE_LIMIT: Duration = Duration::from_mins(3);
const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));

pub(super) struct PodCache {
    entry: Arc<PodEntry>,
    instance: InstanceId,
    request: CacheRequest,
    agent: Option<Arc<dyn Agent>>,
    volume: Mutex<Option<Volume>>,
    /// A deletion of the pod may break off the first try.
    is_settled: AtomicBool,
}

impl PodCache {
    /// From now on the agent is told to wait for the volume, unless it has set the directory up already.
    pub fn begin(entry: &Arc<PodEntry>, instance: &InstanceId) -> Option<Arc<Self>> {
        let request = CacheRequest::of(&entry.pod()).ok().flatten();
        let awaited = request.as_ref().map(|request| Arc::new((request.volume.clone(), v1::Cache::default())));
        entry.desired.send_if_modified(|desired| std::mem::replace(&mut desired.cache, awaited.clone()) != awaited);
        let agent = if let Source::Agent(agent) = &*entry.source.borrow() { Some(agent.clone()) } else { None };
        Some(Arc::new(Self {
            entry: entry.clone(),
            instance: instance.clone(),
            request: request?,
            agent,
            volume: Mutex::default(),
            is_settled: AtomicBool::new(false),
        }))
    }

    pub async fn follow(&self) -> Infallible {
        let entry = &*self.entry;
        // Until then, another controller's choice of instance may win.
        entry.until(|desired| recorded_placement(&desired.spec.pod) == Some(self.instance.as_str())).await;
        let provided = tokio::select! {
            biased;
            () = entry.until(DesiredState::is_ending) => return std::future::pending().await,
            provided = timeout(PROVIDE_LIMIT, self.provide()) => provided,
        };
        let cache = match provided.unwrap_or_else(|_| Err("EC2 has not attached its volume in time".into())) {
            Ok(CacheVolume { volume, origin }) => {
                origin.into_iter().for_each(|it| entry.event(PodEvent::normal(Cause::new("CacheAttached", it))));
                let cache = v1::Cache { volume_id: volume.id.to_string(), is_restored: volume.has_snapshot };
                *self.volume.lock() = Some(volume);
                Some(Arc::new((self.request.volume.clone(), cache)))
            }
            Err(why) => {
                entry.event(PodEvent::warning(Cause::new("CacheUnavailable", format!("The cache is empty: {why}"))));
                None
            }
        };
        entry.desired.send_modify(|desired| desired.cache = cache);
        std::future::pending().await
    }

    async fn parts(&self) -> Result<(&Caches, InstanceContext), String> {
        let parts = &self.entry.context.parts;
        let (caches, meter) =
            parts.caches.as_ref().zip(parts.meter.as_ref()).ok_or("this controller keeps no caches")?;
        Ok((caches, meter.context_of(&self.instance).await.ok_or("its class is gone")?))
    }

    async fn provide(&self) -> Result<CacheVolume, String> {
        let ((caches, InstanceContext { zone, class, spec }), pod) = (self.parts().await?, self.entry.pod());
        let (request, instance, cache) = (&self.request, &self.instance, spec.cache.ok_or("its class has no cache")?);
        let order = CacheOrder { pod: &pod, request, instance, zone: &zone, class: &class, spec: &spec, cache };
        persist(|| caches.provide(&order)).await
    }

    /// Takes a snapshot if the pod has succeeded by itself.
    pub async fn save(&self) {
        let (desired, report) = (self.entry.desired.borrow().clone(), self.entry.report());
        let pod = &desired.spec.pod;
        // A job that is cancelled may well end with 0.
        let has_earned = match self.entry.was_adopted_finished {
            true => has_succeeded(pod) && pod.metadata.deletion_timestamp.is_none(),
            false => desired.stop_by.is_none() && ended_well(pod, &report),
        };
        if !has_earned || self.is_settled.load(Ordering::Relaxed) {
            return;
        }
        let now = self.entry.context.parts.clock.now();
        let saved = timeout(SAVE_LIMIT, self.take_snapshot(finished_at(pod).map_or(now, |time| time.min(now)))).await;
        self.is_settled.store(true, Ordering::Relaxed);
        match saved.unwrap_or_else(|_| Err("it took too long".into())) {
            Ok(None) => {}
            Ok(Some(message)) => self.entry.event(PodEvent::normal(Cause::new("CacheSaved", message))),
            Err(why) => {
                tracing::warn!(pod = %self.entry.uid, "the cache is not saved: {why}");
                self.entry
                    .event(PodEvent::warning(Cause::new("CacheNotSaved", format!("The cache is not saved: {why}"))));
            }
        }
    }

    async fn take_snapshot(&self, succeeded_at: Timestamp) -> Result<Option<String>, String> {
        let Some(agent) = &self.agent else { return Ok(None) };
        if !patiently(|| agent.release_cache()).await.map_err(|error| error_chain(&error))? {
            return Ok(None);
        }
        let ((caches, context), known) = (self.parts().await?, self.volume.lock().clone());
        let volume = match known {
            Some(volume) => volume,
            None => persist(|| caches.find(&self.instance)).await?.ok_or("EC2 does not list its volume")?,
        };
        let cache = context.spec.cache.ok_or("its class has no cache")?;
        let snapshot = persist(|| caches.save(&volume, succeeded_at, cache)).await?;
        Ok(Some(format!("The cache is saved in {snapshot}")))
    }

    pub fn instance_released(&self) {
        self.entry.context.parts.caches.iter().for_each(|caches| caches.released());
    }
}

/// The pod may have been deleted before its last status was seen here.
fn ended_well(pod: &Pod, report: &PodReport) -> bool {
    let exit_code = |status: &ContainerStatus| Some(status.state.as_ref()?.terminated.as_ref()?.exit_code);
    let is_done = |name: &str| report.containers.iter().any(|it| it.name == name && exit_code(it) == Some(0));
    let mut containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    has_succeeded(pod) || report.finished && report.failure.is_none() && containers.all(|it| is_done(&it.name))
}

async fn persist<T, F: Future<Output = Result<T, CloudError>>>(call: impl Fn() -> F) -> Result<T, String> {
    let mut backoff = RETRY;
    loop {
        match call().await {
            Err(error) if error.class.is_transient() || error.class == ErrorClass::NotFound => backoff.wait().await,
            result => return result.map_err(|error| explain(&error).message),
        }
    }
}
