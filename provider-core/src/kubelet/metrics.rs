//! The kubelet's metrics.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::status::Phase;

#[derive(Clone)]
pub(super) struct Metrics {
    pods: Family<[(&'static str, &'static str); 1], Gauge>,
    pub(super) start_seconds: Histogram,
    pub(super) status_writes: Counter,
    pub(super) sync_failures: Counter,
    pub(super) lease_failures: Counter,
    pub(super) watched_objects: Gauge,
}

impl Metrics {
    pub(super) fn new() -> Self {
        let metrics = Self {
            pods: Family::default(),
            start_seconds: Histogram::new(exponential_buckets(0.05, 2.0, 14)),
            status_writes: Counter::default(),
            sync_failures: Counter::default(),
            lease_failures: Counter::default(),
            watched_objects: Gauge::default(),
        };
        for phase in Phase::ALL {
            metrics.pods_in(phase).set(0);
        }
        metrics
    }

    pub(super) fn pods_in(&self, phase: Phase) -> Gauge {
        self.pods.get_or_create(&[("phase", phase.as_str())]).clone()
    }

    pub(super) fn register(&self, registry: &mut Registry) {
        registry.register("pods", "Pods on the virtual nodes, by phase", self.pods.clone());
        let help = "Time from first seeing a new pod to its phase Running";
        registry.register("pod_start_duration_seconds", help, self.start_seconds.clone());
        registry.register("pod_status_writes", "Writes to the status of pods", self.status_writes.clone());
        let help = "Passes over a pod that failed and were set to be repeated";
        registry.register("pod_sync_failures", help, self.sync_failures.clone());
        registry.register("node_lease_failures", "Failed renewals of a node's Lease", self.lease_failures.clone());
        let help = "ConfigMaps and Secrets that are watched because a pod names them";
        registry.register("watched_pod_inputs", help, self.watched_objects.clone());
    }
}
