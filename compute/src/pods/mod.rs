//! The [`PodLifecycle`] that runs each pod on an instance of its own.

mod blockers;
mod cache;
mod claim;
mod connection;
mod context;
mod copies;
mod daemon_set_health;
mod daemon_sets;
mod ecr;
mod ending;
mod entry;
#[cfg(test)]
mod fixtures;
mod image_sizes;
mod kept;
mod large_specs;
mod network;
mod obtain;
mod placement;
mod recent_images;
mod replacements;
mod resize;
mod restarting;
mod settings;
mod spec;
mod status;
mod streams;
mod sync;
mod teardown;
#[cfg(test)]
mod tests;
mod unreachable;
mod usage;
mod volume_state;
mod volumes;
mod worker;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{BoxStream, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use provider_core::network_policy::NetworkPolicies;
use provider_core::pod::{
    ByteStream, Connection, ContainerUsage, DesiredPod, LifecycleError, LogOptions, LogStream, PodNotice, PodReport,
    Session, SessionRequest,
};
use provider_core::services::RouteTable;
use provider_core::{Clock, ComputeManager, PodLifecycle, PodUid};
pub use settings::PodSettings;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_stream::wrappers::BroadcastStream;

use self::context::{Context, Parts};
use self::entry::PodEntry;
use crate::DaemonSets;
use crate::agent::{Agents, EcrImages};
use crate::archive::LogArchive;
use crate::cache::Caches;
use crate::fleet::Meter;
use crate::volumes::Volumes;

/// Longer grace periods would overflow a deadline.
const LONGEST_GRACE: Duration = Duration::from_secs(365 * 24 * 3600);

/// Runs each pod on an instance from a [`ComputeManager`], through the agent there.
///
/// Dropping it leaves the pods running, for the next one to adopt.
pub struct InstancePods {
    context: Arc<Context>,
    entries: Mutex<BTreeMap<PodUid, Arc<PodEntry>>>,
    /// By namespace and name. A pod that is still stopping can share those with its successor.
    names: Mutex<BTreeMap<NamespacedName, Vec<Arc<PodEntry>>>>,
    tasks: Mutex<JoinSet<()>>,
}

/// Settings for [`InstancePods`].
pub struct InstancePodsBuilder(Parts);

impl InstancePods {
    /// Begins with default time limits, no Service routes, no NetworkPolicies, no persistent volumes and no access to ECR.
    pub fn builder(
        compute: Arc<dyn ComputeManager>,
        agents: Arc<dyn Agents>,
        archive: LogArchive,
    ) -> InstancePodsBuilder {
        InstancePodsBuilder(Parts {
            compute,
            agents,
            archive,
            settings: PodSettings::default(),
            agent_port: vm_agent_proto::DEFAULT_PORT,
            routes: watch::channel(Some(Arc::default())).1,
            network_policies: None,
            ecr: None,
            volumes: None,
            caches: None,
            meter: None,
            daemon_sets: None,
            clock: Clock::default(),
        })
    }

    /// Registers the figures on agents, lost instances and container starts.
    pub fn register_metrics(&self, registry: &mut Registry) {
        self.context.register_metrics(registry);
    }

    fn entry(&self, uid: &PodUid) -> Result<Arc<PodEntry>, LifecycleError> {
        self.entries.lock().get(uid).cloned().ok_or_else(|| LifecycleError::NotFound(uid.clone()))
    }
}

impl InstancePodsBuilder {
    /// The time limits.
    pub fn settings(self, settings: PodSettings) -> Self {
        Self(Parts { settings, ..self.0 })
    }

    /// The agents' port. An instance may name another.
    pub fn agent_port(self, agent_port: u16) -> Self {
        Self(Parts { agent_port, ..self.0 })
    }

    /// The table by which pods reach Services, from [`provider_core::services::watch`].
    pub fn routes(self, routes: watch::Receiver<Option<Arc<RouteTable>>>) -> Self {
        Self(Parts { routes, ..self.0 })
    }

    /// Has the agents enforce these policies. The caller runs them.
    pub fn network_policies(self, policies: NetworkPolicies) -> Self {
        Self(Parts { network_policies: Some(policies), ..self.0 })
    }

    /// Gives pods their persistent volumes. The caller runs it. Without it, a pod that has one is refused.
    pub fn volumes(self, volumes: Arc<Volumes>) -> Self {
        Self(Parts { volumes: Some(volumes), ..self.0 })
    }

    /// Gives pods their caches. It needs a [`meter`](Self::meter), and the caller runs it. Without it, a cache is empty.
    pub fn caches(self, caches: Arc<Caches>) -> Self {
        Self(Parts { caches: Some(caches), ..self.0 })
    }

    /// Shows each pod's price, follows its class's `maxLifetime` and `keepFailedFor`, and records how it ends.
    pub fn meter(self, meter: Meter) -> Self {
        Self(Parts { meter: Some(meter), ..self.0 })
    }

    /// Runs the DaemonSets that classes name. It needs a [`meter`](Self::meter), from a fleet that was given them too.
    pub fn daemon_sets(self, daemon_sets: DaemonSets) -> Self {
        Self(Parts { daemon_sets: Some(daemon_sets), ..self.0 })
    }

    /// Reads ECR for pods whose images are there.
    pub fn ecr_images(self, ecr: Option<Arc<EcrImages>>) -> Self {
        Self(Parts { ecr, ..self.0 })
    }

    /// The source of wall time.
    pub fn clock(self, clock: Clock) -> Self {
        Self(Parts { clock, ..self.0 })
    }

    /// Finishes. Nothing happens until a pod is created.
    pub fn build(self) -> InstancePods {
        let (entries, names, tasks) = Default::default();
        InstancePods { context: Arc::new(Context::new(self.0)), entries, names, tasks }
    }
}

type NamespacedName = (String, String);

fn name_of(pod: &Pod) -> NamespacedName {
    (pod.metadata.namespace.clone().unwrap_or_default(), pod.metadata.name.clone().unwrap_or_default())
}

#[async_trait]
impl PodLifecycle for InstancePods {
    async fn create_pod(&self, pod: DesiredPod) -> Result<(), LifecycleError> {
        if self.entry(&pod.uid).is_ok() {
            return self.update_pod(pod).await;
        }
        let entry = Arc::new(PodEntry::new(self.context.clone(), pod));
        self.context.originals.add(&entry.pod());
        self.entries.lock().insert(entry.uid.clone(), entry.clone());
        self.names.lock().entry(name_of(&entry.pod())).or_default().push(entry.clone());
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(worker::run(entry));
        Ok(())
    }

    async fn update_pod(&self, pod: DesiredPod) -> Result<(), LifecycleError> {
        self.entry(&pod.uid)?.desired.send_modify(|desired| desired.spec = pod);
        Ok(())
    }

    async fn delete_pod(&self, uid: &PodUid, grace: Duration) -> Result<(), LifecycleError> {
        let end = Instant::now() + grace.min(LONGEST_GRACE);
        self.entry(uid)?
            .desired
            .send_modify(|desired| desired.stop_by = Some(desired.stop_by.map_or(end, |earlier| earlier.min(end))));
        Ok(())
    }

    async fn forget_pod(&self, uid: &PodUid) -> Result<(), LifecycleError> {
        let entry = self.entries.lock().remove(uid).ok_or_else(|| LifecycleError::NotFound(uid.clone()))?;
        if let Entry::Occupied(mut namesakes) = self.names.lock().entry(name_of(&entry.pod())) {
            namesakes.get_mut().retain(|other| other.uid != *uid);
            if namesakes.get().is_empty() {
                namesakes.remove();
            }
        }
        self.context.originals.remove(&entry.pod());
        entry.desired.send_modify(|desired| desired.forgotten = true);
        Ok(())
    }

    async fn get_pod(&self, uid: &PodUid) -> Result<Arc<Pod>, LifecycleError> {
        Ok(self.entry(uid)?.pod())
    }

    async fn list_pods(&self) -> Result<Vec<Arc<Pod>>, LifecycleError> {
        Ok(self.entries.lock().values().map(|entry| entry.pod()).collect())
    }

    async fn pods_named(&self, namespace: &str, name: &str) -> Result<Vec<Arc<Pod>>, LifecycleError> {
        let names = self.names.lock();
        Ok(names.get(&(namespace.to_owned(), name.to_owned())).into_iter().flatten().map(|entry| entry.pod()).collect())
    }

    async fn pod_status(&self, uid: &PodUid) -> Result<PodReport, LifecycleError> {
        Ok(self.entry(uid)?.report())
    }

    fn watch_pods(&self) -> BoxStream<'static, PodNotice> {
        let notices = BroadcastStream::new(self.context.notices.subscribe());
        tokio_stream::StreamExt::map_while(notices, Result::ok).boxed()
    }

    async fn logs(&self, uid: &PodUid, container: &str, options: LogOptions) -> Result<LogStream, LifecycleError> {
        streams::logs(&*self.entry(uid)?, container, options).await
    }

    async fn open_session(&self, uid: &PodUid, request: SessionRequest) -> Result<Session, LifecycleError> {
        streams::session(&*self.entry(uid)?, request).await
    }

    async fn forward_port(&self, uid: &PodUid, port: u16, input: ByteStream) -> Result<Connection, LifecycleError> {
        streams::forward(&*self.entry(uid)?, port, input).await
    }

    async fn usage(&self, uid: &PodUid) -> Result<Vec<ContainerUsage>, LifecycleError> {
        usage::read(&*self.entry(uid)?).await
    }
}
