//! What all pods' workers share.

use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};
use provider_core::network_policy::NetworkPolicies;
use provider_core::pod::PodNotice;
use provider_core::{Clock, ComputeManager, Pacer};
use tokio::sync::{Semaphore, broadcast};

use super::copies::Originals;
use super::image_sizes::ImageSizes;
use super::large_specs::LargeSpecs;
use super::network::{Differences, Routes};
use super::replacements::Replacements;
use super::{PodSettings, daemon_set_health};
use crate::DaemonSets;
use crate::agent::{Agents, EcrImages};
use crate::archive::LogArchive;
use crate::cache::Caches;
use crate::fleet::Meter;
use crate::volumes::Volumes;

/// A kubelet that falls further behind than this rereads every report.
const MAX_NOTICES: usize = 8192;
/// Each holds up to two parts of an upload in memory.
const MAX_ARCHIVING: usize = 16;

/// The parts from which [`InstancePods`](super::InstancePods) is built.
pub(super) struct Parts {
    pub compute: Arc<dyn ComputeManager>,
    pub agents: Arc<dyn Agents>,
    pub archive: LogArchive,
    pub settings: PodSettings,
    pub agent_port: u16,
    pub routes: Routes,
    pub network_policies: Option<NetworkPolicies>,
    pub ecr: Option<Arc<EcrImages>>,
    pub volumes: Option<Arc<Volumes>>,
    pub caches: Option<Arc<Caches>>,
    pub meter: Option<Meter>,
    pub daemon_sets: Option<DaemonSets>,
    pub clock: Clock,
}

pub(super) struct Context {
    pub parts: Parts,
    pub notices: broadcast::Sender<PodNotice>,
    pub archiving: Semaphore,
    pub connections: Pacer,
    pub differences: Arc<Differences>,
    pub large_specs: LargeSpecs,
    pub image_sizes: ImageSizes,
    pub replacements: Replacements,
    pub originals: Originals,
    /// How many pods' agents answer, and how many do not.
    pub answering: Gauge,
    pub unreachable: Gauge,
    pub lost_instances: Counter,
    pub archive_failures: Counter,
    pub start_seconds: Histogram,
    pub daemon_sets: daemon_set_health::Metrics,
}

impl Context {
    pub fn new(parts: Parts) -> Self {
        Self {
            parts,
            notices: broadcast::Sender::new(MAX_NOTICES),
            archiving: Semaphore::new(MAX_ARCHIVING),
            connections: Pacer::default(),
            differences: Arc::default(),
            large_specs: LargeSpecs::default(),
            image_sizes: ImageSizes::default(),
            replacements: Replacements::default(),
            originals: Originals::default(),
            answering: Gauge::default(),
            unreachable: Gauge::default(),
            lost_instances: Counter::default(),
            archive_failures: Counter::default(),
            start_seconds: Histogram::new(exponential_buckets(0.025, 2.0, 16)),
            daemon_sets: daemon_set_health::Metrics::default(),
        }
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        self.daemon_sets.register(registry);
        registry.register("agents_answering", "Pods whose agent is connected", self.answering.clone());
        registry.register("agents_silent", "Pods whose agent cannot be reached", self.unreachable.clone());
        registry.register("instances_lost", "Instances that ended under a pod", self.lost_instances.clone());
        registry.register(
            "log_archive_failures",
            "Finished pods whose logs were not all kept",
            self.archive_failures.clone(),
        );
        registry.register_with_unit(
            "container_start",
            "Time from a pod's claim of an instance to its first running container, image pull included",
            Unit::Seconds,
            self.start_seconds.clone(),
        );
    }
}
