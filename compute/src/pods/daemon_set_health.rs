//! Shows the trouble of a DaemonSet's pod, in metrics and in an annotation on the pod that it runs beside.

use k8s_openapi::api::core::v1::ContainerStatus;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use provider_core::GaugeGuard;
use vm_agent_proto::v1;

/// An agent may lie, and the counter is shared by all pods.
const MOST_NEW_RESTARTS: u32 = 16;

type Labels = [(&'static str, String); 1];

#[derive(Default)]
pub(super) struct Metrics {
    restarts: Family<Labels, Counter>,
    failing: Family<Labels, Gauge>,
}

impl Metrics {
    pub fn register(&self, registry: &mut Registry) {
        registry.register(
            "daemon_set_restarts",
            "Restarts of DaemonSets' containers on instances",
            self.restarts.clone(),
        );
        registry.register(
            "daemon_set_pods_failing",
            "Instances on which a DaemonSet cannot run now",
            self.failing.clone(),
        );
    }
}

pub(super) struct Health {
    name: String,
    /// `None` until it is known whether an earlier process has counted any.
    restarts: Option<u32>,
    /// Only a reason: whoever reads the pod need not be allowed to know more.
    failure: Option<(String, GaugeGuard)>,
    restart_counter: Counter,
    failing: Gauge,
}

impl Health {
    pub fn new(name: String, metrics: &Metrics) -> Self {
        let labels = [("daemon_set", name.clone())];
        let restart_counter = metrics.restarts.get_or_create(&labels).clone();
        let failing = metrics.failing.get_or_create(&labels).clone();
        Self { name, restarts: None, failure: None, restart_counter, failing }
    }

    pub fn not_started(&mut self) {
        self.restarts = Some(0);
    }

    pub fn refused(&mut self) {
        self.set_failure(Some("RefusedByAgent"));
    }

    pub fn observe(&mut self, containers: &[ContainerStatus], reported: &v1::PodStatus, evictions: u32) {
        let restarts = containers.iter().map(|it| it.restart_count.unsigned_abs()).fold(evictions, u32::saturating_add);
        let new = restarts.saturating_sub(self.restarts.replace(restarts).unwrap_or(restarts));
        self.restart_counter.inc_by(new.min(MOST_NEW_RESTARTS).into());
        let waits = containers.iter().filter_map(|it| it.state.as_ref()?.waiting.as_ref());
        let of_containers = waits.filter(|it| it.message.is_some()).filter_map(|it| it.reason.as_deref());
        let of_pod = reported.failure.iter().chain(&reported.problem).filter(|it| !it.message.is_empty());
        self.set_failure(of_pod.map(|it| &*it.reason).chain(of_containers).next());
    }

    fn set_failure(&mut self, reason: Option<&str>) {
        let word = |reason: &str| reason.chars().filter(char::is_ascii_alphanumeric).take(64).collect();
        self.failure = reason.map(|reason| (word(reason), GaugeGuard::new(self.failing.clone())));
    }
}

/// Empty if all is well.
pub(super) fn describe<'a>(all: impl Iterator<Item = &'a Health>) -> String {
    let one = |health: &Health| {
        let restarts = health.restarts.filter(|count| *count > 0).map(|count| format!("restarts: {count}"));
        let parts: Vec<_> = health.failure.iter().map(|(reason, _)| reason.clone()).chain(restarts).collect();
        (!parts.is_empty()).then(|| format!("{} ({})", health.name, parts.join(", ")))
    };
    all.filter_map(one).collect::<Vec<_>>().join("; ")
}
