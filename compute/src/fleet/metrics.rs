//! The fleet's metrics.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{Atomic, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};

/// Where a pod's instance came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Running,
    Stopped,
    Cold,
}

impl Source {
    fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Stopped => "stopped",
            Self::Cold => "cold",
        }
    }
}

type ClassLabels = [(&'static str, String); 2];

/// Gauges by class and one more label.
#[derive(Default)]
pub(crate) struct ClassGauges<N = i64, A = AtomicI64> {
    family: Family<ClassLabels, Gauge<N, A>>,
    shown: Mutex<Vec<ClassLabels>>,
}

impl<N: Default, A: Atomic<N> + Default> ClassGauges<N, A> {
    /// Sets these and removes the others. A scrape that runs meanwhile misses none that stays.
    pub fn replace(&self, values: BTreeMap<ClassLabels, impl Copy + Into<N>>) {
        for (labels, value) in &values {
            self.family.get_or_create(labels).set((*value).into());
        }
        let shown = std::mem::replace(&mut *self.shown.lock(), values.keys().cloned().collect());
        for gone in shown.iter().filter(|labels| !values.contains_key(*labels)) {
            self.family.remove(gone);
        }
    }
}

/// What the gauges are to show.
#[derive(Default)]
pub(crate) struct Readings {
    pub instances: BTreeMap<ClassLabels, u32>,
    pub pool_targets: BTreeMap<ClassLabels, u32>,
    pub hourly: BTreeMap<ClassLabels, f64>,
    pub pods: usize,
    pub launches: usize,
}

pub(crate) struct Metrics {
    start: Family<[(&'static str, &'static str); 2], Histogram>,
    pub instances: ClassGauges,
    pub pool_targets: ClassGauges,
    pub queues: Family<[(&'static str, &'static str); 1], Gauge>,
    pub hourly: ClassGauges<f64, AtomicU64>,
    pub interruptions: Family<[(&'static str, String); 1], Counter>,
    pub orphans: Counter,
    pub boot_failures: Counter,
}

impl Metrics {
    pub fn new() -> Self {
        Self {
            start: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.005, 2.0, 20))),
            instances: ClassGauges::default(),
            pool_targets: ClassGauges::default(),
            queues: Family::default(),
            hourly: ClassGauges::default(),
            interruptions: Family::default(),
            orphans: Counter::default(),
            boot_failures: Counter::default(),
        }
    }

    pub fn register(&self, registry: &mut Registry) {
        let help =
            "Time until a pod has its instance, by stage (wait, claim, total) and source (running, stopped, cold)";
        registry.register_with_unit("instance_obtain", help, Unit::Seconds, self.start.clone());
        let help = "Instances by class and state (starting, warm, stopped, in_use, ending)";
        registry.register("instances", help, self.instances.family.clone());
        let help = "The size that warm pools should have, by class and state (warm, stopped)";
        registry.register("pool_target", help, self.pool_targets.family.clone());
        let help =
            "What an hour costs at list prices, by class and pod_namespace, which is empty for pools and idle hosts";
        registry.register("hourly_cost_dollars", help, self.hourly.family.clone());
        let help = "Spot instances that EC2 has taken back, by class";
        registry.register("spot_interruptions", help, self.interruptions.clone());
        let help = "What waits in the fleet, by queue (pods, launch, describe, terminate)";
        registry.register("fleet_queue_depth", help, self.queues.clone());
        registry.register(
            "swept_instances",
            "Instances that were terminated as no pod owned them",
            self.orphans.clone(),
        );
        registry.register("boot_timeouts", "Instances whose agent did not answer in time", self.boot_failures.clone());
    }

    pub fn started(&self, source: Source, wait: Duration, claim: Duration) {
        for (stage, time) in [("wait", wait), ("claim", claim), ("total", wait + claim)] {
            self.start.get_or_create(&[("stage", stage), ("source", source.as_str())]).observe(time.as_secs_f64());
        }
    }
}
